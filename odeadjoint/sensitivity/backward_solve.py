"""The backward solve of a continuous adjoint, with `y` integrated alongside or read from the forward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.host import Array, upload, where_rows
from odeadjoint.core.timeline import Segment
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.adjoint_equation import AdjointTolerances, Jumps, Window
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.quadrature import Quadrature
from odeadjoint.solvers.bodies import State
from odeadjoint.solvers.diagnosis import Diagnosis, FailureState
from odeadjoint.solvers.engine import Burst
from odeadjoint.solvers.loop import StepLoop
from odeadjoint.solvers.tape import Record, StepReport

_KEPT_WINDOW, _RECOMPUTED_WINDOW = 16, 2  # forward steps that the backward solve sees at a time
_JUMPS, _MOST_JUMP_BYTES = 7, 2**21  # outputs that one segment may pass, and the largest state for which it pays
_MAX_DRIFT = 3e-3  # of a backsolved `y`, relative to the stored one
_MAX_DRIFT_IN_TOLERANCES = 100.0
_FEWEST_STEPS = 8  # where a term may hide: no estimate can show one that lies between the nodes of a step


class Position(NamedTuple):
    """How far the backward solve has come."""

    time: Array  # local, per row
    pending: Array  # per row, how many outputs have not yet added their cotangent
    y: Tensor
    adjoint: Tensor
    integral: Any


def may_pass_outputs(problem: Problem, times: Array) -> bool:
    """Whether it pays to add the outputs' cotangents within the loop, rather than end a segment at each."""
    is_small = len(problem.y0) == 1 and problem.state_bytes <= _MOST_JUMP_BYTES
    return len(times) > 3 and is_small and problem.backward.step_times is None


