"""Records the operators of a real call. It is cheap enough to run once in every solve."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from odeadjoint.core.discovery import Watcher, tensors_in
from odeadjoint.core.torch_private import Operator, named_arguments, writes_in_place, written_arguments
from odeadjoint.engines.tracing.obstacles import operator_obstacle
from odeadjoint.engines.tracing.program import Meta, Op, Program, Ref, flatten, substitute

_aten = torch.ops.aten


class Recorder(Watcher):
    """Builds a program whose inputs are `inputs`, followed by `constants`: the other tensors that the call read.

    The call itself is never disturbed. If it cannot be replayed, `obstacle` says why.
    """

    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.constants: list[Tensor] = []
        self.mutates = False
        self._device = device
        self._tensors: list[Tensor] = []
        self._refs: dict[int, Ref] = {}
        self._computed: dict[int, list[Ref]] = {}  # by storage
        self._own_storages: set[int] = set()  # those allocated during the call
        self._ops: list[Op] = []
        self._inputs = [self._define(x) for x in inputs]

    def execute(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if self.obstacle is None:
            self.obstacle = self._record(func, args, kwargs, result)
        return result

    def signature(self, outputs: Sequence[Tensor | None]) -> Hashable:
        """A value that is equal for two recordings only if their programs are."""
        results = [None if x is None else self._ref(x) for x in outputs]
        layouts = tuple((x.dtype, x.shape, x.stride()) for x in (self._tensors[ref] for ref in self._inputs))
        return tuple(op[0] for op in self._ops), repr(([op[1:4] for op in self._ops], self._inputs, results)), layouts

    def program(self, outputs: Sequence[Tensor | None]) -> Program:
        results = [None if x is None else self._ref(x) for x in outputs]
        metas = [Meta.of(x) for x in self._tensors]
        return Program(
            self._inputs, [op._replace(is_view=self._is_view(op, metas)) for op in self._ops], results, metas
        )

    def _record(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> str | None:
        operands, results = list(tensors_in((args, tuple(kwargs.values())))), list(tensors_in(result))
        for x in operands + results:
            if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested:
                return "uses a sparse or nested tensor, or a tensor subclass"
        is_literal = func is _aten.lift_fresh.default
        on_device = not is_literal and any(x.device == self._device for x in operands)
        if obstacle := operator_obstacle(func, args, kwargs, on_device) or self._note_writes(func, args, kwargs):
            return obstacle
        borrowed = () if is_literal else [_storage(x) for x in operands]
        self._own_storages.update(storage for x in results if (storage := _storage(x)) not in borrowed)
        if on_device and any(x.device != self._device and x.numel() for x in results):
            return "moves a tensor to another device"
        if on_device or (results and not operands and results[0].device == self._device):
            self._append(func, *substitute((args, kwargs), self._ref, Tensor), result)
        else:
            # Values from the host are worked out anew by each solve's recording, and loaded like weights.
            for x in results:
                if x.device == self._device:
                    self._append(_aten.clone.default, (self._define_constant(x.clone()),), {}, x)
        return self.obstacle

    def _note_writes(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if not writes_in_place(func):
            return None
        self.mutates = True
        arguments = named_arguments(func, args, kwargs)
        written = tensors_in([arguments[name] for name in written_arguments(func)])
        if any(_storage(x) not in self._own_storages for x in written):
            return "writes to a tensor that outlives the call"
        return None

    def _append(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        refs = tuple([self._define_result(x) if isinstance(x, Tensor) else None for x in flatten(result)])
        self._ops.append(Op(func, args, kwargs, refs))

    def _define(self, x: Tensor) -> Ref:
        ref = self._refs[id(x)] = Ref(len(self._tensors))
        self._tensors.append(x)
        return ref

    def _define_result(self, x: Tensor) -> Ref:
        ref = self._define(x)
        self._computed.setdefault(_storage(x), []).append(ref)
        return ref

    def _define_constant(self, x: Tensor) -> Ref:
        self.constants.append(x)
        self._inputs.append(self._define(x))
        return self._inputs[-1]

    def _ref(self, x: Tensor) -> Ref:
        if x.device != self._device:
            return self._define_constant(x.detach().to(self._device))
        if id(x) in self._refs:
            return self._refs[id(x)]
        # Autograd may hand back a saved tensor as a new object over the same memory.
        aliases = self._computed.get(_storage(x), ()) if x.numel() else ()
        for ref in reversed(aliases):
            if Meta.of(self._tensors[ref]) == Meta.of(x) and _storage(x) in self._own_storages:
                return ref
        if aliases and _storage(x) in self._own_storages:
            self.obstacle = "uses a tensor outside PyTorch's operators"
        return self._define_constant(x)

    def _is_view(self, op: Op, metas: list[Meta]) -> bool:
        base = op.args[0] if op.args else None
        return isinstance(base, Ref) and all(
            ref is not None
            and _storage(self._tensors[ref]) == _storage(self._tensors[base]) != 0
            and (metas[ref].dtype, metas[ref].lazy_signs) == (metas[base].dtype, metas[base].lazy_signs)
            for ref in op.results
        )


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
