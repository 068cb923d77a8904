"""What a solve can report: a status per row, exceptions and a warning."""

import difflib
import enum
import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class Status(enum.IntEnum):
    """How a solve, or one row of a per-sample solve, ended."""

    SUCCESS = 0
    NOT_FINITE = 1
    STEP_UNDERFLOW = 2
    MAX_STEPS = 3
    STIFF = 4
    TAPE_FULL = 5  # with `INVALID_TIMES`, only from a plan that may not wait for the device
    INVALID_TIMES = 6
    SLIDING = 7
    ENDLESS_EVENTS = 8


class SolveError(RuntimeError):
    """A solve, or its backward pass, could not be completed."""


class NotFinite(SolveError):
    """The state or its derivative is NaN or infinite."""


class StepSizeUnderflow(SolveError):
    """No step that the clock can represent meets the tolerance."""


class MaxStepsExceeded(SolveError):
    """The solve needs more than `max_steps` attempts."""


class StiffProblem(MaxStepsExceeded):
    """Stability, not accuracy, keeps the steps too small to finish."""


class SlidingState(MaxStepsExceeded):
    """Both sides of a switch drive the state back onto it, so it would cross without end."""


class EndlessEvents(MaxStepsExceeded):
    """Events with a reset follow each other ever faster, as the bounces of a ball that comes to rest do."""


class FieldChanged(SolveError):
    """The backward pass cannot see the `f` that the forward pass saw."""


class AccuracyWarning(UserWarning):
    """The result may be less accurate than the tolerances ask."""

    _kind = "accuracy"


class PerformanceWarning(UserWarning):
    """A solve that repeats stays eager, because of something in `f` that can be rewritten."""


def warn_accuracy(message: str, kind: str = "accuracy") -> None:
    """Issue an `AccuracyWarning`. The audit files it under `kind`."""
    warning = AccuracyWarning(message)
    warning._kind = kind
    warn_caller(warning)


def warn_caller(warning: Warning) -> None:
    """Issue a warning that points at the caller's own line."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("odeadjoint", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def unknown_name(kind: str, name: str, choices: Iterable[str]) -> ValueError:
    """An error that suggests the nearest valid name."""
    choices = list(choices)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ValueError(f"unknown {kind} {name!r}.{hint} Choose one of {', '.join(choices)}.")


def a_type(value: object) -> str:
    """The name of the value's type with its article, as in "an int"."""
    name = type(value).__name__
    return f"an {name}" if name.lower().startswith(("a", "e", "i", "o", "nd")) else f"a {name}"
