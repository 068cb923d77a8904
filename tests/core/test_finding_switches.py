"""Which operators in one call of `f` are found to be switches, and at which of them `f` is continuous."""

from types import FunctionType

import pytest
import torch
import torch.nn.functional as F
from torch import where
from torch.overrides import TorchFunctionMode

from odeadjoint.core import torch_private as private
from odeadjoint.core.discovery import Watcher
from odeadjoint.core.switches.continuity import continuous_surfaces
from odeadjoint.core.switches.finding import find_switches
from odeadjoint.core.switches.sites import user_site

ZERO, K, TH = torch.tensor(0.0), torch.tensor(3.0), torch.tensor([0.3, 0.4])
LEARNED = torch.tensor(0.5, requires_grad=True)
TABLE, W = torch.arange(5.0), torch.tensor([[1.0, 2.0], [3.0, 4.0]])


@pytest.fixture(params=[True, False], ids=["grad", "no_grad"])
def grad(request):
    return request.param


def find(f, grad=True, shape=(3, 2)):
    """Watch `f` with the wrapping that the solver puts around it."""
    t, y = torch.tensor(0.0), torch.linspace(0.5, 2, torch.Size(shape).numel()).view(shape)
    with Watcher() as watcher, torch.set_grad_enabled(grad):
        slope = f(t.view(()), y.detach().clone().requires_grad_(grad))
        result = torch.cat([slope.detach().reshape(-1)]).clone()
    return find_switches(watcher, t, [y], [result])


def operators(f, grad=True):
    return [x.operator for x in find(f, grad).switches]


def of_columns(g):
    return lambda t, y: g(y[..., 0], y[..., 1])


def assign_to_mask(y, value):
    h = y @ W
    h[h < 0] = value
    return h


def guarded_sinc(t, y):
    large = y.abs() > 1e-3
    safe = where(large, y, 1.0)
    return where(large, safe.sin() / safe, 1.0)


def used_twice(t, y):
    mask = y > 0
    return mask * y + mask


def written_through_a_view(t, y):
    out = torch.zeros(3, 2)
    out[:, 0] = y[:, 0]
    result = torch.zeros(3, 2)
    result[:, 1].add_(out[:, 0] > 1)
    return result


def overwritten_before_use(t, y):
    h = y.clone()
    mask = h > 0
    h[:, 0] += 1
    return h * mask


def force_of(potential):
    def f(t, y):
        with torch.enable_grad():
            x = y if y.requires_grad else y.detach().requires_grad_()
            return torch.autograd.grad(potential(x).sum(), x)[0]

    return f


CONTINUOUS = {
    "leaky": lambda t, y: where((h := y @ W) > 0, h, 0.01 * h) @ W,
    "product": lambda t, y: y * (y > 0),
    "product with a cast": lambda t, y: y * (y > 0).float(),
    "elu": lambda t, y: where(y > 0, y, y.exp() - 1),
    "root": lambda t, y: where(y > 0, y.sqrt(), 0),
    "double where": lambda t, y: where(y > 0, where(y > 0, y, 1).sqrt(), 0),
    "signed power": lambda t, y: y.sign() * y.abs() ** 0.3,
    "soft threshold": lambda t, y: y.sign() * (y.abs() - 0.2).relu(),
    "maximum": of_columns(lambda a, b: where(a > b, a, b)),
    "huber": lambda t, y: where(y.abs() < 1, 0.5 * y**2, y.abs() - 0.5),
    "huber with a tensor": lambda t, y: where(y.abs() < K, 0.5 * y**2, K * (y.abs() - 0.5 * K)),
    "hardtanh": lambda t, y: where(y > 1, 1.0, where(y < -1, -1.0, y)),
    "hardswish": lambda t, y: where(y < -3, torch.zeros_like(y), where(y > 3, y, y * (y + 3) / 6)),
    "prelu": lambda t, y: where(y >= 0, y, LEARNED * y),
    "two masks": lambda t, y: (y > 1) * y + (y <= 1) * 1,
    "two masks at a tenth": lambda t, y: (y > 0.1) * y + (y <= 0.1) * 0.1,
    "hinge": lambda t, y: where(y > TH, y - TH, 0),
    "ramp": lambda t, y: where(t > TH, t - TH, 0) - y,
    "contact": lambda t, y: where(y[..., 0] < 0, -K * y[..., 0], 0),
    "shifted contact": lambda t, y: where(1 - 2 * y > 0, K * (0.5 - y), 0),
    "softplus": lambda t, y: where(y > 20, y, y.exp().log1p()),
    "sinc": lambda t, y: where(y.abs() < 1e-4, 1.0, y.sin() / y),
    "sinc with a safe operand": guarded_sinc,
    "masked_fill": lambda t, y: y.masked_fill(y < 0, 0),
    "assignment": lambda t, y: assign_to_mask(y, 0),
    "threshold": lambda t, y: F.threshold(y, 0.5, 0.5),
    "two layers": lambda t, y: (h := (y * (y > 0)) @ W) * (h > 0),
}

