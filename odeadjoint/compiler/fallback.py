"""Remembering what this machine cannot do, so that only the first solve pays for finding out."""

import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar, TypeVarTuple

from odeadjoint.compiler.tracing.field_trace import CannotCompile

A = TypeVarTuple("A")
R = TypeVar("R")

_reasons: dict[Hashable, str] = {}


class Remembered(Generic[*A, R]):
    """`functools.cache`, which also raises a `CannotCompile` again without another call."""

    def __init__(self, function: Callable[[*A], R]) -> None:
        self._cached = functools.cache(function)

    def __call__(self, *args: *A) -> R:
        self.raise_if_refused(*args)
        try:
            return self._cached(*args)  # type: ignore[arg-type]
        except CannotCompile as refusal:
            _reasons[self, args] = str(refusal)
            raise

    def raise_if_refused(self, *args: *A) -> None:
        if _reasons and (reason := _reasons.get((self, args))):
            raise CannotCompile(reason)


def forget_refusals() -> None:
    _reasons.clear()
