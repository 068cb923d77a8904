"""The forward pass of a batched plan, with the host at hand between bursts of steps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.host import Array, upload
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.interfaces import OnStep
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.rows import ErrorTally, batch_size
from odeadjoint.sensitivity.stiffness_watch import StiffnessWatch
from odeadjoint.sensitivity.tape import Outcomes
from odeadjoint.solvers.diagnosis import FailureState
from odeadjoint.solvers.engine import Burst
from odeadjoint.solvers.events import Crossing, EventSearch
from odeadjoint.solvers.hybrid_step import try_step
from odeadjoint.solvers.loop import StepLoop
from odeadjoint.solvers.segment import Forward
from odeadjoint.solvers.switched import switching_of
from odeadjoint.solvers.tape import Block, Opening, StepReport


class ForwardPass:
    """Runs the segments in turn. Between bursts the host grows the tape, seeks events and reports progress."""

    def __init__(self, problem: Problem, on_step: OnStep) -> None:
        self._problem, self._on_step, stepping = problem, on_step, problem.forward
        self._tape = tape = BatchedTape(problem, problem.storage())
        self._values = tape.outputs.blank()
        self._needs_stages = problem.keeps_stages or problem.searched_event is not None or tape.wanted.stages
        gives_stages = self._needs_stages or tape.outputs.has_interior
        scheme, self._tally = stepping.scheme, None
        if problem.plan.name == "eager" and scheme.control and batch_size(problem):
            self._tally = ErrorTally(problem.y0)
            scheme = scheme._replace(control=scheme.control._replace(squared_norm=self._tally))
        body = try_step(scheme, Forward(tape.wanted.residuals), gives_stages)
        self._loop = StepLoop(
            problem.plan, body, stepping.limits(problem.timeline.span * problem.step_share), stepping.observer
        )

    def run(self) -> BatchedTape:
        problem, tape, loop = self._problem, self._tape, self._loop
        event = problem.searched_event
        search = event and EventSearch(event, problem.output_tableau, problem.timeline, problem.y0)
        watch = problem.forward.patience and StiffnessWatch(problem, loop, problem.forward.patience)
        reached = problem.timeline.end.copy()
        for block in self._blocks():
            report, stages = block.reports[-1], block.columns.stages
            if problem.keeps_stages:
                tape.dense_stages += list(stages[: block.length])
            tape.add(block)
            if search and (ended := search.examine(report, stages[0], loop.y)).any():
                loop.halt(ended)
                reached[ended] = StepReport.of(report).end_high[ended]
            if watch:
                watch.look()
            if self._on_step:
                self._on_step(StepReport.of(report).end_high)
            del block, stages
        problem.plan.confirm()
        tape.values, tape.final_state = self._values, loop.y.clone()
        tape.outputs.finish(tape.values, tape.final_state)
        if problem.forward.scheme.roles.has_map:
            tape.last_levels = switching_of(loop.state).levels.detach().clone()
        if search:
            self._stop_at(search.conclude(tape.final_state), reached)
        if self._tally:
            tape.is_lopsided = self._tally.is_lopsided(problem.field.function.layout, batch_size(problem))
        if tape.storage.has_landmarks:
            self._find_landmarks()
        steps, attempts = loop.latest.steps.astype(int), loop.latest.attempts.astype(int)
        failure_state = partial(_failure_state, loop, tape.problem.timeline.end, tape.final_state)
        tape.outcomes = Outcomes(loop.status, steps, attempts - steps, failure_state)
        return tape

    def _blocks(self) -> Iterator[Block]:
        problem, loop, segments = self._problem, self._loop, self._problem.timeline.segments
        all_times = problem.step_times(problem.forward)
        # An event may come at any time, so no pace is too slow for the interval.
        may_stop = problem.searched_event or problem.forward.scheme.roles.may_stop
        goal = np.full(len(problem.y0), -np.inf) if may_stop else problem.timeline.outputs[-1]
        for number, segment in enumerate(segments):
            if number and loop.is_over:
                return
            step_times = all_times
            if all_times is not None and len(segments) > 1:
                step_times = all_times[(all_times > segment.start[0]) & (all_times < segment.end[0])]
            y, data = (
                loop.y if number else problem.y0,
                problem.drive and problem.drive.block(number),
            )
            repeats = problem.own_storage is None
            opening: Opening | None = Opening(
                y, loop.start(segment, y, problem.tolerances, data, step_times, repeats=repeats)
            )
            inputs = problem.plan.unpack(loop.inputs)._replace(data=None) if problem.drive else loop.inputs
            del y, data
            for block in loop.blocks(self._next_burst, goal):
                block.inputs, block.opening, opening = inputs, opening, None
                yield block
                del block

    def _next_burst(self) -> Burst:
        problem, tape = self._problem, self._tape
        is_watched = problem.searched_event or (self._on_step and not problem.plan.is_asynchronous)
        steps = 1 if is_watched else tape.window if self._needs_stages else tape.room
        return Burst(steps, tape.wanted._replace(stages=self._needs_stages), tape.outputs, self._values, tape.window)

    def _stop_at(self, crossing: Crossing, reached: Array) -> None:
        """Make the states at the events one more output. Outputs after them are still to be replaced."""
        tape = self._tape
        later = upload((tape.outputs.times > crossing.time)[:, :, None], tape.values)
        tape.values = torch.cat([torch.where(later, crossing.y, tape.values), crossing.y[None]])
        tape.problem = replace(tape.problem, timeline=tape.problem.timeline.until(crossing.time, reached))
        tape.crossing, tape.outputs = crossing, tape.problem.main_outputs()

    def _find_landmarks(self) -> None:
        """A backsolve pauses at outputs anyway, so checking `y` there saves it a step for each checkpoint."""
        tape = self._tape
        times = tape.problem.timeline.rounded(tape.outputs.times)
        for step, _ in tape.checkpoints.states[1:] if tape.checkpoints else ():
            report = StepReport.of(tape.reports[step])
            if len(inside := np.flatnonzero((times > report.start_high) & (times < report.end_high))):
                tape.landmarks[step] = times[inside[0]], tape.values[inside[0]].clone()


def _failure_state(loop: StepLoop, end: Array, y: Tensor) -> FailureState:
    report = StepReport.of(loop.failures)
    times, released = np.where(loop.status != 0, report.end_high, end), loop.failures[len(report) : len(report) + 1]
    return FailureState(loop.status, report, times, y, loop.attempts, *released)
