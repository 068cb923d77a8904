"""Events with a reset, and events together with jumps. Expected values are closed forms in float64."""

import math

import numpy as np
import pytest
import torch
from hybrid.closed_forms import BALL, ball_problem, exact_ball, wide
from support.helpers import as_vector, assert_near

import odeadjoint as oa


def bounce(rig, height, gravity, restitution, floor, t, direction=-1, **options):
    f, y0, event = ball_problem(height, gravity, restitution, floor, direction)
    return rig.solve(f, y0, t, event=event, **options)


def check_ball(rig, values=BALL, **options):
    inputs, truth, times = [rig.leaf(x) for x in values], [wide(x) for x in values], [0.0, 0.3, 1.0, 3.0]
    solution = bounce(rig, *inputs, times, **options)
    states, counts = zip(*(exact_ball(*truth, end) for end in times), strict=True)
    assert solution.event_count == counts[-1] > 2 and solution.event_t is None
    assert_near(solution.ys, expected := torch.stack(states))
    found, expected = (torch.autograd.grad(x.square().sum(), z) for x, z in ((solution.ys, inputs), (expected, truth)))
    assert_near(as_vector(found), as_vector(expected), 3e-4)


def test_a_bouncing_ball_with_every_adjoint(rig, adjoint):
    if adjoint == "direct" and rig.engine != "eager":
        pytest.skip("only the eager engine serves it")
    check_ball(rig, adjoint=adjoint)


@pytest.mark.parametrize(
    "options",
    [
        {"direction": 0},
        {"dt": 0.1},
        {"stops": [0.5, 2.0]},
        pytest.param({"method": "rk4", "dt": 0.1}, marks=pytest.mark.unfused),
        {"method": "kvaerno5"},
    ],
    ids=lambda x: "-".join(map(str, x.values())),
)
def test_other_ways_to_find_the_bounces(rig, options):
    check_ball(rig, **options)


def test_each_row_bounces_on_its_own(any_target):
    heights, rig = [0.5, 2.0, 3.0, 60.0, 1.2], any_target
    inputs, truth = ([make(heights), *map(make, BALL[1:3]), make(0.0)] for make in (rig.leaf, wide))
    solution = bounce(rig, *inputs, [0, 2.5], per_sample=True)
    states, counts = zip(*(exact_ball(x, *truth[1:], 2.5) for x in truth[0]), strict=True)
    assert solution.event_count.tolist() == list(counts)
    assert_near(solution.ys[-1], expected := torch.stack(states))
    found, expected = (
        torch.autograd.grad(x.square().sum(), z) for x, z in ((solution.ys[-1], inputs), (expected, truth))
    )
    assert_near(as_vector(found), as_vector(expected), 3e-4)


def test_second_derivatives(rig):
    inputs, truth = [rig.leaf(x) for x in BALL], [wide(x) for x in BALL]
    ends = bounce(rig, *inputs, [0, 2]).ys[-1], exact_ball(*truth, 2.0)[0]
    found, expected = (
        torch.autograd.grad(torch.autograd.grad(x[0], z[0], create_graph=True)[0], z)
        for x, z in zip(ends, (inputs, truth), strict=True)
    )
    assert_near(as_vector(found), as_vector(expected), 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("restitution", "floor"), [(0.0, 0.0), (0.1, 1.0), (0.5, 0.0), (0.8, 1.0)])
