"""Jumps and events as part of the field: the readings by which a loop finds them, and the *map* that applies them.

If a map comes later by `shift`, the state has that much longer on the slope before it, and less on the slope after it.
The map makes both moves itself. Its shift is zero in value, or only takes back a step's overshoot, but it gives the
map's derivative the term for its time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.event_function import EventFunction
from odeadjoint.core.host import select
from odeadjoint.core.interrupts import interruptible
from odeadjoint.core.jumps import JumpTable
from odeadjoint.core.layout import Layout
from odeadjoint.core.switches.holding import Holding
from odeadjoint.core.switches.roles import TIE, Action, Arming, Role, Roles
from odeadjoint.core.torch_private import tree_flatten
from odeadjoint.core.trees import map_tensors

Leaves = list[Tensor]
Slope = Callable[[Leaves], Leaves]  # of a state after the map
Check = Callable[[Any, str], Leaves]  # gives the leaves of what the named function has returned
_LARGEST = 1e30  # stands for an infinite value of the event function
_NEARBY = 1e-3  # of the change over `Role.REACH`, within which a reset has left the state on the event's surface
_UNDONE = 8.0  # times within `Role.REACH`, an overshoot is taken back
_MOST_OF = 0.99  # the way back to the zero, which leaves room for the error of a delay


class Hybrid(NamedTuple):
    """What interrupts the flow of one solve."""

    jumps: JumpTable | None = None
    event: EventFunction | None = None
    has_sensitivities: bool = False  # whether the state holds its own, which then change at switches and stops too

    def roles(self, entries: int) -> list[Role]:
        """Return the roles of its slots, for an event function with so many entries in a row."""
        of_jumps = [Role.NEXT_JUMP, Role.JUMP_TIME] if self.jumps else []
        of_reset = [Role.REACH] if self.event and self.event.reset else []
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
    """The jumps and the event in one call of the field. It takes the first slots of `holding`."""

    def __init__(
        self, hybrid: Hybrid, holding: Holding, layout: Layout, args: tuple[Any, ...], t: Tensor, y: Leaves
    ) -> None:
        self._hybrid, self._layout, self._args, self._t, self._y = hybrid, layout, args, t, y
        self._values = values = self._event_values(t, y) if hybrid.event else None
        self._roles = Roles(hybrid.roles(0 if values is None else values.shape[1]))
        slots, given = holding.reserve("hybrid", self._roles)
        self._levels, margins = given, torch.ones_like(given)
        if hybrid.jumps:
            first = self._placed(Role.NEXT_JUMP, hybrid.jumps.first, given)
            self._levels = select(given == given, given, first)
        if values is not None:
            held, plain = given[:, -values.shape[1] :], values.detach()
            self._sides = select(held == held, held, self._natural_sides(plain))
            self._levels = self._placed(Role.EVENT, self._sides, self._levels)
            margins = self._placed(Role.EVENT, self._margins(plain), margins)
        holding.report(slots, margins, self._levels)

    def mapped(self, shared: Tensor, before: Leaves, slope: Slope, check: Check) -> tuple[Leaves, Tensor]:
        """Return the state and the levels of its slots after the map. `shared` are the levels that all rows share."""
        hybrid, action = self._hybrid, self._level(Role.ACTION)
        t, y, after, levels = self._t, self._y, None, self._roles.put(self._levels, Role.ACTION, torch.nan)
        number = self._jump_number(shared) if hybrid.jumps else None
        if hybrid.shifts_maps:
            shift = self._shift(number, action)
            t, y = t + self._layout.time_of(shift), self._moved(y, shift, before)
        if number is not None:
            y = self._chosen(action == Action.JUMP, self._jumped(number, t, y, check), y)
        if hybrid.event:
            y, after, levels = self._after_event(t, y, levels, before, slope, check)
        if number is not None and hybrid.jumps:
            following = self._placed(Role.NEXT_JUMP, _at(hybrid.jumps.following, number), levels)
            has_ended = self._roles.get(levels, Role.ACTION) < 0
            levels = select((action == Action.JUMP) & ~has_ended, following, levels)
        if hybrid.shifts_maps:
            has_ended = self._roles.get(levels, Role.ACTION) < 0
            # Where a row stops, the host moves it to the event's time.
            back = shift.masked_fill(has_ended, 0.0) if hybrid.has_sensitivities else shift
            y, levels = self._moved(y, -back, after or slope(y)), self._roles.put(levels, Role.DELAY, shift)
        return y, levels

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

    def _shift(self, number: Tensor | None, action: Tensor) -> Tensor:
        """Return how much later than now the map's time is, with its derivative."""
        jumps, event, change = self._hybrid.jumps, self._hybrid.event, torch.zeros_like(action)
        delay = select((delay := self._level(Role.DELAY)) == delay, delay, 0.0)
        if number is not None and jumps and jumps.times is not None:
            margin = _at(jumps.time_matrix(), number)[:, None] - self._t.reshape(-1, 1)
            change = select((action == Action.JUMP) & (margin - margin == 0), margin - margin.detach(), change)
        if self._values is not None and event and (event.reset or self._hybrid.has_sensitivities):
            margins = self._margins(self._values)
            own = select(_first(self._fired(margins)), margins, 0.0).sum(dim=1, keepdim=True)
            # Overshoots would add up over many resets. A longer way back shows that the function itself has jumped.
            is_undone = (own * delay).abs() * _UNDONE < self._level(Role.REACH).abs() if event.reset else own != own
            change = select(action == Action.EVENT, select(is_undone, own, own - own.detach()), change)
        return change * delay

    def _after_event(
        self, t: Tensor, y: Leaves, levels: Tensor, before: Leaves, slope: Slope, check: Check
    ) -> tuple[Leaves, Leaves | None, Tensor]:
        """Return the state after any event, its slope if that was needed, and the levels."""
        assert self._values is not None and self._hybrid.event
        action, reset = self._level(Role.ACTION), self._hybrid.event.reset
        values = (self._event_values(t, y) if self._hybrid.jumps else self._values).detach()
        earlier, is_located = self._margins(self._values.detach()), action == Action.EVENT
        margins = select(is_located, earlier, self._margins(values))
        fired = self._fired(margins) & (is_located | ((action == Action.JUMP) & (earlier >= 0)))
        is_undefined = _any(select(is_located, self._values.detach(), values).isnan())
        fires, after = _any(fired) & ~is_undefined, None
        if reset:
            y = self._chosen(fires, check(interruptible(reset, t, self._lent(y), *self._args), "reset"), y)
            sides = self._sides_after_reset(y, after := slope(y), margins, fired & is_located)
        else:
            y = self._chosen(fires & is_located, self._onto_the_zero(y, before, margins, fired), y)
            sides = select(fires, fired.to(levels.dtype), select(margins < 0, torch.nan, self._sides))
            levels = self._roles.put(levels, Role.ACTION, is_located.to(levels.dtype) + Action.STOPPED_BY_JUMP, fires)
        levels = self._roles.put(levels, Role.EVENT_COUNT, self._level(Role.EVENT_COUNT) + 1, fires)
        levels = self._roles.put(levels, Role.ACTION, float(Action.UNDEFINED), is_undefined)
        return y, after, self._placed(Role.EVENT, sides, levels)

    def _sides_after_reset(self, y: Leaves, slope: Leaves, before: Tensor, located: Tensor) -> Tensor:
        """A state that is left on the surface counts as being on the side that it heads for, or came from."""
        reach = self._level(Role.REACH)
        now, earlier, later = (self._margins_at(y, x, slope) for x in (None, -reach, reach))
        change, side = later - earlier, self._sides.sign()
        is_on_surface = located & (now.abs() <= 2 * before.abs() + _NEARBY * change.abs())
        heading = self._armed(select(change < 0, -side, side), Arming.YES)
        return select(
            is_on_surface, heading, select((now >= 0) | ((now == before) & ~self._fired(now)), self._sides, torch.nan)
        )

    def _onto_the_zero(self, y: Leaves, slope: Leaves, margins: Tensor, fired: Tensor) -> Leaves:
        """Return a state as close to the zero as can be, while not short of it."""
        first = _first(fired)
        back = select(first, margins, 0.0).sum(dim=1, keepdim=True) * self._level(Role.DELAY) * _MOST_OF
        is_past = _any(first & (self._margins_at(y, back, slope, moves_time=False) < 0))
        return self._moved(y, select(is_past, back, 0.0), slope)

    def _margins_at(self, y: Leaves, step: Tensor | None, slope: Leaves, moves_time: bool = True) -> Tensor:
        if step is None:
            return self._margins(self._event_values(self._t, y).detach())
        t = self._t + self._layout.time_of(step) if moves_time else self._t
        return self._margins(self._event_values(t, self._moved(y, step, slope)).detach())

    def _event_values(self, t: Tensor, y: Leaves) -> Tensor:
        assert self._hybrid.event
        return self._hybrid.event.at(t, self._lent(y))

    def _margins(self, values: Tensor) -> Tensor:
        """They are negative at a zero, beyond it, and where the function is NaN."""
        return select(values == values, self._sides.sign() * values.clamp(-_LARGEST, _LARGEST) - TIE, -1.0)

    def _fired(self, margins: Tensor) -> Tensor:
        return (margins < 0) & (self._sides.abs() >= Arming.YES)

    def _natural_sides(self, values: Tensor) -> Tensor:
        """A zero lies on the side from which no event can come, if there is one."""
        directions = self._directions()
        side = select(values == 0, select(directions < 0, -1.0, torch.ones_like(directions)), values.sign())
        return select(values == values, self._armed(side, Arming.UNLESS_AT_START), float(Arming.YES))

    def _armed(self, side: Tensor, without_direction: Arming) -> Tensor:
        directions = self._directions()
        arming = (side * directions < 0).to(side.dtype) + Arming.NO
        return side * select(directions == 0, float(without_direction), arming)

    def _directions(self) -> Tensor:
        assert self._hybrid.event
        return self._hybrid.event.direction_matrix()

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

    def _moved(self, y: Leaves, step: Tensor, slope: Sequence[Tensor]) -> Leaves:
        rates = [select(x - x == 0, x, 0.0) for x in (x.detach() for x in slope)]
        return [(x + self._layout.by_row(step, x) * rate).to(x.dtype) for x, rate in zip(y, rates, strict=True)]

    def _chosen(self, rows: Tensor, new: Leaves, old: Leaves) -> Leaves:
        return [select(self._layout.by_row(rows, b), a.to(b.dtype), b) for a, b in zip(new, old, strict=True)]


def _at(table: Tensor, number: Tensor) -> Tensor:
    """Return `table[number]` without reading the number in Python."""
    return torch.ops.aten.index.Tensor(table, [number])


def _any(flags: Tensor) -> Tensor:
    return flags if flags.shape[1] == 1 else flags.any(dim=1, keepdim=True)


def _first(flags: Tensor) -> Tensor:
    """Return only the first flag that is set in each row."""
    if flags.shape[1] == 1:
        return flags
    numbers = torch.arange(flags.shape[1], device=flags.device)
    return numbers == select(flags, numbers, flags.shape[1]).amin(dim=1, keepdim=True)
