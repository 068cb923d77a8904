"""The stages of one diagonally implicit step."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from odeadjoint.solvers.segment import Forward
from odeadjoint.solvers.steppers.base import Step, TrialStep
from odeadjoint.solvers.steppers.explicit import add_weighted
from odeadjoint.solvers.steppers.implicit import linear, matrices
from odeadjoint.solvers.steppers.implicit.kvaerno import Kvaerno5
from odeadjoint.solvers.steppers.implicit.newton import FAILED, Newton
from odeadjoint.solvers.steppers.implicit.overshoot import Extrapolated, stage_times
from odeadjoint.solvers.steppers.implicit.phase import heading

_MOST_GROWTH = 2.0  # of an entry's logarithm in a step
# Newton's iterations in a stage. A step that cannot be rejected gets more.
_ITERATIONS, _ITERATIONS_TO_REPLAY, _ITERATIONS_IF_FIXED = 5, 8, 50


class Stages(NamedTuple):
    """A trial step, with the times and the value of each stage."""

    trial: TrialStep
    times: list[list[Tensor]]
    values: list[Tensor]


class StageEquations:
    """The equations `change = explicit + scaled * f(t, y + change)` of the stages of one `step`."""

    def __init__(self, step: Step) -> None:
        self.step = step

    def start(self, t: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the first slope, and a Jacobian if one is at hand."""
        step = self.step
        return step.field(t, step.y) if step.first_slope is None else step.first_slope, step.memory

    def residual(self, f: Extrapolated, t: list[Tensor], explicit: Tensor, scaled: Tensor, change: Tensor) -> Tensor:
        return torch.addcmul(explicit - change, scaled, f(t, self.step.y + change))

    def corrector(
        self, t: Tensor, y: Tensor, scaled: Tensor, jacobian: Tensor | None
    ) -> tuple[linear.Corrector, Tensor | None]:
        """Return Newton's corrector and its Jacobian, which is taken at `y` unless one is given."""
        field = self.step.field
        if not linear.is_dense(y):
            return linear.krylov_corrector(field, t, y, scaled), None
        if jacobian is None:
            jacobian = linear.newton_jacobian(field, field.linearize(t, y)[1], y)
        return self.dense_corrector(jacobian, scaled), jacobian

    def dense_corrector(self, jacobian: Tensor, scaled: Tensor) -> linear.Corrector:
        return linear.dense_corrector(jacobian, scaled)


def solve_stages(tableau: Kvaerno5, equations: StageEquations) -> Stages:
    """Solve for each stage by Newton's method.

    All stages share one Jacobian and its inverse, until the FSAL stage takes a new one, which the next step inherits.
    So an old Jacobian that makes corrections look small shows in the error estimate.
    """
    step = equations.step
    assert isinstance(step.system, Forward)  # no continuous adjoint takes implicit steps
    field, y, dt, zero, last = step.field, step.y, step.dt, torch.zeros_like(step.y), tableau.solution_stage
    times = stage_times(field, step.inputs.bounds, step.clock, step.size, tableau.c)
    idle, scaled, is_replay = step.size == 0, dt * tableau.diagonal, step.first_slope is None
    iterations = _ITERATIONS_IF_FIXED if step.is_fixed else _ITERATIONS_TO_REPLAY if is_replay else _ITERATIONS
    slope, jacobian = equations.start(times[0][0])
    correct, jacobian = equations.corrector(times[0][0], y, scaled, jacobian)
    changes, slopes, penalty = [zero], [slope], torch.zeros_like(step.size)
    for stage in range(1, len(tableau.b)):
        f, t = Extrapolated(field, tableau.c[stage]), times[stage]
        explicit = add_weighted(zero, dt, tableau.a[stage], slopes)
        guess = add_weighted(zero, torch.ones_like(dt), tableau.predictors[stage], changes)
        if stage == last:
            correct, jacobian = equations.corrector(t[0], y + guess, scaled, None)
        newton = Newton(correct, step.inputs.tolerances, iterations + (stage == 1), field.skips)
        root = newton.solve(partial(equations.residual, f, t, explicit, scaled), y, guess, idle)
        penalty, idle = penalty + root.penalty, idle | (root.penalty > 0)
        changes.append(root.value)
        # `f` itself would multiply what Newton's iteration has left by the stiffness.
        slopes.append(((root.value - explicit) / scaled).masked_fill(idle, 0.0))
        if step.system.keep_activations:
            step.activations[stage] = f.linearize(t, y + root.value)[1]
    if step.memory is not None and not step.is_fixed:
        penalty = penalty.masked_fill(damps_growth(y, slope, step.memory, dt) & (penalty == 0), FAILED)
    values = [y + change for change in changes]
    end = heading(step.inputs.tolerances, values[last], slopes[last], dt) if step.system.keep_activations else None
    return Stages(TrialStep(values[last], slopes, end, jacobian, penalty), times, values)


def damps_growth(y: Tensor, slope: Tensor, jacobian: Tensor, dt: Tensor) -> Tensor:
    """The rows in which a long step wipes out an entry that feeds its own growth. Below `atol` no estimate minds."""
    own_rates = (jacobian * matrices.identity(jacobian)).sum(dim=2)
    grows = (dt * own_rates > _MOST_GROWTH) & (y != 0) & (dt * slope * y.sign() > _MOST_GROWTH * y.abs())
    return grows.any(dim=1, keepdim=True)
