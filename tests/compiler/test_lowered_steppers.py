"""Steppers that the fused engine lowers from their Python, above all the implicit one."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import expm, expm_frechet
from support.helpers import Network, as_vector, assert_near, loss_of, reference_solve, to_numpy
from support.stiff_problems import D5, PROBLEMS, assert_agrees_with_radau, relaxation, tracking

import odeadjoint as oa
from odeadjoint.auditing.engine_forecast import forecast_engine
from odeadjoint.auditing.problem import AuditedProblem
from odeadjoint.plans.batched import BatchedPlan
from odeadjoint.solvers import methods
from odeadjoint.solvers.steppers.explicit import ExplicitRungeKutta

STIFF = {"method": "kvaerno5"}
ROBERTSON = PROBLEMS["robertson"]


@pytest.fixture
def only_kernels(monkeypatch):
    """No gradient may be checked by replaying a trace, which takes a hundred times as long."""
    monkeypatch.setattr(BatchedPlan, "replay", lambda *args: pytest.fail("steps were replayed outside the kernels"))


@pytest.mark.parametrize(
    ("name", "dtype", "rtol"),
    [("robertson", torch.float64, 1e-8), ("hires", torch.float64, 1e-5), ("van_der_pol", torch.float32, 1e-4)],
)
@pytest.mark.slow
def test_classic_problems_agree_with_radau(any_target, only_kernels, name, dtype, rtol):
    stats = assert_agrees_with_radau(any_target, PROBLEMS[name], dtype, rtol, atol=rtol * 1e-3)
    assert stats.f_evals > 7 * stats.steps and stats.gradient_error is not None


def wide_system(width):
    """Decay rates over five decades, mixed so that elimination must exchange rows."""
    rng = np.random.default_rng(0)
    basis = np.eye(width)[rng.permutation(width)] + rng.normal(size=(width, width)) / width
    return basis @ np.diag(-np.logspace(-1, 4, width)) @ np.linalg.inv(basis)


def assert_solves_dense_system(rig, width):
    """Time runs at the speed `2 t`, so the solution at one is that of the matrix exponential."""
    given, starts = wide_system(width), np.cos(np.arange(2 * width)).reshape(2, width)
    matrix, y0 = rig.leaf(given, torch.float64), rig.leaf(starts, torch.float64)
    options = {"per_sample": True, "rtol": 1e-8, "atol": 1e-10}
    ys = rig.solve(lambda t, y: 2 * t[:, None] * y @ matrix.T, y0, [0, 1], **options, **STIFF).ys
    ys[1].sum().backward()
    assert_near(ys[1], starts @ expm(given).T, 1e-6)
    assert_near(y0.grad, [expm(given).sum(axis=0)] * 2, 1e-6)
    assert_near(matrix.grad, expm_frechet(given.T, np.outer(np.ones(width), starts.sum(axis=0)))[1], 1e-6)


@pytest.mark.parametrize("width", [2, 7], ids=["a thread", "a block"])
@pytest.mark.slow
def test_a_dense_system_that_reads_the_time(any_target, only_kernels, width):
    assert_solves_dense_system(any_target, width)


@pytest.mark.slow
def test_32_numbers_in_double_precision_fit(fused, only_kernels):
    assert_solves_dense_system(fused, 32)


def test_32_numbers_fit_on_a_gpu_when_each_is_indexed_on_its_own():
    def chain(t, y, k):
        return torch.stack([t * y[:, i - 2] - k[i] * y[:, i] * y[:, i - 1] for i in range(32)], dim=1)

    y0, k = torch.ones(2, 32).double(), torch.ones(32).double().requires_grad_()
    problem = AuditedProblem(chain, y0, [0, 1], (k,), options={"per_sample": True, **STIFF})
    assert forecast_engine(None, problem, "cuda", downloads=False).engine == "fused"


@pytest.mark.parametrize("options", [{}, {"per_sample": True}], ids=["shared steps", "per sample"])
@pytest.mark.slow
def test_a_batch_has_a_small_jacobian_for_each_row(any_target, only_kernels, options):
    rates, y0 = any_target.leaf([ROBERTSON.rates] * 150), any_target.tensor([ROBERTSON.y0] * 150)
    solution = any_target.solve(
        ROBERTSON.torch_field, y0, ROBERTSON.times, args=(rates,), atol=1e-8, **options, **STIFF
    )
    (solution.ys * any_target.tensor(ROBERTSON.weights)[:, None]).sum().backward()
    np.testing.assert_allclose(to_numpy(solution.ys[-1]), [D5] * 150, rtol=1e-4)
    np.testing.assert_allclose(to_numpy(rates.grad), [ROBERTSON.reference()[1]] * 150, rtol=1e-3)


@pytest.mark.parametrize("options", [{"rtol": 1e-7}, {"dt": 0.02, "rtol": 1e-10}], ids=["adaptive", "fixed"])
@pytest.mark.slow
def test_a_network_backward_in_time_and_across_a_stop(any_target, options):
    f, times = Network().double().to(any_target.device), [0.5, 0.3, 0]
    inputs = [y0 := any_target.leaf(torch.randn(2, 3), torch.float64), *f.parameters()]
    found = torch.autograd.grad(loss_of(any_target.solve(f, y0, times, stops=[0.2], **options, **STIFF).ys), inputs)
    assert_near(as_vector(found), as_vector(torch.autograd.grad(loss_of(reference_solve(f, y0, times)), inputs)), 1e-6)


@pytest.mark.slow
def test_a_switch_moves_with_its_threshold(any_target):
    """A fast copy follows a state that rises at the rate 1 up to `level`, and then at the rate 3."""
    level = any_target.leaf(0.4, torch.float64)

    def f(t, y):
        return torch.stack([3 - 2 * (y[0] < level).to(y), 1e6 * (y[0] - y[1])])

    end = any_target.solve(f, any_target.tensor([0, 0], torch.float64), [0, 1], **STIFF).ys[1, 1]
    assert_near(as_vector([end, *torch.autograd.grad(end, level)]), [0.4 + 3 * 0.6, -2], 1e-5)


@pytest.mark.slow
def test_the_phase_is_restored_after_a_fast_transition(fused, only_kernels):
    pull, y0 = fused.leaf(1.0, torch.float64), fused.tensor([2.0, 0.0], torch.float64)
    solution = fused.solve(lambda t, y: relaxation(y, 1e3, pull, torch), y0, [0, 1.2], rtol=1e-3, atol=1e-3, **STIFF)
    solution.ys[1, 0].backward()
    ends = [
        solve_ivp(lambda t, y, x=x: relaxation(y, 1e3, x, np), (0, 1.2), [2, 0], "LSODA", rtol=1e-10, atol=1e-10).y
        for x in (0.999, 1.001)
    ]
    assert_near(pull.grad, (ends[1][0, -1] - ends[0][0, -1]) / 0.002, 3e-2)


@pytest.mark.slow
def test_a_resting_oscillator_gets_the_steps_that_its_gradient_needs(fused, only_kernels):
    y0 = fused.leaf([0.0, 0.0, 1.0])
    solution = fused.solve(lambda t, y: torch.stack([60 * y[1], -60 * y[0], -y[2]]), y0, [0, 1], rtol=1e-3, **STIFF)
    solution.ys[1, 0].backward()
    assert_near(y0.grad, [math.cos(60), math.sin(60), 0], 3e-2)


@pytest.mark.slow
def test_float32_is_loud_where_it_cannot_hold_the_gradient_also_once_the_solve_repeats(fused):
    rates, y0 = fused.leaf(ROBERTSON.rates), fused.tensor(ROBERTSON.y0)

    def gradient(end):
        ys = fused.solve(ROBERTSON.torch_field, y0, [0, end], args=(rates,), atol=1e-18, rtol=1e-3, **STIFF).ys
        return torch.autograd.grad(ys[1, 0].log(), rates)[0] * rates

    for _ in range(5):
        assert_near(gradient(1e8), [-2, -1, 2], 3e-3)
    with pytest.warns(oa.AccuracyWarning, match="too stiff for torch.float32"):
        gradient(3e9)


def test_a_row_that_blows_up_leaves_the_others_and_the_shared_gradient(fused):
    rate, options = fused.leaf(1.0), {"per_sample": True, "throw": False, "rtol": 1e-3, "max_steps": 60}
    solution = fused.solve(lambda t, y: rate * y * y, fused.tensor([[0.25], [4.0]]), [0, 1], **options, **STIFF)
    solution.ys[1, 0].sum().backward()
    assert solution.success.tolist() == [True, False]
    assert_near(as_vector([solution.ys[1, 0], rate.grad]), [1 / 3, 1 / 9], 1e-3)


@pytest.mark.slow
def test_a_newton_failure_in_a_fixed_step_is_named(fused):
    with pytest.raises(oa.SolveError, match="Newton's iteration did not converge"):
        fused.solve(
            ROBERTSON.torch_field,
            fused.tensor(ROBERTSON.y0),
            [0, 1],
            args=(fused.tensor(ROBERTSON.rates),),
            dt=0.01,
            **STIFF,
        )


def test_auto_fuses_a_single_system_and_follows_its_parameter(auto):
    amplitude = auto.leaf(1.0)
    f = tracking(1e5, amplitude)
    for value in (1.0, 2.0, 3.0, 4.0, 5.0):
        amplitude.data.fill_(value)
        solution = oa.solve(f, amplitude[None], [0, 1], **STIFF)
        end = solution.ys[1, 0]
        assert_near(as_vector([end, *torch.autograd.grad(end, amplitude)]), math.cos(1) * np.array([value, 1]))
    assert solution.stats.engine == "fused"


def test_what_needs_the_stages_of_every_step_is_not_fused(fused):
    with pytest.raises(ValueError, match="gradient of a time with an implicit method"):
        fused.solve(tracking(1e4), fused.tensor([1.0]), fused.leaf([0.0, 1.0]), **STIFF)


class Lowered(ExplicitRungeKutta):
    """As a subclass, it does not get the driver's own explicit step."""


