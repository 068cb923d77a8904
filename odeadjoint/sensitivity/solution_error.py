"""Checking a solution against a tighter one, where step control is known to miss errors.

Shared steps miss that of one hard row. A step across a kink errs by far more than its embedded estimate shows, and a
loss passes that error on to its derivative, where no estimate of the gradient's error can see it.
"""

import torch

from odeadjoint.core.host import Array, where_rows
from odeadjoint.sensitivity.error_indicators import Signs
from odeadjoint.sensitivity.finer_steps import TIGHTER, Level, has_few_kinks, retake
from odeadjoint.sensitivity.rows import compare_rows, component_errors
from odeadjoint.sensitivity.schedule import schedule_of
from odeadjoint.sensitivity.tape import Tape

TIGHTENED = Level(TIGHTER)
_ACCEPTABLE = 30.0  # tolerances


def is_suspect(tape: Tape) -> bool:
    problem = tape.problem
    if tape.is_lopsided:
        return True
    is_trained = problem.field.collecting and problem.plan.differentiable and problem.checks_steps
    return has_few_kinks(problem) and is_trained and problem.checks_solution and bool(tape.outcomes.rejected.any())


@torch.no_grad()
def needs_tightening(tape: Tape, failed: Array) -> bool:
    """Whether a suspect solve is too far off. That is checked as often as a gradient's error would be."""
    problem, field, signs = tape.problem, tape.problem.field, Signs(tape.step_count, 0.0, [], True, False, [])
    schedule = schedule_of(problem, (field.function.site, "solution"))
    if not schedule.is_due(signs, field.parameters):
        schedule.skip()
        return schedule.level is not None
    with field.guard.from_the_start():
        finer = retake(tape, TIGHTENED, failed, 4 * problem.forward.max_steps, keeps_steps=False)
    if finer.fails_beyond(failed):
        return False
    values, better = (where_rows(~failed, x, 0.0) for x in (tape.values, finer.values))
    if tape.is_lopsided:
        error = compare_rows(problem, values, better)
    else:
        error = float(component_errors(problem, values, better).max())
    if error > _ACCEPTABLE:
        schedule.note(signs, problem, TIGHTER * _ACCEPTABLE / error, TIGHTENED)
        return True
    schedule.note(signs, problem, _ACCEPTABLE / max(error, 1.0))
    return False
