"""Shared steps control the mean error over a batch, which can hide that of one hard row."""

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.layout import Layout
from odeadjoint.sensitivity.problem import Problem

_FEWEST_ROWS = 16  # in a smaller batch, no row's error can be many times the mean
_LOPSIDED = 25.0  # a row's squared error over the mean
_FAR_WORSE, _THAN_MOST = 1000.0, 30.0  # a row's error, in tolerances and over the median


def batch_size(problem: Problem) -> int:
    """The length of dimension 0, if `per_sample=True` could give each of many rows its own steps. Otherwise zero."""
    layout = problem.field.function.layout
    sizes = {leaf.shape[0] if leaf.shape else 0 for leaf in layout.leaves}
    is_batch = len(sizes) == 1 and any(len(leaf.shape) > 1 for leaf in layout.leaves) and layout.width > 0
    applies = is_batch and problem.checks_solution and not (layout.per_sample or problem.forward.is_fixed)
    return size if applies and (size := sizes.pop()) >= _FEWEST_ROWS else 0


class ErrorTally:
    """A squared norm for step control that adds up each entry's part in it."""

    def __init__(self, like: Tensor) -> None:
        self._totals = torch.zeros_like(like)

    def __call__(self, errors: Tensor) -> Tensor:
        norm = (squares := errors * errors).sum(dim=1, keepdim=True)
        self._totals = torch.addcdiv(self._totals, squares, norm + 1).fmax(self._totals)  # a wild attempt counts once
        return norm

    def is_lopsided(self, layout: Layout, rows: int) -> bool:
        totals = _by_row(self._totals, layout, rows).sum(dim=1)
        return bool(totals.amax() > min(_LOPSIDED, rows / 2) * totals.mean())


def component_errors(problem: Problem, values: Tensor, better: Tensor) -> Tensor:
    """Each component's largest distance from the `better` values, in tolerances of its largest size."""
    rtol, atol = problem.tolerances
    gaps, sizes = (x.abs().amax(dim=0) for x in (values - better, better))
    return gaps / torch.addcmul(atol, rtol, sizes)


@torch.no_grad()
def compare_rows(problem: Problem, values: Tensor, better: Tensor) -> float:
    """The error, in tolerances, of a row that is much further from the `better` values than most. It may warn."""
    layout, rows = problem.field.function.layout, batch_size(problem)
    squares = _by_row(component_errors(problem, values, better).square(), layout, rows)
    errors = (squares.sum(dim=1) * rows).sqrt().numpy(force=True)
    worst, typical = float(errors.max()), float(np.median(errors))
    if worst > max(_FAR_WORSE, _THAN_MOST * typical):
        warn_accuracy(
            f"row {errors.argmax()} of the batch was off by about {worst:.0f} times the tolerance, because shared "
            "steps control only the mean error of all rows. Use per_sample=True if rows are independent, or tighten "
            "rtol."
        )
    return worst if worst > _THAN_MOST * typical else 0.0


def _by_row(matrix: Tensor, layout: Layout, rows: int) -> Tensor:
    return torch.cat([x.reshape(rows, -1) for x in matrix.split([leaf.width for leaf in layout.leaves], dim=1)], dim=1)