JUMPS = {
    "gear": (lambda t, y: where(y > 1, K / 4, K), "gt"),
    "a rate that is zero for now": (lambda t, y: ZERO * (t < K) - y, "lt"),
    "a small rate": (lambda t, y: 1e-9 * (t < K) - y, "lt"),
    "a rate below rounding": (lambda t, y: 2 * (1e-30 * (t < 1) - y), "lt"),
    "a number that is zero for now": (lambda t, y: float(t) * (y > 0), "gt"),
    "a number that a branch chose": (lambda t, y: (0 if t < 1 else 1) * (y > 0) - y, "lt gt"),
    "damped contact": (of_columns(lambda x, v: where(x < 0, -1e4 * x - 0.1 * v, 0)), "lt"),
    "a small threshold": (lambda t, y: where(y > 1e-9, K * y, 0), "gt"),
    "a small offset": (lambda t, y: where(y > 0, y + 1e-20, 0), "gt"),
    "clipped contact": (of_columns(lambda x, v: (x < 0) * (-K * x - 0.1 * v).relu()), "lt"),
    "another switch": (of_columns(lambda x, v: (x < 0) * (x + (v > 5))), "lt gt"),
    "far away": (of_columns(lambda x, v: (x > 0) * (x + v - 100).relu()), "gt"),
    "a narrow window": (of_columns(lambda x, v: (x > 0) * (1e-3 - (x + v - 100).abs()).relu()), "gt"),
    "either factor": (of_columns(lambda x, v: (x * v > 0) * x), "gt"),
    "one of two surfaces": (lambda t, y: where(y.abs() < 1, y, 1.0), "lt abs"),
    "cancellation": (lambda t, y: where(y > 0, (y.exp() - 1) / y, 0), "gt"),
    "a vanishing divisor": (lambda t, y: where(y > 0, y / y.norm(dim=-1, keepdim=True), 0), "gt"),
    "other elements": (lambda t, y: (y > 0).flip(0) * y, "gt"),
    "other random numbers": (lambda t, y: where(y > 0, torch.rand_like(y), torch.rand_like(y)), "gt"),
    "friction": (of_columns(lambda x, v: -x - 0.6 * v.sign()), "sign"),
    "table": (lambda t, y: TABLE[t.floor().long()] * y, "floor"),
    "cast": (lambda t, y: TABLE[t.long()] * y, "_to_copy"),
    "square wave": (lambda t, y: ((t % 1) < 0.5) * y, "remainder lt"),
    "branch": (lambda t, y: y if t < 1 else -y, "lt"),
    "int": (lambda t, y: TABLE[int(t)] * y, "int"),
    "used twice": (used_twice, "gt"),
    "assignment": (lambda t, y: assign_to_mask(y, 1), "lt"),
    "mask index": (lambda t, y: y * len(y[y > 1]), "gt"),
    "written through a view": (written_through_a_view, "gt"),
    "overwritten before use": (overwritten_before_use, "gt"),
    "in place": (lambda t, y: y.clone().floor_(), "floor"),
    "rounded quotient": (lambda t, y: torch.div(y, 2, rounding_mode="floor"), "div"),
    "already constant": (lambda t, y: (y.sign() > 0) * K, "sign"),
    "detached mask": (lambda t, y: (y > 0).float().detach() - y, "gt"),
    "indices": (lambda t, y: TABLE[y.max(-1).indices], "max"),
    "searchsorted": (lambda t, y: TABLE[torch.searchsorted(TH, t)] * y, "searchsorted"),
    "copysign": (lambda t, y: torch.copysign(K, y), "copysign"),
    "threshold": (lambda t, y: F.threshold(y, 0.5, 0.0), "threshold"),
    "force of a relu": (force_of(torch.relu), "threshold_backward"),
    "force through a saved result": (force_of(lambda x: (x + x.floor()).tanh()), "floor"),
}


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()


def asserting(t, y):
    positive = y > 0
    assert positive.all() and t < 5
    return -y


