"""Staging: running tensor code on one example row, and emitting the instructions for each operator as it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.compiler.operators import FILLS, is_elementwise
from odeadjoint.compiler.per_row.decompositions import decomposition
from odeadjoint.compiler.per_row.instructions import Instruction, Space
from odeadjoint.compiler.per_row.lowering import arithmetic, movement
from odeadjoint.compiler.per_row.lowering.builder import Builder, Unsupported, Value, block_of
from odeadjoint.compiler.per_row.lowering.call import RuleCall, Tensors
from odeadjoint.compiler.per_row.lowering.constants import Constants
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.compiler.tracing.program import Meta, Op, Ref, flatten, new_ref, substitute
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.host import Array
from odeadjoint.core.torch_private import DispatchMode, Operator, operator_name

_RULES = movement.RULES | arithmetic.RULES
_RULES |= dict.fromkeys(("view", "_unsafe_view"), _RULES["reshape"])


class _Literals(Constants):
    """A stepper's constants are its coefficients, so their values go into the source."""

    def __init__(self, builder: Builder, examples: list[Tensor]) -> None:
        super().__init__([], [], builder, rows=1)
        self._examples = examples
        self.arrays: dict[tuple[float, ...], Array] = {}  # the places of each constant whose entries differ

    def number(self, value: float) -> Array:
        return self._builder.filled((), value)

    def load(self, ref: Ref, axis: int | None, transposed: bool = False) -> Array:
        example = self._examples[ref]
        values = tuple(map(float, example.flatten().tolist()))
        if len(set(values)) <= 1:
            return self._builder.filled(example.shape, values[0] if values else 0.0)
        if values not in self.arrays:
            self.arrays[values] = self._builder.allocate([len(values)], Space.TABLE)
        return self.arrays[values].reshape(example.shape)


class Stager(DispatchMode):
    """The dispatch mode that stages. A tensor *varies* if it depends on an `input`. Any other is a constant."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.builder, self.dtype = Builder(), dtype
        self.ports: dict[int, str] = {}  # the driver's array for each block that is an input or an output
        self.effects: set[int] = set()  # the results of the calls that also add to the parameters' gradients
        self.frame: Any = None  # the evaluation whose residuals the kernel's frame holds, if that is certain
        self._examples: list[Tensor] = []
        self._refs: dict[int, Ref] = {}
        self.literals = _Literals(self.builder, self._examples)
        self._tensors = Tensors([], 1, self.builder, self.literals, {})

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if name in FILLS or not any(map(self._varies, tensors_in((*args, *kwargs.values())))):
            return func(*args, **kwargs)
        op = Op(func, substitute(args, self._ref, Tensor), substitute(kwargs, self._ref, Tensor), ())
        if name in _RULES or is_elementwise(name, op.arguments):
            self._lower(op, flatten(result := func(*args, **kwargs)))
            return result
        with self:
            result = decomposition(func)(*args, **kwargs)
        if result is NotImplemented:
            raise CannotCompile(f"the method uses {name}, and the kernels have no rule for it")
        return result

    def _lower(self, op: Op, results: list[Tensor]) -> None:
        refs = tuple(map(self._ref, results))
        try:
            found = _RULES.get(op.name, arithmetic.elementwise)(
                RuleCall(op.name, op.arguments, refs, self._tensors, may_guess=False)
            )
        except Unsupported as error:
            raise CannotCompile(f"the method uses {op.name} {error}") from None
        self._tensors.values.update(zip(refs, [found] if isinstance(found, Value) else found, strict=True))

    def _ref(self, x: Tensor) -> Ref:
        if id(x) not in self._refs:
            self._refs[id(x)] = new_ref(self._tensors.metas, Meta.of(x))
            self._examples.append(x)
        return self._refs[id(x)]

    def _varies(self, x: Tensor) -> bool:
        return self._refs.get(id(x)) in self._tensors.values

    def places(self, x: Tensor) -> Array:
        return self._tensors.local(self._ref(x), None)

    def tensor(self, places: Array, dtype: torch.dtype | None = None) -> Tensor:
        """Return a new tensor that stands for the entries at `places`."""
        x = torch.ones(places.shape, dtype=dtype or self.dtype, device="cpu")
        self._tensors.values[self._ref(x)] = Value(places, None)
        return x

    def input(self, array: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return a tensor that stands for the driver's `array`, a C++ expression."""
        places = self.builder.allocate(shape)
        self.ports[block_of(places)] = array
        return self.tensor(places, dtype)

    def output(self, array: str, x: Tensor) -> None:
        """Leave `x` in the driver's `array`. A whole block is computed there, without a copy."""
        places = self.places(x)
        if not self._is_own_block(places):
            places = self.copied(x)
        self.ports[block_of(places)] = array

    def _is_own_block(self, places: Array) -> bool:
        block = self.builder.blocks[block_of(places)]
        is_whole = places.size == block.size and bool((np.diff(places.ravel()) == 1).all())
        return is_whole and block.space == Space.WORK and block_of(places) not in self.ports

    def copied(self, x: Tensor) -> Array:
        """Return the places of a copy of `x` in a block of its own."""
        places = self.builder.allocate(x.shape)
        self.builder.copy(self.places(x), block_of(places))
        return places

    def call(self, statement: str, result: Array, *operands: Array) -> None:
        """Emit a C++ `statement` in which `{0}` points to `result`, and `{1}`, ... to the `operands`."""
        pointers = tuple(self.builder.contiguous(self.builder.in_work_space(x)) for x in (result, *operands))
        self.builder.instructions.append(Instruction("call", block_of(result), 0, (), pointers, statement))

    def inverse(self, matrices: Tensor) -> Tensor:
        """The staged form of `matrices.inverse`."""
        places, size = self.copied(matrices), matrices.shape[1]
        self.call(f"invert<{size}>({{0}}, {{1}});", places, self.builder.allocate([2 * size]))
        return self.tensor(places)

    def repeat(self, body: Callable[[Any], Sequence[Tensor]], carry: Any, most: int, skips: Any) -> Any:
        """The staged form of `primitives.repeat`. The carry has blocks of its own, which each iteration overwrites."""
        variables, emit = [self.copied(x) for x in carry], self.builder.instructions.append
        current = type(carry)(*(self.tensor(places, x.dtype) for places, x in zip(variables, carry, strict=True)))
        done = self.builder.contiguous(variables[0])
        emit(Instruction("repeat", done.block, 0, (most,), (done,)))
        self.frame = None
        for new, places in zip([self.copied(x) for x in body(current)], variables, strict=True):
            self.builder.copy(new, block_of(places))
        emit(Instruction("end", done.block, 0, (), ()))
        self.frame = None
        return current
