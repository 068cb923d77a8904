"""The survey's truth against closed forms, its counting, and a slice of the survey itself."""

import math
import sys
import warnings

import numpy as np
import pytest
import torch

import odeadjoint as oa
from benchmarks.survey import __main__ as command
from benchmarks.survey import contestants, truth
from benchmarks.survey.catalogue import ENTRIES, FAMILIES, PER_FAMILY
from benchmarks.survey.numpy_ops import NumpyOps
from benchmarks.survey.problem import Problem, Values
from benchmarks.survey.torch_ops import TorchOps


def checked(problem):
    return truth.checked_truth(problem, np.random.default_rng(0))


def threshold(m, t, y, p):
    return m.where(m.greater(y, p.level), p.a / 4, p.a)


def dose(m, t, y, p):
    return m.less(t, p.duration) / p.duration - y


def infusion(m, t, y, p):
    return m.where(m.less(t, p.duration), p.dose / p.duration, 0)


def pulse(m, t, y, p):
    return p.rate * (m.greater(t, 8) & m.less(t, p.stop)) - y / 10


def table(m, t, y, p):
    return -m.take(p.rates, m.floor(t)) * y


def capped(m, t, y, p):
    return m.minimum(y, p.cap)


def tiny(m, t, y, p):
    return 2.0**-30 - p.k * y


# The problem, its final state, and the derivatives of that.
CLOSED_FORMS = {
    "threshold": (Problem(threshold, 0, [0, 2], {"a": 1, "level": 1}), 1.25, [0.5, 0.75]),
    "dose": (
        Problem(dose, 0, [0, 2], {"duration": 0.5}),
        2 * (math.exp(-1.5) - math.exp(-2)),
        [4 * math.exp(-2) - 2 * math.exp(-1.5)],
    ),
    "infusion": (Problem(infusion, 0, [0, 3], {"dose": 1, "duration": 2}), 1, [1, 0]),
    "short pulse": (
        Problem(pulse, 0, [0, 24], {"rate": 1, "stop": 8.0625}),
        area := 10 * (math.exp(-1.59375) - math.exp(-1.6)),
        [area, math.exp(-1.59375)],
    ),
    "table": (Problem(table, 1, [0, 24], {"rates": [1 / 16] * 24}), math.exp(-1.5), [-math.exp(-1.5)] * 24),
    "kink": (Problem(capped, 1, [0, 2], {"cap": 2}), 2 * (3 - math.log(2)), [2 - math.log(2)]),
    "tiny": (Problem(tiny, 0, [0, 20], {"k": 2}, scale=2.0**-30), 0.5, [-0.25]),
}


@pytest.mark.parametrize(("problem", "final", "derivatives"), CLOSED_FORMS.values(), ids=CLOSED_FORMS)
def test_the_truth_agrees_with_a_closed_form(problem, final, derivatives):
    found = checked(problem)
    assert found.loss == pytest.approx(final**2, rel=1e-8)
    assert found.gradient / (2 * final) == pytest.approx(derivatives, rel=1e-7, abs=1e-9)


def friction(m, t, y, p):
    x, v = m.unbind(y)
    return m.stack(v, -x - p.friction * m.sign(v))


def touch(m, t, y, p):
    return m.greater(m.sin(t), p.level) - y


def fast_wave(m, t, y, p):
    return m.sin(10_000 * p.phase + t) - y


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (Problem(friction, [1, 0], [0, 10], {"friction": 0.6}), "slides"),
        (Problem(touch, 1, [0, 2], {"level": 1.0005}), "grazes"),
        (Problem(threshold, 0, [0, 1.00005], {"a": 1, "level": 1}), "falls on an output"),
        (Problem(fast_wave, 0, [0, 2], {"phase": 1}), "ill-conditioned"),
    ],
)
def test_a_problem_without_a_fair_gradient_is_refused(problem, reason):
    with pytest.raises(truth.Unsuitable, match=reason):
        checked(problem)


