"""`sdeint` and `sdeint_adjoint`, against closed forms and against torchsde on the same Brownian path."""

import copy
import gc
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchsde
from support.helpers import as_vector, assert_near, loss_of
from torch import nn

import odeadjoint as oa
from benchmarks.peak_memory import peak_bytes
from odeadjoint.solvers.steppers.stochastic.equation import NOISE_TYPES
from odeadjoint.solvers.steppers.stochastic.steppers import METHODS

BATCH, SIZE, CHANNELS = 5, 3, {"diagonal": 3, "scalar": 1, "additive": 2, "general": 2}
KINDS = [
    *((name, sde_type, {}) for name, method in METHODS.items() for sde_type in method.sde_types),
    *(("milstein", sde_type, {"grad_free": True}) for sde_type in METHODS["milstein"].sde_types),
]
CASES = [(*kind, noise) for kind in KINDS for noise in METHODS[kind[0]].noise_types]


class Neural(nn.Module):
    def __init__(self, sde_type="ito", noise_type="diagonal"):
        super().__init__()
        self.sde_type, self.noise_type = sde_type, noise_type
        self.drift = nn.Sequential(nn.Linear(SIZE, 8), nn.Tanh(), nn.Linear(8, SIZE))
        self.scale = nn.Parameter(0.3 + torch.rand(SIZE, CHANNELS[noise_type]))

    def f(self, t, y):
        return self.drift(y) * (1 + torch.sin(3 * t))

    def g(self, t, y):
        size = (2 + t + (0 * y if self.noise_type == "additive" else y.sin())) / 3
        return size * self.scale[:, 0] if self.noise_type == "diagonal" else size[:, :, None] * self.scale

    def h(self, t, y):
        return -y


def diagonal(f, g=lambda t, y: 0 * y, **more):
    return SimpleNamespace(**{"sde_type": "ito", "noise_type": "diagonal", "f": f, "g": g} | more)


def motion(channels=SIZE, batch=BATCH, like=None, **options):
    like = torch.zeros(()) if like is None else like
    return torchsde.BrownianInterval(0.0, 1.0, (batch, channels), like.dtype, like.device, entropy=1, **options)


class Moved:
    """The numbers of a Brownian motion on the CPU, in the dtype and on the device of `like`."""

    levy_area_approximation = "none"

    def __init__(self, bm, like):
        self.bm, self.like, self.shape = bm, like.detach(), bm.shape

    def __call__(self, start, end):
        return self.bm(start, end).to(self.like)


def results(function, sde, y0, *args, **options):
    """Every output as one vector, and their gradient as another."""
    y0 = y0.detach().requires_grad_()
    outputs = function(sde, y0, *args, **options)
    parts = [
        x
        for part in (outputs if isinstance(outputs, tuple) else [outputs])
        for x in ([part] if torch.is_tensor(part) else part)
    ]
    vector = as_vector(parts)
    return vector, as_vector(torch.autograd.grad(loss_of(vector), [y0, *sde.parameters()], materialize_grads=True))


def assert_like_torchsde(function, sde, channels, device="cpu", engine="auto", ts=(0, 0.13, 0.25, 0.5), **options):
    """Theirs is plain autograd in float64."""
    y0, ts, bm = torch.randn(BATCH, SIZE), torch.tensor(ts), motion(channels)
    options = {"dt": 0.06, **options}
    theirs = {name: value for name, value in options.items() if not name.startswith("adjoint")}
    expected = results(torchsde.sdeint, copy.deepcopy(sde).double(), y0.double(), ts, Moved(bm, y0.double()), **theirs)
    options["options"], y0 = {**options.get("options", {}), "engine": engine}, y0.to(device)
    found = results(function, sde.to(device), y0, ts, Moved(bm, y0), **options)
    assert_near(found[0], expected[0], 2e-6)
    assert_near(found[1], expected[1], 1e-5)


@pytest.mark.parametrize(("method", "sde_type", "options", "noise"), CASES, ids=str)
def test_paths_and_gradients_match_torchsde(eager, method, sde_type, options, noise):
    for function in (oa.sdeint, oa.sdeint_adjoint):
        sde = Neural(sde_type, noise)
        assert_like_torchsde(function, sde, CHANNELS[noise], eager.device, method=method, options=options, extra=True)


