"""The bodies of the step loop: starting a segment, trying a step, and replaying an accepted one."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.errors import Status
from odeadjoint.core.switches.roles import Role
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.core.vector_field import StiffField, VectorField
from odeadjoint.solvers import control
from odeadjoint.solvers.control import Proposal, Scheme
from odeadjoint.solvers.crossings import FAR
from odeadjoint.solvers.held_field import HOP, HeldField, Holds, held_residuals, with_map
from odeadjoint.solvers.segment import Clock, Forward, Moment, SegmentBounds, SegmentInputs, Switching, System
from odeadjoint.solvers.steppers.base import Step, TrialStep
from odeadjoint.solvers.tape import RUNNING, Record, Residuals, StepReport


class State(NamedTuple):
    """What the loop carries. States have shape (rows, width), and the rest (rows, 1)."""

    y: Tensor
    slope: Tensor  # the FSAL slope
    clock: Clock
    proposal: Proposal
    status: Tensor
    steps: Tensor  # accepted so far, in all segments
    attempts: Tensor
    step_times_passed: Tensor | None
    sums: Any  # for a body that integrates what its stages kept: the integral, and what the FSAL slope kept
    memory: Any  # the stepper's
    switching: Switching | None = None


@dataclass(frozen=True)
class InitSegment:
    """Makes the state at the start of a segment. The step size, counts and failures carry over from `previous`."""

    scheme: Scheme
    system: System

    def __call__(
        self, field: StiffField, inputs: SegmentInputs, y: Tensor, previous: State | None, sums: Any
    ) -> tuple[State, Any]:
        bounds, zero = inputs.bounds, torch.zeros_like(inputs.bounds.start)

        def evaluate(offset: Tensor, u: Tensor) -> tuple[Tensor, Any]:
            moment = Moment(bounds.field_time(bounds.start, offset), bounds.start, offset)
            return self.system(field, inputs.data, moment, u)

        tableau, rule = self.scheme.tableau, self.scheme.control
        given_size = rule and rule.first_step
        needs_first_step = rule is not None and previous is None and not given_size
        slope, residuals = (
            evaluate(zero, y) if needs_first_step or tableau._solution_stage else (torch.zeros_like(y), None)
        )
        proposal = previous.proposal if previous else Proposal(bounds.longest_step, zero, zero)
        if given_size and not previous:
            proposal = proposal._replace(size=zero + given_size)
        if needs_first_step:

            def slope_after(h: Tensor) -> Tensor:
                return evaluate(h, torch.addcmul(y, h * bounds.direction, slope))[0].detach()

            # Step sizes are constants, also under plain autograd.
            start = y.detach(), slope.detach()
            size = control.first_step(tableau, inputs.tolerances, *start, bounds.longest_step, slope_after)
            proposal = proposal._replace(size=size)
        memory, longest = self.scheme.stepper.init(field, lambda: bounds.field_time(bounds.start, zero), y)
        if longest is not None and needs_first_step:
            proposal = proposal._replace(size=proposal.size.minimum(longest))
        if self.scheme.stepper.is_stiff:
            proposal = proposal._replace(last_reach=zero)
        status = self._status(bounds, y, slope, previous)
        counts = (previous.steps, previous.attempts) if previous else (zero, zero)
        step_times_passed = None if inputs.step_times is None else torch.zeros_like(zero, dtype=torch.int64)
        sums = sums and (sums, residuals if tableau._solution_stage else None)
        clock = Clock(bounds.start, zero)
        state = State(y, slope, clock, proposal, status, *counts, step_times_passed, sums, memory)
        if not self.scheme.slots:
            return state, residuals
        return state._replace(switching=previous.switching if previous else self._all_free(zero)), None

    def _all_free(self, zero: Tensor) -> Switching:
        zeros = zero.new_zeros(len(zero), self.scheme.slots)
        return Switching(zeros + torch.nan, zeros, zeros, zeros, zero + FAR, zero + 1, zero, zero, zero)

    def _status(self, bounds: SegmentBounds, y: Tensor, slope: Tensor, previous: State | None) -> Tensor:
        status = torch.full_like(bounds.start, RUNNING)
        if self.scheme.checks_finite:
            finite = ((y - y) + (slope - slope)).sum(dim=1, keepdim=True) == 0
            status = status.where(finite, int(Status.NOT_FINITE))
        if not (roles := self.scheme.roles).has_map:  # which may be due even in an empty segment
            status = status.where(bounds.end > bounds.start, int(Status.SUCCESS))
        elif previous and previous.switching:
            status = status.masked_fill(roles.get(previous.switching.levels, Role.ACTION) < 0, int(Status.SUCCESS))
        return status if previous is None else status.where(previous.status == 0, final_status(previous))


def final_status(state: State) -> Tensor:
    """The status after a segment. A row can be left running only by a loop that had no room for its steps."""
    return state.status.masked_fill(state.status == RUNNING, int(Status.TAPE_FULL))


def replace_lost_rows(field: VectorField, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`y` with a healthy row in place of each one that is not finite from the start, and which rows are healthy.

    A lost row's results are still NaN, but its activations cannot reach the gradient that all rows share.
    """
    healthy = torch.isfinite(y + field(t, y)).all(dim=1, keepdim=True)
    return y.where(healthy, y.index_select(0, healthy.to(y.dtype).argmax(dim=0))), healthy