class ScalesGradients(ExplicitRungeKutta):
    def step_vjp(self, step):
        found = super().step_vjp(step)
        step.totals[:] = [2 * x for x in step.totals]
        return found


class Branches(ExplicitRungeKutta):
    def step(self, step):
        return super().step(step) if step.dt.sum() > 0 else None


def solve_with(rig, monkeypatch, kind, *args, **options):
    monkeypatch.setitem(methods._METHODS, kind.__name__, lambda: kind(methods.named_method("tsit5")))
    return rig.solve(*args, method=kind.__name__, **options)


def test_a_lowered_explicit_method_takes_the_steps_of_the_drivers_own(any_target, monkeypatch):
    f = Network().double().to(any_target.device)
    inputs = [y0 := any_target.leaf(torch.randn(5, 3), torch.float64), *f.parameters()]
    found = solve_with(any_target, monkeypatch, Lowered, f, y0, [0, 0.3, 2])
    assert found.stats.steps == any_target.solve(f, y0, [0, 0.3, 2]).stats.steps
    expected = torch.autograd.grad(loss_of(reference_solve(f, y0, [0, 0.3, 2])), inputs)
    assert_near(as_vector(torch.autograd.grad(loss_of(found.ys), inputs)), as_vector(expected), 1e-6)


@pytest.mark.parametrize(("kind", "reason"), [(ScalesGradients, "changes the gradients"), (Branches, "no rule")])
def test_a_stepper_that_cannot_be_lowered_is_refused(fused, monkeypatch, kind, reason):
    with pytest.raises(ValueError, match=reason):
        solve_with(fused, monkeypatch, kind, lambda t, y: -y, fused.leaf([1.0]), [0, 1])