class BackwardSolve:
    """One solve of the adjoint equation. `cotangent` is that of the sorted `times`, multiplied by `unit`."""

    def __init__(
        self,
        tape: BatchedTape,
        times: Array,
        cotangent: Tensor,
        unit: Tensor,
        failed: Array,
        quadrature: Quadrature,
    ) -> None:
        self._tape, self._problem, self._stepping = tape, tape.problem, tape.problem.backward
        self._times, self._cotangent, self._unit, self._quadrature = times, cotangent, unit, quadrature
        self._step_times = self._problem.step_times(self._stepping)
        is_fsal = quadrature.attempt.scheme.tableau._solution_stage is not None
        self._passes_outputs = may_pass_outputs(self._problem, times) and not is_fsal
        self._tolerances = AdjointTolerances(self._problem)
        self._loop = self._new_loop()
        self._repairs = self.steps = 0
        self._announced = self._redone_until = -np.inf  # on the backward clock: steps that the observer was told of
        timeline, y0 = self._problem.timeline, self._problem.y0
        # A failed row has no gradient, so it waits at the start, where its state is harmless.
        y = where_rows(failed, y0, tape.final_state)
        time, pending = np.where(failed, timeline.segments[0].start, timeline.end), np.full(len(y0), len(times))
        self.at = Position(time, pending, y, torch.zeros_like(y0), quadrature.zero())
        self._add_cotangents()

    def note(self) -> str:
        return f"y drifted backward, so {self._repairs} of its stretches were redone" if self._repairs else ""

    def interpolate(self) -> None:
        """Solve back to the start, reading `y` from the stages of the forward steps."""
        for start, stop, y in self._tape.recomputed(_RECOMPUTED_WINDOW):
            self._cross_recomputed(start, stop, y)
        stages = [x for block in self._tape.blocks for x in block.columns.stages[: block.length]]
        length = min(_KEPT_WINDOW, self._tape.window)
        for start in reversed(range(0, len(stages), length)):
            self._cross(start, stages[start : start + length], length)

    def backsolve(self) -> None:
        """Solve back to the start with `y` alongside. A stretch in which it drifts is redone by interpolation."""
        tape, checkpoints = self._tape, self._tape.checkpoints
        if checkpoints is None:  # there were no steps
            return
        for start, stop, stored in checkpoints.intervals(len(tape.reports)):
            before, checkpoint = self.at, (StepReport.of(tape.reports[start]).start_high, stored)
            goal, known = tape.landmarks.get(start, checkpoint)
            if not self._reaches(goal, known, stop - start):
                self.at, self._loop, self._repairs = before, self._new_loop(), self._repairs + 1
                self._redone_until = self._announced
                last = stop + (stop in tape.landmarks)
                for piece in checkpoints.subdivide(start, last, stored, _RECOMPUTED_WINDOW, tape.advance):
                    self._cross_recomputed(*piece)
                goal, known = checkpoint
            self.at = self.at._replace(y=where_rows(before.time >= goal, known, self.at.y))

    def _reaches(self, goal: Array, known: Tensor, forward_steps: int) -> bool:
        """Backsolve to the local time `goal`. Returns whether `y` then agrees with the state that is `known` there."""
        start = self.at.time
        if self._stepping.is_fixed and self._repairs:
            return False  # steps that have drifted once will not do better
        if not self._stepping.is_fixed:
            # An unstable backsolve shows as ever more steps long before it overflows.
            outputs = ((self._times >= goal) & (self._times <= start)).sum(axis=0).max()
            self._loop.allow(min(self._stepping.max_steps, 10 * (forward_steps + outputs) + 100))
        return self._travel(goal, None) and not self._drifted(known, start > goal)

    def _new_loop(self) -> StepLoop:
        # Output times and window ends cut steps short. That should not count against `max_steps`.
        cuts = self._times.size + len(self._tape.reports) * len(self._problem.timeline.segments)
        problem, stepping = self._problem, self._stepping
        steps = memory.steps_in_flight(problem.y0.device, 2 * problem.stage_bytes, bound=0)
        in_attempt = self._quadrature.in_attempt
        self._burst = Burst(memory.LONGEST_BLOCK if in_attempt else steps, Record(False, not in_attempt, False))
        limits = stepping._replace(max_steps=stepping.max_steps + cuts).limits(problem.timeline.span)
        if not stepping.is_fixed and self._tape.may_hide_fast_terms():
            longest = np.where(problem.timeline.span > 0, problem.timeline.span / _FEWEST_STEPS, 1)
            limits = limits._replace(longest_step=np.minimum(limits.longest_step, longest))
        return StepLoop(problem.plan, self._quadrature.attempt, limits, stepping.observer and self._observe)

    def _observe(self, t: Tensor, z: Tensor, size: Tensor) -> Callable[[bool], None]:
        """The observer's state is `y`, the adjoint, and the parameters' gradients by id, at the scale of the loss.

        It hears of each stretch once, also if that is redone.
        """
        assert self._stepping.observer is not None
        if (start := float(self._loop.state.clock.high)) + float(size) / 2 < self._redone_until:
            return lambda accepted: None
        self._announced = start + float(size)
        y, adjoint = z.chunk(2, dim=1)
        totals = self._quadrature.read(self._integral(self._loop.state)).totals
        pairs = zip(self._problem.field.parameters, totals, strict=True)
        gradients = {id(x): total / self._unit.to(x.device) for x, total in pairs}
        released = self._problem.field.guard.closure.released
        with released():
            conclude = self._stepping.observer(t, (y, adjoint / self._unit, gradients), size)
        return released()(conclude)

    def _drifted(self, stored: Tensor, moved: Array) -> bool:
        rtol, atol = self._problem.tolerances
        gap = self.at.y - stored
        parts = torch.stack([gap, stored, gap / torch.addcmul(atol, rtol, stored.abs())])
        drift, size, in_tolerances = torch.linalg.vector_norm(parts, dim=2).numpy(force=True)
        relative = (drift <= _MAX_DRIFT * size) | (in_tolerances <= 1)
        controlled = not (self._stepping.is_fixed or self._problem.forward.is_fixed)
        close = relative & (in_tolerances <= _MAX_DRIFT_IN_TOLERANCES) if controlled else relative
        return bool((moved & ~close).any())

    def _cross_recomputed(self, start: int, stop: int, y: Tensor) -> None:
        stages = []
        for index in range(start, stop):
            y, step_stages = self._tape.replay(index, y, "stages")
            stages.append(step_stages)
        self._cross(start, stages, _RECOMPUTED_WINDOW)

    def _cross(self, start: int, stages: list[Tensor], length: int) -> None:
        """Solve back through the forward steps from `start` that have these stages, padded to `length`."""
        padding = length - len(stages)
        reports = self._tape.reports[start : start + len(stages)]
        report = StepReport.of(np.stack(reports[:1] * padding + reports, axis=2))
        sizes = np.where(np.arange(length) < padding, 0, report.size)
        steps = np.stack(
            [report.start_high, report.start_low, sizes, sizes * self._problem.timeline.direction[:, None]]
        )
        window = Window(upload(steps, stages[0]), torch.stack(stages[:1] * padding + stages, dim=1))
        moving = self.at.time >= report.start_high[:, 0]
        if not self._travel(report.start_high[:, 0], window):
            raise self._failure()
        self.at = self.at._replace(y=where_rows(moving, stages[0][:, 0], self.at.y))

    def _travel(self, goal: Array, window: Window | None) -> bool:
        """Solve back to the local time `goal`, pausing at outputs and stops. Returns whether all rows got there."""
        quadrature = self._quadrature
        while (self.at.time > goal).any():
            segment = self._problem.timeline.segment_before(self.at.time)
            step_times, jumps = (
                self._take_outputs(np.maximum(goal, segment.start)) if self._passes_outputs else (None, None)
            )
            at, end = self.at, np.minimum(self.at.time, np.maximum.reduce([goal, segment.start, self._next_output()]))
            backward = Segment(segment.origin, -segment.direction, -at.time, -end, segment.earliest, segment.latest)
            z = torch.cat([at.y, at.adjoint], dim=1)
            step_times, sums = (
                step_times if jumps else self._step_times_in(backward),
                at.integral if quadrature.in_attempt else None,
            )
            self._loop.start(backward, z, self._tolerances.given(at.adjoint), window, step_times, jumps, sums)
            for block in self._loop.blocks(lambda: self._burst, -self._problem.timeline.segments[0].start):
                self.steps += block.length
                self.at = self.at._replace(integral=quadrature.add(self.at.integral, block))
            state = self._loop.state
            y, adjoint = state.y.chunk(2, dim=1)
            self.at = Position(end, at.pending, y, adjoint, self._integral(state))
            if self._loop.status.any():
                return False
            self._add_cotangents()
        return True

    def _integral(self, state: State) -> Any:
        return state.sums[0] if self._quadrature.in_attempt else self.at.integral

    def _take_outputs(self, stop: Array) -> tuple[Array, Jumps]:
        """Give the coming segment the next outputs before the local time `stop`, padded to a fixed count."""
        last = int(self.at.pending[0])
        times = np.append(self._times[max(last - _JUMPS - 1, 0) : last, 0][::-1], -np.inf)
        # The segment ends at the first that it does not take, and must have a length from each to the next.
        count = int(np.append((times[:-1] > np.maximum(times[1:], stop))[:_JUMPS], False).argmin())
        self.at = self.at._replace(pending=self.at.pending - count)
        order = upload(np.maximum(last - 1 - np.arange(_JUMPS + 1), 0), self._cotangent)
        step_times = np.where(np.arange(_JUMPS) < count, -np.resize(times, _JUMPS), np.inf)
        return step_times, Jumps(self._cotangent.flatten(1).index_select(0, order), self._tolerances.share)

    def _step_times_in(self, segment: Segment) -> Array | None:
        """On the backward clock, and without those that only rounding separates from an end."""
        if self._step_times is None:
            return None
        start, end, step_times = segment.start.min(), segment.end.max(), -self._step_times[::-1]
        margin = 4 * np.spacing(max(abs(start), abs(end)))
        return step_times[np.searchsorted(step_times, start + margin) : np.searchsorted(step_times, end - margin)]

    def _next_output(self) -> Array:
        pending = self.at.pending
        return np.where(pending > 0, self._times[pending - 1, np.arange(len(pending))], -np.inf)

    def _add_cotangents(self) -> None:
        """Add the cotangents of the outputs that have been reached."""
        while (due := self._next_output() >= self.at.time).any():
            index = np.maximum(self.at.pending - 1, 0)
            if (index == index[0]).all():
                jump = self._cotangent[int(index[0])]
            else:
                jump = self._cotangent.gather(0, upload(index, self.at.y)[None, :, None].expand(1, *self.at.y.shape))[0]
            adjoint = self.at.adjoint + (jump if due.all() else where_rows(due, jump, 0.0))
            self.at = self.at._replace(adjoint=adjoint, pending=self.at.pending - due)

    def _failure(self) -> Exception:
        problem, loop = self._problem, self._loop
        report = StepReport.of(loop.failures)
        failure_state = FailureState(
            loop.status, report, np.where(loop.status != 0, -report.end_high, self.at.time), self.at.y, loop.attempts
        )
        diagnosis = Diagnosis(problem.field, problem.timeline, failure_state, self._stepping.scheme)
        return self._stepping.reword(diagnosis.error(problem.y0, self._stepping.max_steps, backward=True))
