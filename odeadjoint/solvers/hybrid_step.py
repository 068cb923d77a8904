"""Trying a step of a field with jumps, events or signals. The kernels do the same in per_row/kernels/hybrid.h.

Steps end exactly at the next jump or knot, whose time is known. An event is located as a switch is. A jump or an event
is then applied by the field's map, in a hop of its own. So a tape holds it as it holds any other step.
"""

import torch
from torch import Tensor

from odeadjoint.core.errors import Status
from odeadjoint.core.host import constant, select
from odeadjoint.core.switches.roles import TIE, Action, Arming, Role
from odeadjoint.core.vector_field import VectorField
from odeadjoint.solvers.bodies import Aim, State, TryStep
from odeadjoint.solvers.control import Scheme
from odeadjoint.solvers.crossings import CLEARANCE, FAR, MOST_RETURNS, SOON, STEPS_TO_EVENT
from odeadjoint.solvers.held_field import HOP, HeldField, Reading, with_map
from odeadjoint.solvers.segment import Forward, SegmentInputs, Switching
from odeadjoint.solvers.switched import Located, Outcome, TrySwitchedStep, any_of, least_of, switching_of
from odeadjoint.solvers.tape import RUNNING


def try_step(scheme: Scheme, system: Forward, gives_stages: bool) -> TryStep:
    """The body of a forward loop."""
    kind = TryHybridStep if scheme.roles else TrySwitchedStep if scheme.slots else TryStep
    return kind(scheme, system, gives_stages=gives_stages)


