"""Taking a solve again on finer steps. Tolerances and the longest step are data, so no engine compiles anew."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from odeadjoint.core.errors import FieldChanged
from odeadjoint.core.host import Array
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.adjoints import DEFAULT_CHECKPOINTS
from odeadjoint.sensitivity.interfaces import Plan, Storage
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.tape import Tape

SHORTER = 2.2  # from one level to the next. A whole number would alias a fast forcing alike.
_MANY = 64  # entries of a state
_WIDEST_GAP = 0.036  # between two stages of finer steps, as a share of the interval. Tsit5 needs 16 steps.
TIGHTER = 32.0  # which halves the steps of a fifth-order method


class Level(NamedTuple):
    """Finer steps. Tighter tolerances shorten them where `f` has kinks, and a bound where it hides something."""

    tightening: float = 1.0
    step_share: float = 1.0  # of the interval
    holds_kinks: bool = False  # whether steps end at them, as they do at switches

    def finer(self, problem: Problem, step_share: float, excess: float = 1.0) -> "Level":
        """The next level, with this bound on steps. `excess` is the factor by which the error should fall."""
        if self.is_rough(problem):
            least = TIGHTER if has_few_kinks(problem) else TIGHTER / 4
            gain = min(max(excess**2, least), TIGHTER**2)
        else:
            gain = min(2.0**problem.tableau._error_power, TIGHTER)
        return Level(min(self.tightening * gain, self._most_tightening(problem)), step_share, self.holds_kinks)

    def is_spent(self, problem: Problem) -> bool:
        """Whether the steps across kinks can get no shorter, so that further levels err as much, only differently."""
        return self.is_rough(problem) and self.tightening >= self._most_tightening(problem)

    def is_rough(self, problem: Problem) -> bool:
        """Whether steps cross kinks, so that the error falls only with the root of the tolerance."""
        return problem.field.watch.has_kinks and not self.holds_kinks

    def _most_tightening(self, problem: Problem) -> float:
        """Beyond it, step control sees rounding. That shortens all steps, which only a kink makes worth while."""
        roundings = problem.rtol / problem.tightening / problem.field.function.eps
        return max((30 if self.is_rough(problem) else 4) * roundings, 1.0)

    def applied(self, problem: Problem) -> Problem:
        rtol, atol = (x / self.tightening for x in problem.tolerances)
        tolerances = Tolerances(rtol, atol.clamp(min=torch.finfo(atol.dtype).tiny))
        scheme = problem.forward.scheme
        stepping = problem.forward._replace(
            scheme=scheme._replace(slots=problem.field.watch.slots) if self.holds_kinks else scheme
        )
        problem = replace(problem, tolerances=tolerances, tightening=problem.tightening * self.tightening)
        return replace(problem, step_share=self.step_share, forward=stepping)


def has_few_kinks(problem: Problem) -> bool:
    """Whether `f` has kinks, and the state is too small for their errors to average out."""
    return problem.field.watch.has_kinks and problem.y0.numel() < _MANY


def revealing_share(problem: Problem) -> float:
    """A share of the interval for steps whose stages lie too close for most terms to hide between them."""
    return _WIDEST_GAP / float(np.diff(np.clip(sorted([*problem.tableau.c, 1.0]), 0, 1)).max())


def retake_with_kinks_held(tape: Tape, level: Level, failed: Array, max_steps: int) -> Tape | None:
    """`retake` on steps that end at the kinks of `f`, if it has few. No trace holds them, so this runs eagerly."""
    problem, plan = tape.problem, tape.problem.plan.eager()
    if plan is None:
        return None
    field, t = problem.field, problem.timeline.probe_times(problem.y0)[0]
    with suppress(FieldChanged), nullcontext() if plan is problem.plan else plan.reevaluating():
        if field.watch.hold_kinks(field, t, problem.y0):
            return retake(tape, level, failed, max_steps, plan=plan)
    return None


def retake(
    tape: Tape, level: Level, failed: Array, max_steps: int, keeps_steps: bool = True, plan: Plan | None = None
) -> Tape:
    """The solve of `tape` at another `level`, as far as it went. The `failed` rows stay at the start."""
    problem = replace(level.applied(tape.problem), plan=plan or tape.problem.plan)
    finer = solve_again(problem, failed, max_steps, _storage(tape, level) if keeps_steps else Storage("nothing"))
    finer.stand_in_for(tape)
    return finer


def solve_again(problem: Problem, idle: Array, max_steps: int, storage: Storage) -> Tape:
    """The steps of `problem` alone, without its event, dense output or observer. The `idle` rows stay at the start."""
    timeline = problem.timeline
    if idle.any() or problem.searched_event:
        timeline = timeline.cut(np.where(idle, timeline.segments[0].start, timeline.end))
    stepping = problem.forward._replace(observer=None, patience=None, max_steps=max_steps)
    plain: dict[str, Any] = {"event": None, "dense": False, "needs_dense_rates": False, "checks_solution": False}
    return problem.plan.forward(replace(problem, timeline=timeline, forward=stepping, own_storage=storage, **plain))


def _storage(tape: Tape, level: Level) -> Storage:
    """Activations are kept only while they are too few to add to the peak of memory."""
    problem, steps = tape.problem, max(4 * tape.step_count, 1 / level.step_share)
    count, room = problem.adjoint.checkpoints, memory.allowance(problem.y0.device)
    if count is None and steps * tape.step_bytes <= room and not problem.field.is_compiled:
        return Storage("activations")
    return Storage("states", count or max(DEFAULT_CHECKPOINTS, room // problem.state_bytes))
