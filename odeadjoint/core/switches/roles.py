"""What the slots of a row hold beside switches. The loop and the field pass each other numbers through their levels."""

import enum
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from odeadjoint.core.host import select

TIE = 1e-30  # by which a margin is negative if its level is wrong by a tie


class Role(enum.IntEnum):
    """The meaning of a slot's level. Only switches and events have margins."""

    SWITCH = 0
    EVENT = 1  # the sign of an entry of the event function, times its `Arming`
    KNOT = 2  # the piece of a signal. In place of a margin it reads the time of the knot ahead.
    DIRECTION = 3  # of time
    ACTION = 4  # an `Action`, or NaN at the start and after a map
    DELAY = 5  # of the map, for each unit that its margin grows. A map returns the shift of its time here.
    NEXT_JUMP = 6  # its number
    JUMP_TIME = 7  # its local time, or infinity
    REACH = 8  # a signed length of time over which a difference shows the rate of the event function after a reset
    EVENT_COUNT = 9
    EVENT_TIME = 10  # the local time of the last event, or of the start
    DOUBTS = 11  # how many resets had a time without a derivative: at several zeros at once, or a jump across one
    SENSITIVITY = 12  # holds nothing, and says that the crossing of a switch calls for the map too


class Action(enum.IntEnum):
    """Which map a step applies in place of moving. A negative one says why the row has ended."""

    LOST = -4  # the map has given a state that is not finite
    UNDEFINED = -3  # the event function is NaN
    STOPPED_BY_JUMP = -2
    STOPPED = -1
    NONE = 0
    JUMP = 1
    EVENT = 2
    CROSSING = 3  # of a switch, for a state that holds its own sensitivities


class Arming(enum.IntEnum):
    """Whether the next zero of an entry of the event function counts."""

    NO = 1
    YES = 2
    UNLESS_AT_START = 3


class Roles(tuple[Role, ...]):
    """The role of each slot. Slots beyond its end hold switches."""

    @property
    def has_map(self) -> bool:
        return Role.ACTION in self

    @property
    def may_stop(self) -> bool:
        """Whether an event ends a row, so that no pace is too slow for its interval."""
        return Role.EVENT in self and Role.REACH not in self

    def get(self, levels: Tensor, role: Role) -> Tensor:
        """Return the level of the one slot with this role, of shape (rows, 1)."""
        return levels.narrow(1, self.index(role), 1)

    def put(self, levels: Tensor, role: Role, value: Tensor | float, rows: Tensor | None = None) -> Tensor:
        """Return `levels` with `value`, which broadcasts to them, in the slots with this role and in these `rows`."""
        mask = self.mask(role, levels)
        return select(mask if rows is None else mask & rows, value, levels)

    def mask(self, role: Role, levels: Tensor) -> Tensor:
        """Return which columns of `levels` have this role."""
        runs = self._runs(levels.shape[1])
        return torch.cat([levels.new_full((count,), float(found == role)) for found, count in runs]) > 0

    def _runs(self, slots: int) -> Iterator[tuple[Role, int]]:
        roles = [*self, *[Role.SWITCH] * (slots - len(self))]
        return ((role, len([*run])) for role, run in itertools.groupby(roles))
