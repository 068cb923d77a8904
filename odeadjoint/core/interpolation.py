"""Coefficients of piecewise polynomials through samples, which may have gaps.

Dimension 0 runs over the N samples, and `times` broadcasts against `values`. There are N + 1 pieces: piece `i` lies
between samples `i - 1` and `i`, and the first and the last are constant. A piece is a polynomial in the time since its
start. Nothing here loops over samples, or branches on their values.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from odeadjoint.core.host import select

DEGREES = {"previous": 0, "linear": 1, "cubic": 3}


def piece_starts(samples: Tensor) -> Tensor:
    """Return the sample from which each of the N + 1 pieces is measured."""
    return torch.cat([samples[:1], samples])


def coefficients(times: Tensor, values: Tensor, degree: int, is_interval: Tensor | None = None) -> list[Tensor]:
    """Return the coefficients of all pieces, lowest power first.

    `is_interval` has N - 1 entries, and is False after the last sample of a series that ends early.
    """
    if degree == 0 or len(values) == 1:
        constants = piece_starts(values)
        return [constants, *[torch.zeros_like(constants)] * degree]
    widths, rises = times.diff(dim=0), values.diff(dim=0)
    if is_interval is not None:
        widths, rises = select(is_interval, widths, 1), select(is_interval, rises, 0)
    secants = rises / widths
    powers = [secants] if degree == 1 else _natural_cubic(widths, secants, is_interval)
    return [piece_starts(values), *(_padded(x, 1, 1) for x in powers)]


def coefficients_with_gaps(times: Tensor, values: Tensor, degree: int) -> list[Tensor]:
    """`coefficients` for values with NaN. Each series passes through its other samples alone.

    A series' samples are moved to the front and interpolated. Its pieces are then cut at the times that it misses.
    """
    is_missing = values.isnan()
    order = missing_last(is_missing)
    own_times, own_values = times.expand(values.shape).gather(0, order), select(is_missing, 0, values).gather(0, order)
    own = coefficients(own_times, own_values, degree, ~is_missing.gather(0, order[1:]))
    pieces = _padded((~is_missing).cumsum(0), 1, 0)
    offsets = piece_starts(times) - piece_starts(own_times).gather(0, pieces)
    return _taylor_shift([x.gather(0, pieces) for x in own], offsets)


def missing_last(is_missing: Tensor) -> Tensor:
    """Return the indices along dimension 0 that move missing entries to the end, and keep the others in order."""
    return is_missing.to(torch.int32).argsort(dim=0, stable=True)


def _natural_cubic(widths: Tensor, secants: Tensor, is_interval: Tensor | None) -> list[Tensor]:
    """Return the coefficients of the first three powers of the natural cubic spline, for each interval.

    With weights `w = 1 / width` and secants `d`, the second derivative is continuous if the slopes `s` satisfy
    `w[i-1] s[i-1] + 2 (w[i-1] + w[i]) s[i] + w[i] s[i+1] = 3 (w[i-1] d[i-1] + w[i] d[i])`. A weight of zero beyond a
    series' ends makes that the natural end condition.
    """
    weights = widths.reciprocal() if is_interval is None else is_interval / widths
    around, terms = _padded(weights, 1, 1), _padded(weights * secants, 1, 1)
    diagonal = 2 * (around[:-1] + around[1:])
    if is_interval is not None:
        diagonal = diagonal + (diagonal == 0)
    slopes = _solve_tridiagonal(around[:-1] / diagonal, around[1:] / diagonal, 3 * (terms[:-1] + terms[1:]) / diagonal)
    first = slopes[:-1] if is_interval is None else slopes[:-1] * is_interval
    excess = first + slopes[1:] - 2 * secants
    return [first, (secants - first - excess) * weights, excess * weights * weights]


def _solve_tridiagonal(lower: Tensor, upper: Tensor, right: Tensor) -> Tensor:
    """Solve `lower[i] x[i-1] + x[i] + upper[i] x[i+1] = right[i]` by parallel cyclic reduction.

    Each round eliminates an equation's two neighbours, and so couples it to those twice as far away. The off-diagonal
    entries of a row sum to at most 1/2, and each round squares that bound. So six rounds suffice for any length.
    """
    reach, stride = min(len(right), -math.log2(torch.finfo(lower.dtype).eps)), 1
    while stride < reach:
        lowers, uppers, rights = (_neighbours(x, stride) for x in (lower, upper, right))
        scale = (lower * uppers[0] + upper * lowers[1] - 1).reciprocal()
        right = (lower * rights[0] + upper * rights[1] - right) * scale
        lower, upper, stride = lower * lowers[0] * scale, upper * uppers[1] * scale, 2 * stride
    return right


def _neighbours(x: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return `x[i - stride]` and `x[i + stride]`, which are zero beyond the ends."""
    padded = _padded(x, stride, stride)
    return padded[: -2 * stride], padded[2 * stride :]


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    return functional.pad(x, [0, 0] * (x.ndim - 1) + [before, after])


def _taylor_shift(powers: list[Tensor], offset: Tensor) -> list[Tensor]:
    """Return the coefficients of `p(x + offset)`, given those of `p(x)`, by repeated synthetic division."""
    powers = list(powers)
    for lowest in range(len(powers) - 1):
        for k in reversed(range(lowest, len(powers) - 1)):
            powers[k] = powers[k] + offset * powers[k + 1]
    return powers
