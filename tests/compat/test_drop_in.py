"""Our `odeint` and its relatives beside the installed torchdiffeq."""

import itertools
import math
import sys
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torchdiffeq
from scipy.linalg import expm
from support.helpers import Decay, as_vector, assert_near, decay, loss_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import odeadjoint as oa
from odeadjoint.compat import translation

FIXED = ["euler", "midpoint", "heun2", "heun3", "rk4"]
ADAPTIVE = ["dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun"]
FUNCTIONS = ["odeint", "odeint_adjoint"]
F64 = torch.float64


class Counted(nn.Module):
    """A network of the time and of one tensor or two, which notes the times at which it is called."""

    def __init__(self, dtype=F64, device="cpu"):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype).to(device)
        self.times = []

    def forward(self, t, y):
        assert t.shape == () and t.dtype == self.net[0].weight.dtype
        self.times.append(t.item())
        if isinstance(y, tuple):
            return self.net(y[0]) * t.cos(), -y[1] * y[0].sum().sin()
        return self.net(y) * t.cos()


def run(library, function, t, pair=False, dtype=F64, device="cpu", kind=Counted, **keywords):
    """The outputs, the gradients, the times of the forward calls, and the field."""
    f = kind(dtype, device)
    y0 = torch.tensor([[1.0, -0.5], [0.3, 2.0]], dtype=dtype, device=device, requires_grad=True)
    state = (y0, y0[0, 0] * 3) if pair else y0
    ys = getattr(library, function)(f, state, torch.as_tensor(t, dtype=dtype, device=device), **keywords)
    assert isinstance(ys, tuple) == pair
    ys, times = as_vector(ys) if pair else ys, list(f.times)
    return ys, as_vector(torch.autograd.grad(loss_of(ys), [y0, *f.parameters()])), times, f


def both(*args, **keywords):
    return zip(run(oa, *args, **keywords), run(torchdiffeq, *args, **keywords), strict=True)


def uneven_grid(func, y0, t):
    grid = t[0] + (t[-1] - t[0]) * torch.linspace(0, 1, 7, dtype=t.dtype, device=t.device) ** 2
    return torch.cat([grid[:-1], t[-1:]])


FIXED_OPTIONS = {
    "default": None,
    "step_size": {"step_size": 0.15},
    "a last step of zero": {"step_size": 0.1},
    "grid_constructor": {"grid_constructor": uneven_grid},
    "perturb": {"step_size": 0.25, "perturb": True},
}


@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize("options", FIXED_OPTIONS.values(), ids=FIXED_OPTIONS)
@pytest.mark.parametrize(("t", "pair"), [([0, 0.2, 0.33, 1.1], False), ([1.1, 0.7, 0], True)], ids=["on", "back"])
def test_fixed_steps_are_the_same(method, options, t, pair):
    ys, gradients, times, _ = both("odeint", t, pair, method=method, options=options, rtol=None)
    assert_near(*ys, 1e-14)
    assert_near(*gradients, 1e-13)
    assert_near(*times, 1e-15)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("step", [0.1, 0.03, 1 / 3])
def test_fixed_steps_in_float32_are_the_same(eager, function, step):
    keywords = {"dtype": torch.float32, "device": eager.device, "method": "rk4", "options": {"step_size": step}}
    ys, gradients, times, _ = both(function, [0, 0.3, 0.9], **keywords)
    assert_near(*ys, 1e-6)
    assert_near(*gradients, 1e-5 if function == "odeint" else 1e-3)
    assert_near(*times, 1e-7)


@pytest.mark.parametrize("method", FIXED)
def test_cubic_interpolation_is_the_same_with_no_more_evaluations(method):
    ys, gradients, times, _ = both(
        "odeint", [0, 0.2, 0.33, 1], method=method, options={"step_size": 0.3, "interp": "cubic"}
    )
    assert_near(*ys, 1e-14)
    assert_near(*gradients, 1e-13)
    assert len(times[0]) == len(times[1]) - 2  # they evaluate once for each output, and we once at the end


@pytest.mark.parametrize("perturb", [False, True])
def test_a_jump_on_the_grid_is_met_from_the_same_side(perturb):
    keywords = {"method": "rk4", "options": {"step_size": 0.5, "perturb": perturb}}
    found, expected = (
        x.odeint(lambda t, y: t.floor() + 0 * y, torch.zeros(1), torch.tensor([0.0, 3.0]), **keywords)
        for x in (oa, torchdiffeq)
    )
    assert_near(found, expected, 1e-6)
    assert (found[1].item() == pytest.approx(3)) == perturb


