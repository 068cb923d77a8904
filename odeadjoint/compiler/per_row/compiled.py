"""One problem's kernels, and the work that PyTorch does before and after them."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from odeadjoint.compiler.per_row import source
from odeadjoint.compiler.per_row.arguments import Arguments
from odeadjoint.compiler.per_row.epilogue import Epilogue
from odeadjoint.compiler.per_row.instructions import RowProgram
from odeadjoint.compiler.per_row.storage import Storage
from odeadjoint.compiler.targets.target import Target
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.core.host import upload
from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.core.torch_private import joined
from odeadjoint.solvers.control import Scheme

_MOST_SUMS = 2**24  # in all workers together
_MOST_WIDE_SUMS = 512  # to add more at once, PyTorch takes twice their memory on a GPU
_WRITTEN = {  # by each kernel
    "solve": ("tape", "values", "final_state", "counters", "last_steps", "last_levels"),
    "sweep": ("y0_gradient", "cancellations", "own_totals", "sums"),
}
_STAGE_WORK = 64  # the solver's own operations for each evaluation
_WORTH_SORTING = 256  # operations in an evaluation


class FusedField:
    """What is shared by all solves whose `f` has the same trace."""

    def __init__(
        self,
        program: RowProgram,
        literals: list[Tensor],
        scheme: Scheme,
        target: Target,
        like: Tensor,
        approve: Callable[[str], None],
    ) -> None:
        """`approve` is shown the source before it is built, and may raise `CannotCompile`."""
        shape = target.shape(program, len(scheme.tableau.b))
        self.program, self.literals, self.storage = program, literals, Storage(program, reuses=shape.lanes > 1)
        self.expected_steps, self.like = 0, like.new_empty(0)
        self.epilogue = Epilogue(program, self.storage)
        self.sum_count = source.sum_count(self.storage)
        self.lanes, self.work = shape.lanes, program.work
        self.step_work = _STAGE_WORK if program.stepper is None else program.stepper.work
        self._most_workers = max(1, min(target.most_workers(shape), _MOST_SUMS // self.sum_count))
        approve(text := source.kernel_source(program, self.storage, scheme, like.dtype, shape))
        self.kernels = target.load(text, shape)
        self._most_rows = self.kernels.most_together() * self.lanes if program.geometry.shares_steps else math.inf
        self._require_room()
        shared, own = (self._places(array) for array in ("shared", "own"))
        self.shared_places = torch.from_numpy(shared[:, 0].copy()).to(like.device)
        self.own_places = torch.from_numpy(np.concatenate([own.ravel(), *self._table_layouts()])).to(like.device)
        self.numbers = [upload(np.array(program.numbers), like)] if program.numbers else []

    def for_rows(self, rows: int) -> "FusedField":
        """Return these kernels for another batch size. Nothing else in the program may depend on it."""
        twin = copy.copy(self)
        twin.program = self.program.for_rows(rows)
        twin.epilogue = Epilogue(twin.program, self.storage)
        twin._require_room()
        return twin

    def _require_room(self) -> None:
        if (rows := self.program.geometry.rows) > self._most_rows:
            raise CannotCompile(f"{rows:,} rows share their steps, and the kernels have room for {self._most_rows:,}")

    def workers(self, rows: int) -> int:
        return min(-(rows // -self.lanes), self._most_workers)

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the sources."""
        prologue = self.program.prologue
        return [prologue.metas[ref].shape for ref in prologue.outputs[: self.program.source_count] if ref is not None]

    @cached_property
    def _starts(self) -> np.ndarray:
        """Where each source starts once they are joined, and last where the numbers do."""
        return np.cumsum([0, *map(math.prod, self._shapes)])

    def _places(self, array: str) -> np.ndarray:
        """For each entry of `array`, where its first row lies in the joined sources, and the stride of its rows."""
        parts = [np.empty((0, 2), dtype=np.int64)]
        for tensor, offsets, stride in (self.program.sources[x] for x in self.storage.blocks_in(array)):
            parts.append(np.stack([self._starts[tensor] + offsets, np.full_like(offsets, stride)], axis=1))
        return np.concatenate(parts)

    def _table_layouts(self) -> list[np.ndarray]:
        return [np.array([self._starts[x], *self._shapes[x]], dtype=np.int64) for x in self.program.tables]