@pytest.mark.parametrize(
    ("method", "sde_type", "noise"),
    [("euler", "ito", "general"), ("milstein", "ito", "scalar"), ("reversible_heun", "stratonovich", "diagonal")],
)
def test_a_graph_takes_increments_from_blocks(graph, method, sde_type, noise):
    options = {"method": method, "dt": 0.03, "adjoint_options": {"checkpoints": 12}}
    assert_like_torchsde(oa.sdeint_adjoint, Neural(sde_type, noise), CHANNELS[noise], graph.device, "graph", **options)


@pytest.mark.parametrize(("method", "sde_type", "options", "noise"), CASES, ids=str)
@pytest.mark.slow
def test_every_method_fuses(fused, method, sde_type, options, noise):
    options = {"method": method, "options": options, "extra": True}
    assert_like_torchsde(oa.sdeint, Neural(sde_type, noise), CHANNELS[noise], fused.device, "fused", **options)


def test_the_kernels_take_increments_from_many_blocks(any_target):
    options = {"method": "midpoint", "dt": 1 / 300}
    assert_like_torchsde(oa.sdeint_adjoint, Neural("stratonovich"), SIZE, any_target.device, "fused", **options)


class WithContext(Neural):
    """Its drift reads a table by the time, or branches on that."""

    def __init__(self, context):
        super().__init__()
        self.table, self.context = nn.Parameter(torch.randn(4, BATCH, SIZE)), context

    def f(self, t, y):
        return super().f(t, y) + self.context(self.table, t)


@pytest.mark.parametrize(
    "context",
    [
        lambda table, t: table[min(torch.searchsorted(torch.linspace(0, 1, 4).to(t), t, right=True), 3)],
        lambda table, t: table[(3 * t).long()],
        lambda table, t: table[0] if t < 0.2 else table[1],
    ],
    ids=["search", "index", "branch"],
)
@pytest.mark.filterwarnings("ignore::odeadjoint.PerformanceWarning")
def test_a_drift_that_looks_up_the_time_is_right_in_every_solve(auto, context):
    sde = WithContext(context)
    for _ in range(3):
        assert_like_torchsde(oa.sdeint, sde.cpu(), SIZE, auto.device, method="euler")


def test_an_option_accepts_autograds_view_of_a_switch():
    sde, y0 = diagonal(lambda t, y: -y.sign()), torch.ones(2, 1, requires_grad=True)
    with pytest.warns(oa.AccuracyWarning, match="switches=False"):
        oa.sdeint(sde, y0, [0, 2], method="euler", dt=0.3).sum().backward()
    ys = oa.sdeint(sde, y0, [0, 2], method="euler", dt=0.3, options={"switches": False})
    assert torch.autograd.grad(ys[0].sum(), y0)[0].tolist() == [[1], [1]]


def test_the_kernels_keep_to_a_bound_on_checkpoints():
    options = {"method": "euler", "dt": 0.01, "options": {"engine": "fused"}, "adjoint_options": {"checkpoints": 12}}
    with pytest.raises(ValueError, match="whole Brownian path"):
        oa.sdeint_adjoint(Neural(), torch.ones(BATCH, SIZE), [0, 1], **options)


def test_training_reaches_the_fused_engine_and_follows_each_new_path(auto):
    sde, y0 = Neural("stratonovich").to(auto.device), torch.randn(BATCH, SIZE, device=auto.device)
    for entropy, method in enumerate(["midpoint"] * 4 + ["heun"]):
        bm = torchsde.BrownianInterval(0.0, 1.0, y0.shape, device=y0.device, entropy=entropy)
        found, expected = (results(f, sde, y0, [0, 0.3], bm, method, dt=0.1) for f in (oa.sdeint, torchsde.sdeint))
        assert_near(as_vector(found), as_vector(expected), 1e-5)
    from odeadjoint.plans.selection import _cache

    assert len(_cache.fields["fused"]) >= 1


class Geometric:
    """Each channel multiplies the state by a constant, so they commute, and `y = exp(a t + b W)`."""

    a, b = -0.3, 0.8

    def __init__(self, sde_type, noise_type):
        self.sde_type, self.noise_type = sde_type, noise_type

    def f(self, t, y):
        return (self.a + self.b**2 / 2 * (self.sde_type == "ito")) * y

    def g(self, t, y):
        return self.b * y if self.noise_type == "diagonal" else self.b * y[:, :, None]

    def exact(self, w):
        return torch.exp(self.a + self.b * w)


