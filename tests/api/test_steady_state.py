"""`steady_state`: which equilibrium it finds, its gradients, conserved totals, and its failures."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.helpers import assert_near, slow
from torch import nn
from torch.utils.checkpoint import checkpoint

import odeadjoint as oa
from odeadjoint.core.split import Split

each_dtype = pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5}


def double(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def steady(f, y0, **options):
    return oa.steady_state(f, y0, **{"engine": "eager"} | options)


def root_of(k):
    """A field whose equilibrium is the square root of `k`."""
    return lambda t, y: k - y * y


def exchange(t, y, rates, volumes):
    flow = rates[0] * y[0] - rates[1] * y[1]
    return torch.stack([-flow, flow]) / volumes


def exact_exchange(y0, rates, volumes):
    return rates.flip(0) * (volumes @ y0) / (volumes @ rates.flip(0))


def enzyme(t, y, k):
    free, substrate, bound, product = y
    binding, release = k[0] * free * substrate - k[1] * bound, k[2] * bound - k[3] * free * product
    return torch.stack([release - binding, -binding, binding - release, release])


def robertson(t, y):
    a, b, c = y
    return torch.stack([1e4 * b * c - 0.04 * a, 0.04 * a - 1e4 * b * c - 3e7 * b * b, 3e7 * b * b])


@pytest.mark.parametrize("start", [0.1, 1.9, 2.0, 50.0])
def test_the_gradient_does_not_depend_on_the_start(eager, start):
    k, y0 = eager.leaf([4.0]), eager.leaf([start])
    result = steady(root_of(k), y0)
    by_k, by_y0 = torch.autograd.grad(result.y.sum(), (k, y0))
    assert result.success is True and (result.stats.steps == 0) == (start == 2) and result.stats.f_evals > 0
    assert_near(result.y, [2.0], 2e-7)
    assert_near(by_k, [0.25], 1e-6)
    assert not by_y0.any()


def test_a_network_agrees_with_scipy_and_finite_differences():
    net, bias = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3)).double(), double([1.0, -1.0, 0.5], True)

    def f(t, y, bias):
        return net(y) + bias - y

    def reference():
        with torch.no_grad():
            return solve_ivp(lambda t, y: f(t, double(y), bias), (0, 100), np.zeros(3), rtol=1e-12, atol=1e-13).y[:, -1]

    y = steady(f, double([0.0] * 3), args=(bias,)).y
    assert_near(y, reference(), 1e-10)
    for parameter in (net[0].weight, bias):
        (gradient,), direction = torch.autograd.grad(y.sum(), parameter, retain_graph=True), torch.randn_like(parameter)
        sides = []
        for shift in (1e-4, -2e-4, 1e-4):
            parameter.data += shift * direction
            sides.append(reference().sum())
        assert_near((gradient * direction).sum(), (sides[0] - sides[1]) / 2e-4, 1e-6)


@pytest.mark.parametrize(
    ("f", "start", "expected"),
    [
        (lambda t, y: y - y**3, 1e-3, 1.0),  # Newton's method would go to 0
        (lambda t, y: y - y**3, 0.5, 1.0),  # or to -1
        (lambda t, y: y.sin(), 1.6, math.pi),
        (lambda t, y: y * (y - 1) * (2 - y), 1 + 1e-6, 2.0),
        (lambda t, y: y * (y - 1) * (2 - y), 1 - 1e-6, 0.0),
        (lambda t, y: 6 * (1 - (y - 5).abs()).relu() - y, 1e6, 36 / 7),  # f is linear until it is almost there
        (lambda t, y: y * (y * 1e12 - 1) * (2 - y * 1e12), 1.1e-12, 2e-12),
        (lambda t, y: 1e-12 - y * y, 1.0, 1e-6),
        (lambda t, y: 1 - 1e-12 * y, 0.0, 1e12),
        (lambda t, y: y.sqrt().neg() + 2, 0.0, 4.0),
        slow(lambda t, y: 0.1 * y**2.5 - y, 1.0, 0.0),  # on the edge of f's domain
    ],
)
@each_dtype
def test_it_finds_the_equilibrium_that_the_flow_reaches(f, start, expected, dtype):
    assert_near(steady(f, torch.tensor(start, dtype=dtype)).y, expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("f", "start", "message"),
    [
        (lambda t, y: torch.ones_like(y), [0.0], "grows or drifts"),
        (lambda t, y: y, [1.0], "grows or drifts"),
        (lambda t, y: y * y, [1.0], "blows up"),
        slow(lambda t, y: torch.stack([y[1], (1 - y[0] ** 2) * y[1] - y[0]]), [0.1, 0.0], "limit cycle"),
        (lambda t, y: -(y**3), [1.0], "singular"),
        (lambda t, y: 2 * y - y * y - 1, [2.0], "singular"),
        (lambda t, y: y * (1 - y @ y), [0.3, 0.4], "singular"),
        (lambda t, y: torch.stack([-2 * y[0] * y[1], (2 * y[0] - 1) * y[1], y[1]]), [0.9, 0.1, 0.0], "singular"),
        slow(robertson, [1.0, 0.0, 0.0], "singular"),
        (lambda t, y: y * (1 - y), [0.0], "unstable"),
        (lambda t, y: torch.stack([y[0], -y[1]]), [0.0, 1.0], "unstable"),
        (lambda t, y: torch.stack([y[1], -y[0]]), [0.0, 0.0], "neutrally stable"),
        (lambda t, y: y.log(), [-1.0], "not finite"),
    ],
)
@each_dtype
def test_a_failure_says_why(f, start, message, dtype):
    with pytest.raises(oa.NoSteadyState, match=message):
        steady(f, torch.tensor(start, dtype=dtype))


def test_max_steps_ends_the_search():
    def oscillator(t, y):
        return torch.stack([y[1], -y[0]])

    with pytest.raises(oa.NoSteadyState, match="max_steps"):
        steady(oscillator, torch.ones(2), max_steps=50)
    with pytest.raises(oa.NoSteadyState, match="If the problem is stiff"):
        steady(lambda t, y: torch.tensor([1e6, 1.0]) * (1 - y), torch.zeros(2), method="tsit5", max_steps=50)
    result = steady(oscillator, torch.ones(2), max_steps=50, throw=False)
    assert result.success is False and result.y.isnan().all()


@pytest.mark.parametrize("start", [[1.0, 0.2], [0.3, 0.2]])  # the second is the equilibrium
@each_dtype
def test_a_conserved_total_whose_weights_are_parameters(eager, start, dtype):
    values = start, [2.0, 3.0], [0.5, 4.0]
    inputs, exact = [eager.tensor(x, dtype, True) for x in values], [double(x, True) for x in values]
    results = [
        [y, *torch.autograd.grad(y[0] + y[1] ** 2, own)]
        for y, own in ((steady(exchange, inputs[0], args=inputs[1:]).y, inputs), (exact_exchange(*exact), exact))
    ]
    for found, expected in zip(*results, strict=True):
        assert np.abs(found.numpy(force=True) - expected.numpy(force=True)).max() < TOLERANCE[dtype]


def test_higher_derivatives_are_right():
    def derivatives(equilibrium):
        x = double(0.7, True)
        y, found = (
            equilibrium(double([1.0, 0.2]) * x, torch.stack([x.exp(), 3 + x]), torch.stack([x * x, 4 - x]))[0],
            [],
        )
        for _ in range(4):
            found.append(y := torch.autograd.grad(y, x, create_graph=True)[0])
        return torch.stack(found)

    assert_near(derivatives(lambda y0, *args: steady(exchange, y0, args=args).y), derivatives(exact_exchange), 1e-11)
    hessian = torch.autograd.functional.hessian(lambda k: steady(root_of(k), double(1.0)).y, double(4.0))
    assert_near(hessian, -1 / 32, 1e-12)


def test_a_network_with_two_totals_agrees_with_scipy_and_finite_differences():
    def reference(x):
        f = lambda t, y: enzyme(t, double(y), x[4:]).numpy()  # noqa: E731
        return solve_ivp(f, (0, 300), x[:4], "LSODA", rtol=1e-12, atol=1e-14).y[:, -1]

    x = double([0.3, 1.0, 0.0, 0.0, 10.0, 5.0, 2.0, 3.0], True)
    y, direction = steady(enzyme, x[:4], args=(x[4:],)).y, np.linspace(0.5, 1, 8)
    values = x.detach().numpy()
    assert_near(y, reference(values), 1e-10)
    found = [torch.autograd.grad(entry, x, retain_graph=True)[0].numpy() @ direction for entry in y]
    assert_near(found, (reference(values + 1e-4 * direction) - reference(values - 1e-4 * direction)) / 2e-4, 1e-6)


def test_a_small_total_is_kept_beside_a_large_one():
    y = steady(enzyme, torch.tensor([1e-7, 1.0, 0.0, 0.0]), args=([1e3, 5e2, 2e2, 3e2],)).y
    assert_near(y[0] + y[2], 1e-7, 1e-6)
    assert_near(y[3] / y[1], 4 / 3, 1e-5)


def test_only_the_start_needs_a_gradient():
    y0 = double([1.0, 0.2], True)
    y = steady(exchange, y0, args=([2.0, 3.0], 1.0)).y
    assert_near(torch.autograd.grad(y[0], y0)[0], [0.6, 0.6], 1e-14)


@pytest.mark.parametrize(("dtype", "fast"), [(torch.float64, 1e10), (torch.float32, 1e3)])
def test_a_slow_leak_is_not_taken_for_a_conserved_total(dtype, fast):
    def f(t, y):
        flow = fast * (y[0] - y[1])
        return torch.stack([1 - flow, flow - leak * y[1]])

    leak = torch.tensor(2.0, dtype=dtype, requires_grad=True)
    y = steady(f, torch.tensor([3.0, 0.0], dtype=dtype)).y
    assert_near(y, [0.5 + 1 / fast, 0.5], TOLERANCE[dtype])
    assert_near(torch.autograd.grad(y[1], leak)[0], -0.25, 10 * fast * torch.finfo(dtype).eps)


@each_dtype
def test_rates_over_twelve_decades_are_not_singular(dtype):
    rates = torch.tensor([1e6, 1.0, 1e-6], dtype=dtype, requires_grad=True)
    y = steady(lambda t, y: torch.cat([y.new_ones(1), (rates * y)[:2]]) - rates * y, torch.zeros(3, dtype=dtype)).y
    assert_near(y * rates, np.ones(3), TOLERANCE[dtype])
    assert_near(torch.autograd.grad(y.log().sum(), rates)[0] * rates, -np.ones(3), TOLERANCE[dtype])


def test_rates_that_the_dtype_hardly_resolves_give_a_warning():
    def f(t, y):
        flow = 1e5 * (y[0] - y[1])
        return torch.stack([1 - flow, flow - y[1]])

    with pytest.warns(oa.AccuracyWarning, match="ill-conditioned"):
        steady(f, torch.zeros(2))


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_rate_of_zero_that_would_break_a_total_gives_a_warning(is_computed):
    leaf = double(0.0, True)
    decay = 2 * leaf if is_computed else leaf
    with pytest.warns(oa.AccuracyWarning, match="only at the present value of `decay`"):
        steady(lambda t, y: y.flip(0) - y - decay * y, double([1.0, 0.0]))


def test_a_matrix_of_rates_that_must_conserve_gives_none():
    rates = double([2.0, 3.0], True)
    matrix = double([[-1.0, 1.0], [1.0, -1.0]]) * rates
    matrix.retain_grad()
    y = steady(lambda t, y: matrix @ y, double([1.0, 0.0])).y
    assert matrix.grad is None or not matrix.grad.any()
    assert_near(torch.autograd.grad(y[0], rates)[0], [-3 / 25, 2 / 25], 1e-13)


def test_failed_rows_leave_the_others_and_shared_gradients_alone(eager):
    k, own = eager.leaf(4.0), eager.leaf([[1.0], [-1.0], [4.0], [1.0], [0.0]])
    y0 = eager.leaf([[1.0], [1.0], [4.0], [math.nan], [1.0]])

    def f(t, y):
        return k * own - k / 4 * y * y

    result = steady(f, y0, per_sample=True, throw=False)
    assert result.success.tolist() == [True, False, True, False, False] and result.stats.steps[2] == 0
    assert result.y.isnan()[:, 0].tolist() == [False, True, False, True, True]
    by_k, by_own, by_y0 = torch.autograd.grad(result.y.square().nansum(), (k, own, y0))
    assert abs(by_k) < 1e-5 and not by_y0.any()
    assert_near(by_own[:, 0], [4.0, 0, 4, 0, 0], 1e-5)
    with pytest.raises(oa.NoSteadyState, match="in row 3"):
        steady(f, y0, per_sample=True)


def test_rows_have_their_own_totals_and_time_scales():
    speed, leak, y0 = double([[1e-4], [1e4], [1.0]]), double([[0.0], [0.0], [1.0]]), double([[1.0, 3.0]] * 3, True)
    y = steady(lambda t, y: speed * (y.flip(1) - y) + leak * (5 - y), y0, per_sample=True).y
    assert_near(y, [[2.0, 2], [2, 2], [5, 5]], 1e-13)
    assert_near(torch.autograd.grad(y[:, 0].sum(), y0)[0], [[0.5, 0.5], [0.5, 0.5], [0, 0]], 1e-13)


def test_a_nested_and_complex_state_with_an_explicit_method():
    k = double(2.0, True)

    def f(t, y):
        return {"z": 1 - (k + 1j) * y["z"], "rest": (y["z"].real - y["rest"][0],)}

    y = steady(f, {"z": torch.zeros(2, dtype=torch.complex128), "rest": (double([0.0, 1.0]),)}, method="tsit5").y
    assert_near(y["z"], [1 / (2 + 1j)] * 2, 1e-13)
    assert_near(torch.autograd.grad(y["rest"][0][0], k)[0], -3 / 25, 1e-13)


def test_a_field_that_takes_a_gradient_itself_or_switches():
    k = double(8.0, True)

    def descent(t, y):
        with torch.enable_grad():
            y = y.requires_grad_()
            return -torch.autograd.grad(y**4 / 4 - k * y, y, create_graph=True)[0]

    for f, slope in ((descent, 1 / 12), (lambda t, y: torch.where(y < 1.5, 1.0, k / 4 - y), 1 / 4)):
        y = steady(f, double(1.0)).y
        assert_near([y.item(), torch.autograd.grad(y, k)[0].item()], [2, slope], 1e-13)


def test_a_split_field():
    k = double(4.0, True)
    y = steady(Split(stiff=lambda t, y: -y * y, nonstiff=lambda t, y: k + 0 * y), double([1.0])).y
    assert_near([y.item(), torch.autograd.grad(y, k)[0].item()], [2, 0.25], 1e-13)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    k = double(2.0, True)
    with mode():
        y = steady(root_of(k * 2), double(1.0)).y
    assert_near(y, 2.0, 1e-14)
    assert not y.requires_grad and not steady(root_of(4.0), double(1.0)).y.requires_grad


def test_hooks_run_once_and_a_checkpoint_may_enclose_it():
    volumes, calls = double([0.5, 4.0], True), []
    volumes.register_hook(calls.append)
    y0, rates = double([1.0, 0.2]), double([2.0, 3.0])
    checkpoint(lambda v: steady(exchange, y0, args=(rates, v)).y[0], volumes, use_reentrant=False).backward()
    assert len(calls) == 1
    assert_near(volumes.grad, torch.func.grad(lambda v: exact_exchange(y0, rates, v)[0])(volumes.detach()), 1e-12)


@pytest.mark.slow
def test_the_default_engine_in_a_training_loop():
    k = double([[1.0], [2.0]], True)
    f, y = root_of(k), torch.ones(2, 1, dtype=torch.float64)
    for _ in range(6):
        y = oa.steady_state(f, y.detach(), per_sample=True).y
        assert_near(torch.autograd.grad(y.sum(), k)[0], 0.5 / k.sqrt(), 1e-13)
        k.data += 1


@pytest.mark.parametrize(
    ("f", "y0", "options", "error", "message"),
    [
        (lambda t, y: t.sin() - y, torch.ones(1), {}, ValueError, "reads t"),
        (lambda t, y: (1 if t < 100 else 2) - y, torch.ones(1), {}, ValueError, "reads t"),
        (lambda t, y: 1 - torch.dropout(y, 0.5, True), torch.ones(4), {}, ValueError, "random"),
        (lambda t, y: -y, torch.ones(1).bfloat16(), {}, TypeError, "float32 or float64"),
        (lambda t, y: -y, torch.ones(64, 32), {}, NotImplementedError, "per_sample=True"),
        (lambda t, y: -y, torch.ones(0), {}, ValueError, "no entries"),
        (lambda y: -y, torch.ones(1), {}, TypeError, r"called as f\(t, y\)"),
        (lambda t, y: -y, torch.ones(1), {"method": "rk4"}, ValueError, "adaptive"),
        (lambda t, y: -y, torch.ones(1), {"rtol": -1.0}, ValueError, "rtol"),
        (lambda t, y: -y, torch.ones(1), {"adjoint": "direct"}, TypeError, "adjoint"),
    ],
)
def test_what_is_refused(f, y0, options, error, message):
    with pytest.raises(error, match=message):
        steady(f, y0, **options)


def test_transforms_are_refused():
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda k: steady(root_of(k), double(1.0)).y)(double(4.0))