@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize("options", [None, {"step_size": 1 / 64}], ids=["default", "step_size"])
def test_a_fixed_backsolve_takes_the_same_steps(method, options):
    t = np.arange(9) / (16 if options else 64)
    ys, gradients, times, fields = both("odeint_adjoint", t, True, method=method, options=options)
    assert_near(*ys, 1e-14)
    assert_near(*times, 1e-15)
    # The two take `y` from the forward pass at different times, which shows in the method's order.
    assert_near(*gradients, {"euler": 2e-3, "heun3": 1e-7, "rk4": 1e-9}.get(method, 1e-5))
    if method != "euler":  # which drifts, and is repaired
        assert len(fields[0].times) == len(fields[1].times) + 2  # to check that `func` has not changed


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("method", [*ADAPTIVE, "tsit5"])
@pytest.mark.parametrize(("t", "pair"), [([0, 0.2, 0.33, 1.1], False), ([1.1, 0.7, 0], True)], ids=["on", "back"])
def test_adaptive_steps_agree_to_tolerance(function, method, t, pair):
    tolerance = {"adaptive_heun": 1e-4, "bosh3": 1e-5}.get(method, 1e-7)
    ours = run(oa, function, t, pair, method=method, rtol=tolerance, atol=tolerance)
    theirs = run(torchdiffeq, "odeint", t, pair, rtol=1e-11, atol=1e-11)
    slack = 1000 if method == "fehlberg2" else 30  # whose estimate is that much too small, also in torchdiffeq
    assert_near(ours[0], theirs[0], slack * tolerance)
    assert_near(ours[1], theirs[1], slack * tolerance)


class Watched(Counted):
    def __init__(self, *args):
        super().__init__(*args)
        self.log = {}

    def __getattr__(self, name):
        if name.startswith("callback_"):
            return lambda t, y, dt: self.log.setdefault(name[9:], []).append((t.item(), y, dt.item(), len(self.times)))
        return super().__getattr__(name)


def accepted_steps(options, t=(0, 2), suffix="", **keywords):
    """The start and size of each, after checking the result."""
    function = "odeint_adjoint" if suffix else "odeint"
    keywords = {"rtol": 1e-6, "atol": 1e-6, f"{'adjoint_' * bool(suffix)}options": options, **keywords}
    ys, gradients, _, fields = both(function, t, kind=Watched, **keywords)
    assert_near(*ys, 1e-4)
    assert_near(*gradients, 1e-4)
    return np.array([(start, size) for start, _, size, _ in fields[0].log[f"accept_step{suffix}"]]).T


@pytest.mark.parametrize("suffix", ["", "_adjoint"])
@pytest.mark.parametrize("t", [(0, 2), (2, 0)])
@pytest.mark.slow
def test_step_options_are_obeyed(t, suffix):
    steps = partial(accepted_steps, t=t, suffix=suffix)
    assert steps({"max_step": 0.07})[1].max() <= 0.07 * (1 + 1e-12)
    assert steps({"first_step": 0.003})[1][0] == 0.003
    sizes = steps({"first_step": 0.01, "ifactor": 1.5})[1]
    assert_near(sizes[:4], 0.01 * 1.5 ** np.arange(4), 1e-12)
    assert len(steps({"safety": 0.2})[1]) > 1.3 * len(steps({"safety": 0.9})[1])
    for name in ("step_t", "jump_t"):
        starts = steps({name: torch.tensor([1.234, 0.5, 7.0], dtype=F64)})[0]
        assert np.abs(starts[:, None] - [0.5, 1.234]).min(axis=0).max() < 1e-14


def test_min_step_accepts_what_the_tolerance_would_not():
    watched = Watched()
    ours, theirs = (
        x.odeint(
            f, torch.ones(2, dtype=F64), torch.tensor([0, 2.0]), rtol=1e-14, atol=1e-14, options={"min_step": 0.25}
        )
        for x, f in ((oa, watched), (torchdiffeq, Counted()))
    )
    assert_near(ours, theirs, 1e-12)
    assert_near([size for _, _, size, _ in watched.log["step"]], [0.25] * 8, 1e-12)


def test_dfactor_limits_how_fast_a_step_shrinks():
    f = run(oa, "odeint", [0, 13], kind=Watched, options={"first_step": 4, "dfactor": 0.75})[3]
    assert_near([size for _, _, size, _ in f.log["reject_step"][:3]], [4, 3, 2.25], 1e-12)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_declared_pulse_has_its_gradient(eager, function):
    k, options = eager.leaf(1.0), {"jump_t": eager.tensor([5, 5.1])}
    more = {"adjoint_options": {**options, "norm": "seminorm"}} if function == "odeint_adjoint" else {}
    ys = getattr(oa, function)(
        lambda t, y: 10 * k * ((t >= 5) & (t < 5.1)), eager.tensor(0.0), eager.tensor([0, 10]), options=options, **more
    )
    assert_near(torch.stack([ys[1], torch.autograd.grad(ys[1], k)[0]]), [1, 1], 1e-5)


