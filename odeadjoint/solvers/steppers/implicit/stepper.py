"""The implicit stepper. Its stages are transposed by the implicit function theorem."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.frame import Frame
from odeadjoint.core.host import fixed_noise
from odeadjoint.core.totals import accumulate
from odeadjoint.core.vector_field import StiffField
from odeadjoint.solvers.steppers.base import BackwardStep, Cotangents, DifferentiableStep, Step, Stepper, TrialStep
from odeadjoint.solvers.steppers.explicit import step_transpose
from odeadjoint.solvers.steppers.implicit import linear
from odeadjoint.solvers.steppers.implicit.kvaerno import Kvaerno5
from odeadjoint.solvers.steppers.implicit.overshoot import Extrapolated
from odeadjoint.solvers.steppers.implicit.phase import Heading, Phase, restore
from odeadjoint.solvers.steppers.implicit.replay import ImplicitReplay
from odeadjoint.solvers.steppers.implicit.stages import StageEquations, solve_stages
from odeadjoint.solvers.tableau import Row

_FIRST_H_LAMBDA = 10.0

Vjp = Callable[[Tensor], tuple[Tensor, Sequence[Tensor | None]]]  # gives the cotangent of the state, and gradients


class ImplicitRungeKutta(Stepper):
    """Kvaerno's ESDIRK method. Its memory is the last Jacobian, if that is small enough to be dense."""

    tableau: Kvaerno5
    is_stiff = True
    advice_on_short_steps = (
        " Newton's iteration also needs autograd to see all that f does with y, and may need float64."
    )
    fixed_step_failure = "Newton's iteration did not converge in the step from {}. Reduce dt, or omit it."

    def init(self, field: StiffField, t: Callable[[], Tensor], y: Tensor) -> tuple[Tensor | None, Tensor]:
        """The first slope is explicit, so the gradient of `y0` gets rounding errors times the first `h_lambda`."""
        activations, noise = field.linearize(t(), y)[1], fixed_noise(y[:1]).expand_as(y).contiguous()
        pulled = linear.state_vjp(field, activations, noise)
        rate = linear.finite_part(pulled).abs().sum(dim=1, keepdim=True) / max(y.shape[1], 1)
        return linear.newton_jacobian(field, activations, y) if linear.is_dense(y) else None, _FIRST_H_LAMBDA / rate

    def step(self, step: Step) -> TrialStep:
        return solve_stages(self.tableau, StageEquations(step)).trial

    def init_backward(self, y: Tensor, in_phase: bool) -> Phase | None:
        return Phase(y.new_zeros(len(y), 1), y.new_zeros(len(y), 1, dtype=torch.bool)) if in_phase else None

    def step_vjp(self, step: BackwardStep) -> Cotangents:
        tableau = self.tableau

        def vjp_at(stage: int, of_slope: Tensor, of_value: Tensor | None) -> Tensor:
            f, scaled = Extrapolated(step.field, tableau.c[stage]), step.dt * tableau.diagonal
            system = linear.transposed_system(f, step.activations[stage], scaled, of_slope)
            return self.pull_back_stage(step, stage, system, of_slope, of_value)

        self.restore_phase(step, step.residuals)
        return step_transpose(tableau, vjp_at, step)

    def pull_back_stage(
        self,
        step: BackwardStep,
        stage: int,
        system: linear.TransposedDenseSystem | linear.KrylovSystem,
        of_slope: Tensor,
        of_value: Tensor | None,
        mass_vjp: Vjp | None = None,
    ) -> Tensor:
        """Return the cotangent of a stage's explicit part, and add to the parameters' gradients."""
        f, scaled = Extrapolated(step.field, self.tableau.c[stage]), step.dt * self.tableau.diagonal
        vjp = partial(f.vjp, step.activations[stage], parameters=True)
        refinements = 1 if linear.is_dense(of_slope) else 0  # a Krylov solve refines itself
        result, parts = stage_transpose(vjp, system.solve, scaled, of_slope, of_value, refinements, mass_vjp)
        is_measured = step.measures_rounding and stage == self.tableau.solution_stage
        if is_measured and isinstance(system, linear.TransposedDenseSystem):
            step.cancellation = system.cancellation()
        for gradients in parts:
            accumulate(step.totals, gradients)
        return result

    def restore_phase(self, step: BackwardStep, end: Heading) -> None:
        """Correct the cotangents after `step`, if the sweep keeps the phase."""
        if step.memory:
            after, (at_end,) = step.after, step.activations[self.tableau.solution_stage].parts
            adjoint = after.y + step.field.vjp(at_end, after.slope, False)[0]
            seed = torch.zeros_like(adjoint) if step.output_seeds is None else step.output_seeds[:, 0]
            change, step.memory = restore(step.memory, end, adjoint, step.dt, seed)
            step.after = after._replace(y=after.y + change)

    @property
    def error_weights(self) -> Sequence[Row]:
        return self.tableau._estimates[0], self.tableau.dense_error

    def differentiable_steps(self, field: Any, frame: Frame, y0: Tensor, is_fixed: bool) -> DifferentiableStep:
        return ImplicitReplay(self.tableau, field, frame, y0, is_fixed).step

    def graph_fallback_reason(self, is_fixed: bool, width: int) -> str:
        """A graph must hold every Newton iteration that a stage may take, and every row of the Jacobian."""
        if is_fixed:
            return "with dt, an implicit method may take many iterations"
        most = linear.LARGEST_DENSE
        return "" if width <= most else f"an implicit method has over {most} numbers in a row of the state"


def stage_transpose(
    vjp: Vjp,
    solve: Callable[[Tensor], Tensor],
    scaled: Tensor,
    of_slope: Tensor,
    of_value: Tensor | None,
    refinements: int,
    mass_vjp: Vjp | None = None,
) -> tuple[Tensor, list[Sequence[Tensor | None]]]:
    """Return the cotangent of a stage's explicit part, and parts of the parameters' gradients.

    `scaled` is the signed step size times the diagonal. A fast rate's gradient is a small difference between entries
    of the multiplier, which float32 may not hold. So each refinement of that is pulled back on its own.
    `mass_vjp` is that of the stage's slope times the mass matrix, if there is one.
    """
    residual = of_slope if of_value is None else torch.addcmul(of_slope, scaled, of_value)
    total, parts = -of_slope, []
    for _ in range(1 + refinements):
        multiplier = solve(residual)
        pulled, grads = vjp(multiplier)
        parts.append(grads)
        if mass_vjp:
            opposite, grads = mass_vjp(-multiplier)
            multiplier = -opposite
            parts.append(grads)
        residual, total = torch.addcmul(residual - multiplier, scaled, pulled), total + multiplier
    # This equals the product with the Jacobian plus `of_value`, in which a stiff component would cancel.
    return (total / scaled).where(scaled != 0, 0.0 if of_value is None else of_value), parts
