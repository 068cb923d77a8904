"""The same problem in float64 on the CPU, against which gradients are measured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.options import read_event
from odeadjoint.auditing.libraries import Library, Odeadjoint
from odeadjoint.auditing.named_devices import OnTheCpu
from odeadjoint.auditing.problem import Problem, leaves_of
from odeadjoint.auditing.sde_library import SdeLibrary
from odeadjoint.auditing.trial import Trial, timed
from odeadjoint.core.host import Array
from odeadjoint.core.scope import Scope
from odeadjoint.core.tolerances import PRECISION
from odeadjoint.core.trees import map_tensors
from odeadjoint.solvers.methods import STIFF_METHOD

_NARROWING = {"float": "double", "half": "double", "bfloat16": "double", "cfloat": "cdouble"}
_MARGIN, _STIFF_MARGIN = 1e-3, 1e-2  # of the reference's tolerances below the problem's
_MOST_STEPS = 20_000
_NEGLIGIBLE = 1e-4  # a part of the gradient that is this much smaller than the other is measured on the other's scale


class _InDouble(OnTheCpu):
    """Widens each operand as it is used, so that the user's own tensors stay as they are."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        writes = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        args = (*args[:writes], *map(_in_double, args[writes:]))
        kwargs = {key: x if key == "out" else _in_double(x) for key, x in (kwargs or {}).items()}
        func = getattr(Tensor, _NARROWING[name]) if name in _NARROWING else func
        return super().__torch_function__(func, types, args, kwargs)


def _in_double(x: Any) -> Any:
    if isinstance(x, Tensor):
        # Under `torch.func` even a cast that changes nothing gives another tensor, which autograd would not know.
        return x if x.is_cpu and x.dtype == _in_double(x.dtype) else x.cpu().to(_in_double(x.dtype))
    if isinstance(x, torch.dtype):
        return torch.complex128 if x.is_complex else torch.float64 if x.is_floating_point else x
    return type(x)(map(_in_double, x)) if type(x) in (list, tuple) else x


@contextmanager
def _double_precision() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _InDouble():  # type: ignore[no-untyped-call]
            yield
    finally:
        torch.set_default_dtype(default)


def reference_trial(library: Library, problem: Problem, parameters: list[Tensor]) -> Trial:
    library, adjoint = (library, "sdeint") if isinstance(library, SdeLibrary) else (Odeadjoint(), "checkpoint")
    tight = library.for_reference(problem) if isinstance(library, SdeLibrary) else _tightened(problem)
    exact = replace(tight.under(_double_precision), y0=map_tensors(_in_double, problem.y0))
    scope = Scope(problem.f, problem.args)
    try:
        if not isinstance(library, SdeLibrary):
            _require_same_slope(problem, exact)
        return timed(library, exact, adjoint, parameters, repeats=False)
    except Exception as error:
        return Trial(error=error)
    finally:
        scope.rewind()  # whatever `f` stores would otherwise stay in float64


def _tightened(problem: Problem) -> Problem:
    """It keeps only the options that define the problem, and none of those that say how to solve it."""
    options = {name: problem.options[name] for name in ("stops", "per_sample", "throw") if name in problem.options}
    if event := read_event(problem.options.get("event")):
        options["event"] = replace(event, function=_double_precision()(event.function))
    defaults = PRECISION[max((x.dtype.to_real() for x in leaves_of(problem.y0)), key=lambda x: x.itemsize)]
    given = {name: x for name, x in problem.options.items() if isinstance(x, float) and x > 0}
    rtol = max(given.get("rtol", defaults.rtol), defaults.smallest_rtol)
    options["rtol"] = min(max(rtol * _MARGIN, 1e-13), 1e-8)
    options["atol"] = min(given.get("atol", defaults.atol) * _MARGIN, 1e-10)
    options["max_steps"] = _MOST_STEPS
    if problem.options.get("method") == STIFF_METHOD:  # which no explicit one can stand in for
        options |= {"method": STIFF_METHOD, "rtol": max(rtol * _STIFF_MARGIN, 1e-11)}
    return replace(problem, options=options)


def _require_same_slope(problem: Problem, exact: Problem) -> None:
    slopes = []
    for version in (problem, exact):
        field, times, y0 = version.start()
        slopes.append(field(times[0], y0).numpy(force=True))
    if np.linalg.norm(slopes[0] - slopes[1]) > 0.05 * (np.linalg.norm(slopes[1]) + float(y0.norm())):
        raise ValueError("widened to float64, f returns something else")


def gradient_error(found: list[Array], expected: list[Array]) -> float | None:
    """The larger relative error of the two parts of a gradient, or None if the reference is zero or not finite."""
    norm: Callable[[Array], Any] = np.linalg.norm
    largest = np.max([norm(x) for x in expected])
    if not 0 < largest < np.inf:
        return None
    pairs = zip(found, expected, strict=True)
    return float(np.max([norm(a - b) / max(norm(b), _NEGLIGIBLE * largest) for a, b in pairs]))
