"""Forward sensitivities. Expected values are derivatives of closed forms, in float64."""

import math

import numpy as np
import pytest
import torch
from hybrid.closed_forms import BALL, OUTPUTS, ball_problem, decay_with_jumps, exact_ball
from support.helpers import assert_near

import odeadjoint as oa


def check(rig, values, problem, exact, tolerance=1e-4, **options):
    """`problem` gives the arguments for these inputs, and `exact` the states."""
    inputs, truth = [rig.leaf(x) for x in values], tuple(torch.tensor(x, dtype=torch.float64) for x in values)
    *arguments, own = problem(*inputs)
    result = oa.jacobian(*arguments, wrt=inputs, engine=rig.engine, **own, **options)
    assert_near(result.solution.ys, exact(*truth), tolerance)
    for found, expected in zip(result.jacobians, torch.autograd.functional.jacobian(exact, truth), strict=True):
        assert_near(found, expected, tolerance)
    assert not result.solution.ys.requires_grad and all(x.grad is None for x in inputs)
    return result


def times(t):
    return torch.tensor(t, dtype=torch.float64)[:, None, None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_sample": True},
        {"method": "rk4", "dt": 0.05},
        {"adjoint": "backsolve", "atol": [1e-6, 1e-7]},
        {"method": "kvaerno5"},
    ],
    ids=lambda x: "-".join(x) or "default",
)
def test_parameters_computed_tensors_args_and_the_initial_state(rig, options):
    if options.get("method") == "kvaerno5" and rig.engine == "graph":
        pytest.skip("the state and its sensitivities are too wide for that engine's implicit steps")

    def problem(logs, source, start):
        rates = logs.exp()
        return lambda t, y, source: source - rates * y, start.expand(3, 2) * 2, OUTPUTS, {"args": (source,)}

    def exact(logs, source, start):
        rest = source / logs.exp()
        return (rest + (2 * start - rest) * torch.exp(-logs.exp() * times(OUTPUTS))).expand(-1, 3, 2)

    check(rig, ([0.0, -1.0], 300.0, [[1.0, 50.0]]), problem, exact, **options)


def test_the_sensitivities_are_under_error_control(rig):
    """The state rests, so its own steps would be as long as the interval."""

    def problem(push):
        return lambda t, y: push * torch.sin(20 * t) - y, rig.tensor(0.0), [0, 3], {}

    response = (math.sin(60) - 20 * math.cos(60) + 20 * math.exp(-3)) / 401
    check(rig, [0.0], problem, lambda push: push * times([0, response]).flatten(), 1e-3)


@pytest.mark.parametrize("per_sample", [False, True])
def test_through_jumps_with_a_lag(rig, per_sample):
    def problem(k, doses, lag):
        jumps = oa.Jumps(rig.tensor([0.1, 1.0]) + lag, add=doses)
        return lambda t, y: -k * y, rig.tensor([1.0, 0.0]), OUTPUTS, {"jumps": jumps}

    def exact(k, doses, lag):
        return decay_with_jumps(times([1, 0]).flatten(), k, [0.1 + lag, 1 + lag], lambda i, t, y: y + doses[i])

    check(rig, (0.8, [1.0, 2.0], 0.25), problem, exact, per_sample=per_sample)


def test_through_resets(rig):
    def problem(*inputs):
        f, y0, event = ball_problem(*inputs)
        return f, y0, [0, 1, 3], {"event": event}

    result = check(rig, BALL, problem, lambda *x: torch.stack([exact_ball(*x, t)[0] for t in (0, 1, 3)]), 3e-4)
    assert result.solution.event_count == exact_ball(*map(torch.tensor, BALL), 3)[1]


def test_outputs_after_an_event_follow_it(rig):
    def problem(k, level):
        event = {"event": lambda t, y: y[0] - level}
        return lambda t, y: torch.stack([-k * y[0], torch.ones_like(t)]), rig.tensor([1.0, 0.0]), [0, 5], event

    def exact(k, level):
        return torch.stack([times([1, 0]).flatten(), torch.stack([level, -level.log() / k])])

    solution = check(rig, (0.8, 0.3), problem, exact).solution
    assert_near(solution.event_y, [0.3, -math.log(0.3) / 0.8])


def test_through_switches(rig):
    def problem(level, onset):
        return lambda t, y: (t > onset) * torch.where(y > level, 0.25, 1.0), rig.tensor(0.0), [0, 3], {}

    check(rig, (1.0, 0.5), problem, lambda level, onset: (level + (3 - onset - level) / 4) * times([0, 1]).flatten())


