"""Gradients through comparisons, rounding and tables, against closed forms."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.helpers import assert_near, slow
from support.host_threads import COMPILER
from torch import func, nn
from torch.utils.checkpoint import checkpoint

import odeadjoint as oa

E = math.e


def relay(t, y, a):
    return torch.where(y > 1, a / 4, a) + 0 * y


def dose(t, y, duration):
    return (t < duration) / duration - y


def unit_dose(t, y, duration):
    return torch.where(t < duration, 1 / duration, 0) + 0 * y


def infusion(t, y, stop):
    return 1.0 * (t < stop) - y / 2


def pulse(t, y, rate):
    return rate * ((t > 8) & (t < 9)) - y / 10


def branching_pulse(t, y, rate):
    return (rate if 8 < t < 9 else 0) - y / 10


def narrow_pulse(t, y, rate):
    return rate * ((t - 8.5).abs() < 0.5) - y / 10


def both_sides(t, y, a):
    """Between its two comparisons, neither branch is on."""
    return (y <= 1) * a + (y > 1) * a / 4


def duty_cycle(t, y, share):
    return (t % 1 < share) + 0 * y


def far_from_zero(t, y, a):
    return torch.where(y > 300.3, a / 4, a) + 0 * y


def brief_pulse(t, y, width):
    return ((t - 33).abs() < width) + 0 * y


def tank(t, y, rate):
    return -rate * (y.clamp(min=0) > 0) - 0.5 * rate


def leaving_a_plateau(t, y, a):
    return torch.where((y - 1).relu() > 0, a / 4, a)


def equality(t, y, a):
    return torch.where(y.clamp(max=1) == 1, a / 4, a)


PULSE = 10 * (E**-1.5 - E**-1.6)
# The field, its parameter, y0, the end, y there, and its derivative.
CASES = {
    "a threshold": (relay, 1.0, 0.0, 2, 1.25, 0.5),
    "a learnt duration": (dose, 0.5, 0.0, 2, 2 * (E**0.5 - 1) / E**2, (4 - 2 * E**0.5) / E**2),
    "a duration with no effect": (unit_dose, 2.0, 0.0, 3, 1.0, 0.0),
    "a time that is only compared": (infusion, 1.0, 0.0, 2, 2 * (E**0.5 - 1) / E, E**-0.5),
    "a pulse": (pulse, 1.0, 1.0, 24, E**-2.4 + PULSE, PULSE),
    "a pulse of no height": (pulse, 0.0, 1.0, 24, E**-2.4, PULSE),
    "a pulse by abs": (narrow_pulse, 1.0, 1.0, 24, E**-2.4 + PULSE, PULSE),
    "a comparison and its opposite": (both_sides, 1.0, 0.0, 2, 1.25, 0.5),
    "a brief pulse by abs": (brief_pulse, 0.25, 0.0, 70, 0.5, 2.0),
    "a clamped operand": (tank, 1.0, 1.5, 3, -1.0, -1.5),
    "an operand that leaves a plateau": (leaving_a_plateau, 1.0, 0.0, 2, 1.25, 0.5),
    "an equality with a bound": (equality, 1.0, 0.0, 2, 1.25, 0.5),
    "a remainder": (duty_cycle, 0.3, 0.0, 4.5, 1.5, 5.0),
}


def check(rig, case, dtype=torch.float32, tolerance=1e-4, **options):
    f, value, y0, end, final, derivative = case
    p = rig.leaf(value, dtype)
    solution = rig.solve(f, rig.tensor(y0, dtype), [0, end / 3, end], args=(p,), **options)
    solution.ys[-1].backward()
    assert_near(solution.ys[-1], final, tolerance)
    assert_near(p.grad, derivative, tolerance)
    return solution


@pytest.mark.parametrize("name", CASES)
def test_a_switch_in_plain_code(rig, name):
    check(rig, CASES[name])


@pytest.mark.unfused
@pytest.mark.parametrize("name", list(CASES)[:5])
def test_every_adjoint(rig, adjoint, name):
    note = check(rig, CASES[name], adjoint=adjoint).stats.gradient_note
    assert ("stands in" in note) == (adjoint in ("interpolate", "backsolve") or isinstance(adjoint, oa.Interpolate))


@pytest.mark.parametrize("name", ["a threshold", "a learnt duration", "a remainder"])
def test_double_precision(rig, name):
    check(rig, CASES[name], torch.float64, 1e-7)


@pytest.mark.parametrize("method", ["dopri5", "dopri8", "bosh3", "heun", "kvaerno5"])
@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
@pytest.mark.parametrize("name", ["a learnt duration", "a comparison and its opposite"])
def test_every_method(eager, method, adjoint, name):
    check(eager, CASES[name], method=method, adjoint=adjoint, tolerance=3e-4)


def test_a_slow_crossing_far_from_zero(rig):
    check(rig, (far_from_zero, 0.1, 300.0, 10, 300.475, 2.5), tolerance=1e-3)


def test_a_python_branch(eager, adjoint):
    check(eager, (branching_pulse, *CASES["a pulse"][1:]), adjoint=adjoint)


def test_a_switch_and_a_parameter_in_a_later_branch(eager):
    late, level = eager.leaf(1.0), eager.leaf(1.5)

    def f(t, y):
        if t < 1:
            return torch.ones_like(y)
        return torch.where(y > level, late / 4, late)

    eager.solve(f, eager.tensor(0.0), [0, 2]).ys[-1].backward()
    assert_near(torch.stack([late.grad, level.grad]), [0.25, 0.75])


KNOTS = torch.arange(1.0, 24.0)
LOOKUPS = {
    "floor": lambda t: t.floor().long(),
    "cast": lambda t: t.to(torch.int64),
    "int": lambda t: int(t),
    "ceil": lambda t: (t.ceil().long() - 1).clamp(min=0),
    "round": lambda t: (t - 0.5).round().long(),
    "division": lambda t: (2 * t // 2).long(),
    "searchsorted": lambda t: torch.searchsorted(KNOTS.to(t.device), t),
    "bucketize": lambda t: torch.bucketize(t, KNOTS.to(t.device), right=True),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_table_of_rates(eager, lookup):
    rates = eager.leaf([0.05] * 25)
    eager.solve(lambda t, y: -rates[LOOKUPS[lookup](t)] * y, eager.tensor(1.0), [0, 24]).ys[-1].backward()
    assert_near(rates.grad, [-(E**-1.2)] * 24 + [0])


def test_a_table_with_learnt_knots_on_the_graph_engine(graph):
    knots, rates = graph.leaf([0.5, 1.25]), graph.leaf([1.0, 3.0, -2.0])

    def f(t, y):
        return rates.index_select(0, torch.searchsorted(knots, t[None])) + 0 * y

    graph.solve(f, graph.tensor([0.0]), [0, 2]).ys[-1].backward()
    assert_near(knots.grad, [-2, 5])
    assert_near(rates.grad, [0.5, 0.75, 0.75])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (x.sign() + 1) / 2,
        lambda x: torch.heaviside(x, torch.ones_like(x)),
        lambda x: 1 - x.signbit().float(),
        lambda x: (torch.copysign(torch.ones_like(x), x) + 1) / 2,
        lambda x: nn.functional.threshold(x + 2, 2.0, 0.0) / (x + 2),
        lambda x: (x / 4 + 1).trunc(),
        lambda x: (x / 4 + 1).clone().floor_(),
        lambda x: (x + 4 - torch.fmod(x + 4, 4)) / 4,
        lambda x: x / 4 + 1 - (x / 4 + 1).frac(),
        lambda x: torch.zeros_like(x).masked_fill(x >= 0, 1),
        lambda x: torch.ones_like(x).index_put((x < 0,), x.new_zeros(())),
    ],
)
def test_other_ways_to_write_a_step(eager, step):
    onset = eager.leaf([0.7])
    eager.solve(lambda t, y: step(t - onset) - y, eager.tensor([0.0]), [0, 1.5]).ys[-1].backward()
    assert_near(onset.grad, [-(E**-0.8)])


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("starts", [[0.0] * 5, [0.0, 0.5, 0.0, 2.0, -3.0]], ids=["together", "apart"])
def test_each_row_gets_the_term_of_its_own_crossing(rig, per_sample, starts):
    y0, a, level, weights = rig.leaf(starts), rig.leaf([1.0] * 5), rig.leaf(1.0), np.arange(1.0, 6.0)
    ys = rig.solve(lambda t, y: torch.where(y > level, a / 4, a), y0, [0, 0.3, 2], per_sample=per_sample).ys
    (ys[-1] * rig.tensor(weights)).sum().backward()
    start = np.array(starts)
    assert_near(y0.grad, weights * np.where(abs(start) < 1, 0.25, 1))
    assert_near(a.grad, weights * np.where(start < -1, 2, 0.5))
    assert_near(level.grad, 0.75 * weights[abs(start) < 1].sum())


def test_a_team_of_threads_shares_the_slots(any_target):
    """A state this wide gives each trajectory a block."""
    starts = np.linspace(-0.5, 0.9, 48).round(1).reshape(1, 48)
    y0, a = any_target.leaf(starts), any_target.leaf(1.0)
    any_target.solve(relay, y0, [0, 2], args=(a,), per_sample=True).ys[-1].sum().backward()
    assert_near(y0.grad, np.full((1, 48), 0.25))
    assert_near(a.grad, 24)


def test_a_margin_with_a_corner_that_cannot_be_held(rig):
    def f(t, y):
        return (torch.linalg.vector_norm(torch.stack([t - 33, t - 33])) < 0.5) + 0 * y

    assert_near(rig.solve(f, rig.tensor(0.0), [0, 70]).ys[-1], 0.5**0.5)


def test_an_operand_whose_first_dimension_only_has_the_length_of_the_batch(rig):
    y0 = rig.leaf([[0.0, 0.5], [0.25, 0.75]])
    final = rig.solve(lambda t, y: torch.where(y.T > 1, 0.25, 1.0).T, y0, [0, 3], per_sample=True).ys[-1]
    final.sum().backward()
    assert_near(final, 1.5 + y0.detach() / 4)
    assert_near(y0.grad, np.full((2, 2), 0.25))


def test_interpolated_data_does_not_stop_the_steps_at_each_knot(eager):
    knots = eager.tensor(np.linspace(0, 3, 601))
    values = knots.sin()

    def f(t, y):
        i = (torch.searchsorted(knots, t) - 1).clamp(0, 599)
        return torch.lerp(values[i], values[i + 1], (t - knots[i]) / (knots[i + 1] - knots[i])) + 0 * y

    solution = eager.solve(f, eager.tensor(0.0), [0, 3])
    assert_near(solution.ys[-1], 1 - math.cos(3))
    assert solution.stats.steps < 50


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(eager, dtype):
    a = eager.leaf(1.0, dtype)
    solution = eager.solve(relay, eager.tensor(0.0, dtype), [0, 2], args=(a,))
    solution.ys[-1].backward()
    assert_near(a.grad.float(), 0.5, 0.05)
    assert solution.stats.f_evals + solution.stats.backward_f_evals < 2000


def test_only_the_operand_is_in_half_precision(eager):
    a = eager.leaf(1.0)
    eager.solve(lambda t, y: torch.where(y.bfloat16() > 1, a / 4, a), eager.tensor(0.0), [0, 2]).ys[-1].backward()
    assert_near(a.grad, 0.5, 0.05)


@pytest.mark.parametrize("nest", [partial(checkpoint, use_reentrant=False), lambda g, y: torch.vmap(g)(y)])
def test_a_switch_inside_a_checkpoint_or_a_vmap_is_left_to_autograd_with_a_warning(nest):
    y0, adjoint = torch.zeros(2, requires_grad=True), oa.Checkpoint(refine=False)
    with pytest.warns(oa.AccuracyWarning, match="inside a checkpoint"):
        ys = oa.solve(lambda t, y: nest(lambda y: relay(t, y, 1.0), y), y0, [0, 2], adjoint=adjoint).ys
    ys[-1].sum().backward()
    assert_near(ys[-1], [1.25, 1.25], 1e-3)


def test_backward_in_time(rig):
    a, y0 = rig.leaf(1.0), rig.leaf(1.25)
    rig.solve(relay, y0, [2, 0], args=(a,)).ys[-1].backward()
    assert_near(torch.stack([y0.grad, a.grad]), [4, -2])


def test_dry_friction_that_never_sticks(rig):
    """Each half swing loses twice the friction. Three end by t = 10, and the fourth swings about -friction."""
    friction, elapsed = rig.leaf(0.05), 10 - 3 * math.pi

    def f(t, y):
        return torch.stack([y[1], -y[0] - friction * y[1].sign()])

    rig.solve(f, rig.tensor([1.0, 0.0]), [0, 10]).ys[-1, 0].backward()
    assert_near(friction.grad, 7 * math.cos(elapsed) - 1)


def sticking(t, y):
    return torch.stack([y[..., 1], -y[..., 0] - 0.6 * torch.sign(y[..., 1])], dim=-1)


def test_a_state_that_slides_raises_with_the_line(rig):
    line = sticking.__code__.co_firstlineno + 1
    with pytest.raises(oa.SlidingState, match=rf"t=3\.141.*test_switches.py:{line} .*torch.sign"):
        rig.solve(sticking, rig.tensor([1.0, 0.0]), [0, 10], max_steps=100)


def test_only_the_row_that_slides_fails(rig):
    solution = rig.solve(sticking, rig.tensor([[1.0, 0.0], [9.0, 0.0]]), [0, 4], per_sample=True, throw=False)
    assert solution.status.tolist() == [oa.Status.SLIDING, oa.Status.SUCCESS]
    assert_near(solution.ys[-1, 1, 0], -7.2 * math.cos(4 - math.pi) - 0.6)


def test_a_drop_in_function_chatters_on_and_warns():
    y0 = torch.tensor([1.0], requires_grad=True)
    with pytest.warns(oa.AccuracyWarning, match="slides"):
        ys = oa.odeint(lambda t, y: -y.sign(), y0, torch.tensor([0, 1.2]), rtol=1e-3, atol=1e-3)
    assert ys[-1].abs() < 0.02


@pytest.mark.parametrize("stops", ["learnt", "fixed", "a list"])
def test_a_learnt_time_that_is_also_a_stop(rig, stops):
    duration = rig.leaf(0.5)
    given = {"learnt": duration, "fixed": 0.5, "a list": [duration, 1.0, duration]}[stops]
    rig.solve(dose, rig.tensor(0.0), [0, 2], args=(duration,), stops=given).ys[-1].backward()
    assert_near(duration.grad, CASES["a learnt duration"][-1])


@pytest.mark.parametrize("switches", [True, False])
def test_a_stop_gets_the_term_of_a_jump_that_no_operator_shows(eager, adjoint, switches):
    stop, options = eager.leaf([1.0]), {"adjoint": adjoint, "switches": switches}
    ys = eager.solve(lambda t, y: float(t.item() < 1) - y / 2, eager.tensor(0.0), [0, 2], stops=stop, **options).ys
    ys[-1].backward()
    assert_near(stop.grad, [E**-0.5])


def test_each_row_has_its_own_learnt_stop(rig):
    stops = rig.leaf([[0.5, 1.0, 3.0]])
    ys = rig.solve(
        lambda t, y: 1.0 * (t < stops[0]) - y / 2, rig.tensor([0.0] * 3), [0, 2], stops=stops, per_sample=True
    ).ys
    ys[-1].sum().backward()
    assert_near(stops.grad, [[E**-0.75, E**-0.5, 0]])


def final_dose(duration, **options):
    return oa.solve(dose, torch.zeros_like(duration), [0, 2], args=(duration,), **options).ys[-1]


def dose_derivatives(d):
    return (np.exp(d) * (d - 1) + 1) / d**2 / E**2, (np.exp(d) * (d * d - 2 * d + 2) - 2) / d**3 / E**2


@pytest.mark.parametrize("transform", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("has_stop", [False, True])
def test_forward_mode_and_vmap(transform, has_stop):
    durations = torch.tensor([0.5, 1.5], dtype=torch.float64)
    found = func.vmap(transform(lambda d: final_dose(d, stops=d if has_stop else None)))(durations)
    assert_near(found, dose_derivatives(durations.numpy())[0], 1e-7)


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_second_derivatives(adjoint):
    durations = torch.tensor([0.5, 0.5, 1.5], dtype=torch.float64, requires_grad=True)
    (first,) = torch.autograd.grad(final_dose(durations, adjoint=adjoint).sum(), durations, create_graph=True)
    for found, expected in zip(
        (first, *torch.autograd.grad(first.sum(), durations)), dose_derivatives(np.array([0.5, 0.5, 1.5])), strict=True
    ):
        assert_near(found, expected, 1e-6)


def test_second_derivatives_on_a_compiled_engine(compiled):
    duration = compiled.leaf(0.5, torch.float64)
    (first,) = torch.autograd.grad(final_dose(duration, engine=compiled.engine), duration, create_graph=True)
    assert_near(torch.autograd.grad(first, duration)[0], dose_derivatives(0.5)[1], 1e-6)


@pytest.mark.parametrize("odeint", [oa.odeint, oa.odeint_adjoint])
@pytest.mark.parametrize("name", ["a threshold", "a time that is only compared", "a pulse"])
def test_the_drop_in_functions(odeint, name):
    f, value, y0, end, _, derivative = CASES[name]
    p = torch.tensor(value, requires_grad=True)
    odeint(lambda t, y: f(t, y, p), torch.tensor(y0), torch.tensor([0.0, end]), rtol=1e-5)[-1].backward()
    assert_near(p.grad, derivative)


@pytest.mark.parametrize("throw", [True, False])
def test_a_prepared_plan_follows_a_moving_switch(asynchronous, throw):
    y0, duration = asynchronous.tensor(0.0), asynchronous.leaf(0.5)
    plan = oa.prepare(dose, y0, [0, 2], args=(duration,), engine=asynchronous.engine, throw=throw)
    for value in (0.5, 0.6, 0.7, 0.8, 0.9, 1.0):
        duration.data.fill_(value)
        assert_near(torch.autograd.grad(plan(y0, [0, 2], duration).ys[-1], duration)[0], dose_derivatives(value)[0])


def test_repeated_solves_follow_a_moving_switch(asynchronous):
    y0, duration = asynchronous.tensor(0.0), asynchronous.leaf(0.5)
    for value in np.linspace(0.5, 1, 9):
        duration.data.fill_(value)
        solution = asynchronous.solve(dose, y0, [0, 2], args=(duration,))
        assert_near(torch.autograd.grad(solution.ys[-1], duration)[0], dose_derivatives(value)[0])


def test_a_parameter_that_is_only_compared_keeps_a_solve_compiled():
    y0, (rate, level) = torch.zeros(4), (torch.ones((), requires_grad=True) for _ in range(2))
    solutions = [oa.solve(lambda t, y: rate / (1.0 + (y > level)), y0, [0, 2], per_sample=True) for _ in range(7)]
    assert {x.stats.engine for x in solutions[1:]} == {"fused" if COMPILER else "eager"}


@pytest.mark.parametrize("level", [1.1, 1.0], ids=["after the switch", "on it"])
def test_an_event(eager, level):
    a = eager.leaf(1.0)
    eager.solve(relay, eager.tensor(0.0), [0, 2], args=(a,), event=lambda t, y, a: y - level).event_t.backward()
    assert_near(a.grad, -1 - 4 * (level - 1))


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_an_event_where_the_state_would_begin_to_slide(eager, adjoint):
    friction, y0 = eager.leaf(0.5), eager.tensor(2.0)
    solution = eager.solve(lambda t, v: -friction * v.sign(), y0, [0, 9], event=lambda t, v: v, adjoint=adjoint)
    assert_near(torch.autograd.grad(solution.event_t, friction)[0], -8)


def test_the_times_of_the_solve(rig):
    t, a = rig.leaf([0.0, 0.5, 2.0]), rig.tensor(1.0)
    rig.solve(relay, rig.tensor(0.0), t, args=(a,)).ys.sum().backward()
    assert_near(t.grad, [-1.25, 1, 0.25])


def test_switches_can_be_turned_off(rig):
    check(rig, (*CASES["a threshold"][:-1], 1.25), switches=False, adjoint=oa.Checkpoint(refine=False), tolerance=1e-2)


class Spike(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x > 0).to(x.dtype))
    backward = staticmethod(lambda ctx, grad: grad / 2)


@pytest.mark.parametrize(
    "term",
    [
        lambda y: y * (y > 0),
        lambda y: Spike.apply(y),
        lambda y: y + (y.round() - y).detach(),
    ],
    ids=["a hand-written activation", "a surrogate gradient", "a straight-through estimator"],
)
def test_kinks_and_surrogates_are_left_to_autograd(eager, term):
    results = []
    for switches in (True, False):
        y0, options = eager.leaf(np.linspace(-1, 1, 40)), {"switches": switches, "adjoint": oa.Checkpoint(refine=False)}
        solution = eager.solve(lambda t, y: 1 + term(y) / 4, y0, [0, 0.5], rtol=1e-3, **options)
        solution.ys[-1].sum().backward()
        results.append((solution.stats.f_evals, y0.grad.tolist()))
    assert results[0] == results[1]


def test_a_guard_keeps_a_draining_tank_in_its_domain(rig):
    solution = rig.solve(lambda t, y: -torch.where(y > 0, y.sqrt(), 0), rig.tensor(1.0), [0, 1, 3])
    assert_near(solution.ys, [1, 0.25, 0])


def test_a_branch_that_cannot_be_held_still_solves_and_warns(eager):
    def f(t, y):
        return -1 - y.sqrt() if y > 0 else -0.5 + 0 * y

    expected = solve_ivp(lambda y, t: [-1 / (1 + math.sqrt(y))], (1, 0), [0], rtol=1e-10).y[0, -1]
    with pytest.warns(oa.AccuracyWarning, match="switch at test_switches.py.*not finite just beyond"):
        assert_near(eager.solve(f, eager.leaf(1.0), [0, 1]).ys[-1], -0.5 * (1 - expected), 3e-3)


@pytest.mark.parametrize(
    ("solve", "cause"),
    [
        (lambda f, y0: oa.solve(f, y0, [0, 2], dt=0.5), "fixed size"),
        (lambda f, y0: oa.odeint(f, y0, torch.tensor([0, 2.0]), method="rk4"), "fixed size"),
        (lambda f, y0: oa.solve(f, y0.expand(5000), [0, 2], rtol=1e-2), "per_sample=True"),
        slow(lambda f, y0: oa.solve(f, y0 + torch.linspace(0, 1e-3, 300), [0, 2], max_steps=200), "too many crossings"),
    ],
    ids=["dt", "a fixed grid", "too wide", "too many crossings"],
)
def test_a_missing_term_is_named_with_its_line(solve, cause):
    with pytest.warns(oa.AccuracyWarning, match=rf"test_switches.py:{relay.__code__.co_firstlineno + 1} .*{cause}"):
        solve(lambda t, y: relay(t, y, torch.ones(())), torch.zeros(1, requires_grad=True))


def test_an_sde_and_an_argmax_warn_too():
    class Equation(nn.Module):
        noise_type, sde_type = "diagonal", "ito"

        def f(self, t, y):
            return -y.sign()

        def g(self, t, y):
            return torch.ones_like(y)

    y0 = torch.ones(2, 2, requires_grad=True)
    with pytest.warns(oa.AccuracyWarning, match=r"y.sign\(\).*SDE"):
        oa.sdeint(Equation(), y0, [0, 1], method="euler", dt=0.25)
    with pytest.warns(oa.AccuracyWarning, match="argmax.*cannot hold"):
        oa.solve(lambda t, y: y * (y - y0).argmax(1, keepdim=True), y0.detach(), [0, 1])


def test_no_warning_where_no_term_is_needed():
    k = torch.ones((), requires_grad=True)
    assert oa.solve(lambda t, y: k * (t < 1) + 0 * y, torch.zeros(()), [0, 2], dt=0.5).ys.requires_grad
    assert oa.solve(relay, torch.zeros(()), [0, 2], args=(k.detach(),), dt=0.5).success
    with torch.no_grad():
        assert oa.solve(relay, torch.zeros(()), [0, 2], args=(k,), dt=0.5).success


@pytest.mark.unfused
def test_the_dense_output(rig):
    a = rig.leaf(1.0)
    rig.solve(relay, rig.tensor(0.0), [0, 2], args=(a,), dense=True)([0.5, 1.5]).sum().backward()
    assert_near(a.grad, 0.5 + 1.5 / 4)
