"""`torch.export` of models that hold a solve."""

import json
import math

import numpy as np
import pytest
import torch
from exported_models import DEVICES, RATE, Logistic, dtypes_in, exported, logistic, reloaded, states
from support.helpers import assert_near, run_python
from torch import nn
from torch.export import Dim

import odeadjoint as oa
from odeadjoint.core import host

BATCH, TIMES = {0: Dim("batch")}, {0: Dim("times", min=3)}
QUICK = {"method": "bosh3", "rtol": 1e-6}  # few stages are traced sooner


def with_outcome(solution):
    return solution.ys, solution.status, solution.stats.steps


@pytest.mark.slow
def test_a_program_runs_and_adapts_where_the_package_is_absent(tmp_path):
    model = Logistic(lambda self, y0, t: with_outcome(oa.solve(self.f, y0, t)))
    torch.export.save(exported(model, states(4), model.t.clone(), dynamic=(BATCH, TIMES)), tmp_path / "model.pt2")
    script = """
    import json, sys, torch
    sys.modules["odeadjoint"] = None  # so that importing it fails
    model = torch.export.load(sys.argv[1]).module()
    runs = [model(torch.full((3, 2), 0.01), torch.linspace(0, end, 4)) for end in (0.1, 8)]
    print(json.dumps([[x.tolist() for x in run] for run in runs]))
    """
    short, long = json.loads(run_python(script, str(tmp_path / "model.pt2")))
    assert_near(short[0], logistic(np.full((3, 2), 0.01), np.linspace(0, 0.1, 4)), 2e-5)
    assert_near(long[0], logistic(np.full((3, 2), 0.01), np.linspace(0, 8, 4)), 2e-5)
    assert long[2] > 3 * short[2]


@DEVICES
def test_a_layer_keeps_its_parameters_and_its_dtype(device):
    field = Logistic(lambda self, t, y: self.f(t, y))
    host._constant.cache_clear()
    model = oa.NeuralODE(field, **QUICK).to(device)
    program, y0 = exported(model, states(4, device)), states(4, device)
    assert torch.float64 not in dtypes_in(program)
    assert_near((module := program.module())(y0), logistic(y0, [0, 1])[-1], 1e-5)
    module.get_parameter("f.rate.weight").data.mul_(2)
    assert_near(module(y0), logistic(y0, [0, 2])[-1], 1e-5)
    # No cache is left with a fake tensor.
    ys = oa.solve(lambda t, y: RATE * y * (1 - y), y0, [0, 0.5, 1], **QUICK, engine="eager").ys
    assert_near(ys, logistic(y0, [0, 0.5, 1]), 1e-5)


@pytest.fixture(scope="module")
def per_sample():
    def run(self, y0, t):
        return with_outcome(oa.solve(self.f, y0, t, per_sample=True, throw=False, max_steps=200, **QUICK))

    times = torch.linspace(0, 1, 3)[:, None].repeat(1, 4)
    return exported(Logistic(run), states(4), times, dynamic=(BATCH, TIMES | {1: BATCH[0]})).module()


def test_each_row_has_its_own_times_direction_and_steps(per_sample):
    y0, t = states(3), torch.tensor([[0, 0, 0.1, 0.1], [3, 2.5, 1, -1], [7, 7, 7, 7]]).T.contiguous()
    ys, status, steps = per_sample(y0, t)
    assert_near(ys, logistic(y0, t), 2e-5)
    assert not status.any() and steps[1] > 3 * steps[0] > steps[2] == 0


def test_a_row_that_fails_is_nan_and_says_why(per_sample):
    y0, t = states(4), torch.tensor([[0, 1, 2], [0, 1, 2], [0, 2, 1], [0, 1, 1e4]]).T.contiguous()
    y0[1, 0] = torch.nan
    ys, status, _ = per_sample(y0, t)
    assert status.tolist() == [oa.Status.SUCCESS, oa.Status.NOT_FINITE, oa.Status.INVALID_TIMES, oa.Status.MAX_STEPS]
    assert ys[:, 1:].isnan().all()
    assert_near(ys[:, :1], logistic(y0[:1], t[:, 0]), 2e-5)