@pytest.mark.unfused
@pytest.mark.parametrize("rows", [2, 12])
def test_rows_that_cross_together(eager, rows):
    def problem(levels):
        return lambda t, y: 2 - (y - levels).sign(), eager.tensor([0.0] * rows), [0, 1], {}

    check(eager, ([1.0] * rows,), problem, lambda levels: (levels + 1 - levels / 3) * times([0, 1])[:, 0])


def test_the_values_of_a_signal(rig):
    def problem(values):
        u = oa.Signal([0, 1, 3], values)
        return lambda t, y: u(t) + 0 * y, rig.tensor(0.0), [0, 3], {}

    check(rig, ([1.0, -2.0, 4.0],), problem, lambda x: (x[0] / 2 + 1.5 * x[1] + x[2]) * times([0, 1]).flatten())


def test_the_steps_of_a_staircase_move_with_its_lag_and_its_knots(rig):
    def problem(lag, knots):
        u = oa.Signal(knots, rig.tensor([0.0, 1.0, 3.0]), "previous")
        return lambda t, y: u(t - lag) + torch.floor(t - lag), rig.tensor(0.0), [0.5, 4], {}

    def exact(lag, knots):
        return (4 - lag - knots[1] + 2 * (4 - lag - knots[2]) + 6 - 3 * lag) * times([0, 1]).flatten()

    check(rig, (0.2, [0.0, 1.5, 2.25]), problem, exact)


def test_a_tensor_of_wrt_that_was_computed_from_another_moves_with_it():
    log = torch.tensor(0.0, requires_grad=True)
    k = log.exp()
    by_log, by_k = oa.jacobian(lambda t, y: -k * y, torch.tensor(1.0), [0, 1], wrt=[log, k]).jacobians
    assert_near(torch.stack([by_log[-1], by_k[-1]]), [-math.exp(-1)] * 2)


def test_a_call_that_has_no_history_to_follow_is_refused():
    p = torch.tensor([1.0, 0.5], requires_grad=True)
    with torch.no_grad(), pytest.raises(RuntimeError, match="outside no_grad"):
        oa.jacobian(lambda t, y: -p[1] * y, p[0].exp(), [0, 1], wrt=[p])


def test_a_nested_state_ragged_times_and_an_unused_tensor(rig):
    k, unused, t = rig.leaf(0.5), rig.leaf([1.0, 2.0]), rig.tensor([[0.0, 0.0], [1.0, 2.0], [3.0, math.nan]])
    y0, options = {"a": rig.tensor([1.0, 2.0])}, {"per_sample": True, "engine": rig.engine}
    by_k, by_unused = oa.jacobian(lambda t, y: {"a": -k * y["a"]}, y0, t, wrt=[k, unused], **options).jacobians
    assert_near(by_k["a"].nan_to_num(7), (-t * y0["a"] * torch.exp(-t / 2)).nan_to_num(7))
    assert by_unused["a"].shape == (3, 2, 2) and not by_unused["a"].nan_to_num(0).any()


def test_a_repeated_jacobian_sees_how_its_inputs_were_computed(auto):
    p, y0 = auto.leaf(0.5), auto.tensor([1.0])
    for factor in [1] * 7 + [2, 3]:
        k = factor * p
        result = oa.jacobian(lambda t, y, k=k: -k * y, y0, [0, 1], wrt=[p])
        assert_near(result.jacobians[0][-1], [-factor * math.exp(-factor / 2)])
    assert result.solution.stats.engine == "fused"


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent.detach()


def test_a_backward_pass_without_a_derivative_is_refused():
    k = torch.tensor(1.0, requires_grad=True)
    with pytest.raises(NotImplementedError, match="Opaque does not allow"):
        oa.jacobian(lambda t, y: k - Opaque.apply(y), torch.ones(2), [0, 1], wrt=[k])


def test_bad_arguments_are_named():
    k, y0 = torch.tensor(1.0, requires_grad=True), torch.ones(2)
    for wrt, t, error, message in [
        (k, [0, 1], TypeError, r"wrt=\[p\]"),
        ([y0], [0, 1], ValueError, r"wrt\[0\] must require grad"),
        ([k, np.ones(1)], [0, 1], TypeError, r"wrt\[1\] must be a real"),
        ([k, k], [0, 1], ValueError, "twice"),
        ([], [0, 1], ValueError, "no entries"),
        ([k], [0, k], NotImplementedError, "t depends on wrt"),
    ]:
        with pytest.raises(error, match=message):
            oa.jacobian(lambda t, y: -k * y, y0, t, wrt=wrt)
