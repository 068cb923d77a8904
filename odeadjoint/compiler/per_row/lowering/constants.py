"""Constants: tensors that depend on neither state nor time. A constant's use decides whether rows share it."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from odeadjoint.compiler.per_row.instructions import NUMBERS, DataSource, Space, strided
from odeadjoint.compiler.per_row.lowering.builder import Builder, block_of
from odeadjoint.compiler.tracing.program import Meta, Op, Ref, contiguous_strides, is_contiguous
from odeadjoint.core.host import Array

_aten = torch.ops.aten
_MOST_EXCESS = 8  # how many times larger than a view its base may be, and still be copied in its place


class Constants:
    """Loader of the results of `ops`. Views are resolved here, so that a solve copies only their bases."""

    def __init__(self, ops: Sequence[Op], metas: list[Meta], builder: Builder, rows: int) -> None:
        self._producers = {ref: op for op in ops for ref in op.results}
        self._metas, self._builder, self._rows = metas, builder, rows
        self._loaded: dict[tuple[Ref, int | None, bool], Array] = {}
        self.sources: dict[int, DataSource] = {}  # with a `Ref` for each tensor
        self.numbers: list[float] = []
        self.tables: list[Ref] = []

    def number(self, value: float) -> Array:
        """Return the place of a Python number. Zero and one stay literals, which the compiler can fold."""
        if value in (0, 1):
            return self._builder.filled((), value)
        place = self._builder.allocate((), Space.SHARED)
        self.sources[block_of(place)] = DataSource(NUMBERS, np.array([len(self.numbers)]), 0)
        self.numbers.append(value)
        return place

    def table(self, ref: Ref) -> int:
        """Return where the layout of a table starts, among those that the kernels get."""
        if ref not in self.tables:
            self.tables.append(ref)
        return sum(1 + len(self._metas[x].shape) for x in self.tables[: self.tables.index(ref)])

    def is_range(self, ref: Ref) -> bool:
        """Return whether the tensor holds 0, 1, 2, ... along its one dimension that is longer than one."""
        if (op := self._producers.get(ref)) and op.name in ("unsqueeze", "reshape", "slice"):
            return math.prod(self._metas[ref].shape) == math.prod(self._metas[op.args[0]].shape) and self.is_range(
                op.args[0]
            )
        return (
            op is not None
            and op.name == "arange"
            and (op.arguments.get("start", 0), op.arguments.get("step", 1)) == (0, 1)
        )

    def load(self, ref: Ref, axis: int | None, transposed: bool = False) -> Array:
        """Return one row's places, given the row `axis`. `transposed` stores the dimensions in reverse order."""
        if (key := (ref, axis, transposed)) not in self._loaded:
            shape = [n // self._rows if dim == axis else n for dim, n in enumerate(self._metas[ref].shape)]
            number = self._fill_of(ref) if math.prod(shape) else 0.0
            self._loaded[key] = (
                self._read(ref, shape, axis, transposed) if number is None else self._builder.filled(shape, number)
            )
        return self._loaded[key]

    def _read(self, ref: Ref, shape: list[int], axis: int | None, transposed: bool) -> Array:
        base, offset, strides = self._within_base(ref)
        row_stride = 0 if axis is None else strides[axis] * shape[axis]
        distinct = [n if stride else 1 for n, stride in zip(shape, strides, strict=True)]
        order = slice(None, None, -1 if transposed else 1)
        places = self._builder.allocate(distinct[order], Space.OWN if row_stride else Space.SHARED)
        self.sources[block_of(places)] = DataSource(
            base, strided(offset, places.shape, strides[order]).ravel(), row_stride
        )
        return np.broadcast_to(places.T if transposed else places, shape)

    def _fill_of(self, ref: Ref) -> float | None:
        """Return the value of a tensor that is filled with one real number, or else None."""
        op = self._producers.get(ref)
        if op and op.operator is _aten.full.default:
            dtype = self._metas[ref].dtype
            return float(torch.full((), op.args[1], dtype=dtype, device="cpu")) if not dtype.is_complex else None
        return self._fill_of(op.args[0]) if op and _is_plain_view(op) else None

    def _within_base(self, ref: Ref) -> tuple[Ref, int, tuple[int, ...]]:
        """Return a base tensor that contains `ref`, and the offset and strides of `ref` in the flattened base."""
        meta, base, found = self._metas[ref], ref, None
        while True:
            outer = self._metas[base]
            is_small = math.prod(outer.shape) <= _MOST_EXCESS * math.prod(meta.shape) + 256
            if is_small and is_contiguous(outer.shape, outer.stride):
                found = base, meta.offset - outer.offset, meta.stride
            if not ((op := self._producers.get(base)) and _is_plain_view(op)):
                return found or (ref, 0, contiguous_strides(meta.shape))
            base = op.args[0]


def _is_plain_view(op: Op) -> bool:
    return op.is_view and op.name != "as_strided"  # which may reach outside its argument
