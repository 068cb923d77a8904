"""The implicit method's values and gradients. Its linear algebra for large states is in test_stiff_large.py."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.helpers import Network, as_vector, assert_near, loss_of, reference_solve, to_numpy
from support.stiff_problems import (
    D5,
    PROBLEMS,
    assert_agrees_with_radau,
    decay_with_a_numpy_backward,
    relaxation,
    tracking,
)

import odeadjoint as oa
from odeadjoint.solvers.steppers.implicit import matrices

STIFF = {"method": "kvaerno5"}
ROBERTSON = PROBLEMS["robertson"]


@pytest.mark.parametrize(
    ("name", "dtype", "rtol"),
    [
        ("robertson", torch.float64, 1e-8),
        ("robertson", torch.float32, 1e-5),
        ("hires", torch.float64, 1e-5),
        ("van_der_pol", torch.float32, 1e-4),
    ],
)
@pytest.mark.slow
def test_classic_problems_agree_with_radau_in_values_gradients_and_steps(eager, name, dtype, rtol):
    problem, atol = PROBLEMS[name], rtol * 1e-3
    stats = assert_agrees_with_radau(eager, problem, dtype, rtol, atol)
    assert stats.steps + stats.rejected <= 3 * problem.radau_steps(rtol, atol)


@pytest.mark.slow
def test_each_row_of_an_ensemble_has_its_own_steps_and_jacobian(rig):
    rates = rig.leaf(np.array(ROBERTSON.rates) * np.array([[1.0], [1e-3], [1.0]]))
    y0, times = rig.tensor([ROBERTSON.y0] * 3), np.outer(ROBERTSON.times, [1, 1e3, 1])
    solution = rig.solve(ROBERTSON.torch_field, y0, times, args=(rates,), per_sample=True, atol=1e-8, **STIFF)
    (solution.ys * rig.tensor(ROBERTSON.weights)[:, None]).sum().backward()
    np.testing.assert_allclose(to_numpy(solution.ys[-1]), [D5] * 3, rtol=1e-4)
    np.testing.assert_allclose(
        to_numpy(rates.grad * rates), [ROBERTSON.reference()[1] * ROBERTSON.rates] * 3, rtol=1e-3
    )
    assert solution.stats.steps.max() < 40


def test_a_graph_has_the_jacobian_without_any_gradient_and_extrapolates_in_time(graph):
    with torch.no_grad():
        solution = graph.solve(tracking(1e4), graph.tensor([1.0]), [0, 1, 2], **STIFF)
    assert_near(solution.ys[:, 0], np.cos([0, 1, 2]), 3e-5)
    assert solution.stats.engine == "graph" and solution.stats.steps < 30


def test_the_order_is_five_and_f_is_never_called_beyond_the_end():
    def f(t, y):
        assert 0 <= t <= 1
        return torch.stack([y[1] * torch.cos(3 * t), -y[0] * y[0] + t])

    y0 = torch.tensor([1.0, 0.5], dtype=torch.float64)
    exact = solve_ivp(lambda t, y: [y[1] * np.cos(3 * t), t - y[0] ** 2], (0, 1), y0, "DOP853", rtol=1e-13, atol=1e-14)
    found = [oa.solve(f, y0, [0, 1], dt=1 / n, rtol=1e-13, engine="eager", **STIFF).ys[-1].numpy() for n in (8, 16, 32)]
    errors = [np.linalg.norm(y - exact.y[:, -1]) for y in found]
    assert math.log2(errors[0] / errors[2]) / 2 > 4.7


def test_one_long_step_damps_a_stiff_component():
    assert oa.solve(lambda t, y: -1e9 * y, torch.ones(1).double(), [0, 1], dt=1, **STIFF).ys[1].abs() < 1e-7


@pytest.mark.parametrize("rate", [1, 1e2, 1e6, 1e10])
def test_outputs_between_steps_meet_the_tolerance_however_stiff(eager, rate):
    times = np.linspace(0, 6, 200)
    solution = eager.solve(tracking(rate), eager.tensor([1.0]), times, rtol=1e-5, atol=1e-5, **STIFF)
    assert np.abs(to_numpy(solution.ys[:, 0]) - np.cos(times)).max() < 6e-5
    assert solution.stats.steps < 70


def test_stops_put_f_on_the_right_side(eager):
    rate = eager.leaf(1e4)
    solution = eager.solve(
        lambda t, y: -rate * (y - torch.where(t < 1, t, -t)), eager.tensor([0.0]), [0, 1, 2], stops=[1], **STIFF
    )
    assert_near(solution.ys[:, 0], [0, 1 - 1e-4, -2 + 1e-4], 1e-6)


def test_an_old_jacobian_does_not_hide_that_the_stiffness_has_gone(eager):
    def f(t, y):
        return torch.stack([-torch.where(t < 1, 1e8, 0.0) * y[0] + torch.where(t < 1, 0.0, 1e-2), -y[1] * y[1]])

    assert_near(eager.solve(f, eager.tensor([0.0, 1.0]), [0, 3], **STIFF).ys[1], [2e-2, 1 / 4], 3e-5)


def test_every_adjoint_gives_the_gradient_and_a_stand_in_says_so(eager, adjoint):
    rate, amplitude, speed, y0 = eager.leaf(1e5), eager.leaf(2.0), eager.leaf(1.5), eager.leaf([2.0])
    times = np.array([0, 0.4, 1])
    solution = eager.solve(tracking(rate, amplitude, speed), y0, times, adjoint=adjoint, **STIFF)
    solution.ys[1:].sum().backward()
    expected = [0, np.cos(1.5 * times[1:]).sum(), -2 * (times * np.sin(1.5 * times)).sum(), 0]
    assert_near(as_vector([rate.grad, amplitude.grad, speed.grad, y0.grad]), expected, 2e-4)
    is_continuous = "interpolate" in str(adjoint).lower() or adjoint == "backsolve"
    assert ("stands in" in solution.stats.gradient_note) == is_continuous


@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=3), "direct"], ids=str)
def test_a_network_that_reads_the_time_backward_in_time(adjoint):
    f, y0, times = Network().double(), torch.randn(2, 3).double().requires_grad_(), [0.5, 0.3, 0]
    inputs = [y0, *f.parameters()]
    found = torch.autograd.grad(loss_of(oa.solve(f, y0, times, adjoint=adjoint, rtol=1e-5, **STIFF).ys), inputs)
    assert_near(as_vector(found), as_vector(torch.autograd.grad(loss_of(reference_solve(f, y0, times)), inputs)), 2e-5)


def late_robertson(end, **options):
    """By then the first species is about `k3**2 / (k1**2 * k2 * t)`. Returns its logarithm's gradient in theirs."""
    rates = torch.tensor(ROBERTSON.rates, requires_grad=True)
    options |= {"args": (rates,), "atol": torch.tensor([1e-12, 1e-18, 1e-7]), "rtol": 1e-3}
    first = oa.solve(ROBERTSON.torch_field, torch.tensor(ROBERTSON.y0), [0, end], **options, **STIFF).ys[1, 0]
    assert_near(first, 1e8 / (0.04**2 * 3e7 * end), 5e-3)
    first.log().backward()
    return rates.grad * rates