class Additive(Geometric):
    """`y = (1 + t + W) / sqrt(1 + t)`, from Kloeden and Platen's section 4.4."""

    def f(self, t, y):
        return (1 + t) ** -0.5 - y / (2 * (1 + t))

    def g(self, t, y):
        return (1 + t) ** -0.5 * torch.ones_like(y)[:, :, None]

    def exact(self, w):
        return (2 + w) / math.sqrt(2)


@pytest.mark.parametrize(("method", "sde_type", "options", "noise"), CASES, ids=str)
def test_the_strong_order(method, sde_type, options, noise):
    sde, y0 = (Additive if noise == "additive" else Geometric)(sde_type, noise), torch.ones(2000, 1).double()
    bm, steps = motion(1, len(y0), y0), (16, 128)
    ends = [oa.sdeint(sde, y0, [0, 1], bm, method, 1 / n, options=options)[1].detach() for n in steps]
    coarse, fine = ((y - sde.exact(bm(0, 1))).abs().mean() for y in ends)
    is_half = method in ("euler", "reversible_heun") and noise != "additive"
    order = math.log(coarse / fine) / math.log(steps[1] / steps[0])
    assert order > (0.5 if is_half else 1) - 0.1 and fine < 0.05


@pytest.mark.parametrize("sde_type", ["ito", "stratonovich"])
def test_milstein_is_right_for_scalar_noise_that_mixes_the_state(sde_type):
    """A rotation by `W`. Its Jacobian is not symmetric, and torchsde uses the transpose."""
    drift = -0.5 * (sde_type == "ito")
    turn = SimpleNamespace(
        sde_type=sde_type,
        noise_type="scalar",
        f=lambda t, y: drift * y,
        g=lambda t, y: torch.stack([-y[:, 1], y[:, 0]], dim=1)[:, :, None],
    )
    bm = motion(1, 100)
    end = oa.sdeint(turn, torch.tensor([[1.0, 0.0]] * 100), [0, 1], bm, "milstein", 1 / 128)[1]
    assert_near(end, torch.cat([bm(0, 1).cos(), bm(0, 1).sin()], dim=1), 2e-2)


def test_milstein_warns_of_a_diagonal_noise_that_mixes_the_state():
    sde = SimpleNamespace(
        sde_type="stratonovich", noise_type="diagonal", f=lambda t, y: y, g=lambda t, y: t * y[:, [0, 2, 1]]
    )
    with pytest.warns(oa.AccuracyWarning, match="same entry"):
        oa.sdeint(sde, torch.ones(1, 3), [0, 1], method="milstein", dt=0.5)


@pytest.mark.parametrize("noise", NOISE_TYPES)
@pytest.mark.parametrize(("method", "sde_type"), [("euler", "ito"), ("reversible_heun", "stratonovich")])
def test_logqp(method, sde_type, noise):
    sde = Neural(sde_type, noise)
    sde.scale.data += torch.eye(*sde.scale.shape)  # so that its pseudo-inverse is well conditioned
    channels = CHANNELS[noise] + (noise == "diagonal")
    assert_like_torchsde(oa.sdeint_adjoint, sde, channels, method=method, logqp=True, extra=True)


def test_logqp_against_its_closed_form(eager):
    gap = eager.leaf(3.0)
    functions = {"f": lambda t, y: gap - y, "g": lambda t, y: 2 + 0 * y, "prior": lambda t, y: -y}
    sde, y0 = diagonal(**functions), eager.tensor([[0.0, 1.0]])
    bm = Moved(motion(3, 1), y0)
    _, kl = oa.sdeint(sde, y0, [0, 0.25, 1], bm, "milstein", 0.1, logqp=True, names={"prior_drift": "prior"})
    kl.sum().backward()
    assert_near(as_vector([kl, gap.grad]), [9 / 16, 27 / 16, 3 / 2])


