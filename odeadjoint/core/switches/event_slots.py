"""The slots of an event function's entries. Each holds the side of its zero on which the state is."""

import torch
from torch import Tensor

from odeadjoint.core.host import select
from odeadjoint.core.switches.roles import TIE, Arming

_LARGEST = 1e30  # stands for an infinite value
_NEARBY = 1e-3  # of the change over a reach, within which a reset has left the state on the surface


class EventSlots:
    """`values` are those of the function, and `held` the levels given, both of shape (rows, entries)."""

    def __init__(self, values: Tensor, held: Tensor, directions: Tensor) -> None:
        self.values, self._directions = values, directions
        self.levels = select(held == held, held, self._natural(values.detach()))

    def margins(self, values: Tensor) -> Tensor:
        """Return numbers that are negative at a zero, beyond it, and where the function is NaN."""
        return select(values == values, self.levels.sign() * values.clamp(-_LARGEST, _LARGEST) - TIE, -1.0)

    def fired(self, margins: Tensor) -> Tensor:
        return (margins < 0) & (self.levels.abs() >= Arming.YES)

    def after_reset(self, before: Tensor, now: Tensor, change: Tensor, is_located: Tensor) -> Tensor:
        """Return the levels, given the margins `before` and `now`, and their `change` along the new slope.

        A state that is left on a surface counts as being on the side that it heads for, or else that it came from.
        """
        side, stays = self.levels.sign(), (now >= 0) | ((now == before) & ~self.fired(now))
        is_on_surface = is_located & (now.abs() <= 2 * before.abs() + _NEARBY * change.abs())
        heading = self._armed(select(change < 0, -side, side), Arming.YES)
        return select(is_on_surface, heading, select(stays, self.levels, torch.nan))

    def _natural(self, values: Tensor) -> Tensor:
        """A zero lies on the side from which no event can come, if there is one."""
        at_zero = select(self._directions < 0, -1.0, torch.ones_like(self._directions))
        levels = self._armed(select(values == 0, at_zero, values.sign()), Arming.UNLESS_AT_START)
        return select(values == values, levels, float(Arming.YES))

    def _armed(self, side: Tensor, without_direction: Arming) -> Tensor:
        arming = (side * self._directions < 0).to(side.dtype) + Arming.NO
        return side * select(self._directions == 0, float(without_direction), arming)


def any_entry(flags: Tensor) -> Tensor:
    return flags if flags.shape[1] == 1 else flags.any(dim=1, keepdim=True)


def of_first(flags: Tensor, values: Tensor) -> Tensor:
    """Return each row's value at the first flag that is set, or zero."""
    if flags.shape[1] > 1:
        numbers = torch.arange(flags.shape[1], device=flags.device)
        flags = numbers == select(flags, numbers, flags.shape[1]).amin(dim=1, keepdim=True)
    return select(flags, values, 0.0).sum(dim=1, keepdim=True)
