"""Calling `f` with its switches held at given levels, which makes it smooth."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.host import requires_grad, select
from odeadjoint.core.layout import Layout
from odeadjoint.core.switches import rules
from odeadjoint.core.switches.roles import TIE, Role
from odeadjoint.core.switches.sites import Site, user_site
from odeadjoint.core.switches.table import NESTED, STOPS, Switches
from odeadjoint.core.torch_private import active_transforms, saved_tensor_hooks

_thread = threading.local()


class MovingStops(NamedTuple):
    """Stops that require grad. Each is a switch whose level says on which side of the stop `f` is called."""

    times: Tensor  # (count,), or (count, rows)
    eps: float  # the precision with which `f` can tell the two sides apart


def moving_stops(stops: Any, layout: Layout) -> MovingStops | None:
    """Those of the caller's `stops` that require grad, if any do."""
    if not requires_grad(stops):
        return None
    given = [x for x in tensors_in([stops]) if requires_grad(x)]
    eps = max(torch.finfo(x).eps for x in (layout.time_dtype, *(x.dtype for x in given)))
    times = stops if isinstance(stops, Tensor) and stops.ndim else torch.stack(given)
    return MovingStops(times.to(layout.dtype).to(layout.device), eps)


class Levels(NamedTuple):
    """The levels that one call is given."""

    own: Tensor  # (rows, slots)
    shared: Tensor | None = None  # (1, slots), if the call asks for the map. They say which jump is meant.

    @staticmethod
    def of(t: Tensor, shared: Tensor | None) -> "Levels":
        return Levels(t[:, 1:].detach(), None if shared is None else shared[:, 1:].detach())


class HeldCall(NamedTuple):
    slopes: list[Tensor]
    readings: Tensor  # (rows, 2 * slots): each slot's margin, and then the level that it had
    unknown: set[Site]  # which may be new switches, and were not held
    mapped: Sequence[Tensor] = ()  # if a map was asked for: the leaves of the state after it, and then the levels


