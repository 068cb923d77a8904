"""The checkpointed adjoint, which is the default."""

from torch import Tensor

from odeadjoint.core.host import Array
from odeadjoint.sensitivity.adjoints import DEFAULT_CHECKPOINTS
from odeadjoint.sensitivity.interfaces import Adjoint, Gradients, Storage, Verdict
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.stiff_refinement import refinement_for
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.outputs import Outputs


class CheckpointedAdjoint(Adjoint):
    """The discrete adjoint, on steps that are refined until they resolve the gradient."""

    name = "checkpoint"

    def storage(self, problem: Problem) -> Storage:
        # Even if nothing requires grad at the start, a later branch of `f` may use something that does.
        if self.checkpoints is not None or not problem.plan.differentiable:
            return Storage("states", self.checkpoints or DEFAULT_CHECKPOINTS)
        return Storage("activations")

    def backward(self, tape: Tape, outputs: Outputs, cotangent: Tensor, failed: Array) -> tuple[Gradients, Verdict]:
        problem = tape.problem

        if not (self.refine and tape.can_be_refined(failed) and cotangent.numel()):
            return problem.plan.backward(tape, outputs, cotangent), Verdict()

        refinement = refinement_for(tape)(tape, outputs, cotangent, failed, problem.plan.reevaluating)
        return refinement.run(), refinement.verdict
