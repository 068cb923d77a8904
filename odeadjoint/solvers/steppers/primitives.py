"""Functions that a stepper calls like any other, and that the per-row compiler replaces by its own."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, TypeVar, cast

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Carry = TypeVar("Carry", bound=tuple[Tensor, ...])

_replacements: ContextVar[Mapping[Any, Callable[..., Any]]] = ContextVar("primitives", default=MappingProxyType({}))


def primitive(function: Function) -> Function:
    """Decorate a function so that `replaced` can stand in for it."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return _replacements.get().get(call, function)(*args)

    return cast(Function, call)


@contextmanager
def replaced(functions: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Within the context, each primitive that is a key of `functions` calls its value."""
    token = _replacements.set(functions)
    try:
        yield
    finally:
        _replacements.reset(token)


@primitive
def repeat(body: Callable[[Carry], Carry], carry: Carry, most: int, skips: Callable[[Tensor], bool], /) -> Carry:
    """Apply `body` to a named tuple of tensors `most` times, or until all rows are done.

    `carry[0]` says which rows are done, and `body` must not change their results. `skips` is the field's method. The
    eager engine stops early, a graph holds every iteration, and a fused kernel has a loop.
    """
    for _ in range(most):
        if skips(carry[0]):
            break
        carry = body(carry)
    return carry
