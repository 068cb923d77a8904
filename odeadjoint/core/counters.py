"""Counters of evaluations, such as `self.nfe += 1`. Compiled code does not run `f`, so a solve advances them itself."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor

from odeadjoint.core.closure import ClosureSnapshot, StandIn, Variable, raw_value_of, set_value, value_of

_lock = threading.RLock()  # two threads may solve with one counter


class CounterRead(BaseException):
    """`f` does more with a variable than add a constant to it. No `except Exception` in `f` may hide this."""


class _Tally(StandIn):
    """What a counter holds during a call of `f`. It can only be added to, so `f` cannot depend on the count."""

    def __init__(self, origin: Any, added: float = 0) -> None:
        self.origin, self.added = origin, added

    def __add__(self, other: Any) -> "_Tally":
        return _Tally(self.origin, self.added + other) if type(other) in (int, float) else self._refuse()

    def __sub__(self, other: Any) -> "_Tally":
        return self + -other

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise CounterRead

    __radd__ = __add__
    __eq__ = __ne__ = __bool__ = __hash__ = __repr__ = __format__ = _refuse  # other uses raise a TypeError


class EvaluationCounters:
    """The variables and tensors to which each call of `f` adds a constant, and which it does not read."""

    def __init__(self) -> None:
        self.places: list[tuple[int, str]] = []  # of the variables in a snapshot, by which a later solve finds them
        self.tensors: list[tuple[Tensor, float]] = []  # each with its increment
        self._variables: list[Variable] = []
        self._increments: list[float] = []
        self._advanced = 0  # evaluations that have been added without a call of `f`

    def __bool__(self) -> bool:
        return bool(self._variables or self.tensors)

    def adopt(self, closure: ClosureSnapshot, places: list[tuple[int, str]]) -> None:
        """Take the numbers at these `places` for counters, as a call under `watched` must then confirm."""
        if variables := closure.numbers_at(places):
            self.places, self._variables = self.places + places, self._variables + variables
            closure.ignore(self._variables)

    def forget(self, closure: ClosureSnapshot) -> None:
        self.places, self.tensors, self._variables, self._increments = [], [], [], []
        closure.ignore([])

    @contextmanager
    def watched(self) -> Iterator[None]:
        """The context of one call of `f`, which raises unless the call only adds to the variables, as others did."""
        if not self._variables:
            yield
            return
        with _lock:
            for variable in self._variables:
                set_value(variable, _Tally(value_of(variable)))
            try:
                yield
            finally:
                tallies = [raw_value_of(variable) for variable in self._variables]
                for variable, x in zip(self._variables, tallies, strict=True):
                    set_value(variable, x.origin + x.added if isinstance(x, _Tally) else x)
        increments = [x.added for x in tallies if isinstance(x, _Tally)]
        if len(increments) < len(tallies) or increments != (self._increments or increments):
            raise CounterRead
        self._increments = increments

    def advance_to(self, evaluations: int) -> None:
        """Bring the counters up to date, after so many `evaluations` in all have been made without calling `f`."""
        count, self._advanced = evaluations - self._advanced, evaluations
        with _lock:
            for variable, increment in zip(self._variables, self._increments, strict=False):
                if type(value := value_of(variable)) in (int, float):
                    set_value(variable, value + count * increment)
        for tensor, increment in self.tensors:
            tensor.detach().add_(count * increment)
