import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.helpers import Network, as_vector, assert_near, decay, reference_solve, unfused
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import odeadjoint as oa


class WideTensors(TorchDispatchMode):
    """Lists the operators that take or make a float64 or complex128 tensor."""

    def __init__(self):
        super().__init__()
        self.offenders, self.operators = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.operators += 1
        if any(
            getattr(x, "dtype", None) in (torch.float64, torch.complex128) for x in tree_leaves((args, kwargs, result))
        ):
            self.offenders.append(func)
        return result


@pytest.fixture(params=[torch.float32, torch.float64], ids=["default32", "default64"])
def default_dtype(request):
    torch.set_default_dtype(request.param)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "per_sample": True,
            "throw": False,
            "stops": np.array([0.4]),
            "method": "dopri8",
            "controller": oa.PID(0.2, 0.6),
        },
        {"dt": np.float64(0.1), "method": "rk4"},
        {"rtol": torch.tensor(1e-4, dtype=torch.float64), "atol": np.full(4, 1e-5)},
    ],
    ids=["defaults", "per_sample", "fixed", "tolerances"],
)
@pytest.mark.unfused
def test_a_float32_problem_makes_no_float64_tensor(rig, adjoint, default_dtype, options):
    matrix, y0, query = rig.leaf([[-0.5, 1], [-1, 0.2]]), rig.leaf(np.arange(8).reshape(2, 4)), rig.leaf([0.3])
    t = torch.tensor([0, 0.5, 1], dtype=torch.float64)
    f = (lambda t, y: matrix[0, 0] * y) if "stops" in options else (lambda t, y: matrix @ y)
    with WideTensors() as forward:
        solution = rig.solve(f, y0, t, adjoint=adjoint, dense=True, **options)
        loss = solution.ys[-1].mean() + solution(query).sum()
    with WideTensors() as backward:
        loss.backward()
    assert forward.operators > 50 and backward.operators > 20
    assert forward.offenders == backward.offenders == []


@pytest.mark.parametrize(
    ("width", "adjoint"), [(2, "checkpoint"), (2, "direct"), (20, "checkpoint"), (300, "checkpoint")]
)
@pytest.mark.slow
def test_nor_does_the_implicit_method(eager, default_dtype, width, adjoint):
    rate, y0, t = eager.leaf(1e3), eager.leaf(np.ones(width)), torch.tensor([0, 0.3, 0.5], dtype=torch.float64)
    steps = {"rtol": 1e-2} if width == 2 else {"rtol": 1e-2, "dt": 0.5}
    with WideTensors() as mode:
        eager.solve(lambda t, y: rate * (2 - y), y0, t, method="kvaerno5", adjoint=adjoint, **steps).ys.sum().backward()
    assert mode.offenders == [] and abs(rate.grad) > 0


@pytest.mark.parametrize("method", ["milstein", "reversible_heun"])
def test_nor_does_an_sde(eager, default_dtype, method):
    eager.require_real_device("it has no generator for torchsde's Brownian motion")
    rate, y0, t = eager.leaf(0.5), eager.leaf([[1.0, 2.0]]), np.array([0, 0.3, 1])
    sde = SimpleNamespace(sde_type="stratonovich", noise_type="diagonal", f=decay, g=lambda t, y: rate * y)
    with WideTensors() as mode:
        oa.sdeint_adjoint(sde, y0, t, method=method, dt=0.25, adjoint_options={"checkpoints": 2}).sum().backward()
    assert mode.offenders == [] and abs(rate.grad) > 0


def test_a_failure_makes_no_float64_tensor_either(rig, default_dtype):
    y0 = rig.tensor([1.0])
    with WideTensors() as mode, pytest.raises(oa.StiffProblem):
        rig.solve(lambda t, y: -1e6 * y, y0, [0.0, 1.0], max_steps=200)
    assert mode.offenders == []


def test_the_detector_sees_float64_in_a_backward_pass():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda grad: grad.double().float())
    loss = (2 * x).sum()
    with WideTensors() as mode:
        loss.backward()
    assert mode.offenders


def test_an_unreachable_tolerance_is_clamped_with_a_warning():
    with pytest.warns(oa.AccuracyWarning, match="rtol=1e-10 is beyond torch.float32"):
        clamped = oa.solve(decay, torch.ones(1), [0, 1], rtol=1e-10, atol=1e-12)
    assert clamped.stats.steps == oa.solve(decay, torch.ones(1), [0, 1], rtol=1e-7, atol=1e-12).stats.steps


