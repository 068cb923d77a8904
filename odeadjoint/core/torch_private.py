"""Every private PyTorch API that the package relies on. Each has a test."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["tree_flatten", "tree_unflatten"]

Operator = torch._ops.OpOverload
_HOOK_TABLES = [f"_{x}_hooks" for x in ("forward", "forward_pre", "backward", "backward_pre")]
_GLOBAL_HOOK_TABLES = [f"_global{x}" for x in _HOOK_TABLES]
BACKWARD_ENTRY = torch.autograd.graph._engine_run_backward.__code__  # on the stack during every backward pass


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that the compiler keeps out of, without the seconds that it takes to import that."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)  # and all that it calls
        frames.set_code_exec_strategy(cls.__torch_dispatch__.__code__, skip)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def decomposition_of(operator: Operator) -> Callable[..., Any] | None:
    """PyTorch's way to write `operator` with simpler ones, if it has one. Call that under `AtenOnly`."""
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
        return operator.decompose
    return torch._decomp.decomposition_table.get(operator)


class AtenOnly(DispatchMode):
    """Runs ATen's operators in place of the `prims` that some decompositions call."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (func.impl_aten if func.namespace == "prims" else func)(*args, **(kwargs or {}))


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return node._sequence_nr()


def hooks_registered() -> int:
    """A count of the hooks that have ever been put on tensors, autograd nodes and modules."""
    return torch.utils.hooks.RemovableHandle.next_id


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The tables of hooks that a call of `module` runs, its own and the global ones, unless they are empty."""
    own, shared = vars(module), vars(torch.nn.modules.module)
    return list(filter(None, [*map(own.get, _HOOK_TABLES), *map(shared.get, _GLOBAL_HOOK_TABLES)]))


def is_custom_node(node: Any) -> bool:
    """Whether the backward pass of an autograd node was written by a user, in Python or C++."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def is_compiled_node(node: Any) -> bool:
    """Whether `torch.compile` made this node. It may reuse the memory of its activations, and so run only once."""
    return node.name() == "CompiledFunctionBackward"


def is_inside_compiled_code() -> bool:
    """Whether a function that `torch.compile` wrapped is running, even if it was not compiled."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False)  # type: ignore[attr-defined]


def current_stream_handle(device: torch.device) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, in a tenth of the time."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def version(tensor: Tensor) -> int:
    """A count of the in-place writes to `tensor`. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def storage_id(tensor: Tensor) -> int:
    """A key that is equal for living tensors over the same memory. A tensor without storage has its own."""
    return torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else id(tensor)  # type: ignore[attr-defined]


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_zero_tangent(tensor: Tensor) -> bool:
    """Whether this is one of forward mode's zeros, which have no memory."""
    return tensor._is_zerotensor()


def vector_jacobian(
    seeds: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor], retain: bool, create_graph: bool = False
) -> Sequence[Tensor | None]:
    """`autograd.grad` for pairs of an output and its cotangent, without the checks that cost as much as a layer."""
    if not seeds:
        return [None] * len(inputs)
    run = torch.autograd.graph._engine_run_backward
    return run(*zip(*seeds, strict=True), retain, create_graph, tuple(inputs), True, accumulate_grad=False)


