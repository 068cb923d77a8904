"""Events in `solve`. Expected values are closed forms."""

import math

import numpy as np
import pytest
import torch
from support.helpers import Decay, as_vector, assert_near, decay
from torch import nn

import odeadjoint as oa

LOG_2 = math.log(2)


def flight(t, y, gravity=1.0):
    return torch.stack([y[..., 1], -gravity + 0 * y[..., 1]], dim=-1)


def height(t, y, *args):
    return y[..., 0]


def clock(t, y):
    return torch.ones_like(y)


@pytest.mark.unfused
def test_the_time_and_state_have_all_their_gradients(rig, adjoint):
    inputs = k, c, y0, t0 = [rig.leaf(x) for x in (1.0, 0.5, 1.0, 0.0)]
    solution = rig.solve(lambda t, y: -k * y, y0, [t0, 0.5, 2, 9], event=lambda t, y: y - c, adjoint=adjoint)

    def gradients(x):
        return torch.stack(torch.autograd.grad(x, inputs, retain_graph=True))

    assert solution.event_fired.shape == solution.event_t.shape == () and solution.event_fired and solution.success
    assert_near(solution.ys, [1, math.exp(-0.5), 0.5, 0.5], 1e-5)
    assert_near(solution.event_t, LOG_2, 1e-5)
    assert solution.event_y == 0.5
    assert_near(gradients(solution.event_t), [-LOG_2, -2, 1, 1])
    assert_near(gradients(solution.event_y), [0, 1, 0, 0])
    assert_near(gradients(solution.ys[3]), [0, 1, 0, 0])
    assert_near(gradients(solution.ys[1]), np.array([-0.5, 0, 1, 1]) * math.exp(-0.5))


def test_only_the_event_function_needs_a_gradient(eager, adjoint):
    c = eager.leaf(0.5)
    eager.solve(decay, eager.tensor(1.0), [0, 5], event=lambda t, y: y - c, adjoint=adjoint).event_t.backward()
    assert_near(c.grad, -2.0)


@pytest.mark.unfused
def test_each_row_stops_at_its_own_event_or_at_none(rig, adjoint):
    k, y0 = rig.leaf(1.0), rig.leaf([1.0, 2.0, 50.0])
    solution = rig.solve(
        lambda t, y: -k * y, y0, [0, 1, 3], event=lambda t, y: y - 0.5, per_sample=True, stops=[1.2, 2], adjoint=adjoint
    )
    assert solution.event_fired.tolist() == [True, True, False] and solution.success.all()
    assert solution.event_t[2].isnan() and solution.event_y[2].isnan()
    assert_near(solution.event_t[:2], [0.693147, 1.386294], 1e-5)
    assert_near(solution.ys[1:], [[0.5, 2 / math.e, 50 / math.e], [0.5, 0.5, 50 * math.exp(-3)]], 1e-5)
    (solution.event_t[:2].sum() + solution.ys[2].sum()).backward()
    assert_near(y0.grad, [1, 0.5, math.exp(-3)])
    assert_near(k.grad, -3 * LOG_2 - 150 * math.exp(-3))


@pytest.mark.parametrize("end", [60, 1e3, 1e6])
@pytest.mark.parametrize("zeros", [(3, 4, 50), (3, 3.01, 50), (3, 4, -1)])
def test_zeros_inside_one_step_are_seen(eager, end, zeros):
    def event(t, y):
        return math.prod(y - zero for zero in zeros)

    for dt in (None, end):
        assert_near(eager.solve(clock, eager.tensor(0.0), [0, end], event=event, dt=dt).event_t, 3.0, 1e-6)


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (lambda t, y: torch.sin(y) + 0.999, math.pi + math.asin(0.999)),
        (lambda t, y: torch.sign(y - 7.25), 7.25),
        (lambda t, y: (y - 20).abs() - 0.01, 19.99),
        (lambda t, y: (5 - y).sqrt() - 0.5, 4.75),
        (lambda t, y: 1 / (y + 1) - 0.1, 9.0),
        (lambda t, y: t - 12.5, 12.5),
    ],
    ids=["fast", "jump", "kink", "NaN later", "curved", "time"],
)
def test_awkward_event_functions_in_one_long_step(event, expected):
    assert_near(oa.solve(clock, torch.tensor(0.0), [0, 100], event=event, dt=100).event_t, expected, 1e-6)


def test_an_event_function_that_is_too_rough_warns():
    with pytest.warns(oa.AccuracyWarning, match="may be missed"):
        oa.solve(clock, torch.tensor(0.0), [0, 100], event=lambda t, y: 1.01 + torch.sin(1e3 * y), dt=100)


@pytest.mark.unfused
def test_a_zero_at_the_start_does_not_count(rig):
    y0 = rig.leaf([0.0, 1.0])
    solution = rig.solve(flight, y0, [0, 100], event=height)
    solution.event_t.backward()
    assert_near(solution.event_t, 2.0, 1e-6)
    assert_near(y0.grad, [1, 2])