@pytest.fixture(scope="module")
def throwing():
    model = Logistic(lambda self, y0, t: oa.solve(self.f, y0, t, max_steps=300, **QUICK).ys)
    return exported(model, states(4), model.t.clone(), dynamic=(BATCH, None)).module()


@pytest.mark.parametrize(
    ("start", "t", "cause"),
    [(math.nan, [0, 1, 2], "not finite"), (0.5, [0, 2, 1], "sorted"), (0.5, [0, 1, 1e4], "max_steps")],
)
def test_a_failure_raises(throwing, start, t, cause):
    with pytest.raises(RuntimeError, match=cause):
        throwing(torch.full((4, 2), start), torch.tensor(t, dtype=torch.float32))


def test_the_error_norm_is_a_mean_for_any_batch(throwing):
    """If it were weighted for the example's size, this many rows would use up `max_steps`."""
    y0, t = states(2).repeat(20_000, 1), torch.tensor([0, 1, 4.0])
    assert_near(throwing(y0, t), logistic(y0, t), 1e-5)


def test_the_default_atol_follows_a_small_state(throwing):
    y0, t = states(4) * torch.tensor([1e-12, 1e-20]), torch.tensor([0, 1, 2.0])
    y0[0, 0] = 1  # at rest, so that it asks nothing of the steps
    assert_near(throwing(y0, t)[:, 1:] / y0[1:], logistic(y0, t)[:, 1:] / y0[1:].numpy(), 3e-5)


@DEVICES
def test_the_default_atol_follows_a_state_that_starts_at_rest(device):
    def run(self, push):
        return oa.solve(lambda t, y: push * torch.sin(5 * t) - y / 2, 0 * push, [0, 4], **QUICK).ys[-1]

    pushes = torch.tensor([1, 1e-6, 1e-12], device=device)
    program = exported(Logistic(run).to(device), pushes[:1]).module()
    for push in pushes[:, None]:
        assert_near(program(push) / push, [(math.sin(20) / 2 - 5 * math.cos(20) + 5 * math.exp(-2)) / 25.25])


def test_a_gradient_is_nan_rather_than_incomplete(throwing):
    y0 = states(4).requires_grad_()
    loss = (y0 + throwing(y0, torch.tensor([0, 1, 2.0]))).sum()
    assert all(x.isnan().all() for x in torch.autograd.grad(loss, [y0, *throwing.parameters()]))


@pytest.mark.slow
def test_a_nested_state_with_args_and_tolerances_of_its_own():
    def f(t, y, spin):
        return {"z": 1j * spin * y["z"], "pair": (torch.cos(t).expand(()), -y["pair"][1])}

    def run(self, z, x, spin):
        y0, atol = {"z": z, "pair": (x.new_zeros(()), x)}, {"z": 1e-9, "pair": (1e-9, [1e-9, 1e-10])}
        return oa.solve(f, y0, [2, 1.5, 0], args=(spin,), method="dopri5", atol=atol).ys

    def inputs(count):
        return (
            torch.randn(count, dtype=torch.complex128),
            states(count, dtype=torch.float64),
            torch.rand(count).double(),
        )

    module = reloaded(exported(Logistic(run), *inputs(4), dynamic=(BATCH,) * 3))
    ys, t = module(*(given := inputs(3))), np.array([2, 1.5, 0])
    z, x, spin = (x.numpy() for x in given)
    assert_near(ys["z"], z * np.exp(1j * spin * (t[:, None] - 2)), 1e-7)
    assert_near(ys["pair"][0], np.sin(t) - np.sin(2), 1e-7)
    assert_near(ys["pair"][1], x * np.exp(2 - t)[:, None, None], 1e-7)


