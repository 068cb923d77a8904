"""Conversion of the kernels' gradient totals into the gradients of the parameters."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from odeadjoint.compiler.per_row.instructions import RowProgram, Space, Total
from odeadjoint.compiler.per_row.storage import Storage
from odeadjoint.compiler.tracing.program import is_dense

_View = tuple[bool, tuple[int, ...], tuple[int, ...], int]  # whether in the per-row totals; shape, strides and offset


class Epilogue:
    """The operators that run once after the backward kernel, on its totals."""

    def __init__(self, program: RowProgram, storage: Storage) -> None:
        self._program, self._storage = program, storage
        self._views: list[_View] | None = None  # set once the gradients prove to be plain views of the totals

    def run(self, sums: Tensor, own_totals: Tensor, constants: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the parameters' gradients. No two overlap in memory, even if two parameters have the same total."""
        if self._views is not None:
            return [(own_totals if own else sums).as_strided(*view).contiguous() for own, *view in self._views]  # type: ignore[arg-type]
        totals = [self._tensor(total, sums, own_totals) for total in self._program.totals]
        gradients = self._program.epilogue.run([*totals, *constants])
        self._views = _disjoint_views(gradients, sums, own_totals)
        return [None if x is None else x.clone(memory_format=torch.contiguous_format) for x in gradients]

    def _tensor(self, total: Total, sums: Tensor, own_totals: Tensor) -> Tensor:
        (block, shape, axis, is_transposed), storage = total, self._storage
        start, size = storage.places[block][1], math.prod(shape)
        if axis is None:
            is_outer = self._program.blocks[block].space == Space.OUTER_TOTAL
            entries = sums.narrow(0, 2 + start + is_outer * storage.sizes["shared_totals"], size)
            return entries.view(shape[::-1]).T if is_transposed else entries.view(shape)
        return own_totals.narrow(1, start, size).view(-1, *shape).movedim(0, axis).flatten(axis, axis + 1)


def _disjoint_views(gradients: list[Tensor | None], sums: Tensor, own_totals: Tensor) -> list[_View] | None:
    """Return the layout of each gradient if all are disjoint dense views of the totals, or else None."""
    bases, views = [x.untyped_storage().data_ptr() for x in (sums, own_totals)], list[_View]()
    for x in gradients:
        if (
            x is None
            or not (x.numel() and is_dense(x.shape, x.stride()))
            or (base := x.untyped_storage().data_ptr()) not in bases
        ):
            return None
        views.append((base == bases[1], tuple(x.shape), x.stride(), int(x.storage_offset())))
    spans = sorted((own, offset, offset + math.prod(shape)) for own, shape, _, offset in views)
    return views if all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans)) else None