@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=128)], ids=str)
def test_float32_holds_a_gradient_over_twelve_decades_of_time(adjoint):
    assert_near(late_robertson(1e8, adjoint=adjoint), [-2, -1, 2], 3e-3)


def test_float32_is_loud_where_it_cannot():
    """The gradient is off by several percent, but two sweeps agree on it."""
    with pytest.warns(oa.AccuracyWarning, match="too stiff for torch.float32"):
        late_robertson(3e9)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_a_transform_of_the_dense_output_is_right_or_refused(transform):
    def slope(amplitude, **options):
        solution = oa.solve(tracking(1e4, amplitude), amplitude, [0, 1], dense=True, **options, **STIFF)
        return transform(solution)(torch.tensor(0.5))

    amplitude = torch.tensor(2.0, requires_grad=True)
    assert_near(slope(amplitude.detach()), -2 * math.sin(0.5), 1e-3)
    assert_near(torch.autograd.grad(slope(amplitude, adjoint="direct"), amplitude)[0], -math.sin(0.5), 1e-3)
    with pytest.raises(NotImplementedError, match="direct"):
        slope(amplitude)


@pytest.mark.slow
def test_a_fast_transition_under_a_forcing_is_checked_on_finer_steps():
    def slope(t, y, drive, library):
        return [y[1], 30 * (1 - y[0] ** 2) * y[1] - y[0] + drive * library.cos(t / 100)]

    drive, y0 = torch.tensor(0.3, dtype=torch.float64, requires_grad=True), torch.tensor([1.3, 0.0]).double()
    solution = oa.solve(lambda t, y: torch.stack(slope(t, y, drive, torch)), y0, [0, 6], rtol=1e-4, atol=1e-6, **STIFF)
    solution.ys[1, 0].backward()
    ends = [
        solve_ivp(slope, (0, 6), y0, "LSODA", args=(x, np), rtol=1e-11, atol=1e-12).y[0, -1] for x in (0.299, 0.301)
    ]
    assert_near(drive.grad, (ends[1] - ends[0]) / 0.002, 1e-2)
    assert solution.stats.gradient_error < 1e-2


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_the_gradient_of_a_time_is_not_the_slope_of_a_noisy_state(eager, adjoint):
    times = eager.leaf([0.0, 0.7, 2.0])
    eager.solve(tracking(1e6), eager.tensor([1.0]), times, adjoint=adjoint, **STIFF).ys[1:].sum().backward()
    assert_near(times.grad, [0, -math.sin(0.7), -math.sin(2)], 1e-3)


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_an_output_at_the_start_moves_as_the_start_does(eager, adjoint):
    times = eager.leaf([[0.0, 2.0], [1.0, 2.0]])  # the second row does not move
    options = {"per_sample": True, "dt": 0.5, "adjoint": adjoint}
    eager.solve(lambda t, y: -1e3 * y, eager.tensor([[1.0], [1e-3]]), times, **options, **STIFF).ys.sum().backward()
    assert_near(times.grad[:, 1], [1, -1])
    assert abs(times.grad[0, 0]) < 1  # of a slope of a thousand


