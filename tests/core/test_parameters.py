"""Whatever `f` uses gets its gradient, and the backward pass sees the `f` that the forward pass saw."""

import dataclasses
import functools
import math
import types
import weakref

import numpy as np
import pytest
import torch
from support.helpers import CountingDecay, Decay, assert_near

import odeadjoint as oa
from odeadjoint.core.closure import ClosureSnapshot

RATE = None


def final(rig, f, adjoint, y0=None, t=(0, 1), **options):
    return rig.solve(f, rig.tensor(1.0) if y0 is None else y0, t, adjoint=adjoint, **options).ys[-1]


def test_a_closure(rig, adjoint):
    k, c = rig.leaf(1.0), rig.leaf(0.5)
    final(rig, lambda t, y: -k * c * y, adjoint).backward()
    assert_near(c.grad, -0.606531)


def test_a_tensor_and_another_computed_from_it(rig, adjoint):
    k = rig.leaf(1.0)
    c = k / 2
    c.retain_grad()
    final(rig, lambda t, y: -k * c * y, adjoint).backward()
    assert_near(k.grad, -0.606531)
    assert_near(c.grad, -0.606531)


def test_args_globals_and_pieces_of_one_tensor(rig, adjoint):
    global RATE
    RATE, pair = rig.leaf(0.5), rig.leaf([0.2, 0.3])
    first, second = pair.unbind()

    def f(t, y, rates, factor):
        return -(RATE + rates["first"] + factor * second) * y

    final(rig, f, adjoint, args=({"first": first}, 2)).backward()
    assert_near(RATE.grad, -math.exp(-1.3))
    assert_near(pair.grad, [-math.exp(-1.3), -2 * math.exp(-1.3)])


def test_the_result_of_one_solve_as_a_parameter_of_the_next(rig, adjoint):
    k = rig.leaf(1.0)
    rate = final(rig, lambda t, y: -k * y, adjoint)
    final(rig, lambda t, y: -k * rate * y, adjoint, y0=rate).backward()
    assert_near(k.grad, torch.autograd.grad(torch.exp(-k - k * torch.exp(-k)), k)[0])


def test_hooks_fire_once(rig, adjoint):
    k = rig.leaf(1.0)
    k.register_hook(lambda grad: 3 * grad)
    final(rig, lambda t, y: -k * y, adjoint).backward()
    assert_near(k.grad, -3 / math.e)


def test_a_custom_function_keeps_its_backward(rig, adjoint):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    k = rig.leaf(0.0)
    rate = k.exp()
    final(rig, lambda t, y: -Reversed.apply(rate) * y, adjoint).backward()
    assert_near(k.grad, 1 / math.e)


def test_a_detach_in_f_is_respected(rig, adjoint):
    k = rig.leaf(1.0)
    final(rig, lambda t, y: -k * k.detach() * y, adjoint).backward()
    assert_near(k.grad, -1 / math.e)


@pytest.mark.parametrize("leaf", [True, False])
def test_a_branch_that_is_not_taken_at_the_start(eager, adjoint, leaf):
    k = eager.leaf(1.0)
    late = k if leaf else k * 1
    final(eager, lambda t, y: -late * y if t > 0.5 else -y, adjoint, stops=[0.5]).backward()
    assert_near(k.grad, -0.5 / math.e)


@pytest.mark.parametrize("style", ["bare", "enable_grad", "own leaf"])
def test_f_may_call_autograd(rig, adjoint, style):
    k = rig.leaf(1.0)

    def bare(t, y):
        return -torch.autograd.grad(k * y**2 / 2, y, create_graph=True)[0]

    def enabling(t, y):
        with torch.enable_grad():
            return bare(t, y.requires_grad_())

    def own_leaf(t, y):
        with torch.enable_grad():
            return bare(t, torch.ones_like(y).requires_grad_()) * y

    f = {"bare": bare, "enable_grad": enabling, "own leaf": own_leaf}[style]
    solution = rig.solve(f, rig.tensor(1.0), [0, 1], adjoint=adjoint)
    solution.ys[-1].backward()
    assert_near(k.grad, -0.367879)
    assert len(solution._parameters) == 1
    with torch.no_grad():
        assert_near(final(rig, f, adjoint), 0.367879)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_f_may_take_its_divergence_where_gradients_are_off(eager, mode):
    def flow(t, state):
        velocity = -(state[0] ** 2)
        return velocity, torch.autograd.grad(velocity, state[0], create_graph=True)[0]

    with mode():
        _, log_expansion = eager.solve(flow, (eager.tensor(1.0), eager.tensor(0.0)), [0, 1]).ys
    assert_near(log_expansion[-1], -2 * math.log(2))


