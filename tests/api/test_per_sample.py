import math

import numpy as np
import pytest
import torch
from support.helpers import assert_near

import odeadjoint as oa


@pytest.mark.unfused
@pytest.mark.slow
def test_one_oscillator_among_resting_rows_keeps_its_own_error(rig):
    def solve(y0, **options):
        return rig.solve(lambda t, y: 20 * torch.stack([y[:, 1], -y[:, 0]], dim=1), y0, [0, 1], **options)

    y0 = rig.tensor(np.zeros((4096, 2)))
    y0[0, 0] = 1
    exact = rig.tensor([math.cos(20), -math.sin(20)])
    alone, crowded, separate = solve(y0[:1]), solve(y0), solve(y0, per_sample=True)
    errors = [(x.ys[-1, 0] - exact).norm() for x in (alone, crowded, separate)]
    # The eager engine notices the hard row, and tightens the tolerance for all.
    assert errors[1] < 5 * errors[0] if rig.engine == "eager" else errors[1] > 20 * errors[0]
    assert errors[2] < 1.5 * errors[0]
    assert separate.stats.steps[0] == alone.stats.steps > 2 * separate.stats.steps[1]


def test_each_row_has_its_own_times_direction_and_rate(rig, adjoint):
    t = rig.leaf([[0.0, 1.0, 5.0, 2.0], [0.1, 0.5, 5.0, 2.0], [2.0, 0.5, 5.0, 2.3], [2.5, -1.0, 5.0, 2.4]])
    rates, scale, y0 = rig.leaf([1.0, 2.0, 3.0, 9.0]), rig.leaf(0.7), rig.leaf([1.0, 2.0, 3.0, 4.0])

    def f(t, y):
        if t.shape != (4,):  # an `assert` would bring pytest's import cache among the watched variables
            raise AssertionError(t.shape)
        return scale * rates * torch.cos(t) * y

    ys = rig.solve(f, y0, t, per_sample=True, adjoint=adjoint).ys
    exact = y0 * torch.exp(scale * rates * (t.sin() - t[0].sin()))
    assert_near(ys, exact)
    for a, b in zip(*(torch.autograd.grad(x.square().sum(), [t, rates, scale, y0]) for x in (ys, exact)), strict=True):
        assert_near(a, b)


def test_rows_that_reject_at_different_moments(rig, adjoint):
    """Some rows meet NaN in trial steps, which must not reach the gradient that all rows share."""
    y0, k = rig.leaf([1.0, 1.1, 4.0, 9.0]), rig.leaf(1.0)
    solution = rig.solve(lambda t, y: -k * y.sqrt(), y0, [0, 1, 1.9], per_sample=True, adjoint=adjoint, rtol=1e-4)
    exact = (y0.sqrt() - k * rig.tensor([[0], [1], [1.9]]) / 2) ** 2
    assert solution.stats.rejected[0] > solution.stats.rejected[3]
    for a, b in zip(*(torch.autograd.grad(x.sum(), [y0, k]) for x in (solution.ys, exact)), strict=True):
        assert_near(a, b, 1e-3)


@pytest.mark.unfused
def test_stops_and_dense_output_per_row(rig, adjoint):
    onset, k = rig.tensor([0.25, 0.5, 2.0]), rig.leaf(1.0)
    solution = rig.solve(
        lambda t, y: k * (t >= onset) * y,
        rig.tensor([1, 1, 1]),
        [0, 1],
        stops=onset[None],
        per_sample=True,
        dense=True,
        adjoint=adjoint,
    )
    states = solution([[0.75, 1.0, 0.5], [0.1, 0.6, 0.7]])
    states.sum().backward()
    exposure = np.array([[0.5, 0.5, 0], [0, 0.1, 0]])
    assert_near(states, np.exp(exposure))
    assert_near(k.grad, (exposure * np.exp(exposure)).sum())


