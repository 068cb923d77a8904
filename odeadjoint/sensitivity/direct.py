"""Plain autograd through the accepted steps: the direct adjoint, nested gradients and `torch.func`."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.frame import Frame
from odeadjoint.core.host import Array, fixed_noise, upload
from odeadjoint.core.isolation import isolated
from odeadjoint.core.torch_private import active_transforms, is_vectorized, saved_tensor_hooks_suspended
from odeadjoint.core.vector_field import VectorField
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.crossing_terms import PlainCrossings
from odeadjoint.sensitivity.interfaces import Adjoint, Storage, Verdict
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.stiff_refinement import refinement_for
from odeadjoint.solvers.bodies import ReplayStep
from odeadjoint.solvers.outputs import Steps
from odeadjoint.solvers.segment import SegmentBounds, SegmentInputs
from odeadjoint.solvers.tape import StepReport

_MOST_ROUNDING = 0.5  # evaluations times the precision of a parameter's gradient


class DirectAdjoint(Adjoint):
    """Plain autograd through the accepted steps, which are chosen first and then taken again."""

    name = "direct"
    uses_autograd = True

    def storage(self, problem: Problem) -> Storage:
        """The activations serve only to check the steps."""
        is_checked = problem.checks_steps and problem.plan.differentiable
        return Storage("activations" if is_checked else "nothing")


class OnePassAdjoint(Adjoint):
    """Plain autograd through steps that all rows share, as they are taken. `f` is not inspected."""

    name = "one pass"
    uses_autograd = is_one_pass = True

    def storage(self, problem: Problem) -> Storage:
        return Storage("nothing")


def resolve_steps(tape: BatchedTape, failed: Array) -> tuple[BatchedTape, Verdict]:
    """Steps that resolve the gradient, and the verdict. An arbitrary loss stands in for all that may come."""
    problem, field, original = tape.problem, tape.problem.field, tape
    if not (problem.adjoint.refine and tape.can_be_refined(failed) and problem.plan.differentiable):
        return tape, Verdict()
    cotangent = fixed_noise(tape.outputs.blank()) * upload(1.0 - failed[:, None], problem.y0)
    with torch.no_grad(), saved_tensor_hooks_suspended(), isolated(field.parameters):
        if not tape.has_all_activations or (field.is_compiled and not problem.adjoint.uses_autograd):
            with field.guard.from_the_start():
                tape = problem.plan.replay(tape, np.ones(len(tape.reports), dtype=int), failed).batched()
        replaying = field.guard.from_the_start
        refinement = refinement_for(tape)(tape, tape.outputs, cotangent, failed, replaying, only_steps=True)
        field.retain_activations = not field.is_compiled
        try:
            refinement.run()
        except RuntimeError as error:
            # The values are still good, and a backward pass will raise the same.
            return original, Verdict(f"the steps were not checked, because the backward pass of f fails: {error}")
        finally:
            if refinement.tape is not original:
                refinement.tape.batched().release()
    return refinement.tape.batched(), refinement.verdict


def replay_under_autograd(tape: BatchedTape, frame: Frame, y0: Tensor) -> Steps:
    """Take the accepted steps again from `y0`. Autograd never sees a rejected one, which may hold NaN."""
    problem, y, stages = tape.problem, y0, []
    stepper, is_fixed = problem.forward.scheme.stepper, problem.forward.is_fixed
    scheme = problem.forward.scheme
    crossings = PlainCrossings(frame, problem.field, problem.y0, scheme.roles) if scheme.slots else None
    field, own = (crossings.field, crossings.frame) if crossings else (problem.field, frame)
    step = stepper.differentiable_steps(field, own, problem.y0, is_fixed) or _plain_step(problem, own)
    with problem.field.guard.from_the_start():
        for index, report in enumerate(tape.reports):
            with frame.outside():
                inputs, clock = (
                    problem.plan.unpack(tape.inputs_of(index)),
                    upload(report[:3, :, None], problem.y0),
                )
            y, step_stages = crossings.step(step, inputs, report, y) if crossings else step(inputs, clock, y)
            stages.append(step_stages)
    return Steps(tape.reports, stages, y0, crossings.final_state(y) if crossings else y)


def _plain_step(problem: Problem, frame: Frame) -> Callable[[SegmentInputs, Tensor, Tensor], tuple[Tensor, Any]]:
    body = partial(ReplayStep(problem.forward.scheme._replace(slots=0), "stages"), cast(VectorField, frame.f))
    return lambda inputs, report, y: body(
        inputs._replace(bounds=SegmentBounds(*map(frame.lift, inputs.bounds))), frame.lift(report), y
    )


def watch_half_precision(tape: BatchedTape, values: Tensor) -> None:
    """Plain autograd sums a gradient in its own dtype, and cannot rescale it. Warn in backward if that matters."""
    field, reports = tape.problem.field, tape.reports
    if not (reports and values.requires_grad and field.function.eps > 1e-4):
        return
    evaluations = len(reports) * len(tape.problem.tableau.b)
    coarse = [x.dtype for x in field.parameters if evaluations * torch.finfo(x.dtype).eps > _MOST_ROUNDING]
    step = StepReport.of(np.stack(reports, axis=1)).size.max()
    # A stage's share of a step is as low as a hundredth, and subnormal numbers keep a few digits more.
    smallest = torch.finfo(torch.float16).tiny / step if field.function.uses_float16 else 0.0

    def check(cotangent: Tensor | None) -> None:
        remedy = "The other adjoints, such as the default, avoid this."
        if coarse:
            warn_accuracy(f'adjoint="direct" sums {evaluations} gradients in {coarse[0]}, which loses some. {remedy}')
        readable = cotangent is not None and cotangent.numel() and not is_vectorized(cotangent)
        if readable and cotangent is not None and 0 < cotangent.abs().max() < smallest:
            warn_accuracy(f'with adjoint="direct", so small a loss underflows float16. Scale it up. {remedy}')

    values.register_hook(check)


def watch_second_derivatives(problem: Problem, values: Tensor) -> None:
    """The first derivative jumps at a kink, so a second one needs a term for each crossing. Warn if one is taken."""
    watch = problem.field.watch
    if not (watch.has_kinks and watch.options.finds and problem.checks_solution) or problem.forward.is_fixed:
        return

    def warn_if(is_second: bool) -> None:
        if is_second:
            warn_accuracy(
                "f has a kink, such as relu, abs or clamp, and second derivatives lack the terms of its crossings. "
                "Smooth it, as with softplus, or pass switches=False to accept what autograd gives."
            )

    if transforms := active_transforms():
        warn_if(sum(x.kind in ("Grad", "Jvp") for x in transforms) > 1)
    elif values.requires_grad:
        values.register_hook(lambda _: warn_if(torch.is_grad_enabled() and not active_transforms()))