class Aim(NamedTuple):
    """The step to try."""

    size: Tensor
    target: Tensor  # the next step time, or the end of the segment
    lands: Tensor  # whether the step ends there
    is_last: Tensor | None  # whether the target is the end of the segment, if there are others
    is_cut: Tensor | None = None  # whether it ends early, at a switch


@dataclass(frozen=True)
class TryStep:
    """Tries one step in every running row. A row that is not running takes a step of size zero.

    Returns the next state, the stacked `StepReport`, and the step's `Record`.
    """

    scheme: Scheme
    system: System
    gives_stages: bool = dataclasses.field(default=True, kw_only=True)

    def __call__(self, field: VectorField, inputs: SegmentInputs, state: State) -> tuple[State, Tensor, Record]:
        aim = self.aim(inputs, state)
        after, report, record = self._conclude(state, aim, *self._attempt(field, inputs, state, aim))
        return after, torch.stack(report), record

    def _attempt(self, field: Any, inputs: SegmentInputs, state: State, aim: Aim) -> tuple[Step, TrialStep, Tensor]:
        """The step, its result, and its squared error."""
        stepper, fsal, is_fixed = self.scheme.stepper, self.scheme.tableau._solution_stage, self.scheme.control is None
        size, inherited = aim.size * (state.status == RUNNING), (state.slope if fsal else None, state.memory)
        step = Step(field, self.system, inputs, stepper.tableau.c, state.clock, state.y, size, is_fixed, *inherited)
        trial = stepper.step(step)
        y, slopes, penalty = trial.y, trial.slopes, trial.penalty
        if len(slopes) != len(nodes := stepper.tableau.c):
            raise ValueError(
                f"{type(stepper).__name__}.step gave {len(slopes)} slopes, but its tableau has the nodes {nodes}"
            )
        with torch.no_grad():
            if trial.error_floor is not None:
                rtol, atol = inputs.tolerances
                inputs = inputs._replace(tolerances=Tolerances(rtol, atol + trial.error_floor))
            error = self._error(inputs, state.y, y, slopes, step.dt)
            return step, trial, error if penalty is None else torch.where(penalty > 0, penalty, error)

    def _conclude(
        self, state: State, aim: Aim, step: Step, trial: TrialStep, error: Tensor, is_late: Tensor | None = None
    ) -> tuple[State, StepReport, Record]:
        """Accept or reject the step. One that `is_late` for a switch is rejected whatever its error."""
        (y, slopes, residuals, memory), size, fsal = trial[:4], step.size, self.scheme.tableau._solution_stage
        running = state.status == RUNNING
        is_accurate = (error <= 1.0) & running
        accepted = is_accurate if is_late is None else is_accurate & ~is_late
        landed, taken = accepted & aim.lands, size * accepted
        moved = state.clock.after(taken)
        clock = Clock(torch.where(landed, aim.target, moved.high), moved.low.masked_fill(landed, 0.0))
        arrived, passed = landed if aim.is_last is None else landed & aim.is_last, state.step_times_passed
        if passed is not None and aim.is_last is not None:
            passed = passed + (landed & ~aim.is_last)
        proposal, stuck = self._control(state, size, error, is_accurate, running, is_accurate & aim.lands)
        if aim.is_cut is not None:  # such a step, which may have no length, says nothing of the next one's
            is_kept, kept = is_accurate & aim.is_cut, [x for x in state.proposal if x is not None]
            proposal = Proposal(*(old.where(is_kept, new) for old, new in zip(kept, proposal, strict=False)))  # type: ignore[arg-type]
            stuck = stuck & ~is_kept
        stuck = stuck & running
        status = state.status.masked_fill(stuck, int(Status.STEP_UNDERFLOW))
        status = status.masked_fill(stuck & (error >= control.HUGE), int(Status.NOT_FINITE))
        status = status.masked_fill(arrived, int(Status.SUCCESS))
        counts = state.steps + taken.sign(), state.attempts + running
        slope = torch.where(accepted, slopes[fsal], state.slope) if fsal else state.slope
        memory = None if state.memory is None else torch.where(accepted[:, :, None], memory, state.memory)
        y = torch.where(accepted, y, state.y)
        report = StepReport(*state.clock, taken, clock.high, proposal.size, error, status, *counts)
        stages = _stages(start_of(step, trial), slopes, accepted) if self.gives_stages else None
        record = Record(state.y, stages, Residuals(taken * step.inputs.bounds.direction, step.activations, residuals))
        after = State(y, slope, clock, proposal, status, *counts, passed, state.sums, memory, state.switching)
        return after, report, record

    def aim(self, inputs: SegmentInputs, state: State) -> Aim:
        target, is_last = inputs.bounds.end, None
        if inputs.step_times is not None and state.step_times_passed is not None:
            step_time = inputs.step_times.gather(1, state.step_times_passed)
            target, is_last = torch.minimum(step_time, target), step_time == torch.inf
        remaining = ((target - state.clock.high) - state.clock.low).clamp(min=0.0)
        size, lands = self._fit(inputs.bounds, state.proposal.size, remaining)
        return Aim(size, target, lands, is_last)

    def _fit(self, bounds: SegmentBounds, size: Tensor, remaining: Tensor) -> tuple[Tensor, Tensor]:
        """The step that leaves no sliver of what remains, and whether it takes all of that."""
        rule, eps = self.scheme.control, torch.finfo(size.dtype).eps
        if rule is None:
            rounding = (bounds.start.abs() + bounds.end.abs()) * (2 * eps)
            lands = remaining <= size + torch.minimum(rounding, size * 0.5)
        else:
            size = size.clamp(min=rule.shortest_step) if rule.shortest_step else size
            lands = remaining <= torch.minimum(size * control.STRETCH, bounds.longest_step * (1 + 4 * eps))
            # Two or three equal steps are more accurate than long ones and a short one.
            size = torch.minimum(size, bounds.longest_step)
            size = torch.minimum(size, torch.where(remaining > size + size, remaining / 3, remaining * 0.5))
        return torch.where(lands, remaining, size), lands

    def _error(self, inputs: SegmentInputs, y: Tensor, y_new: Tensor, slopes: list[Tensor], dt: Tensor) -> Tensor:
        """The squared error in tolerances, or `HUGE` if the step is not finite."""
        stepper, rule, checks_finite = self.scheme[:3]
        if not checks_finite:
            return torch.zeros_like(dt)
        if rule is None:
            error = control.zero_if_finite(stepper.tableau, y_new, slopes)
        else:
            error = control.squared_error(stepper, rule, inputs.tolerances, y, y_new, slopes, dt)
        finite = error < control.HUGE
        if rule and rule.shortest_step:
            error = torch.where(dt.abs() <= rule.shortest_step * 1.02, error.clamp(max=1.0), error)
        return error.where(finite, control.HUGE)

    def _control(
        self, state: State, size: Tensor, error: Tensor, accepted: Tensor, running: Tensor, landed: Tensor
    ) -> tuple[Proposal, Tensor]:
        """The next proposal, and the rows that cannot go on."""
        tableau, rule = self.scheme.tableau, self.scheme.control
        if rule is None:
            return state.proposal, ~accepted
        proposal = control.propose(rule, tableau._error_power, state.proposal, size, error, accepted)
        # A step cut short by its target says little about the size that the next one can take.
        unchanged = ~running | (landed & (proposal.size < state.proposal.size))
        next_size = torch.where(unchanged, state.proposal.size, proposal.size)
        share = control.UNDERFLOW_ROUNDINGS * torch.finfo(size.dtype).eps
        smallest = (state.clock.high.abs() * share).clamp(min=control.UNDERFLOW_SIZE)
        stuck = ~((next_size >= smallest) | (next_size > size))  # a cautious first step may be that short, and grow
        if rule.shortest_step:
            stuck = ~accepted & (size <= rule.shortest_step * 1.02)
        return proposal._replace(size=next_size), stuck