@pytest.mark.parametrize("pair", [False, True])
def test_callbacks_get_what_torchdiffeq_gives_them(pair):
    keywords = {"kind": Watched, "rtol": 1e-8, "options": {"first_step": 0.9}}
    _, _, _, (ours, theirs) = both("odeint_adjoint", [0, 3], pair, **keywords)
    assert set(ours.log) == set(theirs.log) and len(ours.log) == 6
    for suffix in ("", "_adjoint"):
        tried, *outcomes = (ours.log[name + suffix] for name in ("step", "accept_step", "reject_step"))
        assert sorted((x[0], x[2]) for x in tried) == sorted((x[0], x[2]) for log in outcomes for x in log)
        assert sum(x[2] for x in outcomes[0]) == pytest.approx(3)
        (t, y, _, _), (their_t, their_y, _, _) = tried[0], theirs.log["step" + suffix][0]
        assert t == their_t and type(y) is type(their_y) and [x.shape for x in y] == [x.shape for x in their_y]
        assert_near(as_vector(y), as_vector(their_y), 1e-6)


@pytest.mark.parametrize("t", [[0, 0.4, 1], [1, 0.4, 0]])
def test_a_fixed_step_calls_back_before_it_evaluates(t):
    with pytest.warns(UserWarning, match="does not support callbacks"):
        ours, theirs = (
            run(x, "odeint", t, kind=Watched, method="midpoint", options={"step_size": 0.3})[3].log
            for x in (oa, torchdiffeq)
        )
    assert list(ours) == ["step"]
    assert_near(*([(t, y[0, 0].item(), dt, calls) for t, y, dt, calls in x["step"]] for x in (ours, theirs)), 1e-14)


@pytest.mark.parametrize("pair", [False, True])
def test_norms_get_what_torchdiffeq_gives_them(pair):
    def seen_by(library):
        seen = {}

        def norm(name, errors):
            parts = errors if isinstance(errors, tuple) else (errors,)
            seen[name] = type(errors), [x.shape for x in parts]
            return max(x.abs().max() for x in parts)

        options, adjoint_options = ({"norm": partial(norm, name)} for name in ("forward", "backward"))
        return run(library, "odeint_adjoint", [0, 1], pair, options=options, adjoint_options=adjoint_options), seen

    (ours, our_shapes), (theirs, their_shapes) = seen_by(oa), seen_by(torchdiffeq)
    assert our_shapes == their_shapes
    assert_near(ours[1], theirs[1], 1e-6)


def test_the_default_norm_is_that_of_the_largest_member():
    def steps(**options):
        return run(oa, "odeint", [0, 3], True, options={"first_step": 0.1, **options})[2]

    assert_near(steps(), steps(norm=lambda parts: max(x.square().mean().sqrt() for x in parts)), 1e-8)
    assert len(steps(norm=lambda parts: 1e4 * parts[0].abs().max())) > 2 * len(steps())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_tolerances_in_lists(function):
    def solve(y0, field, **tolerances):
        calls = []
        ys = getattr(oa, function)(
            lambda t, y: calls.append(t) or field(t, y), y0, torch.tensor([0, 1.0]), **tolerances
        )
        return ys, len(calls)

    assert_near(solve(torch.ones(3), decay, rtol=[1e-5], atol=[1e-5])[0][1], [math.exp(-1)] * 3)
    pair, field = (torch.ones(3, requires_grad=True), torch.ones(2)), lambda t, y: (-y[0], torch.sin(99 * t) + 0 * y[1])
    masked, calls = solve(pair, field, rtol=[1e-5, 1e20], atol=torch.tensor([1e-5, 1e20]))
    assert calls < solve(pair, field, rtol=1e-5, atol=1e-5)[1] / 4
    assert_near(torch.autograd.grad(masked[0][1].sum(), pair[0])[0], [math.exp(-1)] * 3)


@pytest.mark.parametrize(
    "keywords",
    [
        {"adjoint_method": "bosh3", "adjoint_rtol": 1e-6, "adjoint_atol": 1e-6},
        {"adjoint_method": "rk4", "adjoint_options": {"step_size": 0.05}},
        {"adjoint_method": "rk4", "adjoint_options": {"grid_constructor": uneven_grid}},
        {"method": "rk4", "options": {"step_size": 0.05}, "adjoint_method": "dopri8", "adjoint_options": {}},
        {"method": "rk4", "options": {"step_size": 0.05, "perturb": True, "interp": "cubic"}},
        {"adjoint_rtol": [1e-7] * 7, "adjoint_options": {"dfactor": 0}},
        {"adjoint_options": {"norm": "seminorm"}, "options": {"dtype": torch.float64}},
    ],
    ids=["bosh3", "rk4", "grid", "dopri8", "inherited", "by member", "seminorm"],
)
def test_the_backward_solve_has_its_own_settings(keywords):
    ys, gradients, _, _ = both("odeint_adjoint", [0, 0.5, 1], **keywords)
    assert_near(*ys, 1e-6)
    assert_near(*gradients, 3e-5)


