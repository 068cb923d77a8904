"""Extrapolation of `f` in time, for a stage that lies beyond the end of a segment.

Kvaerno's third stage lies a quarter of a step beyond the step's end, where `f` may jump or not exist. Clamping its time
would cost the method three orders. So `f` is extrapolated from within the step, at the stage's own state.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.host import summable
from odeadjoint.core.vector_field import StiffField
from odeadjoint.solvers.segment import Clock, SegmentBounds, moments
from odeadjoint.solvers.steppers.implicit.krylov import Operator

_NODES = (1.0, 0.75, 0.25, 0.0)  # Chebyshev nodes


def stage_times(
    field: StiffField, bounds: SegmentBounds, clock: Clock, size: Tensor, nodes: tuple[float, ...]
) -> list[list[Tensor]]:
    """For each stage, the times at which to call `f`. A row that stays within the segment repeats its one time."""
    times = [[moment.t] for moment in moments(bounds, clock, size, nodes)]
    for own, node in zip(times, nodes, strict=True):
        if node > 1 and field.may_read_time:
            fits = node * size <= (bounds.end - clock.high) - clock.low
            if not field.skips(fits):
                own[:] = [own[0].where(fits, moment.t) for moment in moments(bounds, clock, size, _NODES)]
    return times


class Activations(NamedTuple):
    """The activations of an extrapolated field."""

    parts: list[Any]  # one for each time
    is_beyond: Tensor | None  # with several times, one in the rows whose times differ, and otherwise zero


class Extrapolated:
    """A `StiffField` extrapolated in time to a stage's `node`. Its times are lists."""

    may_read_time = True

    def __init__(self, field: Any, node: float) -> None:
        """`field` may be a plain function if only `__call__` is used."""
        self._field: StiffField = field
        self._weights = [math.prod((node - b) / (a - b) for b in _NODES if b != a) for a in _NODES]

    def __call__(self, t: Any, y: Tensor) -> Tensor:
        return self._blend([self._field(time, y) for time in t])

    def linearize(self, t: Any, y: Tensor) -> tuple[Tensor, Activations]:
        slopes, parts = zip(*(self._field.linearize(time, y) for time in t), strict=True)
        return self._blend(slopes), Activations(list(parts), (t[0] != t[-1]).to(y.dtype) if len(t) > 1 else None)

    def vjp(self, activations: Any, cotangent: Tensor, parameters: bool) -> tuple[Tensor, Sequence[Tensor | None]]:
        """The weights go on the cotangent, because fused kernels add up the parameters' gradients as they come."""
        parts, is_beyond = activations
        if is_beyond is None:
            return self._field.vjp(parts[0], cotangent, parameters)
        shares = self._shares(is_beyond)
        products = (self._field.vjp(x, cotangent * share, parameters) for x, share in zip(parts, shares, strict=True))
        pulled, grads = zip(*products, strict=True)
        return sum(pulled[1:], pulled[0]), [_total(terms) for terms in zip(*grads, strict=True)]

    def jacobian(self, activations: Any, like: Tensor) -> Tensor:
        """It adds one Jacobian at a time, so that a kernel need not hold them all."""
        parts, is_beyond = activations
        if is_beyond is None:
            return self._field.jacobian(parts[0], like)
        pairs = zip(parts, self._shares(is_beyond), strict=True)
        return functools.reduce(torch.add, (share[:, :, None] * self._field.jacobian(x, like) for x, share in pairs))

    def jvp(self, activations: Any, like: Tensor) -> Operator | None:
        products = [product for x in activations.parts if (product := self._field.jvp(x, like))]
        return (lambda v: self._blend(x(v) for x in products)) if len(products) == len(activations.parts) else None

    def skips(self, finished: Tensor) -> bool:
        return self._field.skips(finished)

    def _shares(self, is_beyond: Tensor) -> list[Tensor]:
        """Return each row's weight of each time. A row that stays within the segment uses the first alone."""
        first, *others = (is_beyond * weight for weight in self._weights)
        return [first + (1 - is_beyond), *others]

    def _blend(self, values: Iterable[Tensor]) -> Tensor:
        """Return the Lagrange combination of `values`, in a form that is exact where all are equal."""
        total = first = next(rest := iter(values))
        for weight, value in zip(self._weights[1:], rest, strict=False):
            total = torch.add(total, value - first, alpha=weight)
        return total


def _total(grads: Sequence[Tensor | None]) -> Tensor | None:
    terms = [summable(x) for x in grads if x is not None]
    return sum(terms[1:], terms[0]) if terms else None
