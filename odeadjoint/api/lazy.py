"""The result of a solve that has not been waited for. Each number is read from the device when it is asked for.

Nothing is cached, so after a replay of a captured graph the numbers are those of the replay.
"""

from dataclasses import fields
from typing import Any

from torch import Tensor

from odeadjoint.api.feedback import Feedback
from odeadjoint.api.passes import Launch
from odeadjoint.api.solution import Solution, Stats
from odeadjoint.core.errors import Status
from odeadjoint.solvers.tape import Counters


class _ReadOnDemand:
    """A dataclass whose missing fields come from `_read`. A copy or a pickle is the plain class, with all of them."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self.__dataclass_fields__:
            raise AttributeError(f"{type(self).__bases__[1].__name__!r} object has no attribute {name!r}")
        return self._read(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__bases__[1], tuple(getattr(self, x.name) for x in fields(self))  # type: ignore[arg-type]


class LazyStats(_ReadOnDemand, Stats):
    def __init__(
        self, launch: Launch, per_sample: bool, engine: str, reason: str, note: str, feedback: Feedback
    ) -> None:
        self.engine, self.engine_reason, self._note, self._feedback = engine, reason, note, feedback
        self._summary, self._rows, self._per_sample = launch.summary, launch.rows, per_sample
        self._forward, self._backward = launch.evaluations, list[tuple[int, int]]()
        self._estimate: tuple[Tensor, float] | None = None

    @property
    def gradient_note(self) -> str:  # type: ignore[override]
        is_unchecked = bool(self._backward) and self._estimate is None
        return "; ".join(
            filter(None, [self._note, *self._feedback.read(self._summary, self._estimate, is_unchecked)[1]])
        )

    @property
    def gradient_error(self) -> float | None:  # type: ignore[override]
        return self._estimate and float(self._estimate[0])

    def _note_backward(self, estimate: tuple[Tensor, float] | None, evaluations: tuple[int, int]) -> None:
        self._estimate = estimate
        self._backward.append(evaluations)

    def _read(self, name: str) -> Any:
        if name in Counters._fields:
            row = self._rows[Counters._fields.index(name)]
            return row if self._per_sample else int(row)
        most = self._feedback.read(self._summary)[0]
        if name == "f_evals":
            return self._forward[0] + self._forward[1] * most.attempts + most.evaluations
        return sum(fixed + per_step * most.steps for fixed, per_step in self._backward)


class LazySolution(_ReadOnDemand, Solution):
    @staticmethod
    def of(ts: Tensor, ys: Any, stats: LazyStats, parameters: tuple[Tensor, ...]) -> Solution:
        solution = object.__new__(LazySolution)
        vars(solution).update(ts=ts, ys=ys, stats=stats, _interpolate=None, _parameters=parameters)
        return solution

    def _read(self, name: str) -> Any:
        status = self.stats._read("status")  # type: ignore[attr-defined]
        return status == 0 if name == "success" else Status(status) if isinstance(status, int) else status
