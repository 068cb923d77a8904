"""A plan with `throw=False` runs without the host on a GPU, or on a stand-in for one."""

import gc
import math
import pickle

import numpy as np
import pytest
import torch
from support.helpers import Decay, Network, as_vector, assert_near, decay

import odeadjoint as oa
from odeadjoint.core.device_times import stop_table, time_tables
from odeadjoint.core.layout import Layout
from odeadjoint.core.timeline import make_timeline, read_stops
from odeadjoint.sensitivity import memory


def prepare(rig, *args, **options):
    return oa.prepare(*args, engine=rig.engine, **options)


def test_results_and_counts_are_those_of_a_solve_that_waits(asynchronous):
    rig = asynchronous
    f, y0, t = Network().to(rig.device), rig.leaf(torch.randn(4, 3)), rig.tensor([0, 0.4, 1, 3])
    plans = [prepare(rig, f, y0, t, throw=throw, adjoint=oa.Checkpoint(refine=False)) for throw in (False, True)]
    found, expected = (plan(y0, t) for plan in plans)
    assert type(found) is not type(expected) and isinstance(found, oa.Solution)
    assert_near(found.ys, expected.ys, 1e-6)
    assert_near(*(as_vector(torch.autograd.grad(x.ys.sum(), [y0, *f.parameters()])) for x in (found, expected)), 1e-5)
    assert (found.stats.steps, found.stats.rejected, found.stats.f_evals) == (
        expected.stats.steps,
        expected.stats.rejected,
        expected.stats.f_evals,
    )
    assert abs(found.stats.backward_f_evals - expected.stats.backward_f_evals) <= 1
    stats = pickle.loads(pickle.dumps(found.stats))
    assert type(stats) is oa.Stats and stats.steps == found.stats.steps


def test_steps_beyond_the_expected_ones_are_recomputed(asynchronous):
    k, y0 = asynchronous.leaf(1.0), asynchronous.tensor([1.0, 0.0])
    plan = prepare(asynchronous, lambda t, y: k * torch.stack([y[1], -y[0]]), y0, [0, 0.5], throw=False)
    t = np.linspace(0, 10, 9)
    (gradient,) = torch.autograd.grad(plan(y0, asynchronous.tensor(t)).ys[:, 0].sum(), k)
    assert_near(gradient, -(t * np.sin(t)).sum(), 1e-3)


@pytest.mark.parametrize("stops", [None, [5.0]])
def test_a_full_tape_gives_nan_and_later_calls_get_more_room(asynchronous, monkeypatch, stops):
    monkeypatch.setattr(memory, "_SPARE_BYTES", 0)
    k, y0 = asynchronous.leaf(1.0), asynchronous.tensor([1.0, 0.0])
    plan = prepare(asynchronous, lambda t, y: k * torch.stack([y[1], -y[0]]), y0, [0, 0.1], throw=False, stops=stops)
    solution = plan(y0, [0, 1, 30])
    assert solution.status is oa.Status.TAPE_FULL and solution.ys.isnan().all()
    solution = next(x for _ in range(4) if (x := plan(y0, [0, 1, 30])).success)
    assert_near(torch.autograd.grad(solution.ys[-1, 0], k)[0], -30 * math.sin(30), 1e-3)


@pytest.mark.parametrize("tracked", [False, True])
def test_a_runaway_loop_ends_at_max_steps(asynchronous, tracked):
    y0 = asynchronous.tensor([1.0], grad=tracked)
    solution = prepare(asynchronous, lambda t, y: -1e6 * y, y0, [0, 1e-6], throw=False, max_steps=50)(y0, [0, 1e3])
    assert solution.status is oa.Status.MAX_STEPS and solution.ys.isnan().all()
    assert solution.stats.steps + solution.stats.rejected == 50


@pytest.mark.parametrize("t", [[0, 2, 1], [0, math.nan, 1], [0, 1, math.inf]])
def test_bad_times_on_the_device_give_a_status(asynchronous, t):
    plan = prepare(asynchronous, decay, y0 := asynchronous.leaf([1.0]), [0, 1], throw=False)
    solution = plan(y0, asynchronous.tensor(t))
    assert solution.status is oa.Status.INVALID_TIMES and solution.ys.isnan().all()
    with pytest.raises(ValueError, match=r"sorted|finite"):
        plan(y0, t)


def test_rows_have_their_own_times_and_a_failed_one_harms_no_other(asynchronous):
    rig, f = asynchronous, Decay().to(asynchronous.device)
    y0, t = rig.leaf([math.nan, 1.0, 2.0, 1.0]), rig.tensor([[0, 0, 1, 0], [0.5, 0.2, 0.5, 2], [1, 2, 0, 1]])
    solution = prepare(rig, f, torch.ones_like(y0), [0, 1], throw=False, per_sample=True)(y0, t)
    assert solution.status.tolist() == [oa.Status.NOT_FINITE, 0, 0, oa.Status.INVALID_TIMES]
    assert_near(solution.ys[:, 1:3], np.exp([[0, 0], [-0.2, 0.5], [-2, 1]]) * [1, 2])
    of_k, of_y0 = torch.autograd.grad(solution.ys[-1, solution.success].sum(), [f.k, y0])
    assert_near(of_k, -2 * math.exp(-2) + 2 * math.e)
    assert_near(of_y0, [0, math.exp(-2), math.e, 0])