@pytest.mark.parametrize(
    "defined", [["f_and_g"], ["f", "g_prod"], ["f_and_g_prod"], ["f_and_g_prod", "g_prod"]], ids=str
)
def test_the_functions_may_come_combined(defined):
    base, y0, bm = Neural("stratonovich", "general"), torch.randn(BATCH, SIZE), motion(2)
    functions = {
        "f": base.f,
        "f_and_g": lambda t, y: (base.f(t, y), base.g(t, y)),
        "g_prod": lambda t, y, v: (base.g(t, y) @ v[:, :, None])[:, :, 0],
        "f_and_g_prod": lambda t, y, v: (base.f(t, y), functions["g_prod"](t, y, v)),
    }
    sde = SimpleNamespace(sde_type="stratonovich", noise_type="general", parameters=base.parameters)
    vars(sde).update({name: functions[name] for name in defined})
    found = results(oa.sdeint_adjoint, sde, y0, [0, 0.3], bm, "euler_heun", dt=0.1)
    assert_near(as_vector(found), as_vector(results(torchsde.sdeint, base, y0, [0, 0.3], bm, "euler_heun", 0.1)), 1e-5)


def test_a_name_is_not_bypassed_by_a_combined_function():
    sde = Neural()
    sde.f_and_g = lambda t, y: (sde.f(t, y), sde.g(t, y))
    sde.g = lambda t, y: 0 * y
    assert_near(oa.sdeint(sde, torch.ones(1, 3), [0, 1], method="euler", dt=0.5, names={"drift": "h"})[1], [[0.25] * 3])


