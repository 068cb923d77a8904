"""If a PyTorch release changes one of its private APIs, the test here says which."""

import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch

from odeadjoint.core import torch_private as private
from odeadjoint.core.discovery import Watcher

aten = torch.ops.aten


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        Identity.retained = private.backward_retains_graph()
        return grad


def leaf():
    return torch.ones((), requires_grad=True)


def test_a_dispatch_mode_sees_operators_without_importing_the_compiler():
    script = """
import sys, torch
from odeadjoint.core.discovery import Watcher
with Watcher() as watcher:
    torch.ones(1) + 1
print(bool(watcher.made), "torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "False"]


def test_compiled_code_is_noticed():
    inside = []
    wrapped = torch.compile(lambda: inside.append(private.is_inside_compiled_code()), backend="eager")
    with Watcher():
        wrapped()
    assert inside == [True] and not private.is_inside_compiled_code()


@pytest.mark.cuda
def test_the_handle_of_the_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_stream_handle(stream.device) == stream.cuda_stream


def test_node_numbers():
    x, expected = leaf(), private.next_node_number()
    node = (x * 2).grad_fn
    assert private.node_number(node) == expected == private.next_node_number() - 1
    assert private.node_number(node.next_functions[0][0]) > 2**62


def test_every_kind_of_hook_is_counted():
    y = leaf() * 2
    for register in (y.register_hook, y.grad_fn.register_hook, y.grad_fn.register_prehook):
        before = private.hooks_registered()
        register(lambda *_: None)
        assert private.hooks_registered() > before


def test_custom_nodes():
    assert private.is_custom_node(Identity.apply(leaf()).grad_fn)
    assert not private.is_custom_node(leaf().exp().grad_fn)


def test_versions_and_views():
    x = torch.ones(2)
    before = private.version(x)
    x[0].add_(1)
    assert private.version(x) == before + 1
    assert private.is_view(x[0]) and not private.is_view(x)
    with torch.inference_mode():
        assert private.version(torch.ones(1)) == 0


def test_vector_jacobian():
    x, unused = leaf(), leaf()
    assert private.vector_jacobian([(x * 3, torch.tensor(2.0))], [x, unused], False) == (6, None)
    assert x.grad is None
    (slope,) = private.vector_jacobian([(x**3, torch.tensor(1.0))], [x], True, create_graph=True)
    assert torch.autograd.grad(slope, x) == (6,)


def test_vectorized():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    y = x * x.flip(0) ** 2
    jacobian = private.vectorized(lambda v: private.vector_jacobian([(y, v)], [x], True)[0], torch.eye(2))
    assert jacobian.tolist() == [[4, 4], [4, 1]]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_linear():
    assert private.onednn_linear(torch.ones(1, 3), torch.ones(2, 3), torch.arange(2.0)).tolist() == [[3, 4]]


def test_whether_backward_retains_its_graph():
    y = Identity.apply(leaf())
    for retain in (True, False):
        y.backward(retain_graph=retain)
        assert Identity.retained is retain


def test_saved_tensor_hooks_can_be_suspended():
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
        with private.saved_tensor_hooks_suspended():
            leaf().sin()
        assert not packed
        leaf().sin()
    assert packed


def test_transforms_are_detected():
    assert not private.transform_is_active()
    assert torch.vmap(lambda x: x * private.transform_is_active())(torch.ones(1)) == 1
    with torch.autograd.forward_ad.dual_level():
        assert private.transform_is_active()


def test_copy_all():
    targets = [torch.zeros(2), torch.zeros((), dtype=torch.bool)]
    private.copy_all(targets, [torch.ones(()).expand(2), torch.tensor(True)])
    assert [x.tolist() for x in targets] == [[1, 1], True]


def test_joined():
    assert private.joined([torch.tensor([[1, 2], [3, 4]]).T, torch.tensor(5), torch.ones(0)]).tolist() == [
        1,
        3,
        2,
        4,
        5,
    ]


def test_schemas():
    assert private.operator_name(aten.add_.Tensor) == "add_"
    assert private.writes_in_place(aten.add_.Tensor) and not private.writes_in_place(aten.add.Tensor)
    assert private.written_arguments(aten.add.out) == ["out"]
    assert private.named_arguments(aten.add.Tensor, (2, 3), {}) == {"self": 2, "other": 3, "alpha": 1}


def test_tensor_hooks_can_be_replaced():
    x = leaf()
    handle = x.register_hook(lambda grad: 5 * grad)
    private.tensor_hooks(x)[handle.id] = lambda grad: 7 * grad
    assert torch.autograd.grad(x * 1, x)[0] == 7


def test_transforms_are_listed_suspended_and_seen_through():
    def inspect(x):
        assert private.active_transforms() == [(1, "Vmap", 3, "same"), (2, "Vmap", 2, "error"), (3, "Grad", 0, "")]
        assert private.is_tracked(x) and not private.is_tracked(x.detach()) and private.is_vectorized(x)
        with private.transforms_suspended():
            assert not private.transform_is_active() and private.innermost(x) is data
            plain, levels = private.unwrapped(x)
            assert levels == [1, 2] and torch.equal(plain, data.T)
            factor = private.batched(private.batched(plain, 0, 1), 0, 2)
        return x * factor

    data = torch.randn(2, 3)
    assert torch.equal(torch.vmap(torch.vmap(torch.func.grad(inspect)), 1, randomness="same")(data), data.T)


def test_tangents_are_seen_and_can_be_turned_off():
    def inspect(x):
        with private.tangents_off():
            plain = 2 * x
        assert private.is_tracked(x) and not private.is_tracked(plain) and not private.is_tracked(torch.ones(1))
        return x

    torch.func.jacfwd(torch.vmap(inspect))(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        inspect(torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1)))


def test_batched_cotangents_are_seen():
    x, seen = leaf(), []
    x.register_hook(lambda grad: seen.append(private.is_vectorized(grad)))
    torch.autograd.grad(2 * x, x)
    torch.autograd.grad(2 * x, x, torch.ones(2, *x.shape), is_grads_batched=True)
    assert seen == [False, True]


def test_trees():
    leaves, structure = private.tree_flatten({"a": (1, None)})
    assert private.tree_unflatten([str(x) for x in leaves], structure) == {"a": ("1", "None")}


def test_vector_norms():
    tensors = [torch.tensor([1.0, -3.0]), torch.eye(2), torch.tensor(2j)]
    assert list(private.vector_norms(tensors, torch.inf)) == [3, 1, 2]
    assert list(private.vector_norms(tensors, -torch.inf)) == [1, 0, 2]


def test_the_node_of_a_compiled_function():
    """Its name is read from the source, because compiling anything takes many seconds."""
    source = (Path(torch.__file__).parent / "_functorch/_aot_autograd/runtime_wrappers.py").read_text()
    assert "class CompiledFunction(torch.autograd.Function)" in source
    compiled = type("CompiledFunction", (Identity,), {})
    assert private.is_compiled_node(compiled.apply(leaf()).grad_fn)
    assert not private.is_compiled_node(Identity.apply(leaf()).grad_fn)


def test_the_table_of_operators():
    assert [private.overload_name(x) for x in (aten.add.Tensor, aten.sin.default)] == ["add.Tensor", "sin"]
    assert "\n- func: add.Tensor(" in private.operator_table() and "add.Tensor" in private.registered_kernels("CPU")


def test_a_backward_pass_can_be_recognised():
    y, seen = leaf() * 2, []

    def note(_):
        seen.extend(
            [
                private.running_node(),
                private.BACKWARD_ENTRY in [x.f_code for x, _ in traceback.walk_stack(sys._getframe())],
            ]
        )

    y.register_hook(note)
    y.backward()
    assert seen == [y.grad_fn, True] and private.running_node() is None


def test_a_function_mode_can_be_suspended_and_kept_on_in_backward():
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    y = leaf() * 2
    y.register_hook(torch.cos)
    with Mode() as mode, private.backward_passes_under(mode):
        with private.function_modes_suspended():
            torch.sin(y)
        y.backward()
    assert torch.cos in seen and torch.sin not in seen


def test_the_default_device():
    torch.set_default_device("meta")
    try:
        assert private.default_device_for(torch.ones).type == "meta" and private.default_device_for(torch.sin) is None
    finally:
        torch.set_default_device(None)
    assert private.default_device_for(torch.ones) is None


def test_the_base_of_a_view():
    x = torch.ones(2)
    assert private.base_of(x[:1]) is private.base_of(x) is x


def test_the_innermost_saved_tensor_hooks():
    with torch.autograd.graph.saved_tensors_hooks(torch.sin, torch.cos):
        assert private.saved_tensor_hooks() == (torch.sin, torch.cos)
    assert private.saved_tensor_hooks() is None


def test_compiled_code_under_a_dispatch_mode_does_not_compile_the_mode():
    class Mode(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    x, graphs = torch.ones(1), []
    with Mode():
        assert torch.compile(lambda x: -x, backend=lambda graph, _: graphs.append(graph) or graph)(x) == -1
    assert not graphs
