"""Explaining an `f` that does not take the arguments that the solver gives it."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from odeadjoint.core.split import Split


def blame_signature(f: Callable[..., Any], args: tuple[Any, ...], error: TypeError, name: str = "f") -> None:
    """Raise a clearer error than this one if `f` is at fault. Reading a signature is too slow for every solve."""
    if isinstance(f, Split):
        blame_signature(f.stiff, args, error, "stiff")
        blame_signature(f.nonstiff, args, error, "nonstiff")
    if not _is_refused(f, 2 + len(args), error):
        return
    call, advice = "f(t, y)", "If it is a network of the state alone, pass `lambda t, y: net(y)`."
    if args:
        call, advice = f"f(t, y, *args) with {len(args)} in args", "It must take t, y and each of args."
    elif _is_refused(f, 1, error) and not inspect.isbuiltin(f):
        advice = "It must take t and y. Pass any further arguments as args, or close over them."
    raise TypeError(f"{name} is called as {call}, which this {type(f).__name__} does not accept. {advice}") from error


def _is_refused(f: Callable[..., Any], count: int, error: TypeError) -> bool:
    """Whether `f` cannot be called with so many arguments."""
    try:
        inspect.signature(f.forward if isinstance(f, nn.Module) else f, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return True
    except ValueError:  # a builtin, such as `torch.sin`, has no signature
        return "positional argument" in str(error)
    return False
