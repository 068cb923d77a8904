"""Jumps and events as part of the field: the readings by which a loop finds them, and the *map* that applies them.

If a map comes later by `shift`, the state has that much longer on the slope before it, and less on the slope after it.
The map makes both moves itself. Its shift is zero in value, or only takes back a step's overshoot, but it gives the
map's derivative the term for its time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.event_function import EventFunction
from odeadjoint.core.host import select
from odeadjoint.core.interrupts import interruptible
from odeadjoint.core.jumps import JumpTable
from odeadjoint.core.layout import Layout
from odeadjoint.core.switches.event_slots import EventSlots, any_entry, of_first
from odeadjoint.core.switches.holding import Holding, Levels
from odeadjoint.core.switches.roles import TIE, Action, Role, Roles
from odeadjoint.core.torch_private import tree_flatten
from odeadjoint.core.trees import map_tensors

Leaves = list[Tensor]
Slope = Callable[[Leaves], Leaves]  # of a state after the map
Check = Callable[[Any, str], Leaves]  # gives the leaves of what the named function has returned
_CONTINUOUS = 8.0  # times within `Role.REACH`, an overshoot shows that the event function has not jumped to its zero
_MOST_OF = 0.97  # the way back to the zero, which leaves room for rounding and for the error of a delay


class Hybrid(NamedTuple):
    """What interrupts the flow of one solve."""

    jumps: JumpTable | None = None
    event: EventFunction | None = None
    has_sensitivities: bool = False  # whether the state holds its own, which then change at switches and stops too

    def roles(self, entries: int) -> list[Role]:
        """Return the roles of its slots, for an event function with so many entries in a row."""
        of_jumps = [Role.NEXT_JUMP, Role.JUMP_TIME] if self.jumps else []
        of_reset = [Role.REACH, Role.DOUBTS] if self.event and self.event.reset else []
        of_event = [*of_reset, Role.EVENT_COUNT, Role.EVENT_TIME, *[Role.EVENT] * entries] if self.event else []
        return [Role.ACTION, Role.DELAY, *[Role.SENSITIVITY] * self.has_sensitivities, *of_jumps, *of_event]

    def functions(self) -> dict[str, Any]:
        """Return the user's functions by name. Their variables count as those of `f`."""
        found = {"update": self.jumps and self.jumps.update}
        return found | ({"event": self.event.function, "reset": self.event.reset} if self.event else {})

    def parts(self, t: Tensor, y: Any, args: tuple[Any, ...]) -> list[Tensor]:
        """Return its own tensors, and all that the user's functions make of this time and state."""
        found: list[Any] = self.jumps.tensors() if self.jumps else []
        calls = [self.event.function, self.event.reset] if self.event else []
        if self.jumps and self.jumps.update:
            calls.append(partial(self.jumps.update, t.new_zeros((), dtype=torch.int64)))
        found += [interruptible(call, t, map_tensors(Tensor.clone, y), *args) for call in calls if call]
        found += [self.event.given_directions] if self.event else []
        return [x for x in tree_flatten(found)[0] if isinstance(x, Tensor)]

    @property
    def shifts_maps(self) -> bool:
        """Whether the time of a map can have a derivative."""
        resets = self.event is not None and (self.event.reset is not None or self.has_sensitivities)
        return resets or (self.jumps is not None and self.jumps.times is not None)