def test_the_gradient_of_the_start_time_is_loud_where_it_cancels():
    times = torch.tensor([0.0, 1.0], requires_grad=True)
    ys = oa.solve(lambda t, y: torch.stack([-1e6 * y[0], 1e6 * y[0] - y[1]]), torch.eye(2)[0], times, **STIFF).ys
    with pytest.warns(oa.AccuracyWarning, match=r"t\[0\]"):
        ys[1, 1].backward()


@pytest.mark.parametrize(("adjoint", "starts"), [("direct", [2.0]), ("checkpoint", [2.0, 1.999])])
@pytest.mark.slow
def test_a_fast_transition_under_plain_autograd_and_in_rows_that_share_steps(adjoint, starts):
    pulls, y0 = torch.ones(len(starts)).double().requires_grad_(), torch.tensor([[x, 0.0] for x in starts]).double()
    options = {"rtol": 1e-3, "atol": 1e-3, "adjoint": adjoint}
    oa.solve(lambda t, y: relaxation(y, 1e3, pulls, torch), y0, [0, 1.2], **options, **STIFF).ys[1, 0, 0].backward()
    ends = [
        solve_ivp(lambda t, y, x=x: relaxation(y, 1e3, x, np), (0, 1.2), [2, 0], "LSODA", rtol=1e-10, atol=1e-10).y[
            0, -1
        ]
        for x in (0.999, 1.001)
    ]
    assert_near(pulls.grad, [(ends[1] - ends[0]) / 0.002, 0][: len(starts)], 3e-2)


def test_a_seed_below_atol_grows(rig):
    y0 = rig.tensor([1.0, 1e-9])
    ys = rig.solve(lambda t, y: torch.stack([-0.1 * y[0], 50 * y[1] * (1 - y[1])]), y0, [0, 10], **STIFF).ys
    assert_near(ys[1], [1 / math.e, 1])


def test_a_nudge_keeps_a_fraction_within_its_range():
    def f(t, y):
        assert y[0] <= 1
        return torch.stack([10 * (1 - y[0]), -y[1]])

    y0 = torch.ones(2, requires_grad=True)
    oa.solve(f, y0, [0, 0.1], **STIFF).ys[1].sum().backward()
    assert_near(y0.grad, np.exp([-1, -0.1]))


