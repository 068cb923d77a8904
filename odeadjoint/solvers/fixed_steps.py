"""Fixed steps on the host's clock. Their times do not depend on the state, so the eager engine works them out first.

A step then costs only the method's own arithmetic, where `TryStep` spends some forty operators on the clock.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from odeadjoint.core.errors import Status
from odeadjoint.core.host import Array, upload
from odeadjoint.solvers import control
from odeadjoint.solvers.bodies import State, TryStep
from odeadjoint.solvers.segment import Clock, Forward, Moment, SegmentInputs, moments
from odeadjoint.solvers.steppers.base import Step
from odeadjoint.solvers.steppers.explicit import ExplicitRungeKutta
from odeadjoint.solvers.tape import RUNNING, Record, Residuals, StepReport


def has_known_times(body: Any, state: State) -> bool:
    """Return whether `FixedSteps` can stand in for `body`."""
    is_plain = type(body) is TryStep and type(body.system) is Forward and body.scheme.control is None
    return is_plain and len(state.y) == 1 and type(body.scheme.stepper) is ExplicitRungeKutta


class FixedSteps:
    """Up to `count` steps from `state`, the same as `body` would take. They end before one that is not finite."""

    def __init__(self, body: TryStep, field: Any, inputs: SegmentInputs, state: State, count: int) -> None:
        self._body, self._field, self._inputs, self._start = body, field, inputs, state
        self.reports, self._ends = _plan(inputs, state, count)
        self._taken, self._y, self._slope = 0, state.y, state.slope

    def __iter__(self) -> Iterator[Record]:
        """Yield each step's record."""
        (stepper, _, checks_finite), inputs = self._body.scheme[:3], self._inputs
        high, low, sizes = upload(self.reports[:, :3], self._y).unbind(1)
        by_stage = moments(inputs.bounds, Clock(high, low), sizes, stepper.tableau.c)
        times = [moment.t.split(1) for moment in by_stage]
        fsal, keeps_stages = stepper.tableau._solution_stage, self._body.gives_stages
        for _, size, *stage_times in zip(self.reports, sizes.split(1), *times, strict=False):
            y, inherited = self._y, self._slope if fsal else None
            step = Step(self._field, self._body.system, inputs, stepper.tableau.c, None, y, size, True, inherited)  # type: ignore[arg-type]
            step.moments = [Moment(t, None, None, stage) for stage, t in enumerate(stage_times)]  # type: ignore[arg-type]
            trial = stepper.step(step)
            if checks_finite and control.zero_if_finite(stepper.tableau, trial.y, trial.slopes).item() != 0:
                return
            self._taken, self._y, self._slope = self._taken + 1, trial.y, trial.slopes[fsal] if fsal else self._slope
            stages = torch.stack([y, *trial.slopes], dim=1) if keeps_stages else None
            yield Record(y, stages, Residuals(step.dt, step.activations, trial.residuals))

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


def _plan(inputs: SegmentInputs, state: State, count: int) -> tuple[Array, list[tuple[Any, int]]]:
    """Return the steps' reports, and after each the clock's low part and the step times passed, as `TryStep` would."""
    known = (
        *state.clock,
        state.proposal.size,
        state.status,
        state.steps,
        state.attempts,
        inputs.bounds.start,
        inputs.bounds.end,
    )
    high, low, longest, status, steps, attempts, start, end = torch.cat(known).numpy(force=True)[:, 0]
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
    return np.array(reports, dtype=high.dtype).reshape(-1, len(StepReport._fields), 1), ends