def test_a_zero_tolerance_is_allowed_for_one_of_the_two(rig):
    for tolerances in ({"atol": 0}, {"rtol": 0}):
        assert_near(rig.solve(decay, rig.tensor([1.0, 0.0]), [0, 1], **tolerances).ys[-1], [1 / math.e, 0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.unfused
def test_half_precision_is_right_to_its_precision(rig, adjoint, dtype):
    k = rig.leaf(1.0, dtype)
    ys = rig.solve(lambda t, y: -k * y, rig.tensor([1.0], dtype), [0, 1], adjoint=adjoint).ys
    ys[-1].backward()
    assert ys.dtype == k.grad.dtype == dtype
    assert_near(ys[-1].float(), [0.367879], 3 * torch.finfo(dtype).eps)
    assert_near(k.grad.float(), -0.367879, 3 * torch.finfo(dtype).eps)


@pytest.mark.unfused
def test_autocast_reaches_f_forward_and_backward(rig, adjoint):
    f, y0 = Network().to(rig.device), rig.tensor(torch.randn(8, 3))
    plain = rig.solve(f, y0, [0, 1], adjoint=adjoint)
    with torch.autocast(rig.device, torch.bfloat16):
        mixed = rig.solve(f, y0, [0, 1], adjoint=adjoint)
    found, expected = (torch.autograd.grad(x.ys.square().sum(), f.net[0].weight)[0] for x in (mixed, plain))
    assert mixed.ys.dtype == torch.float32
    assert mixed.stats.steps <= 2 * plain.stats.steps
    assert_near(found, expected, 5e-2)


@pytest.mark.parametrize(
    ("state", "stop"),
    [unfused(torch.bfloat16, torch.float64), unfused(torch.float16, torch.float32), (torch.float64, torch.float32)],
)
def test_stops_work_when_either_side_is_coarse(rig, state, stop):
    stops = torch.tensor([0.3], dtype=stop)
    ys = rig.solve(
        lambda t, y: 0 * y + (t >= 0.3), rig.tensor(0.0, state), [0, 1], stops=stops, method="rk4", dt=0.25
    ).ys
    assert_near(ys[-1].cpu().double(), 0.7, max(torch.finfo(state).eps, 1e-7))


def test_a_long_interval_in_half_precision_gets_a_warning():
    with pytest.warns(oa.AccuracyWarning, match="bfloat16 resolves"):
        oa.solve(lambda t, y: torch.cos(t), torch.zeros((), dtype=torch.bfloat16), [0, 100], method="rk4", dt=1)


@pytest.mark.parametrize("adjoint", ["checkpoint", "interpolate", "backsolve"])
@pytest.mark.unfused
def test_a_small_loss_does_not_underflow_a_float16_field(rig, adjoint):
    k, y0 = rig.leaf(1.0), rig.leaf([[1.0]])
    with torch.autocast(rig.device, torch.float16):
        ys = rig.solve(lambda t, y: torch.nn.functional.linear(y, -k.view(1, 1)), y0, [0, 1], adjoint=adjoint).ys
    (1e-9 * ys[-1]).sum().backward()
    assert_near(torch.stack([k.grad, y0.grad.sum()]) * 1e9, [-0.367879, 0.367879], 5e-3)


def test_plain_autograd_says_when_half_precision_spoils_it(eager):
    k, y0 = eager.leaf(1.0, torch.float16), eager.tensor([1.0], torch.float16)
    ys = eager.solve(lambda t, y: -k * y, y0, [0, 1], adjoint="direct").ys
    with pytest.warns(oa.AccuracyWarning, match="underflows float16"):
        (1e-6 * ys[-1].float()).backward()
    k, y0 = eager.leaf(1.0, torch.bfloat16), eager.tensor([1.0], torch.bfloat16)
    ys = eager.solve(lambda t, y: -k * y, y0, [0, 1], adjoint="direct", dt=0.05).ys
    with pytest.warns(oa.AccuracyWarning, match="sums 140 gradients in torch.bfloat16"):
        ys[-1].backward()


@pytest.mark.parametrize("options", [{}, {"atol": 0}, {"atol": 0, "method": "dopri8"}], ids=str)
def test_a_component_with_no_tolerance_does_not_limit_long_steps(eager, adjoint, options):
    """One is always zero, and so is the adjoint after the time that the loss reads."""
    k, y0 = eager.leaf(1e-3), eager.tensor([1.0, 0.0])
    for _ in range(3):  # the first two also estimate the gradient's error
        solution = eager.solve(lambda t, y: -k * y, y0, [0, 500, 2000], adjoint=adjoint, **options)
        assert_near(torch.autograd.grad(solution.ys[1].sum(), k)[0], -500 * math.exp(-0.5))
    assert solution.stats.steps < 20 and solution.stats.backward_f_evals < 1000


@pytest.mark.parametrize(("amplitude", "autocast", "tolerance"), [(1e-9, False, 1e-3), (0.02, True, 0.2)])
def test_a_state_far_below_the_default_atol_is_solved_at_its_scale(eager, adjoint, amplitude, autocast, tolerance):
    matrix = eager.leaf([[0.0, 4.0], [-4.0, 0.0]])
    with torch.autocast(eager.device, torch.bfloat16, enabled=autocast):
        solution = eager.solve(
            lambda t, y: torch.nn.functional.linear(y, matrix), eager.tensor([amplitude, 0]), [0, 2], adjoint=adjoint
        )
    final = solution.ys[-1] / amplitude
    final[0].square().backward()
    assert_near(final, [math.cos(8), -math.sin(8)], tolerance / 10)
    assert_near(matrix.grad[0, 1] - matrix.grad[1, 0], -2 * math.sin(16), tolerance)


def test_a_small_state_that_cannot_be_solved_at_its_scale_says_so():
    with pytest.warns(oa.AccuracyWarning, match="too small for the default atol"):
        assert oa.solve(lambda t, y: 1e-7 * torch.cos(1e3 * t), torch.tensor(1e-12), [0, 1], max_steps=50).success


def test_a_time_that_autocast_rounds_gets_a_warning():
    layer, y0 = torch.nn.Linear(2, 1), torch.ones(3, 1)
    with torch.autocast("cpu", torch.bfloat16):
        oa.solve(lambda t, y: layer(torch.cat([y, t.sin().expand(3, 1)], 1)), y0, [256, 257])
        with pytest.warns(oa.AccuracyWarning, match="bfloat16 resolves"):
            oa.solve(lambda t, y: layer(torch.cat([y, t * torch.ones_like(y)], 1)).sin(), y0, [256, 257])


@pytest.mark.parametrize("how", ["weights", "autocast"])
def test_half_precision_inside_the_field_costs_no_more_steps_than_autocast_around_it(how):
    net, y0 = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4)), torch.randn(8, 4)
    half, wide = (copy.deepcopy(net).to(dtype) for dtype in (torch.bfloat16, torch.float64))
    with torch.autocast("cpu", torch.bfloat16):
        around = oa.solve(lambda t, y: net(y), y0, [0, 1])
    f = (lambda y: half(y.bfloat16())) if how == "weights" else torch.autocast("cpu", torch.bfloat16)(net.forward)
    inside = oa.solve(lambda t, y: f(y).float(), y0, [0, 1])
    assert inside.stats.f_evals <= 1.5 * around.stats.f_evals < 50
    assert_near(inside.ys, reference_solve(lambda t, y: wide(y), y0, [0, 1]), 1e-2)


