"""Fixed steps on the host's clock. Their times do not depend on the state, so the eager engine works them out first.

A step then costs only the method's own arithmetic, where `TryStep` spends some forty operators on the clock.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import Status
from odeadjoint.core.host import Array, upload
from odeadjoint.solvers import control
from odeadjoint.solvers.bodies import State, TryStep
from odeadjoint.solvers.segment import Clock, Forward, SegmentInputs, moments
from odeadjoint.solvers.steppers.explicit import ExplicitRungeKutta, runge_kutta_step
from odeadjoint.solvers.tape import RUNNING, Record, Residuals, StepReport


def has_known_times(body: Any, state: State) -> bool:
    """Return whether `FixedSteps` can stand in for `body`."""
    is_plain = type(body) is TryStep and type(body.system) is Forward and body.scheme.control is None
    return is_plain and len(state.y) == 1 and type(body.scheme.stepper) is ExplicitRungeKutta


class FixedSteps:
    """Up to `count` steps from `state`, the same as `body` would take. They end before one that is not finite."""

    def __init__(self, body: TryStep, field: Any, inputs: SegmentInputs, state: State, count: int) -> None:
        self._body, self._field, self._inputs, self._start = body, field, inputs, state
        self.reports, self._ends, self._direction = _plan(inputs, state, count)
        self._keeps_activations = body.system == Forward(keep_activations=True)
        self._taken, self._y, self._slope = 0, state.y, state.slope

    def __iter__(self) -> Iterator[Record]:
        """Yield each step's record."""
        tableau, bounds, keeps_stages = self._body.scheme.tableau, self._inputs.bounds, self._body.gives_stages
        high, low, sizes = upload(self.reports[:, :3], self._y).unbind(1)
        by_stage = [x.t[:, None].unbind() for x in moments(bounds, Clock(high, low), sizes, tableau.c)]
        numbers, dts = (self.reports[:, 2, 0] * self._direction).tolist(), (sizes * bounds.direction)[:, None].unbind()
        fsal, checks_finite = tableau._solution_stage, self._body.scheme.checks_finite
        for number, dt, *times in zip(numbers, dts, *by_stage, strict=True):
            y, activations = self._y, [None] * len(times)
            slope_at = partial(self._slope_at, times, activations)
            y_new, slopes = runge_kutta_step(tableau, slope_at, y, number, self._slope if fsal else None)
            if checks_finite and control.zero_if_finite(tableau, y_new, slopes).item() != 0:
                return
            self._taken, self._y, self._slope = self._taken + 1, y_new, slopes[fsal] if fsal else self._slope
            yield Record(
                y, torch.stack([y, *slopes], dim=1) if keeps_stages else None, Residuals(dt, activations, None)
            )

    def _slope_at(self, times: list[Tensor], activations: list[Any], stage: int, y: Tensor) -> Tensor:
        if not self._keeps_activations:
            return self._field(times[stage], y)
        slope, activations[stage] = self._field.linearize(times[stage], y)
        return slope

    def state(self) -> State:
        """Return the state after the steps that have been taken."""
        if not self._taken:
            return self._start
        report, (low, passed) = StepReport.of(self.reports[self._taken - 1]), self._ends[self._taken - 1]
        numbers = np.array([report.end_high, [low], report.status, report.steps, report.attempts])[:, :, None]
        high, low, status, steps, attempts = upload(numbers, self._y).unbind()
        state = self._start._replace(y=self._y, slope=self._slope, clock=Clock(high, low))
        count = None if state.step_times_passed is None else state.step_times_passed + passed
        return state._replace(status=status, steps=steps, attempts=attempts, step_times_passed=count)


def _plan(inputs: SegmentInputs, state: State, count: int) -> tuple[Array, list[tuple[Any, int]], Any]:
    """Return the steps' reports as `TryStep` gives them, the clock's low part and the step times passed after each,
    and the direction of time.
    """
    known = (
        *state.clock,
        state.proposal.size,
        state.status,
        state.steps,
        state.attempts,
        *inputs.bounds[1:4],
    )
    high, low, longest, status, steps, attempts, direction, start, end = torch.cat(known).numpy(force=True)[:, 0]
    targets: Any = ()
    if inputs.step_times is not None and state.step_times_passed is not None:
        targets = inputs.step_times[0, int(state.step_times_passed) :][:count].numpy(force=True)
    zero, reports, ends, passed = 0 * high, list[Any](), list[tuple[Any, int]](), 0
    reach = longest + min((abs(start) + abs(end)) * (2 * np.finfo(high.dtype).eps), longest / 2)
    while status == RUNNING and len(reports) < count:
        is_last = passed == len(targets) or targets[passed] == np.inf
        target, before = end if is_last else min(targets[passed], end), (high, low)
        if (remaining := max((target - high) - low, zero)) <= reach:
            size, (high, low), passed = remaining, (target, zero), passed + (not is_last)
            status = zero + int(Status.SUCCESS) if is_last else status
        else:
            size, (high, low) = longest, Clock(high, low).after(longest)
        steps, attempts = steps + (size > 0), attempts + 1
        reports.append(StepReport(*before, size, high, longest, zero, status, steps, attempts))
        ends.append((low, passed))
    return np.array(reports, dtype=high.dtype).reshape(-1, len(StepReport._fields), 1), ends, direction