def test_failed_rows_leave_the_others_unharmed(rig, adjoint):
    y0, k = rig.leaf([0.1, 1.0, math.nan, 0.2]), rig.leaf(1.0)
    solution = rig.solve(lambda t, y: k * y * y, y0, [0, 0.5, 2], per_sample=True, throw=False, adjoint=adjoint)
    assert solution.success.tolist() == [True, False, False, True]
    assert solution.status.tolist() == [
        oa.Status.SUCCESS,
        oa.Status.STEP_UNDERFLOW,
        oa.Status.NOT_FINITE,
        oa.Status.SUCCESS,
    ]
    assert solution.ys[:, 1:3].isnan().all()
    solution.ys.square()[-1, solution.success].sum().backward()
    healthy = y0[[0, 3]]
    expected = torch.autograd.grad((healthy / (1 - 2 * k * healthy)).square().sum(), [y0, k])
    assert_near(y0.grad, expected[0])
    assert_near(k.grad, expected[1])


def test_a_failed_row_is_named(rig):
    with pytest.raises(oa.StepSizeUnderflow, match=r"row 1 \(1 of 2 failed\).*throw=False"):
        rig.solve(lambda t, y: y * y, rig.tensor([0.1, 1.0]), [0, 2], per_sample=True)


def test_a_row_whose_data_is_not_finite_gets_a_warning(rig):
    k, inputs = rig.leaf(1.0), rig.tensor([1.0, math.nan])
    with pytest.warns(oa.AccuracyWarning, match="row 1 whatever its state"):
        solution = rig.solve(lambda t, y: -k * inputs * y, rig.tensor([1, 1]), [0, 1], per_sample=True, throw=False)
    assert solution.success.tolist() == [True, False]
    assert_near(solution.ys[-1, 0], 1 / math.e)


def test_a_row_that_fails_before_a_stop(rig, adjoint):
    k, y0 = rig.leaf(1.0), rig.tensor([0.1, 1.0])
    problem = (lambda t, y: k * y * y, y0, [0, 1.2, 2])
    solution = rig.solve(*problem, stops=[1.5], per_sample=True, throw=False, adjoint=adjoint)
    solution.ys[-1, 0].backward()
    assert_near(k.grad, 0.02 / 0.64)
    with pytest.raises(oa.StepSizeUnderflow, match=r"at t=(1|1\.0000\d*|0\.9999\d*) "):
        rig.solve(*problem, stops=[1.5], per_sample=True, adjoint=adjoint)


@pytest.mark.parametrize("kind", ["tensor", "list", "plan"])
def test_times_that_end_in_nan_have_no_output(rig, kind):
    times = [[0, 0, 0.5], [0.5, 2, math.nan], [1, math.nan, math.nan]]
    k, y0, t = rig.leaf(0.7), rig.leaf([1.0, 2.0, 3.0]), times if kind == "list" else rig.leaf(times)
    options = {"per_sample": True, "engine": rig.engine}
    solve = oa.prepare(lambda t, y: -k * y, y0, t, **options) if kind == "plan" else None
    solution = solve(y0, t) if solve else oa.solve(lambda t, y: -k * y, y0, t, **options)
    elapsed = np.array(times) - times[0]
    exact = np.array([1, 2, 3]) * np.exp(-0.7 * elapsed)
    np.testing.assert_allclose(solution.ys.numpy(force=True), exact, rtol=1e-4)
    np.testing.assert_array_equal(solution.ts.numpy(force=True), times)
    solution.ys.nan_to_num().sum().backward()
    assert_near(k.grad, np.nansum(-elapsed * exact))
    if kind != "list":
        assert_near(t.grad[1:], np.nan_to_num(-0.7 * exact[1:]))


@pytest.mark.parametrize("times", [[[0, 0], [math.nan, 1], [2, 2]], [[math.nan, 0], [math.nan, 1]]])
def test_nan_before_a_rows_last_time_is_an_error(times):
    for t in (times, torch.tensor(times)):
        with pytest.raises(ValueError, match="t must be finite"):
            oa.solve(lambda t, y: -y, torch.ones(2), t, per_sample=True)
