"""When to estimate a gradient's error: on a problem's first solves, and then ever more rarely."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from odeadjoint.sensitivity.error_indicators import Signs
from odeadjoint.sensitivity.problem import Problem

_MOST_PROBLEMS = 256
# Solves that pass unchecked after each check in a row. With kinks, the error varies much from solve to solve.
_WAITS, _WAITS_WITH_KINKS = (0, 128, 512), (0, 4, 32)
_SHARE_AT_TARGET = 0.75  # of a wait. It grows with the square of the margin.
USUAL_PACE = 1.8  # ordinary networks reach 1.3
_SLACK = 1.3  # by which steps and pace may differ from those of a checked solve
_SHRINKAGE, _SLACK_FOR_NEW_TENSORS = 2.0, 0.1  # the same for parameters


class Schedule:
    """The checks of one problem. A solve is checked at once if its `Signs` are unlike those of all checked ones."""

    def __init__(self) -> None:
        self.level: Any = None  # the finer steps that the last check found necessary, if any
        self._checks = self._wait = 0
        self._checked: list[Signs] = []
        self._leaves: list[weakref.ref[Tensor]] = []

    def is_due(self, signs: Signs | None, parameters: list[Tensor]) -> bool:
        return self._wait <= 0 or (signs is not None and not self._is_familiar(signs, parameters))

    def skip(self) -> None:
        self._wait -= 1

    def note(self, signs: Signs | None, problem: Problem, margin: float, level: Any = None) -> None:
        """Note a check. `margin` is the target over the estimate, or below one if the next solve needs a check too."""
        leaves = [x for x in problem.field.parameters if x.is_leaf]
        if (level is None) != (self.level is None) or any(isinstance(x, nn.Parameter) for x in self._unseen(leaves)):
            self._checks, self._checked = 0, []
        self.space_out(margin, problem.field.watch.has_kinks)
        self.level, self._leaves = level, list(map(weakref.ref, leaves))
        if signs and margin >= 1:
            self._checked = [*self._checked[-63:], signs]

    def space_out(self, margin: float, has_kinks: bool) -> None:
        """Wait the longer, the more checks have passed and the further inside the target the last one was."""
        waits = _WAITS_WITH_KINKS if has_kinks else _WAITS
        share = min(_SHARE_AT_TARGET * min(margin, 2) ** 2, 1) if margin >= 1 else 0
        self._wait = int(waits[min(self._checks, len(waits) - 1)] * share)
        self._checks += 1

    def _is_familiar(self, signs: Signs, parameters: list[Tensor]) -> bool:
        unseen = self._unseen([x for x in parameters if x.is_leaf])
        if unseen and (signs.is_at_rest or any(isinstance(x, nn.Parameter) for x in unseen)):
            return False
        return any(_are_alike(signs, x, bool(unseen)) for x in reversed(self._checked))

    def _unseen(self, leaves: list[Tensor]) -> list[Tensor]:
        known = {id(ref()) for ref in self._leaves}
        return [x for x in leaves if id(x) not in known]


def _are_alike(now: Signs, checked: Signs, has_new_tensors: bool) -> bool:
    if now[3:] != checked[3:] or len(now.magnitudes) != len(checked.magnitudes):
        return False
    if not (
        checked.steps / _SLACK - 1 <= now.steps <= checked.steps * _SLACK + 1
        and now.pace <= max(USUAL_PACE, checked.pace * _SLACK)
    ):
        return False
    pairs = zip(now.magnitudes, checked.magnitudes, strict=True)
    if has_new_tensors:
        return all(abs(a - b) <= _SLACK_FOR_NEW_TENSORS * b for a, b in pairs)
    return all(a * _SHRINKAGE >= b for a, b in pairs)  # a smaller factor can hide a term from the steps


_schedules: OrderedDict[Hashable, Schedule] = OrderedDict()
_lock = threading.Lock()


def schedule_of(problem: Problem, site: Hashable) -> Schedule:
    """That of the solves from one call `site` with these options, whatever their shapes, times and engine."""
    adjoint, layout = problem.adjoint, problem.field.function.layout
    key = (
        site,
        problem.forward.scheme.stepper,
        problem.forward.scheme.control,
        problem.rtol,
        adjoint.gradient_rtol,
        adjoint.name,
        layout.per_sample,
        layout.dtype,
    )
    with _lock:
        _schedules[key] = schedule = _schedules.pop(key, None) or Schedule()
        if len(_schedules) > _MOST_PROBLEMS:
            _schedules.popitem(last=False)
    return schedule


def forget_schedules() -> None:
    with _lock:
        _schedules.clear()