def test_the_finite_difference_catches_a_switch_that_the_truth_was_not_shown():
    def hidden(m, t, y, p):
        return np.where(y.real > 1, p.a / 4, p.a)

    with pytest.raises(truth.Unsuitable, match="finite difference"):
        checked(Problem(hidden, 0, [0, 2], {"a": 1}))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_model_has_the_same_slope_in_pytorch_and_in_numpy(family):
    rng = np.random.default_rng(0)
    for model in FAMILIES[family]:
        problem = model(rng)
        values = problem.parameters | problem.constants
        in_torch = Values(**{name: torch.tensor(value) for name, value in values.items()})
        in_numpy = Values(**{name: value[..., None] for name, value in values.items()})
        for t in rng.uniform(0, problem.ts[-1], 8):
            y = np.asarray(problem.scale * rng.normal(0, 2, problem.y0.shape))
            found = problem.f(TorchOps, torch.tensor(t), torch.tensor(y), in_torch)
            expected = problem.f(NumpyOps(), np.array([t]), y[..., None], in_numpy)[..., 0]
            assert found.shape == y.shape
            np.testing.assert_allclose(found.numpy(), expected, rtol=1e-7, err_msg=model.__name__)


def test_a_problem_depends_on_its_name_and_the_seed_alone():
    first = ENTRIES["onset-1"].draw(0)[1].loss
    assert ENTRIES["onset-2"].draw(0)[1].loss != first != ENTRIES["onset-1"].draw(1)[1].loss
    assert ENTRIES["onset-1"].draw(0)[1].loss == first


def test_every_model_is_used_under_a_name_of_its_own():
    assert len(ENTRIES) == PER_FAMILY * len(FAMILIES)
    assert {entry.model for entry in ENTRIES.values()} == {model for models in FAMILIES.values() for model in models}


def test_outcomes_are_counted_by_their_error_and_their_alarm():
    def outcome(gradient, warning=None):
        def contestant(problem):
            if warning:
                warnings.warn("doubtful", warning, stacklevel=1)
            return np.array([float(gradient)])

        return contestants.judge(contestant, None, np.ones(1))

    right, false_alarms = [outcome(1.005)], [outcome(1, oa.AccuracyWarning)] * 2
    loud = [outcome(2, oa.AccuracyWarning), outcome(math.nan, oa.AccuracyWarning), outcome("raises")]
    silent = [outcome(1.02), outcome(0.98, UserWarning), outcome(1.06), outcome(math.nan)]
    assert command.counts(right + false_alarms + loud + silent)[:-1] == [10, 1, 2, 3, 4, 2]


def test_the_command_prints_a_table_and_skips_a_missing_peer(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdiffeq", None)
    command.main(["0", "--problem", "absent_species-1", "--only", "odeadjoint", "torchdiffeq"])
    output = capsys.readouterr()
    assert "| resting-parts | odeadjoint | 1 | 1 | 0 | 0 | 0 | 0 |" in output.out
    assert "Skipping torchdiffeq" in output.err and "torchdiffeq" not in output.out


SLICE = """thermostat-1 damped_contact-1 infusion-1 learnt_knots-1 meal-1 hourly_rates-1 tiny_source-1
trace_beside_bulk-1 relu_net-1 deep_relu_net-1 elastic_contact-1 saturated_control-1 van_der_pol_rows-1 tanh_net-1
zero_last_layer-1 cancelled_forcing-1 resting_oscillator-1 enzyme-1""".split()


@pytest.mark.parametrize("name", SLICE)
@pytest.mark.slow
def test_a_slice_of_the_survey_is_not_silently_wrong(name):
    problem, expected = ENTRIES[name].draw(0)
    outcome = contestants.judge(contestants.load("odeadjoint", "float32"), problem, expected.gradient)
    assert outcome.verdict != "silently wrong", outcome
    # Only the solver's own alarms count here, so that a crash does not pass for one.
    assert outcome.alarm == "" or hasattr(oa, outcome.alarm.partition(":")[0]), outcome
