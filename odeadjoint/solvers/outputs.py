"""The states at the output times. Steps never aim at them: many are interpolated in one operation."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.host import Array, upload, where_rows
from odeadjoint.core.timeline import OutputMarks, Timeline, TimeTables
from odeadjoint.solvers import dense
from odeadjoint.solvers.tableau import Tableau
from odeadjoint.solvers.tape import StepReport

_FEW_OUTPUTS = 1024
_BLOCK = 2**18  # outputs that the host works on at once
_FEW_WEIGHTS = 2**23


class Steps(NamedTuple):
    """All accepted steps of a solve."""

    reports: list[Array]
    stages: list[Tensor]
    first_state: Tensor
    last_state: Tensor


class _Part(NamedTuple):
    """The outputs of a batch that is yet to be made: their places, flattened over (time, row), and their steps."""

    report: StepReport
    place: Array
    step: Array


class _Batch(NamedTuple):
    """Outputs that lie in a few steps. The tensors have one entry for each pair of a time and a row."""

    steps: Array
    source: Tensor  # index into the steps' stages, stacked and flattened over (step, row)
    target: Tensor  # index into the outputs, flattened over (time, row)
    weights: Tensor
    transposed_weights: Tensor


class Outputs:
    """Maps steps to the local `times`, of shape (count, rows), and cotangents back to steps."""

    def __init__(self, tableau: Tableau, times: Array, timeline: Timeline, y0: Tensor) -> None:
        self.times = times
        self.tableau, self._timeline, self._direction, self._y0 = tableau, timeline, timeline.direction, y0
        self.is_right_continuous = timeline.is_right_continuous
        self._stage_shape = (len(y0), 1 + len(tableau.b), y0.shape[1])
        # Temporaries stay in the cache on a CPU. On a GPU, the number of launches matters more.
        elements = 2**19 if y0.device.type == "cpu" else 2**24
        self._batch_size = max(1, elements // max(1, self._stage_shape[1] * self._stage_shape[2]))
        self._planned: tuple[Array, int, Sequence[_Batch | _Part]] | None = None

    @cached_property
    def _marks(self) -> OutputMarks:
        """Made on demand, because kernels that find the outputs themselves never ask."""
        timeline = self._timeline
        return timeline.marks if self.times is timeline.outputs else timeline.mark(self.times)

    @property
    def has_interior(self) -> bool:
        return self._marks.has_interior

    @cached_property
    def tables(self) -> TimeTables:
        """The times for a kernel, which needs them sorted."""
        tables = self._timeline.tables(self._y0)
        if self.times is self._timeline.outputs:
            return tables
        return tables._replace(outputs=upload(self._timeline.two_floats(self.times), self._y0))

    def in_order(self, cotangent: Tensor) -> tuple["Outputs", Tensor]:
        """These outputs and their cotangent, with each row's times sorted. Only a dense solution's may not be."""
        if self.times is self._timeline.outputs or not (np.diff(self.times, axis=0) < 0).any():
            return self, cotangent
        order = np.argsort(self.times, axis=0)
        outputs = Outputs(self.tableau, np.take_along_axis(self.times, order, axis=0), self._timeline, self._y0)
        return outputs, cotangent.gather(0, upload(order, cotangent)[:, :, None].expand_as(cotangent))

    def blank(self) -> Tensor:
        """Room for the result. Times that no step covers, such as the start, keep the initial state."""
        return self._y0.expand(len(self.times), *self._y0.shape).clone(memory_format=torch.contiguous_format)

    def fill(self, values: Tensor, reports: Sequence[Array], stages: Sequence[Tensor]) -> None:
        """Write the outputs that lie in these consecutive steps to `values`."""
        for batch in map(self._made, self._batches(reports)):
            used = [stages[index] for index in batch.steps]
            tape = torch.cat(used) if len(used) > 1 else used[0]
            states = dense.interpolate(tape.index_select(0, batch.source), batch.weights)
            values.flatten(0, 1).index_put_((batch.target,), states)  # `index_copy_` is quadratic on MPS

    def finish(self, values: Tensor, final_state: Tensor) -> None:
        """Write the outputs at the end of the interval to `values`."""
        for index, mask in self._marks.last:
            values[index] = final_state if mask is None else where_rows(mask, final_state, values[index])

    def gather(self, steps: Steps, lift: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """All outputs, with no operation in place. `lift` brings a (..., rows, k) tensor to the steps' shape."""

        def lifted(array: Array) -> Tensor:
            return lift(upload(array if array.ndim == 3 else array[:, :, None], self._y0))

        ends = torch.where(lifted(self._marks.at_end), steps.last_state, steps.first_state)
        if not (steps.reports and self.has_interior):
            return ends
        report = StepReport.of(np.stack(steps.reports, axis=1))
        parts, rows = [], torch.arange(ends.shape[1], device=ends.device)
        for part in self._blocks(min(self._batch_size, _BLOCK)):
            index, covered, weights = self._tables(report, part)
            used, slot = np.unique(index, return_inverse=True)
            sources = lifted(slot.reshape(index.shape))[:, :, 0] * len(rows) + rows
            stages = torch.cat([steps.stages[step] for step in used]).index_select(0, sources.flatten())
            states = dense.interpolate(stages, lifted(weights).flatten(0, 1)[:, :, None])
            parts.append(torch.where(lifted(covered), states.view(ends[part].shape), ends[part]))
        return torch.cat(parts)

    def _blocks(self, outputs: int) -> list[slice]:
        """Runs of times with about this many outputs."""
        count = max(1, outputs // len(self._direction))
        return [slice(start, start + count) for start in range(0, len(self.times), count)]

    def _tables(self, report: StepReport, block: slice) -> tuple[Array, Array, Array]:
        """For each time of the block and each row: its step, whether it has one, and the weights of its stages."""
        (place, step), shape = self._locate(report, block), self.times[block].shape
        index, covered = np.zeros(shape, dtype=np.int64), np.zeros(shape, dtype=bool)
        weights, own = np.zeros((*shape, len(self.tableau.b))), np.divmod(place - block.start * shape[1], shape[1])
        index[own], covered[own] = step, True
        weights[own] = dense.weights(self.tableau, *self._positions(report, place, step))[:, :, 0]
        return index, covered, weights

    def end_cotangents(self, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        """What the outputs at the two ends send to the first and to the last state."""

        def total(edge: list[tuple[int, Array | None]]) -> Tensor:
            parts = [cotangent[i] if mask is None else where_rows(mask, cotangent[i], 0.0) for i, mask in edge]
            return sum(parts[1:], parts[0]) if parts else torch.zeros_like(self._y0)

        return total(self._marks.first), total(self._marks.last)

    def seeds(self, cotangent: Tensor, reports: Sequence[Array]) -> Iterator[Tensor | None]:
        """The cotangent of each step's stages, from the last step to the first. None stands for zeros."""
        flat, index = cotangent.flatten(0, 1), len(reports) - 1
        unfinished = None
        for batch in map(self._made, reversed(self._batches(reports))):
            parts = batch.transposed_weights * flat.index_select(0, batch.target)[:, None]
            sums = flat.new_zeros(len(batch.steps), *self._stage_shape)
            sums.flatten(0, 1).index_add_(0, batch.source, parts)
            del parts
            for step, seed in zip(batch.steps[::-1], sums.unbind()[::-1], strict=True):
                while index > step:
                    yield unfinished
                    index, unfinished = index - 1, None
                # The next batch may hold more outputs of the same step.
                unfinished = seed if unfinished is None else unfinished + seed
        while index >= 0:
            yield unfinished
            index, unfinished = index - 1, None

    def _batches(self, reports: Sequence[Array]) -> Sequence[_Batch | _Part]:
        """If the forward pass filled all of its steps at once, the backward pass reuses its batches."""
        if not reports or not self.has_interior:
            return []
        if self._planned is None or self._planned[0] is not reports[0] or self._planned[1] != len(reports):
            self._planned = reports[0], len(reports), self._plan(StepReport.of(np.array(reports).swapaxes(0, 1)))
        return self._planned[2]

    def _plan(self, report: StepReport) -> Sequence[_Batch | _Part]:
        place, step = map(np.concatenate, zip(*(self._locate(report, x) for x in self._blocks(_BLOCK)), strict=True))
        if (step[1:] < step[:-1]).any():
            order = np.argsort(step, kind="stable")
            place, step = place[order], step[order]
        parts = [_Part(report, place[x], step[x]) for x in self._cut(step, len(self._direction))]
        # An output's weights are many times its size if the state is narrow. Then they are not kept.
        _, stages, width = self._stage_shape
        return list(map(self._made, parts)) if stages <= width or len(step) * stages <= _FEW_WEIGHTS else parts

    def _made(self, part: _Batch | _Part) -> _Batch:
        if isinstance(part, _Batch):
            return part
        report, place, step = part
        steps, rows = np.flatnonzero(np.bincount(step)), len(self._direction)
        source, target = upload(np.array([steps.searchsorted(step) * rows + place % rows, place]), self._y0).unbind()
        return _Batch(steps, source, target, *self._weights(self._positions(report, place, step)))

    def _positions(self, report: StepReport, place: Array, step: Array) -> Array:
        """The outputs' fractions of their steps, stacked with the signed sizes of those."""
        time, row = np.divmod(place, len(self._direction))
        size = report.size[step, row]
        elapsed = (self.times[time, row] - report.start_high[step, row]) - report.start_low[step, row]
        return np.array([(elapsed / size).clip(0, 1), size * self._direction[row]])[:, :, None]

    def _weights(self, numbers: Array) -> Sequence[Tensor]:
        """The weights and their transpose, from the stacked fractions and signed step sizes."""
        if numbers.shape[1] > _FEW_OUTPUTS:
            on_device = dense.weights(self.tableau, *upload(numbers, self._y0).unbind())
            return on_device, dense.transposed_weights(on_device)
        weights = dense.weights(self.tableau, numbers[0], numbers[1])
        both = upload(np.concatenate([weights, dense.transposed_weights(weights)], axis=1), self._y0)
        return both[:, : weights.shape[1]], both[:, weights.shape[1] :]

    def _locate(self, report: StepReport, block: slice) -> tuple[Array, Array]:
        """The outputs of the block that lie in these steps: their places, flattened over (time, row), and steps."""
        times = self._marks.rounded[block]
        reaches = np.greater if self.is_right_continuous else np.greater_equal
        is_inside = ~reaches(report.start_high[0], times) & reaches(report.end_high[-1], times)
        time, row = np.nonzero(self._marks.between[block] & is_inside)
        step = _first_reaching(report.end_high, row, times[time, row], reaches)
        # A failed row's clock is moved on from segment to segment, past times that no step of it covers.
        covered = report.size[step, row] > 0
        return ((block.start + time) * times.shape[1] + row)[covered], step[covered].astype(np.int32)

    def _cut(self, step: Array, rows: int) -> list[slice]:
        """Slices with a bounded number of outputs, in a bounded number of steps."""
        parts, start = [], 0
        while start < len(step):
            beyond = np.int32(int(step[start]) + max(1, self._batch_size // rows))  # in the dtype of `step`: no copy
            stop = min(start + max(self._batch_size, rows), int(np.searchsorted(step, beyond)))
            parts.append(slice(start, stop))
            start = stop
        return parts


class DeviceOutputs(Outputs):
    """The outputs of a solve whose times only the device knows."""

    def __init__(self, tableau: Tableau, timeline: Timeline, y0: Tensor, tables: TimeTables) -> None:
        super().__init__(tableau, timeline.outputs, timeline, y0)
        self.times = np.empty(len(tables.outputs))
        self.tables = tables

    @property
    def has_interior(self) -> bool:
        return len(self.times) > 2 - self.is_right_continuous

    @cached_property
    def _ends(self) -> tuple[Tensor, Tensor]:
        """Masks of shape (times, columns, 1), for the outputs at the start and at the end."""
        times = self.tables.outputs[:, 0, :, None]
        at_start = times < times[0] if self.is_right_continuous else times <= times[0]
        return at_start, (times >= times[-1]) > at_start

    def in_order(self, cotangent: Tensor) -> tuple[Outputs, Tensor]:
        return self, cotangent

    def finish(self, values: Tensor, final_state: Tensor) -> None:
        torch.where(self._ends[1], final_state, values, out=values)

    def end_cotangents(self, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        first, last = (cotangent.where(mask, 0.0).sum(dim=0) for mask in self._ends)
        return first, last


def _first_reaching(ends: Array, row: Array, times: Array, reaches: np.ufunc) -> Array:
    """For each time, the first step in its `row` whose end `reaches` it."""
    if ends.shape[1] == 1:
        return ends[:, 0].searchsorted(times, side="right" if reaches is np.greater else "left")
    low, high = np.zeros_like(row), np.full_like(row, len(ends) - 1)
    for _ in range((len(ends) - 1).bit_length()):
        middle = (low + high) // 2
        reached = reaches(ends[middle, row], times)
        low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
    return low