def test_f_may_use_torch_func(rig, adjoint):
    k = rig.leaf(1.0)
    final(rig, lambda t, y: -torch.func.grad(lambda x: k * x**2 / 2)(y), adjoint).backward()
    assert_near(k.grad, -0.367879)


@pytest.mark.parametrize(
    "holder",
    ["module", "method", "closure", "dict", "object", "partial", "global", "tensor", "array", "slots", "class"],
)
def test_a_value_rebound_between_chained_solves(rig, adjoint, holder):
    module, u, box, space = Decay().to(rig.device), 1.0, {"u": 1.0}, types.SimpleNamespace(u=1.0)
    k, array, slots = module.k, np.ones(1), dataclasses.make_dataclass("Slots", ["u"], slots=True)(1.0)

    class Defaults:
        u = 1.0

        def __call__(self, t, y):
            return -k * self.u * y

    defaults = Defaults()
    global RATE
    RATE = 1.0
    if holder == "tensor":
        module.u = rig.tensor(1.0)
    f = {
        "method": module.forward,
        "closure": lambda t, y: -k * u * y,
        "dict": lambda t, y: -k * box["u"] * y,
        "object": lambda t, y: -k * space.u * y,
        "partial": functools.partial(lambda t, y, space: -k * space.u * y, space=space),
        "global": lambda t, y: -k * RATE * y,
        "array": lambda t, y: -k * float(array[0]) * y,
        "slots": lambda t, y: -k * slots.u * y,
        "class": defaults,
    }.get(holder, module)
    middle = final(rig, f, adjoint, t=(0, 0.5))
    u = box["u"] = space.u = RATE = array[0] = slots.u = defaults.u = 3.0
    module.u = rig.tensor(3.0) if holder == "tensor" else 3.0
    final(rig, f, adjoint, y0=middle, t=(0.5, 1)).backward()
    assert_near(k.grad, -0.270671)
    assert u == box["u"] == space.u == RATE == module.u == array[0] == slots.u == defaults.u == 3.0


@pytest.mark.parametrize("adjoint", [oa.Checkpoint(checkpoints=4), "interpolate", "backsolve"])
def test_a_change_that_cannot_be_restored_is_an_error(eager, adjoint):
    k, rates = eager.leaf(1.0), eager.tensor([1.0, 1e-5])
    result = final(eager, lambda t, y: -k * rates * y, adjoint, y0=eager.tensor([1.0, 1.0])).sum()
    rates.data[1] = 3e-5
    with pytest.raises(oa.FieldChanged, match="no longer returns"):
        result.backward()


def test_functional_call(rig, adjoint):
    layer = oa.NeuralODE(Decay(), adjoint=adjoint, engine="eager" if adjoint == "direct" else rig.engine).to(rig.device)
    k = rig.leaf(2.0)
    torch.func.functional_call(layer, {"f.k": k}, (rig.tensor(1.0),)).backward()
    assert_near(k.grad, -0.135335)
    assert layer.f.k.grad is None


@pytest.mark.parametrize("changed", ["k", "u"])
def test_a_tensor_changed_in_place_before_backward_is_an_error(rig, adjoint, changed):
    f = Decay().to(rig.device)
    f.u = rig.tensor(1.0)
    result = final(rig, lambda t, y: f.k * y * f.u, adjoint)
    with torch.no_grad():
        getattr(f, changed).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_an_evaluation_counter_matches_the_stats(eager):
    f = CountingDecay().to(eager.device)
    f.calls = 0
    solution = eager.solve(f, eager.tensor(1.0), [0, 1], adjoint="backsolve")
    assert f.calls == solution.stats.f_evals
    f.calls = 0
    solution.ys.sum().backward()
    assert f.calls == solution.stats.backward_f_evals


def test_freezing_and_unfreezing_between_the_solve_and_backward(rig, adjoint):
    k, frozen, thawed = rig.leaf(1.0), rig.leaf(1.0), rig.tensor(1.0)
    result = final(rig, lambda t, y: -k * frozen * thawed * y, adjoint)
    frozen.requires_grad_(False)
    thawed.requires_grad_(True)
    result.backward()
    assert_near(k.grad, -1 / math.e)
    assert (frozen.requires_grad, thawed.requires_grad, thawed.grad) == (False, True, None)


def test_a_tensor_that_f_makes_once_per_solve(eager, adjoint):
    """As normalising flows draw their probe."""

    class Lazy(Decay):
        def forward(self, t, y):
            if self.u is None:
                self.u = self.make()
            return super().forward(t, y)

    f, results = Lazy().to(eager.device), []
    for value in (1.0, 2.0):
        f.u, f.make = None, functools.partial(eager.tensor, value)
        results.append(final(eager, f, adjoint))
    sum(results).backward()
    assert_near(f.k.grad, -math.exp(-1) - 2 * math.exp(-2))


