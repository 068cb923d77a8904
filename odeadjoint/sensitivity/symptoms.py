"""Cheap signs that the steps of a solve may be too coarse for its gradient. Reading them waits for the device once."""

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.host import Array, upload
from odeadjoint.core.torch_private import largest_magnitudes
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.tapes import Tape

AT_REST = "the state is at rest"

_STRAIN_SLACK = 1.8  # ordinary networks reach 1.3 times the resolved strain
_STILL = 10.0  # tolerances within which a state has not moved
_FEW_STEPS = 16  # exact steps grow so fast that there are no more
_DORMANT = 1e-3  # a parameter below this may hardly show in the solution


def resolved_strain(problem: Problem) -> float:
    """The step size times the rate, for a mode that the step size controller can see."""
    tableau = problem.tableau
    return (problem.rtol / tableau._error_constant) ** (1 / tableau._error_power)


def find_symptom(tape: Tape, strain: Tensor, gradients: list[Tensor], failed: Array) -> str:
    """A reason to doubt the gradient, or nothing."""
    problem = tape.problem
    parameters = [x for x in problem.field.parameters if x.numel() and x.layout == torch.strided]
    measured = [*(x.detach() for x in parameters), *(x for x in gradients if x.numel() and x.layout == torch.strided)]
    signs = [*strain.flatten(), _least_motion(tape, failed), *largest_magnitudes(measured)]
    if may_hide_fast_terms(tape):  # which a single zero can do
        signs += [_smallest_component(tape), *(x.detach().abs().amin() for x in parameters)]
    numbers = torch.stack([x.to(strain) for x in signs]).numpy(force=True)
    sums, (motion,), largest, found, smallest = np.split(
        numbers, strain.numel() + np.array([0, 1, 1 + len(parameters), 1 + len(measured)])
    )
    if not np.isfinite(found).all():
        return "a first sweep was not finite"
    if motion <= _STILL:
        return AT_REST
    if not tape.mean_strain(*sums.tolist()) <= _STRAIN_SLACK * resolved_strain(problem):
        return "the gradient changes faster than the solution"
    for index, parameter in enumerate(parameters):
        if largest[index] <= _DORMANT or (len(smallest) and smallest[1 + index] == 0):
            return f"{problem.field.sameness.name_of(parameter)} is at or near zero"
    return "a part of the state rests at zero" if len(smallest) and smallest[0] <= 1 else ""


def may_hide_fast_terms(tape: Tape) -> bool:
    """Whether a term that is multiplied by zero could vary much within a step.

    One that depends on `y` alone moves only as fast as the state does, which the steps follow unless they are exact.
    """
    return tape.problem.field.reads_time or (tape.step_count <= _FEW_STEPS and tape.has_exact_step())


def is_at_rest(tape: Tape, failed: Array) -> bool:
    with torch.no_grad():
        return tape.can_be_refined(failed) and bool(_least_motion(tape, failed) <= _STILL)


def _least_motion(tape: Tape, failed: Array) -> Tensor:
    """How far the row that moved least has moved, in tolerances."""
    problem = tape.problem
    (rtol, atol), y0 = problem.tolerances, problem.y0
    motion = torch.linalg.vector_norm((tape.final_state - y0) / torch.addcmul(atol, rtol, y0.abs()), dim=1)
    if (idle := failed | (problem.timeline.columns.span == 0)).any():
        motion = motion.masked_fill(upload(idle, y0), torch.inf)
    return motion.amin()


def _smallest_component(tape: Tape) -> Tensor:
    """The least that any component measures at both ends, in absolute tolerances."""
    problem = tape.problem
    ends = problem.y0.abs() + tape.final_state.abs()
    return (ends / problem.tolerances.atol).nan_to_num(nan=torch.inf).amin() * problem.y0.shape[1] ** 0.5
