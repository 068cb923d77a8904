"""Decorators for the API boundary, where control passes from the user's program to the solver."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from odeadjoint.core.interrupts import interrupts_deferred
from odeadjoint.core.torch_private import break_graph

P = ParamSpec("P")
R = TypeVar("R")

_NOT_TRACED = (
    "Dynamo cannot trace an ODE solve. Under torch.compile(fullgraph=True), call a plan that odeadjoint.prepare made "
    "beforehand. Under torch.export, pass strict=False."
)


def api_boundary(function: Callable[P, R]) -> Callable[P, R]:
    """Wrap an entry point to defer Ctrl-C, leave inference mode and bar `torch.compile`, which cannot trace it."""

    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        with interrupts_deferred():
            if torch.is_inference_mode_enabled():
                # Cached constants and graph buffers outlive this call, so they must be ordinary tensors.
                with torch.inference_mode(False), torch.no_grad():
                    return function(*args, **kwargs)
            return function(*args, **kwargs)

    return functools.wraps(function)(uncompiled(guarded))


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler if nobody else has."""

    disabled: list[Callable[P, R]] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():
            break_graph(_NOT_TRACED)
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*args, **kwargs)

    return call
