"""Symbolic tensors of one row, and the builder of the instructions that compute them.

A value holds the *place* (block and index) of each entry, so views and concats only rearrange places. The row axis is
cut down to one row's slice. No rule can name another row's entry, which proves that rows are independent.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from odeadjoint.compiler.per_row.instructions import Block, Instruction, Operand, Space, strided
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.core.host import Array

_BLOCK = 2**32  # a place is its block times this, plus its index
_LARGEST_BLOCK = 2**17


class MixesRows(Exception):
    """An operator needs entries of more than one row."""


class Unsupported(Exception):
    """An operator is called in a way that has no rule. The message completes "f uses <operator> ..."."""


class Value(NamedTuple):
    """One row's slice of a tensor, as an integer array of places."""

    places: Array
    axis: int | None  # None if the tensor has no row axis


class Builder:
    """Builder of the blocks and instructions of a `RowProgram`."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.instructions: list[Instruction] = []
        self._literals: dict[str, Array] = {}

    def allocate(self, shape: Sequence[int], space: Space = Space.WORK, literal: float = 0.0) -> Array:
        """Allocate a block, and return its places."""
        if (size := math.prod(shape)) > _LARGEST_BLOCK:
            raise CannotCompile(f"f is too large: one trajectory uses a tensor of {size:,} numbers")
        self.blocks.append(Block(space, size, literal))
        return ((len(self.blocks) - 1) * _BLOCK + np.arange(size)).reshape(shape)

    def filled(self, shape: Sequence[int], number: float) -> Array:
        if repr(number) not in self._literals:
            self._literals[repr(number)] = self.allocate((), Space.LITERAL, number)
        return np.broadcast_to(self._literals[repr(number)], shape)

    def counter(self, size: int, dim: int, ndim: int) -> Array:
        """Return an operand that holds the position along `dim`, in a loop of `ndim` dimensions."""
        return self.allocate([size if x == dim else 1 for x in range(ndim)], Space.COUNTER)

    def compute(
        self, expression: str, operands: Sequence[Array], shape: Sequence[int], summed: int = 0, reduction: str = "sum"
    ) -> Array:
        """Emit `expression` over operands that broadcast to `shape`, reduced over the last `summed` dimensions."""
        if not math.prod(shape):
            return self.filled(shape[: len(shape) - summed], float(reduction == "prod"))
        if expression == "{0}" and summed and math.prod(shape[-summed:]) == 1:  # as a sum over rows often is
            return np.broadcast_to(operands[0], shape).reshape(shape[:-summed])
        sources = tuple(self._strided(x) for x in operands)
        result = self.allocate(shape[: len(shape) - summed])
        loop = Instruction("loop", block_of(result), 0, tuple(shape), sources, expression, summed, reduction)
        self.instructions.append(loop)
        return result

    def matmul(self, values: Array, weights: Array) -> Array:
        """Emit the matmul of (n, k) values by contiguous, shared (k, m) weights."""
        operands = self.contiguous(values), self.contiguous(weights)
        result = self.allocate((len(values), weights.shape[1]))
        self.instructions.append(Instruction("linear", block_of(result), 0, (len(values), *weights.shape), operands))
        return result

    def accumulate_outer(self, left: Array, right: Array) -> int:
        """Add the transpose of (k, n) values times (k, m) values to a new total."""
        operands = self.contiguous(left), self.contiguous(right)
        total = block_of(self.allocate((left.shape[1], right.shape[1]), Space.OUTER_TOTAL))
        self.instructions.append(Instruction("outer", total, 0, (*left.shape, right.shape[1]), operands))
        return total

    def copy(self, places: Array, target: int) -> None:
        """Write the entries at `places` to a whole block."""
        if whole := as_strided(places):
            self.instructions.append(Instruction("loop", target, 0, places.shape, (whole,), "{0}"))
            return
        for start, count, operand in _runs(places.ravel().tolist()):
            self.instructions.append(Instruction("loop", target, start, (count,), (operand,), "{0}"))

    def space_of(self, places: Array) -> Space:
        return self.blocks[block_of(places)].space

    def _strided(self, places: Array) -> Operand:
        places = places[tuple(slice(None) if stride else slice(1) for stride in places.strides)]
        return as_strided(places) or self.contiguous(places)

    def contiguous(self, places: Array) -> Operand:
        """Return the entries at `places` as consecutive ones, copying them if needed."""
        places = np.asarray(places)
        if self.space_of(places) == Space.LITERAL or (np.diff(places.ravel()) != 1).any():
            places = self._gathered(places)
        operand = as_strided(places)
        assert operand is not None
        return operand

    def _gathered(self, places: Array) -> Array:
        result = self.allocate(places.shape)
        self.copy(places, block_of(result))
        return result

    def in_work_space(self, places: Array) -> Array:
        """Return places that the matmul routines can read, copying the entries if needed."""
        return places if self.space_of(places) in (Space.WORK, Space.OWN) else self._gathered(places)


def block_of(places: Array) -> int:
    return int(places.flat[0]) // _BLOCK


def as_strided(places: Array) -> Operand | None:
    """Return `places` as a strided view of one block, or None if no such view exists."""
    places = np.asarray(places)
    first = int(places.flat[0])
    strides = [int(places.take(1, dim).flat[0]) - first if n > 1 else 0 for dim, n in enumerate(places.shape)]
    expected = strided(first, places.shape, strides)
    is_strided = (places == expected).all() and (places // _BLOCK == first // _BLOCK).all()
    return Operand(first // _BLOCK, first % _BLOCK, tuple(strides)) if is_strided else None


def _runs(places: list[int]) -> Iterator[tuple[int, int, Operand]]:
    """Split `places` into evenly spaced runs within one block, and yield the start, length and operand of each."""
    start = 0
    while start < len(places):
        (block, offset), stop, stride = divmod(places[start], _BLOCK), start + 1, 0
        if stop < len(places) and places[stop] // _BLOCK == block:
            stride = places[stop] - places[start]
        while stop < len(places) and places[stop] - places[stop - 1] == stride:
            stop += 1
        yield start, stop - start, Operand(block, offset, (stride,))
        start = stop