def vectorized(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """`function` on each of `inputs`, as `is_grads_batched` does it. Unlike `vmap`, it loops without a warning."""
    return torch._vmap_internals._vmap(function)(inputs)


def backward_retains_graph() -> bool:
    """Whether the backward pass now running was started with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensor_hooks() -> Any:
    """The innermost pair from `checkpoint` or `saved_tensors_hooks`, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saved_tensor_hooks_suspended() -> AbstractContextManager[Any]:
    """Keep the caller's `checkpoint` or `saved_tensors_hooks` away from the graphs made in this block."""
    if saved_tensor_hooks() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


def transform_is_active() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is in progress."""
    return torch._C._are_functorch_transforms_active() or tangents_exist()


def tangents_exist() -> bool:
    """Whether forward-mode differentiation is in progress, in any thread."""
    return forward_ad._current_level >= 0


class Transform(NamedTuple):
    level: int
    kind: str  # "Vmap", "Grad", "Jvp" or "Functionalize"
    size: int = 0  # with `randomness`, only for a vmap
    randomness: str = ""


def active_transforms() -> list[Transform]:
    """Those of `torch.func`, outermost first."""
    layers: list[Any] = pyfunctorch.retrieve_all_functorch_interpreters()
    return [
        Transform(x.level(), x.key().name, *((x.batch_size(), x.randomness()) if x.key().name == "Vmap" else ()))
        for x in layers
    ]


def transforms_suspended() -> AbstractContextManager[Any]:
    """In this block, only unwrapped tensors may be used."""
    active = torch._C._are_functorch_transforms_active()
    return pyfunctorch.temporarily_clear_interpreter_stack() if active else nullcontext()


def tangents_off() -> AbstractContextManager[None]:
    return forward_ad._set_fwd_grad_enabled(False)  # type: ignore[attr-defined]


def tangents_are_on() -> bool:
    """False in `tangents_off`, in inference mode, and in the forward pass of a custom Function."""
    return torch._C._is_fwd_grad_enabled()


def unwrapped(x: Tensor) -> tuple[Tensor, list[int]]:
    """The plain tensor in `x`, and the vmap levels of the dimensions that it has in front. Suspend transforms first."""
    if not _functorch.is_functorch_wrapped_tensor(x):
        return x, []
    inner, levels = unwrapped(_functorch.get_unwrapped(x))
    if not _functorch.is_batchedtensor(x):
        return inner, levels
    dim = _functorch.maybe_get_bdim(x)
    return inner.movedim(len(levels) + dim, len(levels)) if dim else inner, [*levels, _functorch.maybe_get_level(x)]


def innermost(x: Tensor) -> Tensor:
    """The very tensor that operators on `x` end up reading."""
    return innermost(_functorch.get_unwrapped(x)) if _functorch.is_functorch_wrapped_tensor(x) else x


def batched(x: Tensor, dim: int, level: int) -> Tensor:
    """`x` as the vmap of this level sees it, which maps over `dim`."""
    return _functorch._add_batch_dim(x, dim, level)


def is_tracked(x: Tensor) -> bool:
    """Whether autograd, forward mode or any active transform differentiates with respect to `x`."""
    if x.requires_grad or not transform_is_active():
        return x.requires_grad
    top = _functorch.peek_interpreter_stack()
    if (top is None or top.key().name == "Jvp") and forward_ad.unpack_dual(x).tangent is not None:
        return True
    if top is None:
        return False
    with pyfunctorch.temporarily_pop_interpreter_stack():
        return is_tracked(_functorch.get_unwrapped(x) if _functorch.maybe_get_level(x) == top.level() else x)


def is_vectorized(cotangent: Tensor) -> bool:
    """Whether a backward pass has many cotangents in this one, by `is_grads_batched` or by a transform."""
    return _functorch.is_legacy_batchedtensor(cotangent) or _functorch.is_functorch_wrapped_tensor(cotangent)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors with as few launches as possible."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of many tensors, with as few launches as possible."""
    return list(torch._foreach_mul(list(tensors), True)) if tensors else []  # a factor that promotes no dtype


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Many tensors as one vector, in one call."""
    return torch._C._nn.flatten_dense_tensors(list(tensors))


def vector_norms(tensors: Sequence[Tensor], order: float) -> Sequence[Tensor]:
    """The norm of each of many tensors, with as few launches as possible."""
    return torch._foreach_norm(list(tensors), order) if tensors else ()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` on ordinary CPU tensors, computed by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def operator_name(operator: Operator) -> str:
    """`"add"` for `aten.add.Tensor`. Operators from other namespaces keep their prefix."""
    return operator._schema.name.removeprefix("aten::")


def overload_name(operator: Operator) -> str:
    """`"add.Tensor"` for `aten.add.Tensor`, and `"sin"` for `aten.sin.default`."""
    return operator.name().removeprefix("aten::")


def operator_table() -> str:
    """The text of `native_functions.yaml`, which lists each operator's kernels for every device."""
    return (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")


@functools.cache
def registered_kernels(dispatch_key: str) -> frozenset[str]:
    """The overloads for which this build has registered a kernel, also outside the table."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    return frozenset(name.removeprefix("aten::") for name in names)


def running_node() -> Any:
    """The autograd node whose backward pass this thread is in, or None."""
    return torch._C._current_autograd_node()


def function_modes_suspended() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()  # type: ignore[attr-defined]


def dispatch_modes_suspended() -> AbstractContextManager[Any]:
    return torch._C._DisableTorchDispatch()


@contextmanager
def modes_set_aside() -> Iterator[None]:
    """No mode sees this block. Unlike `dispatch_modes_suspended`, it leaves kernels written in Python working."""
    with ExitStack() as stack, function_modes_suspended():
        for _ in range(torch._C._len_torch_dispatch_stack()):
            stack.enter_context(torch.utils._python_dispatch._pop_mode_temporarily())
        yield


@contextmanager
def backward_passes_under(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Keep a function mode on in this thread's backward passes. It steps aside while it handles `backward()` itself."""
    run, thread = torch.autograd._engine_run_backward, threading.get_ident()  # type: ignore[attr-defined]

    def run_under_mode(*args: Any, **kwargs: Any) -> Any:
        with mode if threading.get_ident() == thread else nullcontext():
            return run(*args, **kwargs)

    torch.autograd._engine_run_backward = run_under_mode  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.autograd._engine_run_backward = run  # type: ignore[attr-defined]


def default_device_for(function: Callable[..., Any]) -> torch.device | None:
    """The device that `set_default_device` would pass to `function`, if any."""
    defaults = sys.modules.get("torch.utils._device")  # loaded by the first use of a default device
    return defaults.CURRENT_DEVICE if defaults and function in defaults._device_constructors() else None


def writes_in_place(operator: Operator) -> bool:
    return operator._schema.is_mutable


def named_arguments(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call by name, in the schema's order, with defaults filled in."""
    return {
        spec.name: args[index] if index < len(args) else kwargs.get(spec.name, spec.default_value)
        for index, spec in enumerate(operator._schema.arguments)
    }


def written_arguments(operator: Operator) -> list[str]:
    """The names of the arguments that `operator` changes in place."""
    return [spec.name for spec in operator._schema.arguments if spec.alias_info and spec.alias_info.is_write]


def tensor_hooks(tensor: Tensor) -> dict[int, Callable[[Tensor], Tensor | None]] | None:
    """The live table of its `register_hook` callbacks."""
    return tensor._backward_hooks


def is_exporting() -> bool:
    """Whether `torch.export` is running this thread's code on fake tensors, which have a shape but no values."""
    return torch.compiler.is_exporting() and _fake_mode() is not None


def _fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


@contextmanager
def export_suspended() -> Iterator[None]:
    """In this block, `torch.export` records nothing, and new tensors are real."""
    with _disable_current_modes(), function_modes_suspended():
        yield


@contextmanager
def jit_trace_suspended() -> Iterator[None]:
    """In this block, `torch.jit.trace` records nothing."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


@contextmanager
def recording_suspended() -> Iterator[None]:
    """In this block, `torch.export` records nothing, but new tensors are still fake."""
    from torch.fx.experimental import proxy_tensor

    with (
        proxy_tensor.disable_proxy_modes_tracing(),
        proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
        proxy_tensor._temp_remove_metadata_torch_function_mode(),
        _fake_mode().shape_env.ignore_fresh_unbacked_symbols(),
    ):
        yield


def aten_graph(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """The `GraphModule` of the ATen operators that `function` runs, below autograd. Call it during an export."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with recording_suspended():
        # A node is named after its operator, and the ONNX optimizer confuses one named `t` with a buffer named `t`.
        return make_fx(function, {torch.ops.aten.t.default: lambda x: x.transpose(0, -1)})(*inputs)


def needs_values(error: BaseException) -> bool:
    """Whether `error` is what a fake tensor raises when Python asks for its values."""
    names = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")
    return type(error).__name__ in names or ".numpy() is not supported" in str(error)


def met_control_flow(error: BaseException) -> bool:
    """Whether `error` is what an operator such as `while_loop` raises under a `DispatchMode`."""
    return isinstance(error, NotImplementedError) and "no rule registered for H" in str(error)


def while_loop_operator(condition: Any, body: Any, carried: Sequence[Tensor], others: Sequence[Tensor]) -> Any:
    """`torch.while_loop` without Dynamo. Both functions take `carried` and then `others`, and use nothing else."""
    return torch.ops.higher_order.while_loop(condition, body, tuple(carried), tuple(others))


def assert_at_run_time(holds: Tensor, message: str) -> None:
    """Make an exported program raise unless `holds`. A CPU checks it, since an assertion on a GPU ends the context."""
    torch._assert_async(holds.cpu(), message)


def is_tracing_one_graph() -> bool:
    """Whether a graph break is an error in the trace that Dynamo is making, as with `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.utils import _get_error_on_graph_break

    return InstructionTranslator.current_tx().one_graph or _get_error_on_graph_break()


def break_graph(reason: str) -> None:
    """End the graph that Dynamo is tracing. Where that is an error, it shows the `reason`."""
    torch._dynamo.graph_break(msg=reason)


def specialized(value: Any) -> Any:
    """`value` as a constant of Dynamo's trace, which may have made a number symbolic."""
    is_number = isinstance(value, (int, float))
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value) if is_number else value


def autograd_restored() -> AbstractContextManager[Any]:
    """Dispatch as ordinary code does, within a custom operator. Autograd is otherwise left out there."""
    keys = torch._C.DispatchKey
    included = torch._C._dispatch_tls_local_include_set() | torch._C.DispatchKeySet(keys.ADInplaceOrView)
    excluded = torch._C.DispatchKeySet(keys.Undefined)
    for name in filter(lambda name: name.startswith("Autocast"), keys.__members__):
        excluded = excluded.add(keys.__members__[name])
    return torch._C._ForceDispatchKeyGuard(included, excluded)