@torch.inference_mode()
def test_in_inference_mode_f_may_use_what_was_made_there(eager):
    rates = eager.tensor([1e4, 1.0])
    assert_near(eager.solve(lambda t, y: -rates * y, eager.tensor([1, 1]), [0, 1], **STIFF).ys[1], [0, 1 / math.e])


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_an_event_and_a_dense_output(eager, adjoint):
    speed, level, time = eager.leaf(2.0), eager.leaf(0.5), eager.leaf(0.25)
    options = {"event": lambda t, y: y[0] - level, "dense": True, "adjoint": adjoint}
    solution = eager.solve(tracking(1e6, speed=speed), eager.tensor([1.0]), [0, 5], **options, **STIFF)
    found = torch.autograd.grad(solution.event_t, [speed, level], retain_graph=True)
    assert_near(as_vector([solution.event_t, *found]), [math.pi / 6, -math.pi / 12, -1 / math.sqrt(3)], 1e-3)
    assert_near(torch.autograd.grad(solution(time)[0], time)[0], -2 * math.sin(0.5), 1e-3)


def test_a_stiff_equilibrium_has_its_gradient(eager):
    level = eager.leaf(2.0)
    eager.solve(lambda t, y: -1e6 * (y - level), eager.tensor([2.0]), [0, 1], **STIFF).ys[1, 0].backward()
    assert_near(level.grad, 1.0)


@pytest.mark.parametrize("moving", [0.0, 1.0], ids=["all at rest", "beside a moving part"])
@pytest.mark.slow
def test_long_steps_do_not_damp_the_gradient_of_a_resting_oscillator(moving):
    y0 = torch.tensor([0.0, 0.0, moving], requires_grad=True)
    solution = oa.solve(lambda t, y: torch.stack([60 * y[1], -60 * y[0], -y[2]]), y0, [0, 1], rtol=1e-3, **STIFF)
    solution.ys[1, 0].backward()
    assert_near(y0.grad, [math.cos(60), math.sin(60), 0], 3e-2)


def test_a_gradient_that_would_need_too_many_steps_is_loud():
    y0 = torch.zeros(2, requires_grad=True)
    solution = oa.solve(lambda t, y: torch.stack([1e5 * y[1], -1e5 * y[0]]), y0, [0, 1], max_steps=60, **STIFF)
    with pytest.warns(oa.AccuracyWarning, match="inaccurate.*at rest"):
        solution.ys[1, 0].backward()


def logistic_beside_a_stiff_copy(rate, y0=0.1):
    def f(t, y):
        return torch.stack([rate * y[0] * (1 - y[0]), 1e7 * (y[0] - y[1])])

    return oa.solve(f, torch.tensor([y0, y0]).double(), [0, 1], rtol=1e-5, **STIFF).ys[1, 1]


def test_second_derivatives_and_transforms():
    def exact(rate):
        return 1 / (1 + 9 * torch.exp(-rate))

    rates = torch.tensor([1.0, 2.0], dtype=torch.float64)
    hessian = torch.autograd.functional.hessian
    assert_near(hessian(logistic_beside_a_stiff_copy, rates[0]), hessian(exact, rates[0]))
    for transform in (torch.func.grad, torch.func.jacfwd):
        found, expected = (torch.func.vmap(transform(f))(rates) for f in (logistic_beside_a_stiff_copy, exact))
        assert_near(found, expected)


def test_a_second_derivative_through_a_time_is_right_or_refused():
    time = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)

    def rate(adjoint):
        ys = oa.solve(tracking(1e6), torch.ones(1).double(), [0, time, 1.2], adjoint=adjoint, rtol=1e-7, **STIFF).ys
        return torch.autograd.grad(ys[1, 0], time, create_graph=True)[0]

    assert_near(torch.autograd.grad(rate("direct"), time)[0], -math.cos(1), 2e-3)
    with pytest.raises(NotImplementedError, match="direct"):
        rate("checkpoint")


def test_a_complex_and_a_real_tensor_in_one_state(eager):
    rate, y0 = eager.leaf(2.0), (eager.tensor([1 + 0j], torch.complex64), eager.tensor([[1.0]]))
    # Autograd would differentiate `1j * rate`, a product of two scalars, in complex128.
    wave, copy = eager.solve(lambda t, y: (1j * (rate * y[0]), 1e5 * (y[0].real - y[1])), y0, [0, 1], **STIFF).ys
    copy[1].sum().backward()
    assert_near(wave[1], [np.exp(2j)])
    assert_near(as_vector([copy[1], rate.grad]), [math.cos(2), -math.sin(2)])


