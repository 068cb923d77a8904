"""The plan that compiles a whole solve into one kernel, and its gradient into another."""

import copy
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.compiler.operators import needs_no_library
from odeadjoint.compiler.per_row.compiled import BoundKernels, FusedField
from odeadjoint.compiler.per_row.instructions import RowProgram
from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.field_trace import FieldTrace
from odeadjoint.compiler.tracing.program import Program
from odeadjoint.compiler.tracing.traced_field import TracedField
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import Array
from odeadjoint.core.vector_field import Usage
from odeadjoint.plans.eager import HostLoops, in_place_of_compiled
from odeadjoint.plans.fused_tape import FusedTape
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.finer_steps import Level, retake
from odeadjoint.sensitivity.interfaces import Gradients, OnStep, Plan
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.tape import Outcomes
from odeadjoint.solvers.diagnosis import FailureState
from odeadjoint.solvers.outputs import Outputs
from odeadjoint.solvers.tape import Counters, StepReport

_FEWEST_RECORDS = 32
_ROW = Counters(*range(len(Counters._fields)))  # in the table of counters


class FusedKernels:
    """A traced `f` with its kernels."""

    graphs: Graphs | None = None

    def __init__(
        self,
        field: FusedField,
        trace: FieldTrace,
        other_time: Tensor,
        activation_bytes: int,
        is_asynchronous: bool,
        check_size: Callable[[RowProgram], None] | None,
    ) -> None:
        self.field, self.activation_bytes, self.is_asynchronous = field, activation_bytes, is_asynchronous
        self.traced: tuple[Program, list[Tensor]] | None = trace.verified_program(other_time)  # unless it was resized
        self.parameters, self._check_size, self._operators = trace.parameters, check_size, trace.shapeless_signature()
        self.has_second = trace.has_second
        around = [*field.program.prologue.ops, *field.program.epilogue.ops]
        is_plain = all(op.name != "as_strided" if op.is_view else needs_no_library(op.name) for op in around)
        self.can_be_recorded = is_plain and all(x.device == field.like.device for x in field.literals)

    def plan(self, constants: list[Tensor], field: EagerField, check: Callable[[], None] | None) -> "FusedPlan":
        return FusedPlan(self, constants, field, check)

    def differs_only_in_rows(self, other: Any) -> bool:
        is_alike = isinstance(other, FusedKernels) and self._operators == other._operators
        is_alike = is_alike and self.field.lanes == other.field.lanes
        is_alike = is_alike and self.field.program.geometry.rows != other.field.program.geometry.rows
        is_alike = is_alike and self.field.program.differs_only_in_rows(other.field.program)
        return is_alike and all(map(torch.equal, self.field.literals, other.field.literals))

    def for_rows(self, rows: int) -> "FusedKernels":
        twin = copy.copy(self)
        twin.field, twin.traced = self.field.for_rows(rows), None
        twin.activation_bytes = self.activation_bytes * rows // self.field.program.geometry.rows
        if self._check_size:
            self._check_size(twin.field.program)
        return twin


class _FieldOnTheHost(TracedField):
    """A trace that the host runs, so that it can leave out masked work."""

    def skips(self, finished: Tensor) -> bool:
        return bool(finished.all())


class _TracedPlan(HostLoops):
    """Runs the trace of `f` one operator at a time, or `f` itself if this batch size has no trace."""

    def __init__(self, compiled: FusedKernels, constants: list[Tensor], field: EagerField) -> None:
        self._compiled, self._constants, self._field = compiled, constants, field
        self.differentiable, self.activation_bytes = bool(compiled.field.program.backward), compiled.activation_bytes

    @cached_property
    def _f(self) -> Any:
        if self._compiled.traced is None:
            return self._field
        (program, literals), constants = self._compiled.traced, [x.detach() for x in self._constants]
        like = self._compiled.field.like
        f = _FieldOnTheHost(
            program, [*constants, *literals], self._compiled.parameters, like.device, self._compiled.has_second
        )
        f.usage = self._field.usage
        return f

    def eager(self) -> Plan | None:
        return in_place_of_compiled(self._field)


