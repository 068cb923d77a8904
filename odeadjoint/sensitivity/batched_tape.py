"""The tape of the eager and graph engines, whose rows take their steps side by side."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.host import Array, upload
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.adjoints import DEFAULT_CHECKPOINTS
from odeadjoint.sensitivity.checkpoints import Checkpoints
from odeadjoint.sensitivity.interfaces import Storage
from odeadjoint.sensitivity.problem import STILL, Problem
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.bodies import ReplayStep
from odeadjoint.solvers.outputs import Steps
from odeadjoint.solvers.tape import Block, Opening, Progress, Record, StepReport

_FEW_STEPS = 16  # exact steps grow so fast that there are no more
_WILD_ERROR = 1e12  # a squared error above which a trial step's activations may have overflowed


class BatchedTape(Tape):
    """`blocks` hold the first steps, each with its residuals, its stages or at least its state.

    Once those no longer fit, the rest of the steps have only `checkpoints`, from which they are replayed.
    """

    def __init__(self, problem: Problem, storage: Storage) -> None:
        super().__init__(problem)
        self.storage, self.h_lambda_power = storage, problem.tableau._error_power
        self.blocks: list[Block] = []
        self.reports: list[Array] = []  # of every step
        self.segment_inputs: list[Any] = []  # of every step: packed, or else without their block of a drive
        self.checkpoints: Checkpoints | None = None
        self.landmarks: dict[int, tuple[Array, Tensor]] = {}  # by a checkpoint's step: an output's time and state
        self.dense_stages: list[Tensor] = []
        self.original_steps: Steps | None = None
        self._keep, self._most_states, self._states = storage.keep, storage.checkpoints, 0
        self._driven: tuple[Any, Any] | None = None  # one of `segment_inputs`, and the same with its block
        activations = len(problem.tableau.b) * problem.plan.activation_bytes * (storage.keep == "activations")
        self.step_bytes = problem.stage_bytes + activations
        bound = storage.checkpoints and storage.checkpoints * problem.state_bytes
        self.window = memory.steps_in_flight(problem.y0.device, self.step_bytes, bound)

    @property
    def wanted(self) -> Record:
        """Which columns the next block must have."""
        has_states = self._most_states is not None or self._keep != "nothing"
        return Record(has_states, self._keep == "stages", self._keep == "activations")

    @property
    def room(self) -> int:
        """How many steps the next block may have."""
        if self._keep != "states" or self.checkpoints is not None or self._most_states is None:
            return self.window
        return max(self.window, min(memory.LONGEST_BLOCK, self._most_states - self._states))

    @property
    def is_worth_recording(self) -> bool:
        """Without the host, several rows could keep only their states, which makes the sweep slower."""
        return len(self.problem.y0) == 1

    @property
    def has_all_activations(self) -> bool:
        is_stored = all(block.columns.residuals is not None for block in self.blocks)
        return is_stored and self.checkpoints is None and self._keep == "activations"

    @property
    def steps(self) -> Steps:
        """The forward pass's steps with their stages, if the problem `keeps_stages`."""
        return self.original_steps or Steps(self.reports, self.dense_stages, self.problem.y0, self.final_state)

    @property
    def step_count(self) -> int:
        return len(self.reports)

    def add(self, block: Block) -> None:
        """Append a block that the host has read, and keep as much of it as is wanted and fits."""
        first, columns = len(self.reports), block.columns
        self.reports += list(block.reports)
        self.segment_inputs += [block.inputs] * block.length
        if self._keep in ("stages", "activations") and not self._fits(len(self.reports)):
            self._most_states = max(DEFAULT_CHECKPOINTS, self._budget // 2 // self.problem.state_bytes)
            self._keep = "states" if self._keep == "activations" else "nothing"
        block.columns = Record(*(x if is_wanted else None for x, is_wanted in zip(columns, self.wanted, strict=True)))
        # Zero times NaN in one rejected row would spoil the gradient that all rows share.
        if self._keep == "states" or (self._keep == "activations" and _has_wild_error(block)):
            block.keep_only_states()
        self._states += block.length * (self._keep == "states")
        if self._keep != "nothing" and self.checkpoints is None and self._states <= (self._most_states or 0):
            self.blocks.append(block)
        elif self._most_states is not None:
            self._thin_out(block, first, self._most_states)

    def _fits(self, steps: int) -> bool:
        if self.problem.adjoint.uses_autograd:
            return True  # autograd is about to keep as much
        needed = steps * self.step_bytes
        return needed <= memory.allowance(self.problem.y0.device) or needed <= self._budget

    @cached_property
    def _budget(self) -> int:
        return memory.tape_budget(self.problem.y0.device)

    def _thin_out(self, block: Block, first: int, count: int) -> None:
        """Offer the states of `block` as checkpoints. The first time, those of the blocks before it go too."""
        blocks = [block]
        if self.checkpoints is None:
            self.checkpoints = Checkpoints(count, self.storage.stride)
            while self._keep == "states" and self.blocks and self.blocks[-1].columns.residuals is None:
                blocks.append(self.blocks.pop())
                first -= blocks[-1].length
        while blocks:
            block = blocks.pop()
            for index in range(block.length):
                self.checkpoints.offer(first + index, block.columns.state[index])
            first += block.length

    def release(self) -> None:
        """Free all that a backward sweep would need."""
        self.blocks, self._keep = [], "nothing"

    def inputs_of(self, index: int) -> Any:
        """The packed inputs of the segment that has step `index`."""
        inputs, drive = self.segment_inputs[index], self.problem.drive
        if drive is None:
            return inputs
        if self._driven is None or self._driven[0] is not inputs:
            block = drive.block(index // drive.block_length)
            self._driven = inputs, self.problem.plan.pack(inputs._replace(data=block))
        return self._driven[1]

    def starts_segment(self, index: int) -> bool:
        return index == 0 or self.segment_inputs[index] is not self.segment_inputs[index - 1]

    def replay(self, index: int, y: Tensor, keep: Literal["nothing", "stages"]) -> tuple[Tensor, Any]:
        """Take step `index` again from its first state `y`. Returns its last state, and what `keep` names."""
        body = self.problem.plan.bind(ReplayStep(self.problem.forward.scheme, keep))
        y, stages = body(self.inputs_of(index), upload(self.reports[index][:, :, None], y), y)
        return y, stages

    def advance(self, y: Tensor, start: int, stop: int) -> Tensor:
        """The state before step `stop`, from the one before step `start`."""
        for index in range(start, stop):
            y = self.replay(index, y, "nothing")[0]
        return y

    def recomputed(self, span: int) -> Iterator[tuple[int, int, Tensor]]:
        """The steps after `blocks`, last first, as runs of at most `span` with their first state."""
        if self.checkpoints is not None:
            for interval in self.checkpoints.intervals(len(self.reports)):
                yield from self.checkpoints.subdivide(*interval, span, self.advance)

    def reversed_blocks(self) -> Iterator[Block]:
        """All steps, last first. Each one that comes from a checkpoint is a block of its own."""
        for index, _, y in self.recomputed(span=1):
            opening = Opening(y) if self.starts_segment(index) else None
            yield Block(self.inputs_of(index), Record([y]), known=Progress([self.reports[index]]), opening=opening)
        stop = sum(block.length for block in self.blocks)
        for block in reversed(self.blocks):
            stop -= block.length
            needs_drive = self.problem.drive and block.columns.residuals is None
            yield replace(block, inputs=self.inputs_of(stop)) if needs_drive else block

    def longest_share(self, failed: Array) -> float:
        return float(self.shares(failed).max(initial=1e-30))

    def shares(self, failed: Array) -> Array:
        """Each step's largest share of a row's interval."""
        spans = self.problem.timeline.span
        return (self.sizes / np.where(failed | (spans == 0), np.inf, spans)).max(axis=1)

    @cached_property
    def sizes(self) -> Array:
        """Of shape (steps, rows). A row that has no such step has a zero."""
        return StepReport.of(np.array(self.reports).swapaxes(0, 1)).size

    def may_hide_fast_terms(self) -> bool:
        """One that depends on `y` alone moves only with the state, which the steps follow unless they are exact."""
        if self.problem.field.reads_time or not 0 < self.step_count <= _FEW_STEPS:
            return self.problem.field.reads_time
        report = StepReport.of(np.asarray(self.reports).swapaxes(0, 1))
        return bool(((report.error <= self.problem.exact_error) & (report.size > self.problem.timeline.span / 4)).any())

    def rests(self, failed: Array) -> Tensor:
        problem = self.problem
        moved = motion(problem.tolerances, problem.y0, self.final_state)
        if (idle := failed | (problem.timeline.columns.span == 0)).any():
            moved = moved.masked_fill(upload(idle, moved), torch.inf)
        return moved.amin() <= STILL

    def stand_in_for(self, original: Tape) -> None:
        super().stand_in_for(original)
        self.original_steps = original.steps if isinstance(original, BatchedTape) else None

    def can_be_refined(self, failed: Array) -> bool:
        return super().can_be_refined(failed) and self.problem.y0.numel() > 0 and bool(self.sizes[:, ~failed].any())

    def batched(self) -> "BatchedTape":
        return self


def motion(tolerances: tuple[Tensor, Tensor], y0: Tensor, y: Tensor) -> Tensor:
    """How far each row has moved, in tolerances."""
    rtol, atol = tolerances
    return torch.linalg.vector_norm((y - y0) / torch.addcmul(atol, rtol, y0.abs()), dim=1)


def _has_wild_error(block: Block) -> bool:
    return len(block.reports[0][0]) > 1 and bool(block.stacked_reports().error.max() > _WILD_ERROR)