@pytest.mark.parametrize("are_inputs", [False, True])
@pytest.mark.slow
def test_steps_end_at_stops(are_inputs):
    def run(self, y0, edges):
        def f(t, y):
            return ((t > edges[0]) & (t < edges[1])) * torch.ones_like(y)

        stops, t = (edges.flip(0), self.t) if are_inputs else ([0.5, 0.501, 20], [9, 0.5005, 0])
        return oa.solve(f, y0, t, stops=stops, switches=False, **QUICK).ys

    module = reloaded(exported(Logistic(run, t=(9, 0.5005, 0)), torch.zeros(2), torch.tensor([0.1, 0.2])))
    assert_near(module(torch.zeros(2), torch.tensor([0.5, 0.501]))[:, 0], [0, -5e-4, -1e-3], 1e-4)


def test_fixed_steps_of_a_plan():
    model = Logistic(lambda self, y0, t: with_outcome(self.plan(y0, t)))
    model.plan = oa.prepare(model.f, states(4), model.t.clone(), method="rk4", dt=0.02, engine="eager")
    program, y0, t = exported(model, states(4), model.t.clone()), states(4), torch.tensor([1, 1.51, 2.99])
    ys, _, steps = program.module()(y0, t)
    assert_near(ys, logistic(y0, t), 1e-6)
    assert steps == 100 and program.graph_signature.parameters == ("rate.weight",)


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_times_that_end_in_nan(kind):
    t = [[0, 0], [0.5, 1], [math.nan, 2]]
    model = Logistic(lambda self, y0: oa.solve(self.f, y0, kind(t), per_sample=True, **QUICK).ys)
    ys = exported(model, y0 := states(2)).module()(y0)
    assert ys[2, 0].isnan().all()
    assert_near(ys.nan_to_num(), np.nan_to_num(logistic(y0, t)), 1e-5)


def test_a_field_that_calls_autograd_and_has_a_kink():
    def f(t, y):
        return -torch.autograd.grad((torch.where(y > 0, y, 0.1 * y).tanh().atanh() ** 2).sum() / 2, y)[0]

    def continuous(t, y):
        return -torch.where(y > 0, y, torch.zeros_like(y))

    model = Logistic(
        lambda self, y0: [oa.solve(x, y0, [0, 1], method="heun", switches=x is continuous).ys for x in (f, continuous)]
    )
    with torch.no_grad():
        module = exported(model, y0 := states(2), dynamic=(BATCH,)).module()
    for ys in module(y0):
        assert_near(ys[-1], y0.double() / math.e, 2e-5)


def by_hand(y0, grid, t):
    """Euler's steps along `grid`, joined by straight lines, in float64."""
    ys = [y0.double().numpy().ravel()]
    for dt in np.diff(grid):
        ys.append(ys[-1] + dt * RATE * ys[-1] * (1 - ys[-1]))
    sign = np.sign(grid[-1] - grid[0])
    columns = [np.interp(sign * np.array(t), sign * np.array(grid), x) for x in np.transpose(ys)]
    return np.transpose(columns).reshape(len(t), *y0.shape)


@pytest.mark.parametrize(
    ("options", "grid"),
    [
        (None, [3, 2.5, 2]),
        ({"step_size": 0.3}, [3, 2.7, 2.4, 2.1, 2]),
        ({"grid_constructor": lambda f, y, t: torch.stack([t[0], t[0] - 0.2, t[-1]])}, [3, 2.8, 2]),
    ],
)
def test_odeint_on_a_fixed_grid(options, grid):
    model = Logistic(lambda self, y0, t: oa.odeint(self.f, y0, t, method="euler", options=options))
    y0, t = states(3), [3, 2.5, 2]
    module = exported(model, states(4), model.t.clone(), dynamic=(BATCH, TIMES)).module()
    assert_near(module(y0, torch.tensor(t)), by_hand(y0, grid, t), 1e-6)


