"""One problem's kernels, and the work that PyTorch does before and after them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from odeadjoint.compiler.per_row import source
from odeadjoint.compiler.per_row.arguments import Arguments
from odeadjoint.compiler.per_row.epilogue import Epilogue
from odeadjoint.compiler.per_row.field_source import Storage
from odeadjoint.compiler.per_row.instructions import RowProgram
from odeadjoint.compiler.targets.target import Target
from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.core.torch_private import joined
from odeadjoint.solvers.control import Scheme

_MOST_SUMS = 2**24  # in all workers together
_MOST_WIDE_SUMS = 512  # to add more at once, PyTorch takes twice their memory on a GPU
_WORTH_SORTING = 256  # operations in an evaluation


class FusedField:
    """What is shared by all solves whose `f` has the same trace."""

    def __init__(
        self, program: RowProgram, literals: list[Tensor], scheme: Scheme, target: Target, like: Tensor
    ) -> None:
        self.program, self.literals, self.storage = program, literals, Storage(program)
        self.expected_steps, self.like = 0, like.new_empty(0)
        self.epilogue = Epilogue(program, self.storage)
        self.sum_count = source.sum_count(self.storage)
        shape = target.shape(program, len(scheme.tableau.b))
        self.lanes, self.work = shape.lanes, program.work
        self._most_workers = max(1, min(target.most_workers(shape), _MOST_SUMS // self.sum_count))
        self.launch = target.load(source.kernel_source(program, self.storage, scheme, like.dtype, shape), shape)
        shared, own = (self._places(array) for array in ("shared", "own"))
        self.shared_places = torch.from_numpy(shared[:, 0].copy()).to(like.device)
        self.own_places = torch.from_numpy(own).to(like.device)

    def workers(self, rows: int) -> int:
        return min(-(rows // -self.lanes), self._most_workers)

    def _places(self, array: str) -> np.ndarray:
        """For each entry of `array`, where its first row lies in the joined sources, and the stride of its rows."""
        prologue = self.program.prologue
        sizes = [math.prod(prologue.metas[ref].shape) for ref in prologue.outputs if ref is not None]
        starts, parts = np.cumsum([0, *sizes]), [np.empty((0, 2), dtype=np.int64)]
        for tensor, offsets, stride in (self.program.sources[x] for x in self.storage.blocks_in(array)):
            parts.append(np.stack([starts[tensor] + offsets, np.full_like(offsets, stride)], axis=1))
        return np.concatenate(parts)


class BoundKernels:
    """The kernels of one solve. They hold a copy of the numbers that `f` reads."""

    def __init__(self, field: FusedField, constants: Sequence[Tensor]) -> None:
        program, like = field.program, field.like
        self._field, self._like, self.rows = field, like, program.geometry.rows
        results = program.prologue.run([*constants, *field.literals])
        self._kept = [x.detach() for x in results[program.source_count :]]
        sources = [x if x.dtype == like.dtype else x.to(like.dtype) for x in results[: program.source_count]]
        data = joined(sources) if len(sources) > 1 else sources[0].flatten().clone() if sources else like
        shared = data.index_select(0, field.shared_places) if field.storage.sizes["shared"] else like
        self._inputs = data, shared, field.own_places

    def launch(self, name: Literal["solve", "sweep"], arguments: Arguments, **results: Any) -> None:
        allow_interrupt()
        workers = self._field.workers(arguments.row_count)
        segments, _, columns = arguments.segments.shape
        capacity = 0 if arguments.tape is None else arguments.tape.shape[0]
        sizes = columns, segments, arguments.outputs.shape[0], capacity, arguments.rtol.numel() > 1
        binding = source.Binding(self.rows, workers, *sizes, *self._inputs, **results)
        self._field.launch(name, source.packed(arguments, binding), workers)

    def sweep(self, launches: Iterable[Arguments]) -> tuple[list[Tensor | None], Tensor]:
        field, total = self._field, None
        own_totals = self._like.new_empty(self.rows, field.storage.sizes["own_totals"])
        for arguments in launches:
            sums = self._like.new_empty(field.workers(arguments.row_count), field.sum_count)
            self.launch("sweep", arguments, own_totals=own_totals, sums=sums, **self._order(arguments))
            for part in sums.split(_MOST_WIDE_SUMS) if field.sum_count > _MOST_WIDE_SUMS else [sums]:
                total = part.sum(0) if total is None else total + part.sum(0)
        assert total is not None
        return field.epilogue.run(total, own_totals, self._kept), total[:2]

    def _order(self, arguments: Arguments) -> dict[str, Tensor]:
        """Lanes wait for the one with most steps, so rows that are dear to evaluate go together with their like."""
        if self._field.lanes == 1 or self._field.work < _WORTH_SORTING or arguments.counts is None:
            return {}
        counts = arguments.counts.narrow(0, arguments.first_row, arguments.row_count)
        return {"order": counts.argsort(descending=True, stable=True)}
