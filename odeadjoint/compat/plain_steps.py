"""The common call of `odeint` with a fixed grid: eager steps under plain autograd, with straight lines between them.

Such a solve needs no clock, tape or status, and setting those up takes longer than ten steps of a small network.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.request import Request
from odeadjoint.core.api_boundary import api_boundary
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import Array, read_grid, upload
from odeadjoint.core.layout import Layout
from odeadjoint.core.torch_private import transform_is_active
from odeadjoint.solvers.steppers.explicit import runge_kutta_step
from odeadjoint.solvers.tableau import Tableau

_LARGEST_TIME = 1e37


def plain_times(request: Request, layout: Layout) -> tuple[Array, Array] | None:
    """Return the output times and the grid, if this module can carry out the `request`."""
    stepping, inner = request.forward, request.forward.step_times
    is_plain = stepping.is_fixed and request.adjoint.is_one_pass and not stepping.observer
    if not is_plain or inner is None or stepping.output_tableau is stepping.scheme.tableau:  # as for a cubic
        return None
    if request.times_need_gradients or any(leaf.dtype != layout.dtype for leaf in layout.leaves):
        return None
    if transform_is_active() or is_capturing(layout.device) or (t := read_grid(request.t, "t")).ndim != 1 or len(t) < 2:
        return None
    grid, direction = np.concatenate([t[:1], inner, t[-1:]]), np.sign(t[-1] - t[0])
    is_sorted = (direction * np.diff(grid) > 0).all() and (direction * np.diff(t) >= 0).all()
    return (t, grid) if is_sorted and np.abs(t[[0, -1]]).max() < _LARGEST_TIME else None


@api_boundary
def solve(request: Request, layout: Layout, t: Array, grid: Array) -> Any:
    """Return the states at the times `t`, from steps along `grid`."""
    leaves = layout.split(request.y0, "y0")
    field = EagerField(request.f, (), layout, False, request.adapt, switches=request.switch_options(layout))
    y0 = leaves[0].contiguous() if len(leaves) == 1 else layout.flatten(leaves)
    real = np.float32 if getattr(request.t, "dtype", None) == torch.float32 else np.float64
    ys = torch.stack(_outputs(t, grid, y0, _steps(request.forward.scheme.tableau, field, y0, grid.astype(real))))
    if field.watch.table and field.collecting:
        field.watch.table.warn(ys.requires_grad)
    return layout.assemble([ys]) if len(leaves) == 1 else layout.unflatten(ys)


def _steps(tableau: Tableau, field: EagerField, y: Tensor, grid: Array) -> Iterator[Tensor]:
    """Yield the state after each step. It is the one tensor of the user's state, or else the state matrix."""
    starts, ends, nodes = grid[:-1, None], grid[1:, None], np.array(tableau.c, dtype=grid.dtype)
    times = iter(upload(np.where(nodes == 1, ends, starts + nodes * (ends - starts)).ravel(), y).unbind())
    # `f` may return a buffer that its next call overwrites, which matters if a later sum needs the slope.
    lasts = [any(row[i] for row in (*tableau.a[i + 2 :], tableau.b)) for i in range(len(nodes) - 1)] + [False]
    f = _on_states(field)

    def slope_at(y: Tensor, stage: int, u: Tensor) -> Tensor:
        slope = f(next(times), u.clone() if u is y else u)  # and it may write to `u` unseen
        return slope.clone() if lasts[stage] else slope

    for dt in np.diff(grid).tolist():
        yield (y := runge_kutta_step(tableau, partial(slope_at, y), y, float(dt))[0])


def _on_states(field: EagerField) -> Callable[[Tensor, Tensor], Tensor]:
    """Return `f` with its checks. The first call goes through `field`, which looks for switches."""
    function, layout = field.function, field.function.layout

    def f(t: Tensor, y: Tensor) -> Tensor:
        if field.watch.options.finds and not field.watch.has_looked:
            return field.under_autograd(t.view(1, 1), y.view(1, -1)).view(y.shape)
        return function.on_leaves(t, [y])[0] if len(layout.leaves) == 1 else function(t, y)

    return f


def _outputs(t: Array, grid: Array, y0: Tensor, states: Iterator[Tensor]) -> list[Tensor]:
    direction, outputs, step = np.sign(grid[-1] - grid[0]), [], 0
    before = after = y0
    steps = np.maximum(np.searchsorted(direction * grid, direction * t), 1)
    for needed, share in zip(steps.tolist(), ((t - grid[steps - 1]) / np.diff(grid)[steps - 1]).tolist(), strict=True):
        while step < needed:
            before, after, step = after, next(states), step + 1
        outputs.append(before if share == 0 else after if share == 1 else torch.lerp(before, after, share))
    return outputs