NO_SWITCHES = {
    "constant operand": lambda t, y: (TH > 0) * y + (torch.ones_like(y) > 0),
    "equality": lambda t, y: (y == 0) * K,
    "unused": lambda t, y: [y > 0, -y][1],
    "values of a maximum": lambda t, y: y.max(-1).values,
    "constant sign": lambda t, y: torch.copysign(y, K),
    "surrogate": lambda t, y: Spike.apply(y) - y,
    "straight-through rounding": lambda t, y: y + (y.round() - y).detach(),
    "straight-through step": lambda t, y: ((y > 0).float() - y.sigmoid()).detach() + y.sigmoid(),
    "assert": asserting,
    "validation": lambda t, y: torch.distributions.Normal(0.0, y, validate_args=True).log_prob(y),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_continuous_switch_is_only_a_kink(name, grad):
    found = find(CONTINUOUS[name], grad)
    assert not found.switches and found.continuous and found.has_kinks


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_is_found(name, grad):
    f, expected = JUMPS[name]
    found = find(f, grad)
    assert [x.operator for x in found.switches] == expected.split()
    assert found.continuous.isdisjoint(x.site for x in found.switches)


@pytest.mark.parametrize("name", NO_SWITCHES)
def test_what_is_no_switch(name, grad):
    assert operators(NO_SWITCHES[name], grad) == []


def test_no_grad_inside_f_hides_a_switch():
    def f(t, y):
        with torch.no_grad():
            mask = y > 0
        return mask * K

    found = find(f)
    assert not found.switches and len(found.continuous) == 1


@pytest.mark.parametrize("name", ["gear", "cast", "branch", "int", "written through a view"])
def test_inference_mode_hides_no_switch(name):
    assert len(operators(torch.inference_mode()(JUMPS[name][0]), grad=False)) == 1


def test_switches_that_cancel_are_held_together():
    def above(x):
        return x > 1

    assert operators(lambda t, y: above(y) * y + (y <= 1) * 1 + above(t)) == ["gt", "le", "gt"]


def test_only_a_fixed_time_needs_no_term():
    found = find(lambda t, y: (t < 1) * K + (t < K) * K + (t < LEARNED) * K + (y < 1) * K)
    assert [(x.size, x.needs_term) for x in found.switches] == [(1, False), (1, False), (1, True), (6, True)]


def test_kinks_are_noticed():
    assert find(lambda t, y: y.relu()) == ((), frozenset(), True)
    assert find(lambda t, y: y.tanh() / 2) == ((), frozenset(), False)


def test_a_verdict_is_reused_for_other_sizes_and_draws_no_global_random_numbers():
    def f(t, y):
        return where(y[..., 0] > 0, y[..., 0], 0.123 * y[..., 0])

    state = torch.get_rng_state()
    find(f)
    misses = continuous_surfaces.cache_info().misses
    assert not find(f, shape=(500, 2)).switches
    assert continuous_surfaces.cache_info().misses == misses
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.jacfwd])
def test_switches_are_found_under_a_transform(transform):
    found = []

    def watched(y):
        t = torch.tensor(0.0)
        with Watcher() as watcher:
            result = y.clone() * (y > 0) + y.sign().flip(-1) * (y < 2)
        found.extend(x.operator for x in find_switches(watcher, t, [y], [result]).switches)
        return result.sum()

    transform(watched)(torch.ones(3, 2))
    assert found[-2:] == ["sign", "lt"]


def test_a_function_mode_sees_the_same_sites_however_often_f_has_run():
    def f(t, y):
        return torch.sign(y) + y.floor() + (y > 1) + y % 2 + int(t)

    inside_package = {"__name__": "odeadjoint.mode", "user_site": user_site}

    def note(self, func, types, args=(), kwargs=None):
        if func.__name__ != "add":
            seen.append(user_site())
        return func(*args, **(kwargs or {}))

    class Sites(TorchFunctionMode):
        __torch_function__ = FunctionType(note.__code__, inside_package, None, note.__defaults__, note.__closure__)

    expected = [x.site for x in find(f).switches]
    assert len(set(expected)) == 5
    for _ in range(100):
        seen, t, y = [], torch.zeros(()), torch.ones(2)
        with Sites():
            f(t, y)
        assert seen == expected
    assert [x.site for x in find(f).switches] == expected


def test_a_site_shows_its_line_if_there_is_one():
    site = find(used_twice).switches[0].site
    assert str(site) == f"test_finding_switches.py:{used_twice.__code__.co_firstlineno + 1} (`mask = y > 0`)"
    assert str(find(eval("lambda t, y: y.sign()")).switches[0].site) == "<string>:1"


def test_views_and_detached_tensors_share_a_storage_id():
    x, sparse = torch.ones(3), torch.eye(2).to_sparse()
    assert private.storage_id(x) == private.storage_id(x[1:]) == private.storage_id(x.detach())
    assert len({private.storage_id(y) for y in (x, sparse, torch.ones(3))}) == 3


def test_a_watcher_sees_nothing_while_dispatch_modes_are_suspended():
    with Watcher() as watcher, private.dispatch_modes_suspended():
        K.sign()
    assert not watcher.calls