class HybridCall:
    """The jumps and the event in one call of the field. They take one block of the slots of `holding`."""

    def __init__(
        self, hybrid: Hybrid, holding: Holding, layout: Layout, args: tuple[Any, ...], t: Tensor, y: Leaves
    ) -> None:
        self._hybrid, self._layout, self._args, self._t, self._y = hybrid, layout, args, t, y
        with holding.holding_signals(t):
            values = self._event_values(t, y) if hybrid.event else None
        self._roles = Roles(hybrid.roles(0 if values is None else values.shape[1]))
        self._slots, given = holding.reserve("hybrid", self._roles)
        self._levels, margins = given, torch.ones_like(given)
        if hybrid.jumps:
            self._levels = select(given == given, given, self._placed(Role.NEXT_JUMP, hybrid.jumps.first, given))
        if hybrid.event and values is not None:
            self._event = EventSlots(values, given[:, -values.shape[1] :], hybrid.event.direction_matrix())
            self._margins = self._event.margins(values.detach())
            self._levels = self._placed(Role.EVENT, self._event.levels, self._levels)
            margins = self._placed(Role.EVENT, self._margins, margins)
        holding.report(self._slots, margins, self._levels)

    def mapped(self, given: Levels, before: Leaves, slope: Slope, check: Check) -> list[Tensor]:
        """Return the leaves of the state after the map, and then all levels. `before` is the present slope."""
        assert self._slots is not None and given.shared is not None
        hybrid, jumps, is_jump = self._hybrid, self._hybrid.jumps, self._level(Role.ACTION) == Action.JUMP
        t, y, after, levels = self._t, self._y, None, self._roles.put(self._levels, Role.ACTION, torch.nan)
        number = self._jump_number(given.shared[:, self._slots]) if jumps else None
        back = self._way_back(before) if hybrid.event else None
        if hybrid.shifts_maps:
            shift = self._shift(number, back)
            t, y = t + self._layout.time_of(shift), self._moved(y, shift, before)
        if number is not None:
            y = self._chosen(is_jump, self._jumped(number, t, y, check), y)
        if back is not None:
            y, after, levels = self._after_event(t, y, levels, _Slopes(before, slope, back), check)
        has_ended = self._roles.get(levels, Role.ACTION) < 0
        if jumps and number is not None:
            following = self._placed(Role.NEXT_JUMP, _at(jumps.following, number), levels)
            levels = select(is_jump & ~has_ended, following, levels)
        if hybrid.shifts_maps:
            # Where a row stops, the host moves it to the event's time, unless it holds its own sensitivities.
            onward = -(shift.masked_fill(has_ended, 0.0) if hybrid.has_sensitivities else shift)
            y, levels = self._moved(y, onward, after or slope(y)), self._roles.put(levels, Role.DELAY, shift)
        others = given.own.masked_fill(~has_ended, torch.nan)  # the host needs the slope that led to a stop
        parts = others[:, : self._slots.start], levels, others[:, self._slots.stop :]
        return [*y, torch.cat([x for x in parts if x.shape[1]], dim=1)]

    def _jump_number(self, shared: Tensor) -> Tensor:
        assert self._hybrid.jumps
        number = self._roles.get(shared, Role.NEXT_JUMP).reshape(())
        return select(number < len(self._hybrid.jumps.following), number, 0.0).long()

    def _jumped(self, number: Tensor, t: Tensor, y: Leaves, check: Check) -> Leaves:
        jumps = self._hybrid.jumps
        assert jumps is not None
        if jumps.update:
            return check(interruptible(jumps.update, number, t, self._lent(y), *self._args), "update")
        return [x if table is None else x + _at(table, number) for x, table in zip(y, jumps.amounts, strict=True)]

    def _delay(self) -> Tensor:
        delay = self._level(Role.DELAY)
        return select(delay == delay, delay, 0.0)

    def _overshoot(self) -> Tensor:
        """Return how much later than now the event's zero lies, which is negative if time runs forward."""
        return of_first(self._event.fired(self._margins), self._margins) * self._delay()

    def _is_continuous(self) -> Tensor:
        return self._overshoot().abs() * _CONTINUOUS < self._level(Role.REACH).abs()

    def _has_jumped(self, slope: Leaves) -> Tensor:
        """Return which entries have leapt across zero. A state that sinks slowly into a surface overshoots long too."""
        reach = self._level(Role.REACH)
        earlier, later = (self._margins_at(self._y, x, slope) for x in (-reach, reach))
        return ~self._is_continuous() & (earlier > 0) & (later > 1.5 * self._margins)

    def _way_back(self, slope: Leaves) -> Tensor:
        """Return most of the overshoot, or zero if a state that far back would not be past every zero that fired."""
        back, resets = self._overshoot() * _MOST_OF, Role.REACH in self._roles
        if resets:
            is_short = self._margins_at(self._y, back, slope) >= -TIE
        else:  # a stop may lie on the zero, and the host moves its time
            is_short = self._event.margins(self._event_values(self._t, self._moved(self._y, back, slope)).detach()) >= 0
        is_sound = (self._level(Role.ACTION) == Action.EVENT) & ~any_entry(self._event.fired(self._margins) & is_short)
        return select(is_sound & self._is_continuous() if resets else is_sound, back, 0.0)

    def _shift(self, number: Tensor | None, back: Tensor | None) -> Tensor:
        """Return how much later than now the map's time is, with its derivative."""
        jumps, event, action = self._hybrid.jumps, self._hybrid.event, self._level(Role.ACTION)
        change = torch.zeros_like(action)
        if number is not None and jumps and jumps.times is not None:
            margin = _at(jumps.time_matrix(), number)[:, None] - self._t.reshape(-1, 1)
            change = select((action == Action.JUMP) & (margin - margin == 0), margin - margin.detach(), change)
        if event and (event.reset or self._hybrid.has_sensitivities):
            own = of_first(self._event.fired(self._margins), self._event.margins(self._event.values))
            change = select(action == Action.EVENT, own - own.detach(), change)
        shift = change * self._delay()
        return shift + back if event and event.reset and back is not None else shift  # or overshoots would add up

    def _after_event(
        self, t: Tensor, y: Leaves, levels: Tensor, slopes: "_Slopes", check: Check
    ) -> tuple[Leaves, Leaves | None, Tensor]:
        """Return the state after any event, its slope if that was needed, and the levels."""
        assert self._hybrid.event
        event, action, roles = self._event, self._level(Role.ACTION), self._roles
        values, is_located = event.values.detach(), action == Action.EVENT
        if self._hybrid.jumps:
            values = select(is_located, values, self._event_values(t, y).detach())
        margins, is_undefined = event.margins(values), any_entry(values != values)
        fired = event.fired(margins) & (is_located | ((action == Action.JUMP) & (self._margins >= 0)))
        fires, after = any_entry(fired) & ~is_undefined, None
        if reset := self._hybrid.event.reset:
            past = self._nudged(y, any_entry(fired & (margins >= -TIE)) & is_located, slopes.before)
            y = self._chosen(fires, check(interruptible(reset, t, self._lent(past), *self._args), "reset"), y)
            given = self._margins_at(past, torch.zeros_like(action), slopes.before).minimum(margins)
            on_surface = fired & is_located & ~self._has_jumped(slopes.before)
            sides = self._sides_after_reset(y, after := slopes.after(y), select(fired, given, margins), on_surface)
            is_doubtful = is_located & ((fired.sum(dim=1, keepdim=True) > 1) | ~self._is_continuous())
            levels = roles.put(levels, Role.DOUBTS, self._level(Role.DOUBTS) + 1, is_doubtful)
        else:
            y = self._moved(y, slopes.back, slopes.before)
            sides = select(fires, fired.to(levels.dtype), select(margins < 0, torch.nan, event.levels))
            levels = roles.put(levels, Role.ACTION, is_located.to(levels.dtype) + Action.STOPPED_BY_JUMP, fires)
        levels = roles.put(levels, Role.EVENT_COUNT, self._level(Role.EVENT_COUNT) + 1, fires)
        levels = roles.put(levels, Role.ACTION, float(Action.UNDEFINED), is_undefined)
        return y, after, self._placed(Role.EVENT, sides, levels)

    def _nudged(self, y: Leaves, rows: Tensor, slope: Leaves) -> Leaves:
        """Return the state a rounding further on in these `rows`, for a reset that tests for being past the zero."""
        steps = [x.sgn() * (z.abs() * torch.finfo(z.dtype).eps + 2 * TIE) for x, z in zip(slope, y, strict=True)]
        return self._moved(y, self._level(Role.REACH).sign().masked_fill(~rows, 0.0), steps)

    def _sides_after_reset(self, y: Leaves, slope: Leaves, before: Tensor, located: Tensor) -> Tensor:
        reach = self._level(Role.REACH)
        now, earlier, later = (self._margins_at(y, x, slope) for x in (torch.zeros_like(reach), -reach, reach))
        return self._event.after_reset(before, now, later - earlier, located)

    def _margins_at(self, y: Leaves, step: Tensor, slope: Leaves) -> Tensor:
        t = self._t + self._layout.time_of(step)
        return self._event.margins(self._event_values(t, self._moved(y, step, slope)).detach())

    def _event_values(self, t: Tensor, y: Leaves) -> Tensor:
        assert self._hybrid.event
        return self._hybrid.event.at(t, self._lent(y))

    def _level(self, role: Role) -> Tensor:
        return self._roles.get(self._levels, role)

    def _placed(self, role: Role, columns: Tensor, levels: Tensor) -> Tensor:
        """Return `levels` with these `columns` from the first slot that has the role."""
        start = self._roles.index(role)
        parts = levels[:, :start], columns, levels[:, start + columns.shape[1] :]
        return torch.cat([x for x in parts if x.shape[1]], dim=1)

    def _lent(self, y: Leaves) -> Any:
        """Return a copy of the state, which the user's function may change in place."""
        return self._layout.assemble([x.clone() for x in y])

    def _moved(self, y: Leaves, step: Tensor, slope: Leaves) -> Leaves:
        rates = [select(x - x == 0, x, 0.0) for x in (x.detach() for x in slope)]
        return [(x + self._layout.by_row(step, x) * rate).to(x.dtype) for x, rate in zip(y, rates, strict=True)]

    def _chosen(self, rows: Tensor, new: Leaves, old: Leaves) -> Leaves:
        return [select(self._layout.by_row(rows, b), a.to(b.dtype), b) for a, b in zip(new, old, strict=True)]


class _Slopes(NamedTuple):
    """The flow on both sides of a map."""

    before: Leaves
    after: Slope
    back: Tensor  # the time by which to go back along the first, to get closer to an event's zero


def _at(table: Tensor, number: Tensor) -> Tensor:
    """Return `table[number]` without reading the number in Python."""
    return torch.ops.aten.index.Tensor(table, [number])
