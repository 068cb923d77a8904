"""Simplified Newton iterations for one stage (Hairer and Wanner, section IV.8). Each row converges on its own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.tolerances import Tolerances
from odeadjoint.solvers.control import HUGE
from odeadjoint.solvers.steppers.implicit.linear import Corrector
from odeadjoint.solvers.steppers.primitives import repeat

SHARE = 0.01  # the fraction of the tolerance by which an iterate may be off
GOOD_ENOUGH = 30.0  # times `SHARE`, for an iterate that stalls. Rounding in `f` sets such a floor.
_ROUNDING = 0.5  # units in the last place
FAILED = 2e4  # the squared error for which the controller cuts a step to a third
_NO_CORRECTION = HUGE / 4  # stands for the correction before the first


class Root(NamedTuple):
    """Result of the Newton iterations for one stage."""

    value: Tensor
    penalty: Tensor  # zero, or a squared error that rejects the step


class _Iterate(NamedTuple):
    done: Tensor
    value: Tensor
    size: Tensor  # the squared error left, in units of the allowed error
    last: Tensor  # the squared norm of the latest correction


class Newton(NamedTuple):
    """Simplified Newton solver. Finished rows are frozen, and `skips(finished)` may end the loop once all are."""

    correct: Corrector
    tolerances: Tolerances
    most_iterations: int
    skips: Callable[[Tensor], bool]

    def solve(self, residual: Callable[[Tensor], Tensor], y: Tensor, guess: Tensor, idle: Tensor) -> Root:
        """Return the change of `y` at which `residual` vanishes, or zero in rows that are `idle` or fail."""
        (rtol, atol), rounding = self.tolerances, _ROUNDING * torch.finfo(y.dtype).eps * y.shape[1] ** 0.5
        relative, absolute = rtol * SHARE + rounding, atol * SHARE + torch.finfo(y.dtype).tiny

        def iterate(now: _Iterate) -> _Iterate:
            done, value, size, last = now
            magnitude = torch.maximum(y.abs(), (y + value).abs())
            correction = self.correct(residual(value), torch.addcmul(absolute, relative, magnitude))
            corrected = value + correction
            ratios = correction / torch.addcmul(absolute, relative, torch.maximum(magnitude, (y + corrected).abs()))
            step = (ratios * ratios).sum(dim=1, keepdim=True)
            value, size = torch.where(done, value, corrected), torch.where(done, size, _remaining(step, last))
            return _Iterate(done | (size <= 1) | ~(step < 4 * last), value, size, step)

        zero = torch.zeros_like(idle, dtype=y.dtype)
        first = _Iterate(idle, guess.masked_fill(idle, 0.0), zero, zero + _NO_CORRECTION)
        _, value, size, _ = repeat(iterate, first, self.most_iterations, self.skips)
        converged = size <= GOOD_ENOUGH**2
        penalty = torch.full_like(size, FAILED).where(size == size, HUGE).masked_fill(converged, 0.0)
        return Root(value.where(converged, 0.0), penalty)


def _remaining(step: Tensor, last: Tensor) -> Tensor:
    """Estimate the squared error left, as a geometric series. `step` and `last` are squared norms of corrections."""
    rate = (step / last).sqrt().clamp(max=0.9)
    return torch.where(last < _NO_CORRECTION, step * (rate / (1 - rate)).square().clamp(min=0.01), step)
