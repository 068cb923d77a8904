"""The stepper of every SDE method, for which `f` is the change of the state over a whole step."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from odeadjoint.solvers.segment import Moment
from odeadjoint.solvers.steppers.base import BackwardStep, Cotangents, Step, Stepper, TrialStep


class Drive(Protocol):
    """The times and Brownian increments of all steps, one row a step. A segment's data is one block of rows."""

    block_length: int

    def block(self, number: int) -> Tensor:
        """A tensor of shape (block_length, width), with the same values each time."""

    def whole(self) -> Tensor:
        """All blocks in one tensor, and at least one row more than there are steps."""


@dataclass(frozen=True)
class StochasticStepper(Stepper):
    """The clock counts steps, and `f` gets the step's row of a `Drive` in place of the time. The tableau is Euler's."""

    fits_at_once: bool  # whether the whole drive may be held in memory
    is_driven = True

    def step(self, step: Step) -> TrialStep:
        block = step.inputs.data
        row = block.index_select(0, step.clock.high.view(1).long() % len(block))
        change, step.activations[0] = step.system(step.field, None, Moment(row, *step.clock), step.y)
        return TrialStep(torch.addcmul(step.y, step.dt, change), [change])

    def step_vjp(self, step: BackwardStep) -> Cotangents:
        (of_y, of_change), after = step.seeds(), step.after
        return after._replace(y=of_y + after.y + step.vjp(0, torch.addcmul(of_change, step.dt, after.y)))

    def fused_fallback_reason(self) -> str:
        return (
            "" if self.fits_at_once else "the kernels need the whole Brownian path, and it exceeds the bound on memory"
        )

    @property
    def is_plain_explicit(self) -> bool:
        return True
