"""The gradient error is the true one, also where autograd is wrong at any tolerance."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import odeadjoint as oa
from odeadjoint.auditing import trial
from odeadjoint.auditing.finite_differences import Estimate, FiniteDifferences, split_into_blocks
from odeadjoint.auditing.libraries import Odeadjoint
from odeadjoint.auditing.problem import AuditedProblem
from odeadjoint.auditing.reference import find_reference

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_pass(monkeypatch):
    monkeypatch.setattr(trial, "_MOST_REPEATS", 1)


def last(ys):
    return ys[-1].real.sum()


def leaves(values, dtype=torch.float32):
    return tuple(torch.tensor(x, dtype=dtype, requires_grad=True) for x in values)


def audit(f, y0, end, values=(), dtype=torch.float32, loss=last, **options):
    y0, args = torch.tensor(y0, dtype=dtype), leaves(values, dtype)
    return oa.audit(f, y0, [0, end], target="cpu", loss=loss, args=args, **options)


def reference_of(f, y0, end, values=(), dtype=torch.float32, loss=last, **options):
    problem = AuditedProblem(f, torch.tensor(y0, dtype=dtype), [0, end], leaves(values, dtype), loss, options)
    return find_reference(Odeadjoint(), problem, problem.trainable())


def accuracy_finding(report):
    (finding,) = [x for x in report.findings if x.kind == "accuracy"]
    return finding


def relay(t, y, a):
    return torch.where(y > 1, a / 4, a)


def dose(t, y, duration):
    return (t < duration) / duration - y


def unit_dose(t, y, duration):
    return torch.where(t < duration, 1 / duration, 0).expand(1)


def infusion(t, y, rate, stop):
    return rate * (t < stop) - y / 2


def decay(t, y, k):
    return -k * y


# From y0 = 0: the field, the end, the parameters, and the derivatives of y(end) for y0 and for each parameter.
SWITCHES = {
    # y = 1 + (2a - 1 + y0) / 4
    "state switch": (relay, 2, [1.0], [0.25, 0.5]),
    # y = (y0 + (exp(T) - 1) / T) exp(-2)
    "dose of a learnt duration": (dose, 2, [0.5], [math.exp(-2), (4 - 2 * math.exp(0.5)) * math.exp(-2)]),
    # y = y0 + 1
    "duration without an effect": (unit_dose, 3, [2.0], [1, 0]),
    # y = (y0 + 2r (exp(s / 2) - 1)) / e
    "learnt stop": (infusion, 2, [1.0, 1.0], [1 / math.e, 2 * (math.exp(0.5) - 1) / math.e, math.exp(-0.5)]),
}


def true_error(f, end, values, expected):
    """That of the solver's own gradient. A part whose gradient vanishes counts as a ten-thousandth of the other."""
    y0, *args = leaves([[0.0], *values])
    found = torch.autograd.grad(
        last(oa.solve(f, y0, [0, end], args=tuple(args), switches=False).ys), [y0, *args], allow_unused=True
    )
    errors = np.array([0 if x is None else x.item() for x in found]) - expected
    by_y0, by_args = abs(expected[0]), np.linalg.norm(expected[1:])
    return max(abs(errors[0]) / by_y0, np.linalg.norm(errors[1:]) / max(by_args, 1e-4 * by_y0))


@pytest.mark.parametrize(
    "name", [name if name == "state switch" else pytest.param(name, marks=slow) for name in SWITCHES]
)
def test_a_switch_that_is_not_located_is_reported_with_its_true_error_at_its_line(name):
    f, end, values, expected = SWITCHES[name]
    report, line = audit(f, [0.0], end, values, switches=False), f.__code__.co_firstlineno + 1
    assert report.adjoints[0].gradient_error == pytest.approx(true_error(f, end, values, expected), rel=1e-2)
    finding = accuracy_finding(report)
    assert (finding.file, finding.line) == (__file__, line) and "a comparison" in finding.message
    shown = finding.message.partition(f"`args.{len(values) - 1}` (")[2].partition(",")[0]
    assert float(shown) == pytest.approx(expected[-1], rel=1e-2)
    assert "gradient is wrong" in report.recommendation and "accurate" not in report.recommendation


def test_switches_are_listed_with_whether_they_are_located():
    report, line = audit(relay, [0.0], 2, [1.0]), relay.__code__.co_firstlineno + 1
    assert report.to_dict()["switches"] == [{"file": __file__, "line": line, "located": True, "reason": ""}]
    assert all(row.gradient_error < 1e-4 for row in report.adjoints) and f":{line}: its crossings" in str(report)
    (switch,) = audit(relay, [0.0], 2, [1.0], dt=0.25).switches
    assert not switch.located and "fixed size" in switch.reason


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda t, y: -y * y.detach(), "a detached tensor"),
        pytest.param(lambda t, y: -y * y.data, "a detached tensor", marks=slow),
        pytest.param(lambda t, y: -y * y.item(), "a value read in Python", marks=slow),
    ],
    ids=["detach", "data", "item"],
)
def test_a_partly_cut_dependence_is_named(f, cause):
    """y(1) = y0 / (1 + y0) has the derivative 1/4. With one factor held constant it is y(1) / y0 = 1/2."""
    report = audit(f, [1.0], 1)
    assert all(row.gradient_error == pytest.approx(1, rel=1e-2) for row in report.adjoints)
    assert all(text in accuracy_finding(report).message for text in (cause, "`y0` (0.25, not 0.5)"))