def test_the_backward_solve_follows_its_own_method_and_tolerance():
    def calls(**keywords):
        _, _, forward, f = run(oa, "odeint_adjoint", [0, 1], **keywords)
        return len(f.times) - len(forward)

    fixed = {"method": "rk4", "options": {"step_size": 0.25}}
    assert calls(**fixed, adjoint_method="heun3", adjoint_options={"step_size": 0.05}) == 3 * 20 + 2
    assert calls(rtol=1e-4, adjoint_rtol=1e-11, adjoint_atol=1e-11) > 2 * calls(rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "keywords"),
    [("odeint", {}), ("odeint_adjoint", {}), ("odeint_adjoint", {"method": "rk4", "options": {"step_size": 0.02}})],
)
@pytest.mark.parametrize("times", [[0.1, 0.5, 1.5], [1.5, 0.5, 0.1]])
def test_times_are_trainable(function, keywords, times):
    t, y0 = torch.tensor(times, dtype=F64, requires_grad=True), torch.ones(2, dtype=F64)
    found = loss_of(getattr(oa, function)(Counted(), y0, t, rtol=1e-9, **keywords))
    expected = loss_of(torchdiffeq.odeint_adjoint(Counted(), y0, t, rtol=1e-10, atol=1e-10))
    assert_near(torch.autograd.grad(found, t)[0], torch.autograd.grad(expected, t)[0], 1e-6)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("keywords", [{}, {"method": "rk4", "options": {"step_size": 0.05}}], ids=["dopri5", "rk4"])
def test_a_flow_that_takes_gradients_of_its_inputs(function, keywords):
    class Flow(Counted):
        def forward(self, t, state):
            with torch.enable_grad():
                z = state[0].requires_grad_(True)
                t.requires_grad_(True)
                velocity = super().forward(t, z)
                trace = sum(torch.autograd.grad(velocity[:, i].sum(), z, create_graph=True)[0][:, i] for i in range(2))
            return [velocity, -trace.sum().reshape(1, 1)]

    ys, gradients, _, _ = both(function, [0, 1], True, kind=Flow, **keywords)
    assert_near(*ys, 1e-6)
    assert_near(*gradients, 1e-6)
    with torch.no_grad():
        pair = torch.tensor([[1.0, -0.5], [0.3, 2.0]], dtype=F64), torch.tensor(3.0, dtype=F64)
        assert_near(as_vector(getattr(oa, function)(Flow(), pair, torch.tensor([0, 1.0]), **keywords)), ys[1], 1e-6)


@pytest.mark.parametrize("slope", [2.0, torch.tensor(2), torch.full((3,), 2.0, dtype=F64), torch.full((1, 2, 3), 2.0)])
def test_slopes_that_torchdiffeq_tolerates(slope):
    ys = oa.odeint(lambda t, y: slope, torch.zeros(2, 3), torch.tensor([0, 1.0]))
    assert ys.dtype == torch.float32
    assert_near(ys[1], np.full((2, 3), 2.0))
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(2, 3\)"):
        oa.odeint(lambda t, y: y[:, :1], torch.zeros(2, 3), torch.tensor([0, 1.0]))


def test_fixed_steps_draw_anew_and_carry_nan_along():
    def sample(library):
        torch.manual_seed(0)
        y0 = torch.tensor([1.0, math.nan, 2.0])
        return library.odeint(lambda t, y: torch.randn_like(y) - y, y0, torch.linspace(0, 1, 5), method="midpoint")

    torch.testing.assert_close(sample(oa), sample(torchdiffeq), equal_nan=True)


@pytest.mark.parametrize("keywords", [{}, {"method": "rk4", "options": {"step_size": 0.1}}], ids=["dopri5", "rk4"])
def test_what_func_and_its_callbacks_store_keeps_its_gradient(keywords):
    y0, stored = torch.tensor(1.0, requires_grad=True), [0]

    def f(t, y):
        stored[0] = stored[0] + y**2
        return -y

    f.callback_step = lambda t, y, dt: stored.append(y**2)
    oa.odeint(f, y0, torch.tensor([0, 1.0]), **keywords)
    assert_near(torch.autograd.grad(sum(stored), y0)[0], 2 * sum(stored), 1e-6)


def test_func_may_change_between_chained_solves():
    k, u, y = torch.tensor(1.0, requires_grad=True), torch.zeros(()), torch.tensor(0.0, requires_grad=True)
    for control in (1, 3):
        u.fill_(control)
        y = oa.odeint(lambda t, y: checkpoint(torch.mul, -k, y, use_reentrant=True) + u, y, torch.tensor([0, 1.0]))[1]
    y.backward()
    assert_near(k.grad, -3 + 4 / math.e + 3 / math.e**2, 1e-5)


def test_a_state_at_rest_has_its_gradient():
    y0 = torch.zeros(2, requires_grad=True)
    oa.odeint(lambda t, y: 5 * torch.stack([y[1], -y[0]]), y0, torch.tensor([0, 2.0]), rtol=1e-5)[1, 0].backward()
    assert_near(y0.grad, [math.cos(10), math.sin(10)], 1e-3)


def test_a_func_that_drifts_only_warns_in_a_backsolve():
    k, sizes = torch.tensor(1.0, requires_grad=True), (1 + 0.01 / n for n in itertools.count(1))
    ys = oa.odeint_adjoint(lambda t, y: -k * y * next(sizes), torch.ones(()), torch.tensor([0, 1.0]), rtol=1e-3)
    with pytest.warns(oa.AccuracyWarning, match="no longer returns.*Use odeint"):
        ys[1].backward()
    assert_near(k.grad, -1 / math.e, 1e-2)


