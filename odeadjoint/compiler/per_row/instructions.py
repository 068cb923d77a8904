"""Intermediate representation of one trajectory: loops over small blocks of numbers."""

import enum
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from odeadjoint.compiler.tracing.program import Program
from odeadjoint.core.host import Array


class Space(enum.Enum):
    """Storage class of a block. A *total* is a gradient accumulator."""

    WORK = enum.auto()  # inputs, results and intermediates
    OWN = enum.auto()  # a row's part of a tensor that `f` reads
    SHARED = enum.auto()  # a tensor that all rows read
    LITERAL = enum.auto()
    TABLE = enum.auto()  # a stepper's constants
    COUNTER = enum.auto()  # each entry is its own index
    ROW = enum.auto()  # the number of the row
    OWN_TOTAL = enum.auto()  # a gradient that is summed over a row's evaluations
    SHARED_TOTAL = enum.auto()  # a gradient that is summed over rows too
    OUTER_TOTAL = enum.auto()  # a shared total for a matrix that is a sum of outer products


class Block(NamedTuple):
    """A flat array of `size` numbers."""

    space: Space
    size: int
    literal: float = 0.0


# The first blocks of every program.
TIME, STATE, SLOPE, COTANGENT, STATE_VJP = range(5)


class Operand(NamedTuple):
    """A strided view of a block."""

    block: int
    offset: int
    strides: tuple[int, ...]


# The first value of each reduction, and its value after one more `term`.
REDUCERS = {
    "sum": ("number(0)", "{total} + {term}"),
    "prod": ("number(1)", "{total} * {term}"),
    "amax": ("number(-infinite())", "larger({total}, {term})"),
    "amin": ("number(infinite())", "smaller({total}, {term})"),
}


class Instruction(NamedTuple):
    """One loop that writes consecutive entries of the block `target` from `start`, or adds to them in a total.

    - "loop" evaluates `expression` over `shape`, and reduces the last `summed` dimensions by `reduction`.
    - "linear" has shape (n, k, m), and multiplies contiguous (n, k) values by shared (k, m) weights.
    - "outer" has shape (k, n, m), and multiplies the transpose of contiguous (k, n) values by (k, m) values.

    A stepper has three more kinds:

    - "call" is the C++ statement `expression`, with pointers to its operands. The first of those is its target.
    - "repeat" opens a loop of at most `shape[0]` iterations, which runs until its operand is true.
    - "end" closes that loop.
    """

    kind: Literal["loop", "linear", "outer", "call", "repeat", "end"]
    target: int
    start: int
    shape: tuple[int, ...]
    operands: tuple[Operand, ...]
    expression: str = ""  # with `{0}`, `{1}`, ... for the operands
    summed: int = 0
    reduction: str = "sum"  # a key of `REDUCERS`
    temporaries: tuple[tuple[str, str], ...] = ()  # named expressions, which later ones may use

    @property
    def work(self) -> int:
        return math.prod(self.shape)

    @property
    def results(self) -> int:
        if self.kind == "loop":
            return math.prod(self.shape[: len(self.shape) - self.summed])
        return self.work // self.shape[self.kind == "linear"]

    def reads_in_step(self, block: int) -> bool:
        """Return whether this is a loop that reads `block`, if at all, only at the index that it is writing."""
        written = self.start + np.arange(self.work).reshape(self.shape)
        views = [strided(x.offset, self.shape, x.strides) for x in self.operands if x.block == block]
        return not views or (self.kind == "loop" and not self.summed and all((x == written).all() for x in views))


NUMBERS = -1  # stands for the Python numbers of `f`, which follow the prologue's results


class DataSource(NamedTuple):
    """Location of an `OWN` or `SHARED` block in one of the prologue's flattened results."""

    tensor: int  # or `NUMBERS`
    offsets: Array
    row_stride: int


class Total(NamedTuple):
    """Layout of a gradient tensor in a block of totals."""

    block: int
    local_shape: tuple[int, ...]
    axis: int | None  # the row axis, or None if the rows are summed
    is_transposed: bool = False  # as an outer product is, if that puts its longer side last