class FusedPlan(_TracedPlan):
    """Kernels take all steps. What else needs `f`, such as the gradient of a time, runs its trace."""

    name = "fused"

    def __init__(
        self, compiled: FusedKernels, constants: list[Tensor], field: EagerField, check: Callable[[], None] | None
    ) -> None:
        super().__init__(compiled, constants, field)
        self._check, self.is_asynchronous = check, compiled.is_asynchronous
        self._kernels = BoundKernels(compiled.field, constants)
        self._step_times: Tensor | None = None  # as in `Arguments`

    def confirm(self) -> None:
        check, self._check = self._check, None
        if check:
            check()

    def forward(self, problem: Problem, on_step: OnStep = None) -> Any:
        assert problem.forward.scheme.slots == self._compiled.field.program.slots  # or records would be too short
        tape = FusedTape(
            problem, self._kernels, _TracedPlan(self._compiled, self._constants, self._field), self._step_times
        )
        rows, y0 = self._kernels.rows, problem.y0
        if problem.needs_tape and self.differentiable and (steps := self._capacity(tape)):
            tape.records = y0.new_empty(steps, rows, tape.record_size)
        tape.values, tape.final_state = y0.new_empty(tape.arguments.outputs.shape[:1] + y0.shape), torch.empty_like(y0)
        tape.counters, last_steps = y0.new_empty(len(_ROW), rows, dtype=torch.int64), y0.new_empty(3, rows)
        if problem.forward.scheme.roles.has_map:
            tape.last_levels = y0.new_empty(rows, problem.forward.scheme.slots)
        arguments = tape.arguments._replace(
            last_levels=tape.last_levels,
            tape=tape.records,
            values=tape.values,
            final_state=tape.final_state,
            counters=tape.counters,
            last_steps=last_steps,
            must_record=bool(problem.no_wait) and tape.records is not None,
        )
        self._kernels.launch("solve", arguments)
        tape.counts = tape.counters[_ROW.recorded]
        if problem.no_wait:
            problem.field.usage.slopes += (at_the_start := tape.evaluations(0))
            problem.field.usage.per_attempt = tape.evaluations(1) - at_the_start
            return tape
        largest = tape.counters.amax(dim=1)
        self.confirm()
        tape.most = most = Counters(*largest.tolist())
        if problem.own_storage is None:
            self._compiled.field.expected_steps = most.recorded
        if tape.records is not None and len(tape.records) < most.recorded:
            tape.records = None
        problem.field.usage.slopes += tape.evaluations(most.attempts) + most.evaluations
        if on_step:
            on_step(problem.timeline.end)
        tape.outcomes = _outcomes(tape, last_steps)
        return tape

    def replay(self, tape: Any, pieces: Array, failed: Array) -> Any:
        """The kernels solve again, and must end a step where each piece ends. If they fail, the trace takes over."""
        if isinstance(tape, FusedTape):
            plan, count = copy.copy(self), int(pieces.sum())
            plan._step_times = tape.step_times(pieces)
            finer = retake(tape, Level(), failed, max_steps=4 * count + tape.most.attempts, plan=plan)
            if not finer.fails_beyond(failed):
                return finer
        steps = tape.batched()
        return steps.problem.plan.replay(steps, pieces, failed)

    def _capacity(self, tape: FusedTape) -> int:
        """The length of the tape, or zero if it would not fit. Round numbers let the allocator reuse its blocks."""
        problem, rows = tape.problem, self._kernels.rows
        stepping, timeline = problem.forward, problem.timeline
        if no_wait := problem.no_wait:
            is_tight = no_wait.most_steps is None
            return (
                memory.with_headroom(no_wait.expected_steps)
                if is_tight
                else memory.spare_steps(no_wait.most_steps or 0, tape.step_bytes)
            )
        expected = self._compiled.field.expected_steps * (3 if problem.own_storage else 1) + 1 / problem.step_share
        expected = expected if self._step_times is None else len(self._step_times)
        steps = max(_FEWEST_RECORDS, 8 * math.ceil(1.25 * expected / 8))
        if stepping.is_fixed and not stepping.scheme.slots:
            steps = math.ceil(min(timeline.longest_span / stepping.longest_step, stepping.max_steps))
            steps += len(timeline.segments)
        return steps if tape.fitting_rows(steps) >= rows else 0

    def backward(
        self, tape: Any, outputs: Outputs, cotangent: Tensor, measures: bool = False, in_phase: bool = False
    ) -> Gradients:
        problem, y0_gradient = tape.problem, torch.empty_like(tape.problem.y0)
        cancellations = y0_gradient.new_empty(self._kernels.rows) if problem.is_stiff else None
        given = {
            "cotangent": cotangent,
            "in_phase": in_phase,
            "y0_gradient": y0_gradient,
            "cancellations": cancellations,
        }
        found, h_lambda = self._kernels.sweep(x._replace(**given) for x in tape.launches())
        h_lambda = h_lambda if cancellations is None else cancellations.amax().expand(2)
        count = tape.evaluations(0 if problem.no_wait else tape.step_count, is_forward=False)
        problem.field.usage.add(Usage(linearizations=count, vjps=count))
        problem.field.usage.per_step = tape.evaluations(1, is_forward=False) - tape.evaluations(0, is_forward=False)
        pairs = zip(found, problem.field.parameters, strict=True)
        return Gradients(y0_gradient, [torch.zeros_like(x) if grad is None else grad for grad, x in pairs], h_lambda)


def _outcomes(tape: FusedTape, last_steps: Tensor) -> Outcomes:
    problem, rows, most, counters, y = tape.problem, slice(None), tape.most, tape.counters, tape.final_state
    status: Array = np.zeros(1, dtype=int)  # for all rows, which saves the host a look at each
    if most.status:
        status, (reached, sizes, released) = counters[_ROW.status].numpy(force=True), last_steps.numpy(force=True)
    if most.status and len(status) > len(problem.y0):
        # Trajectories that are one row of the state share the status of the first to fail.
        first = int(np.argmin(np.where(status != 0, reached, np.inf)))
        rows, tape.counts = slice(first, first + 1), torch.zeros_like(tape.counts)
        tape.last_levels = None if tape.last_levels is None else tape.last_levels[rows]

    def failure_state() -> FailureState:
        report = StepReport(*[0 * sizes[rows]] * len(StepReport._fields))._replace(next_size=sizes[rows])
        return FailureState(status[rows], report, reached[rows].astype(float), y, most.attempts, released[rows])

    if not problem.field.function.layout.per_sample and not most.status:  # which needs no further wait
        return Outcomes(status, np.array([most.steps]), np.array([most.rejected]), failure_state)
    return Outcomes(status[rows], counters[_ROW.steps, rows], counters[_ROW.rejected, rows], failure_state)
