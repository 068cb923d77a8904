"""From the kernels' totals to the gradients of the parameters."""

import math
from collections.abc import Sequence

from torch import Tensor

from odeadjoint.engines.fused.field_source import Storage
from odeadjoint.engines.fused.instructions import RowProgram, Space, Total

_Window = tuple[bool, tuple[int, ...], tuple[int, ...], int]  # whether in the rows' own totals, and a strided view


class Epilogue:
    def __init__(self, program: RowProgram, storage: Storage) -> None:
        self._program, self._storage = program, storage
        self._windows: list[_Window] | None = None  # if every gradient has turned out to be a mere view of a total

    def run(self, sums: Tensor, own_totals: Tensor, constants: Sequence[Tensor]) -> list[Tensor | None]:
        """Each result has memory of its own, although two parameters may have the same total."""
        if self._windows is not None:
            return [(own_totals if own else sums).as_strided(*view).clone() for own, *view in self._windows]  # type: ignore[arg-type]
        totals = [self._tensor(total, sums, own_totals) for total in self._program.totals]
        gradients = self._program.epilogue.run([*totals, *constants])
        bases = [x.untyped_storage().data_ptr() for x in (sums, own_totals)]
        if all(x is not None and x.numel() and x.untyped_storage().data_ptr() in bases for x in gradients):
            is_own = [x.untyped_storage().data_ptr() == bases[1] for x in gradients]
            self._windows = [
                (own, x.shape, x.stride(), x.storage_offset()) for own, x in zip(is_own, gradients, strict=True)
            ]
        return [None if x is None else x.clone() for x in gradients]

    def _tensor(self, total: Total, sums: Tensor, own_totals: Tensor) -> Tensor:
        (block, shape, axis), storage = total, self._storage
        start, size = storage.places[block][1], math.prod(shape)
        if axis is None:
            is_outer = self._program.blocks[block].space == Space.OUTER_TOTAL
            return sums.narrow(0, 2 + start + is_outer * storage.sizes["shared_totals"], size).view(shape)
        return own_totals.narrow(1, start, size).view(-1, *shape).movedim(0, axis).flatten(axis, axis + 1)
