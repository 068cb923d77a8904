"""The arguments of the per-row kernels."""

from typing import NamedTuple

from torch import Tensor

CLOCK_ENTRIES = 4  # of a step's record: the two parts of its time, its size and its segment. Its first state follows.


class Arguments(NamedTuple):
    """The arguments of one kernel launch. Tensors are contiguous, and hold indices where a comment says so."""

    y0: Tensor
    segments: Tensor  # (segments, entries of a `Segment`, columns), with one column or one for each row
    outputs: Tensor  # (times, 2, columns): local times as sums of two floats
    spans: Tensor  # (columns,)
    rtol: Tensor  # with `atol`, one number or one for each entry of the state
    atol: Tensor
    max_steps: int
    longest_step: float

    stillness: float  # the tolerances within which a row has not moved
    first_row: int
    row_count: int
    tape: Tensor | None = None  # (steps, row_count, record). Steps beyond it are taken, but not recorded.
    drive: Tensor | None = None  # all rows of a `Drive`
    step_times: Tensor | None = None  # (count, rows, 2): rising local times, as sums of two floats, up to infinity
    # "solve" writes these, if they are given.
    values: Tensor | None = None
    final_state: Tensor | None = None
    counters: Tensor | None = None  # indices, (entries of `Counters`, rows)
    last_steps: Tensor | None = None  # (3, rows): the time that a row reached, its next step size, and its last switch
    last_levels: Tensor | None = None  # (rows, slots), if there is a map
    counts: Tensor | None = None  # indices: how many steps of each row are on the tape
    must_record: int = 0  # whether a row that outgrows the tape fails

    # For a sweep.
    cotangent: Tensor | None = None
    in_phase: int = 0  # whether a stiff method restores the phase
    y0_gradient: Tensor | None = None
    cancellations: Tensor | None = None  # (rows,): how much a stiff method's linear solves magnify rounding
