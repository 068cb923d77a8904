"""Strided views of the tensors that own memory, and C index arithmetic on the views."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from odeadjoint.compiler.tracing.program import Program, Ref


class Access(NamedTuple):
    """A strided view of `root`, the input or operator result that owns the memory."""

    root: Ref
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int  # from the root's first element

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def broadcast(self, shape: tuple[int, ...]) -> "Access":
        strides = [stride * (size != 1) for size, stride in zip(self.shape, self.stride, strict=True)]
        return self._replace(shape=shape, stride=(0,) * (len(shape) - len(strides)) + tuple(strides))

    def unsqueeze(self, dim: int) -> "Access":
        return self._replace(
            shape=(*self.shape[:dim], 1, *self.shape[dim:]), stride=(*self.stride[:dim], 0, *self.stride[dim:])
        )

    def transposed(self) -> "Access":
        return self._replace(shape=self.shape[::-1], stride=self.stride[::-1])

    def in_step_with(self, other: "Access") -> bool:
        """Return whether each index has the same offset in both views."""
        pairs = zip(self.shape, self.stride, other.stride, strict=True)
        return self.offset == other.offset and all(size == 1 or a == b for size, a, b in pairs)

    def coalesced(self, other: "Access") -> tuple["Access", "Access"]:
        """Return both views, of one shape, with neighbouring dimensions merged where both allow it."""
        dims: list[tuple[int, int, int]] = []
        for size, mine, theirs in zip(self.shape, self.stride, other.stride, strict=True):
            if dims and dims[-1][1:] == (size * mine, size * theirs):
                dims[-1] = dims[-1][0] * size, mine, theirs
            elif size > 1:
                dims.append((size, mine, theirs))
        shape, first, second = (tuple(x[n] for x in dims) for n in range(3))
        return self._replace(shape=shape, stride=first), other._replace(shape=shape, stride=second)

    def offset_of(self, indices: Sequence[str]) -> str:
        """Return a C expression for the offset of the element at `indices`."""
        dims = zip(indices, self.shape, self.stride, strict=True)
        terms = [f"{index} * {stride}u" for index, size, stride in dims if size > 1 and stride and index != "0u"]
        return " + ".join([*terms, f"{self.offset}u"] if self.offset or not terms else terms)

    def indices_of(self, offset: str) -> list[str]:
        """Return C expressions for the indices of the element at `offset`. The view must be a whole dense root."""
        return [
            "0u" if size == 1 else f"({offset} / {stride}u % {size}u)"
            for size, stride in zip(self.shape, self.stride, strict=True)
        ]


def resolve_views(program: Program) -> dict[Ref, Access]:
    """Map each tensor of `program` to a view of its root, so that no view operator needs to run."""
    metas = program.metas
    accesses = {ref: Access(ref, metas[ref].shape, metas[ref].stride, 0) for ref in program.inputs}
    for op in program.ops:
        for ref in op.outputs():
            root, offset = ref, 0
            if op.is_view:
                base = op.args[0]
                root, offset = accesses[base].root, accesses[base].offset + metas[ref].offset - metas[base].offset
            accesses[ref] = Access(root, metas[ref].shape, metas[ref].stride, offset)
    return accesses
