"""The clock and the step size controller of a single row, on the host, in NumPy scalars of the state's dtype.

They decide as `TryStep` does, which spends some seventy operators on it. That takes longer than a small `f`.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import Status
from odeadjoint.core.host import Array, upload
from odeadjoint.solvers import control
from odeadjoint.solvers.bodies import State
from odeadjoint.solvers.segment import Clock, SegmentBounds, SegmentInputs
from odeadjoint.solvers.tape import RUNNING, StepReport


class Position(NamedTuple):
    """The part of a `State` that is not as wide as the state."""

    high: Any
    low: Any
    next_size: Any
    status: Any
    steps: Any
    attempts: Any
    step_times_passed: int


class Aim(NamedTuple):
    """The step to try."""

    size: Any
    target: Any  # the next step time, or the end of the segment
    lands: bool  # whether the step ends there
    is_last: bool  # whether the target is the end of the segment


class HostClock:
    """Starts at `state`, and has the step times for so many `attempts`."""

    def __init__(self, scheme: control.Scheme, inputs: SegmentInputs, state: State, attempts: int) -> None:
        known = *state.clock, state.proposal.size, state.status, state.steps, state.attempts, *inputs.bounds
        numbers = list(torch.cat(known).numpy(force=True)[:, 0])
        self.position, self.bounds = Position(*numbers[:6], 0), SegmentBounds(*numbers[6:])  # type: ignore[call-arg]
        self._rule, self._power, self._start = scheme.control, scheme.tableau._error_power, state
        self._real, self._eps = type(numbers[0]), np.finfo(numbers[0].dtype).eps
        self._targets: Any = ()
        if inputs.step_times is not None and state.step_times_passed is not None:
            self._targets = inputs.step_times[0, int(state.step_times_passed) :][:attempts].numpy(force=True)

    @property
    def is_running(self) -> bool:
        return bool(self.position.status == RUNNING)

    @np.errstate(all="ignore")
    def aim(self) -> Aim:
        """Return the step that leaves no sliver before its target."""
        (high, low, size, *_, passed), real = self.position, self._real
        start, end, longest = self.bounds.start, self.bounds.end, self.bounds.longest_step
        is_last = passed == len(self._targets) or self._targets[passed] == np.inf
        target = end if is_last else min(self._targets[passed], end)
        remaining = max((target - high) - low, real(0))
        if self._rule is None:
            reach = size + min((abs(start) + abs(end)) * real(2 * self._eps), size * real(0.5))
        else:
            reach, size = min(size * real(control.STRETCH), longest * real(1 + 4 * self._eps)), min(size, longest)
            size = min(size, remaining / real(3) if remaining > size + size else remaining * real(0.5))
        return Aim(remaining, target, True, is_last) if remaining <= reach else Aim(size, target, False, is_last)

    def stage_times(self, size: Any, nodes: Array) -> Array:
        """Return the times that `f` sees in a step of this `size`."""
        bounds, (high, low, *_) = self.bounds, self.position
        times = bounds.origin + bounds.direction * (high + (low + nodes * size))
        return np.minimum(np.maximum(times, bounds.earliest), bounds.latest)

    @np.errstate(all="ignore")
    def conclude(self, aim: Aim, error: float = 0.0) -> Array:
        """Accept or reject the step by its squared `error`. Return its stacked `StepReport`."""
        (high, low, next_size, status, steps, attempts, passed), real = self.position, self._real
        error = error if error < control.HUGE else control.HUGE
        taken, clock = aim.size if error <= 1 else real(0), Clock(high, low)
        if self._rule:
            next_size, status = self._control(self._rule, aim, real(error))
        if error <= 1 and aim.lands:
            clock, passed = Clock(aim.target, real(0)), passed + (not aim.is_last)
            status = Status.SUCCESS if aim.is_last else status
        else:
            clock = clock.after(taken)
        counts = steps + (taken > 0), attempts + 1
        self.position = Position(*clock, next_size, status, *counts, passed)
        return np.array(StepReport(high, low, taken, clock.high, next_size, error, status, *counts), real)[:, None]

    def _control(self, rule: control.Control, aim: Aim, error: Any) -> tuple[Any, int]:
        """Return the next step size and the status."""
        real, proposed = self._real, self.position.next_size
        factor = max(error, real(control.LEAST_ERROR)) ** real(-0.5 / self._power) * real(rule.safety)
        size = aim.size * min(max(factor, real(rule.least_factor)), real(rule.most_factor))
        size = max(size, proposed) if error <= 1 and aim.lands else size
        smallest = max(abs(self.position.high) * real(control.UNDERFLOW_ROUNDINGS * self._eps), control.UNDERFLOW_SIZE)
        if size >= smallest or size > aim.size:
            return size, RUNNING
        return size, Status.NOT_FINITE if error >= real(control.HUGE) else Status.STEP_UNDERFLOW

    def state(self, position: Position, y: Tensor, slope: Tensor) -> State:
        """Return the loop's state at `position`."""
        start, numbers = self._start, np.array(position[:6], self._real)[:, None, None]
        high, low, size, status, steps, attempts = upload(numbers, y).unbind()
        passed = None if start.step_times_passed is None else start.step_times_passed + position.step_times_passed
        state = start._replace(y=y, slope=slope, clock=Clock(high, low), proposal=start.proposal._replace(size=size))
        return state._replace(status=status, steps=steps, attempts=attempts, step_times_passed=passed)
