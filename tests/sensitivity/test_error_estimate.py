"""The estimate of a gradient's error, and when it is made."""

import math
import warnings

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.helpers import Decay, assert_near

import odeadjoint as oa


@pytest.fixture(autouse=True)
def no_history():
    oa.clear_graph_cache()


def test_a_term_that_is_hidden_by_a_difference(rig, adjoint):
    k = rig.leaf(0.002)
    ys = rig.solve(lambda t, y: (k - 0.002) * torch.sin(40 * t) - y, rig.tensor(1.0), [0, 2], adjoint=adjoint).ys
    ys[-1].backward()
    assert_near(k.grad, (math.sin(80) - 40 * math.cos(80) + 40 * math.exp(-2)) / 1601, 3e-3)


def bounce_height(k, end=3.0):
    """Of a ball dropped from one metre onto a spring, for an `end` at which it is in the air."""
    speed, rate = math.sqrt(2 * 9.81), math.sqrt(k)
    fall, contact = speed / 9.81, 2 * (math.pi - math.atan(speed * rate / 9.81)) / rate
    phase = (end + fall) % (2 * fall + contact) - fall
    return 1 - 9.81 * phase**2 / 2


HEIGHT_BY_STIFFNESS = (bounce_height(400.01) - bounce_height(399.99)) / 0.02  # the derivative at k = 400


def test_a_kink_that_is_never_crossed_does_not_excuse_a_state_at_rest(rig):
    y0 = rig.leaf([0.0], torch.float64)
    rig.solve(lambda t, y: -3 * y / (1 + y.abs() ** 2), y0, [0, 0.4]).ys[-1].backward()
    assert_near(y0.grad, [math.exp(-1.2)], 1e-6)


def ball(k):
    return lambda t, y: torch.stack([y[..., 1], k * (-y[..., 0]).relu() - 9.81], dim=-1)


def test_a_contact_force(rig):
    k = rig.leaf(400.0)
    for count in range(1 if rig.is_mps else 4):  # the last repeats the steps that the checks found necessary
        solution = rig.solve(ball(k), rig.tensor([1.0, 0.0]), [0, 3])
        (gradient,), stats = torch.autograd.grad(solution.ys[-1, 0], k), solution.stats
        assert_near(gradient, HEIGHT_BY_STIFFNESS, 1e-3)
        assert "kinks" in stats.gradient_note and (count or stats.gradient_error < 1e-2)
        assert rig.engine != "eager" or stats.backward_f_evals < 4 * stats.f_evals


@pytest.mark.slow
@pytest.mark.parametrize("stiffness", range(401, 441))
def test_two_gradients_that_agree_by_chance_at_a_kink_do_not_pass(stiffness):
    k = torch.tensor(float(stiffness), requires_grad=True)
    oa.solve(ball(k), torch.tensor([1.0, 0.0]), [0, 3], engine="eager").ys[-1, 0].backward()
    assert_near(k.grad, (bounce_height(stiffness + 0.01) - bounce_height(stiffness - 0.01)) / 0.02, 9.5e-3)


def test_the_first_contact_in_training_is_checked(rig):
    rig.require_real_device("it would take minutes")
    wall = rig.leaf(0.0)

    def f(t, y):
        return torch.stack([y[1], -y[0] - 5 * (y[0] - wall).relu()])

    def final_speed(place):
        def swing(t, y):
            return [y[1], -y[0] - 5 * max(y[0] - place, 0)]

        return solve_ivp(swing, [0, 4], [0, 1], "DOP853", rtol=1e-12, atol=1e-12, max_step=0.02).y[1, -1]

    for place in (1.1, 1.07, 1.04, 1.01, 0.99):
        wall.data.fill_(place)
        (gradient,) = torch.autograd.grad(rig.solve(f, rig.tensor([0.0, 1.0]), [0, 4]).ys[-1, 1], wall)
    assert_near(gradient, (final_speed(0.9901) - final_speed(0.9899)) / 2e-4, 9.5e-3)


def test_a_loss_that_magnifies_the_error_at_a_kink(rig):
    rig.require_real_device("it would take minutes")
    k, height = rig.leaf(400.0), bounce_height(400.0)
    for _ in range(4):
        loss = (rig.solve(ball(k), rig.tensor([1.0, 0.0]), [0, 3]).ys[-1, 0] - (height - 0.02)) ** 2
        assert_near(torch.autograd.grad(loss, k)[0], 0.04 * HEIGHT_BY_STIFFNESS, 1e-2)