def test_a_reversible_solve_goes_on_from_its_extra_state():
    sde, y0, options = Neural("stratonovich"), torch.randn(BATCH, SIZE), {"method": "reversible_heun", "dt": 0.125}

    def in_two(sde, y0, bm):
        ys, state = oa.sdeint_adjoint(sde, y0, [0, 0.5], bm, extra=True, **options)
        return oa.sdeint_adjoint(sde, ys[1], [0.5, 1], bm, extra_solver_state=state, **options)[1]

    bm = motion()
    expected = results(lambda sde, y0: torchsde.sdeint(sde, y0, [0, 1], bm, **options)[1], sde, y0)
    assert_near(as_vector(results(in_two, sde, y0, bm)), as_vector(expected), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_grid_is_rounded_as_torchsde_rounds_it(dtype):
    """Two Brownian motions of equal entropy agree only if they are asked the very same things."""
    sde, y0, ts = Neural().to(dtype), torch.randn(BATCH, SIZE, dtype=dtype), torch.linspace(0.1, 1, 7, dtype=dtype)
    with torch.no_grad():
        found, expected = (f(sde, y0, ts, motion(like=y0), "euler", 0.007) for f in (oa.sdeint, torchsde.sdeint))
    assert_near(found, expected, 100 * torch.finfo(dtype).eps)


def test_the_default_motion_has_the_right_variance_and_follows_numpys_seed():
    sde = diagonal(f=lambda t, y: -y, g=lambda t, y: 1 + 0 * y)
    ends = []
    for seed in (0, 0, 1):
        np.random.seed(seed)
        ends.append(oa.sdeint(sde, torch.zeros(20_000, 1), [0, 1], method="euler", dt=0.01)[1])
    assert torch.equal(ends[0], ends[1]) and not torch.equal(ends[0], ends[2])
    assert_near(ends[0].var(), (1 - math.exp(-2)) / 2, 0.03)


def test_memory_does_not_grow_with_the_steps():
    sde, y0 = Neural(), torch.randn(4096, SIZE)

    def peak(steps):
        def train():
            bm, options = motion(batch=len(y0), dt=1 / steps, cache_size=8), {"checkpoints": 16}
            oa.sdeint_adjoint(sde, y0, [0, 1], bm, "euler", dt=1 / steps, adjoint_options=options).sum().backward()

        gc.collect()
        return peak_bytes(train, "cpu")

    assert peak(128) < 1.3 * peak(32)


def test_a_motion_that_does_not_repeat_itself_is_caught():
    def fresh(start, end):
        return torch.randn(BATCH, SIZE) * (end - start).sqrt()

    options = {"dt": 0.1, "adjoint_options": {"checkpoints": 2}}
    ys = oa.sdeint_adjoint(Neural(), torch.ones(BATCH, SIZE), [0, 1], fresh, "euler", **options)
    with pytest.raises(oa.FieldChanged, match="other increments"):
        ys.sum().backward()


def test_the_rounding_of_a_tiny_change_is_not_taken_for_another_f(graph):
    """A graph and an eager call round differently, and reversible Heun's changes are differences of states."""
    options = {"method": "reversible_heun", "dt": 1e-5, "adjoint_options": {"checkpoints": 2}, "ts": (0, 8e-5)}
    assert_like_torchsde(oa.sdeint_adjoint, Neural("stratonovich"), SIZE, graph.device, "graph", **options)


def test_a_context_that_is_rebound_before_backward_gets_its_own_gradient():
    class Latent(nn.Module):
        sde_type, noise_type = "ito", "diagonal"

        def f(self, t, y):
            return self.context[min(int(2 * t), 1)] + 0 * y

        def g(self, t, y):
            return torch.ones_like(y)

    sde, source = Latent(), torch.ones(2, requires_grad=True)
    sde.unused, sde.context = nn.Parameter(torch.ones(2)), source * torch.tensor([2.0, 6.0])
    ys = oa.sdeint_adjoint(sde, torch.zeros(1, 1), [0, 1], method="euler", dt=0.25)
    sde.context = None
    ys[1].sum().backward()
    assert_near(as_vector([source.grad, sde.unused.grad]), [1, 3, 0, 0])


def test_second_derivatives():
    sde, y0, bm = Neural("stratonovich"), torch.randn(BATCH, SIZE), motion()

    def penalised(function):
        def solve(sde, y0):
            ys = function(sde, y0, [0, 0.2, 0.7], bm, dt=0.01)
            return torch.autograd.grad(ys.square().sum(), y0, create_graph=True)[0]

        return results(solve, sde, y0)[1]

    assert_near(penalised(oa.sdeint_adjoint), penalised(torchsde.sdeint), 1e-5)


def test_dropout_draws_anew_in_each_step_unless_steps_are_retaken():
    functions = {"f": lambda t, y: nn.functional.dropout(torch.ones_like(y)), "g": lambda t, y: 0 * y}
    sde, options = (
        diagonal(**functions),
        {"method": "euler", "dt": 1 / 16},
    )
    assert_near(oa.sdeint(sde, torch.zeros(5000, 1), [0, 1], **options)[1].std(), 1 / 4, 0.05)
    assert_near(oa.sdeint_adjoint(sde, torch.zeros(5000, 1), [0, 1], **options)[1].std(), 1, 0.05)


@pytest.mark.unfused
def test_sdeint_holds_no_random_numbers_that_come_late_or_from_another_generator(rig):
    own, y0 = torch.Generator().manual_seed(0), rig.tensor(np.zeros((2000, 1)))
    late = diagonal(lambda t, y: nn.functional.dropout(torch.ones_like(y), training=bool(t > 0)))
    for sde in (late, diagonal(lambda t, y: 2 * torch.bernoulli(torch.full(y.shape, 0.5), generator=own).to(y))):
        ys = oa.sdeint(sde, y0, [0, 1], Moved(motion(1, 2000), y0), "euler", 1 / 16)
        assert_near(ys[1].std(), 1 / 4, 0.1)


def delayed(function, device="cpu"):
    """The drift reads the state of two steps ago, and the loss what the drift has stored."""
    k, y0, past = torch.ones(1, device=device).requires_grad_(), torch.ones(1, 1, device=device).requires_grad_(), {}

    def f(t, y):
        past[round(8 * float(t))] = y
        return -k * past[max(round(8 * float(t)) - 2, 0)]

    ys = function(diagonal(f, lambda t, y: y / 4), y0, [0, 1], Moved(motion(1, 1), y0), "euler", dt=1 / 8)
    return as_vector([ys, *torch.autograd.grad(ys[1].sum() + sum(past.values()).sum(), [y0, k])])


def test_sdeint_lets_the_functions_keep_tensors(graph):
    assert_near(delayed(oa.sdeint, graph.device), delayed(torchsde.sdeint), 1e-5)


def test_an_adjoint_warns_of_functions_that_remember_the_state():
    with pytest.warns(oa.AccuracyWarning, match="earlier call"):
        delayed(oa.sdeint_adjoint)


def test_float64_times_are_not_rounded_across_the_knots_of_a_context():
    ts = torch.linspace(0, 1, 11, dtype=torch.float64)
    sde = diagonal(lambda t, y: torch.searchsorted(ts, t, right=True) + 0 * y)
    assert_near(*(f(sde, torch.zeros(1, 1), ts, method="euler", dt=0.05) for f in (oa.sdeint, torchsde.sdeint)), 1e-6)


def test_half_precision_functions_get_a_time_that_joins_their_state():
    layer, y0 = nn.Linear(2, 1).bfloat16(), torch.ones(1, 1).bfloat16()
    sde = diagonal(lambda t, y: layer(torch.cat([t.expand(1, 1), y], dim=1)), sde_type="stratonovich")
    assert_near(*(f(sde, y0, [0, 1], dt=0.25).float() for f in (oa.sdeint, torchsde.sdeint)), 2e-2)


@pytest.mark.parametrize("noise", ["scalar", "diagonal"])
def test_milstein_refuses_a_diffusion_without_a_second_derivative(noise):
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, grad: grad))

    sde = diagonal(lambda t, y: 0 * y, lambda t, y: (y + t * Once.apply(y))[(..., *[None][: noise == "scalar"])])
    sde.noise_type = noise
    with pytest.raises(ValueError, match="grad_free"):
        oa.sdeint(sde, torch.ones(1, 1), [0, 1], method="milstein", dt=0.25)


