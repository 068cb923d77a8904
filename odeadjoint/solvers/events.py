"""Finding the first zero of an event function on the dense output.

Signs at the ends of a step miss zeros that come in pairs. So the function is sampled inside the step, and the
polynomial through the samples is written in Bernstein's basis, whose coefficients change sign at least as often
as it has zeros. If they change sign more often than the samples do, the window is halved.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.event_function import EventFunction
from odeadjoint.core.host import Array, upload, where_rows
from odeadjoint.core.timeline import Timeline
from odeadjoint.solvers import dense
from odeadjoint.solvers.tableau import Tableau
from odeadjoint.solvers.tape import StepReport

_DEGREE = 6
_NODES = (1 - np.cos(np.linspace(0, np.pi, _DEGREE + 1))) / 2
_TO_BERNSTEIN = np.linalg.inv(
    np.stack([math.comb(_DEGREE, k) * _NODES**k * (1 - _NODES) ** (_DEGREE - k) for k in range(_DEGREE + 1)], axis=1)
)
_MOST_WINDOWS = 256  # in one step. Closing in on a jump takes about two for each bit of precision.
_MOST_GUESSES = 200


class Crossing(NamedTuple):
    """How each row's search ended."""

    time: Array  # local. Without an event, the end of the interval.
    y: Tensor
    fired: Array  # (rows, entries)
    undefined: Array  # the rows whose event function became NaN first
    levels: Array | None = None  # (rows, slots): of any switches on the way to the event, which may lie on one


class _Span(NamedTuple):
    """One step of each row."""

    report: Array
    stages: Tensor
    last_state: Tensor


