"""What happens at the very zero of an event: tests of the side, ties, switches and knots. Values are closed forms."""

import math

import numpy as np
import pytest
import torch
from support.helpers import assert_near

import odeadjoint as oa


def spikes(threshold):
    return oa.Event(lambda t, y: y - threshold, 1, reset=lambda t, y: torch.where(y >= threshold, 0.0, y))


def test_a_step_that_is_late_by_a_rounding_is_not_repeated(fused):
    height = 1.9547738693467336
    y0, event = fused.tensor([height, 0.0], torch.float64), oa.Event(lambda t, y: y[0], -1)
    solution = fused.solve(lambda t, y: torch.stack([y[1], -9.81 + 0 * t]), y0, [0, 2.5], event=event)
    assert_near(solution.event_t, math.sqrt(2 * height / 9.81), 1e-8)


@pytest.mark.parametrize("is_past", [torch.ge, torch.gt])
def test_a_reset_sees_a_state_that_is_past_the_zero(rig, is_past):
    currents = np.linspace(1.1, 3, 100)
    current, periods = rig.tensor(currents), np.log(currents / (currents - 1))
    event = oa.Event(lambda t, y: y - 1, 1, reset=lambda t, y: torch.where(is_past(y, 1), 0.0, y))
    solution = rig.solve(lambda t, y: current - y, 0 * current, [0, 2], event=event, per_sample=True)
    assert_near(solution.ys[-1], currents * (1 - np.exp(-(2 % periods))), 3e-4)


@pytest.mark.parametrize(("speed", "position", "count"), [(1.0, 0.7, 2), (2.0, 0.9, 4), (3.0, 0.9, 7)])
def test_a_reset_finds_out_which_wall_was_hit(rig, speed, position, count):
    def reflect(t, y):
        return torch.stack([y[0], torch.where((y[0] <= 0) | (y[0] >= 1), -y[1], y[1])])

    event = oa.Event(lambda t, y: torch.stack([y[0], 1 - y[0]]), -1, reset=reflect)
    solution = rig.solve(lambda t, y: torch.stack([y[1], 0 * y[1]]), rig.tensor([0.5, speed]), [0, 2.2], event=event)
    assert solution.event_count == count
    assert_near(solution.ys[-1, 0], position)


@pytest.mark.parametrize("current", [1.63, 1.76, 2.15])
def test_entries_that_reach_zero_within_a_rounding_are_both_reset(rig, current):
    thresholds = rig.tensor([1.0, 3.0])
    drive = current * thresholds
    solution = rig.solve(lambda t, y: drive - y, 0 * drive, [0, 2], event=spikes(thresholds))
    assert_near(solution.ys[-1] / thresholds, [current * (1 - math.exp(-(2 % math.log(current / (current - 1)))))] * 2)


def test_a_gradient_through_a_tie_warns(rig):
    current = rig.leaf([1.5, 1.5])
    with pytest.warns(oa.AccuracyWarning, match="reached zero together"):
        rig.solve(lambda t, y: current - y, rig.tensor([0.0, 0.0]), [0, 2], event=spikes(1.0))


def test_a_gradient_through_a_jump_across_zero_warns(rig):
    level = rig.leaf(1.0)
    event = oa.Event(lambda t, y: (y - level).floor() + 0.5, 1, reset=lambda t, y: 0 * y)
    with pytest.warns(oa.AccuracyWarning, match="jumped across zero"):
        solution = rig.solve(lambda t, y: 1 + 0 * y, rig.tensor(0.0), [0, 1.5], event=event)
    assert_near(solution.ys[-1], 0.5)


def test_a_switch_on_the_surface_of_an_event(rig):
    """The time of the event follows from the slope that led there."""
    level = rig.leaf(1.0)

    def f(t, y):
        return torch.where(y > level, 5.0, 1.0)

    stopped = rig.solve(f, rig.tensor(0.0), [0, 1.5], event=lambda t, y: y - level)
    assert_near(torch.autograd.grad(stopped.event_t, level)[0], 1.0)
    event = oa.Event(lambda t, y: y - level, 1, reset=lambda t, y: 0 * y)
    assert_near(torch.autograd.grad(rig.solve(f, rig.tensor(0.0), [0, 1.5], event=event).ys[-1], level)[0], -1.0)
    assert_near(oa.jacobian(f, rig.tensor(0.0), [0, 1.5], wrt=[level], event=event).jacobians[0][-1], -1.0)


@pytest.mark.parametrize(("direction", "count"), [(1, 4), (-1, 3), (0, 7)])
def test_a_sawtooth_rises_through_zero_and_jumps_back(rig, direction, count):
    event = oa.Event(lambda t, y: t % 12 - 6, direction, reset=lambda t, y: y + 1)
    assert_near(rig.solve(lambda t, y: 0 * y, rig.tensor(0.0), [0, 45], event=event).ys[-1], count)


def test_a_spike_in_a_signal_that_only_the_event_reads(rig):
    u = oa.Signal(rig.tensor(range(40)), rig.tensor([2.0 * (i == 33) for i in range(40)]))
    assert_near(rig.solve(lambda t, y: 0 * y, rig.tensor(1.0), [0, 39], event=lambda t, y: u(t) - y).event_t, 32.5)


def test_a_reset_under_torch_func():
    def end(current):
        return oa.solve(lambda t, y: current - y, torch.tensor(0.0), [0, 1.5], event=spikes(1.0)).ys[-1]

    assert_near(torch.func.grad(end)(torch.tensor(1.5)), 1 + 3 * math.exp(-1.5))