@pytest.mark.parametrize("direction", [-1, 0])
def test_endless_bouncing_is_named(rig, dtype, restitution, floor, direction):
    if rig.engine != "fused" and (dtype, direction) != (torch.float32, -1) and restitution > 0.1:
        pytest.skip("hundreds of bounces take long")
    inputs = [rig.tensor(x, dtype) for x in (floor + 1, 9.81, restitution, floor)]
    with pytest.raises(oa.EndlessEvents, match="endless bouncing") as error:
        bounce(rig, *inputs, [0, 1000], direction)
    rest = math.sqrt(2 / 9.81) * (1 + restitution) / (1 - restitution)
    assert float(str(error.value).split("t=")[1].split(",")[0]) == pytest.approx(rest, rel=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_ball_falls_through_the_floor(fused, dtype):
    """Heights, floors and restitutions vary widely, and the reset acts only below the floor."""
    rng, rows = np.random.default_rng(0), 1000
    restitution = fused.tensor(rng.uniform(-0.1, 0.95, rows).clip(0), dtype)
    floor = fused.tensor(rng.integers(-2, 3, rows) * 10 ** rng.uniform(-3, 2, rows), dtype)
    f, y0, _ = ball_problem(floor + fused.tensor(10 ** rng.uniform(-1.5, 1.5, rows), dtype), floor * 0 + 9.81, 0, 0)

    def reset(t, y):
        return torch.stack([y[:, 0], torch.where(y[:, 0] < floor, -restitution * y[:, 1], y[:, 1])], dim=1)

    event = oa.Event(lambda t, y: y[:, 0] - floor, reset=reset)
    solution = fused.solve(f, y0, [0, 1000], event=event, per_sample=True, throw=False)
    assert (solution.status == oa.Status.ENDLESS_EVENTS).all()


def test_a_row_that_bounces_endlessly_leaves_the_others(rig):
    rig.require_real_device("it is too slow for so many steps")
    inputs = [rig.leaf(x) for x in ([0.01, 2.0], *BALL[1:3], 0.0)]
    solution = bounce(rig, *inputs, [0, 2], per_sample=True, throw=False)
    assert solution.status.tolist() == [oa.Status.ENDLESS_EVENTS, oa.Status.SUCCESS]
    expected = exact_ball(*(truth := [wide(x) for x in (*BALL[:3], 0.0)]), 2.0)[0][0]
    assert_near(*(torch.autograd.grad(x, z[2])[0] for x, z in ((solution.ys[-1, 1, 0], inputs), (expected, truth))))


@pytest.mark.parametrize(("direction", "count"), [(0, 6), (1, 3), (-1, 3)])
def test_a_reset_that_lets_the_state_pass_counts_each_zero_once(rig, direction, count):
    """The state starts on the surface, and the reset only counts."""
    step = rig.tensor([0.0, 0.0, 1.0])
    event = oa.Event(lambda t, y: y[0], direction, reset=lambda t, y: y + step)
    solution = rig.solve(
        lambda t, y: torch.stack([y[1], -y[0], 0 * y[2]]), rig.tensor([0.0, 1.0, 0.0]), [0, 20], event=event
    )
    assert solution.event_count == count
    assert_near(solution.ys[-1], [math.sin(20), math.cos(20), count])


def test_a_neuron_fires_hundreds_of_times(fused):
    rig, current = fused, fused.leaf(2.0)
    event = oa.Event(lambda t, y: y - 1, 1, reset=lambda t, y: 0 * y)
    end = 300 * math.log(2) + 0.3
    solution = rig.solve(lambda t, y: current - y, rig.tensor(0.0), [0, end], event=event)
    count, truth = solution.event_count, wide(2.0)
    expected = truth * (1 - torch.exp(count * torch.log(truth / (truth - 1)) - end))
    assert count == int(end / math.log(2))
    assert_near(torch.autograd.grad(solution.ys[-1], current)[0], torch.autograd.grad(expected, truth)[0], 1e-2)


def test_a_jump_across_the_surface_is_an_event(rig):
    times, weights = rig.leaf([0.5, 1.0]), rig.leaf([0.7, 0.9])
    event = oa.Event(lambda t, y: y - 1, 1, reset=lambda t, y: y - 1)
    solution = rig.solve(lambda t, y: -y, rig.tensor(0.0), [0, 1, 2], event=event, jumps=oa.Jumps(times, add=weights))
    t, w = wide([0.5, 1.0]), wide([0.7, 0.9])
    expected = (w[0] * torch.exp(t[0] - t[1]) + w[1] - 1) * torch.exp(t[1] - 2)
    assert solution.event_count == 1
    assert_near(solution.ys[-1], expected)
    assert_near(
        as_vector(torch.autograd.grad(solution.ys[-1], [times, weights])),
        as_vector(torch.autograd.grad(expected, [t, w])),
    )


def test_events_that_stop_rows_among_jumps(rig):
    """The first row decays to the level after its dose, the second is stopped by its dose, and the last runs on."""
    time, doses, level = rig.leaf([0.5]), rig.leaf([[1.0, -0.5, 9.0]]), rig.leaf(0.4)
    options = {"event": lambda t, y: y - level, "jumps": oa.Jumps(time, add=doses), "per_sample": True}
    solution = rig.solve(lambda t, y: -y, rig.tensor([1.0, 1.0, 1.0]), [0, 0.5, 3], **options)
    t, d, c = truth = wide([0.5]), wide([[1.0, -0.5, 9.0]]), wide(0.4)
    after = torch.exp(-t) + d[0]
    times, ends = (
        torch.cat([t + torch.log(after[0] / c), t]),
        torch.stack([c, after[1], after[2] * torch.exp(t[0] - 3)]),
    )
    assert solution.event_fired.tolist() == [True, True, False] and solution.event_count.tolist() == [1, 1, 0]
    assert_near(solution.ys[1], after)
    for found, expected in ((solution.event_t[:2], times), (solution.ys[-1], ends)):
        assert_near(found, expected)
        gradients = (
            torch.autograd.grad(x.square().sum(), z, retain_graph=True)
            for x, z in ((found, [time, doses, level]), (expected, truth))
        )
        assert_near(*map(as_vector, gradients))


@pytest.mark.parametrize("end", [10.0, 1e6])
def test_an_event_that_stops_the_solve_is_fused(any_target, end):
    rig, gravity = any_target, any_target.leaf(9.81)

    def f(t, y):
        return torch.stack([y[:, 1], -gravity.expand(3)], dim=1)

    y0 = rig.tensor([[1.0, 0.0], [2.0, 0.0], [5.0, 0.0]])
    solution = rig.solve(f, y0, [0, end], event=lambda t, y: y[:, 0], per_sample=True)
    expected = np.sqrt(2 * np.array([1, 2, 5]) / 9.81)
    assert solution.stats.engine == "fused"
    assert_near(solution.event_t, expected, 1e-5)
    assert_near(torch.autograd.grad(solution.event_t.sum(), gravity)[0], -expected.sum() / (2 * 9.81))


@pytest.mark.parametrize(
    ("reset", "error", "message"),
    [
        (lambda t, y: y[:1], ValueError, r"reset returned shape \(1,\), but y0 has shape \(2,\)"),
        (lambda t, y: None, TypeError, "reset returned None"),
        (lambda t, y: (y - 2).sqrt(), oa.NotFinite, "after the jump or the reset at t=0.693"),
        (3, TypeError, "reset must be a function"),
    ],
)
def test_a_bad_reset_is_named(rig, reset, error, message):
    with pytest.raises(error, match=message):
        rig.solve(lambda t, y: -y, rig.tensor([1.0, 1.0]), [0, 2], event=oa.Event(lambda t, y: y[0] - 0.5, reset=reset))


def test_a_layer_keeps_its_reset(eager):
    layer = oa.NeuralODE(
        lambda t, y: torch.ones_like(y), (0, 2.5), event=oa.Event(lambda t, y: y - 1, reset=lambda t, y: 0 * y)
    )
    assert_near(layer(eager.tensor(0.0)), 0.5)