class EventSearch:
    """Looks through the accepted steps in turn, and locates all rows' zeros together at the end."""

    def __init__(self, function: EventFunction, tableau: Tableau, timeline: Timeline, y0: Tensor) -> None:
        self._function, self._tableau, self._timeline = function, tableau, timeline
        self._eps = torch.finfo(y0.dtype).eps
        self._before = self._values(timeline.outputs[:1], [y0])[0]  # at the last point that is known to be clear
        self._directions = function.directions()
        self._untouched = np.ones(len(y0), dtype=bool)
        self._undefined = np.isnan(self._before).any(axis=1)
        self._fired = np.zeros(self._before.shape, dtype=bool)
        self._after = self._before.copy()  # with `_before`, the values at the ends of `_bracket`
        self._bracket = np.zeros((2, len(y0)))  # fractions of the step in `_span`
        self._span: _Span | None = None

    def examine(self, report: Array, stages: Tensor, last_state: Tensor) -> Array:
        """The rows that end in this step."""
        span, moved = _Span(report, stages, last_state), StepReport.of(report).size > 0
        if (first := moved & self._untouched).any():
            self._forgive_the_start(span, first)
        self._march(span, moved & ~self._undefined)
        if (found := moved & self._fired.any(axis=1)).any():
            self._span = span if self._span is None else _merged(found, span, self._span)
        return found | (moved & self._undefined)

    def conclude(self, final_state: Tensor) -> Crossing:
        found, end = np.asarray(self._fired.any(axis=1)), self._timeline.outputs[-1]
        if self._span is None:
            return Crossing(end, final_state, self._fired, self._undefined)
        self._narrow(self._span, found)
        times, (near, far) = self._times(self._span, self._bracket), self._states(self._span, self._bracket)
        y = self._onto_the_zero(times, near.detach(), far.detach()) + (far - far.detach())
        fired = self._fired & (self._after * np.sign(self._before) <= 0)
        levels = np.where(found, self._span.report[len(StepReport._fields) :][2:], np.nan).T
        crossing = Crossing(np.where(found, times[1], end), where_rows(found, y, final_state), fired, self._undefined)
        return crossing._replace(levels=levels) if levels.size else crossing

    def _forgive_the_start(self, span: _Span, rows: Array) -> None:
        """A zero that the clock cannot tell from the start is the one at which an earlier solve stopped."""
        report = StepReport.of(span.report)
        size = np.where(rows, report.size, 1)
        soon = np.minimum(4 * self._eps * np.maximum(np.abs(report.start_high), size.clip(max=1)) / size, _NODES[1])
        passed = np.sign(self._sample(span, soon[None])[0]) != np.sign(self._before)
        self._before = np.where(rows[:, None] & passed & (self._directions == 0), 0, self._before)
        self._untouched &= ~rows

    def _march(self, span: _Span, active: Array) -> None:
        """Move a window through the step, until the step ends or the window holds a zero."""
        start, width, windows = np.zeros(len(active)), np.ones(len(active)), 0
        floor = self._eps**0.5 / StepReport.of(span.report).size.clip(min=1)  # a very long step must not hide its start
        while active.any():
            windows += 1
            width = np.minimum(width, 1 - start) if windows < _MOST_WINDOWS else 1 - start
            fractions = start + _NODES[:, None] * width
            samples = np.concatenate([self._before[None], self._sample(span, fractions[1:])])
            divisible = width > 4 * self._eps * np.maximum(start, floor)
            doubtful = active & divisible & ~_is_resolved(samples, self._eps)
            if windows >= _MOST_WINDOWS and doubtful.any():
                warn_accuracy(
                    "the event function changes too fast or too roughly within one step, so a zero may be missed. "
                    "Smooth it, or shorten the steps with `stops` or `dt`."
                )
                doubtful[:] = False
            cleared = self._read(active & ~doubtful, fractions, samples)
            start, width = np.where(cleared, fractions[-1], start), np.where(cleared, 2 * width, width / 2)
            active = doubtful | (cleared & (start < 1))

    def _read(self, rows: Array, fractions: Array, samples: Array) -> Array:
        """Note the first zero among the samples of these rows. Returns those that have none."""
        signs = np.sign(samples)
        fired = (signs[:-1] != 0) & (signs[:-1] * signs[1:] <= 0) & (signs[:-1] * self._directions <= 0)
        undefined = np.isnan(samples[1:]).any(axis=2)
        ends = fired.any(axis=2) | undefined
        gap, row, ended = ends.argmax(axis=0), np.arange(len(rows)), rows & ends.any(axis=0)
        found = ended & fired[gap, row].any(axis=1)
        self._undefined |= ended & ~found
        self._fired[found] = fired[gap, row][found]
        self._bracket[:, found] = fractions[[gap, gap + 1], row][:, found]
        self._before[found], self._after[found] = samples[gap, row][found], samples[gap + 1, row][found]
        self._before[rows & ~ended] = samples[-1, rows & ~ended]
        return rows & ~ended

    def _narrow(self, span: _Span, rows: Array) -> None:
        """Close the brackets by the Illinois rule, with a bisection now and then in case the function jumps."""
        (low, high), weights, last_side = self._bracket, np.ones_like(self._bracket), np.zeros(len(rows))
        for count in range(1, _MOST_GUESSES):
            near, far = self._margin(self._before) * weights[0], self._margin(self._after) * weights[1]
            least = self._eps * high
            if not (active := rows & (high - low > 2 * least) & (far < 0)).any():
                break
            share = near / np.where(active, near - far, np.inf) if count % 4 else 0.5
            guess = np.where(active, np.clip(low + share * (high - low), low + least, high - least), high)
            values = self._sample(span, guess[None])[0]
            side = np.where(self._margin(values) > 0, -1, 1) * active
            low[side < 0], self._before[side < 0] = guess[side < 0], values[side < 0]
            high[side > 0], self._after[side > 0] = guess[side > 0], values[side > 0]
            residuals = np.stack([side > 0, side < 0])
            weights, last_side = np.where(residuals, weights / np.where(side == last_side, 2, 1), 1), side

    def _onto_the_zero(self, times: Array, near: Tensor, far: Tensor) -> Tensor:
        """A state between two neighbours on the dense output, as close to the zero as can be while not short of it."""
        ahead, past = self._margin(self._before), self._margin(self._after)
        share = past / (past - ahead - np.finfo(float).tiny) * (1 - 16 * self._eps)
        closer = torch.addcmul(far, upload(share[:, None], far), near - far)
        return where_rows(self._margin(self._values(times[1:], [closer])[0]) <= 0, closer, far)

    def _margin(self, values: Array) -> Array:
        """For each row, a number that is positive until the first of the entries that fired reaches zero."""
        margins = np.where(self._fired, np.nan_to_num(values) * np.sign(self._before), np.inf)
        return np.where(self._fired.any(axis=1), margins.min(axis=1, initial=np.inf), 0)

    @torch.no_grad()
    def _sample(self, span: _Span, fractions: Array) -> Array:
        return self._values(self._times(span, fractions), self._states(span, fractions))

    def _times(self, span: _Span, fractions: Array) -> Array:
        report = StepReport.of(span.report.astype(float))
        inside = report.start_high + (report.start_low + fractions * report.size)
        return np.minimum(np.where(fractions < 1, inside, report.end_high), self._timeline.outputs[-1])

    def _states(self, span: _Span, fractions: Array) -> list[Tensor]:
        dt = np.broadcast_to(StepReport.of(span.report).size * self._timeline.direction, fractions.shape)
        weights = dense.weights(self._tableau, fractions.reshape(-1, 1), dt.reshape(-1, 1))
        states = []
        for inside, weight in zip(fractions < 1, upload(weights, span.stages).unflatten(0, dt.shape), strict=True):
            # The end of a step must be the very state that the next step, or the next solve, starts from.
            y = dense.interpolate(span.stages, weight) if inside.any() else span.last_state
            states.append(y if inside.all() or not inside.any() else where_rows(inside, y, span.last_state))
        return states

    @torch.no_grad()
    def _values(self, times: Array, states: list[Tensor]) -> Array:
        """Shape (count, rows, entries). Infinity is made finite."""
        moments = upload(self._timeline.absolute(times)[:, :, None], states[0])
        values = [self._function(t, y.detach().clone()).clone() for t, y in zip(moments, states, strict=True)]
        return torch.stack(values).numpy(force=True).astype(float).clip(-1e300, 1e300)


def _merged(rows: Array, chosen: _Span, other: _Span) -> _Span:
    stages = where_rows(rows, chosen.stages.flatten(1), other.stages.flatten(1)).view_as(other.stages)
    return _Span(
        np.where(rows, chosen.report, other.report), stages, where_rows(rows, chosen.last_state, other.last_state)
    )


def _is_resolved(samples: Array, eps: float) -> Array:
    """For each row, whether the samples show every zero of the polynomials through them."""
    coefficients = np.tensordot(_TO_BERNSTEIN, samples, axes=1)
    # Beside large values, rounding hides the sign of a small coefficient.
    legible = (np.abs(coefficients[1:-1]) >= 32 * eps * np.abs(samples).max(axis=0)).all(axis=0)
    coefficients[[0, -1]] = samples[[0, -1]]
    return np.asarray((legible & (_sign_changes(coefficients) <= _sign_changes(samples))).all(axis=1))


def _sign_changes(values: Array) -> Array:
    """Along dimension 0. Zeros do not count."""
    last, changes = np.sign(values[0]), np.zeros(values.shape[1:], dtype=int)
    for sign in np.sign(values[1:]):
        changes += last * sign < 0
        last = np.where(sign == 0, last, sign)
    return changes