@pytest.mark.parametrize("direction", [0, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("floor", [0, 0.3])
def test_bounces_chain(eager, direction, dtype, floor):
    bounce, t, y = eager.leaf(0.8, dtype), 0, eager.tensor([floor + 0.5, 0], dtype)
    for _ in range(10):
        solution = eager.solve(flight, y, [t, 50], event=oa.Event(lambda t, y: y[0] - floor, direction))
        t, y = solution.event_t, torch.stack([solution.event_y[0], -bounce * solution.event_y[1]])
    assert_near(t, 1 + 2 * sum(0.8**n for n in range(1, 10)), 1e-5)
    assert_near(torch.autograd.grad(t, bounce)[0], 2 * sum(n * 0.8 ** (n - 1) for n in range(1, 10)))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("direction", "quarters"), [(0, [1, 3, 5]), (-1, [1, 5, 9]), (1, [3, 7, 11])])
def test_the_direction_is_that_of_the_solve_and_a_zero_is_found_once(direction, quarters, sign):
    t, y, event = 0, torch.tensor([1.0, 0]), oa.Event(height, direction)
    for quarter in quarters:
        solution = oa.solve(lambda t, y: torch.stack([y[1], -y[0]]), y, [t, 99 * sign], event=event)
        t, y = solution.event_t, solution.event_y
        assert_near(t, sign * quarter * math.pi / 2, 1e-5)


def test_the_first_of_several_entries_fires(eager):
    levels = eager.leaf([0.9, 0.5, 0.499, 0.5])
    solution = eager.solve(decay, eager.tensor(1.0), [0, 5], event=oa.Event(lambda t, y: y - levels, [1, -1, 0, 0]))
    solution.event_t.backward()
    assert solution.event_fired.tolist() == [False, True, False, True]
    assert_near(levels.grad, [0, -2, 0, 0])


def test_a_nested_state_with_args_and_times_by_row(eager):
    rate, start = eager.leaf([1.0, -2.0]), {"a": eager.tensor([[1.0], [1.0]]), "b": eager.tensor([0.0, 0.0])}
    solution = eager.solve(
        lambda t, y, rate: {"a": -rate[:, None] * y["a"], "b": torch.ones_like(t)},
        start,
        [[0, 1], [5, -4]],
        args=(rate,),
        event=lambda t, y, rate: y["a"] - 0.5,
        per_sample=True,
    )
    assert solution.event_fired.shape == (2, 1)
    assert_near(solution.event_t, [LOG_2, 1 - LOG_2 / 2], 1e-5)
    assert_near(torch.autograd.grad(solution.event_y["b"].sum(), rate)[0], [-LOG_2, -LOG_2 / 4])


def test_dense_output_holds_the_state_from_the_event_on(eager, adjoint):
    c, times = eager.leaf(0.5), eager.leaf([4.0, 0.25])
    solution = eager.solve(decay, eager.leaf(1.0), [0, 5], event=lambda t, y: y - c, dense=True, adjoint=adjoint)
    ys = solution(times)
    assert_near(ys, [0.5, math.exp(-0.25)], 1e-5)
    assert_near(as_vector(torch.autograd.grad(ys.sum(), [c, times])), [1, 0, -math.exp(-0.25)])


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_higher_derivatives_of_the_time(eager, adjoint):
    c = eager.leaf(0.5)
    value = eager.solve(
        lambda t, y: -c * y, eager.tensor(1.0), [0, 5], event=lambda t, y: y * y - c * c, adjoint=adjoint
    )
    value, found = value.event_t, []
    for _ in range(3):
        found.append(value := torch.autograd.grad(value, c, create_graph=True)[0])
    log = math.log(0.5)  # the time is -log(c) / c
    assert_near(torch.stack(found), [4 * (log - 1), 8 * (3 - 2 * log), 16 * (6 * log - 11)])


def test_the_solve_goes_no_further_than_it_must(eager):
    solution = eager.solve(lambda t, y: y * y, eager.tensor(1.0), [0, 1e4], event=lambda t, y: y - 10, max_steps=50)
    assert_near(solution.event_t, 0.9, 1e-5)
    fixed = eager.solve(decay, eager.tensor(1.0), [0, 1e9], event=lambda t, y: y - 0.5, dt=0.1, method="rk4")
    assert fixed.stats.steps == 7


def test_a_gradient_at_rest_is_refined_up_to_a_timed_event():
    y0 = torch.zeros(2, requires_grad=True)
    solution = oa.solve(lambda t, y: 5 * torch.stack([y[1], -y[0]]), y0, [0, 4], event=lambda t, y: t - 2)
    solution.event_y[0].backward()
    assert_near(y0.grad, [math.cos(10), math.sin(10)], 1e-3)


def test_late_times_need_a_wide_event_time():
    t = torch.tensor([1.7e9, 1.7e9 + 5], dtype=torch.float64)
    assert_near(oa.solve(decay, torch.ones(()), t, event=lambda t, y: y - 0.5).event_t - t[0], LOG_2, 1e-5)
    with pytest.warns(oa.AccuracyWarning, match="too coarse for event_t"):
        oa.solve(decay, torch.ones(()), t.tolist(), event=lambda t, y: y - 0.5)


def test_failed_rows_have_no_event_and_harm_no_other(eager, adjoint):
    k, y0 = eager.leaf(1.0), eager.tensor([0.25, 2.0, -1.0, math.nan])
    solution = eager.solve(
        lambda t, y: k * y * y,
        y0,
        [0, 3],
        event=lambda t, y: torch.where(y < 0, (-y - 0.5).detach().sqrt() + 1, y - 0.5),
        per_sample=True,
        throw=False,
        rtol=1e-6,
        adjoint=adjoint,
    )
    assert solution.success.tolist() == solution.event_fired.tolist() == [True, False, False, False]
    solution.event_t[0].backward()
    assert_near(k.grad, -2.0)


def test_an_event_function_without_a_slope_warns_when_a_gradient_is_at_stake():
    with pytest.warns(oa.AccuracyWarning, match="no finite slope"):
        oa.solve(Decay(), torch.ones(()), [0, 1], event=lambda t, y: y.detach() - 0.5)


@pytest.mark.parametrize(
    ("event", "options", "error", "message"),
    [
        (0.5, {}, TypeError, "event must be a function"),
        (lambda t, y: y > 0.5, {}, TypeError, "changes sign"),
        (lambda t, y: None, {}, TypeError, "NoneType"),
        (lambda t, y: y.sum(), {"per_sample": True}, ValueError, r"shape \(2, ...\)"),
        (oa.Event(lambda t, y: y, [1, 0, 1]), {}, ValueError, "direction has shape"),
        (lambda t, y: (y - 0.7).sqrt() + 1, {}, oa.NotFinite, "event function is NaN"),
    ],
)
def test_bad_events_are_named(event, options, error, message):
    with pytest.raises(error, match=message):
        oa.solve(decay, torch.ones(2), [0, 1], event=event, **options)
    with pytest.raises(ValueError, match="direction must"):
        oa.Event(decay, 2)


def test_a_layer_owns_its_event():
    class Threshold(nn.Module):
        def __init__(self):
            super().__init__()
            self.level = nn.Parameter(torch.tensor(0.5))

        def forward(self, t, y):
            return y - self.level

    layer = oa.NeuralODE(Decay(), (0, 5), event=oa.Event(Threshold(), -1))
    layer(torch.ones(())).backward()
    assert list(layer.state_dict()) == ["f.k", "event.level"]
    assert_near(layer.event.level.grad, 1.0)


def test_refined_steps_keep_the_event(adjoint):
    z = torch.zeros((), requires_grad=True)
    solution = oa.solve(
        lambda t, y: 1 + z * torch.sin(5 * t), torch.zeros(()), [0, 0.5, 3], event=lambda t, y: y - 1, adjoint=adjoint
    )
    assert_near(solution.ys, [0, 0.5, 1])
    assert_near(torch.autograd.grad(solution.event_t + solution.ys[2], z)[0], (math.cos(5) - 1) / 5, 1e-3)


def test_an_infinite_slope_in_another_row_does_no_harm(eager):
    a, speeds = eager.leaf(1.0), eager.tensor([1.0, 0.0])
    solution = eager.solve(
        lambda t, y: a * speeds, 0 * speeds, [0, 3], per_sample=True, event=lambda t, y: y.sqrt() - 1
    )
    assert_near(torch.autograd.grad(solution.event_t[0], a)[0], -1.0)


@pytest.mark.parametrize(("dtype", "end"), [(torch.float32, 1e15), (torch.float64, 1e30)])
def test_an_early_event_in_a_vast_interval(dtype, end):
    y0 = torch.tensor([0.02, 0], dtype=dtype)
    for dt in (None, end):
        assert_near(oa.solve(flight, y0, [0, end], event=height, dt=dt).event_t, 0.2, 1e-5)


def test_the_audit_knows_the_event():
    report = oa.audit(Decay(), torch.tensor([2.0]), [0, 0.3, 3], event=lambda t, y: y - 1)
    assert report.ok and not report.findings
    assert all(result.gradient_error < 1e-4 for result in report.adjoints)


def test_an_event_function_may_call_autograd(eager, adjoint):
    """The slope of y^2 / 2 falls to one half at t = ln(2) / k."""

    def event(t, y):
        with torch.enable_grad():
            return torch.autograd.grad(y.square().sum() / 2, y, create_graph=True)[0].sum() - 0.5

    k = eager.leaf(2.0)
    time = eager.solve(lambda t, y: -k * y, eager.tensor([1.0]), [0, 1], event=event, adjoint=adjoint).event_t
    assert_near(time, math.log(2) / 2)
    assert_near(torch.autograd.grad(time, k)[0], -math.log(2) / 4)
