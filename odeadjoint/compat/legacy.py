"""The methods that are left to torchdiffeq itself."""

import importlib
from typing import Any

METHODS = ("explicit_adams", "implicit_adams", "fixed_adams", "scipy_solver")


def is_needed(*methods: Any) -> bool:
    return any(method in METHODS for method in methods)


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    try:
        # By a submodule, in case a program has put this package in torchdiffeq's place in `sys.modules`.
        function = getattr(importlib.import_module("torchdiffeq._impl"), name)
    except ImportError as error:
        raise ImportError(
            f"the methods {', '.join(METHODS)} are run by torchdiffeq, which is not installed. "
            "Run: pip install 'odeadjoint[torchdiffeq]', or pip install torchdiffeq"
        ) from error
    for key in ("options", "adjoint_options"):
        if kwargs.get(key):
            kwargs[key] = {option: value for option, value in kwargs[key].items() if option != "engine"}
    return function(*args, **kwargs)
