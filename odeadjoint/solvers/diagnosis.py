"""Explaining a failed integration: the cause, the time and the remedy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core import errors
from odeadjoint.core.errors import Status
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import Array, upload
from odeadjoint.core.switches.roles import Action, Role
from odeadjoint.core.timeline import Timeline
from odeadjoint.solvers.control import Scheme
from odeadjoint.solvers.methods import STIFF_METHOD
from odeadjoint.solvers.steppers.implicit.mass import SingularMassRungeKutta
from odeadjoint.solvers.tape import StepReport

# Explicit methods are stable up to |step * eigenvalue| of 2 to 6, and accurate only well below that.
_STIFF_PRODUCT = 1.5
_POWER_ITERATIONS = 8
_ATTEMPTS_FOR_AN_EVENT = 30  # with fewer, it is the events that have used up the steps
UNDEFINED_EVENT = "the event function is NaN before it reaches zero, by {}. Check its domain."


class FailureState(NamedTuple):
    """Where a failed integration ended."""

    status: Array
    report: StepReport  # of each failed row's last attempt
    local_time: Array
    y: Tensor
    attempts: int
    released: Array | None = None  # the slot of the switch that each row crossed last


class Diagnosis:
    """The cause of a failure. `status` tells stiffness apart from other ways to run out of steps."""

    def __init__(
        self,
        field: EagerField,
        timeline: Timeline,
        failure_state: FailureState,
        scheme: Scheme,
        levels: Tensor | None = None,
    ) -> None:
        self._field, self._failure = field, failure_state
        self._levels = {} if levels is None else dict(zip(scheme.roles, levels.numpy(force=True).T, strict=False))
        self._fixed_steps, self._stepper = scheme.control is None, scheme.stepper
        self._fixed_step_failure = scheme.stepper.fixed_step_failure if self._fixed_steps else ""
        self._times = timeline.absolute(failure_state.local_time)
        self._t = upload(timeline.field_times(failure_state.local_time[None])[0][:, None], failure_state.y)
        self.status = failure_state.status.copy()
        self._rates = np.zeros(len(self.status))
        out_of_steps = self.status == Status.MAX_STEPS
        if out_of_steps.any() and not (self._fixed_steps or scheme.stepper.is_stiff):
            self._rates = self._fastest_rates()
            self.status[out_of_steps & (self._rates * failure_state.report.next_size > _STIFF_PRODUCT)] = Status.STIFF
        if Role.REACH in self._levels:
            are_many = self._levels[Role.EVENT_COUNT] * _ATTEMPTS_FOR_AN_EVENT > failure_state.attempts
            self.status[(self.status == Status.MAX_STEPS) & are_many[: len(self.status)]] = Status.ENDLESS_EVENTS

    def error(self, y0: Tensor, max_steps: int, backward: bool = False) -> errors.SolveError:
        """The exception for the first failed row."""
        failed = np.flatnonzero(self.status)
        row = int(failed[0])
        kind, message = self._explain(row, y0, max_steps)
        if backward and kind is errors.NotFinite:
            return kind(
                f"in the backward pass, the derivative of f is not finite near t={self._times[row]:.7g}, or the "
                "gradient overflows. If f takes a root or a norm of zero, add a small number to its argument."
            )
        if backward:
            return kind(f'in the backward pass, {message} adjoint="checkpoint" needs no backward solve.')
        if self._field.function.layout.per_sample:
            count = f"{len(failed)} of {len(self.status)} failed"
            message = f"in row {row} ({count}), {message} throw=False keeps the other rows."
        return kind(message)

    def stiffness(self, row: int) -> str:
        """The evidence, for a row whose status is `STIFF`."""
        return (
            f"the problem is stiff at t={self._times[row]:.7g}: f has a rate of {self._rates[row]:.1e}, "
            f"which holds the step at {self._failure.report.next_size[row]:.1e}"
        )

    def _explain(self, row: int, y0: Tensor, max_steps: int) -> tuple[type[errors.SolveError], str]:
        at, size = f"t={self._times[row]:.7g}", self._failure.report.next_size[row]
        if self.status[row] == Status.SLIDING:
            switches, released = self._field.watch.table, self._failure.released
            assert switches is not None and released is not None
            return errors.SlidingState, (
                f"from {at}, the state slides along the switch at {switches.site_of(int(released[row]))}: both sides "
                "drive it back, as when dry friction sticks. Smooth the switch, as with tanh(v / 1e-3) for sign(v), "
                "or end the solve there with an event. switches=False chatters along it in tiny steps."
            )
        if self.status[row] == Status.ENDLESS_EVENTS:
            return errors.EndlessEvents, (
                f"by {at}, after {self._levels[Role.EVENT_COUNT][row]:.0f} events, they follow each other too fast to "
                "go on, as in the endless bouncing of a ball that comes to rest (Zeno behaviour). End the solve "
                "earlier, or let reset bring the state to a rest that f keeps. If there are only many, raise max_steps."
            )
        if self.status[row] == Status.STIFF:
            return errors.StiffProblem, (
                f"{self.stiffness(row)}, too short to finish in max_steps={max_steps}. "
                f'Use the implicit method="{STIFF_METHOD}".'
            )
        if self.status[row] == Status.MAX_STEPS:
            return errors.MaxStepsExceeded, (
                f"{self._failure.attempts} attempts reached only {at}, with steps of {size:.1e}, "
                f"too short to finish in max_steps={max_steps}. Raise max_steps or loosen the tolerances. "
                "If f jumps, declare `stops`. "
                "If it draws random numbers outside PyTorch, draw them before the solve."
                + self._stepper.advice_on_short_steps
            )
        now, start = (float(x[row].abs().max()) for x in (self._failure.y, y0))
        if self.status[row] == Status.NOT_FINITE:
            return errors.NotFinite, self._non_finite_cause(row, y0, at, now)
        if self._fixed_step_failure:
            return self._stepper.fixed_step_error, self._fixed_step_failure.format(at)
        if now > 1e3 * start:
            return errors.StepSizeUnderflow, (
                f"the step fell to {size:.0e} at {at} while |y| grew to {now:.0e}. "
                "The solution probably blows up here. Shorten the interval or bound f."
            )
        if isinstance(self._stepper, SingularMassRungeKutta):
            return errors.StepSizeUnderflow, (
                f"the step fell to {size:.0e} at {at}, where |y| is {now:.0e}. The algebraic equations probably lose "
                "their solution here, or their index rises above 1. If f jumps here, declare the time in `stops`."
            )
        return errors.StepSizeUnderflow, (
            f"the step fell to {size:.0e} at {at}, where |y| is {now:.0e}. f is probably singular or jumps here. "
            "Declare the time in `stops`, smooth f, or raise atol."
        )

    def _non_finite_cause(self, row: int, y0: Tensor, at: str, size: float) -> str:
        if place := self._first_non_finite(y0, row):
            return f"y0{place} is not finite."
        if (actions := self._levels.get(Role.ACTION)) is not None:
            if actions[row] == Action.UNDEFINED:
                return UNDEFINED_EVENT.format(at)
            if actions[row] == Action.LOST or self._first_non_finite(self._failure.y, row):
                return f"the state is not finite after the jump or the reset at {at}."
        for tensor in self._field.guard.captured():
            if tensor.layout == torch.strided and tensor.isnan().any():
                return f"{self._field.guard.name_of(tensor)}, which f uses, is not finite, so f is not finite at {at}."
        if place := self._first_non_finite(self._field(self._t, self._failure.y), row):
            infinite = [x for x in self._field.guard.captured() if x.layout == torch.strided and x.isinf().any()]
            suspect = (
                f"{self._field.guard.name_of(infinite[0])}, which is infinite" if infinite else "its domain and range"
            )
            return f"f(t, y){place} is not finite at {at}, where |y| is {size:.1e}. Check {suspect}."
        if self._fixed_step_failure and self._stepper.is_stiff:
            return self._fixed_step_failure.format(at)
        remedy = "Reduce dt, or omit it" if self._fixed_steps else "Shorten the interval, or clamp the input of f"
        return f"the step from {at} is not finite: y, of size {size:.1e}, blows up or leaves f's domain. {remedy}."

    def _first_non_finite(self, matrix: Tensor, row: int) -> str:
        """The index of the first such entry of one row, in the user's terms."""
        layout = self._field.function.layout
        for leaf, tensor in zip(layout.leaves, layout.leaves_of(matrix.cpu()), strict=True):
            places = (~torch.isfinite(tensor[row] if layout.per_sample else tensor)).nonzero()
            if len(places):
                index = [row] * layout.per_sample + places[0].tolist()
                return f"{leaf.path}{index or '[()]'}"
        return ""

    def _fastest_rates(self) -> Array:
        """The spectral radius of each row's Jacobian, by power iteration on finite differences."""
        y, field = self._failure.y, self._field
        slope = field(self._t, y)
        reach = field.function.eps**0.5 * y.norm(dim=1, keepdim=True).clamp(min=1e-3)
        change = upload(np.random.default_rng(0).normal(size=y.shape), y)
        growth = []
        for _ in range(_POWER_ITERATIONS):
            change = field(self._t, y + change * (reach / change.norm(dim=1, keepdim=True))) - slope
            growth.append(change.norm(dim=1) / reach[:, 0])
        # An oscillator's growth alternates between two values whose geometric mean is its rate.
        return np.nan_to_num((growth[-1].sqrt() * growth[-2].sqrt()).numpy(force=True))
