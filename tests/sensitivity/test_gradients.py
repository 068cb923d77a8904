import copy
import math

import numpy as np
import pytest
import torch
from support.helpers import Network, as_vector, assert_near, loss_of, reference_solve

import odeadjoint as oa
from odeadjoint.sensitivity import memory


def test_a_linear_system_against_the_matrix_exponential(rig, adjoint):
    matrix, y0 = rig.leaf(torch.randn(2, 2)), rig.leaf(torch.randn(2, 4))
    rig.solve(lambda t, y: matrix @ y, y0, [0, 1], adjoint=adjoint).ys[-1].mean().backward()
    exact = torch.matrix_exp(matrix.cpu().double()) @ y0.cpu().double()
    expected = torch.autograd.grad(exact.mean(), [matrix, y0])
    assert_near(matrix.grad, expected[0])
    assert_near(y0.grad, expected[1])


def network_gradients(rig, dtype=torch.float32, times=(0, 0.1, 0.11, 0.7, 2.0), **options):
    """Ours, and those of an independent solver."""
    rig.require(dtype)
    f, y0 = Network(), torch.randn(5, 3)
    exact_f, exact_y0 = copy.deepcopy(f).double(), y0.double().requires_grad_()
    expected = torch.autograd.grad(
        loss_of(reference_solve(exact_f, exact_y0, times)), [exact_y0, *exact_f.parameters()]
    )
    f, y0 = f.to(rig.device, dtype), rig.leaf(y0, dtype)
    found = torch.autograd.grad(loss_of(rig.solve(f, y0, times, **options).ys), [y0, *f.parameters()])
    return as_vector(found), as_vector(expected)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 2e-7)])
def test_a_network_against_an_independent_solver(rig, adjoint, dtype, tolerance, per_sample):
    assert_near(*network_gradients(rig, dtype, adjoint=adjoint, per_sample=per_sample), tolerance)


@pytest.mark.parametrize("adjoint", ["checkpoint", "interpolate"])
@pytest.mark.parametrize("budget", [1, 1000, 30_000])
def test_a_tape_that_outgrows_its_budget_is_checkpointed(rig, adjoint, budget, monkeypatch):
    monkeypatch.setattr(memory, "allowance", lambda device: 0)
    monkeypatch.setattr(memory, "tape_budget", lambda device: budget)
    assert_near(*network_gradients(rig, adjoint=adjoint, stops=[0.3, 1.0]), 2e-4)


@pytest.mark.parametrize("method", ["tsit5", "dopri8", "heun", "rk4"])
@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=1)])
def test_the_discrete_adjoint_is_exact_for_coarse_steps(rig, method, adjoint):
    def solve(y0, matrix):
        options = {"dt": 0.4, "stops": [0.5], "method": method, "adjoint": adjoint}
        return rig.solve(lambda t, y: torch.sin(matrix @ y + t), y0, [0, 0.3, 0.5, 1.5], **options).ys

    assert torch.autograd.gradcheck(
        solve, (rig.leaf(torch.randn(2), torch.float64), rig.leaf(torch.randn(2, 2), torch.float64)), nondet_tol=1e-12
    )


def test_thousands_of_outputs(rig):
    k, times = rig.leaf(1.0), np.linspace(0, 2, 3000)
    rig.solve(lambda t, y: -k * y, rig.tensor(1.0), times).ys.sum().backward()
    assert_near(k.grad, -(times * np.exp(-times)).sum())


@pytest.mark.unfused
def test_many_outputs_of_a_wide_state(rig):
    """Enough to split the outputs of a single step over several batches."""
    y0, k, times = rig.leaf(torch.rand(30_000)), rig.leaf(1.0), torch.linspace(0, 1, 23)
    ys = rig.solve(lambda t, y: -k * y, y0, times).ys
    exact = y0 * torch.exp(-k * times.to(rig.device)[:, None])
    assert_near(ys, exact)
    for a, b in zip(*(torch.autograd.grad(x.square().sum(), [y0, k]) for x in (ys, exact)), strict=True):
        assert_near(a, b)


@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=4)])
def test_output_times_cost_the_discrete_adjoint_nothing(rig, adjoint):
    counts = []
    for outputs in (2, 200):
        solution = rig.solve(lambda t, y: -y, rig.leaf(1.0), np.linspace(0, 1, outputs), adjoint=adjoint)
        assert solution.stats.backward_f_evals == 0
        solution.ys.sum().backward()
        counts.append(solution.stats.backward_f_evals)
    assert 0 < counts[1] <= counts[0]


@pytest.mark.unfused
def test_a_continuous_adjoint_does_not_restart_at_each_output(rig):
    solution = rig.solve(lambda t, y: -y, rig.leaf(1.0), np.linspace(0, 1, 200), adjoint="interpolate")
    solution.ys.sum().backward()
    assert solution.stats.backward_f_evals < 7.2 * 200  # one step of seven stages between two outputs


