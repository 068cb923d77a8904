"""Sizes beyond which an input is taken for a mistake, and refused before it costs time or memory."""

from collections.abc import Sized
from typing import Any

from odeadjoint.core.errors import MaxStepsExceeded

MOST_TIMES = 20_000_000  # outputs, stops, or steps of a drop-in function's grid
MOST_DEPTH = 100  # of nested tuples, lists and dicts


def check_length(times: Any, name: str) -> None:
    if isinstance(times, Sized) and getattr(times, "ndim", None) != 0 and len(times) > MOST_TIMES:
        raise ValueError(f"{name} has {len(times):,} times, of at most {MOST_TIMES:,}. Solve the interval in parts.")


def check_step_size(size: float, span: float, name: str, most: int = MOST_TIMES) -> None:
    if span / size > most:
        raise MaxStepsExceeded(f"{name}={size:g} needs {span / size:.3g} steps, of at most {most:,}. Raise it.")


def check_depth(depth: int, name: str) -> None:
    if depth > MOST_DEPTH:
        raise ValueError(f"{name} contains itself, or is nested more than {MOST_DEPTH} deep")
