"""The continuous adjoints, which solve the adjoint equation backward in time."""

from abc import abstractmethod

import torch
from torch import Tensor

from odeadjoint.core.errors import NotFinite, warn_accuracy
from odeadjoint.core.host import Array, unit_of
from odeadjoint.core.totals import zero_totals
from odeadjoint.sensitivity.adjoints import DEFAULT_CHECKPOINTS
from odeadjoint.sensitivity.backward_solve import BackwardSolve, may_pass_outputs
from odeadjoint.sensitivity.interfaces import Adjoint, Gradients, Storage, Verdict
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.quadrature import quadratures, unresolved_parameter
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.outputs import Outputs

_SHORTEST_STRETCH = 4  # steps between `odeint_adjoint`'s checkpoints. Closer ones gain accuracy, but each is a pause.


class ContinuousAdjoint(Adjoint):
    """Repeats the backward solve with ever finer quadratures, until the parameters' gradients are resolved."""

    is_continuous = True

    @abstractmethod
    def _solve(self, solve: BackwardSolve) -> None:
        """Take `solve` back to the start."""

    def backward(self, tape: Tape, outputs: Outputs, cotangent: Tensor, failed: Array) -> tuple[Gradients, Verdict]:
        problem = tape.problem
        # At unit size, no loss is too small or too large for the tolerances and the squares of step control.
        unit = unit_of(cotangent)
        outputs, cotangent = outputs.in_order(cotangent * unit)
        times = problem.timeline.rounded(outputs.times)
        with problem.plan.reevaluating():
            for quadrature, effort in quadratures(problem, may_pass_outputs(problem, times)):
                solve = BackwardSolve(tape.batched(), times, cotangent, unit, failed, quadrature)
                try:
                    self._solve(solve)
                except NotFinite:
                    if torch.isfinite(cotangent).all():
                        raise
                    # As autograd does, so that a gradient scaler can see the overflow and skip the step.
                    lost = [x * torch.nan for x in zero_totals(problem.field.parameters)]
                    return Gradients(problem.y0 * torch.nan, lost), Verdict()
                integral, note = quadrature.read(solve.at.integral), "; ".join(filter(None, [solve.note(), effort]))
                unresolved = unresolved_parameter(problem, integral, quadrature.allowed_error(solve.steps))
                if unresolved is None:
                    break
            if unresolved is not None:
                warn_accuracy(
                    f"the gradient of {problem.field.guard.name_of(unresolved)} varies too fast in time to be "
                    "integrated to the tolerance. Declare any jumps in `stops`, or set a small dt."
                )
        return Gradients(solve.at.adjoint / unit, [x / unit.to(x.device) for x in integral.totals]), Verdict(note)


class InterpolatingAdjoint(ContinuousAdjoint):
    """Reads `y` from the dense output of the forward pass."""

    name = "interpolate"

    def storage(self, problem: Problem) -> Storage:
        if self.checkpoints is not None or not problem.plan.differentiable:
            return Storage("nothing", self.checkpoints or DEFAULT_CHECKPOINTS)
        return Storage("stages")

    def _solve(self, solve: BackwardSolve) -> None:
        solve.interpolate()


class BacksolveAdjoint(ContinuousAdjoint):
    """Integrates `y` backward too, and checks it against checkpoints."""

    name = "backsolve"

    def storage(self, problem: Problem) -> Storage:
        is_adaptive = not problem.forward.is_fixed
        stride = _SHORTEST_STRETCH if self.is_lenient and is_adaptive else 1
        return Storage("nothing", self.checkpoints or DEFAULT_CHECKPOINTS, stride, is_adaptive and len(problem.y0) == 1)

    def _solve(self, solve: BackwardSolve) -> None:
        solve.backsolve()


class DropInBacksolve(BacksolveAdjoint):
    """For programs that must go on running. A nested gradient gives up the bound on memory, and a changed `f` warns."""

    is_lenient = True
