"""The rank of a mass matrix and the index of a linear DAE, on the host. Matrices have shape (count, n, n)."""

from typing import NamedTuple

import numpy as np

from odeadjoint.core.host import Array

_ROUNDINGS = 8  # times the root of n, within which terms that cancel count as zero
_SURE = 1e-3  # the share of its terms above which a sum is surely not zero


class Pivots(NamedTuple):
    """The largest regular submatrix that elimination with complete pivoting finds."""

    rows: Array  # (count, n), true for those in it
    columns: Array
    row_scales: Array  # (count, n, 1): powers of two that bring each row's largest entry to about one
    smallest: Array  # (count,): the least share of a pivot that cancellation has left

    @property
    def completion(self) -> Array:
        """Zeros, with a one for each other row in one of the other columns."""
        places = [np.where(x, other, np.cumsum(~x, axis=1)) for x, other in ((self.rows, -1), (self.columns, -2))]
        return (places[0][:, :, None] == places[1][:, None]).astype(float)


def find_pivots(matrices: Array, eps: float) -> Pivots:
    """Return the pivots of finite matrices, whose entries have the precision `eps`.

    An entry counts as zero only if its terms have cancelled, so the units of the rows and columns do not matter.
    """
    count, size = matrices.shape[:2]
    row_scales = _scales(matrices, axis=2)
    work = matrices * row_scales
    work, each = work * _scales(work, axis=1), np.arange(count)
    rows, columns, smallest = np.zeros((count, size), bool), np.zeros((count, size), bool), np.ones(count)
    if (condition := np.linalg.cond(work, 1).real).max() < eps**-0.5:  # which saves elimination
        return Pivots(~rows, ~columns, row_scales, 1 / condition)
    terms = np.abs(work)  # the largest that has gone into each entry
    for _ in range(size):
        work = np.where(np.abs(work) > _threshold(size, eps) * terms, work, 0.0)
        row, column = np.divmod(np.abs(work).reshape(count, -1).argmax(axis=1), size)
        if not (counts := work[each, row, column] != 0).any():
            break
        pivot = np.where(counts, work[each, row, column], np.inf)
        rows[each, row] |= counts
        columns[each, column] |= counts
        smallest = np.minimum(smallest, np.abs(pivot) / np.where(counts, terms[each, row, column], 1.0))
        below, beside = work[each, :, column][:, :, None] / pivot[:, None, None], work[each, row][:, None]
        of_below, of_beside = (
            terms[each, :, column][:, :, None] / np.abs(pivot)[:, None, None],
            terms[each, row][:, None],
        )
        work = work - below * beside
        terms = np.maximum(terms, np.maximum(np.abs(below) * of_beside, of_below * np.abs(beside)))
    return Pivots(rows, columns, row_scales, smallest)


def rank_misfit(matrices: Array, pivots: Pivots) -> float:
    """Return the largest share by which nonzero entries must change for the matrices to have the pivots' null vectors.

    It is large if a small term has an entry of its own, but was rounded away in another.
    """
    if pivots.rows.all():
        return 0.0
    completion, transposed = pivots.completion, matrices.swapaxes(1, 2)
    return max(
        _row_misfit(matrices, pivots.columns, completion),
        _row_misfit(transposed, pivots.rows, completion.swapaxes(1, 2)),
    )


def _row_misfit(matrices: Array, columns: Array, completion: Array) -> float:
    """Find the sums of rows that are zero in the pivots' `columns`, and return the share that they leave in others."""
    matrices = matrices * _scales(matrices, axis=2)
    inverse = np.linalg.inv(matrices * columns[:, None] + completion)
    weights = completion @ inverse
    terms = np.abs(weights) @ np.abs(matrices)
    is_sure = np.abs(weights) > _SURE * ((terms * columns[:, None]) @ np.abs(inverse))
    counts = ~columns[:, None] & (is_sure @ np.abs(matrices) > 0)  # the other weights may be rounded zeros
    return float((np.abs(weights @ matrices)[counts] / terms[counts]).max(initial=0.0))


def pencil_index(mass: Array, jacobian: Array, eps: float) -> Array:
    """Return the index of each `mass y' = jacobian y`, or -1 if those equations do not determine `y`.

    The index counts how often the algebraic equations must be differentiated until `y'` is known. This is the shuffle
    algorithm (Luenberger 1978, Time-invariant descriptor systems).
    """
    index, threshold = np.zeros(len(mass), int), _threshold(mass.shape[1], eps)
    for _ in range(mass.shape[1] + 1):
        pivots = find_pivots(mass, eps)
        is_algebraic = ~pivots.rows[:, :, None] & (index >= 0)[:, None, None]
        if not is_algebraic.any():
            return index
        mass, jacobian, completion = mass * pivots.row_scales, jacobian * pivots.row_scales, pivots.completion
        sums = completion @ np.linalg.inv(mass * pivots.columns[:, None] + completion)  # of rows of `mass`, to zero
        sums = np.where(np.abs(sums) > threshold, sums, 0.0)
        constraints = sums @ jacobian
        constraints = np.where(np.abs(constraints) > threshold * (np.abs(sums) @ np.abs(jacobian)), constraints, 0.0)
        is_void = (is_algebraic[:, :, 0] & ~constraints.any(axis=2)).any(axis=1)
        index = np.where(is_void, -1, index + is_algebraic.any(axis=(1, 2)))
        mass, jacobian = np.where(is_algebraic, constraints, mass), np.where(is_algebraic, 0.0, jacobian)
    return np.where(index > mass.shape[1], -1, index)


def _threshold(size: int, eps: float) -> float:
    return float(_ROUNDINGS * size**0.5 * eps)


def _scales(matrices: Array, axis: int) -> Array:
    largest = np.abs(matrices).max(axis=axis, keepdims=True)
    return np.exp2(-np.floor(np.log2(np.where(largest > 0, largest, 1.0))))