class TryHybridStep(TrySwitchedStep):
    """During an attempt, the `delays` of the slots that hold knots are the local times of those."""

    def _try(self, field: VectorField, inputs: SegmentInputs, state: State) -> Outcome:
        outcome = super()._try(field, inputs, state)
        if Role.KNOT in self.scheme.roles:
            outcome = outcome._replace(state=self._past_knots(inputs, outcome))
        return self._with_map(field, inputs, outcome) if self.scheme.roles.has_map else outcome

    def _is_fresh(self, levels: Tensor) -> Tensor:
        return any_of((levels != levels) & ~self.scheme.roles.mask(Role.KNOT, levels))

    def _given(self, inputs: SegmentInputs, levels: Tensor) -> Tensor:
        roles, bounds = self.scheme.roles, inputs.bounds
        firsts = {Role.DIRECTION: bounds.direction, Role.EVENT_TIME: bounds.start}
        for role in (*firsts, Role.SENSITIVITY, Role.DELAY, Role.REACH, Role.EVENT_COUNT, Role.DOUBTS):
            levels = roles.put(levels, role, firsts.get(role, 0.0), levels != levels) if role in roles else levels
        return levels

    def _noting(self, switching: Switching, start: Reading) -> Switching:
        """At the start and after a map, an event that is on its surface has not crossed it."""
        roles = self.scheme.roles
        if Role.EVENT not in roles:
            return switching
        is_on_it = roles.get(switching.levels, Role.ACTION).isnan() & (start.margins < 0) & (start.margins != -1)
        deeper = torch.maximum(switching.depths, -start.margins.detach())
        return switching._replace(depths=roles.put(switching.depths, Role.EVENT, deeper, is_on_it))

    def _margins(self, switching: Switching, readings: Tensor) -> Tensor:
        """An event's surface lies deeper while a state that started just beyond it has not got clear of it."""
        roles, margins = self.scheme.roles, super()._margins(switching, readings)
        is_event = roles.mask(Role.EVENT, switching.levels)
        if Role.EVENT in roles:
            highest, raised = margins[0], []
            for margin in margins.unbind():
                highest = torch.maximum(highest, margin)
                raised.append(select(is_event & (highest <= 0), margin + 2 * switching.depths, margin))
            margins = torch.stack(raised)
        return select(is_event | roles.mask(Role.SWITCH, switching.levels), margins, 1.0)

    def _begin(self, field: VectorField, inputs: SegmentInputs, state: State) -> tuple[State, HeldField, Reading]:
        state, held, start = super()._begin(field, inputs, state)
        roles, switching = self.scheme.roles, switching_of(state)
        if Role.KNOT in roles:
            switching = switching._replace(delays=roles.put(switching.delays, Role.KNOT, _knots(inputs, start)))
        if roles.has_map:
            held.levels, switching = self._with_action(held.levels, state, switching)
        return state._replace(switching=switching._replace(levels=held.levels)), held, start

    def _with_action(self, levels: Tensor, state: State, switching: Switching) -> tuple[Tensor, Switching]:
        """Choose each row's map, if one is due. A row waits while others take an earlier jump."""
        roles, is_ready = self.scheme.roles, (state.status == RUNNING) & ~any_of(switching.pending > 0)
        action = select(is_ready, switching.due, 0.0)
        if Role.NEXT_JUMP in roles:
            is_due = is_ready & (action == 0) & (roles.get(levels, Role.JUMP_TIME) <= state.clock.high)
            numbers = select(is_due, roles.get(levels, Role.NEXT_JUMP), FAR)
            jumps = is_due & (numbers == numbers.amin(dim=0, keepdim=True))
            action, levels = action.masked_fill(jumps, Action.JUMP), roles.put(levels, Role.DELAY, 1.0, jumps)
        has_ended = roles.get(levels, Role.ACTION) < 0
        return roles.put(levels, Role.ACTION, action, ~has_ended), switching._replace(due=switching.due * ~is_ready)

    def aim(self, inputs: SegmentInputs, state: State) -> Aim:
        roles, switching, end = self.scheme.roles, switching_of(state), inputs.bounds.end
        target, is_last = end, end == end
        if Role.KNOT in roles:
            knot = least_of(select(roles.mask(Role.KNOT, switching.levels), switching.delays, torch.inf))
            target, is_last = torch.fmin(target, knot), ~(knot < end)
        if Role.JUMP_TIME in roles:
            jump = roles.get(switching.levels, Role.JUMP_TIME)
            target, is_last = torch.minimum(target, jump), is_last & (jump > end)
        bounds = inputs.bounds._replace(end=torch.maximum(target, state.clock.high))
        aim = self._cut(TryStep.aim(self, inputs._replace(bounds=bounds), state), switching)._replace(is_last=is_last)
        assert aim.is_cut is not None
        acts = roles.get(switching.levels, Role.ACTION) > 0 if roles.has_map else end != end
        size = aim.size.masked_fill(acts, 0.0)
        return aim._replace(size=size, lands=aim.lands & ~acts, is_cut=aim.is_cut | (size == 0))

    def _react(self, held: HeldField, inputs: SegmentInputs, before: State, after: State, located: Located) -> State:
        roles, switching = self.scheme.roles, switching_of(after)
        crossed = located.found.crossed & located.has_moved
        if Role.EVENT in roles:
            after = self._after_events(held, inputs, before, after, located)
        if Role.SENSITIVITY in roles:
            switching = switching_of(after)
            switches = any_of(crossed & roles.mask(Role.SWITCH, crossed.float()))
            due = switching.due.masked_fill(switches & (switching.due == 0), Action.CROSSING)
            after = after._replace(switching=switching._replace(due=due, pending=torch.zeros_like(switching.pending)))
        if not roles.has_map:
            return after
        goes_on = (switching_of(after).due > 0) & (after.status == Status.SUCCESS) & (before.status == RUNNING)
        return after._replace(status=after.status.masked_fill(goes_on, RUNNING))

    def _after_events(
        self, held: HeldField, inputs: SegmentInputs, before: State, after: State, located: Located
    ) -> State:
        """Call for the map if a zero counts, and let go of an entry whose zero does not."""
        roles, levels, old, new = self.scheme.roles, held.levels, switching_of(before), switching_of(after)
        found, now, eps = located.found, after.clock.high, torch.finfo(levels.dtype).eps
        is_event, last = roles.mask(Role.EVENT, levels), roles.get(levels, Role.EVENT_TIME)
        crossed = found.crossed & located.has_moved & is_event
        stays = (old.depths > 0) & (found.margins.amax(dim=0) <= 2 * old.depths)
        is_first, scale = roles.get(levels, Role.EVENT_COUNT) == 0, before.proposal.size.clamp(max=1.0)
        is_early = is_first & (now - last <= 4 * eps * torch.maximum(last.abs(), scale) + located.overshoot)
        is_forgiven = (levels.abs() == Arming.UNLESS_AT_START) & (is_early | (stays & (old.depths <= TIE)))
        counts = crossed & (levels.abs() >= Arming.YES) & ~is_forgiven
        fires, numbers = any_of(counts), constant(tuple(range(levels.shape[1])), levels)
        delay = new.delays.where(numbers == least_of(select(counts, numbers, FAR)), 0.0).sum(dim=1, keepdim=True)
        levels = levels.masked_fill(crossed & ~counts, torch.nan)
        reach = located.reach * inputs.bounds.direction
        for role, value in {Role.DELAY: delay, Role.REACH: reach, Role.EVENT_TIME: now}.items():
            levels = roles.put(levels, role, value, fires) if role in roles else levels
        blurs = located.overshoot + (new.delays * found.noise).abs()  # to which an event's time is known
        is_at_once = any_of(counts & (stays | (~is_first & (now - last <= SOON * blurs))))
        bounces = select(fires, (old.bounces + 1) * is_at_once, old.bounces)
        # A switch on the event's surface stays held, so that the map has the slope that led there.
        due, pending = new.due.masked_fill(fires, Action.EVENT), new.pending.masked_fill(is_event | fires, 0.0)
        depths = new.depths.masked_fill(crossed, 0.0)  # an event has one only if a map leaves it on its surface
        # The overshoot follows the step size, which exact steps would let grow far beyond the time to the event.
        share = (least_of(found.forecast.fraction) * STEPS_TO_EVENT).clamp(min=1 / CLEARANCE)
        size = torch.minimum(before.proposal.size, share * located.size).maximum(CLEARANCE * located.overshoot)
        size = select(located.was_too_long, torch.minimum(size, after.proposal.size), after.proposal.size)
        return after._replace(
            switching=new._replace(levels=levels, due=due, pending=pending, depths=depths, bounces=bounces),
            status=after.status.masked_fill(fires & (bounces >= MOST_RETURNS - 1), int(Status.ENDLESS_EVENTS)),
            proposal=after.proposal._replace(size=size) if self.scheme.control else after.proposal,
        )

    def _past_knots(self, inputs: SegmentInputs, outcome: Outcome) -> State:
        """Go on to the next piece of each signal whose knot has been reached. The others find their piece anew."""
        roles, state, switching = self.scheme.roles, outcome.state, switching_of(outcome.state)
        levels = roles.put(switching.levels, Role.KNOT, torch.nan, outcome.report.size > HOP)
        is_reached = roles.mask(Role.KNOT, levels) & (_knots(inputs, outcome.start) <= state.clock.high)
        is_reached = is_reached & ~any_of(switching.pending > 0)
        levels = select(is_reached, switching.levels + inputs.bounds.direction, levels)
        levels = roles.put(levels, Role.DIRECTION, torch.nan, any_of(is_reached))  # so that the slope is taken anew
        return state._replace(switching=switching._replace(levels=levels))

    def _with_map(self, field: VectorField, inputs: SegmentInputs, outcome: Outcome) -> Outcome:
        assert isinstance(self.system, Forward)
        (state, report, holds, record, _), roles = outcome, self.scheme.roles
        acts, switching = roles.get(holds.levels, Role.ACTION) > 0, switching_of(state)
        t = inputs.bounds.field_time(*state.clock)
        mapped = HeldField(field, holds.levels).map(roles, t, state.y, self.system.keep_activations)
        levels = select(acts, mapped.levels.detach(), switching.levels)
        action = roles.get(levels, Role.ACTION)
        levels = roles.put(levels, Role.EVENT_TIME, state.clock.high, acts & (action < 0))
        status = state.status.masked_fill(acts & (action < 0), int(Status.SUCCESS))
        is_lost = (action == Action.UNDEFINED) | any_of(mapped.y - mapped.y != 0)
        status = status.masked_fill(acts & is_lost, int(Status.NOT_FINITE))
        levels = roles.put(levels, Role.ACTION, float(Action.LOST), acts & is_lost & (action != Action.UNDEFINED))
        switching = switching._replace(levels=levels, limit=switching.limit.masked_fill(acts, FAR))
        y = select(acts & is_lost, state.y, mapped.y)
        state = state._replace(y=y, switching=switching, status=status, steps=state.steps + acts)
        report = report._replace(size=report.size.masked_fill(acts, HOP), status=status, steps=state.steps)
        residuals = with_map(record.residuals, mapped)
        residuals = residuals._replace(held=residuals.held._replace(size=report.size))
        return outcome._replace(state=state, report=report, record=record._replace(residuals=residuals))


def _knots(inputs: SegmentInputs, start: Reading) -> Tensor:
    """The local time of the knot ahead, in each slot that holds one. A slot that `f` has not used has none."""
    local = (start.margins.detach() - inputs.bounds.origin) * inputs.bounds.direction
    return select(start.levels == start.levels, local, torch.inf)
