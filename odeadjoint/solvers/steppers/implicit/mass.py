"""Kvaerno's method for `M y' = f` with a singular `M` and index one (Hairer and Wanner, section VI.1).

A stage solves `M (value - explicit) = scaled * f(value)`, so it meets the algebraic equations, and the last stage is
the new state. The error estimates and the dense output are sums of the stages' values. They therefore hold for the
algebraic variables too, and do not depend on the algebraic part of the first slope, which may be unknown.

As a function, a step first projects its state onto the algebraic equations. That changes the value only where `f` or
the state has jumped, but it always takes part in the derivative.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.frame import Frame
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.core.totals import accumulate
from odeadjoint.solvers.segment import Forward
from odeadjoint.solvers.steppers.base import BackwardStep, Cotangents, DifferentiableStep, Step, TrialStep
from odeadjoint.solvers.steppers.explicit import step_transpose
from odeadjoint.solvers.steppers.implicit import linear, matrices
from odeadjoint.solvers.steppers.implicit.constraints import Mass, differentiable_projection, project
from odeadjoint.solvers.steppers.implicit.kvaerno import Kvaerno5
from odeadjoint.solvers.steppers.implicit.newton import FAILED
from odeadjoint.solvers.steppers.implicit.overshoot import Extrapolated
from odeadjoint.solvers.steppers.implicit.phase import Heading
from odeadjoint.solvers.steppers.implicit.replay import ImplicitReplay, Solver
from odeadjoint.solvers.steppers.implicit.stages import StageEquations, Stages, solve_stages
from odeadjoint.solvers.steppers.implicit.stepper import ImplicitRungeKutta

# Roundings of the algebraic variables that are added to `atol`, for the error estimate and for Newton's method.
_ROUNDINGS, _ROUNDINGS_FOR_NEWTON = 4.0, 50.0


class MassResiduals(NamedTuple):
    """What the transpose of a step needs beside the activations of `f`."""

    end: Heading
    of_mass: list[Any]  # the activations of `M` times each stage's slope, and then times the projection's change


@dataclass(frozen=True)
class SingularMassRungeKutta(ImplicitRungeKutta):
    """The stepper for a DAE. If it `restarts`, each step solves for a consistent start, as `f` may have jumped."""

    tableau: Kvaerno5
    restarts: bool = False

    def consistent(self, field: Any, t: Tensor, y: Tensor, tolerances: Tolerances) -> Tensor:
        return project(field, Mass.at(field, t, y), t, y, tolerances, t != t).y

    def for_jumps(self) -> "SingularMassRungeKutta":
        return replace(self, restarts=True)

    def step(self, step: Step) -> TrialStep:
        return self.stages(step)[0].trial

    def stages(self, step: Step) -> tuple[Stages, Mass]:
        """Solve for the stages. The first one's value is the consistent state."""
        field, t, y, tolerances = step.field, step.moments[0].t, step.y, step.inputs.tolerances
        mass, jacobian, slope, start = Mass.at(field, t, y), step.memory, step.first_slope, None
        if self.restarts:
            y, jacobian, failed = start = project(field, mass, t, y, tolerances, step.size == 0)
        elif jacobian is None:
            jacobian = linear.newton_jacobian(field, field.linearize(t, y)[1], y)
        if slope is None or self.restarts:
            slope = _own_slope(step, mass, t, y)
        drift = t * mass.algebraic_part(slope) if field.may_read_time else None
        rounding = mass.rounding(jacobian, mass.inverse(jacobian), y, drift)
        loosened = tolerances._replace(atol=tolerances.atol + rounding * _ROUNDINGS_FOR_NEWTON)
        own = replace(step, y=y, inputs=step.inputs._replace(tolerances=loosened))
        found = solve_stages(self.tableau, _MassEquations(own, mass, slope, jacobian))
        trial = found.trial._replace(error_floor=rounding * _ROUNDINGS)
        if start and trial.penalty is not None:
            trial = trial._replace(start=y, penalty=trial.penalty.masked_fill(failed, FAILED))
        if isinstance(step.system, Forward) and step.system.keep_activations:
            step.activations[:] = field.linearize(t, y)[1], *own.activations[1:]
            of_mass = [field.second.linearize(t, x)[1] for x in (*trial.slopes, y - step.y)]
            trial = trial._replace(residuals=MassResiduals(trial.residuals, of_mass))
        return found._replace(trial=trial), mass

    def step_vjp(self, step: BackwardStep) -> Cotangents:
        """The first slope is pulled back here, so none is handed on to the step before."""
        field, tableau, (end, of_mass) = step.field, self.tableau, step.residuals
        mass, moves = Mass.of(field, of_mass[0], step.after.y), step.dt != 0

        def vjp_at(stage: int, of_slope: Tensor, of_value: Tensor | None) -> Tensor:
            jacobian = Extrapolated(field, tableau.c[stage]).jacobian(step.activations[stage], of_slope)
            system = _TransposedSystem(mass, jacobian, step.dt * tableau.diagonal)
            mass_vjp = partial(field.second.vjp, of_mass[stage], parameters=True)
            return self.pull_back_stage(step, stage, system, of_slope, of_value, mass_vjp)

        self.restore_phase(step, end)
        of_start, of_slope = step_transpose(tableau, vjp_at, step)
        # The first slope and the projection both evaluate `f` at the consistent state.
        first, of_slope = step.activations[0], of_slope.masked_fill(mass.is_algebraic, 0.0)
        jacobian = field.jacobian(first, of_start)
        of_start = of_start + linear.state_vjp(field, first, of_slope)
        multiplier = matrices.times(mass.inverse(jacobian).transpose(1, 2), of_start).where(moves, 0.0)
        accumulate(step.totals, field.vjp(first, multiplier.where(mass.is_algebraic, of_slope), True)[1])
        accumulate(step.totals, field.second.vjp(of_mass[0], -of_slope, True)[1])
        opposite, gradients = field.second.vjp(of_mass[-1], -multiplier, True)
        accumulate(step.totals, gradients)
        return Cotangents(torch.where(moves, -opposite, of_start), torch.zeros_like(of_slope))

    def differentiable_steps(self, field: Any, frame: Frame, y0: Tensor, is_fixed: bool) -> DifferentiableStep:
        return _MassReplay(self, field, frame, y0, is_fixed).step

    def graph_fallback_reason(self, is_fixed: bool, width: int) -> str:
        if self.restarts:
            return "where f or the state jumps, a DAE may need many iterations for its new algebraic variables"
        return super().graph_fallback_reason(is_fixed, width)