@pytest.mark.parametrize("event_fn", [None, lambda t, y: t - 0.5])
def test_an_unused_parameter_gets_zeros(event_fn):
    f = Decay()
    f.spare = nn.Parameter(torch.full((2,), math.nan))
    result = oa.odeint_adjoint(f, torch.ones(()), torch.tensor([0, 0.5]), event_fn=event_fn)
    (result[1] if event_fn else result)[1].backward()
    assert_near(as_vector([f.k.grad, f.spare.grad]), [-0.5 * 0.606531, 0, 0], 1e-5)


@pytest.mark.parametrize("method", ["euler", "rk4"])
@pytest.mark.parametrize("times", [[0.1, 0.45, 1.1], [1.1, 0.45, 0.1]])
@pytest.mark.parametrize("grid", ["default", "step_size", "cubic", "constructor", "perturb"])
def test_a_fixed_grid_is_trainable(method, times, grid):
    def gradients(library):
        t, step = (torch.tensor(x, dtype=F64, requires_grad=True) for x in (times, 0.3))
        options = {
            "step_size": {"step_size": step},
            "cubic": {"step_size": 0.3, "interp": "cubic"},
            "constructor": {
                "grid_constructor": lambda f, y0, t: torch.stack([t[0], t[0] + step * (t[1] - t[0]), t[2]])
            },
            "perturb": {"perturb": True},
        }.get(grid)
        f, pair = Counted(), (torch.ones(2, dtype=F64), torch.ones((), dtype=F64))
        ys = as_vector(library.odeint(f, pair, t, method=method, options=options))
        found = torch.autograd.grad(loss_of(ys), [t, step, *f.parameters()], materialize_grads=True)
        return as_vector([ys, *found]), f.times

    (found, calls), (expected, their_calls) = gradients(oa), gradients(torchdiffeq)
    assert_near(found, expected, 1e-13)
    assert grid == "cubic" or calls == pytest.approx(their_calls, abs=1e-15)


def test_a_rejected_step_leaves_the_graph():
    k, stored = torch.tensor(1.0, requires_grad=True), []
    ys = oa.odeint(
        lambda t, y: stored.append(y * 1) or -k * y.sqrt(),
        torch.tensor(1.0),
        torch.tensor([0, 1.9]),
        rtol=1e-5,
        options={"first_step": 1.9},
    )
    assert any(x < 0 for x in stored)
    assert_near(torch.autograd.grad(ys[1], k)[0], -1.9 * 0.05, 1e-3)


@pytest.mark.parametrize("method", ["dopri5", "euler"])
def test_func_may_count_in_a_tensor_under_inference_mode(method):
    with torch.inference_mode():
        count = torch.zeros(())
        ys = oa.odeint(lambda t, y: count.add_(1) * 0 + 1, torch.zeros(()), torch.tensor([0, 1.0]), method=method)
    assert ys[1] == pytest.approx(1) and count >= 1


def adjoint_of(rig, f, y0, t, **keywords):
    """With the default tolerances in float32, at which torchdiffeq goes wrong in the tests that use this."""
    return oa.odeint_adjoint(f, y0, rig.tensor(t), options={"engine": rig.engine}, **keywords)


@pytest.mark.unfused
def test_closures_and_computed_tensors_get_their_gradients(rig):
    f, c = Decay().to(rig.device), rig.leaf(0.5)
    f.u = c
    adjoint_of(rig, f, rig.tensor(1.0), [0, 1])[1].backward()
    assert_near(c.grad, -0.606531, 1e-5)
    f.u, f.k.grad = f.k / 2, None
    adjoint_of(rig, f, rig.tensor(1.0), [0, 1], adjoint_params=[f.k, f.u])[1].backward()
    assert_near(f.k.grad, -0.606531, 1e-5)


@pytest.mark.unfused
def test_logistic_growth_is_repaired(rig):
    k, y0 = rig.leaf(20.0), (rig.tensor(0.1), rig.tensor(0.0))
    adjoint_of(rig, lambda t, y: (k * y[0] * (1 - y[0]), y[0]), y0, [0, 1])[1][1].backward()
    assert_near(k.grad, 0.00575646)