def test_a_newton_failure_is_a_rejection_or_with_dt_an_error(eager):
    def f(t, y):
        return -1e4 * y**3 + torch.where(t > 0.5, 1e4, 0.0)

    solution = eager.solve(f, eager.tensor([0.0]), [0, 1], rtol=1e-3, **STIFF)
    assert solution.stats.rejected > 0
    assert_near(solution.ys[1], [1.0])
    with pytest.raises(oa.SolveError, match=r"Newton's iteration did not converge.*t=0.25.*Reduce dt"):
        eager.solve(f, eager.tensor([0.0]), [0, 1], dt=0.25, **STIFF)


def test_a_row_that_blows_up_leaves_the_others_and_the_shared_gradient(eager):
    rate = eager.leaf(1.0)
    options = {"per_sample": True, "throw": False, "rtol": 1e-3, "max_steps": 60}
    solution = eager.solve(lambda t, y: rate * y * y, eager.tensor([[0.25], [4.0]]), [0, 1], **options, **STIFF)
    solution.ys[1, 0].sum().backward()
    assert solution.success.tolist() == [True, False]
    assert_near(as_vector([solution.ys[1, 0], rate.grad]), [1 / 3, 1 / 9], 1e-3)


def test_a_jacobian_that_is_infinite_at_the_start():
    assert_near(oa.solve(lambda t, y: 1 + 0 * y.sqrt(), torch.zeros(1), [0, 1], **STIFF).ys[1], [1.0])


def test_a_field_that_autograd_cannot_see_is_named():
    with pytest.raises(ValueError, match="Jacobian by autograd"):
        oa.solve(lambda t, y: torch.from_numpy(-y.numpy()), torch.ones(2), [0, 1], **STIFF)
    with pytest.raises(oa.MaxStepsExceeded, match="autograd to see"):
        oa.solve(lambda t, y: -1e6 * (y.detach() - t), torch.ones(2), [0, 1], max_steps=50, **STIFF)


def test_a_backward_pass_that_cannot_be_batched():
    decay = decay_with_a_numpy_backward()
    solution = oa.solve(lambda t, y: decay(y - 1), torch.zeros(4), [0, 1], rtol=1e-3, **STIFF)
    assert_near(solution.ys[1], np.ones(4))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0)])
def test_an_empty_state(shape):
    for per_sample in (False, True):
        y0 = torch.zeros(shape, requires_grad=True)
        oa.solve(lambda t, y: -y, y0, [0, 1], per_sample=per_sample, **STIFF).ys.sum().backward()
        assert y0.grad.shape == shape


@pytest.mark.parametrize("function", [oa.odeint, oa.odeint_adjoint])
def test_the_drop_ins_take_it_too(function):
    amplitude = torch.tensor(2.0, requires_grad=True)
    ys = function(tracking(1e6, amplitude), torch.tensor([2.0]), torch.tensor([0.0, 1.0]), rtol=1e-4, **STIFF)
    ys[1, 0].backward()
    assert_near(as_vector([ys[1], amplitude.grad]), np.array([2, 1]) * math.cos(1), 3e-4)


def test_engines_that_cannot_run_it_say_why(graph):
    def f(t, y):
        return -y

    with pytest.raises(ValueError, match="over 256 numbers"):
        graph.solve(f, graph.tensor([1.0] * 257), [0, 1], **STIFF)
    with pytest.raises(ValueError, match="dense Jacobian"):
        oa.solve(f, graph.tensor([[1.0] * 257]), [0, 1], per_sample=True, engine="fused", **STIFF)


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17])
def test_small_matrices_are_inverted_whatever_their_pivots(eager, size):
    given = torch.randn(6, size, size) + 3 * torch.eye(size)
    given[0] = torch.eye(size).roll(1, 0)
    assert_near(matrices.inverse(given.to(eager.device)), np.linalg.inv(given.double().numpy()), 1e-3)


@pytest.mark.slow
def test_the_audit_has_an_implicit_reference():
    amplitude = torch.tensor(2.0, requires_grad=True)
    report = oa.audit(tracking(1e6, amplitude), torch.tensor([2.0]), [0, 0.1], target="cuda", rtol=1e-3, **STIFF)
    assert report.engine == "fused" and all(x.gradient_error < 1e-3 for x in report.adjoints)
