"""The step loop of an exported solve: `InitSegment` and `TryStep` in `while_loop` operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.api.exporting.graphs import while_loop
from odeadjoint.api.exporting.times import Times
from odeadjoint.core.errors import Status
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.sensitivity.problem import Stepping
from odeadjoint.solvers import dense
from odeadjoint.solvers.bodies import InitSegment, State, TryStep
from odeadjoint.solvers.segment import Forward, SegmentBounds, SegmentInputs
from odeadjoint.solvers.tape import RUNNING, StepReport

_SYSTEM = Forward(keep_activations=False)


class Progress(NamedTuple):
    """What the loops carry."""

    state: State
    values: Tensor | None  # (times, rows, width), if any output may lie between the ends
    attempts_left: Tensor
    evaluations: Tensor


class Outcome(NamedTuple):
    """What a solve gives."""

    values: Tensor  # (times, rows, width)
    status: Tensor  # (rows, 1), as are the next two
    steps: Tensor
    attempts: Tensor
    evaluations: Tensor

    @classmethod
    def blank(cls, y0: Tensor, times: Times) -> "Outcome":
        counts = y0.new_zeros(y0.shape[0], 1, dtype=torch.int64)
        return cls(y0.expand(times.outputs.shape[0], -1, -1), counts, counts, counts, counts.new_zeros(()))


@dataclass(frozen=True)
class ExportedLoop:
    field: Any
    stepping: Stepping
    times: Times
    tolerances: Tolerances
    known: Sequence[Tensor]  # the tensors whose dynamic sizes a step may use

    def run(self, y0: Tensor) -> Outcome:
        times, segments, calls = self.times.outputs[:, 0], self.times.segments, self.field.calls
        inputs = self._inputs(segments[0])
        state = InitSegment(self.stepping.scheme, _SYSTEM)(self.field, inputs, y0, None, None)[0]
        has_interior = not isinstance(times.shape[0], int) or times.shape[0] > 2
        counts = (y0.new_full((), x, dtype=torch.int64) for x in (self.stepping.max_steps, self.field.calls - calls))
        progress = Progress(state, y0.expand(times.shape[0], -1, -1) if has_interior else None, *counts)
        progress = self._through_segment(inputs, progress) if segments.shape[0] == 1 else self._through_all(progress)
        state, values = progress.state, y0 if progress.values is None else progress.values
        status, steps, attempts = (x.long() for x in (state.status, state.steps, state.attempts))
        return Outcome(torch.where(times >= times[-1], state.y, values), status, steps, attempts, progress.evaluations)

    def _inputs(self, segment: Tensor) -> SegmentInputs:
        bounds, times = SegmentBounds(*segment.unbind()), self.times.step_times
        if times is not None:
            times = torch.cat([times[None], bounds.end], dim=1)  # so that the last one is infinity
            times = times.where((times > bounds.start) & (times < bounds.end), torch.inf).sort(dim=1).values
        return SegmentInputs(bounds, self.tolerances, None, times)

    def _through_all(self, progress: Progress) -> Progress:
        """One loop over the segments, so that the program does not grow with the stops."""

        def next_segment(carried: tuple[Tensor, Progress]) -> tuple[Tensor, Progress]:
            (left, progress), calls = carried, self.field.calls
            inputs = self._inputs(segments.index_select(0, (segments.shape[0] - left)[None])[0])
            start = InitSegment(self.stepping.scheme, _SYSTEM)
            state = start(self.field, inputs, progress.state.y, progress.state, None)[0]
            progress = progress._replace(state=state, evaluations=progress.evaluations + (self.field.calls - calls))
            return left - 1, self._through_segment(inputs, progress)

        segments, status = self.times.segments, torch.zeros_like(progress.state.status)
        start = status.new_full((), segments.shape[0], dtype=torch.int64), _with_status(progress, status)
        return while_loop(lambda carried: carried[0] > 0, next_segment, start, self.known)[1]

    def _through_segment(self, inputs: SegmentInputs, progress: Progress) -> Progress:
        progress = while_loop(_is_running, lambda x: self._attempt(inputs, x), progress, self.known)
        status = progress.state.status
        return _with_status(progress, status.masked_fill(status == RUNNING, int(Status.MAX_STEPS)))

    def _attempt(self, inputs: SegmentInputs, progress: Progress) -> Progress:
        before, values, calls = progress.state, progress.values, self.field.calls
        state, report, slopes = _TryStep(self.stepping.scheme, _SYSTEM, gives_stages=False).with_slopes(
            self.field, inputs, before
        )
        if values is not None:
            values = self._filled(values, report, torch.stack([before.y, *slopes]), inputs.bounds.direction)
        return Progress(state, values, progress.attempts_left - 1, progress.evaluations + (self.field.calls - calls))

    def _filled(self, values: Tensor, report: StepReport, stages: Tensor, direction: Tensor) -> Tensor:
        """`values` with the outputs that lie in this step. `stages` has shape (1 + stages, rows, width)."""
        high, low = self.times.outputs.unbind(1)
        is_inside = (high > report.start_high) & (high <= report.end_high) & (report.size > 0)
        fraction = (((high - report.start_high) + (low - report.start_low)) / report.size).clamp(0, 1)
        dt = (report.size * direction).expand_as(fraction)
        tableau = self.stepping.output_tableau or self.stepping.scheme.tableau
        weights = dense.weights(tableau, fraction.reshape(-1, 1), dt.reshape(-1, 1))
        weights = weights.view(*fraction.shape[:2], -1, 1).transpose(1, 2)
        return torch.where(is_inside, dense.interpolate(stages[None], weights), values)


class _TryStep(TryStep):
    def with_slopes(self, field: Any, inputs: SegmentInputs, state: State) -> tuple[State, StepReport, list[Tensor]]:
        """As a call, but with the slopes as they are. Stacking them for the tape would fix the number of rows."""
        aim = self.aim(inputs, state)
        step, trial, error = self._attempt(field, inputs, state, aim)
        return *self._conclude(state, aim, step, trial, error)[:2], trial.slopes


def _is_running(progress: Progress) -> Tensor:
    return (progress.state.status == RUNNING).any() & (progress.attempts_left > 0)


def _with_status(progress: Progress, status: Tensor) -> Progress:
    return progress._replace(state=progress.state._replace(status=status))
