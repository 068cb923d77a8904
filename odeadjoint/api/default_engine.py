"""The engine for calls that name none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from odeadjoint.core.errors import unknown_name

VARIABLE = "ODEADJOINT_ENGINE"
_ENGINES = ("auto", "eager", "graph", "fused")
_chosen: str | None = None
_is_observed = False


class _Unnamed(str):
    """The default of `engine=`. It reads as "auto", which is what it means until a default is set."""


UNNAMED = _Unnamed("auto")


def set_default_engine(name: str | None) -> None:
    """Set the engine for every later call that names none, those of the drop-in functions included.

    None restores the defaults: the environment variable `ODEADJOINT_ENGINE`, or else each function's own.
    """
    global _chosen
    _chosen = None if name is None else _checked(name, "engine")


def read_engine(engine: object, usual: str = "auto") -> str:
    """Return the engine for a call. `usual` is its function's own default."""
    if isinstance(engine, _Unnamed):
        name = _chosen or _checked(os.environ.get(VARIABLE, "").strip() or usual, VARIABLE)
    else:
        name = _checked(engine, "engine")
    return "eager" if name == "auto" and _is_observed else name


@contextmanager
def auto_stays_eager() -> Iterator[None]:
    """The context for a tool that must see every operator of every solve."""
    global _is_observed
    before, _is_observed = _is_observed, True
    try:
        yield
    finally:
        _is_observed = before


def _checked(engine: object, name: str) -> str:
    if not isinstance(engine, str) or engine not in _ENGINES:
        raise unknown_name(name, str(engine), _ENGINES)
    return str(engine)