@pytest.mark.slow
def test_adaptive_odeint_adjoint_with_a_tuple_and_its_options():
    def run(self, y0):
        options = {"step_t": [0.2, 5], "jump_t": [0.6], "max_step": 0.5, "max_num_steps": 100}
        pair = (y0, y0[:, :1])
        return oa.odeint_adjoint(lambda t, y: (self.f(t, y[0]), -y[1]), pair, self.t, rtol=1e-6, options=options)

    model, y0 = Logistic(run), states(3)
    first, second = exported(model, states(4), dynamic=(BATCH,)).module()(y0)
    assert_near(first, logistic(y0, model.t), 1e-5)
    assert_near(second, y0[:, :1].double() * (-model.t.double()).exp()[:, None, None], 1e-5)


class Awkward(nn.Module):
    sde_type, noise_type = "ito", "diagonal"

    def __init__(self, run):
        super().__init__()
        self.run, self.norm, self.dropout = run, nn.BatchNorm1d(2), nn.Dropout()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, y0):
        return self.run(self, y0)


class WithCallback:
    def __call__(self, t, y):
        return -y

    def callback_step(self, t, y, dt):
        pass


def solving(f=lambda self, t, y: -y, **options):
    return lambda self, y0: oa.solve(lambda t, y: f(self, t, y), y0, [0, 1], **options).ys


REFUSED = {
    "events": solving(event=lambda t, y: y[0, 0]),
    "locate events": lambda self, y0: oa.odeint(lambda t, y: -y, y0, [0, 1], event_fn=lambda t, y: y[0, 0]),
    "dense": solving(dense=True),
    "dense solution": lambda self, y0: oa.odeint_dense(lambda t, y: -y, y0, 0.0, 1.0)(0.5),
    "Signal checks": lambda self, y0: oa.Signal([0, 1], y0.T)(0.5),
    "implicit": solving(method="kvaerno5"),
    "reads the values": solving(lambda self, t, y: -y if t > 0.5 else y),
    "NumPy": solving(lambda self, t, y: torch.from_numpy(-y.numpy())),
    r"jump at test_export.py:\d+.*switches=False": solving(lambda self, t, y: torch.where(y > 0.5, 1.0, 2.0)),
    "another solve": solving(lambda self, t, y: oa.solve(lambda t, y: -y, y, [0, 1], method="euler", dt=0.5).ys[-1]),
    "random": solving(lambda self, t, y: self.dropout(y)),
    "BatchNorm": solving(lambda self, t, y: self.norm(y)),
    "counter": solving(lambda self, t, y: (self.count.add_(1), -y)[1]),
    "values of rtol": lambda self, y0: oa.solve(lambda t, y: -y, y0, [0, 1], rtol=self.count + 1e-3).ys,
    "callbacks": lambda self, y0: oa.odeint(WithCallback(), y0, [0, 1]),
    "perturb": lambda self, y0: oa.odeint(lambda t, y: -y, y0, [0, 1], method="rk4", options={"perturb": True}),
    "torchdiffeq": lambda self, y0: oa.odeint(lambda t, y: -y, y0, [0, 1], method="explicit_adams"),
    "Brownian": lambda self, y0: oa.sdeint(self, y0, [0, 1]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_exported_says_why(cause):
    with pytest.raises(NotImplementedError, match=cause):
        torch.export.export(Awkward(REFUSED[cause]), (states(4),), dynamic_shapes=(BATCH,))


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_strict_export_says_what_to_do(is_prepared):
    plan = oa.prepare(lambda t, y: -y, states(4), [0, 1], engine="eager")
    model = Awkward((lambda self, y0: plan(y0, [0, 1]).ys) if is_prepared else solving())
    with pytest.raises(Exception, match="strict=False"):
        torch.export.export(model, (states(4),), strict=True)


def test_importing_the_package_loads_no_compiler():
    script = "import sys, odeadjoint; print([x for x in ('torch._dynamo', 'onnx') if x in sys.modules])"
    assert run_python(script) == "[]"