@pytest.mark.parametrize("options", [None, {"step_size": 0.01}], ids=["dopri5", "rk4"])
def test_the_heat_equation_is_repaired(eager, options):
    matrix, y0 = np.eye(32, k=1) + np.eye(32, k=-1) - 2 * np.eye(32), 1.0 * (np.arange(32) // 8 == 1)
    k, a, final = eager.leaf(10.0), eager.tensor(matrix), expm(10 * matrix) @ y0
    method = "rk4" if options else None
    ys = oa.odeint_adjoint(
        lambda t, y: k * a @ y, eager.tensor(y0), eager.tensor([0, 1]), method=method, options=options
    )
    ys[1].square().sum().backward()
    assert_near(k.grad, 2 * final @ matrix @ final, 1e-3 if options else 1e-4)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_gradient_penalty(eager, function):
    k = eager.leaf(0.5)
    y = getattr(oa, function)(lambda t, y: -k * y, eager.tensor(1.0), eager.tensor([0, 1]))[1]
    (y + torch.autograd.grad(y, k, create_graph=True)[0] ** 2).backward()
    assert_near(k.grad, -1.342290, 1e-5)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    "keywords",
    [
        {"rtol": 1e-6, "options": {"step_t": [0.3], "max_step": 0.4, "min_step": 1e-3}},
        {"method": "rk4", "options": {"step_size": 0.07}},
    ],
    ids=["dopri5", "rk4"],
)
def test_the_graph_engine_is_an_option(graph, function, keywords):
    net, calls = Counted(torch.float32, graph.device).net, []

    def gradient(library, **engine):
        def f(t, y):
            return net(y[0]), -y[1] * y[0].sum().sin()

        pair = graph.tensor([[1, 2.0]]), graph.tensor(1.0)
        given = {**keywords, "options": {**keywords["options"], **engine}}
        given |= {"adjoint_params": net.parameters()} if function == "odeint_adjoint" else {}
        ys = getattr(library, function)(f, pair, graph.tensor([0, 0.5, 1]), **given)
        return as_vector(torch.autograd.grad(loss_of(as_vector(ys)), list(net.parameters())))

    assert_near(gradient(oa, engine="graph"), gradient(torchdiffeq), 1e-3)
    net.register_forward_hook(lambda *_: calls.append(1))
    gradient(oa)
    assert len(calls) > 14  # eager unless asked, or the counters that programs keep would stand still


def test_callbacks_keep_a_solve_eager(graph):
    f, y0, t = Watched(torch.float32, graph.device), graph.tensor([1, 2.0]), graph.tensor([0, 1])
    with pytest.raises(ValueError, match="callbacks"):
        oa.odeint(f, y0, t, options={"engine": "graph"})


@pytest.mark.parametrize("library", [oa, torchdiffeq], ids=["ours", "theirs"])
def test_failures_are_assertion_errors(library):
    y0, t = torch.ones(1), torch.tensor([0, 2.0])
    for field in (lambda t, y: y * y, lambda t, y: y * math.nan):
        with pytest.raises(AssertionError, match=r"^underflow"):
            library.odeint(field, y0, t, rtol=1e-3)
    with pytest.raises(AssertionError, match=r"^max_num_steps"):
        library.odeint(decay, y0, t, options={"max_num_steps": 3})
    ys = library.odeint_adjoint(Decay(), y0, t, adjoint_options={"max_num_steps": 2, "max_step": 0.01})
    with pytest.raises(AssertionError, match=r"^max_num_steps") as caught:
        ys.sum().backward()
    assert isinstance(caught.value, oa.MaxStepsExceeded) == (library is oa)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "dopri"}, "Did you mean"),
        ({"method": "rk4", "options": {"step_size": 0.1, "grid_constructor": uneven_grid}}, "exclusive"),
        ({"method": "rk4", "options": {"grid_constructor": lambda f, y0, t: t + 1}}, "from 0.0 to 1.0"),
        ({"method": "rk4", "options": {"interp": "cubical"}}, "cubic"),
        ({"method": "rk4", "options": {"step_size": -1}}, "step_size must"),
        ({"options": {"engine": "fast"}}, "unknown engine"),
        ({"options": {"norm": "seminorm"}}, "adjoint_options"),
        ({"options": {"max_step": 0.1}, "adjoint_method": "rk4"}, "adjoint_options"),
    ],
)
def test_bad_options_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        oa.odeint_adjoint(decay, torch.ones(1), torch.tensor([0, 1.0]), **keywords)


def test_unknown_options_only_warn_and_the_defaults_do_not():
    with pytest.warns(UserWarning, match="Unexpected arguments.*step_size") as caught:
        oa.odeint_adjoint(decay, torch.ones(1), torch.tensor([0, 1.0]), options={"step_size": 0.1})
    assert [x.filename for x in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        run(oa, "odeint_adjoint", [0, 1], dtype=torch.float32)


@pytest.mark.parametrize("method", ["explicit_adams", "implicit_adams", "fixed_adams", "scipy_solver"])
def test_legacy_methods_are_handed_over(method, monkeypatch):
    y0, t = torch.ones(2), torch.linspace(0, 1, 9)
    expected = torchdiffeq.odeint(decay, y0, t, method=method, rtol=1e-4)
    for function in (oa.odeint, oa.odeint_adjoint):
        assert torch.equal(function(Decay(), y0, t, method=method, rtol=1e-4, options={"engine": "auto"}), expected)
    monkeypatch.setitem(sys.modules, "torchdiffeq._impl", None)
    with pytest.raises(ImportError, match="pip install"):
        oa.odeint(decay, y0, t, method=method)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "keywords",
    [{"rtol": 1e-9}, {"method": "rk4", "options": {"step_size": 0.04, "interp": "cubic"}}],
    ids=["dopri5", "rk4"],
)
def test_events_agree(function, reverse, keywords):
    def bounce(library):
        height, speed, t0, gravity = inputs = [torch.tensor(x, dtype=F64, requires_grad=True) for x in (9, 1, 0.5, 9.8)]
        more = {"adjoint_params": [gravity]} if function == "odeint_adjoint" else {}
        time, states = library.odeint_event(
            lambda t, y: (y[1], -gravity - 0.1 * y[1] * t),
            (height, speed),
            t0,
            event_fn=lambda t, y: torch.stack([y[0] - 0.1 * t, y[0] - 100]),
            reverse_time=reverse,
            odeint_interface=getattr(library, function),
            **keywords,
            **more,
        )
        assert time.shape == () and time.dtype == F64
        values = as_vector([time, *states])
        return values, as_vector(torch.autograd.grad(loss_of(values), inputs))

    for found, expected in zip(bounce(oa), bounce(torchdiffeq), strict=True):
        assert_near(found, expected, 1e-6)


