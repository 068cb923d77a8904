"""Everything that defines one solve, in the solver's terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import SolveError
from odeadjoint.core.event_function import EventFunction
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import Array
from odeadjoint.core.switches.roles import Role
from odeadjoint.core.timeline import Timeline, TimeTables
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.sensitivity.interfaces import Adjoint, Plan, Storage
from odeadjoint.solvers.control import Scheme
from odeadjoint.solvers.loop import Limits, Observer
from odeadjoint.solvers.outputs import DeviceOutputs, Outputs
from odeadjoint.solvers.steppers.base import Stepper
from odeadjoint.solvers.steppers.stochastic.stepper import Drive
from odeadjoint.solvers.tableau import Tableau

STILL = 10.0  # tolerances within which a state has not moved


class Stepping(NamedTuple):
    """How one direction of a solve steps."""

    scheme: Scheme
    max_steps: int
    longest_step: float = math.inf  # with fixed steps, their size
    step_times: Array | None = None  # times at which steps must end, although `f` does not jump there
    output_tableau: Tableau | None = None  # one with the same stages, whose dense output replaces the method's own
    lean_stepper: Stepper | None = None  # a cheaper one, for a backward solve that needs no dense output
    observer: Observer | None = None
    patience: int | None = None  # attempts beyond which a stiff solve warns that it is one, and goes on
    reword: Callable[[SolveError], Exception] = lambda error: error  # for a failure

    @property
    def is_fixed(self) -> bool:
        return self.scheme.control is None

    def limits(self, span: Array) -> Limits:
        whole = np.where(span > 0, span, 1.0) * (2 if self.is_fixed else 1)
        return Limits(np.minimum(whole, self.longest_step), self.max_steps)


class NoWait(NamedTuple):
    """What a solve needs in order to run without the host ever reading from the device."""

    tables: TimeTables  # which replace the values in the problem's timeline
    expected_steps: int
    most_steps: int | None  # of any earlier solve. If None, the tape gets no spare room.


@dataclass(frozen=True)
class Problem:
    """The data of one solve, with the plan and the adjoint that it uses."""

    field: EagerField
    plan: Plan
    timeline: Timeline
    y0: Tensor  # the state matrix, detached unless the adjoint `is_one_pass`
    forward: Stepping
    backward: Stepping  # of a continuous adjoint
    adjoint: Adjoint
    tolerances: Tolerances
    rtol: float  # the tightest of them
    backward_tolerances: Tolerances  # for `y` in a continuous adjoint
    backward_rtol: float  # for the adjoint itself
    dense: bool
    event: EventFunction | None
    drive: Drive | None = None
    needs_dense_rates: bool = False  # whether the gradient of a time must come from the dense output
    no_wait: NoWait | None = None
    step_share: float = 1.0  # of the interval, beyond which no step may go
    own_storage: Storage | None = None  # in place of the adjoint's, for a solve that checks a gradient
    checks_solution: bool = False  # whether to look for errors that step control misses
    tightening: float = 1.0  # by which `tolerances` are below those that were asked for
    note: str = ""  # why the adjoint is not the one that was asked for, if so

    @property
    def searched_event(self) -> EventFunction | None:
        """The event that the host must search each step for, unless it is part of the field."""
        return None if Role.EVENT in self.forward.scheme.roles else self.event

    @property
    def keeps_stages(self) -> bool:
        """Whether every step's stages outlive the solve, for dense output."""
        return self.needs_dense_rates or (self.dense and (self.adjoint.is_one_pass or not self.adjoint.uses_autograd))

    @property
    def checks_steps(self) -> bool:
        """Whether the backward pass looks for steps that are too coarse for the gradient."""
        return self.adjoint.refine and not self.forward.is_fixed

    @property
    def is_stiff(self) -> bool:
        return self.forward.scheme.stepper.is_stiff

    @property
    def tableau(self) -> Tableau:
        return self.forward.scheme.tableau

    @property
    def output_tableau(self) -> Tableau:
        return self.forward.output_tableau or self.tableau

    @property
    def state_bytes(self) -> int:
        return max(1, self.y0.numel() * self.y0.element_size())

    @property
    def stage_bytes(self) -> int:
        return (1 + len(self.tableau.b)) * self.state_bytes

    @property
    def exact_error(self) -> float:
        """The squared error, in tolerances, of a step that is exact but for rounding."""
        return (torch.finfo(self.y0.dtype).eps / self.rtol) ** 2

    def step_times(self, stepping: Stepping) -> Array | None:
        return None if stepping.step_times is None else self.timeline.step_times(stepping.step_times)

    def storage(self) -> Storage:
        return self.own_storage or (self.adjoint.storage(self) if self.field.collecting else Storage("nothing"))

    @property
    def needs_tape(self) -> bool:
        return self.field.collecting or self.own_storage is not None

    def main_outputs(self) -> Outputs:
        """The outputs at the solve's own times."""
        if self.no_wait:
            return DeviceOutputs(self.output_tableau, self.timeline, self.y0, self.no_wait.tables)
        return self.outputs(self.timeline.outputs)

    def outputs(self, times: Array) -> Outputs:
        return Outputs(self.output_tableau, times, self.timeline, self.y0)
