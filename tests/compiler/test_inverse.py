"""What the graph engine has for implicit methods: inverses, dot products and Jacobians of wide rows."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from odeadjoint.compiler.batched.cpu_executable import CpuExecutable
from odeadjoint.compiler.batched.executable import Executable
from odeadjoint.compiler.tracing.field_trace import FieldTrace
from odeadjoint.compiler.tracing.recorder import Recorder
from odeadjoint.compiler.tracing.traced_field import TracedProgram
from odeadjoint.core.field import EagerField
from odeadjoint.core.layout import Layout
from odeadjoint.plans import selection
from odeadjoint.solvers.steppers.implicit import matrices


def recorded(function, inputs):
    with Recorder(inputs, inputs[0].device) as recorder:
        result = function(*inputs)
    return recorder.program([result]).simplified()


def run_as_graph(function, *inputs):
    graphs, target = selection.find_graphs(inputs[0].device), torch.empty_like(inputs[0])
    executable = Executable(recorded(function, inputs), inputs, [target], graphs)
    assert len(executable._inverses) == 1
    replay = graphs.capture(executable.run)
    target.fill_(7)
    replay()
    return target.cpu().numpy()


def inverse_unless_known(matrix, is_known, memory):
    return torch.where(is_known, memory[:, 1:], matrices.inverse(matrix))


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(17, torch.float32), (45, torch.float64), pytest.param(256, torch.float64, marks=pytest.mark.slow)],
)
def test_the_kernel_pivots(graph, size, dtype):
    matrix = graph.tensor(torch.randn(2, size, size) * (1 - torch.eye(size)), dtype)
    expected = np.linalg.inv(plain := matrix.cpu().double().numpy())
    error = np.abs(run_as_graph(matrices.inverse, matrix) - expected).max() / np.abs(expected).max()
    assert error < np.linalg.cond(plain).max() * torch.finfo(dtype).eps


def test_a_singular_or_spoilt_matrix_harms_no_other(graph):
    matrix = graph.tensor(2 * torch.eye(20).repeat(3, 1, 1))
    matrix[0, 5, 5], matrix[1, :, 3] = 0, torch.nan
    found = run_as_graph(matrices.inverse, matrix)
    assert not np.isfinite(found[:2]).all(axis=(1, 2)).any() and (found[2] == np.eye(20) / 2).all()


@pytest.mark.parametrize("is_known", [[True, False], [True, True], [False, False]])
def test_a_known_inverse_is_kept(graph, is_known):
    inputs = [graph.tensor(2 * torch.eye(20).repeat(2, 1, 1)), graph.tensor(is_known, torch.bool).view(2, 1, 1).clone()]
    inputs.append(graph.tensor(torch.randn(2, 21, 20)))
    on_a_cpu = [x.cpu() for x in inputs]
    expected = np.where(on_a_cpu[1], on_a_cpu[2][:, 1:], np.eye(20) / 2)
    assert (run_as_graph(inverse_unless_known, *inputs) == expected).all()
    assert (CpuExecutable(recorded(inverse_unless_known, on_a_cpu))(on_a_cpu)[0].numpy() == expected).all()


MATRIX, STENCIL = torch.randn(20, 20, generator=torch.Generator().manual_seed(0)), torch.tensor([[[1.0, -2.0, 1.5]]])
LINEAR = {
    "matrix": lambda t, y: y @ MATRIX,
    "roll": lambda t, y: y.roll(1, -1) - 2 * y,
    "forced": lambda t, y: 3 * y.flip(-1) + t.sin()[:, None],
    "circular": lambda t, y: functional.conv1d(functional.pad(y[:, None], (1, 1), "circular"), STENCIL)[:, 0],
    "reflected": lambda t, y: functional.conv1d(functional.pad(y[:, None], (1, 1), "reflect"), STENCIL)[:, 0],
    "slices": lambda t, y: torch.cat([torch.zeros_like(y[:, :2]), y.diff(n=2)], dim=1),
    "fourier": lambda t, y: torch.fft.irfft(torch.fft.rfft(y) * MATRIX[0, :11]),
}
NOT_LINEAR = {
    "cubic": lambda t, y: (y**3).roll(1, -1),
    "varying": lambda t, y: y * t[:, None],
    "kinked": lambda t, y: y.relu() @ MATRIX,
    "squared": lambda t, y: functional.conv1d(y[:, None], STENCIL, padding=1)[:, 0] * y,
}


@pytest.mark.parametrize("name", [*LINEAR, *NOT_LINEAR])
def test_the_jacobian_is_batched_and_is_constant_only_for_a_linear_term(name):
    term, t, y = (LINEAR | NOT_LINEAR)[name], torch.ones(2, 1), torch.randn(2, 20)
    eager = EagerField(lambda t, y: y.sin(), (), Layout(y, per_sample=True), True, needs_jacobian=True, second=term)
    with torch.no_grad():
        trace = FieldTrace(eager, t, y)
        program = TracedProgram(trace, *trace.verified_program(t + 1))
        second = program.field(program.constants(trace.constants)).second
        with Recorder([], y.device) as recorder:
            found = second.jacobian(second.linearize(t + 2, -y)[1], y)
    expected = torch.func.jacfwd(term, 1)(t[:, 0] + 2, -y).diagonal(dim1=0, dim2=2).movedim(2, 0)
    torch.testing.assert_close(found, expected)
    assert (second.constant_jacobian is not None) == (name in LINEAR)
    assert len(recorder.calls) < 3 * y.shape[1]


def test_a_cpu_body_of_rolls_and_dot_products_is_one_call():
    def body(matrix, vector):
        product = matrices.times(matrix.transpose(1, 2), matrices.times(matrix, vector.roll(-3, 1)).sin())
        return product.roll((1, 40), (0, -1)) / product.abs().sum(dim=1, keepdim=True) + matrix.sum(dim=1)

    inputs = [torch.randn(3, 37, 37, dtype=torch.float64), torch.randn(3, 37, dtype=torch.float64)]
    executable = CpuExecutable(recorded(body, inputs))
    torch.testing.assert_close(executable(inputs)[0], body(*inputs), rtol=1e-12, atol=1e-12)
    assert len(executable._steps) == 1
