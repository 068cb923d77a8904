"""The times at which torchdiffeq's fixed-step methods step."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.options import read_step
from odeadjoint.core.errors import MaxStepsExceeded
from odeadjoint.core.host import Array, read_numbers

_MOST_STEPS = 10**8


def fixed_grid(func: Callable[..., Any], y0: Any, t: Any, options: dict[str, Any], backward: bool) -> Array:
    """From the first time to the last, both included."""
    step, constructor = options.get("step_size"), options.get("grid_constructor")
    if step is not None and constructor is not None:
        raise ValueError("step_size and grid_constructor are mutually exclusive. Give one of them.")
    times = read_numbers(t, "t")
    if times.ndim != 1 or len(times) < 2 or not np.isfinite(times).all():
        return times.ravel()  # the solve says what is wrong, if anything is
    if step is not None:
        return _even_grid(times, read_step(step, "step_size"), getattr(t, "dtype", None) == torch.float32)
    if constructor is None:
        return times
    t = t if isinstance(t, Tensor) else torch.tensor(times.tolist())
    if not backward:
        return _constructed(constructor(func, y0, t), t)
    # A backward solve asks for each interval on its own, last time first.
    pairs = [torch.stack([later, earlier]) for earlier, later in pairwise(t.detach())]
    return np.concatenate([_constructed(constructor(func, y0, pair), pair)[::-1] for pair in pairs])


def _even_grid(times: Array, step: float, is_single: bool) -> Array:
    """Rounded as `t` is, which decides the number of steps and the side of a jump on which `f` is called."""
    real: Any = np.float32 if is_single else np.float64
    start, end = times[[0, -1]].astype(real)
    count = np.ceil(abs(end - start) / real(step) + real(1))
    if not count <= _MOST_STEPS:
        raise MaxStepsExceeded(f"step_size={step:g} needs {count:.3g} steps. Raise it.")
    grid = start + np.sign(end - start) * (np.arange(count).astype(real) * real(step))
    grid[-1] = end
    return grid.astype(np.float64)


def _constructed(grid: Any, t: Tensor) -> Array:
    points, (start, end) = read_numbers(grid, "the grid"), read_numbers(t, "t")[[0, -1]]
    if points.ndim != 1 or not points.size or points[0] != start or points[-1] != end:
        raise ValueError(f"grid_constructor must return times from {start} to {end}, not {points}")
    if not (np.diff(points) * (end - start) >= 0).all():
        raise ValueError(f"grid_constructor must return sorted times, not {points}")
    return points
