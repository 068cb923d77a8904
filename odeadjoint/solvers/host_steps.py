"""Explicit steps on the host's clock. The eager engine takes them in place of `TryStep` if rows share their steps."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.host import Array, numpy_dtype, upload
from odeadjoint.solvers import control
from odeadjoint.solvers.bodies import State, TryStep
from odeadjoint.solvers.host_clock import HostClock
from odeadjoint.solvers.segment import Clock, Forward, SegmentInputs, moments
from odeadjoint.solvers.steppers.explicit import ExplicitRungeKutta, runge_kutta_step
from odeadjoint.solvers.tape import Record, Residuals

_TEXTBOOK = control.PID()


def can_step_on_host(body: Any, state: State) -> bool:
    """Return whether `HostSteps` can stand in for `body`."""
    if type(body) is not TryStep or type(body.system) is not Forward or len(state.y) != 1:
        return False
    rule = body.scheme.control
    is_plain = rule is None or (rule.gains == _TEXTBOOK and not rule.shortest_step)
    return is_plain and type(body.scheme.stepper) is ExplicitRungeKutta


class HostSteps:
    """Up to `count` attempts from `state`. Fixed steps end before one that is not finite."""

    def __init__(self, body: TryStep, field: Any, inputs: SegmentInputs, state: State, count: int) -> None:
        self._body, self._field, self._inputs, self._count = body, field, inputs, count
        self._clock = HostClock(body.scheme, inputs, state, count)
        self._keeps_activations = body.system == Forward(keep_activations=True)
        self._position, self._y, self._slope = self._clock.position, state.y, state.slope

    def __iter__(self) -> Iterator[tuple[Array, Record | None]]:
        """Yield each attempt's report, and its record if it has moved the state."""
        rule = self._body.scheme.control
        return self._adaptive_attempts(rule) if rule else self._fixed_steps()

    def state(self) -> State:
        """Return the state after the attempts that have been yielded."""
        return self._clock.state(self._position, self._y, self._slope)

    def _adaptive_attempts(self, rule: control.Control) -> Iterator[tuple[Array, Record | None]]:
        clock, stepper, tolerances = self._clock, self._body.scheme.stepper, self._inputs.tolerances
        nodes = np.array(stepper.tableau.c, dtype=numpy_dtype(self._y.dtype))
        while clock.is_running:
            aim = clock.aim()
            numbers = np.concatenate([[aim.size * clock.bounds.direction], clock.stage_times(aim.size, nodes)])
            dt, *times = upload(numbers[:, None, None], self._y).unbind()
            y, slopes, activations = self._try(dt, times)
            with torch.no_grad():
                error = control.squared_error(stepper, rule, tolerances, self._y, y, slopes, dt).item()
            report, self._position = clock.conclude(aim, error), clock.position
            yield report, self._accept(y, slopes, dt, activations) if error <= 1 and aim.size else None
            del y, slopes, activations

    def _fixed_steps(self) -> Iterator[tuple[Array, Record | None]]:
        """Their times do not depend on the state, so all are worked out first."""
        clock, scheme, bounds, planned = self._clock, self._body.scheme, self._inputs.bounds, list[Any]()
        while clock.is_running and len(planned) < self._count:
            planned.append((clock.conclude(clock.aim()), clock.position))
        table = np.array([report[:3] for report, _ in planned]).reshape(-1, 3, 1)
        high, low, sizes = upload(table, self._y).unbind(1)
        by_stage = [x.t[:, None].unbind() for x in moments(bounds, Clock(high, low), sizes, scheme.tableau.c)]
        numbers, dts = (table[:, 2, 0] * clock.bounds.direction).tolist(), (sizes * bounds.direction)[:, None].unbind()
        for (report, position), number, dt, *times in zip(planned, numbers, dts, *by_stage, strict=True):
            y, slopes, activations = self._try(number, times)
            if scheme.checks_finite and control.zero_if_finite(scheme.tableau, y, slopes).item() != 0:
                return
            self._position = position
            yield report, self._accept(y, slopes, dt, activations) if number else None

    def _try(self, dt: Tensor | float, times: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Any]]:
        """Return the new state, and the slopes and activations of the stages."""
        scheme, activations = self._body.scheme, [None] * len(times)
        slope_at, first_slope = partial(self._slope_at, times, activations), self._slope if scheme.is_fsal else None
        return *runge_kutta_step(scheme.tableau, slope_at, self._y, dt, first_slope), activations

    def _slope_at(self, times: list[Tensor], activations: list[Any], stage: int, y: Tensor) -> Tensor:
        if not self._keeps_activations:
            return self._field(times[stage], y)
        slope, activations[stage] = self._field.linearize(times[stage], y)
        return slope

    def _accept(self, y: Tensor, slopes: list[Tensor], dt: Tensor, activations: list[Any]) -> Record:
        before, fsal = self._y, self._body.scheme.tableau._solution_stage
        self._y, self._slope = y, slopes[fsal] if fsal else self._slope
        stages = torch.stack([before, *slopes], dim=1) if self._body.gives_stages else None
        return Record(before, stages, Residuals(dt, activations, None))
