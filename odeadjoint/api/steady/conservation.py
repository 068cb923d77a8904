"""Linear conservation laws: weights `w` for which `w @ f(y)` is zero at every `y`, so that `w @ y` is constant.

A law cancels every column of the Jacobian to within the rounding of that column, at all states. A slow rate does not,
however small it is beside the other columns, and a degenerate equilibrium does so only at one state.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from odeadjoint.api.steady.linearization import HostField, Point, finite, spread
from odeadjoint.core.host import Array

_ROUNDINGS = 1.0  # by which a law may miss, in the mean over the states
_SVD_ERROR = 8 * np.finfo(np.float64).eps  # relative to the largest singular value
_NEGLIGIBLE = 100  # roundings, below which a weight may stand for zero
_BALANCING_PASSES = 4


class Laws(NamedTuple):
    """Each law makes one equation of `f(y) = 0` redundant, and takes its place."""

    replaces: Array  # (rows, width): whether an equation is one of those
    weights: Array  # (rows, width, width): for each of those its law, with weight one there and zero at the others


def scattered(field: HostField, y: Array) -> list[Point]:
    """Points around `y` with no zero entry and no symmetry, at which `f` shows all its terms."""
    largest = np.abs(y).max(axis=1, keepdims=True)
    filled = np.where(y != 0, y, np.where(largest > 0, largest, 1.0) / 2)
    return [field.at(filled * spread(y, 0)), field.at(filled * (0.5 + spread(y, 1)))]


def find_laws(points: Sequence[Point], eps: float) -> Laws:
    """The laws that hold at all of these `points`."""
    columns, row_scales = _balanced(points)
    vectors, values, _ = np.linalg.svd(columns, full_matrices=False)
    is_null = values <= _ROUNDINGS * eps * len(points) ** 0.5 + _SVD_ERROR * values[:, :1]
    replaces, weights = _echelon_form(vectors.swapaxes(1, 2) * is_null[:, :, None], is_null.sum(axis=1))
    weights = _without_noise(weights, columns, eps)
    return Laws(replaces, weights * row_scales[:, None, :] / row_scales[:, :, None])


def _balanced(points: Sequence[Point]) -> tuple[Array, Array]:
    """The Jacobians and slopes side by side, scaled so that units and rates do not matter, and the rows' factors."""
    columns = finite(np.concatenate([x for p in points for x in (p.jacobian, p.slope[:, :, None])], axis=2))
    sizes = finite(np.concatenate([x for p in points for x in (np.abs(p.jacobian), p.terms[:, :, None])], axis=2))
    is_usable = np.concatenate([np.repeat(p.is_finite[:, None], p.y.shape[1] + 1, axis=1) for p in points], axis=1)
    by_row, by_column = np.ones((*sizes.shape[:2], 1)), is_usable[:, None, :].astype(float)
    for _ in range(_BALANCING_PASSES):
        by_column = by_column * _reciprocal((sizes * by_row * by_column).max(axis=1, keepdims=True))
        by_row = by_row * _reciprocal((sizes * by_row * by_column).max(axis=2, keepdims=True))
    by_column = by_column * _reciprocal(np.linalg.norm(sizes * by_row * by_column, axis=1, keepdims=True))
    return columns * by_row * by_column, by_row[:, :, 0]


def _reciprocal(x: Array) -> Array:
    return np.asarray(1 / np.where(x > 1e-150, x, 1.0))


def _echelon_form(basis: Array, counts: Array) -> tuple[Array, Array]:
    """Gauss-Jordan elimination on the last `counts` vectors of each `basis`. Each ends up in the place of its pivot."""
    width, most = basis.shape[1], int(counts.max())
    replaces, weights, basis = (
        np.zeros(basis.shape[:2], dtype=bool),
        np.zeros_like(basis),
        basis[:, ::-1][:, :most].copy(),
    )
    pivots = np.zeros((len(basis), most), dtype=int)
    for index in range(most):
        rows = np.flatnonzero(counts > index)
        pivots[rows, index] = pivot = np.abs(basis[rows, index]).argmax(axis=1)
        law = basis[rows, index] / basis[rows, index, pivot][:, None]
        basis[rows] -= basis[rows, :, pivot][:, :, None] * law[:, None, :]
        basis[rows, index] = law
    rows, laws = np.nonzero(np.arange(most) < counts[:, None])
    replaces[rows, pivots[rows, laws]], weights[rows, pivots[rows, laws]] = True, basis[rows, laws].reshape(-1, width)
    return replaces, weights


def _without_noise(weights: Array, columns: Array, eps: float) -> Array:
    """Zero the tiny weights of each law that holds without them. They would leak large entries into a small total."""
    clean = np.where(np.abs(weights) > _NEGLIGIBLE * eps, weights, 0.0)
    holds = np.abs(clean @ columns) <= _NEGLIGIBLE * eps * (np.abs(clean) @ np.abs(columns))
    holds[:, :, weights.shape[1] :: weights.shape[1] + 1] = True  # the terms of a slope may cancel
    return np.where(holds.all(axis=2, keepdims=True), clean, weights)