@torch.no_grad()
def test_milstein_leaves_the_drift_out_of_autograd():
    sde, bm = diagonal(lambda t, y: torch.from_numpy(-y.numpy()), lambda t, y: y / 2), motion(1, 1)
    assert_near(*(f(sde, torch.ones(1, 1), [0, 1], bm, "milstein", 0.25) for f in (oa.sdeint, torchsde.sdeint)), 1e-6)


def test_half_precision_is_summed_in_float32():
    sde = diagonal(f=lambda t, y: 0 * y + 1, g=lambda t, y: 0 * y)
    ys = oa.sdeint(sde, torch.full((1, 1), 64, dtype=torch.bfloat16), [0, 4], method="euler", dt=1 / 16)
    assert ys.dtype == torch.bfloat16 and ys[1].item() == 68


@pytest.mark.parametrize(
    ("sde_type", "options"),
    [("ito", {}), ("stratonovich", {"method": "log_ode"}), ("stratonovich", {"adaptive": True, "atol": 0.1})],
    ids=["srk", "log_ode", "adaptive"],
)
def test_the_rest_is_handed_to_torchsde(sde_type, options, monkeypatch):
    sde, y0, bm = Neural(sde_type), torch.randn(BATCH, SIZE), motion(levy_area_approximation="foster")
    for name in ("sdeint", "sdeint_adjoint"):
        expected = results(getattr(torchsde, name), sde, y0, [0, 0.2], bm, dt=0.1, **options)
        monkeypatch.setattr(torchsde, name, getattr(oa, name))  # as a program may do
        found = results(getattr(oa, name), sde, y0, [0, 0.2], bm, dt=0.1, options={"engine": "auto"}, **options)
        assert_near(as_vector(found), as_vector(expected), 1e-5)
    with pytest.raises(ValueError, match="cannot run this solve: torchsde runs"):
        oa.sdeint(sde, y0, [0, 0.2], bm, options={"engine": "graph"}, **options)


def test_a_motion_that_requires_grad_gets_it():
    sde = diagonal(f=lambda t, y: 0 * y, g=lambda t, y: 3 + 0 * y)
    total = torch.ones(1, 1, requires_grad=True)
    bm = torchsde.BrownianInterval(0.0, 1.0, W=total)
    oa.sdeint(sde, torch.zeros(1, 1), [0, 1], bm, "euler", 0.25)[1].sum().backward()
    assert_near(total.grad, [[3.0]])


def test_one_time_and_an_empty_batch():
    assert oa.sdeint(Neural(), torch.ones(2, SIZE), [0.5], method="euler").tolist() == [[[1.0] * SIZE] * 2]
    assert oa.sdeint_adjoint(Neural(), torch.ones(0, SIZE), [0, 1], method="euler", dt=0.5).shape == (2, 0, SIZE)


