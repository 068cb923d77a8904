"""Gradients with respect to times, for every adjoint alike.

Moving a time by `shift` moves the state along the solution. The shift is zero in value and carries the time's
gradient, so the move changes no result. An event's time is the shift that keeps its function at zero.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.frame import RIGHT_DERIVATIVES, Function
from odeadjoint.core.host import Array, upload
from odeadjoint.core.vector_field import VectorField
from odeadjoint.solvers.held_field import HeldField
from odeadjoint.solvers.methods import named_method
from odeadjoint.solvers.steppers import explicit


def slope(field: VectorField, t: Tensor, y: Tensor, levels: Tensor | None = None) -> tuple[Tensor]:
    return (finite(held(field, levels)(t, y)),)


def held(f: Function, levels: Tensor | None) -> Function:
    """`f` with its switches at these `levels`, if there are any."""
    return f if levels is None else HeldField(f, levels)


def finite(rate: Tensor) -> Tensor:
    """Return `rate` with zeros in place of NaN and infinity."""
    # Only a failed row has such a slope, and zero times it would spoil a time that all rows share.
    return rate.where(torch.isfinite(rate), 0.0)


def move(f: Function, times: Tensor, states: Tensor, shifts: Tensor, is_start: bool = False) -> Tensor:
    """Advance each of `states` by one Runge-Kutta step of the size of its shift, under plain autograd.

    With `is_start`, the state is given at the shifted time, and so is moved the other way.
    """
    times, shifts = (times + shifts, -shifts) if is_start else (times, shifts)
    tableau = named_method(f"rk{RIGHT_DERIVATIVES}")

    def step(t: Tensor, y: Tensor, shift: Tensor) -> Tensor:
        return explicit.runge_kutta_step(
            tableau, lambda stage, u: finite(f(t + tableau.c[stage] * shift, u)), y, shift
        )[0]

    return torch.stack([step(*entry) for entry in zip(times.unbind(), states.unbind(), shifts.unbind(), strict=True)])


def move_along(states: Tensor, rates: list[Tensor], shifts: Tensor) -> Tensor:
    """Advance `states` by `shifts` with Taylor's formula. `rates` are the first few time derivatives."""
    change = torch.zeros_like(states)
    for order, rate in reversed(list(enumerate(rates, start=1))):
        change = (finite(rate) + change) * shifts / order
    return states + change


def event_delays(g: Function, t: Tensor, y: Tensor, rate: Tensor, fired: Array) -> Tensor:
    """Return the derivative of each row's event time with respect to each entry of `g`. `rate` is `dy/dt`."""
    first = fired & (fired.cumsum(axis=1) == 1)
    with torch.enable_grad():
        t, y = t.clone().requires_grad_(), y.detach().clone().requires_grad_()
        total = g(t, y).where(upload(first, y), 0.0).sum()
        speed = torch.zeros_like(t)
        if total.requires_grad:
            by_t, by_y = torch.autograd.grad(total, [t, y], materialize_grads=True, retain_graph=True)
            speed = by_t + (by_y * rate).sum(dim=1, keepdim=True)
    delays = (-1 / speed).numpy(force=True)
    if (first & ~np.isfinite(delays)).any():
        warn_accuracy(
            "the event function has no finite slope along the solution at its zero, so gradients treat the event's "
            "time as fixed. Compute it with differentiable operators, or solve under torch.no_grad()."
        )
    return upload(np.where(first & np.isfinite(delays), delays, 0.0), y)


def event_shift(g: Function, t: Tensor, y: Tensor, delays: Tensor, moved: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the shift of the event time, differentiable by the implicit function theorem.

    Each chord iteration (Newton's method with a fixed slope) gets one more derivative right.
    `moved(shift)` is `y` after a shift.
    """
    shift = torch.zeros_like(t)
    for iteration in range(RIGHT_DERIVATIVES):
        value = g(t + shift, moved(shift) if iteration else y)
        shift = shift + ((value - value.detach()).where(delays != 0, 0.0) * delays).sum(dim=1, keepdim=True)
    return shift
