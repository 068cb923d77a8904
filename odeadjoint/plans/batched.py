"""What the eager and graph plans share: both run the loop's bodies on all rows at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from odeadjoint.core.host import Array, largest_of, upload
from odeadjoint.core.switches.roles import Role, Roles
from odeadjoint.core.torch_private import is_view
from odeadjoint.core.totals import accumulate, zero_totals
from odeadjoint.plans.forward import ForwardPass
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.discrete import InitSweep, ReverseStep, Sweep, opening_activations, reverse_opening
from odeadjoint.sensitivity.interfaces import Gradients, OnStep, Plan
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.solvers.bodies import ReplayStep
from odeadjoint.solvers.outputs import Outputs
from odeadjoint.solvers.tape import Block, Opening, Progress, Record, StepReport

_STEPS_IN_A_TOTAL = 512


class BatchedPlan(Plan, ABC):
    """A subclass supplies the two loops: `advance` forward, and `reverse` backward."""

    @abstractmethod
    def seeds(self, tape: BatchedTape, outputs: Outputs, cotangent: Tensor) -> Any:
        """The source from which `reverse` takes the cotangents that the outputs send to each step's stages."""

    @abstractmethod
    def reverse(self, body: ReverseStep, sweep: Any, block: Block, seeds: Any) -> Any:
        """Apply `body` to the steps of `block`, last first."""

    def forward(self, problem: Problem, on_step: OnStep = None) -> BatchedTape:
        return ForwardPass(problem, on_step).run()

    def backward(
        self,
        tape: BatchedTape,
        outputs: Outputs,
        cotangent: Tensor,
        measures: bool = False,
        in_phase: bool = False,
    ) -> Gradients:
        scheme, (first, last) = tape.problem.forward.scheme, outputs.end_cotangents(cotangent)
        largest = largest_of(cotangent) if measures else None
        (sweep,) = self.bind(InitSweep(scheme, in_phase))(last, largest)
        body, seeds = ReverseStep(scheme), self.seeds(tape, outputs, cotangent)
        settled, pending = list[Tensor](), 0
        with nullcontext() if tape.has_all_activations else self.reevaluating():
            for block in tape.reversed_blocks():
                if pending >= _STEPS_IN_A_TOTAL:
                    sweep, pending = self.pack(_settle(self.unpack(sweep), settled)), 0
                sweep = self.reverse(body, sweep, block, seeds)
                if block.opening and scheme.is_fsal and not scheme.slots:
                    y, activations = block.opening
                    again = (block.inputs, y) if activations is None else (None, None)
                    (sweep,) = self.bind(reverse_opening)(sweep, activations, *again)
                pending += no_wait.expected_steps if (no_wait := tape.problem.no_wait) else block.length

                del block
        sweep = self.unpack(sweep)
        # A graph's totals are views of one large buffer, which a `.grad` should not keep alive.
        totals = [x.clone() if is_view(x) else x for x in sweep.totals]
        accumulate(totals, settled or [None] * len(totals))
        return Gradients(sweep.cotangents.y + first, totals, sweep.h_lambda and sweep.h_lambda.sums)

    def replay(self, tape: BatchedTape, pieces: Array, failed: Array) -> BatchedTape:
        problem, y = tape.problem, tape.problem.y0
        finer = BatchedTape(problem, tape.storage)
        for report, inputs, count in zip(tape.reports, tape.segment_inputs, pieces.tolist(), strict=True):
            for part in _split(report, count, failed, problem.forward.scheme.roles):
                body = ReplayStep(problem.forward.scheme, "activations" if finer.wanted.residuals else "nothing")
                opens = not finer.reports or inputs is not finer.segment_inputs[-1]
                opening = self._opening(problem, inputs, y, finer.wanted.residuals) if opens else None
                start, (y, residuals) = y, self.bind(body)(inputs, upload(part[:, :, None], y), y)
                finer.add(Block(inputs, Record([start], None, [residuals]), known=Progress([part]), opening=opening))
        finer.final_state = y
        finer.stand_in_for(tape)
        return finer

    def _opening(self, problem: Problem, inputs: Any, y: Tensor, keeps_activations: bool) -> Opening:
        is_needed = keeps_activations and problem.forward.scheme.is_fsal and not problem.forward.scheme.slots
        return Opening(y, self.bind(opening_activations)(inputs, y)[0] if is_needed else None)


def _settle(sweep: Sweep, settled: list[Tensor]) -> Sweep:
    """Move the totals to `settled`. A total that took in every step would lose the digits of the last ones."""
    zeros = zero_totals(sweep.totals)
    settled[:] = settled or zeros
    accumulate(settled, sweep.totals)
    return sweep._replace(totals=zeros)


def _split(stacked: Array, count: int, failed: Array, roles: Roles) -> Iterator[Array]:
    """The reports of `count` equal pieces of a step. Only the last one lets go of a switch or applies a map."""
    report, holds = StepReport.of(stacked), stacked[len(StepReport._fields) :]
    size = np.where(failed, 0, report.size) / count
    for index in range(count if size.any() else 0):
        low, next_low = (report.start_low + x * size for x in (index, index + 1))
        end = report.end_high if index == count - 1 else np.minimum(report.start_high + next_low, report.end_high)
        delays = holds[1:2] * (index == count - 1)
        own = report._replace(start_low=low, size=size, end_high=end, error=0 * size)
        levels = holds[2:].copy()
        if roles.has_map:
            levels[roles.index(Role.ACTION)] *= (index == count - 1) & ~failed
        yield np.stack([*own, *holds[:1], *delays, *levels]).astype(size.dtype)