class Geometry(NamedTuple):
    """Layout of the trajectories in the state matrix: consecutive (rows, width) parts, one for each of `widths`."""

    rows: int
    widths: tuple[int, ...]
    shares_steps: bool = False  # whether one error norm over all rows chooses the steps
    is_driven: bool = False  # whether the time is a row of a `Drive`: times that all share, then each one's increments

    @property
    def width(self) -> int:
        return sum(self.widths)


class StepperProgram(NamedTuple):
    """The methods of a `Stepper` for one row."""

    blocks: list[Block]
    functions: dict[str, list[Instruction]]  # by the method's name
    ports: dict[int, str]  # the driver's array for each block that is an input or an output
    tables: dict[int, tuple[float, ...]]  # the entries of each `TABLE` block
    sizes: dict[str, int]  # of the arrays that hold its memory and residuals
    vjp_count: int = 0  # in a backward step, apart from those that make Jacobians

    @property
    def work(self) -> int:
        """Approximate number of operations in a step, beside those of `f`."""
        return sum(x.work for x in self.functions["step"])


class RowProgram(NamedTuple):
    """`f` and its vjp for one row. Work independent of state and time runs in PyTorch, around the kernels."""

    geometry: Geometry
    slots: int  # of held switches, whose levels follow the time and whose readings follow the slope
    blocks: list[Block]
    forward: list[Instruction]  # from `TIME` and `STATE` to `SLOPE`
    backward: list[Instruction]  # from residuals and `COTANGENT` to `STATE_VJP` and totals. Empty without gradients.
    map_forward: list[Instruction]  # the same two for the map, if there is one. Its levels follow its state in `SLOPE`.
    map_backward: list[Instruction]
    second_forward: list[Instruction]  # and for the field's second function, which has no readings
    second_backward: list[Instruction]
    sources: dict[int, DataSource]  # by block
    numbers: list[float]  # are data rather than literals, so that other values need no new kernels
    tables: list[int]  # those of the prologue's results that the kernels index at run time
    totals: list[Total]
    prologue: Program  # from the trace's constants to the sources, followed by what the epilogue needs
    source_count: int
    epilogue: Program  # from the totals and the prologue's other results to the parameters' gradients
    stepper: StepperProgram | None = None  # unless the driver's own explicit step serves

    @property
    def work(self) -> int:
        """Approximate number of multiplications in one evaluation of `f`."""
        return sum(x.work for x in self.forward)

    @property
    def instructions(self) -> list[Instruction]:
        others = self.map_forward, self.map_backward, self.second_forward, self.second_backward
        return [*self.forward, *self.backward, *(x for function in others for x in function)]

    def for_rows(self, rows: int) -> "RowProgram":
        return self._replace(geometry=self.geometry._replace(rows=rows))

    def differs_only_in_rows(self, other: "RowProgram") -> bool:
        """Return whether `other` is this program for another number of rows, on which nothing else depends."""
        return (
            not any(x.row_stride for x in self.sources.values()) and self._apart_from_rows() == other._apart_from_rows()
        )

    def _apart_from_rows(self) -> tuple[Any, ...]:
        sources = [(block, x.tensor, x.offsets.tolist(), x.row_stride) for block, x in self.sources.items()]
        around = [(x.inputs, x.ops, x.outputs) for x in (self.prologue, self.epilogue)]
        shapes = [self.prologue.metas[ref].shape for ref in self.prologue.outputs if ref is not None]
        return self.geometry[1:], *self[1:9], sources, self.numbers, self.tables, self.totals, around, shapes


def strided(offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """Return the offset of each entry of a strided view, as an array of that `shape`."""
    indices: Sequence[Array] = np.indices(shape, sparse=True)
    return np.asarray(sum((index * stride for index, stride in zip(indices, strides, strict=True)), offset))


def needed_for(instructions: list[Instruction], blocks: set[int]) -> list[Instruction]:
    """Return the instructions that the contents of `blocks` depend on."""
    live, kept = set(blocks), []
    for instruction in reversed(instructions):
        if instruction.target in live:
            kept.append(instruction)
            live.update(x.block for x in instruction.operands)
    return kept[::-1]
