"""The list of checks, and the engines that each applies to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from odeadjoint.checking import problems
from odeadjoint.plans import selection

ENGINES = ("eager", "graph", "fused")
_EAGER, _UNFUSED = ENGINES[:1], ENGINES[:2]
_ENGINES_BY_ADJOINT = {"checkpoint": ENGINES, "interpolate": _UNFUSED, "backsolve": _UNFUSED, "direct": _EAGER}


@dataclass(frozen=True)
class Case:
    """A problem with options of `solve`. `dtype` is the dtype of its real tensors."""

    name: str
    problem: problems.ExactProblem
    engines: tuple[str, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32


CASES = (
    *[
        Case(f"{adjoint}, shared steps", problems.GOMPERTZ, engines, {"adjoint": adjoint})
        for adjoint, engines in _ENGINES_BY_ADJOINT.items()
    ],
    *[
        Case(f"{adjoint}, per sample", problems.GOMPERTZ_BY_ROW, engines, {"adjoint": adjoint, "per_sample": True})
        for adjoint, engines in _ENGINES_BY_ADJOINT.items()
    ],
    Case("fixed steps", problems.GOMPERTZ, ENGINES, {"method": "rk4", "dt": 1 / 32}),
    Case("float64", problems.GOMPERTZ_BY_ROW, ("eager", "fused"), {"per_sample": True}, torch.float64),
    Case("complex", problems.SPIRAL, _UNFUSED),
    Case("event", problems.THRESHOLD, _UNFUSED),
    Case("stiff", problems.STIFF, ENGINES),
    Case("odeint", problems.ODEINT, _EAGER),
    Case("odeint_adjoint", problems.ODEINT_ADJOINT, _EAGER),
)


def cases_for(device: torch.device, engine: str) -> list[Case]:
    """The cases that `engine` must pass. Only CPUs and CUDA devices are known to have float64."""
    has_float64 = device.type in ("cpu", "cuda")
    cases = [case for case in CASES if engine in case.engines and (has_float64 or case.dtype != torch.float64)]
    takes_long_to_compile = engine == "graph" and device.type == "cpu" and not selection.has_graphs(device)
    return cases[:1] if takes_long_to_compile else cases