@pytest.mark.parametrize("t", [[0, 0.5, 2], [2, 1, 0], [1.2, 1.4, 3]])
def test_stops_cut_times_that_are_on_the_device(asynchronous, t):
    k, y0 = asynchronous.leaf(1.0), asynchronous.tensor([0.0])
    plan = prepare(
        asynchronous,
        lambda t, y: k * ((t > 1) & (t <= 1.5)) + 0 * y,
        y0,
        [0, 2],
        throw=False,
        stops=[1.5, 1],
        adjoint=oa.Checkpoint(refine=False),
    )
    ys = plan(y0, asynchronous.tensor(t)).ys[:, 0]
    expected = np.clip(t, 1, 1.5) - np.clip(t[0], 1, 1.5)
    assert_near(ys, expected, 1e-6)
    assert_near(torch.autograd.grad(ys.sum(), k)[0], expected.sum(), 1e-6)


def test_a_gradient_that_would_need_finer_steps_is_reported(asynchronous):
    f, y0 = Decay().to(asynchronous.device), asynchronous.leaf([0.0])
    plan = prepare(asynchronous, f, y0 + 1, [0, 20], throw=False)
    (solution := plan(y0, [0, 20])).ys.sum().backward()
    assert "too coarse" in solution.stats.gradient_note and solution.stats.gradient_error > 0.01
    with pytest.warns(oa.AccuracyWarning, match="earlier call.*too coarse"):
        plan(y0 + 1, [0, 20])


def test_a_plan_estimates_its_first_gradients_and_doubts_a_later_one_at_rest(asynchronous):
    f, y0, errors = Decay().to(asynchronous.device), asynchronous.leaf([1.0]), []
    plan = prepare(asynchronous, f, y0, [0, 2], throw=False)
    for start in (y0, y0, y0, y0, y0 * 0):
        (solution := plan(start, [0, 2])).ys.sum().backward()
        errors.append(solution.stats.gradient_error)
    assert max(errors[:2]) < 1e-4 and errors[2:] == [None] * 3 and "at rest" in solution.stats.gradient_note
    with pytest.warns(oa.AccuracyWarning, match="earlier call.*at rest"):
        plan(y0, [0, 2])


def test_a_state_that_is_too_small_and_late_times_are_reported(asynchronous):
    y0, t = asynchronous.tensor([1.0]), asynchronous.tensor([0, 3], torch.float64)
    plan = prepare(asynchronous, lambda t, y: t.cos() * y, y0, t, throw=False)
    for arguments, message in [((y0 * 1e-12, t), "too small"), ((y0, t + 1e6), "too coarsely")]:
        assert message in plan(*arguments).stats.gradient_note
        with pytest.warns(oa.AccuracyWarning, match=f"earlier call.*{message}"):
            assert not plan(y0, t).stats.gradient_note


def test_narrow_integer_times_do_not_overflow(asynchronous):
    plan = prepare(asynchronous, decay, y0 := asynchronous.tensor([1.0]), [0, 1], throw=False)
    assert_near(plan(y0, asynchronous.tensor([3, 1, 0], torch.uint8)).ys[:, 0], np.exp([0, 2, 3]))
    assert plan(y0, asynchronous.tensor([0, 3, 1, 4], torch.uint8)).status is oa.Status.INVALID_TIMES


def test_an_example_that_needs_finer_steps_warns(asynchronous):
    k = asynchronous.leaf(0.0)
    with pytest.warns(oa.AccuracyWarning, match="too coarse"):
        prepare(asynchronous, lambda t, y: k * (40 * t).cos() - y, asynchronous.tensor([1.0]), [0, 3], throw=False)


def test_a_nested_gradient_is_refused(asynchronous):
    plan = prepare(asynchronous, decay, y0 := asynchronous.leaf([1.0]), [0, 1], throw=False)
    with pytest.raises(NotImplementedError, match="throw=True"):
        torch.autograd.grad(plan(y0, [0, 1]).ys.sum(), y0, create_graph=True)


def test_a_tape_is_freed_without_the_collector(asynchronous):
    plan = prepare(asynchronous, decay, y0 := asynchronous.leaf([1.0]), [0, 1], throw=False)

    def tapes():
        return sum(type(x).__name__ in ("BatchedTape", "FusedTape") for x in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = tapes()
        solutions = [plan(y0, [0, 1]) for _ in range(3)][1:]
        sum(x.ys.sum() for x in solutions).backward()
        assert tapes() == before and all(x.success for x in solutions)
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("stops", [None, [1.3, 2.5], [[1.7, 2.2]]])
@pytest.mark.parametrize("t", [[0.1, 1, 3.3], [3.3, 2, 0.1], [[1.1, 3.1], [2.9, 1.1]]])
@pytest.mark.parametrize("start", [0, 1000])
def test_times_on_the_device_follow_the_rules_of_those_on_the_host(dtype, stops, t, start):
    y0, stops = torch.ones(2), stops and np.array(stops) + start
    t, layout = torch.tensor(np.array(t) + start).to(dtype), Layout(y0, per_sample=True)
    expected = make_timeline(t, stops, layout).tables(y0)
    numbers, eps = read_stops(stops, layout)
    segments, outputs, spans, is_valid = time_tables(None, t, stop_table(numbers, y0, eps))
    segments = segments[(segments[:, 3] > segments[:, 2]).any(dim=1)]
    used = (expected.segments[:, 3:4] > expected.segments[:, 2:3]).expand_as(segments)
    assert is_valid.all() and torch.equal(outputs, expected.outputs) and torch.equal(spans, expected.spans)
    assert torch.equal(segments[used], expected.segments[used])