def test_a_parameter_that_only_forces_the_state(rig, adjoint):
    """The adjoint is constant here, so it alone would let the backward steps grow without limit."""
    k = rig.leaf(1.0)
    rig.solve(lambda t, y: k * torch.cos(20 * t) + 0 * y, rig.tensor(0.0), [0, 2], adjoint=adjoint).ys[-1].backward()
    assert_near(k.grad, math.sin(40) / 20, 1e-3)


def test_logistic_growth_which_is_unstable_backward(rig, adjoint):
    k = rig.leaf(20.0)
    ys = rig.solve(
        lambda t, y: (k * y[0] * (1 - y[0]), y[0]), (rig.tensor(0.1), rig.tensor(0.0)), [0, 1], adjoint=adjoint
    ).ys
    ys[1][-1].backward()
    assert_near(k.grad, 0.00575646, 1e-3)


def test_diffusion_which_is_unstable_backward(rig, adjoint):
    laplacian = rig.tensor(np.eye(32, k=1) + np.eye(32, k=-1) - 2 * np.eye(32))
    k, y0 = rig.leaf(10.0), rig.tensor([8 <= cell < 16 for cell in range(32)])
    rig.solve(lambda t, y: k * (laplacian @ y), y0, [0, 1], adjoint=adjoint).ys[-1].square().sum().backward()
    assert_near(k.grad, -0.143553, 1e-3)


@pytest.mark.unfused
def test_backsolve_repairs_a_stretch_that_cannot_be_reversed(rig):
    k = rig.leaf(200.0)
    ys = rig.solve(lambda t, y: -k * (y - t), rig.tensor(0.0), [0, 1], adjoint=oa.Backsolve(checkpoints=2)).ys
    ys[-1].backward()
    assert_near(k.grad, 1 / 200**2, 1e-2)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_the_loss_does_not_matter(rig, adjoint, scale):
    y0 = rig.leaf([1.0, 0.0])
    ys = rig.solve(lambda t, y: 10 * torch.stack([y[1], -y[0]]), y0, [0, 2], adjoint=adjoint).ys
    (scale * ys[-1, 0]).backward()
    assert_near(y0.grad / scale, [math.cos(20), math.sin(20)], 3e-4)


@pytest.mark.parametrize("kind", [oa.Interpolate, oa.Backsolve])
def test_the_backward_solve_has_tolerances_of_its_own(kind):
    def backward_work(**tolerances):
        solution = oa.solve(
            lambda t, y: y.sin(),
            torch.ones(1, dtype=torch.float64, requires_grad=True),
            [0, 3],
            adjoint=kind(**tolerances),
        )
        solution.ys[-1].backward()
        return solution.stats.backward_f_evals

    assert backward_work(rtol=1e-11, atol=1e-11) > 1.5 * backward_work()


def test_backward_twice(rig, adjoint):
    k = rig.leaf(1.0)
    final = rig.solve(lambda t, y: -k * y, rig.tensor(1.0), [0, 1], adjoint=adjoint).ys[-1]
    final.backward(retain_graph=True)
    final.backward()
    assert_near(k.grad, -2 / math.e)
    with pytest.raises(RuntimeError, match="second time"):
        final.backward()


@pytest.mark.parametrize("adjoint", ["interpolate", "backsolve"])
def test_continuous_adjoints_resolve_parameters_that_start_at_zero(rig, adjoint):
    """The solution shows nothing of the forcing, so no step is chosen for it."""
    weights, frequencies = rig.leaf(np.zeros(5)), rig.tensor(2 * np.pi * np.arange(1, 6))
    ys = rig.solve(
        lambda t, y: -y + (weights * torch.sin(frequencies * t)).sum(), rig.tensor(1.0), [0, 5], adjoint=adjoint
    ).ys
    ys[-1].backward()
    assert_near(weights.grad, frequencies * (math.exp(-5) - 1) / (1 + frequencies**2), 2e-4)


@pytest.mark.slow
def test_a_quadrature_that_cannot_converge_says_so():
    k = torch.zeros((), dtype=torch.float64, requires_grad=True)
    ys = oa.solve(
        lambda t, y: 1 + k * torch.cos(1e6 * t), torch.ones((), dtype=k.dtype), [0, 1], adjoint="interpolate"
    ).ys
    with pytest.warns(oa.AccuracyWarning, match="`k` varies too fast"):
        ys[-1].backward()


def test_an_overflowed_loss_gives_gradients_that_a_scaler_can_reject(rig, adjoint):
    k = rig.leaf(1.0)
    (rig.solve(lambda t, y: -k * y, rig.tensor(1.0), [0, 1], adjoint=adjoint).ys[-1] * math.inf).backward()
    assert not k.grad.isfinite()


@pytest.mark.unfused
def test_a_gradient_that_cancels_to_zero_needs_no_refinement(rig):
    rate = rig.leaf(3.0)
    solution = rig.solve(
        lambda t, y: rate * torch.stack([-y[1], y[0]]), rig.tensor([1, 0.5]), [0, 1], adjoint="interpolate"
    )
    solution.ys[-1].square().sum().backward()
    assert_near(rate.grad, 0.0)
    assert solution.stats.backward_f_evals < 4 * solution.stats.f_evals