def test_a_field_with_a_latch_is_right_or_refused(eager, adjoint):
    f = Decay().to(eager.device)

    def latching(t, y):
        if t > 0.5:
            f.u = 2.0
        return f(t, y)

    result = final(eager, latching, adjoint, stops=[0.5])
    assert_near(result, math.exp(-1.5))
    if adjoint in ("checkpoint", "interpolate", "direct"):  # which keep their activations, as f has a switch
        assert_near(torch.autograd.grad(result, f.k)[0], -1.5 * math.exp(-1.5))
    else:
        with pytest.raises(oa.FieldChanged, match="state of its own"):
            result.backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript(eager, adjoint, how):
    eager.require_real_device("it cannot read a traced constant")
    f, one = Decay().to(eager.device), eager.tensor(1.0)
    compiled = torch.jit.script(f) if how == "script" else torch.jit.trace(f, (one, one))
    final(eager, compiled, adjoint).backward()
    assert_near(f.k.grad, -1 / math.e)


def test_a_sparse_parameter(eager, adjoint):
    eager.require_real_device("it has no sparse tensors")
    matrix = (-torch.eye(2, device=eager.device)).to_sparse().requires_grad_()
    final(eager, lambda t, y: torch.sparse.mm(matrix, y), adjoint, y0=eager.tensor([[1.0], [2.0]])).sum().backward()
    assert_near(matrix.grad.to_dense(), np.diag([1, 2]) / math.e)


def test_f_may_write_to_a_buffer_made_in_inference_mode(eager):
    with torch.inference_mode():
        buffer = eager.tensor([0.0])
        assert_near(
            final(eager, lambda t, y: torch.neg(y, out=buffer), "checkpoint", eager.tensor([1.0])), [1 / math.e]
        )


@pytest.mark.parametrize("adjoint", ["checkpoint", "interpolate"])
def test_an_array_whose_memory_the_activations_share(adjoint):
    k, control, y = torch.ones((), requires_grad=True), np.ones(1, dtype=np.float32), torch.ones(1)
    for value in (1, 2):
        control[0] = value
        y = oa.solve(lambda t, y: -k * torch.as_tensor(control) * y, y, [0, 1], adjoint=adjoint).ys[-1]
    y.backward()
    assert_near(k.grad, -3 * math.exp(-3))


def test_a_lazy_layer(adjoint):
    layer, y0 = torch.nn.LazyLinear(2, bias=False), torch.ones(2)
    found = oa.solve(lambda t, y: layer(y), y0, [0, 1], adjoint=adjoint).ys[-1].sum()
    exact = (torch.matrix_exp(layer.weight) @ y0).sum()
    assert_near(*(torch.autograd.grad(x, layer.weight)[0] for x in (found, exact)))
    assert layer.in_features == len(layer(y0))


def test_awkward_objects_that_f_can_reach():
    class Config:
        __slots__ = ("unset",)

        def __getattr__(self, name):
            raise KeyError(name)

    f = Decay()
    f.config, f.dead, f.table = Config(), [weakref.proxy(Decay())], np.ones(3)
    f.frozen = dataclasses.make_dataclass("Frozen", ["u"], frozen=True, slots=True)(1.0)
    f.data = [[{"x": 1}] * 300 for _ in range(300)]
    result = oa.solve(lambda t, y: f(t, y) * f.frozen.u, torch.ones(()), [0, 1], adjoint="interpolate").ys[-1]
    f.table.setflags(write=False)
    object.__setattr__(f.frozen, "u", 2.0)
    result.backward()
    assert_near(f.k.grad, -1 / math.e)
    assert f.frozen.u == 2.0
    assert len(ClosureSnapshot(f, ())._variables) < 3000


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("method", ["tsit5", "kvaerno5"])
def test_a_trainable_sparse_matrix_in_either_layout(adjoint, layout, method):
    dense, y0 = torch.tensor([[-1.0, 0.5], [0, -2]], requires_grad=True), torch.ones(2, 1)
    sparse = dense.detach().to_sparse(layout=layout).requires_grad_()
    ys = oa.solve(lambda t, y: torch.sparse.mm(sparse, y), y0, [0, 1], adjoint=adjoint, method=method).ys
    ys[-1].sum().backward()
    (dense.matrix_exp() @ y0).sum().backward()
    assert_near(sparse.grad.to_dense(), dense.grad * (dense != 0))
