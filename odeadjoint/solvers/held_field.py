"""A vector field whose switches are held, and what a step's report says of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.host import safe_for_where, select
from odeadjoint.core.switches.roles import Action, Role, Roles
from odeadjoint.solvers.tape import Residuals, StepReport

HOP = 1e-30  # the reported size of a step that only lets go of a switch


class Holds(NamedTuple):
    """The entries that follow a `StepReport` if switches are held. Each has shape (rows, 1), or (rows, slots)."""

    released: Any  # the slot that is let go after the step, or -1
    delay: Any  # of its crossing, for each unit that its margin grows. Zero if no term is needed.
    levels: Any  # during the step

    @staticmethod
    def of(report: Tensor) -> "Holds":
        own = report[len(StepReport._fields) :]
        return Holds(own[0], own[1], own[2:, :, 0].transpose(0, 1))

    def stacked(self) -> Tensor:
        return torch.cat([self.released[None], self.delay[None], self.levels.transpose(0, 1)[:, :, None]])


class Reading(NamedTuple):
    """One evaluation of a field with held switches."""

    slope: Tensor
    margins: Tensor
    levels: Tensor  # those that it used, so none is free unless its slot is unused
    activations: Any


class MapResiduals(NamedTuple):
    """What the transpose of a map needs."""

    rows: Tensor  # one where it was applied
    activations: Any


class Mapped(NamedTuple):
    """The result of a map. Rows to which it does not apply have their old state and levels."""

    y: Tensor
    levels: Tensor
    residuals: MapResiduals | None  # None if it was skipped, or nothing is kept


class HeldResiduals(NamedTuple):
    """What the transpose of a step needs for the switches."""

    size: Tensor  # as reported
    released: Tensor
    delay: Tensor
    first_slope: Tensor
    last_slope: Tensor
    first_activations: Any
    last_activations: Any  # None if they are those of the FSAL stage
    of_map: "MapResiduals | None" = None


def held_residuals(
    residuals: Residuals, size: Tensor, holds: Holds, start: Reading, end: Reading, ends_with_a_stage: bool
) -> Residuals:
    last = None if ends_with_a_stage else end.activations
    return residuals._replace(held=HeldResiduals(size, *holds[:2], start.slope, end.slope, start.activations, last))


class HeldField:
    """`field` with its switches at `levels`, for any stepper. The field takes them as further columns of the time."""

    def __init__(self, field: Any, levels: Tensor) -> None:
        self._field, self.levels = field, levels
        self._latest: tuple[Tensor, Reading] | None = None

    def read(self, t: Tensor, y: Tensor, keeps_activations: bool = False) -> Reading:
        wide, slots = torch.cat([t, self.levels], dim=1), self.levels.shape[1]
        result, activations = self._field.linearize(wide, y) if keeps_activations else (self._field(wide, y), None)
        slope, margins, levels = map(safe_for_where, result.split([y.shape[1], slots, slots], dim=1))
        reading = Reading(slope, margins, levels, activations)
        self._latest = y, reading
        return reading

    def map(self, roles: Roles, t: Tensor, y: Tensor, keeps_activations: bool = False) -> Mapped:
        """Apply the map in the rows whose levels call for it. Those that jump must all be at the same jump."""
        levels, rows = self.levels, roles.get(self.levels, Role.ACTION) > 0
        if self.skips(~rows):
            return Mapped(y, levels, None)
        # Another row's state may be outside the map's domain, and zero times NaN would spoil a shared gradient.
        stand_in = y if len(y) == 1 else select(rows, y, y.detach().index_select(0, rows.to(y.dtype).argmax(dim=0)))
        wide = torch.cat([t, levels], dim=1)
        wide = torch.cat([wide, torch.cat([t[:1], _shared(roles, levels)], dim=1)])
        result, kept = (
            self._field.linearize(wide, stand_in) if keeps_activations else (self._field(wide, stand_in), None)
        )
        after, new = result[:, -y.shape[1] - levels.shape[1] :].split([y.shape[1], levels.shape[1]], dim=1)
        residuals = MapResiduals(rows.to(y.dtype), kept) if keeps_activations else None
        return Mapped(select(rows, after, y), select(rows, new, levels), residuals)

    def latest_at(self, y: Tensor) -> Reading | None:
        """The last evaluation, if it was of this very tensor."""
        return self._latest[1] if self._latest and self._latest[0] is y else None

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return self.read(t, y).slope

    def linearize(self, t: Tensor, y: Tensor) -> tuple[Tensor, Any]:
        reading = self.read(t, y, keeps_activations=True)
        return reading.slope, reading.activations

    def vjp(self, activations: Any, cotangent: Tensor, parameters: bool) -> tuple[Tensor, Sequence[Tensor | None]]:
        return self._field.vjp(activations, cotangent, parameters)

    def jacobian(self, activations: Any, like: Tensor) -> Tensor:
        return self._field.jacobian(activations, like)

    def jvp(self, activations: Any, like: Tensor) -> Callable[[Tensor], Tensor] | None:
        return self._field.jvp(activations, like)

    def skips(self, finished: Tensor) -> bool:
        return hasattr(self._field, "skips") and self._field.skips(finished)

    @property
    def may_read_time(self) -> bool:
        return self._field.may_read_time

    @property
    def second(self) -> "HeldField":
        return _HeldSecond(self._field.second, self.levels)


class _HeldSecond(HeldField):
    """The second function of a field at the same levels. It gives no readings."""

    @property
    def constant_jacobian(self) -> Tensor | None:
        return self._field.constant_jacobian

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return self._field(torch.cat([t, self.levels], dim=1), y)

    def linearize(self, t: Tensor, y: Tensor) -> tuple[Tensor, Any]:
        return self._field.linearize(torch.cat([t, self.levels], dim=1), y)


def _shared(roles: Roles, levels: Tensor) -> Tensor:
    """Return one row of levels, with the number of the jump that any rows take."""
    if len(levels) == 1 or Role.NEXT_JUMP not in roles:
        return levels[:1]
    numbers = select(roles.get(levels, Role.ACTION) == Action.JUMP, roles.get(levels, Role.NEXT_JUMP), 0.0)
    return roles.put(levels[:1], Role.NEXT_JUMP, numbers.amax(dim=0, keepdim=True))


def with_map(residuals: Residuals, mapped: Mapped) -> Residuals:
    return residuals._replace(held=residuals.held._replace(of_map=mapped.residuals))