def test_a_fixed_step_event_is_the_same():
    def stop(library):
        f, y0, t = Counted(), torch.ones(2, dtype=F64), torch.tensor([0, 1], dtype=F64)
        keywords = {"method": "heun3", "options": {"step_size": 0.1}, "atol": 1e-14}
        time, ys = library.odeint(f, y0, t, event_fn=lambda t, y: t + y[0] - 2.5, **keywords)
        return as_vector([time, ys]), len({round(x, 9) for x in f.times if abs(x - time) > 1e-9})

    (found, calls), (expected, their_calls) = stop(oa), stop(torchdiffeq)
    assert_near(found, expected, 1e-13)
    assert calls == their_calls


@pytest.mark.parametrize("level", [1e-4, 1.0, 17.0, 5000.0])
def test_an_event_is_found_however_late(eager, level):
    c = eager.leaf(level)
    time, ys = oa.odeint_event(
        lambda t, y: 1 + 0 * y, eager.tensor(0.0), eager.tensor(0.0), event_fn=lambda t, y: y - c
    )
    assert_near(torch.stack([time, ys[1]]), [level, level], 1e-6)
    assert_near(torch.autograd.grad(time, c)[0], 1.0, 1e-6)


def test_an_event_that_never_comes_is_an_error():
    with pytest.raises(AssertionError, match="has not reached zero"):
        oa.odeint_event(lambda t, y: 0 * y, torch.ones(()), torch.zeros(()), event_fn=lambda t, y: y)


def test_torchdiffeqs_own_interface_still_gets_its_gradient():
    y0 = torch.tensor(1.0, requires_grad=True)
    time, _ = oa.odeint_event(
        decay,
        y0,
        torch.zeros(()),
        event_fn=lambda t, y: y - 0.5,
        odeint_interface=lambda *x, **options: torchdiffeq.odeint(*x, **options),
    )
    assert_near(torch.autograd.grad(time, y0)[0], 1.0)


def test_dense_output_agrees():
    y0, ends = torch.ones(2, dtype=F64, requires_grad=True), torch.tensor([0.2, 2], dtype=F64)
    ours, theirs = (x.odeint_dense(Counted(), y0, *ends) for x in (oa, torchdiffeq))
    for time in torch.tensor([0.2, 0.77, 1.99], dtype=F64):
        assert_near(ours(time), theirs(time), 1e-6)
        assert_near(*(torch.autograd.grad(x(time).sum(), y0, retain_graph=True)[0] for x in (ours, theirs)), 1e-6)


@pytest.mark.parametrize("rate", [1.0, 20.0], ids=["reversible", "repaired"])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.unfused
def test_a_backsolve_through_many_outputs_of_all_sizes(rig, rate, direction):
    times = np.sort([*np.linspace(0, 1, 29), 0.3, 0.3, 0.3, 1, 0]).astype(np.float32)
    weights = np.where(times > 0.8, 0, np.cos(7 * times) * 10.0 ** (np.arange(len(times)) % 3))
    k, y0 = rig.leaf(rate), rig.leaf(0.1)
    ys = adjoint_of(rig, lambda t, y: direction * k * y * (1 - y), y0, direction * times)
    (ys * rig.tensor(weights)).sum().backward()
    exact = 1 / (1 + 9 * np.exp(-rate * times.astype(float)))
    slopes = weights * exact * (1 - exact)
    assert_near(k.grad, slopes @ times, 3e-5)
    assert_near(y0.grad, slopes.sum() / 0.09, 3e-5)


def test_tracing_adaptive_steps_is_refused():
    with pytest.raises(NotImplementedError, match=r"jit\.trace"), warnings.catch_warnings(action="ignore"):
        torch.jit.trace(lambda y0: oa.odeint(decay, y0, torch.tensor([0, 1.0])), torch.ones(2))