def _own_slope(step: Step, mass: Mass, t: Tensor, y: Tensor) -> Tensor:
    """Return a slope at the consistent `y`. Its algebraic part is the inherited one, unless the state has jumped."""
    slope, (rtol, atol) = step.field(t, y).masked_fill(mass.is_algebraic, 0.0), step.inputs.tolerances
    if step.first_slope is None:
        return slope
    jump = ((y - step.y) / torch.addcmul(atol, rtol, y.abs())).abs().sum(dim=1, keepdim=True)
    return slope + mass.algebraic_part(step.first_slope).where(jump < 1, 0.0)


class _MassEquations(StageEquations):
    def __init__(self, step: Step, mass: Mass, slope: Tensor, jacobian: Tensor) -> None:
        super().__init__(step)
        self._mass, self._first = mass, (slope, jacobian)

    def start(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return self._first

    def residual(self, f: Extrapolated, t: list[Tensor], explicit: Tensor, scaled: Tensor, change: Tensor) -> Tensor:
        gap = matrices.times(self._mass.matrix, explicit - change)
        return torch.addcmul(gap, self._mass.weights(scaled), f(t, self.step.y + change))

    def dense_corrector(self, jacobian: Tensor, scaled: Tensor) -> linear.Corrector:
        inverse = self._mass.inverse(jacobian, scaled)
        return lambda residual, allowed: matrices.times(inverse, residual)


class _TransposedSystem(linear.TransposedDenseSystem):
    """The transpose of `M - scaled * J`. Its solution is zero in an idle row, where that matrix is singular."""

    def __init__(self, mass: Mass, jacobian: Tensor, scaled: Tensor) -> None:
        matrix, scales = mass.system(jacobian, scaled)
        super().__init__(matrix)
        self._scales, self._moves = scales * (mass.weights(scaled) / scaled), scaled != 0

    def solve(self, rhs: Tensor) -> Tensor:
        return (super().solve(rhs) * self._scales).where(self._moves, 0.0)


class _MassReplay(ImplicitReplay):
    """Takes the steps of a DAE under plain autograd. No `vmap` takes part, so nothing needs lifting."""

    def __init__(self, stepper: SingularMassRungeKutta, field: Any, frame: Frame, y0: Tensor, is_fixed: bool) -> None:
        super().__init__(stepper.tableau, field, frame, y0, is_fixed)
        self._stepper = stepper

    def _stages(self, step: Step) -> Stages:
        found, self._mass = self._stepper.stages(step)
        self._first_value, self._moves = found.values[0], step.size != 0
        return found

    def _start(self, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        projected = differentiable_projection(self._frame, self._field, self._mass, t, self._first_value, self._moves)
        y, self._t = projected(t, y).where(self._moves, y), t
        return y, self._frame.f(t, y).masked_fill(self._mass.is_algebraic, 0.0)

    def _residual(self, f: Extrapolated, times: list[Tensor], explicit: Tensor, scaled: Tensor, y: Tensor) -> Tensor:
        gap = torch.addcmul(self._frame.second(self._t, explicit - y), self._mass.weights(scaled), f(times, y))
        return gap.where(self._moves, explicit - y)

    def _solver(self, f: Extrapolated, times: list[Tensor], y: Tensor, scaled: Tensor) -> Solver:
        inverse = self._mass.inverse(f.jacobian(f.linearize(times, y)[1], y), scaled)
        return partial(matrices.times, inverse.where(self._moves[:, :, None], matrices.identity(inverse)))
