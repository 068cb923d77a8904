"""Following the solution over ever longer intervals, and noticing that it will not settle."""

import math
from dataclasses import replace

import numpy as np
import torch

from odeadjoint.api.execution import execute
from odeadjoint.api.request import Request
from odeadjoint.api.solution import Solution, Stats
from odeadjoint.api.steady.failures import Failure
from odeadjoint.api.steady.linearization import HostField, Point, finite, in_rows, spectral_radius, to_host
from odeadjoint.core.errors import Status
from odeadjoint.core.host import Array, upload

_OUTPUTS = np.linspace(0, 1, 65) ** 0.5  # shares of an interval, uneven so that no period can hide between them
_STEPS_IN_AN_INTERVAL = 200  # at which their growth aims
_LEAST_GROWTH, _MOST_GROWTH = 2.0, 30.0
_HORIZON = 1e30  # the factor by which the time or the state may grow
_SETTLED = 1e-3  # of its size, by which a state still moves while it creeps toward a degenerate equilibrium
_FAILURES = {
    Status.SUCCESS: Failure.NONE,
    Status.MAX_STEPS: Failure.MAX_STEPS,
    Status.STIFF: Failure.MAX_STEPS,
    Status.SLIDING: Failure.SLIDING,
}


class Flow:
    """The solution from `start`, with a time of its own in each row. All solves have the same `f` and shapes."""

    def __init__(self, request: Request, field: HostField, start: Point) -> None:
        self._request, self._field, self._layout = request, field, field.field.function.layout
        self.y, self.peak, self.time = start.y, np.abs(start.y), np.zeros(len(start.y))
        self.movement = np.full_like(start.y, np.inf)  # the range of each entry in the last interval
        self._bounds = np.full((2, *start.y.shape), np.inf)
        self._span, most = _first_span(start), torch.finfo(field.like.dtype).max
        self._latest = np.minimum(self._span * _HORIZON, most / 1e6)
        self._largest = np.maximum(self.peak.max(axis=1), 1.0) * min(_HORIZON, math.sqrt(most))
        self._steps, self._rejected, self._evaluations = np.zeros(len(self.y), int), np.zeros(len(self.y), int), 0
        self._engine = "eager", "y0 needed no integration"

    def advance(self, rows: Array, longest: Array) -> Array:
        """Integrate these `rows` over their next interval, or for the time `longest`. Returns each row's `Failure`."""
        span = np.where(rows, np.minimum(self._span, longest), 0.0)
        solution = self._solve(span)
        attempts, statuses = self._count(solution), _per_row(solution.status)
        failures = np.array([_FAILURES.get(Status(x), Failure.BLOW_UP) for x in statuses.tolist()]) * rows
        change = self._record(solution, rows := rows & (failures == 0))
        self.time = self.time + span * rows
        self._span = span * np.clip(_STEPS_IN_AN_INTERVAL / np.maximum(attempts, 1), _LEAST_GROWTH, _MOST_GROWTH)
        return np.where(rows, self._outlook(attempts, change), failures)

    def stats(self) -> Stats:
        layout, usage = self._layout, self._field.field.usage
        steps, rejected = (
            upload(x, self._field.like) if layout.per_sample else int(x[0]) for x in (self._steps, self._rejected)
        )
        return Stats(steps, rejected, self._evaluations + usage.slopes + usage.linearizations, 0, *self._engine)

    def _solve(self, span: Array) -> Solution:
        y0 = self._layout.unflatten(upload(self.y, self._field.like))
        t = _OUTPUTS[:, None] * span if self._layout.per_sample else _OUTPUTS * span[0]
        with torch.no_grad():
            return execute(replace(self._request, y0=y0, t=t, throw=False))

    def _count(self, solution: Solution) -> Array:
        stats = solution.stats
        steps, rejected = _per_row(stats.steps), _per_row(stats.rejected)
        self._steps, self._rejected = self._steps + steps, self._rejected + rejected
        self._evaluations, self._engine = self._evaluations + stats.f_evals, (stats.engine, stats.engine_reason)
        return np.asarray(steps + rejected)

    def _record(self, solution: Solution, rows: Array) -> Array:
        """Take these `rows` from the solution. Returns how much their ranges have shifted, relative to their widths."""
        layout = self._layout
        outputs = zip(*(x.unbind() for x in layout.split(solution.ys, "ys")), strict=True)
        ys = to_host(torch.stack([layout.flatten(x) for x in outputs]))
        before, self._bounds = self._bounds, np.stack([ys.min(axis=0), ys.max(axis=0)])
        self.y, self.movement = in_rows(rows, ys[-1], self.y), self._bounds[1] - self._bounds[0]
        self.peak = in_rows(rows, np.maximum(self.peak, np.abs(ys).max(axis=0)), self.peak)
        shift = np.abs(self._bounds - before).max(axis=0)
        return np.asarray(np.where(shift > self._field.eps**0.5 * self.peak, shift / self.movement, 0.0).max(axis=1))

    def _outlook(self, attempts: Array, change: Array) -> Array:
        """The reasons to give up after an interval of so many `attempts`, in which the ranges shifted by `change`."""
        left = self._request.forward.max_steps - self._steps - self._rejected
        is_late, is_settled = self.time > self._latest, (self.movement <= _SETTLED * self.peak).all(axis=1)
        reasons = {
            Failure.SINGULAR: is_late & is_settled,
            Failure.GROWTH: is_late | (np.abs(self.y).max(axis=1) > self._largest),
            Failure.MAX_STEPS: left <= 0,
            # At this pace, the steps that are left would not close the range.
            Failure.OSCILLATION: (attempts > _STEPS_IN_AN_INTERVAL) & (change * left < attempts) & (change < 0.1),
        }
        return np.select(list(reasons.values()), list(reasons), Failure.NONE)


def _first_span(start: Point) -> Array:
    """Ten times the shortest time scale at the start. Without a rate, the time in which the state changes."""
    rate = spectral_radius(start.jacobian, start.is_finite)
    pace = finite(np.abs(start.slope).max(axis=1) / np.abs(start.y).max(axis=1))
    rate = np.maximum(finite(rate), pace)
    return np.asarray(10 / np.where(rate > 0, np.clip(rate, 1e-20, 1e20), 1.0))


def _per_row(value: int | torch.Tensor) -> Array:
    return value.numpy(force=True).astype(int) if isinstance(value, torch.Tensor) else np.array([int(value)])
