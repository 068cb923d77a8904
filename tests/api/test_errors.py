import math

import pytest
import torch
from support.helpers import Decay, assert_near, decay

import odeadjoint as oa


def test_blow_up(rig):
    with pytest.raises(oa.StepSizeUnderflow, match=r"at t=(1|1\.0000\d*|0\.9999\d*) .*blows up"):
        rig.solve(lambda t, y: y * y, rig.tensor(1.0), [0, 2])


def test_blow_up_with_fixed_steps(rig):
    with pytest.raises(oa.NotFinite, match="not finite"):
        rig.solve(lambda t, y: y * y, rig.tensor(1.0), [0, 2], dt=0.05)


@pytest.mark.parametrize("options", [{}, {"method": "euler", "dt": 0.1}])
def test_nan_is_traced_to_its_source(rig, options):
    f = Decay().to(rig.device)
    with pytest.raises(oa.NotFinite, match=r"y0\['b'\]\[1, 0\] is not finite"):
        rig.solve(lambda t, y: y, {"a": rig.tensor(1.0), "b": rig.tensor([[1.0], [math.nan]])}, [0, 1], **options)
    with pytest.raises(oa.NotFinite, match=r"f\(t, y\)\[1\] is not finite at t=0"):
        rig.solve(lambda t, y: y.log(), rig.tensor([1.0, -1.0]), [0, 1], **options)
    with pytest.raises(oa.NotFinite, match=r"t=0\.[56].*finite|finite.*t=0\.[56]"):
        rig.solve(lambda t, y: (0.5 - t).sqrt() * y, rig.tensor(1.0), [0, 1], **options)
    f.k.data.fill_(math.nan)
    with pytest.raises(oa.NotFinite, match="`k`, which f uses, is not finite"):
        rig.solve(f, rig.tensor(1.0), [0, 1], **options)


def test_stiffness_is_named_long_before_max_steps(rig):
    with pytest.raises(oa.StiffProblem, match=r"stiff at t=0\.00.*rate of 1\.0e\+06.*kvaerno5"):
        rig.solve(lambda t, y: -1e6 * (y - torch.cos(t)), rig.tensor(1.0), [0, 1])


@pytest.mark.parametrize("switches", [True, False])
def test_chattering_ends_early(switches):
    calls = []

    def f(t, y):
        calls.append(None)
        return -torch.where(y > 0, 1.0, -1.0)

    with pytest.raises(oa.MaxStepsExceeded, match="t=1"):
        oa.solve(f, torch.ones(1), [0, 50], switches=switches)
    assert len(calls) < 30_000


def test_max_steps(rig):
    with pytest.raises(oa.MaxStepsExceeded, match=r"5 attempts.*max_steps=5") as caught:
        rig.solve(lambda t, y: torch.cos(50 * t) + 0 * y, rig.tensor(0.0), [0, 10], max_steps=5)
    assert not isinstance(caught.value, oa.StiffProblem)
    with pytest.raises(oa.MaxStepsExceeded, match=r"needs 1e\+12 steps"):
        rig.solve(decay, rig.tensor(1.0), [0, 1], dt=1e-12)
    assert rig.solve(decay, rig.tensor(1.0), [0, 1], dt=0.1, max_steps=10).success


def test_throw_false_reports_instead(rig):
    solution = rig.solve(lambda t, y: y * y, rig.tensor([1.0, 0.1]), [0, 0.5, 2], throw=False)
    assert solution.success is False
    assert solution.status is oa.Status.STEP_UNDERFLOW
    assert solution.ys.isnan().all()


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda t, y: y[:, :1], ValueError, r"shape \(3, 1\).*shape \(3, 2\)"),
        (lambda t, y: None, TypeError, "returned None"),
        (lambda t, y: (y, y), TypeError, "returned a tuple"),
        (lambda t, y: y.to("meta"), ValueError, "on meta.*on (cpu|cuda|.*mps)"),
        (lambda t, y: y.double(), TypeError, "float64.*float32|MPS.*float64"),
        (lambda t, y: 1j * y, TypeError, "complex64.*float32"),
    ],
)
def test_a_wrong_result_of_f(rig, f, error, message):
    with pytest.raises(error, match=message):
        rig.solve(f, rig.tensor(torch.ones(3, 2)), [0, 1])


def test_a_result_that_goes_wrong_later():
    with pytest.raises(ValueError, match="returned shape"):
        oa.solve(lambda t, y: y if t < 0.5 else y[:1], torch.ones(2), [0, 1])


def test_a_result_with_the_wrong_structure():
    with pytest.raises(TypeError, match=r"is a dict with keys \['b'\], but y0 is a dict with keys \['a'\]"):
        oa.solve(lambda t, y: {"b": y["a"]}, {"a": torch.ones(2)}, [0, 1])