@pytest.mark.parametrize("beside", ["a failed row", pytest.param("an event", marks=pytest.mark.unfused)])
def test_the_error_at_a_kink_is_found_whatever_ends_the_solve(rig, beside):
    rig.require_real_device("it would take minutes")
    k = rig.leaf(400.0)
    if beside == "an event":
        y0 = rig.tensor([1.0, 0.0])
        final = rig.solve(ball(k), y0, [0, 4], rtol=1e-4, event=lambda t, y: t - 3 + 0 * y[0]).event_y
    else:
        y0 = rig.tensor([[1.0, 0.0], [math.nan, 0.0]])
        final = rig.solve(ball(k), y0, [0, 3], rtol=1e-4, per_sample=True, throw=False).ys[-1, 0]
    assert abs(final[0].item() - bounce_height(400.0)) < 40e-4  # 30 tolerances from a solve that is within 10


def test_a_batched_gradient_of_a_contact_force(rig):
    rig.require_real_device("it would take minutes")
    k = rig.leaf(400.0)
    final = rig.solve(ball(k), rig.tensor([1.0, 0.0]), [0, 3]).ys[-1]
    (gradients,) = torch.autograd.grad(final, k, rig.tensor(np.eye(2)), is_grads_batched=True)
    assert_near(gradients[0], HEIGHT_BY_STIFFNESS, 1e-2)


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_a_second_derivative_across_a_kink_is_loud(eager, adjoint):
    def final(a, **options):
        return eager.solve(lambda t, y: a + 2 * y.relu(), y0, [0, 2], adjoint=adjoint, **options).ys[-1]

    a, y0 = eager.leaf(1.0), eager.tensor(-1.0)
    with pytest.warns(oa.AccuracyWarning, match="second derivatives"):
        torch.autograd.grad(final(a), a, create_graph=True)
    torch.autograd.grad(final(a, switches=False), a, create_graph=True)
    if not eager.is_mps:
        assert_near(torch.func.grad(final)(a.detach()), (3 * math.e**2 - 1) / 2, 1e-2)
        with pytest.warns(oa.AccuracyWarning, match="second derivatives"):
            torch.func.hessian(final)(a.detach())


def test_a_prepared_contact_force_is_right_or_loud(rig):
    rig.require_real_device("it would take minutes")
    k, y0 = rig.leaf(400.0), rig.tensor([1.0, 0.0])
    plan = oa.prepare(ball(k), y0, [0, 3], engine=rig.engine)
    with warnings.catch_warnings(record=True, action="always") as caught:
        plan(y0, [0, 3]).ys[-1, 0].backward()
    if not any("inaccurate" in str(x.message) for x in caught):
        assert_near(k.grad, HEIGHT_BY_STIFFNESS, 1e-2)


@pytest.mark.parametrize("target", [None, 1e-6])
def test_the_estimate_bounds_the_error_and_meets_the_target(rig, target):
    k, adjoint = rig.leaf(1.0, torch.float64), oa.Checkpoint(gradient_rtol=target)
    solution = rig.solve(lambda t, y: k * y.cos(), rig.tensor(0.0, torch.float64), [0, 3], rtol=1e-4, adjoint=adjoint)
    solution.ys[-1].backward()
    error, estimate = abs(k.grad.item() * math.cosh(3) / 3 - 1), solution.stats.gradient_error
    assert error <= 2 * (target or estimate) and estimate <= (target or 1e-2)


@pytest.mark.parametrize("value", [0, 1, -1e-3, math.nan, "small"])
def test_a_bad_target(value):
    with pytest.raises(ValueError, match="gradient_rtol"):
        oa.Checkpoint(gradient_rtol=value)


def test_estimates_grow_rare_and_change_no_gradient(eager):
    f, y0, checked, gradients = Decay().to(eager.device), eager.tensor([1.0]), [], set()
    for count in range(132):
        gradients.add(torch.autograd.grad((solution := eager.solve(f, y0, [0, 0.5])).ys[-1], f.k)[0].item())
        checked += [count] * (solution.stats.gradient_error is not None)
    assert checked == [0, 1, 130] and len(gradients) == 1