@pytest.mark.parametrize("options", [None, {"step_size": 0.3}, {"grid_constructor": uneven_grid}])
def test_a_list_of_times_is_trainable_and_members_keep_their_dtypes(options):
    def gradients(library, pack):
        times = torch.tensor([0.5, 1.0], requires_grad=True)
        y0 = torch.ones(2, dtype=F64), torch.ones(2)
        ys = library.odeint(
            lambda t, y: (-y[0], -y[1]), y0, pack([0 * times[0], *times]), method="euler", options=options
        )
        return ys, torch.autograd.grad(loss_of(as_vector(ys)), times)[0]

    ys, found = gradients(oa, list)
    assert [x.dtype for x in ys] == [F64, torch.float32]
    assert_near(found, gradients(torchdiffeq, torch.stack)[1], 1e-6)


def test_a_trainable_interval_of_no_length():
    t = torch.tensor([0.5, 0.5], requires_grad=True)
    oa.odeint(decay, torch.ones(()), t, method="rk4", options={"step_size": 0.1})[1].backward()
    assert_near(t.grad, [1, -1])


def test_a_branch_that_the_forward_steps_miss_is_found_or_named():
    p, y0, t = torch.zeros((), requires_grad=True), torch.ones((), requires_grad=True), torch.tensor([0, 1.0])

    def f(t, y):
        return p * y * (1 - (10 * t - 5) ** 2) ** 4 if 0.4 < t < 0.6 else 0 * y

    with pytest.raises(oa.FieldChanged, match="`p`"):
        oa.odeint_adjoint(f, y0, t, rtol=1e-5, atol=1e-7, options={"switches": False})[1].backward()
    for odeint, options in [(oa.odeint, {"switches": False}), (oa.odeint, {}), (oa.odeint_adjoint, {})]:
        y = odeint(f, y0, t, rtol=1e-5, atol=1e-7, options=options)[1]
        assert_near(torch.autograd.grad(y, p)[0], 25.6 / 315, 1e-3)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_event_has_the_gradient_of_a_start_time_in_a_list(function):
    t0, y0 = torch.tensor(0.5, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    time, _ = getattr(oa, function)(decay, y0, [t0, 1.0], event_fn=lambda t, y: y - 0.5)
    assert_near(as_vector(torch.autograd.grad(time, [t0, y0], materialize_grads=True)), [1, 1])


@pytest.mark.parametrize("library", [oa, torchdiffeq], ids=["ours", "theirs"])
def test_a_backward_callback_counts_its_steps_on_the_module(library):
    class Counting(Decay):
        def callback_step_adjoint(self, t, y, dt):
            self.n += 1

    f = Counting()
    f.n, t = 0, torch.tensor([0, 1.0], dtype=F64)
    library.odeint_adjoint(f, torch.ones(1), t, method="euler", options={"step_size": 0.1})[-1].sum().backward()
    assert f.n == 10


def test_a_solve_that_crawls_says_that_it_is_stiff_and_goes_on():
    """In the row that starts below zero the prey grows without bound, and with it the predators' rate."""
    calls, calls_at_warning = [], []

    class Enough(Exception):
        pass

    def f(t, y):
        calls.append(None)
        if caught and not calls_at_warning:
            calls_at_warning.append(len(calls))
        if len(calls) > (calls_at_warning[0] + 1000 if calls_at_warning else 100_000):
            raise Enough
        prey, predators = y.unbind(1)
        return torch.stack([1.5 * prey - prey * predators, prey * predators - 3 * predators], dim=1)

    with warnings.catch_warnings(record=True) as caught, pytest.raises(Enough):
        warnings.simplefilter("always")
        oa.odeint(f, torch.tensor([[1.0, 1.0], [-0.5, 1.0]]), torch.tensor([0.0, 40.0]))
    (warning,) = caught
    assert "stiff" in str(warning.message) and "kvaerno5" in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("is_stiff", [False, True])
def test_the_watch_for_stiffness_changes_no_result(function, is_stiff, monkeypatch):
    monkeypatch.setattr(translation, "_PATIENCE", 30)
    k, rate = torch.tensor(1.0, dtype=F64, requires_grad=True), 1e5 if is_stiff else 1
    t, options = (
        torch.tensor([0, 0.01 if is_stiff else 5], dtype=F64),
        {"adjoint_params": [k]} if "adjoint" in function else {},
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = getattr(oa, function)(
            lambda t, y: rate * (k * (9 * t).sin() - y) + 9 * k * (9 * t).cos(), t[:1], t, **options
        )
    assert len(caught) == is_stiff
    assert_near(y[-1, 0], (9 * t[1]).sin())
    if function == "odeint":
        assert_near(torch.autograd.grad(y[-1, 0], k)[0], (9 * t[1]).sin())


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_event_function_that_calls_autograd_is_followed_over_several_solves(function):
    def event(t, y):
        with torch.enable_grad():
            return torch.autograd.grad(y.square().sum() / 2, y, create_graph=True)[0].sum() - 0.25

    f = Decay()
    time, _ = oa.odeint_event(f, torch.ones(1), 0.0, event_fn=event, odeint_interface=getattr(oa, function))
    assert_near(time, math.log(4))
    assert_near(torch.autograd.grad(time, f.k)[0], -math.log(4))
