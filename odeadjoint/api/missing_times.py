"""Per-sample times that end in NaN. A row is solved to its last time, and its further outputs are NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.request import Request
from odeadjoint.api.solution import Solution
from odeadjoint.core.host import read_grid, requires_grad, select, upload
from odeadjoint.core.torch_private import is_exporting, transform_is_active
from odeadjoint.core.trees import map_tensors


def with_missing_times(solve: Callable[[Request], Solution], request: Request) -> Solution:
    """Return `solve(request)`, with each row's last time in place of the NaN that follow it."""
    filled, missing = filled_times(request.t) if request.per_sample else (None, None)
    if missing is None:
        return solve(request)
    solution = solve(request.called_with(request.y0, filled, request.args))

    def masked(x: Tensor) -> Tensor:
        mask = missing.to(x.device) if isinstance(missing, Tensor) else upload(missing, x)
        return x.masked_fill(mask.reshape(*mask.shape, *[1] * (x.ndim - 2)), torch.nan)

    ts = request.t if isinstance(request.t, Tensor) else masked(solution.ts)
    vars(solution).update(ys=map_tensors(masked, solution.ys), ts=ts)
    return solution


def filled_times(t: Any) -> tuple[Any, Any]:
    """Return times without trailing NaN, and where those were, or None if there were none.

    Times on a GPU are not waited for, so they count as having some.
    """
    if isinstance(t, Tensor):
        if t.ndim != 2 or not (t.shape[0] and t.is_floating_point()):
            return t, None
        if t.is_cpu and not (transform_is_active() or is_exporting()) and not t[-1].isnan().any():
            return t, None
        missing = (t == t).flip(0).cumsum(0).flip(0) == 0
        return select(missing, t.gather(0, ((~missing).sum(0, keepdim=True) - 1).clamp(min=0)), t), missing
    if (
        requires_grad(t)
        or transform_is_active()
        or (times := read_grid(t, "t")).ndim != 2
        or not np.isnan(times[-1:]).any()
    ):
        return t, None
    missing = np.cumsum((times == times)[::-1], axis=0)[::-1] == 0
    return np.where(
        missing, np.take_along_axis(times, (~missing).sum(axis=0, keepdims=True) - 1, axis=0), times
    ), missing
