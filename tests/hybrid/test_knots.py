"""Solves that read a `Signal`. Expected values are integrals of SciPy's interpolants, or closed forms."""

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicSpline
from support.helpers import as_vector, assert_near

import odeadjoint as oa

TIMES, VALUES = np.array([0.0, 0.3, 1.0, 1.1, 2.5, 3.0]), np.array([1.0, -2.0, 0.5, 3.0, 0.0, 1.0])


def area(kind, values, times=TIMES):
    if kind == "cubic":
        return CubicSpline(times, values, bc_type="natural").integrate(times[0], times[-1])
    return np.diff(times) @ (values[:-1] if kind == "previous" else (values[:-1] + values[1:]) / 2)


@pytest.mark.parametrize("kind", ["previous", "linear", "cubic"])
@pytest.mark.parametrize("t", [[0, 3], [3, 0]], ids=["forward", "backward"])
def test_steps_end_at_the_knots(rig, kind, t):
    u, sign = oa.Signal(TIMES, values := rig.leaf(VALUES), kind), np.sign(t[1] - t[0])
    solution = rig.solve(lambda t, y: u(t) + 0 * y, rig.tensor(0.0), t)
    assert_near(solution.ys[-1], sign * area(kind, VALUES), 2e-6)
    assert_near(torch.autograd.grad(solution.ys[-1], values)[0], [sign * area(kind, x) for x in np.eye(6)], 2e-6)
    assert solution.stats.rejected <= (sign < 0)  # an attempt of no length leaves the knot at the start


@pytest.mark.parametrize("lag", [None, 0.25], ids=["at t", "lagged"])
@pytest.mark.parametrize("options", [{}, {"per_sample": True}], ids=["shared", "per sample"])
def test_a_narrow_pulse_is_not_stepped_over(rig, lag, options):
    u = oa.Signal([0, 50, 50.25, 50.5, 100], rig.tensor([0.0, 0.0, 4.0, 0.0, 0.0]))
    y = rig.solve(
        lambda t, y: u(t if lag is None else t - lag) + 0 * y, rig.tensor([0.0, 0.0]), [0, 100], **options
    ).ys[-1]
    assert_near(y, [1, 1])


@pytest.mark.parametrize(
    "options",
    [
        {"method": "rk4", "dt": 0.5},
        {"adjoint": "backsolve"},
        {"method": "kvaerno5"},
    ],
    ids=lambda x: "-".join(map(str, x.values())),
)
def test_other_ways_to_step(rig, options):
    if options.get("adjoint") and rig.engine == "fused":
        pytest.skip("it is declined before the signal is seen")
    u, gain = oa.Signal(TIMES, rig.tensor(VALUES), "previous"), rig.leaf(0.1)
    y = rig.solve(lambda t, y: gain * u(t) * y, rig.tensor(1.0), [0, 3], **options).ys[-1]
    total = area("previous", VALUES)
    assert_near(as_vector([y, *torch.autograd.grad(y, gain)]), np.exp(0.1 * total) * np.array([1, total]))


def test_the_times_of_a_signal_get_gradients(rig):
    u = oa.Signal(times := rig.leaf(TIMES), rig.tensor(VALUES), "previous")
    y = rig.solve(lambda t, y: u(t) + 0 * y, rig.tensor(0.0), [-1, 4]).ys[-1]
    assert_near(torch.autograd.grad(y, times)[0], [0, *-np.diff(VALUES)])


@pytest.mark.parametrize("per_sample", [True, pytest.param(False, marks=pytest.mark.unfused)])
def test_a_controlled_equation_with_ragged_rows(rig, per_sample):
    """`dy = a y dx` has the solution `exp(a (x - x0))`, whatever the path."""
    times = np.stack([TIMES, [0.0, 0.9, 2.0, np.nan, np.nan, np.nan], TIMES**2 / 3], axis=1)
    u, rate = (
        oa.Signal(times, rig.tensor(VALUES[:, None] * [1.0, 0.5, -0.2] + [0, 1, 2] * TIMES[:, None])),
        rig.leaf(0.3),
    )
    y = rig.solve(lambda t, y: rate * y * u.derivative(t), rig.tensor([1.0] * 3), [0, 3], per_sample=per_sample).ys[-1]
    changes = np.array([0.0, 0.75, 6.0])
    assert_near(y, np.exp(0.3 * changes))
    assert_near(torch.autograd.grad(y.sum(), rate)[0], changes @ np.exp(0.3 * changes))


def test_knots_at_late_times(rig):
    u = oa.Signal(TIMES + 100, rig.tensor(VALUES), "previous")
    y = rig.solve(lambda t, y: u(t) + 0 * y, rig.tensor(0.0), [99.9, 103]).ys[-1]
    assert_near(y, area("previous", VALUES) + 0.1)


def test_a_new_signal_for_each_batch(auto):
    gain = auto.leaf(2.0)
    for step in range(8):
        times, values = TIMES * (1 + step / 10), VALUES + step
        u = oa.Signal(times, auto.tensor(values))
        solution = auto.solve(lambda t, y, u=u: gain * u(t) + 0 * y, auto.tensor([0.0]), [0, times[-1]])
        assert_near(torch.autograd.grad(solution.ys[-1, 0], gain)[0], area("linear", values, times), 1e-5)
    assert solution.stats.engine == "fused"