def test_finer_steps_that_were_needed_are_kept_between_estimates(rig):
    k, y0 = rig.leaf(0.0), rig.tensor(1.0)
    for _ in range(4):
        solution = rig.solve(lambda t, y: k * torch.cos(30 * t) + 0 * y, y0, [0, 1])
        assert_near(torch.autograd.grad(solution.ys[-1], k)[0], math.sin(30) / 30, 1e-3)
    assert solution.stats.gradient_error is None and "in place of" in solution.stats.gradient_note


def test_every_row_of_a_jacobian_is_checked(eager):
    k = eager.leaf([1.0, 0.0])
    final = eager.solve(
        lambda t, y: torch.stack([-k[0] * y[0], k[1] * (30 * t).cos()]), eager.tensor([1.0, 1.0]), [0, 1]
    ).ys[-1]
    rows = [torch.autograd.grad(final[i], k, retain_graph=True)[0] for i in (0, 0, 0, 1)]
    assert_near(rows[-1], [0, math.sin(30) / 30], 1e-3)


@pytest.mark.parametrize("method", ["tsit5", "kvaerno5"])
def test_least_squares_costs_no_more_at_its_optimum(eager, method):
    times, y0 = np.linspace(0, 3, 13), eager.tensor(1.0, torch.float64)
    sensitivity, noise = -times * np.exp(-2 * times), np.cos(7 * times)
    noise -= sensitivity * (noise @ sensitivity) / (sensitivity @ sensitivity)
    data, costs = eager.tensor(np.exp(-2 * times) + 0.05 * noise, torch.float64), []
    for rate in (2.0, 2.5):
        oa.clear_graph_cache()
        k = eager.leaf(rate, torch.float64)
        for _ in range(3):
            solution = eager.solve(lambda t, y, k: -k * y, y0, times, args=(k,), method=method, rtol=1e-6)
            (gradient,) = torch.autograd.grad((solution.ys - data).square().sum(), k)
            assert solution.stats.gradient_note == ""
        assert (abs(gradient) < 1e-6) == (rate == 2)
        costs.append(solution.stats.backward_f_evals / solution.stats.steps)
    assert_near(costs[0], costs[1], 0.1)


def van_der_pol(t, y, mu):
    return torch.stack([y[:, 1], mu * (1 - y[:, 0] ** 2) * y[:, 1] - y[:, 0]], dim=1)


@pytest.mark.unfused
def test_the_gradient_of_one_hard_row(rig):
    def position(mu):
        return solve_ivp(
            lambda t, y: [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]], (0, 6), [1, 1], rtol=1e-11, atol=1e-12
        ).y[0, -1]

    mu = rig.leaf([15.0] + [1.0] * 255)
    rig.solve(van_der_pol, rig.tensor(np.ones((256, 2))), [0, 6], args=(mu,)).ys[-1, 0, 0].backward()
    assert_near(mu.grad[0], (position(15.001) - position(14.999)) / 0.002, 5e-3)


def springs(rig, fastest):
    rig.require_real_device("it would take minutes")
    rates = rig.leaf([fastest] + [0.1] * 4095)
    return rig.solve(
        lambda t, y: rates[:, None] * torch.stack([y[:, 1], -y[:, 0]], dim=1), rig.tensor(np.ones((4096, 2))), [0, 40]
    )


@pytest.mark.unfused
def test_a_row_that_shared_steps_solve_badly_is_named(rig):
    with pytest.warns(oa.AccuracyWarning, match="row 0 of the batch.*per_sample=True"):
        springs(rig, 10.0).ys[-1, 1].sum().backward()


def test_that_warning_needs_no_gradient(eager):
    with torch.no_grad():
        assert springs(eager, 0.2).success
        with pytest.warns(oa.AccuracyWarning, match="per_sample=True"):
            springs(eager, 10.0)


def test_a_guard_on_a_decayed_state_costs_one_estimate(eager):
    k = eager.leaf(1.0)
    solution = eager.solve(lambda t, y: -k * y.relu(), eager.tensor(1.0), [0, 1, 200])
    solution.ys.sum().backward()
    assert_near(k.grad, -1 / math.e)
    assert solution.stats.backward_f_evals < 10 * solution.stats.f_evals
