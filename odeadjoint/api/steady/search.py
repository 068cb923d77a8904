"""The search for the equilibrium that the solution approaches.

Newton's method starts only once the flow has come within the tolerances of a root, so it cannot jump to another.
"""

from typing import NamedTuple

import numpy as np

from odeadjoint.api.request import Request
from odeadjoint.api.steady.conservation import Laws, find_laws, scattered
from odeadjoint.api.steady.failures import IF_EXPLICIT, MESSAGES, Failure, NoSteadyState
from odeadjoint.api.steady.flow import Flow
from odeadjoint.api.steady.linearization import HostField, Point, finite, in_rows, times, to_host
from odeadjoint.api.steady.newton import System, find_root
from odeadjoint.api.steady.stability import escape_rates
from odeadjoint.core.host import Array
from odeadjoint.core.tolerances import make_tolerances

_NEAR = 10  # tolerances
_STILL_INTERVALS = 4  # without movement, after which a singular Jacobian is final
_ESCAPE_TIME = 2.0  # in units of a growing mode's time scale. A longer implicit step could damp the mode or flip it.
_ESCAPE_INTERVALS = 25  # in which such a mode grows by 1e21


class Equilibria(NamedTuple):
    """The result of a search. A row that was not `found` holds its start."""

    system: System
    found: Array


class Search:
    """Alternates between integrating and looking for a root nearby, until each row is found or has failed."""

    def __init__(self, request: Request, field: HostField) -> None:
        self._request, self._field, self._start = request, field, field.at(to_host(field.like))
        start, count = self._start, len(field.like)
        self.flow, self._tolerances = Flow(request, field, start), _tolerances(request, field)
        self._samples = [start, *scattered(field, start.y)]
        self._roots, self._laws = start, find_laws(self._samples, field.eps)
        self._found = np.zeros(count, dtype=bool)
        self._failures = np.where(np.isfinite(start.y + start.slope).all(axis=1), Failure.NONE, Failure.START)
        self._still, self._lingering = np.zeros(count, dtype=int), np.zeros(count, dtype=int)
        self._terms = finite(start.terms)  # the largest so far

    def run(self) -> Equilibria:
        rates = self._examine(self._start)
        while self._open_rows().any():
            self._failures = self._failures + self.flow.advance(self._open_rows(), _ESCAPE_TIME / rates)
            self._raise_if_failed()
            rates = self._examine(point := self._field.at(self.flow.y))
            self._terms = np.maximum(self._terms, finite(point.terms))
        return Equilibria(System(self._roots, self._laws, self._field.eps), self._found)

    def _open_rows(self) -> Array:
        return np.asarray(~self._found & (self._failures == Failure.NONE))

    def _examine(self, point: Point) -> Array:
        """Close the rows that have come to rest. Returns the rates at which others may leave an unstable root."""
        rows, reach, rates = self._open_rows(), self._reach(point.y), np.zeros(len(point.y))
        system = System(point, self._update_laws(point, rows), self._field.eps)
        is_still = rows & (self.flow.movement <= reach).all(axis=1)
        self._still = np.where(is_still & ~system.is_regular(is_still), self._still + 1, 0)
        self._fail(self._still >= _STILL_INTERVALS, Failure.SINGULAR)
        # Rounding makes the totals drift, which says nothing of the distance to a root.
        is_near = system.is_regular(rows & (np.abs(system.correction(point.y)) <= reach + system.noise()).all(axis=1))
        if is_near.any():
            self._fail(is_near & ~self._keeps_totals(point, reach), Failure.SINGULAR)
            rates = self._finish(system, is_near & self._open_rows())
        self._raise_if_failed()
        return rates

    def _finish(self, system: System, rows: Array) -> Array:
        root = find_root(self._field, system, self._start.y, rows, self.flow.peak, self._tolerances[1])
        self._fail(root.is_singular, Failure.SINGULAR)
        is_reached = root.system.is_like(system.point, root.is_simple)
        rates = escape_rates(root.system, is_reached)
        is_stable, is_unstable = is_reached & (rates == 0), rates > 0
        self._roots, self._found = root.system.point.where(is_stable, self._roots), self._found | is_stable
        self._lingering += is_unstable
        is_stuck = (self._lingering > _ESCAPE_INTERVALS) | (self.flow.movement == 0).all(axis=1)
        self._fail(is_unstable & is_stuck, Failure.UNSTABLE)
        return rates

    def _reach(self, y: Array) -> Array:
        """The distance within which the flow has arrived. By default, an entry that decays to zero sets its own."""
        (rtol, atol), size = self._tolerances, np.abs(y)
        absolute = rtol * np.minimum(self.flow.peak, 1.0) / _NEAR if self._request.atol is None else atol
        return np.asarray(_NEAR * (rtol * size + absolute + self._field.eps * size.max(axis=1, keepdims=True)))

    def _update_laws(self, point: Point, rows: Array) -> Laws:
        """A law must hold where the flow has got to, as well as around the start."""
        if point is not self._start and self._laws.replaces[rows].any():
            laws = find_laws([*self._samples, point], self._field.eps)
            self._laws = Laws(*(in_rows(rows, new, old) for new, old in zip(laws, self._laws, strict=True)))
        return self._laws

    def _keeps_totals(self, point: Point, reach: Array) -> Array:
        """Whether the laws have held all the way, as far as rounding allows."""
        weights, rounding = self._laws.weights, self._field.eps * (self._terms + finite(point.terms))
        allowed = times(np.abs(weights), reach + _NEAR * rounding * self.flow.time[:, None])
        return np.asarray((np.abs(times(weights, point.y - self._start.y)) <= allowed).all(axis=1))

    def _fail(self, rows: Array, failure: Failure) -> None:
        self._failures = np.where(rows & self._open_rows(), failure, self._failures)

    def _raise_if_failed(self) -> None:
        if not (self._request.throw and self._failures.any()):
            return
        row, flow = int(np.flatnonzero(self._failures)[0]), self.flow
        advice = "" if self._request.forward.scheme.stepper.is_stiff else IF_EXPLICIT
        message = MESSAGES[Failure(self._failures[row])].format(
            t=flow.time[row], size=np.abs(flow.y[row]).max(), dtype=self._field.like.dtype, if_explicit=advice
        )
        if self._request.per_sample:
            message = f"in row {row}, {message} throw=False keeps the other rows."
        raise NoSteadyState(message)


def _tolerances(request: Request, field: HostField) -> tuple[Array, Array]:
    """`rtol` and `atol` for each entry, without the weights that the error norm gives them."""
    function = field.field.function
    weighted, _ = make_tolerances(request.rtol, request.atol, function, field.like, np.ones(1))
    weights = np.concatenate([np.full(leaf.width, leaf.width**0.5) for leaf in function.layout.leaves])
    return to_host(weighted.rtol) / weights, to_host(weighted.atol) / weights
