"""Recording of the ATen operators in a real call, cheap enough to run once in every solve."""

from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from odeadjoint.compiler.tracing.fallback_reasons import (
    MOVES_A_TENSOR,
    WRITES_OUTSIDE,
    is_needless,
    is_routine,
    operator_fallback_reason,
)
from odeadjoint.compiler.tracing.program import Meta, Op, Program, Ref, flatten, substitute
from odeadjoint.core.discovery import OperatorCall, Watcher, tensors_in
from odeadjoint.core.switches.sites import Site, user_site
from odeadjoint.core.torch_private import (
    Operator,
    is_zero_tangent,
    named_arguments,
    operator_name,
    writes_in_place,
    written_arguments,
)

_aten = torch.ops.aten
_SIZES = ("size", "shape", "repeats", "split_sizes", "input_sizes")
_PLAIN_TYPES = (Tensor, nn.Parameter)


class Recorder(Watcher):
    """Recorder of a `Program` whose inputs are `inputs`, then `constants`: the other tensors that the call read.

    Recording never changes the call. If the call cannot be replayed, `fallback_reason` says why.
    """

    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self.fallback_reason: str | None = None
        self.site: Site | None = None  # where the user's code gave that reason
        self.constants: list[Tensor] = []
        self.uploads: list[Tensor] = []  # those of the constants that are values from the host
        self.mutates = False
        self._device = device
        self._tensors: list[Tensor] = []
        self._refs: dict[int, Ref] = {}
        self._ops: list[Op] = []
        self._tracking: list[bool] = []  # for each call, the grad mode and which operands require grad
        self._storages = _Storages(self.calls)
        self._inputs = [self._define(x) for x in inputs]

    def note(self, call: OperatorCall) -> None:
        super().note(call)
        if self.fallback_reason is None:
            self._record(call)
            self.site = user_site() if self.fallback_reason else None

    def _record(self, call: OperatorCall) -> None:
        refs, device = self._refs, self._device
        for x in call.results + [x for x in call.operands if id(x) not in refs]:
            if type(x) not in _PLAIN_TYPES or x.layout != torch.strided or x.is_nested:
                self.fallback_reason = "uses a sparse or nested tensor, or a tensor subclass"
                return
            if x.device != device:
                break
        else:
            if is_routine(call.operator):
                self._append(call)
                return
        self.fallback_reason = self._note_special(call) or self.fallback_reason

    def refs(self, tensors: Sequence[Tensor | None]) -> tuple[Ref | None, ...]:
        return tuple([None if x is None else self._ref(x) for x in tensors])

    def positions(self, constants: Sequence[Tensor]) -> tuple[int, ...]:
        """Return the index of each tensor in `self.constants`. Unlike a `Ref`, an index survives program rewrites."""
        refs = [self._ref(x) for x in constants]
        positions = {ref: i for i, ref in enumerate(self._inputs[len(self._inputs) - len(self.constants) :])}
        return tuple([positions[ref] for ref in refs])

    def signature(self, outputs: Sequence[Tensor | None]) -> Hashable:
        """Return a key that is equal for two recordings only if their programs and autograd graphs are."""
        results = self.refs(outputs)
        layouts = tuple([(x.dtype, x.shape, x.stride()) for x in (self._tensors[ref] for ref in self._inputs)])
        # Arguments are compared as text, since 1, 1.0 and True are equal as numbers but not as arguments.
        arguments = repr([op[1:3] for op in self._ops])
        return (
            tuple([id(op[0]) for op in self._ops]),
            arguments,
            tuple(self._inputs),
            results,
            layouts,
            tuple(self._tracking),
        )

    def shapeless_signature(self) -> Hashable:
        """Return a key for the recorded operators that leaves out the sizes of the tensors they make."""
        calls = [(op.operator, {x: y for x, y in op.arguments.items() if x not in _SIZES}) for op in self._ops]
        return repr(calls), tuple(self._tracking)

    def difference(self, other: "Recorder") -> str:
        """Describe the first difference from a recording with another signature."""
        for mine, theirs in zip_longest(map(str, self._ops), map(str, other._ops), fillvalue="nothing"):
            if mine != theirs:
                return f"one runs {mine} where the next runs {theirs}"
        return "the operators agree, but not their inputs, their results or what requires grad"

    def program(self, outputs: Sequence[Tensor | None]) -> Program:
        results = list(self.refs(outputs))
        metas = [Meta.of(x) for x in self._tensors]
        ops = [op._replace(is_view=self._is_view(op, metas)) for op in self._ops]
        return Program(list(self._inputs), ops, results, metas)

    def _note_special(self, call: OperatorCall) -> str | None:
        """Record a call that may mutate, involve the host or prevent replay. Return the fallback reason, if any."""
        name = operator_name(call.operator)
        if is_needless(call):
            return None
        if name == "_efficientzerotensor":  # a tangent that has no memory
            name, call = "zeros", call._replace(operator=_aten.zeros.default)
            if call.results[0].device == self._device:
                self._append(call)
                return None
        if self._is_count(call):
            return None
        on_device = name != "lift_fresh" and any(x.device == self._device for x in call.operands)
        if fallback_reason := operator_fallback_reason(call, on_device) or self._note_writes(call):
            return fallback_reason
        if not on_device:
            for x in call.results:
                if x.device == self._device:
                    self._ops.append(Op(_aten.clone.default, (self._upload(x),), {}, (self._define(x),)))
        elif "attention" in name:
            self._append(call._replace(args=substitute(call.args, self._without_seed, Tensor)))
        elif any(x.device != self._device for x in call.results):
            return MOVES_A_TENSOR
        else:
            self._append(call)
        return None

    def _is_count(self, call: OperatorCall) -> bool:
        """Return whether `call` adds a Python number to a single number that outlives the call."""
        is_increment = operator_name(call.operator) == "add_" and len(call.args) == 2 and not call.kwargs
        if not (is_increment and type(call.args[1]) in (int, float) and (x := call.args[0]).numel() == 1):
            return False
        return not (x.requires_grad or self._storages.tensors_over(x))

    def counters(self) -> list[tuple[Tensor, float]]:
        """Return the older tensors to which the call adds a number, each with that number."""
        return [call.args for call in self.calls if writes_in_place(call.operator) and self._is_count(call)]  # type: ignore[misc]

    def outside_writes(self) -> list[Tensor]:
        """Return the tensors that the call wrote to, and that outlive it."""
        written = [x for call in self.calls if writes_in_place(call.operator) for x in _written(*call[:3])]
        return [x for x in written if not self._are_local([x])]

    def reads_a_counter(self) -> bool:
        """Return whether any other operator uses the memory of one of `counters`."""
        addresses = {_address(x) for x, _ in self.counters()}
        return bool(addresses) and any(
            _address(x) in addresses for call in self.calls if not self._is_count(call) for x in call.operands
        )

    def _without_seed(self, x: Tensor) -> Tensor:
        """Replace attention's random seed, a host tensor, by device zeros. Without dropout nothing reads the seed."""
        if x.device == self._device or x.is_floating_point():
            return x
        zeros = torch.zeros_like(x, device=self._device)
        options = {"dtype": x.dtype, "device": self._device}
        self._ops.append(Op(_aten.zeros.default, (list(x.shape),), options, (self._define(zeros),)))
        return zeros

    def _upload(self, x: Tensor) -> Ref:
        """Make a host tensor a device constant, which each solve's recording recomputes and loads like a weight."""
        self.uploads.append(x.detach().to(self._device, copy=True))
        return self._define_constant(self.uploads[-1])

    def _note_writes(self, call: OperatorCall) -> str | None:
        written = _written(*call[:3])
        self.mutates |= bool(written)
        return None if self._are_local(written) else WRITES_OUTSIDE

    def _are_local(self, tensors: list[Tensor]) -> bool:
        return all(self._storages.tensors_over(x) for x in tensors if x.numel())

    def _append(self, call: OperatorCall) -> None:
        args = tuple([self._ref(x) if isinstance(x, Tensor) else substitute(x, self._ref, Tensor) for x in call.args])
        kwargs = substitute(call.kwargs, self._ref, Tensor) if call.kwargs else call.kwargs
        results = tuple(
            [
                self._define(x) if isinstance(x, Tensor) and x.device == self._device else None
                for x in flatten(call.result)
            ]
        )
        self._ops.append(Op(call.operator, args, kwargs, results))
        self._tracking += [torch.is_grad_enabled(), *[x.requires_grad for x in call.operands]]

    def _define(self, x: Tensor) -> Ref:
        ref = self._refs[id(x)] = Ref(len(self._tensors))
        self._tensors.append(x)
        return ref

    def _define_constant(self, x: Tensor) -> Ref:
        self.constants.append(x)
        self._inputs.append(self._define(x))
        return self._inputs[-1]

    def _ref(self, x: Tensor) -> Ref:
        if (ref := self._refs.get(id(x))) is not None:
            return ref
        if x.device != self._device:
            return self._upload(x)
        # Autograd may hand back a saved tensor as a new object over the same memory.
        aliases = [] if isinstance(x, nn.Parameter) else self._storages.tensors_over(x)
        for alias in reversed(aliases):
            if id(alias) in self._refs and Meta.of(alias) == Meta.of(x):
                return self._refs[id(alias)]
        if aliases:
            self.fallback_reason = "uses a tensor outside PyTorch's operators"
        return self._define_constant(x)

    def _is_view(self, op: Op, metas: list[Meta]) -> bool:
        base: Any = op.args[0] if op.args else None
        return isinstance(base, Ref) and all(
            ref is not None
            and _address(self._tensors[ref]) == _address(self._tensors[base]) != 0
            and (metas[ref].dtype, metas[ref].lazy_signs) == (metas[base].dtype, metas[base].lazy_signs)
            for ref in op.results
        )


