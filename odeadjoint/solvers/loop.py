"""The host's side of the step loop: it starts segments and bursts of attempts, and reads how each row fares."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from odeadjoint.core.errors import Status
from odeadjoint.core.host import Array, upload, where_rows
from odeadjoint.core.timeline import Segment
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.solvers.bodies import InitSegment, State, TryStep
from odeadjoint.solvers.engine import Burst, Engine
from odeadjoint.solvers.segment import SegmentBounds, SegmentInputs
from odeadjoint.solvers.tape import RUNNING, Block, StepReport

CHECK_EVERY = 1000  # attempts between two forecasts of whether the solve can finish
_FIRST_CAPACITY = 16

# Told the time, the state and the size of an attempt before it is made. Its result is told whether it was accepted.
Observer = Callable[[Tensor, Any, Tensor], Callable[[bool], None]]


class Limits(NamedTuple):
    longest_step: Array  # per row; with fixed steps, their size
    max_steps: int


class StepLoop:
    """Repeats `body` over consecutive segments, forward or backward in time."""

    def __init__(self, engine: Engine, body: TryStep, limits: Limits, observer: Observer | None = None) -> None:
        self._engine, self._body, self._limits, self._observer = engine, body, limits, observer
        self._init = engine.bind(InitSegment(body.scheme, body.system))
        self._state: Any = None
        self._segments, rows = 0, len(limits.longest_step)
        self._pace: Array | float = math.nan
        self._last_attempt = limits.max_steps
        self.attempts = 0
        self.forecast = np.zeros(rows)  # of the attempts to come, or zero while a row speeds up
        self.status = np.zeros(rows, dtype=int)
        self._latest = np.zeros((body.scheme.report_entries, rows))
        self.failures = self._latest  # each failed row's last report
        self._halted: Array = np.zeros(rows, dtype=bool)
        self.inputs: Any = None

    @property
    def state(self) -> State:
        return self._engine.unpack(self._state)

    @property
    def y(self) -> Tensor:
        return self._engine.first(self._state)

    @property
    def latest(self) -> StepReport:
        """The report of the last attempt."""
        return StepReport.of(self._latest)

    @property
    def is_over(self) -> bool:
        """Whether every row has failed or been halted."""
        return bool(len(self._halted) and (self._halted | (self.status != Status.SUCCESS)).all())

    def allow(self, attempts: int) -> None:
        """Replace the limit on attempts by this many more."""
        self._last_attempt = self.attempts + int(attempts)

    def halt(self, rows: Array) -> None:
        """End these rows with success where they are."""
        self._halted |= rows
        self._stop(rows, Status.SUCCESS)

    def start(
        self,
        segment: Segment,
        y: Tensor,
        tolerances: Tolerances,
        data: Any = None,
        step_times: Array | None = None,
        at_step_times: Any = None,
        sums: Any = None,
        repeats: bool = True,
    ) -> Any:
        """Start `segment` from `y`, keeping the step size. Returns what the system kept for the first slope.

        Steps will end at `step_times`: local times within the segment, which rise and are the same for all rows.
        `data` is for the system or the stepper, and `at_step_times` and `sums` are for a body that knows them.
        `repeats` says whether later solves may have these very `tolerances`.
        """
        end = segment.end
        if self._segments:
            end = np.where((self.status == Status.SUCCESS) & ~self._halted, end, segment.start)
        else:
            self._mark = segment.start
        table = np.array([*segment._replace(end=end), self._limits.longest_step])[:, :, None]

        def inputs() -> SegmentInputs:
            targets = None if step_times is None else upload(_padded(step_times), y).expand(len(y), -1)
            return SegmentInputs(SegmentBounds(*upload(table, y).unbind()), tolerances, data, targets, at_step_times)

        is_plain = data is None and step_times is None and at_step_times is None
        if repeats and is_plain and len(y) == tolerances.atol.numel() == 1:
            # Training starts the same segment again and again. The value keeps the tolerances alive, and so their ids.
            self.inputs = self._engine.pack_once((table.tobytes(), *map(id, tolerances)), inputs)
        else:
            self.inputs = self._engine.pack(inputs())
        self._state, residuals = self._init(self.inputs, y, self._state, sums)
        running = self.status == Status.SUCCESS if self._body.scheme.roles.has_map else end > segment.start
        self._end, self._running, self._segments = end, running, self._segments + 1
        # Only a segment of about the same length predicts how many steps this one needs.
        self._length_class = round(4 * math.log2(float((end - segment.start).max(initial=0)) or 1))
        return residuals

    def blocks(self, next_burst: Callable[[], Burst], goal: Array | None = None) -> Iterator[Block]:
        """Run the segment to its end. `goal` is the local time at which the whole solve ends."""
        loop, steps = (self._body, self._segments, self._length_class, self._limits.max_steps), 0
        expected = self._engine.expected_steps(loop)
        while self._running.any():
            room = min(self._last_attempt - self.attempts, CHECK_EVERY - self.attempts % CHECK_EVERY)
            if room <= 0:
                self._give_up(self._running)
                break
            burst, conclude = next_burst(), self._announce()
            capacity = burst.steps if expected is None else min(burst.steps, _capacity(expected, steps))
            burst = burst._replace(steps=capacity, attempts=1 if conclude else room)
            self._state, block = self._engine.advance(self._body, self.inputs, self._state, burst)
            self._read(block, self._end if goal is None else goal)
            if conclude:
                conclude(bool(block.length))
            if block.length:
                steps += block.length
                yield block
            del block
        self._engine.expected_steps(loop, steps)

    def _announce(self) -> Callable[[bool], None] | None:
        if self._observer is None:
            return None
        inputs, state = self._engine.unpack(self.inputs), self.state
        time = inputs.bounds.field_time(*state.clock)
        return self._observer(time[0, 0], state.y, self._body.aim(inputs, state).size[0, 0])

    def _read(self, block: Block, goal: Array) -> None:
        _, latest, attempts = block.progress
        assert latest is not None
        status, self._latest = StepReport.of(latest).status, latest
        self.attempts += attempts
        if (failed := self._running & (status > 0)).any():
            self._fail(failed, status[failed])
        self._running = self._running & (status == RUNNING)
        if self.attempts % CHECK_EVERY == 0:
            self.forecast = self._forecast(self.latest.end_high, goal)
            self._give_up(self._running & (self.forecast > 2 * self._limits.max_steps))

    @np.errstate(all="ignore")
    def _forecast(self, now: Array, goal: Array) -> Array:
        pace, earlier_pace = (now - self._mark).astype(float) / CHECK_EVERY, self._pace
        self._mark, self._pace = now, pace
        return np.where((pace <= 1.5 * earlier_pace) & (goal > now), (goal - now) / pace, 0)

    def _give_up(self, rows: Array) -> None:
        if rows.any():
            self._fail(rows, Status.MAX_STEPS)
            self._stop(rows, Status.MAX_STEPS)

    def _fail(self, rows: Array, status: Any) -> None:
        self.status[rows], self.failures = status, np.where(rows, self._latest, self.failures)

    def _stop(self, rows: Array, status: Status) -> None:
        self._running, state = self._running & ~rows, self.state
        self._state = state._replace(status=where_rows(~rows, state.status, float(status)))


def _capacity(expected: int, taken: int) -> int:
    """Room for the steps that are still expected and a few more. Beyond them, each block doubles the tape."""
    return expected - taken + 1 + expected // 16 if taken < expected else max(taken, 4 if expected else _FIRST_CAPACITY)


def _padded(step_times: Array) -> Array:
    """A row that ends in infinity. Its length is a power of two, so that an engine sees few shapes."""
    return np.pad(step_times, (0, 2 ** len(step_times).bit_length() - len(step_times)), constant_values=np.inf)[None]