@pytest.mark.parametrize("steps", [10**5, 10**6])
@pytest.mark.parametrize("method", ["rk4", "tsit5"])
def test_a_fused_gradient_does_not_drift_with_the_number_of_steps(fused, method, steps):
    """With a rate that the rows share, one for each row, and a matrix."""
    shared, own, matrix, y0 = fused.leaf(0.25), fused.leaf([[0.25]] * 2), fused.leaf([[0.25]]), fused.leaf([[1.0]] * 2)
    options = {"method": method, "dt": 1 / steps, "max_steps": 2 * steps, "per_sample": True}
    final = fused.solve(lambda t, y: -(shared + own) * y - y @ matrix, y0, [0, 1], **options).ys[-1]
    final.sum().backward()
    found = as_vector([final, y0.grad, -own.grad, -shared.grad / 2, -matrix.grad / 2])
    assert (found / math.exp(-0.75) - 1).abs().max() < 2e-5


def test_the_blocks_in_which_a_long_sweep_is_summed_add_up(rig):
    k, y0 = rig.leaf(0.75), rig.leaf([1.0])
    rig.solve(lambda t, y: -k * y, y0, [0, 1], method="midpoint", dt=1 / 1100).ys[-1].sum().backward()
    assert_near(as_vector([-k.grad, y0.grad]), [math.exp(-0.75)] * 2, 1e-5)


def with_a_correction(y, slope):
    return slope + 1e-7 * y.bfloat16().to(y.dtype)


def in_place(y, slope):
    total = 1e-7 * y.half().to(y.dtype)
    total[:2] += slope
    return total


@pytest.mark.parametrize("use", [lambda y, slope: (y.half(), slope)[1], with_a_correction, in_place])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_half_precision_in_a_part_of_the_field_loosens_no_tolerance(use, dtype):
    ys = oa.solve(lambda t, y: use(y, torch.stack([y[1], -y[0]])), torch.tensor([1, 0], dtype=dtype), [0, 20]).ys
    assert_near(ys[-1], [math.cos(20), -math.sin(20)], 1e-4 if dtype == torch.float32 else 1e-5)
