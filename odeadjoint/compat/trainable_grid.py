"""Fixed steps whose times are learned, such as a sampler's schedule.

The solver's steps are constants. So it steps through the index of the grid instead, and the field is scaled
by each step's size. The arithmetic is the same, with the grid among the tensors that the field uses.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.compat import methods
from odeadjoint.compat.translation import Choice, OdeintCall
from odeadjoint.compat.user_code import lenient
from odeadjoint.core.host import constant, read_numbers, upload
from odeadjoint.core.trees import map_tensors


class _ByIndex:
    """The vector field with the grid index `s` as its time: `dy/ds = f(t(s), y) dt/ds`."""

    def __init__(self, call: OdeintCall, grid: Tensor) -> None:
        self.func, self._grid = lenient(call.func), grid
        self._nodes = methods.tableau_of(call.forward.method).c
        self._perturb = call.forward.options.get("perturb")
        if callback := getattr(call.func, "callback_step", None):
            self.callback_step = lambda s, y, _: callback(grid[int(s)], y, (grid[int(s) + 1] - grid[int(s)]).abs())

    def __call__(self, s: Tensor, y: Any) -> Any:
        """Return `dy/ds`. `s` is never a whole number, because every whole number is a stop."""
        index, nodes = s.floor(), constant(self._nodes, s)
        start, end = self._grid.index_select(0, torch.stack([index, index + 1]).long()).unbind()
        node = nodes.index_select(0, (s - index - nodes).abs().argmin()[None])[0]
        t = torch.where(node == 1, end, start + node * (end - start))
        if self._perturb:
            now, middle = t.detach(), (start + end).detach() / 2
            # Subnormal numbers may flush to zero, and on MPS `nextafter` does not leave zero at all.
            gap = (torch.nextafter(now, middle) - now).abs().clamp(min=torch.finfo(now.dtype).tiny)
            with torch.no_grad():  # which is no switch of the model
                inward = gap * (middle - now).sign()
            t = t + inward.where((node == 0) | (node == 1), 0.0)
        return map_tensors(lambda slope: slope * (end - start), self.func(t, y))


def solve_on(grid: Tensor, call: OdeintCall, t: Any) -> Any:
    """Solve with steps at the trainable `grid`, and return the states interpolated at `t`."""
    layout, choice = call.layout, call.forward
    points = grid.to(layout.time_dtype).to(layout.device)
    field, options = _ByIndex(call, points), {"perturb": True, "engine": choice.options.get("engine")}
    by_index = OdeintCall(field, call.y0, Choice(choice.method, options, None, None))
    states = by_index.solve(by_index.request(call.y0, np.arange(len(grid)))).ys
    if grid is t:
        return states
    numbers, step_times = read_numbers(t, "t"), read_numbers(grid, "the grid")
    sign = -1 if step_times[-1] < step_times[0] else 1
    steps = upload(np.searchsorted(sign * step_times[1:-1], sign * numbers), points)
    start, end = points[steps], points[steps + 1]
    times = torch.as_tensor(t, dtype=points.dtype).to(points.device)
    fraction = (times - start) / (end - start).where(end != start, 1.0)
    before, after = (map_tensors(lambda x, at=at: x[at], states) for at in (steps, steps + 1))
    if choice.options.get("interp", "linear") == "linear":
        return _combined([1 - fraction, fraction], [before, after])
    slopes = [_slopes(field.func, *pair) for pair in ((start, before), (end, after))]
    rise, bend = fraction**2 * (3 - 2 * fraction), (end - start) * fraction * (1 - fraction)
    return _combined([1 - rise, rise, bend * (1 - fraction), -bend * fraction], [before, after, *slopes])


def _slopes(func: Callable[..., Any], times: Tensor, states: Any) -> Any:
    slopes = [func(time, map_tensors(lambda x, at=at: x[at], states)) for at, time in enumerate(times)]
    return map_tensors(lambda *parts: torch.stack(parts), *slopes)


def _combined(weights: list[Tensor], states: list[Any]) -> Any:
    """Return the weighted sum of the trees in `states`. Each weight has one entry for each time."""

    def combine(*parts: Tensor) -> Any:
        pairs = zip(weights, parts, strict=True)
        return sum(weight.view(-1, *[1] * (x.ndim - 1)).to(x.dtype) * x for weight, x in pairs)

    return map_tensors(combine, *states)
