"""The term that a switch adds to the gradient.

If a crossing comes later by `shift`, the state gains `(slope before - slope after) * shift`. The shift is the change of
the switch's margin times its `delay` (Galan, Feehery and Barton 1999, Parametric sensitivity functions for hybrid
discrete/continuous systems). Slots that cross together all take their shifts from the state before the first of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.frame import Frame, Function
from odeadjoint.core.host import Array, constant, select, upload
from odeadjoint.core.switches.roles import Role, Roles
from odeadjoint.core.totals import accumulate
from odeadjoint.sensitivity import time_gradients
from odeadjoint.solvers.held_field import HOP, HeldField, HeldResiduals, Holds
from odeadjoint.solvers.segment import SegmentBounds
from odeadjoint.solvers.steppers.base import BackwardStep
from odeadjoint.solvers.tape import StepReport


class CrossingSweep(NamedTuple):
    """What the backward loop carries for the switches."""

    next_slope: Tensor  # with which the following step began, or NaN if none follows
    seeds: Tensor  # the cotangents that hops have gathered for the margins at the end of the step before them


def start_sweep(y: Tensor, slots: int) -> CrossingSweep:
    return CrossingSweep(torch.full_like(y, torch.nan), y.new_zeros(len(y), slots))


def add_crossing_term(
    step: BackwardStep, held: HeldResiduals, sweep: CrossingSweep, stage: int | None
) -> CrossingSweep:
    """Pull the cotangents after `step` back through the crossing at its end, in place. `stage` is the FSAL one."""
    after, has_moved, is_step = step.after, held.size > HOP, held.size > 0
    jump = select(sweep.next_slope == sweep.next_slope, held.last_slope - sweep.next_slope, 0.0)
    own = constant(tuple(range(sweep.seeds.shape[1])), jump) == held.released
    term = (jump * after.y).sum(dim=1, keepdim=True) * held.delay
    seeds = sweep.seeds + term.where(own & is_step & (held.delay != 0), 0.0)
    due = seeds.where(has_moved, 0.0)
    if not step.field.skips(due == 0):
        activations = step.activations[stage or 0] if held.last_activations is None else held.last_activations
        cotangent = torch.cat([torch.zeros_like(jump), due, torch.zeros_like(due)], dim=1)
        pulled, gradients = step.field.vjp(activations, cotangent, True)
        accumulate(step.totals, gradients)
        step.after = after._replace(y=after.y + pulled)
    return CrossingSweep(select(is_step, held.first_slope, sweep.next_slope), seeds.masked_fill(has_moved, 0.0))


class PlainCrossings:
    """Replays steps and their crossings under plain autograd, by moves along the flow that are zero in value.

    Steps must be taken with `frame` and `field`, whose levels are those of the present step.
    """

    def __init__(self, frame: Frame, field: Any, plain: Tensor, roles: Roles) -> None:
        self._outer, self._plain, self._roles = frame, plain, roles
        self._shifts_maps = roles.has_map and field.watch.options.hybrid.shifts_maps
        self._held, self.field = HeldField(frame.f, plain), HeldField(field, plain)
        self.frame = frame._replace(f=self._held)
        self._is_open = np.zeros(len(plain), dtype=bool)  # the rows whose state is that at a moved crossing
        self._landing: list[Tensor] = []  # of each row's last step that moved: its time, state and levels
        self._shift: Any = None

    def step(self, take: Callable[..., Any], inputs: Any, report: Array, y: Tensor) -> tuple[Tensor, Any]:
        """`take(inputs, clock, y)` gives a step's last state and its stages."""
        with self._outer.outside():
            stacked = upload(report[:, :, None], self._plain)
            (high, low, size), holds, bounds = stacked[:3].unbind(), Holds.of(stacked), SegmentBounds(*inputs.bounds)
            size = size.masked_fill(size <= HOP, 0.0)
            clock, end = torch.stack([high, low, size]), bounds.field_time(high, low + size)
            delays = holds.delay * (constant(tuple(range(holds.levels.shape[1])), size) == holds.released)
        moves, (_, delay, *levels) = StepReport.of(report).size > HOP, report[len(StepReport._fields) :]
        acts = levels[self._roles.index(Role.ACTION)] > 0 if self._roles.has_map else np.zeros_like(moves)
        self.field.levels, self._held.levels = holds.levels, self._outer.lift(holds.levels.contiguous())
        if (closing := self._is_open & (moves | acts)).any():
            y, self._is_open = self._move(y, closing, torch.zeros_like(self._shift)), self._is_open & ~closing
        y, stages = take(inputs, clock, y)
        new, rows = [self._outer.lift(end), y, self._held.levels], self._mask(moves)
        self._landing = [select(rows, a, b) for a, b in zip(new, self._landing or new, strict=True)]
        if delay.any():
            y, self._is_open = self._move(y, delay != 0, self._crossing_shift(delays)), self._is_open | (delay != 0)
        return self._mapped(self._outer.lift(end), y) if acts.any() else y, stages

    def _mapped(self, t: Tensor, y: Tensor) -> Tensor:
        """The map's own moves are right only to first order, so it is told to make none."""
        roles, before = self._roles, self._held
        if not self._shifts_maps:
            return before.map(roles, t, y).y
        acts = roles.get(before.levels, Role.ACTION) > 0

        def own_shift(t: Tensor, y: Tensor) -> Tensor:
            return roles.get(before.map(roles, t, y).levels, Role.DELAY)

        shift = time_gradients.event_shift(own_shift, t, y, acts.to(y.dtype), lambda x: _moved(before, t, y, x))
        shift = shift + select(acts, own_shift(t, y).detach(), 0.0)
        still = HeldField(self._outer.f, roles.put(before.levels, Role.DELAY, 0.0))
        mapped = still.map(roles, t + shift, _moved(before, t, y, shift))
        after = HeldField(self._outer.f, roles.put(before.levels, Role.SWITCH, torch.nan, acts))
        return _moved(after, t + shift, mapped.y, -shift)

    def final_state(self, y: Tensor) -> Tensor:
        """A crossing at the very end has no term."""
        return select(self._mask(self._is_open), self._landing[1], y) if self._is_open.any() else y

    def _crossing_shift(self, delays: Tensor) -> Tensor:
        t, y, levels = self._landing
        before = HeldField(self._outer.f, levels)

        def margins(t: Tensor, y: Tensor) -> Tensor:
            return before.read(t, y).margins

        return time_gradients.event_shift(margins, t, y, self._outer.lift(delays), lambda x: _moved(before, t, y, x))

    def _move(self, y: Tensor, rows: Array, shift: Tensor) -> Tensor:
        """Take these rows from the last shift to this one, with the present levels."""
        last = torch.zeros_like(shift) if self._shift is None else self._shift
        self._shift = select(self._mask(rows), shift, last)
        return _moved(self._held, self._landing[0] + last, y, self._shift - last)

    def _mask(self, rows: Array) -> Tensor:
        return self._outer.lift(upload(rows[:, None], self._plain))


def _moved(f: Function, t: Tensor, y: Tensor, shift: Tensor) -> Tensor:
    return time_gradients.move(f, t[None], y[None], shift[None])[0]