def changed(**attributes):
    sde = Neural()
    vars(sde).update(attributes)
    return sde


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sde": lambda t, y: y}, "attribute sde_type"),
        ({"sde": changed(noise_type="diag")}, "Did you mean 'diagonal'"),
        ({"sde": changed(g=lambda t, y: y[:, :1])}, r"g, for diagonal noise, must have shape \(5, 3\)"),
        ({"sde": changed(noise_type="general", g=lambda t, y: y)}, r"must have shape \(5, 3, channels\)"),
        ({"sde": changed(f=lambda t, y: y[0])}, "f must have shape"),
        ({"sde": changed(h=None), "logqp": True}, "prior's drift"),
        ({"y0": torch.ones(3)}, r"\(batch, size\)"),
        ({"ts": [0, 1, 1]}, "strictly increasing"),
        ({"ts": torch.tensor([0.0, 1.0], requires_grad=True)}, "cannot require grad"),
        ({"ts": [1e8, 2e8], "dt": 1e3 / 300}, "needs 3e"),
        ({"ts": [1e8, 1e8 + 16]}, "too small for float32"),
        ({"dt": 0}, "positive"),
        ({"method": "midpoint"}, "Choose one of euler, milstein"),
        ({"method": "milstien"}, "Did you mean 'milstein'"),
        ({"bm": motion(1)}, r"bm returned shape \(5, 1\)"),
        ({"names": {"drift": "missing"}}, "no such method"),
    ],
)
def test_bad_input_is_named(given, message):
    usual = {"sde": Neural(), "y0": torch.ones(BATCH, SIZE), "ts": [0, 1], "method": "euler", "dt": 0.5}
    with pytest.raises((ValueError, oa.MaxStepsExceeded), match=message):
        oa.sdeint(**usual | given)


def test_unknown_keywords_only_warn_and_a_missing_torchsde_is_named(monkeypatch):
    with pytest.warns(UserWarning, match="Unexpected arguments"):
        oa.sdeint(Neural(), torch.ones(1, SIZE), [0, 1], method="euler", dt=1, step=3)
    monkeypatch.setitem(sys.modules, "torchsde", None)
    with pytest.raises(ImportError, match=r"odeadjoint\[sde\]"):
        oa.sdeint(Neural(), torch.ones(1, SIZE), [0, 1], method="euler")


def test_the_audit_measures_both_functions_on_one_path():
    state = np.random.get_state()[1].copy()
    report = oa.audit(Neural(), torch.ones(2, SIZE), [0, 1], target="cuda", method="milstein", dt=0.25)
    assert not report.findings and report.engine == "fused"
    assert [(x.adjoint, x.gradient_error < 1e-5) for x in report.adjoints] == [
        ("sdeint", True),
        ("sdeint_adjoint", True),
    ]
    assert (np.random.get_state()[1] == state).all()


def test_the_audit_shows_the_error_of_torchsdes_adjoint():
    report = oa.audit(Neural(), torch.ones(2, SIZE), [0, 1], target="cpu", dt=0.25, adjoint_method="euler")
    assert report.engine_reason == "torchsde runs method 'srk'" and "Use sdeint" in report.recommendation


def test_the_audit_finds_the_line_in_g():
    class Leaky(Neural):
        def g(self, t, y):
            return y * torch.ones(SIZE, dtype=torch.float64, device=y.device)

    report = oa.audit(Leaky(), torch.ones(2, SIZE), [0, 1], method="euler", dt=0.5)
    assert [(x.kind, x.line) for x in report.findings if x.severity == "error"] == [
        ("float64", Leaky.g.__code__.co_firstlineno + 1)
    ]


@pytest.mark.parametrize("solver", ["odeadjoint", "torchsde"])
@pytest.mark.parametrize("wide", ["bm", "scale", None])
def test_float64_that_the_audit_reports_once_blocks_both_functions(solver, wide):
    scale = torch.ones(SIZE, dtype=torch.float64 if wide == "scale" else torch.float32)
    bm = motion(batch=2, like=torch.zeros((), dtype=torch.float64 if wide == "bm" else torch.float32))
    sde = diagonal(lambda t, y: -y, lambda t, y: y * scale.square().float())
    report = oa.audit(sde, torch.ones(2, SIZE), [0, 1], solver=solver, method="euler", dt=0.5, bm=bm)
    assert [x.works for x in report.adjoints] == [wide is None] * 2


@pytest.mark.slow
def test_the_defaults_reach_the_stationary_variance_of_a_long_solve():
    sde = diagonal(lambda t, y: -y, lambda t, y: torch.full_like(y, 0.5))
    ys = oa.sdeint(sde, torch.zeros(256, 1), torch.linspace(0, 30, 11))
    assert_near(ys[2:].var(), 0.125, 0.1)  # three standard errors