class Holding(TorchFunctionMode):
    """One call of `f`. `levels` has shape (rows, slots). A level of NaN is *free*, and takes its natural value."""

    def __init__(self, switches: Switches, levels: Tensor, layout: Layout) -> None:
        super().__init__()
        self.table, self._levels, self._layout = switches, levels, layout
        self._site: Site | str = STOPS
        self._calls, self.unknown = Counter[Site | str](), set[Site]()
        self._parts: list[tuple[slice, Tensor, Tensor]] = []
        self._context, self._is_suspended = _context(), False
        self._direction: Tensor | None = None
        self.time: Tensor | None = None  # that the present function was given

    def call(self, f: Callable[[Tensor], Any], t: Tensor, stops: MovingStops | None) -> Any:
        """Return `f(t)`. Afterwards `readings` and `unknown` tell what it met."""
        t = self._beside(stops, t) if stops else t
        # Compiled code would hide its functions from this mode.
        stance = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        with self.holding_signals(t), stance, self:
            return f(t)

    @contextmanager
    def holding_signals(self, t: Tensor) -> Iterator[None]:
        """The context of a function that is given the time `t`."""
        outer, _thread.holding, self.time = active_holding(), self, t
        try:
            yield
        finally:
            _thread.holding = outer

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, table = getattr(func, "__name__", ""), self.table
        if self._is_suspended or name not in rules.NAMES:
            return func(*args, **kwargs)
        if (rule := rules.rule_for(func, args, kwargs)) and (site := user_site()):
            if not table.holds(site, is_kink=name in rules.KINKS):
                self.unknown |= {site} - table.ignored if name not in rules.KINKS else set()
            elif _context() != self._context:
                table.refuse(site, NESTED)
            else:
                self._site = site
                return rule(self)
        return func(*args, **kwargs)

    def compare(self, natural: Tensor, gap: Tensor) -> Tensor:
        if (place := self._place(gap, 1)) is None:
            return natural
        level = self._level(place, natural, gap)
        margin = _signed(select(level > 0, gap, -gap), level != natural.to(level.dtype), level)
        self._parts.append((place[0], self._as_rows(margin, place), self._as_rows(level, place)))
        return level > 0

    def staircase(self, natural: Tensor, x: Tensor, edges: rules.Edges) -> Tensor:
        if (place := self._place(x, 2)) is None:
            return natural
        level = self._level(place, natural.detach(), x)
        lower, upper = edges(level)
        # Edges take the two slots in turn, so that an edge has the same one from both sides.
        is_even, found = (level / 2).floor() * 2 == level, natural.detach().to(level.dtype)
        above, below = _signed(x - lower, found < level, level), _signed(upper - x, found > level, level)
        margins = select(is_even, above, below), select(is_even, below, above)
        rows = [self._as_rows(part, place) for part in (*margins, level)]
        self._parts.append((place[0], torch.cat(rows[:2], dim=1), torch.cat([rows[2], rows[2]], dim=1)))
        return level.to(natural.dtype)

    def reserve(self, key: Hashable, roles: Sequence[Role]) -> tuple[slice | None, Tensor]:
        """Slots with these `roles`, and their levels. Until the table has settled there are none, and all is free."""
        slots, levels = self.table.reserve(key, roles), self._levels
        if slots is None or slots.stop > levels.shape[1]:
            return None, levels.new_full((len(levels), len(roles)), torch.nan)
        return slots, levels[:, slots]

    def next_key(self, site: Site) -> Hashable:
        """What tells this call at `site` from the others in one call of `f`."""
        self._calls[site] += 1
        return site, self._calls[site]

    def direction(self) -> Tensor:
        """That of time, of shape (rows, 1). It is forward if the loop has not said."""
        if self._direction is None:
            slots, given = self.reserve("direction", [Role.DIRECTION])
            self._direction = select(given == given, given, 1.0)
            self.report(slots, torch.ones_like(given), self._direction)
        return self._direction

    def report(self, slots: slice | None, margins: Tensor, levels: Tensor) -> None:
        """Give the readings of slots from `reserve`."""
        if slots is not None:
            self._parts.append((slots, margins, levels))

    def _place(self, operand: Tensor, slots_each: int) -> tuple[slice, int] | None:
        """The slots of the present switch and the dimension of the rows in its `operand`, if it is held."""
        rows, site = self._layout.rows, self._site
        self._calls[site] += 1
        self.table.eps = max(self.table.eps, torch.finfo(operand.dtype).eps)
        if not operand.numel():
            return None
        key, axes = (
            (site, self._calls[site], operand.shape, slots_each),
            [i for i, n in enumerate(operand.shape) if n == rows],
        )
        if (axis := self.table.axis(site, key, axes) if rows > 1 else 0) is None:
            return None
        slots = self.table.slots(site, key, slots_each * operand.numel() // rows, is_staircase=slots_each > 1)
        return None if slots is None or slots.stop > self._levels.shape[1] else (slots, axis)

    def _level(self, place: tuple[slice, int], natural: Tensor, operand: Tensor) -> Tensor:
        """A staircase is held while either of its slots is."""
        (slots, axis), levels = place, self._levels
        width = operand.numel() // len(levels)
        held = levels[:, slots.start : slots.start + width]
        if slots.stop > slots.start + width:
            held = select(held == held, held, levels[:, slots.start + width : slots.stop])
        held = held.reshape(operand.movedim(axis, 0).shape).movedim(0, axis) if axis else held.reshape(operand.shape)
        held = held.to(operand.device)
        return select(held == held, held, natural.to(held.dtype))

    def _as_rows(self, x: Tensor, place: tuple[slice, int]) -> Tensor:
        return (x.movedim(place[1], 0) if place[1] else x).reshape(len(self._levels), -1).to(self._levels)

    def readings(self) -> Tensor:
        """A slot that this call has not used is free, and far from a crossing."""
        margins, levels, done, given = list[Tensor](), list[Tensor](), 0, self._levels
        parts: list[Any] = [*sorted(self._parts, key=lambda x: x[0].start), (slice(given.shape[1], None), None, None)]
        for slots, margin, level in parts:
            if slots.start > done:
                margins.append(torch.ones_like(given[:, done : slots.start]))
                levels.append(torch.full_like(given[:, done : slots.start], torch.nan))
            if margin is not None:
                margins.append(margin)
                levels.append(level)
            done = slots.stop
        return torch.cat([*margins, *levels], dim=1) if margins else given

    def _beside(self, stops: MovingStops, t: Tensor) -> Tensor:
        """`t`, or the nearest time on the held side of a stop that it has just passed."""
        times, now = stops.times.movedim(0, -1), t.detach()[..., None]
        natural = now > times
        is_after = self.compare(natural, t[..., None] - times)
        gap = 2 * stops.eps * times.detach().abs() + torch.finfo(times.dtype).tiny
        beside, differs = (
            times.detach() + select(is_after, gap, -gap),
            (is_after.to(times.dtype) - natural.to(times.dtype)).abs(),
        )
        count = differs.sum(dim=-1)
        return select(count > 0, ((beside * differs).sum(dim=-1) / count.clamp(min=1)).to(t.dtype), t)


def active_holding() -> Holding | None:
    """The call of `f` that is under way in this thread, if its switches are held."""
    return getattr(_thread, "holding", None)


def _context() -> tuple[Any, int]:
    """It differs under `checkpoint`, which calls its part again unheld, and in a transform, which keeps margins in."""
    return saved_tensor_hooks(), len(active_transforms())


def _signed(margin: Tensor, is_wrong: Tensor, like: Tensor) -> Tensor:
    """`margin`, made negative also where a level is wrong by a tie."""
    return margin.to(like.dtype) - TIE * is_wrong.to(like.dtype)