class SpeculativeRecorder(Recorder):
    """A `Recorder` for paths of `f` that a solve may never take. It raises before a write that would outlast them.

    It lets counts pass if they are on the `known` counters.
    """

    def __init__(self, inputs: Sequence[Tensor], device: torch.device, known: Sequence[Tensor]) -> None:
        super().__init__(inputs, device)
        self._known = {*map(_address, known)}

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = OperatorCall(func, args, kwargs or {}, None, [], [])
        if not (self._are_local(_written(*call[:3])) or (self._is_count(call) and _address(args[0]) in self._known)):
            raise RuntimeError(f"it {WRITES_OUTSIDE}")
        return super().__torch_dispatch__(func, types, args, kwargs)


def _written(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    arguments = named_arguments(operator, args, kwargs)
    return tensors_in(arguments[name] for name in written_arguments(operator))


def rerecorded(run: Callable[[Sequence[Tensor]], Sequence[Tensor | None]], inputs: Sequence[Tensor]) -> Program | None:
    """Record and simplify `run(inputs)`. Return None unless `run` is a pure function of `inputs` alone."""
    with Recorder(inputs, inputs[0].device) as recorder:
        outputs = run(inputs)
    program = recorder.program(outputs)
    return None if recorder.fallback_reason or recorder.mutates or recorder.constants else program.simplified()


class _Storages:
    """Index of the storages that `calls` allocated. Most recordings never need the index, so it is built lazily."""

    def __init__(self, calls: list[OperatorCall]) -> None:
        self._calls, self._seen = calls, 0
        self._tensors: dict[int, list[Tensor]] = {}

    def tensors_over(self, x: Tensor) -> list[Tensor]:
        """Return the results that share the storage of `x`, or none if the storage is older than the recording."""
        for call in self._calls[self._seen :]:
            borrowed = () if call.operator is _aten.lift_fresh.default else [_address(y) for y in call.operands]
            for result in call.results:
                if (address := _address(result)) in self._tensors or address not in borrowed:
                    self._tensors.setdefault(address, []).append(result)
        self._seen = len(self._calls)
        return self._tensors.get(_address(x), []) if x.numel() else []


def _address(x: Tensor) -> int:
    return 0 if is_zero_tangent(x) else x.untyped_storage().data_ptr()
