"""Trying a step while the switches of `f` are held, so that it ends just past their next crossing.

A step that runs on beyond a crossing is rejected, and the next aims at it. Levels that are then let go take their
natural values. The gradient needs the jump of each crossing on its own, so slots that cross together are let go one at
a time, in *hops*: steps that do not move.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.errors import Status
from odeadjoint.core.host import constant, select
from odeadjoint.core.switches.roles import Role
from odeadjoint.core.vector_field import VectorField
from odeadjoint.solvers import crossings, dense
from odeadjoint.solvers.bodies import Aim, State, TryStep, start_of
from odeadjoint.solvers.crossings import (
    CLEARANCE,
    FAINT,
    FAR,
    FARTHEST,
    GOLDEN,
    MOST_RETURNS,
    SHORTEST_SHARE,
    SLACK_GROWTH,
    TRUSTED_ERROR,
)
from odeadjoint.solvers.held_field import HOP, HeldField, Holds, Reading, held_residuals
from odeadjoint.solvers.segment import Forward, SegmentInputs, Switching, moments
from odeadjoint.solvers.steppers.base import Step, TrialStep
from odeadjoint.solvers.tape import RUNNING, Record, StepReport


class Findings(NamedTuple):
    """What an attempt has shown of the margins."""

    margins: Tensor  # (nodes, rows, slots)
    forecast: crossings.Forecast
    crossed: Tensor  # (rows, slots), at the end of the step
    noise: Tensor  # what the state's rounding does to each margin
    roughness: Tensor  # above one, the polynomial cannot be trusted


class Located(NamedTuple):
    """How an attempt has gone for each row."""

    found: Findings
    size: Tensor
    overshoot: Tensor
    reach: Tensor  # of the differences that gave the delays
    has_moved: Tensor
    was_too_long: Tensor  # whether it has run past a crossing that it did not aim at


class Outcome(NamedTuple):
    """The results of an attempt, before its report is stacked."""

    state: State
    report: StepReport
    holds: Holds
    record: Record
    start: Reading


class TrySwitchedStep(TryStep):
    """Its report is followed by the step's `Holds`."""

    def __call__(self, field: VectorField, inputs: SegmentInputs, state: State) -> tuple[State, Tensor, Record]:
        after, report, holds, record, _ = self._try(field, inputs, state)
        return after, torch.cat([torch.stack(report), holds.stacked()]), record

    def _try(self, field: VectorField, inputs: SegmentInputs, state: State) -> Outcome:
        assert isinstance(self.system, Forward)
        state, held, start = self._begin(field, inputs, state)
        aim, before = self.aim(inputs, state), switching_of(state)
        step, trial, error = self._attempt(held, inputs, state, aim)
        if self.scheme.locates:
            shared = held.latest_at(trial.y)
            end = shared or held.read(_end_time(step), trial.y, self.system.keep_activations)
            after, report, record = self._locate(held, state, aim, step, trial, error, start, end)
        else:
            shared = end = start
            after, report, record = self._conclude(state, aim, step, trial, error)
        with torch.no_grad():
            hops = (state.status == RUNNING) & any_of(before.pending > 0)
            switching, holds = self._release(switching_of(after), held.levels, (after.steps > state.steps) | hops)
        slides = (switching.returns >= MOST_RETURNS) & (after.status == RUNNING)
        after = after._replace(switching=switching, steps=after.steps + hops)
        after = after._replace(status=after.status.masked_fill(slides, int(Status.SLIDING)))
        report = report._replace(size=report.size.masked_fill(hops, HOP), status=after.status, steps=after.steps)
        residuals = held_residuals(record.residuals, report.size, holds, start, end, shared is not None)
        return Outcome(after, report, holds, record._replace(residuals=residuals), start)

    def _begin(self, field: VectorField, inputs: SegmentInputs, state: State) -> tuple[State, HeldField, Reading]:
        """Evaluate the first slope, and hold the levels that it finds for the free slots."""
        assert isinstance(self.system, Forward)
        before = switching_of(state)
        held = HeldField(field, self._given(inputs, before.levels))
        start = held.read(inputs.bounds.field_time(*state.clock), state.y, self.system.keep_activations)
        held.levels = start.levels.detach()
        is_fresh = self._is_fresh(before.levels)  # a stiff method's own slope is otherwise the better one
        before = self._noting(before, start)._replace(levels=held.levels)
        # After a stop, a held level may be wrong from the start.
        is_past = any_of(self._margins(before, start.margins[None])[0] < 0) & ~any_of(before.pending > 0)
        before = before._replace(limit=select(is_past, self._overshoot(inputs, state) / CLEARANCE, before.limit))
        return state._replace(slope=select(is_fresh, start.slope, state.slope), switching=before), held, start

    def _is_fresh(self, levels: Tensor) -> Tensor:
        """Whether `f` may have jumped since the last step."""
        return any_of(levels != levels)

    def _given(self, inputs: SegmentInputs, levels: Tensor) -> Tensor:
        """The levels for the first slope."""
        return levels

    def _noting(self, switching: Switching, start: Reading) -> Switching:
        """`switching` with what the first slope's readings add to it."""
        return switching

    def _margins(self, switching: Switching, readings: Tensor) -> Tensor:
        """The margins from consecutive `readings`, of shape (count, rows, slots). A threshold may be infinite."""
        return _finite(readings, 1.0)

    def aim(self, inputs: SegmentInputs, state: State) -> Aim:
        return self._cut(super().aim(inputs, state), switching_of(state))

    def _cut(self, aim: Aim, switching: Switching) -> Aim:
        limit = switching.limit.masked_fill(any_of(switching.pending > 0), 0.0)
        is_cut = limit < aim.size
        return aim._replace(size=select(is_cut, limit, aim.size), lands=aim.lands & ~is_cut, is_cut=is_cut)

    def _locate(
        self,
        held: HeldField,
        state: State,
        aim: Aim,
        step: Step,
        trial: TrialStep,
        error: Tensor,
        start: Reading,
        end: Reading,
    ) -> tuple[State, StepReport, Record]:
        """Conclude a step that must not run past a crossing, and note what has crossed."""
        before, overshoot = switching_of(state), self._overshoot(step.inputs, state)
        with torch.no_grad():
            found = self._examine(held, before, step, trial, start, end, overshoot)
            error = torch.maximum(error, self._roughness(step, found)) if self.scheme.control else error
            is_late = ((1 - least_of(found.forecast.fraction)) * step.size > overshoot) & (step.size > 0)
        after, report, record = self._conclude(state, aim, step, trial, error, is_late)
        with torch.no_grad():
            has_moved = after.steps > state.steps
            delays, reach = self._delays(held, state, step, trial, end, found, has_moved)
            switching = _observe(before, found, step.size, overshoot, has_moved, aim.is_cut)
            switching = switching._replace(delays=select(has_moved, delays, before.delays))
            switching = switching._replace(limit=switching.limit.where(error <= TRUSTED_ERROR, FAR))
            located = Located(found, step.size, overshoot, reach, has_moved, is_late & ~aim.is_cut)  # type: ignore[operator]
            return self._react(held, step.inputs, state, after._replace(switching=switching), located), report, record

    def _react(self, held: HeldField, inputs: SegmentInputs, before: State, after: State, located: Located) -> State:
        """The state `after` an attempt, with whatever its crossings call for beside letting go of switches."""
        return after

    def _examine(
        self,
        held: HeldField,
        switching: Switching,
        step: Step,
        trial: TrialStep,
        start: Reading,
        end: Reading,
        overshoot: Tensor,
    ) -> Findings:
        stages, inner = torch.stack([start_of(step, trial), *trial.slopes], dim=1), crossings.NODES[1:-1]
        fractions = constant(inner, stages)[:, None, None].expand(-1, len(stages), 1).flatten(0, 1)
        weights = dense.weights(self.scheme.tableau, fractions, step.dt.repeat(len(inner), 1))
        states = dense.interpolate(stages.repeat(len(inner), 1, 1), weights).chunk(len(inner))
        times = moments(step.inputs.bounds, step.clock, step.size, inner)
        between = [held.read(moment.t, y).margins for moment, y in zip(times, states, strict=True)]
        margins = self._margins(switching, torch.stack([start.margins, *between, end.margins]))
        forecast, crossed = crossings.forecast(margins), margins[-1] < 0
        noise = torch.full_like(forecast.size, FAINT)
        if held.skips((forecast.tail <= crossings.ROUGHNESS * forecast.size) & ~crossed):
            return Findings(margins, forecast, crossed, noise, torch.zeros_like(noise))
        noise = noise + self._noise(held, step, trial, end)
        roughness = forecast.tail / (crossings.ROUGHNESS * forecast.size + 8 * noise)
        fraction = forecast.fraction
        if not held.skips(roughness <= 1):
            back = torch.minimum(overshoot, step.size)
            t = step.inputs.bounds.field_time(step.clock.high, step.clock.low + (step.size - back))
            just_before = held.read(t, torch.addcmul(trial.y, -back * step.inputs.bounds.direction, end.slope)).margins
            just_before = self._margins(switching, torch.stack([start.margins, *between, just_before]))[-1]
            fraction = select(roughness <= 1, fraction, crossings.bisected(margins, just_before))
        if Role.EVENT in self.scheme.roles:  # no shorter step could come closer than the state's rounding allows
            is_close = self.scheme.roles.mask(Role.EVENT, noise) & (margins.amin(dim=0) >= -noise)
            fraction = select(is_close, fraction.clamp(min=1.0), fraction)
        return Findings(margins, forecast._replace(fraction=fraction), crossed, noise, roughness)

    def _noise(self, held: HeldField, step: Step, trial: TrialStep, end: Reading) -> Tensor:
        nudge, index = (
            self._eps(trial.y) ** 0.5,
            torch.arange(trial.y.shape[1], dtype=trial.y.dtype, device=trial.y.device),
        )
        pattern = 1 + (index * GOLDEN - (index * GOLDEN).floor())  # of about unit size, and unlike its neighbours
        nudged = held.read(_end_time(step), torch.addcmul(trial.y, trial.y, pattern, value=nudge)).margins
        return _finite((nudged - end.margins).abs() * nudge, 0.0)

    def _eps(self, like: Tensor) -> float:
        return max(self.scheme.eps, torch.finfo(like.dtype).eps)

    def _overshoot(self, inputs: SegmentInputs, state: State) -> Tensor:
        """How far a step may run past a crossing: a few roundings of the time."""
        assert state.switching is not None
        share = max(4 * torch.finfo(state.y.dtype).eps, self.scheme.eps / 16)
        return torch.maximum(_time_scale(inputs, state) / 8, state.clock.high.abs()) * share * state.switching.slack

    def _delays(
        self,
        held: HeldField,
        state: State,
        step: Step,
        trial: TrialStep,
        end: Reading,
        found: Findings,
        has_moved: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Minus one over each margin's rate at the end of the step, by a central difference, and its reach."""
        if not (self.scheme.has_terms or Role.EVENT in self.scheme.roles) or held.skips(~(found.crossed & has_moved)):
            return torch.zeros_like(end.margins), torch.zeros_like(step.size)
        bounds, t, eps = step.inputs.bounds, _end_time(step), self._eps(end.slope)

        def difference(reach: Tensor) -> tuple[Tensor, Tensor]:
            earlier, later = ((t + x).clamp(bounds.earliest, bounds.latest) for x in (-reach, reach))
            low, high = (held.read(x, torch.addcmul(trial.y, x - t, end.slope)).margins for x in (earlier, later))
            return high - low, later - earlier

        reach = torch.maximum(_time_scale(step.inputs, state) * eps**0.25, t.abs() * (8 * eps))
        change, length = difference(reach)
        # A slow margin needs longer to move clear of its rounding.
        shortfall = select(found.crossed & (found.noise > FAINT), CLEARANCE * found.noise / change.abs(), 0.0)
        if not held.skips(shortfall <= 1):
            change, length = difference(reach := reach * _largest(shortfall).clamp(1.0, CLEARANCE))
        delays = -length / change
        for other in (-step.dt / found.forecast.slope, torch.zeros_like(delays)):
            delays = delays.where((delays * bounds.direction > 0) & (delays - delays == 0), other)
        return delays, reach

    def _roughness(self, step: Step, found: Findings) -> Tensor:
        """A squared error that keeps steps short enough for the polynomials to show every crossing."""
        ratios, eps = found.roughness, torch.finfo(found.roughness.dtype).eps
        share = eps if Role.EVENT in self.scheme.roles else SHORTEST_SHARE  # an event may end a far longer interval
        shortest = torch.maximum(step.inputs.bounds.longest_step * share, _end_time(step).abs() * (4 * CLEARANCE * eps))
        return _finite(_largest(ratios).square(), 0.0).where(step.size > shortest, 0.0)

    def _release(self, switching: Switching, levels: Tensor, is_step: Tensor) -> tuple[Switching, Holds]:
        """Let go of the first pending slot, or of all if no term is needed, and of every level that has not crossed."""
        numbers = constant(tuple(range(levels.shape[1])), levels)
        is_pending = (switching.pending > 0) & is_step
        first = least_of(select(is_pending, numbers, FAR))
        lets_go, is_first = first < FAR, numbers == first
        waits = is_pending & (~is_first if self.scheme.has_terms else torch.zeros_like(is_first))
        is_free = lets_go & ~waits
        is_free = is_free & self.scheme.roles.mask(Role.SWITCH, levels) if self.scheme.roles else is_free
        after = switching._replace(
            levels=switching.levels.masked_fill(is_free, torch.nan),
            pending=switching.pending.masked_fill(lets_go & ~waits, 0.0),
        )
        delay = switching.delays.where(is_first, 0.0).sum(dim=1, keepdim=True) * self.scheme.has_terms
        return after, Holds(first.where(lets_go, -1.0), delay, levels)


def _observe(
    before: Switching, found: Findings, size: Tensor, overshoot: Tensor, has_moved: Tensor, is_cut: Any
) -> Switching:
    """Note what has crossed, and aim the next step at the next crossing."""
    crossed, fraction = found.crossed & has_moved, found.forecast.fraction
    ahead = select(has_moved, (fraction.masked_fill(found.crossed, FAR) - 1).clamp(min=0.0), fraction)
    ahead, has_crossed = least_of(ahead), any_of(crossed)
    limit = select(ahead < FARTHEST, torch.addcmul(overshoot / 2, ahead, size), FAR)
    shorter = size * (1 - 2 * torch.finfo(size.dtype).eps)  # or rounding could repeat a late step for ever
    limit = select(~has_moved & (ahead < 1), torch.minimum(limit, shorter), limit)
    # Where rounding hides a margin's progress, even the shortest steps do not cross. They may then overshoot more.
    has_stalled = has_moved & (size < overshoot)
    slack = select(has_stalled, before.slack * (1 + before.slack).clamp(max=SLACK_GROWTH), before.slack)
    # A margin that never grows beyond what it overshot by has turned straight back.
    stays = (before.depths > 0) & (found.margins.amax(dim=0) <= 2 * before.depths)
    depths = select(crossed, -found.margins[-1], before.depths.masked_fill(has_moved & ~stays, 0.0))
    is_ordinary = has_moved & ~is_cut
    return before._replace(
        pending=before.pending.masked_fill(crossed, 1.0),
        depths=depths,
        limit=select(size > 0, limit, before.limit),
        slack=slack.masked_fill(has_crossed | is_ordinary, 1.0),
        returns=(before.returns + any_of(crossed & stays)).masked_fill(is_ordinary, 0.0),
    )


def switching_of(state: State) -> Switching:
    assert state.switching is not None
    return state.switching


def _finite(x: Tensor, other: float) -> Tensor:
    return x.where(x - x == 0, other)


def _time_scale(inputs: SegmentInputs, state: State) -> Tensor:
    return torch.minimum(state.proposal.size, inputs.bounds.longest_step)


def _end_time(step: Step) -> Tensor:
    return step.inputs.bounds.field_time(step.clock.high, step.clock.low + step.size)


def any_of(flags: Tensor) -> Tensor:
    return flags.float().sum(dim=1, keepdim=True) > 0  # a sum joins a generated kernel


def least_of(x: Tensor) -> Tensor:
    return x if x.shape[1] == 1 else x.amin(dim=1, keepdim=True)


def _largest(x: Tensor) -> Tensor:
    return x if x.shape[1] == 1 else x.amax(dim=1, keepdim=True)