@slow
def test_a_step_function_is_named_and_a_comparison_of_time_is_not():
    def f(t, y):
        on = t < 5
        return on * (0.625 - 0.375 * (y - 1).sign())

    finding = accuracy_finding(audit(f, [0.0], 2, switches=False))
    assert finding.line == f.__code__.co_firstlineno + 2
    assert "a step function" in finding.message and "comparison" not in finding.message


@slow
def test_one_switch_time_is_found_among_the_weights_of_a_network():
    net, (stop,) = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)), leaves([1.0])
    message = accuracy_finding(audit(lambda t, y: net(y) + (t < stop), [0.0], 2, switches=False)).message
    assert "`stop`" in message and "net" not in message


@slow
def test_a_moving_switch_is_found_under_torchdiffeq():
    report = audit(relay, [0.0], 2, [1.0], solver="torchdiffeq", rtol=1e-5)
    assert "`args.0` (0.5, not 1.25)" in accuracy_finding(report).message


def fall(t, y, g):
    return torch.stack([y[1], -g])


E = math.exp(-1)
# The arguments of `reference_of`, and the gradient.
SOUND = {
    "float32": ((decay, [1.0], 1, [1.0]), {}, [E, -E]),
    "float64": ((decay, [1.0], 1, [1.0], torch.float64), {}, [E, -E]),
    "bfloat16": ((decay, [1.0], 1, [1.0], torch.bfloat16), {}, [E, -E]),
    "complex": ((decay, [1.0], 1, [1j], torch.complex64), {}, [math.cos(1), math.sin(1), -math.cos(1), -math.sin(1)]),
    "a huge offset in the loss": ((decay, [1.0], 1, [1.0]), {"loss": lambda ys: last(ys) + 1e9}, [E, -E]),
    "a tiny rate": ((decay, [1.0], 1e6, [1e-6]), {}, [E, -1e6 * E]),
    "at rest": ((lambda t, y, k: k * y * (1 - y), [1.0], 1, [1.0]), {}, [E, 0]),
    "branches that meet": ((lambda t, y: torch.where(y > 1, y, 1), [0.0], 2), {}, [math.e]),
    "a fixed switch": (
        (lambda t, y, r: infusion(t, y, r, 1), [0.0], 2, [1.0]),
        {"stops": [1.0]},
        [E, 2 * (math.exp(0.5) - 1) * E],
    ),
    # The speed of impact is sqrt(v0^2 + 2 g x0).
    "an event": ((fall, [1.0, 0.0], 3, [2.0]), {"event": lambda t, y, *_: y[0]}, [-1, 0, -0.5]),
}


@pytest.mark.parametrize(("arguments", "options", "expected"), SOUND.values(), ids=SOUND)
def test_finite_differences_confirm_a_sound_gradient(arguments, options, expected):
    reference = reference_of(*arguments, **options)
    assert reference.is_checked and not reference.mismatches
    assert reference.error_of(np.array(expected)) < 1e-3


@slow
@pytest.mark.parametrize("batch", [1, 2, 4, 8])
def test_the_kinks_of_a_relu_network_are_not_blamed_on_autograd(batch):
    net = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 3))
    assert not reference_of(lambda t, y: net(y), torch.randn(batch, 3).tolist(), 2).mismatches


@slow
def test_the_error_of_the_solver_is_not_blamed_on_autograd():
    """y = (1 - exp(-kt)) / k in units of 1e-9, which is close to the absolute tolerance of the reference."""
    reference = reference_of(lambda t, y, k: 1e-9 - k * y, [0.0], 10, [2.0], loss=lambda ys: (1e9 * last(ys)) ** 2)
    assert not reference.mismatches and reference.gradient[1] == pytest.approx(-0.25, rel=1e-2)


def test_a_parameter_and_a_tensor_computed_from_it_raise_no_alarm():
    (w,) = leaves([0.0])
    k = w.exp()
    assert not reference_of(lambda t, y: w - k * y, [1.0], 1).mismatches


@slow
def test_a_start_on_a_kink_is_called_neither_wrong_nor_accurate():
    report = audit(lambda t, y: -y.relu(), [0.0, 1.0], 0.5)
    assert not report.findings and "could not confirm" in report.recommendation
    assert "accurate" not in report.recommendation


def differences_of(function, direction):
    shifts = []

    def loss(shift, refinement):
        shifts.append(shift)
        return function(shift)

    return FiniteDifferences(loss, function(0 * direction), direction), shifts


def test_a_sound_gradient_costs_two_solves_however_large():
    gradient = np.arange(1000.0)
    differences, shifts = differences_of(lambda x: gradient @ x, np.ones(1000))
    blocks = split_into_blocks([np.arange(1000)], 8)
    assert differences.check(Estimate(gradient, 0 * gradient), blocks) == [] and len(shifts) == 2


@pytest.mark.parametrize(
    ("function", "drift"), [(lambda x: math.nan, 0), (lambda x: float(x[0] > 0), 0), (lambda x: 2 * x[0], 0.5)]
)
def test_a_failed_solve_a_jump_or_an_unsettled_gradient_leaves_the_question_open(function, drift):
    differences, _ = differences_of(function, np.ones(1))
    assert differences.check(Estimate(np.ones(1), np.full(1, drift)), [np.arange(1)]) is None
