"""One problem's kernels, and the work that PyTorch does before and after them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.core.kernels import Arguments
from odeadjoint.core.torch_private import joined
from odeadjoint.engines.fused import source
from odeadjoint.engines.fused.field_source import Storage
from odeadjoint.engines.fused.instructions import RowProgram, Space, Total
from odeadjoint.engines.fused.target import Target
from odeadjoint.solvers.attempt import Scheme

_MOST_SUMS = 2**24  # in all workers together


class FusedField:
    """What is shared by all solves whose `f` has the same trace."""

    def __init__(
        self, program: RowProgram, literals: list[Tensor], scheme: Scheme, target: Target, like: Tensor
    ) -> None:
        self.program, self.literals, self.storage = program, literals, Storage(program)
        self.expected_steps, self.like = 0, like.new_empty(0)
        self.sum_count = source.sum_count(self.storage)
        shape = target.shape(program)
        self._lanes = shape.lanes
        self._most_workers = max(1, min(target.most_workers(shape), _MOST_SUMS // self.sum_count))
        self.launch = target.load(source.kernel_source(program, self.storage, scheme, like.dtype, shape), shape)
        shared, own = (self._places(array) for array in ("shared", "own"))
        self.shared_places = torch.from_numpy(shared[:, 0].copy()).to(like.device)
        self.own_places = torch.from_numpy(own).to(like.device)

    def workers(self, rows: int) -> int:
        return min(-(rows // -self._lanes), self._most_workers)

    def _places(self, array: str) -> np.ndarray:
        """For each entry of `array`, where its first row lies in the joined sources, and the stride of its rows."""
        prologue = self.program.prologue
        sizes = [math.prod(prologue.metas[ref].shape) for ref in prologue.outputs if ref is not None]
        starts, parts = np.cumsum([0, *sizes]), [np.empty((0, 2), dtype=np.int64)]
        for tensor, offsets, stride in (self.program.sources[x] for x in self.storage.blocks_in(array)):
            parts.append(np.stack([starts[tensor] + offsets, np.full_like(offsets, stride)], axis=1))
        return np.concatenate(parts)


class BoundKernels:
    """The `Kernels` of one solve. They hold a copy of the numbers that `f` reads."""

    def __init__(self, field: FusedField, constants: Sequence[Tensor]) -> None:
        self._field, program, like = field, field.program, field.like
        self._like = like
        self.rows = program.geometry.rows
        results = program.prologue.run([*constants, *field.literals])
        self._kept = [x.detach() for x in results[program.source_count :]]
        sources = [x if x.dtype == like.dtype else x.to(like.dtype) for x in results[: program.source_count]]
        data = joined(sources) if len(sources) > 1 else sources[0].flatten().clone() if sources else like
        self._fixed: dict[str, Any] = {"rows": self.rows, "data": data, "own_places": field.own_places}
        if len(field.shared_places):
            self._fixed["shared"] = data.index_select(0, field.shared_places)

    @property
    def expected_steps(self) -> int:
        return self._field.expected_steps

    @expected_steps.setter
    def expected_steps(self, steps: int) -> None:
        self._field.expected_steps = steps

    def launch(self, name: Literal["solve", "divide", "sweep"], arguments: Arguments, **results: Tensor) -> None:
        allow_interrupt()
        workers = self._field.workers(arguments.row_count)
        sizes = {
            "workers": workers,
            "columns": arguments.legs.shape[2],
            "leg_count": arguments.legs.shape[0],
            "output_count": arguments.outputs.shape[0],
            "capacity": 0 if arguments.tape is None else arguments.tape.shape[0],
            "tolerances_vary": arguments.rtol.numel() > 1,
        }
        everything = arguments._asdict() | sizes | self._fixed | results
        self._field.launch(name, source.packed(everything, self._like.dtype), workers)

    def sweep(self, launches: Iterable[Arguments]) -> tuple[list[Tensor | None], Tensor]:
        field, total = self._field, None
        own_totals = self._like.new_empty(self.rows, field.storage.sizes["own_totals"])
        for arguments in launches:
            sums = self._like.new_empty(field.workers(arguments.row_count), field.sum_count)
            self.launch("sweep", arguments, own_totals=own_totals, sums=sums)
            total = sums.sum(0) if total is None else total + sums.sum(0)
        assert total is not None
        totals = [self._tensor(x, own_totals, total) for x in field.program.totals]
        return field.program.epilogue.run([*totals, *self._kept]), total[:2]

    def _tensor(self, total: Total, own_totals: Tensor, sums: Tensor) -> Tensor:
        (block, shape, axis), storage = total, self._field.storage
        start, size = storage.places[block][1], math.prod(shape)
        if axis is None:
            is_outer = self._field.program.blocks[block].space == Space.OUTER_TOTAL
            return sums.narrow(0, 2 + start + is_outer * storage.sizes["shared_totals"], size).view(shape)
        return own_totals.narrow(1, start, size).view(self.rows, *shape).movedim(0, axis).flatten(axis, axis + 1)
