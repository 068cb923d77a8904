"""The times at which torchdiffeq's fixed-step methods step, from the first to the last."""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.options import read_step
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.host import Array, read_grid, read_numbers, requires_grad
from odeadjoint.core.limits import check_step_size


def forward_grid(func: Callable[..., Any], y0: Any, t: Any, options: dict[str, Any]) -> Any:
    """Return the forward step times: an array, or a tensor with the autograd history of its inputs."""
    step, constructor = _step_or_constructor(options)
    times = read_grid(t, "t")
    if times.ndim != 1 or len(times) < 2 or not np.isfinite(times).all():
        return times.ravel()  # the solve reports invalid times
    if step is not None:
        return _even_grid(t, times, step)
    return t if constructor is None else _constructed(constructor, func, y0, as_tensor(t))


def step_size_of(options: dict[str, Any]) -> float | None:
    step = _step_or_constructor(options)[0]
    return None if step is None else read_step(read_numbers(step, "step_size"), "step_size")


def grid_without_values(func: Callable[..., Any], y0: Any, t: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Return `t` and a grid that has no `step_size`, reading no tensor. `t` is NaN if the grid does not suit it."""
    if (constructor := options.get("grid_constructor")) is None:
        return t, t if tensors_in([t]) else read_grid(t, "t")
    t = as_tensor(t)
    grid = as_tensor(constructor(func, _joined(y0), t)).to(t.device)
    return torch.where(is_sorted(grid) & (grid[0] == t[0]) & (grid[-1] == t[-1]), t, torch.nan), grid


def is_sorted(times: Tensor) -> Tensor:
    """Return whether `times` are finite, and increase or decrease."""
    return ((times[1:] - times[:-1]) * (times[-1] - times[0]) >= 0).all() & times.isfinite().all()


def _step_or_constructor(options: dict[str, Any]) -> tuple[Any, Any]:
    step, constructor = options.get("step_size"), options.get("grid_constructor")
    if step is not None and constructor is not None:
        raise ValueError("step_size and grid_constructor are mutually exclusive. Give one of them.")
    return step, constructor


def _joined(y0: Any) -> Any:
    """Return the state as a `grid_constructor` gets it."""
    return torch.cat([x.flatten() for x in y0]) if isinstance(y0, tuple) else y0


def backward_grid(func: Callable[..., Any], y0: Any, t: Any, options: dict[str, Any]) -> Array:
    """Return the step times of the backward solve, in forward order."""
    if (constructor := options.get("grid_constructor")) is not None:
        # A backward solve asks for each interval on its own, last time first. Not every constructor expects that.
        with suppress(ValueError):
            pairs = [torch.stack([later, earlier]) for earlier, later in pairwise(as_tensor(t).detach())]
            return np.concatenate([read_numbers(_constructed(constructor, func, y0, x), "grid")[::-1] for x in pairs])
    return read_numbers(forward_grid(func, y0, t, options), "the grid")


def _even_grid(t: Any, times: Array, step: Any) -> Any:
    """Return a uniform grid, rounded in the dtype of `t`.

    The rounding decides the number of steps, and the side of a jump on which `f` is called.
    """
    real: Any = np.float32 if getattr(t, "dtype", None) == torch.float32 else np.float64
    size, (start, end) = read_step(read_numbers(step, "step_size"), "step_size"), times[[0, -1]].astype(real)
    check_step_size(size, abs(float(end) - float(start)), "step_size")
    count = np.ceil(abs(end - start) / real(size) + real(1))
    counts = np.sign(end - start) * np.arange(count).astype(real)
    grid = np.append(start + counts[:-1] * real(size), end)
    if not requires_grad([t, step]):
        return grid
    t = as_tensor(t)
    step = torch.as_tensor(step, dtype=t.dtype, device=t.device).reshape(())
    moving = torch.cat([t[0] + t.new_tensor(counts[:-1].tolist()) * step, t[-1:]])
    return t.new_tensor(grid.tolist()) + (moving - moving.detach())


def _constructed(constructor: Callable[..., Any], func: Callable[..., Any], y0: Any, t: Tensor) -> Any:
    """Call the user's `grid_constructor`, and validate its grid."""
    grid = constructor(func, _joined(y0), t)
    points, (start, end) = read_grid(grid, "the grid"), read_numbers(t, "t")[[0, -1]]
    if points.ndim != 1 or not points.size or points[0] != start or points[-1] != end:
        raise ValueError(f"grid_constructor must return times from {start} to {end}, not {points}")
    if not (np.diff(points) * (end - start) >= 0).all():
        raise ValueError(f"grid_constructor must return sorted times, not {points}")
    return grid


def as_tensor(t: Any, default: torch.dtype | None = None) -> Tensor:
    """Stack times into a tensor. Tensors keep their history, and numbers beside them take their dtype and device."""
    if isinstance(t, Tensor):
        return t
    like = next((x for x in t if isinstance(x, Tensor) and x.is_floating_point()), torch.zeros((), dtype=default))
    return torch.stack([torch.as_tensor(x, dtype=like.dtype, device=like.device) for x in t])
