"""The arguments of a solve, and their translation into a `Problem`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.errors import MaxStepsExceeded, warn_accuracy
from odeadjoint.core.field import Field
from odeadjoint.core.host import upload
from odeadjoint.core.timeline import Timeline
from odeadjoint.core.tolerances import make_tolerances
from odeadjoint.engines.selection import select_engine
from odeadjoint.sensitivity.adjoints import Adjoint, Backsolve, Direct, Interpolate
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.solvers.attempt import Scheme


@dataclass(frozen=True)
class Request:
    f: Callable[..., Any]
    y0: Any
    t: Any
    args: tuple[Any, ...]
    scheme: Scheme
    adjoint: Adjoint
    rtol: Any
    atol: Any
    dt: float | None
    stops: Any
    per_sample: bool
    dense: bool
    max_steps: int
    engine: str
    throw: bool
    progress: bool


def pose(request: Request, field: Field, timeline: Timeline, y0: Tensor) -> tuple[Problem, str]:
    """The problem, and the reason for its engine."""
    # A copy, because the caller may change `y0` before the backward pass.
    y0 = y0.detach().clone(memory_format=torch.contiguous_format)
    function = field.function
    make = partial(make_tolerances, layout=function.layout, like=y0, autocast=function.autocast, span=timeline.span)
    tolerances, rtol = make(request.rtol, request.atol)
    own = _own_backward_tolerances(request)
    backward_tolerances, backward_rtol = make(*own) if own else (tolerances, rtol)
    _check_step_count(request, timeline)
    direct = isinstance(request.adjoint, Direct) and field.collecting
    engine, reason = select_engine(request.engine, field, upload(timeline.probe_times, y0), y0, direct)
    if direct:
        # Its second run starts from here: after whatever the first call of `f` set up, such as lazy layers.
        field.sameness.scope.refresh()
    problem = Problem(
        field=field,
        engine=engine,
        timeline=timeline,
        y0=y0,
        scheme=request.scheme,
        adjoint=request.adjoint,
        tolerances=tolerances,
        rtol=rtol,
        backward_tolerances=backward_tolerances,
        backward_rtol=backward_rtol,
        dt=request.dt,
        max_steps=request.max_steps,
        dense=request.dense,
    )
    return problem, reason


def _own_backward_tolerances(request: Request) -> tuple[Any, Any] | None:
    adjoint = request.adjoint
    if not isinstance(adjoint, Interpolate | Backsolve) or (adjoint.rtol is None and adjoint.atol is None):
        return None
    rtol = request.rtol if adjoint.rtol is None else adjoint.rtol
    atol = request.atol if adjoint.atol is None else adjoint.atol
    return rtol, atol


def _check_step_count(request: Request, timeline: Timeline) -> None:
    dt, limit = request.dt, request.max_steps
    if dt is not None and request.throw and (steps := timeline.span.max(initial=0) / dt) > limit + 0.5:
        raise MaxStepsExceeded(f"dt={dt:g} needs {steps:.3g} steps, but max_steps={limit}. Raise one of them.")


def check_time_resolution(problem: Problem) -> None:
    field, timeline, rtol = problem.field, problem.timeline, problem.rtol
    if not field.reads_time:
        return
    dtype = field.time_dtype
    eps = torch.finfo(dtype).eps
    # Half precision is too coarse for any long interval, not only for one that starts late.
    coarseness = timeline.coarseness(eps, unit=1.0 if dtype.itemsize == 2 else None)
    if coarseness > max(10 * rtol, 4 * eps):
        warn_accuracy(
            f"f reads t, which {dtype} resolves only to {coarseness:.0e} of the time scale here. "
            "Shift time so that it stays near zero, or solve in a wider dtype.",
            "time",
        )
