"""Newton's method for `f(y) = 0` with given conserved totals, and the tests of its root."""

from typing import NamedTuple

import numpy as np

from odeadjoint.api.steady.conservation import Laws
from odeadjoint.api.steady.linearization import HostField, Point, finite, in_rows, spectral_radius, spread, times
from odeadjoint.core.host import Array

_MOST_ITERATIONS = 150  # in which the linear convergence to a double or triple root ends too
_SINGULAR = 0.1  # the relative error that rounding causes in the inverse
_MOST_VARIATION = 0.5  # of the Jacobian, relative to itself, within which Newton's method contracts
_ROUNDINGS = 8


class System:
    """The equations at a `point`, with the `laws` in place of the redundant ones, and the inverse of their Jacobian."""

    def __init__(self, point: Point, laws: Laws, eps: float) -> None:
        self.point, self.laws, self.eps = point, laws, eps
        self.matrix = np.where(laws.replaces[:, :, None], laws.weights, finite(point.jacobian))
        self.inverse, is_invertible = _inverse(self.matrix)
        self.is_invertible = is_invertible & point.is_finite

    def correction(self, y0: Array) -> Array:
        """Newton's step toward the root that has the totals of `y0`."""
        excess = times(self.laws.weights, self.point.y - y0)
        return -times(self.inverse, finite(np.where(self.laws.replaces, excess, self.point.slope)))

    def noise(self) -> Array:
        """How far rounding in `f` moves the root."""
        terms = times(np.abs(self.matrix), np.abs(self.point.y))
        return _ROUNDINGS * self.eps * times(np.abs(self.inverse), terms)

    def rounding(self, rows: Array) -> Array:
        """The relative error of the inverse in these `rows`, by Bauer's condition number, which no scaling changes."""
        return self.eps * spectral_radius(np.abs(self.inverse) @ np.abs(self.matrix), rows & self.is_invertible)

    def is_regular(self, rows: Array) -> Array:
        return self.rounding(rows) < _SINGULAR

    def is_like(self, other: Point, rows: Array) -> Array:
        """Which of these `rows` have nearly the same Jacobian at the `other` point."""
        change = np.where(self.laws.replaces[:, :, None], 0.0, other.jacobian - self.point.jacobian)
        return spectral_radius(self.inverse @ change, rows) < _MOST_VARIATION


class Root(NamedTuple):
    """Where Newton's method has ended. A row that is neither simple nor singular has not converged."""

    system: System
    last_step: Array
    is_simple: Array
    is_singular: Array


def find_root(field: HostField, system: System, y0: Array, rows: Array, scale: Array, atol: Array) -> Root:
    """Iterate in these `rows` until the steps are lost in rounding. `scale` is how large each entry has been."""
    eps, active, previous = field.eps, rows.copy(), np.full(len(rows), np.inf)
    floor = eps**1.5 * scale + np.finfo(np.float64).tiny
    units = np.abs(system.point.y) + np.abs(system.correction(y0)) + eps * scale.max(axis=1, keepdims=True) + floor
    for _ in range(_MOST_ITERATIONS):
        step = system.correction(y0)
        size = (np.abs(step) / units).max(axis=1)
        active &= system.is_invertible & (size < previous) & (size > 0)
        if not active.any():
            break
        system, previous = System(_moved(field, system.point, in_rows(active, step, 0.0)), system.laws, eps), size
        active &= (np.abs(step) > eps * np.abs(system.point.y) + floor).any(axis=1)
    step = np.abs(system.correction(y0))
    # A double root is blurred over the square root of the precision.
    blur = 4 * eps**0.5 * np.abs(system.point.y) + floor
    has_ended = rows & (~system.is_invertible | (step <= blur + system.noise() + atol).all(axis=1))
    is_simple = _is_isolated(field, system, system.is_regular(has_ended), blur + 4 * step)
    return Root(system, step, is_simple, has_ended & ~is_simple)


def _moved(field: HostField, point: Point, step: Array) -> Point:
    """The point after `step`. Entries stop at zero if `f` is not defined beyond it."""
    moved = field.at(point.y + step)
    if not (is_lost := point.is_finite & ~moved.is_finite).any():
        return moved
    return field.at(np.where(is_lost[:, None] & (np.sign(moved.y) != np.sign(point.y)), 0.0, moved.y))


def _is_isolated(field: HostField, system: System, rows: Array, radius: Array) -> Array:
    """Which of these `rows` keep their Jacobian over `radius`. One side will do, since the other may have a kink."""
    y, passed = system.point.y, np.zeros_like(rows)
    for side in (1, -1):
        if (left := rows & ~passed).any():
            passed |= system.is_like(field.at(y + in_rows(left, side * radius * spread(y, 2), 0.0)), left)
    return passed


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """The inverses, with zeros where there is none, and the rows that have one."""
    sizes = np.abs(matrices).max(axis=2, keepdims=True)
    sizes = np.where(sizes > 0, sizes, 1.0)
    exists = np.linalg.slogdet(scaled := matrices / sizes)[0] != 0
    inverse = np.zeros_like(matrices)
    inverse[exists] = np.linalg.inv(scaled[exists]) / sizes[exists].swapaxes(1, 2)
    exists &= np.isfinite(inverse).all(axis=(1, 2))
    return in_rows(exists, inverse, 0.0), exists