SOLVERS = {
    "solve": lambda f, y0: oa.solve(f, y0, [0, 1]),
    "NeuralODE": lambda f, y0: oa.NeuralODE(f)(y0),
    "odeint": lambda f, y0: oa.odeint(f, y0, torch.arange(2.0), rtol=1e-4),
    "vmap": lambda f, y0: torch.vmap(lambda y0: oa.solve(f, y0, [0, 1]).ys)(y0),
}


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "f", [torch.nn.Sequential(torch.nn.Linear(2, 2)), lambda y: -y, torch.sin], ids=["module", "lambda", "builtin"]
)
def test_an_f_that_does_not_take_the_time(solver, f):
    with pytest.raises(TypeError, match=r"called as f\(t, y\).*lambda t, y: net\(y\)"):
        SOLVERS[solver](f, torch.ones(3, 2))


def test_an_f_that_does_not_match_args():
    with pytest.raises(TypeError, match=r"called as f\(t, y, \*args\) with 1 in args"):
        oa.solve(decay, torch.ones(2), [0, 1], args=(2.0,))
    with pytest.raises(TypeError, match="further arguments as args"):
        oa.solve(lambda t, y, k: -k * y, torch.ones(2), [0, 1])


def test_a_wrong_call_inside_f_is_not_blamed_on_f():
    with pytest.raises(TypeError, match=r"^decay\(\) missing 1"):
        oa.solve(lambda t, y: decay(y), torch.ones(2), [0, 1])


def test_f_must_not_write_to_its_input():
    with torch.no_grad(), pytest.raises(ValueError, match="in place"):
        oa.solve(lambda t, y: y.neg_(), torch.ones(2), [0, 1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"t": [0, 2, 1, 3]}, ValueError, r"sorted.*t\[1\] = 2 is followed by 1"),
        ({"t": [0, 1, 0]}, ValueError, "sorted"),
        ({"t": [0, math.nan]}, ValueError, r"t\[1\] is nan"),
        ({"t": [0, math.inf]}, ValueError, "finite"),
        ({"t": [0, 1e300]}, ValueError, "too large"),
        ({"t": []}, ValueError, "empty"),
        ({"t": 1.0}, ValueError, r"shape \(\)"),
        ({"t": [[0, 0], [1, 1]]}, ValueError, "per_sample=True"),
        ({"t": [[0, 0, 0], [1, 1, 1]], "per_sample": True}, ValueError, r"\(T, 2\)"),
        ({"t": [0, 1j]}, TypeError, "real numbers"),
        ({"t": "01"}, TypeError, "real numbers"),
        ({"rtol": -1e-3}, ValueError, "rtol must be zero or positive"),
        ({"atol": math.nan}, ValueError, "atol must be zero or positive"),
        ({"rtol": 0, "atol": 0}, ValueError, "both be zero"),
        ({"atol": [1, 2, 3]}, ValueError, "broadcast"),
        ({"y0": torch.tensor([1, 2])}, TypeError, "torch.int64"),
        ({"y0": [1.0, 2.0]}, TypeError, "must be a tensor"),
        ({"y0": ()}, ValueError, "no tensor"),
        ({"y0": (torch.ones(1), torch.ones(1, device="meta"))}, ValueError, "on meta"),
        ({"y0": torch.ones(()), "per_sample": True}, ValueError, "batch dimension"),
        ({"y0": (torch.ones(2), torch.ones(3)), "per_sample": True}, ValueError, "batch dimension"),
        ({"method": "tsit"}, ValueError, "Did you mean 'tsit5'"),
        ({"method": "RK4"}, ValueError, "Did you mean 'rk4'"),
        ({"method": "rk4"}, ValueError, "Pass dt"),
        ({"method": 5}, TypeError, "name or a Tableau"),
        ({"adjoint": "back_solve"}, ValueError, "Did you mean 'backsolve'"),
        ({"adjoint": oa.Backsolve}, TypeError, "instance"),
        ({"engine": "graphs"}, ValueError, "Did you mean 'graph'"),
        ({"engine": "graph", "adjoint": "direct"}, ValueError, "needs autograd to see every step"),
        ({"dt": -0.1}, ValueError, "positive"),
        ({"dt": 0}, ValueError, "positive"),
        ({"dt": torch.tensor(0.1, requires_grad=True)}, ValueError, "require grad"),
        ({"stops": [math.nan]}, ValueError, "finite"),
        ({"stops": torch.ones(1, requires_grad=True), "dt": 0.1}, ValueError, "require grad"),
        ({"max_steps": 0}, ValueError, "positive integer"),
        ({"max_steps": math.inf}, ValueError, "positive integer"),
        ({"args": torch.ones(2)}, TypeError, r"args=\(x,\)"),
        ({"f": torch.ones(2)}, TypeError, "callable"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        oa.solve(**{"f": decay, "y0": torch.ones(2), "t": [0, 1], **change})


def test_bad_settings():
    with pytest.raises(ValueError, match="positive integer"):
        oa.Checkpoint(checkpoints=0)
    with pytest.raises(ValueError, match="i must be positive"):
        oa.PID(i=0)


def test_an_exception_from_f_leaves_the_next_solve_working(rig):
    def broken(t, y):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        rig.solve(broken, rig.leaf(1.0), [0, 1])
    assert torch.is_grad_enabled()
    assert_near(rig.solve(decay, rig.leaf(1.0), [0, 1]).ys[-1], 1 / math.e)
