"""Gradients with respect to times, for every adjoint alike.

Moving a time by `shift` moves the state along the solution by `shift * f`. The shift is zero in
value and carries the time's gradient, so adding it changes no result.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from odeadjoint.core.engine import Dynamics

Mover = Callable[[Tensor, Tensor, Tensor], Tensor]  # (t, y, shift) to the state at t + shift


def slope(dynamics: Dynamics, t: Tensor, y: Tensor) -> tuple[Tensor]:
    return (dynamics(t, y),)


def first_order(slope_at: Callable[[Tensor, Tensor], tuple[Tensor, ...]]) -> Mover:
    def move(t: Tensor, y: Tensor, shift: Tensor) -> Tensor:
        with torch.no_grad():
            (rate,) = slope_at(t, y.detach())
        return y + shift * _finite(rate)

    return move


def second_order(f: Callable[[Tensor, Tensor], Tensor]) -> Mover:
    """A midpoint step, so that second derivatives are right as well."""

    def move(t: Tensor, y: Tensor, shift: Tensor) -> Tensor:
        return y + shift * _finite(f(t + shift / 2, y + shift / 2 * _finite(f(t, y))))

    return move


def _finite(rate: Tensor) -> Tensor:
    # Only a failed row has such a slope, and zero times it would spoil a time that all rows share.
    return rate.where(torch.isfinite(rate), 0.0)
