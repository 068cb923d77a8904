"""The tape of the fused engine: a tensor with a record for each step of each row.

Its length is a guess, and a solve that outgrows it goes on without. The backward pass then records again, for as many
rows at a time as fit in memory: their initial states are the checkpoints. The kernel takes the same steps each time.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from odeadjoint.compiler.per_row.arguments import CLOCK_ENTRIES, Arguments
from odeadjoint.compiler.per_row.compiled import BoundKernels
from odeadjoint.core.host import Array, numpy_dtype, upload
from odeadjoint.core.switches.roles import Action, Role, Roles
from odeadjoint.core.timeline import Segment
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.interfaces import Plan, Storage
from odeadjoint.sensitivity.problem import STILL, Problem
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.crossings import NODES
from odeadjoint.solvers.held_field import HOP
from odeadjoint.solvers.segment import SegmentBounds, SegmentInputs
from odeadjoint.solvers.tape import Counters, StepReport


class FusedTape(Tape):
    """`batched_plan` takes over the steps when they must be replayed one at a time."""

    most: Counters  # the largest of each counter, unless the problem is `no_wait`
    counts: Tensor  # of each row's recorded steps

    def __init__(self, problem: Problem, kernels: BoundKernels, batched_plan: Plan, step_times: Tensor | None) -> None:
        super().__init__(problem)
        self._kernels, self._batched_plan = kernels, batched_plan
        self._holds = problem.forward.scheme.report_entries - len(StepReport._fields)
        residuals = kernels.stepper.sizes["residuals"] if kernels.stepper else 0
        self.record_size = CLOCK_ENTRIES + problem.y0.numel() // kernels.rows + residuals + self._holds
        self.step_bytes = kernels.rows * self.record_size * problem.y0.element_size()
        self.records: Tensor | None = None

        segments, outputs, spans = (problem.no_wait or self.outputs).tables
        rtol, atol = problem.tolerances
        self.arguments = Arguments(
            problem.y0,
            segments,
            outputs,
            spans if problem.step_share == 1 else spans * problem.step_share,
            rtol.contiguous(),
            atol.contiguous(),
            max_steps=min(problem.forward.max_steps, 2**31 - 2),
            longest_step=min(problem.forward.longest_step, torch.finfo(problem.y0.dtype).max),
            stillness=STILL,
            first_row=0,
            row_count=kernels.rows,
            drive=problem.drive.whole() if problem.drive else None,
            step_times=step_times,
        )

    @property
    def step_count(self) -> int:
        return self.most.recorded

    def rests(self, failed: Array) -> bool:
        return bool(self.most.at_rest)

    def longest_share(self, failed: Array) -> float:
        """Failed rows have no recorded steps."""
        spans, shares = self.outputs.tables.spans.expand(self._kernels.rows), []
        for x in self.launches():
            assert x.tape is not None and x.counts is not None
            rows, sizes = slice(x.first_row, x.first_row + x.row_count), x.tape[: self.step_count, :, 2]
            exists = torch.arange(len(sizes), device=sizes.device)[:, None] < x.counts[rows]
            shares.append((sizes / spans[rows]).where(exists, 0.0).amax())
        return max(float(torch.stack(shares).amax()), 1e-30)

    def batched(self) -> BatchedTape:
        problem, rows = replace(self.problem, plan=self._batched_plan), len(self.problem.y0)
        # Trajectories that are one row of the state have the same steps.
        clocks = np.concatenate([part for some, part in self._clocks() if some.start < rows], axis=1)[:, :rows]
        tape = BatchedTape(problem, Storage("activations"))
        tape.final_state = self.final_state
        for number, segment in enumerate(problem.timeline.segments):
            bounds = SegmentBounds(*upload(np.stack([*segment, segment.end])[:, :, None], problem.y0).unbind())
            reports = _reports(clocks, number, segment, problem.forward.scheme.roles)
            tape.reports += reports
            tape.segment_inputs += [SegmentInputs(bounds, problem.tolerances, None)] * len(reports)
        return tape

    def step_times(self, pieces: Array) -> Tensor:
        """The times that cut each step of the `batched` tape into so many `pieces`, laid out as in `Arguments`."""
        y0, reports = self.problem.y0, np.stack(self.batched().reports, axis=1).astype(float)
        high, low, size = (np.repeat(x, pieces, axis=0) for x in reports[:3])
        size = np.where(size > 2 * HOP, size, 0.0)  # or a hop at the start would turn into steps
        low = low + size * np.concatenate([np.arange(1, n + 1) / n for n in pieces])[:, None]
        nearest = (high + low).astype(numpy_dtype(y0.dtype))
        times = np.stack([nearest, (high - nearest) + low], axis=2)
        times = np.concatenate([times, np.full_like(times[:1], np.inf)])
        return upload(times, y0).expand(-1, self._kernels.rows, 2).contiguous()

    def fitting_rows(self, steps: int) -> int:
        """For how many rows the records of so many steps fit in memory."""
        problem, row_bytes = self.problem, max(steps, 1) * self.record_size * self.problem.y0.element_size()
        wanted, states = row_bytes * self._kernels.rows, problem.adjoint.checkpoints
        return memory.tape_room(problem.y0.device, wanted, states and states * problem.state_bytes) // row_bytes

    def launches(self) -> Iterator[Arguments]:
        """The arguments of launches that together cover all rows, each with its records."""
        if self.records is not None:
            yield self.arguments._replace(tape=self.records, counts=self.counts)
            return
        rows, steps = self._kernels.rows, self.most.recorded
        count = max(1, self.fitting_rows(steps))
        for first in range(0, rows, count):
            size = min(count, rows - first)
            records = self.problem.y0.new_empty(steps, size, self.record_size)
            arguments = self.arguments._replace(first_row=first, row_count=size, counts=self.counts, tape=records)
            self._kernels.launch("solve", arguments)
            self.problem.field.usage.slopes += self.evaluations(self.most.attempts) + self.most.evaluations
            yield arguments

    def evaluations(self, steps: int, is_forward: bool = True) -> int:
        """The evaluations of a row that takes so many steps. Each stands for one on the whole batch."""
        tableau, chooses_first_step = self.problem.tableau, is_forward and not self.problem.forward.is_fixed
        stages = len(tableau.b) - (tableau._solution_stage is not None)
        if stepper := self._kernels.stepper:  # whose forward pass counts for itself
            stages = 0 if is_forward else stepper.vjp_count
        if self._holds:  # the first slope is not inherited, and margins are read within the step
            stages += (
                len(NODES) - 1
                if is_forward and self.problem.forward.scheme.locates
                else self.problem.forward.scheme.is_fsal
            )
        return steps * stages + self.arguments.segments.shape[0] + chooses_first_step

    def _clocks(self) -> Iterator[tuple[slice, Array]]:
        """Groups of rows, with the clock entries and the `Holds` of their records, or zeros."""
        for x in self.launches():
            assert x.tape is not None and x.counts is not None
            rows = slice(x.first_row, x.first_row + x.row_count)
            exists = np.arange(self.step_count)[:, None] < x.counts[rows].numpy(force=True)
            records = x.tape[: self.step_count]
            entries = torch.cat([records[:, :, :CLOCK_ENTRIES], records[:, :, self.record_size - self._holds :]], dim=2)
            yield rows, np.where(exists[:, :, None], entries.numpy(force=True), 0)


def _reports(clocks: Array, number: int, segment: Segment, roles: Roles) -> list[Array]:
    """Each row's steps in one segment, side by side. Rows wait for each other at each jump, and at the end."""
    high, low, size, segments, *holds = np.moveaxis(clocks, 2, 0)
    row, step = np.nonzero(((size > 0) & (segments == number)).T)
    phase = np.zeros_like(row)  # odd for a jump, and even for the steps before it
    if Role.NEXT_JUMP in roles:
        action, jump = (holds[2 + roles.index(x)][step, row] for x in (Role.ACTION, Role.NEXT_JUMP))
        phase = 2 * jump.astype(int) + (action == Action.JUMP)
    slot = _slots(row, phase)
    shape = len(StepReport._fields), slot.max(initial=-1) + 1, len(segment.end)
    table = StepReport(*np.zeros(shape, dtype=clocks.dtype))
    table.start_high[:] = table.end_high[:] = segment.end
    for column, entries in zip(table, (high, low, size), strict=False):
        column[slot, row] = entries[step, row]
    table.start_high[::-1] = np.minimum.accumulate(table.start_high[::-1])
    table.end_high[:-1] = table.start_high[1:]
    held = np.zeros((len(holds), *shape[1:]), dtype=clocks.dtype)
    held[2:] = np.nan  # a row that waits has its levels free
    for column, entries in zip(held, holds, strict=True):
        column[slot, row] = entries[step, row]
    return list(np.stack([*table, *held], axis=1))


def _slots(row: Array, phase: Array) -> Array:
    """Where each step lies, if no row enters a phase before all have left the last. Steps are sorted by row."""
    index = np.arange(len(row))
    is_first = (np.diff(row, prepend=-1) != 0) | (np.diff(phase, prepend=-1) != 0)
    rank, lengths = index - np.maximum.accumulate(index * is_first), np.zeros(phase.max(initial=0) + 1, dtype=int)
    np.maximum.at(lengths, phase, rank + 1)
    return (lengths.cumsum() - lengths)[phase] + rank
