"""Fixed steps of `odeint` under `torch.jit.trace`. The trace fixes their number, and computes their times from `t`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compat import methods
from odeadjoint.compat.grids import as_tensor, forward_grid, grid_without_values, is_sorted, step_size_of
from odeadjoint.compat.translation import OdeintCall
from odeadjoint.compat.user_code import lenient
from odeadjoint.core.flat_function import FlatFunction
from odeadjoint.core.switches.watch import NO_SWITCHES
from odeadjoint.core.timeline import make_timeline
from odeadjoint.solvers import dense
from odeadjoint.solvers.steppers.explicit import runge_kutta_step
from odeadjoint.solvers.tableau import Tableau

Field = Callable[[Tensor, Tensor], Tensor]


@contextmanager
def own_reads_allowed() -> Iterator[None]:
    """Silence the tracer about the sizes and values that this package reads. They only check and count."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"odeadjoint\.")  # type: ignore[attr-defined]
        yield


def solve(call: OdeintCall, t: Any) -> Any:
    """Return the states at the times `t`. They are NaN if a later `t` is not sorted, or needs more or fewer steps."""
    layout, options = call.layout, call.forward.options
    make_timeline(t, None, layout)  # which raises for invalid times
    function, leaves = FlatFunction(call.func, (), layout, lenient, NO_SWITCHES), layout.split(call.y0, "y0")
    is_single = len(leaves) == 1
    f = (lambda t, y: function.on_leaves(t, [y])[0]) if is_single else function
    y0 = leaves[0] if is_single else layout.flatten(leaves)
    t = as_tensor(t, layout.dtype)
    t = (t if t.is_floating_point() else t.to(layout.dtype)).to(layout.device)
    grid, is_valid = _grid(call, t)
    tableau, output_tableau = methods.interpolated(call.forward.method, options.get("interp", "linear"))
    states, stages = _steps(tableau, f, y0, grid, layout.dtype, bool(options.get("perturb")))
    ys = (
        torch.stack(states) if grid is t or not stages else _interpolated(output_tableau, stages, grid, t, layout.dtype)
    )
    ys = torch.where(is_valid, ys, torch.full_like(ys, torch.nan))
    return layout.assemble([ys]) if is_single else layout.unflatten(ys)


def _grid(call: OdeintCall, t: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step times, and whether they are as many as in the example, for a valid `t`."""
    options = call.forward.options
    count = len(forward_grid(call.func, call.y0, t, options))
    if size := step_size_of(options):
        span, counts = t[-1] - t[0], torch.arange(count - 1, dtype=t.dtype, device=t.device)
        grid = torch.cat([t[0] + span.sign() * counts * size, t[-1:]])
        return grid, is_sorted(t) & (torch.ceil(span.abs() / size + 1) == count)
    t, grid = grid_without_values(call.func, call.y0, t, options)
    return grid, is_sorted(t) & (torch.ones_like(grid).sum() == count)


def _steps(
    tableau: Tableau, f: Field, y0: Tensor, grid: Tensor, dtype: torch.dtype, perturb: bool
) -> tuple[list[Tensor], list[list[Tensor]]]:
    """Return the state at each time of the grid, and each step's first state and slopes."""

    def slope_at(start: Tensor, end: Tensor, stage: int, y: Tensor) -> Tensor:
        node = tableau.c[stage]
        time = (start if node == 0 else end if node == 1 else start + node * (end - start)).to(dtype)
        if perturb and node in (0, 1):
            time = time + (time.detach().nextafter(((start + end) / 2).detach().to(dtype)) - time.detach())
        return f(time, y).clone()  # `f` may return a buffer that its next call overwrites

    states, stages, first = [y0], [], None
    for index in range(len(grid) - 1):
        start, end = grid[index], grid[index + 1]
        y, slopes = runge_kutta_step(tableau, partial(slope_at, start, end), states[-1], (end - start).to(dtype), first)
        first = slopes[tableau._solution_stage] if tableau._solution_stage and not perturb else None
        stages.append([states[-1], *slopes])
        states.append(y)
    return states, stages


def _interpolated(tableau: Tableau, stages: list[list[Tensor]], grid: Tensor, t: Tensor, dtype: torch.dtype) -> Tensor:
    direction = (grid[-1] - grid[0]).sign()
    steps = (direction * t[:, None] > direction * grid[None, 1:-1]).sum(dim=1)
    start, dt = grid[steps], grid[steps + 1] - grid[steps]
    fraction = (t - start) / torch.where(dt == 0, torch.ones_like(dt), dt)
    if len(tableau.b) == 1:  # on a GPU, TorchScript's fuser fails on the empty sums that `dense` would take
        y, slope = (torch.stack(parts).index_select(0, steps) for parts in zip(*stages, strict=True))
        return y + (t - start).to(y.dtype).reshape(-1, *[1] * (y.ndim - 1)) * slope
    weights = dense.weights(tableau, fraction.to(dtype)[:, None], dt.to(dtype)[:, None])
    used = torch.stack([torch.stack(x) for x in stages]).index_select(0, steps)
    states = dense.interpolate(used.reshape(used.shape[0], used.shape[1], -1), weights)
    return states.reshape_as(used[:, 0]).to(used.dtype)
