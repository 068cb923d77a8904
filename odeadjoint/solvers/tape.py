"""What the step loop records, in blocks of consecutive steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from odeadjoint.core.host import Array

RUNNING = -1  # the status of a row that has not reached the end of its segment
LOG_HEAD = 2  # rows of a log before its first step


class StepReport(NamedTuple):
    """The clock and the verdict of one attempt. Stacked, it is (entries, rows, 1), or (entries, rows) on the host."""

    start_high: Any
    start_low: Any
    size: Any  # zero unless the step was accepted
    end_high: Any
    next_size: Any
    error: Any
    status: Any
    steps: Any  # with `attempts`, a count since the start of the solve
    attempts: Any

    @staticmethod
    def of(stacked: Any) -> "StepReport":
        """The named entries. Where switches are held, a stacked report goes on with the step's `Holds`."""
        return StepReport(*stacked[: len(StepReport._fields)])


class Counters(NamedTuple):
    """What a finished solve has counted for each row, if the device does the counting."""

    status: Any
    steps: Any
    rejected: Any
    attempts: Any
    recorded: Any  # the steps of a row that succeeded, or else zero

    at_rest: Any  # whether the row has not moved
    evaluations: Any  # those that the number of attempts does not tell, as in Newton's iterations


class Residuals(NamedTuple):
    """What the vector-Jacobian product of a step needs."""

    dt: Tensor
    activations: list[Any]  # of `f`, at each stage
    own: Any  # the stepper's
    held: Any = None  # the `HeldResiduals`, if switches are held


class Record(NamedTuple):
    """What may be stored of a step. Also used for a column of each, and for which of them to store."""

    state: Any = None  # at its start, of shape (rows, width)
    stages: Any = None  # that state and the slopes, of shape (rows, 1 + stages, width)
    residuals: Any = None


class Opening(NamedTuple):
    """The start of a segment, where an FSAL method evaluates a slope that belongs to no step."""

    y: Tensor
    activations: Any = None  # of that slope, if they are stored


class Progress(NamedTuple):
    """What the host reads of a block."""

    reports: Any  # a list or an array, with the report of each accepted step
    latest: Array | None = None  # the report of the last attempt
    attempts: int = 0


@dataclass(eq=False)
class Block:
    """Consecutive steps of one segment, each accepted by at least one row.

    A loop on the device writes `log`, of shape (LOG_HEAD + capacity, entries, rows): the numbers of steps and attempts,
    the last attempt's report, and each step's. Its columns then have the same capacity. The host's loop sets `known`.
    """

    inputs: Any  # of the segment, packed
    columns: Record
    log: Tensor | None = None
    known: Progress | None = None
    opening: Opening | None = None  # in the first block of a segment

    @property
    def progress(self) -> Progress:
        """Reading it first waits for the device."""
        if self.known is None:
            assert self.log is not None
            log = self.log.numpy(force=True)
            steps, attempts = map(int, log[0].flat[:2])
            self.known = Progress(log[LOG_HEAD : LOG_HEAD + steps], log[1], attempts)
        return self.known

    @property
    def reports(self) -> Sequence[Array]:
        return self.progress.reports

    def stacked_reports(self) -> StepReport:
        """Each entry has shape (steps, rows)."""
        return StepReport.of(np.asarray(self.reports).swapaxes(0, 1))

    @property
    def length(self) -> int:
        """The number of steps, or their capacity if the host has not read it."""
        return len(self.log) - LOG_HEAD if self.known is None and self.log is not None else len(self.reports)

    def keep_only_states(self) -> None:
        self.columns, self.opening = Record(self.columns.state), self.opening and Opening(self.opening.y)
