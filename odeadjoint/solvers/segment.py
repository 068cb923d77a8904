"""Segments of a solve on the device: the clock, the bounds and the right-hand side that a step is given."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from odeadjoint.core.host import constant
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.core.vector_field import VectorField


class Clock(NamedTuple):
    """Local time as a sum of two floats, so that a step far below the spacing of `high` still counts."""

    high: Tensor
    low: Tensor

    def after(self, size: Tensor) -> "Clock":
        increment = self.low + size
        high = self.high + increment
        absorbed = high - self.high
        return Clock(high, (self.high - (high - absorbed)) + (increment - absorbed))  # Knuth's two-sum


class SegmentBounds(NamedTuple):
    """A `Segment` on the device, each entry of shape (rows, 1)."""

    origin: Tensor
    direction: Tensor
    start: Tensor
    end: Tensor
    earliest: Tensor
    latest: Tensor
    longest_step: Tensor  # with fixed steps, their size

    def field_time(self, high: Tensor, offset: Tensor) -> Tensor:
        return torch.addcmul(self.origin, self.direction, high + offset).clamp(self.earliest, self.latest)


class Moment(NamedTuple):
    """When a stage is evaluated: the time that `f` sees, and the local time `high + offset`."""

    t: Tensor
    high: Tensor
    offset: Tensor
    stage: int = 0


class Switching(NamedTuple):
    """What the loop carries if switches are held. The first four have shape (rows, slots), and the rest (rows, 1)."""

    levels: Tensor  # NaN where free
    pending: Tensor  # one for a slot that has crossed, and is still held
    delays: Tensor  # of those crossings, as in `Holds`
    depths: Tensor  # by how much a slot last overshot, until it gets clear of its switch
    limit: Tensor  # on the next step's size
    slack: Tensor  # a factor on how far a step may overshoot
    returns: Tensor  # crossings that went straight back
    due: Tensor  # the `Action` that a crossing has called for, and that waits for the hops
    bounces: Tensor  # events in a row that have followed each other at once


class System(Protocol):
    """A hashable right-hand side. It returns the slope, and whatever should be kept for a backward pass."""

    def __call__(self, field: VectorField, data: Any, moment: Moment, y: Tensor, /) -> tuple[Tensor, Any]: ...


@dataclass(frozen=True)
class Forward:
    """The system `y' = f(t, y)`."""

    keep_activations: bool

    def __call__(self, field: VectorField, data: Any, moment: Moment, y: Tensor) -> tuple[Tensor, Any]:
        return field.linearize(moment.t, y) if self.keep_activations else (field(moment.t, y), None)


class SegmentInputs(NamedTuple):
    """What stays the same throughout a segment."""

    bounds: SegmentBounds
    tolerances: Tolerances
    data: Any  # for the system or the stepper
    step_times: Tensor | None = None  # (rows, count): rising local times at which steps must end, then infinity
    at_step_times: Any = None  # for a body that changes the state there


def moments(bounds: SegmentBounds, clock: Clock, size: Tensor, fractions: tuple[float, ...]) -> list[Moment]:
    """The moments at `fractions` of a step."""
    offsets = torch.addcmul(clock.low, constant(fractions, size).view(-1, 1, 1), size)
    times = bounds.field_time(clock.high, offsets)
    pairs = zip(times.unbind(), offsets.unbind(), strict=True)
    return [Moment(t, clock.high, offset, stage) for stage, (t, offset) in enumerate(pairs)]