@dataclass(frozen=True)
class ReplayStep:
    """Repeats an accepted step from its `StepReport`. Returns the new state and what `keep` names."""

    scheme: Scheme
    keep: Literal["nothing", "stages", "activations"]

    def __call__(self, field: VectorField, inputs: SegmentInputs, report: Tensor, y: Tensor) -> tuple[Tensor, Any]:
        if not self.scheme.slots:
            return self._replay(field, inputs, report[:3].unbind(), y)
        (high, low, size), holds = report[:3].unbind(), Holds.of(report)
        held, clock = HeldField(field, holds.levels), (high, low, size.masked_fill(size <= HOP, 0.0))
        roles, keeps, t = self.scheme.roles, self.keep == "activations", inputs.bounds.field_time(high, low)
        start = held.read(t, y, keeps_activations=True) if keeps else None
        y_new, kept = self._replay(held, inputs, clock, y)
        if start:
            shared = held.latest_at(y_new) if self.scheme.locates else start
            end = shared or held.read(inputs.bounds.field_time(high, low + clock[2]), y_new, keeps_activations=True)
            kept = held_residuals(kept, size, holds, start, end, shared is not None)
        if not roles.has_map:
            return y_new, kept
        mapped = held.map(roles, t, y_new, keeps)
        return mapped.y, with_map(kept, mapped) if keeps else kept

    def _replay(self, field: Any, inputs: SegmentInputs, clock: Sequence[Tensor], y: Tensor) -> tuple[Tensor, Any]:
        (high, low, size), (stepper, rule) = clock, self.scheme[:2]
        system, state_only = Forward(self.keep == "activations"), self.keep == "nothing"
        step = Step(
            field, system, inputs, stepper.tableau.c, Clock(high, low), y, size, not rule, state_only=state_only
        )
        if self.scheme.slots and self.keep == "activations" and not stepper.is_stiff and self.scheme.is_fsal:
            step.first_slope = field.latest_at(y).slope
        trial, dt = stepper.step(step), step.dt
        y_new = trial.y
        if trial.penalty is not None:  # too late to reject, so the gradient must show it
            dt, y_new = (x.masked_fill(trial.penalty > 0, torch.nan) for x in (dt, y_new))
        if self.keep == "stages":
            return y_new, torch.stack([start_of(step, trial), *trial.slopes], dim=1)
        return y_new, None if state_only else Residuals(dt, step.activations, trial.residuals)


def start_of(step: Step, trial: TrialStep) -> Tensor:
    """The state from which the dense output of a step starts."""
    return step.y if trial.start is None else trial.start


def _stages(y: Tensor, slopes: list[Tensor], accepted: Tensor) -> Tensor:
    # The loop drops an attempt that no row accepted. In any other, a rejected row may hold NaN.
    return torch.stack([y, *(slopes if len(y) == 1 else (k.where(accepted, 0.0) for k in slopes))], dim=1)