class BoundKernels:
    """The kernels of one solve. They hold a copy of the numbers that `f` reads."""

    def __init__(self, field: FusedField, constants: Sequence[Tensor]) -> None:
        program, like = field.program, field.like
        self._field, self._like, self.rows = field, like, program.geometry.rows
        self.shares_steps, self.stepper = program.geometry.shares_steps, program.stepper
        results = program.prologue.run([*constants, *field.literals])
        self._kept = [x.detach() for x in results[program.source_count :]]
        sources = [x if x.dtype == like.dtype else _cast(x, like.dtype) for x in results[: program.source_count]]
        sources += field.numbers
        data = joined(sources) if len(sources) > 1 else sources[0].flatten().clone() if sources else like
        shared = data.index_select(0, field.shared_places) if field.storage.sizes["shared"] else like
        self._inputs = data, shared, field.own_places

    def launch(self, name: Literal["solve", "sweep"], arguments: Arguments, **results: Any) -> None:
        allow_interrupt()
        field, together = self._field, self.shares_steps and name == "solve"
        workers = -(self.rows // -field.lanes) if together else field.workers(arguments.row_count)
        workspace = field.kernels.workspace(workers, self._like) if together else None
        segments, _, columns = arguments.segments.shape
        capacity = 0 if arguments.tape is None else arguments.tape.shape[0]
        sizes = columns, segments, arguments.outputs.shape[0], capacity, arguments.rtol.numel() > 1
        binding = source.Binding(self.rows, workers, *sizes, *self._inputs, workspace, **results)
        work = (
            field.expected_steps * (field.work + field.step_work) * -(arguments.row_count // -(workers * field.lanes))
        )
        if self._like.is_cpu or self._like.is_cuda:
            return field.kernels.launch(name, source.packed(arguments, binding), workers, together, work)
        with _on_the_host(_WRITTEN[name], arguments, binding) as copies:
            field.kernels.launch(name, source.packed(*copies), workers, together, work)

    def sweep(self, launches: Iterable[Arguments]) -> tuple[list[Tensor | None], Tensor]:
        field, total = self._field, None
        own_totals = self._like.new_empty(self.rows, field.storage.sizes["own_totals"])
        for arguments in launches:
            sums = self._like.new_empty(field.workers(arguments.row_count), field.sum_count)
            self.launch("sweep", arguments, own_totals=own_totals, sums=sums, **self._order(arguments))
            for part in sums.split(_MOST_WIDE_SUMS) if min(sums.shape) > _MOST_WIDE_SUMS else [sums]:
                total = part.sum(0) if total is None else total + part.sum(0)
        assert total is not None
        return field.epilogue.run(total, own_totals, self._kept), total[:2]

    def _order(self, arguments: Arguments) -> dict[str, Tensor]:
        """Lanes wait for the one with most steps, so rows that are dear to evaluate go together with their like."""
        if self._field.lanes == 1 or self.shares_steps or self._field.work < _WORTH_SORTING or arguments.counts is None:
            return {}
        counts = arguments.counts.narrow(0, arguments.first_row, arguments.row_count)
        return {"order": counts.argsort(descending=True, stable=True)}


@contextmanager
def _on_the_host(written: Sequence[str], *parts: Any) -> Iterator[list[Any]]:
    """Yield named tuples with their tensors copied to the CPU, and afterwards copy the `written` ones back."""
    copies = [type(part)(*(x.cpu() if isinstance(x, Tensor) else x for x in part)) for part in parts]
    yield copies
    for part, twin in zip(parts, copies, strict=True):
        for name in written:
            if (x := getattr(part, name, None)) is not None:
                x.copy_(getattr(twin, name))


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` in the working dtype. An integer that this may round becomes NaN, as it does in the kernels."""
    cast = x.to(dtype)
    if x.dtype not in (torch.int32, torch.int64):
        return cast
    return cast.masked_fill_(cast.abs() >= 2 / torch.finfo(dtype).eps, torch.nan)
