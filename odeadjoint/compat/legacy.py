"""Delegation to torchdiffeq and torchsde, for the methods that only they implement."""

import importlib
from typing import Any

from odeadjoint.api.exporting.refusals import refuse
from odeadjoint.core.torch_private import is_exporting

METHODS = ("explicit_adams", "implicit_adams", "fixed_adams", "scipy_solver")
_OUR_OPTIONS = ("engine", "checkpoints")


def is_needed(*methods: Any) -> bool:
    """Return whether any of `methods` must be run by torchdiffeq."""
    return any(method in METHODS for method in methods)


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call torchdiffeq's function `name`."""
    refuse({"torchdiffeq runs this method, in Python. Use a Runge-Kutta method": is_exporting()})
    try:
        # By a submodule, in case a program has put this package in torchdiffeq's place in `sys.modules`.
        function = getattr(importlib.import_module("torchdiffeq._impl"), name)
    except ImportError as error:
        raise ImportError(
            f"the methods {', '.join(METHODS)} are run by torchdiffeq, which is not installed. "
            "Run: pip install 'odeadjoint[torchdiffeq]', or pip install torchdiffeq"
        ) from error
    return function(*args, **_without_our_options(kwargs))


def torchsde() -> Any:
    try:
        return importlib.import_module("torchsde")
    except ImportError as error:
        raise ImportError(
            "SDEs take their Brownian motion from torchsde, which is not installed. "
            "Run: pip install 'odeadjoint[sde]', or pip install torchsde"
        ) from error


def call_torchsde(name: str, arguments: dict[str, Any]) -> Any:
    torchsde()
    # By a submodule, in case a program has put our functions in the place of its own.
    module = importlib.import_module("torchsde._core." + ("sdeint" if name == "sdeint" else "adjoint"))
    return getattr(module, name)(**_without_our_options(arguments))


def _without_our_options(arguments: dict[str, Any]) -> dict[str, Any]:
    tables = [key for key in ("options", "adjoint_options") if arguments.get(key)]
    return arguments | {key: {x: y for x, y in arguments[key].items() if x not in _OUR_OPTIONS} for key in tables}
