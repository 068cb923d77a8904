"""One solve from start to finish: set-up, the forward pass, and the differentiable result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.progress import progress_bar
from odeadjoint.api.solution import Solution, Stats
from odeadjoint.core.errors import MaxStepsExceeded, Status, warn_accuracy
from odeadjoint.core.field import Field
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.host import Array, read_numbers, requires_grad, upload
from odeadjoint.core.layout import Layout
from odeadjoint.core.timeline import make_timeline, read_times
from odeadjoint.core.tolerances import make_tolerances
from odeadjoint.core.torch_private import saved_tensor_hooks_suspended
from odeadjoint.engines.selection import select_engine
from odeadjoint.sensitivity.adjoints import Adjoint, Backsolve, Direct, Interpolate
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.readout import Readout
from odeadjoint.sensitivity.trajectory import Trajectory
from odeadjoint.solvers.attempt import Scheme
from odeadjoint.solvers.diagnosis import Diagnosis
from odeadjoint.solvers.integrator import Integrator


@dataclass(frozen=True)
class Request:
    """The arguments of `solve`."""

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


class Run:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._layout = layout = Layout(request.y0, request.per_sample)
        self._y0 = layout.flatten(layout.split(request.y0, "y0"))
        self._timeline = make_timeline(request.t, request.stops, layout)
        self._shifts = _shifts(request.t, self._y0)
        self._field = Field(request.f, request.args, layout, self._y0.requires_grad or self._shifts is not None)
        self._lost_rows = np.zeros(layout.rows, dtype=bool)

    def solution(self) -> Solution:
        request, layout, field = self._request, self._layout, self._field
        with autocast_off(layout.device):
            if request.per_sample and not request.throw:
                self._replace_lost_rows()
            # An outer `checkpoint` would run the whole solve again for every vector-Jacobian product.
            with torch.no_grad(), saved_tensor_hooks_suspended():
                problem, reason = self._pose()
                trajectory = Trajectory(problem)
                with progress_bar(self._timeline, request.progress) as on_step:
                    values, loop = trajectory.integrate(on_step)
                status = self._final_status(trajectory, loop)
            field.close()
            stats = Stats(self._per_row(loop.accepted), self._per_row(loop.rejected), 0, 0, problem.engine.name, reason)
            start_shift = None if self._shifts is None else self._shifts[0]
            readout = Readout(trajectory, self._y0, start_shift, status != 0, partial(_count_backward, stats))
            ys = layout.unflatten(readout.read(trajectory.outputs, self._shifts, values))
        stats.f_evals = field.usage.slopes + field.usage.linearizations
        ts = request.t if isinstance(request.t, Tensor) else upload(read_numbers(request.t, "t").astype(float), values)
        interpolate = partial(self._interpolate, problem, readout) if request.dense else None
        outcome = self._per_row(status)
        return Solution(
            ts,
            ys,
            outcome == 0,
            Status(outcome) if isinstance(outcome, int) else outcome,
            stats,
            interpolate,
            tuple(field.parameters),
        )

    def _pose(self) -> tuple[Problem, str]:
        request, field, adjoint = self._request, self._field, self._request.adjoint
        # A copy, because the caller may change `y0` before the backward pass.
        y0 = self._y0.detach().clone(memory_format=torch.contiguous_format)
        tolerances, rtol = backward = make_tolerances(
            request.rtol, request.atol, self._layout, y0, field.function.autocast
        )
        if isinstance(adjoint, Interpolate | Backsolve) and (adjoint.rtol is not None or adjoint.atol is not None):
            given = [
                ours if theirs is None else theirs
                for ours, theirs in ((request.rtol, adjoint.rtol), (request.atol, adjoint.atol))
            ]
            backward = make_tolerances(given[0], given[1], self._layout, y0, field.function.autocast)
        self._check_step_count()
        obstacle = (
            'adjoint="direct" needs autograd to see every step'
            if isinstance(adjoint, Direct) and field.collecting
            else None
        )
        engine, reason = select_engine(request.engine, field, self._probe_times(), y0, obstacle)
        self._check_time_resolution(rtol)
        problem = Problem(
            field, engine, self._timeline, y0, request.scheme, adjoint, tolerances, *backward,
            request.dt, request.max_steps, request.dense,
        )  # fmt: skip
        return problem, reason

    def _probe_times(self) -> Tensor:
        return upload(self._timeline.probe_times[:, :, None], self._y0)

    def _check_step_count(self) -> None:
        dt, limit = self._request.dt, self._request.max_steps
        if dt is not None and self._request.throw and (steps := self._timeline.span.max(initial=0) / dt) > limit + 0.5:
            raise MaxStepsExceeded(f"dt={dt:g} needs {steps:.3g} steps, but max_steps={limit}. Raise one of them.")

    def _check_time_resolution(self, rtol: float) -> None:
        dtype = self._field.function.time_dtype
        coarseness = self._timeline.coarseness(torch.finfo(dtype).eps)
        if self._field.reads_time and coarseness > max(10 * rtol, 4 * torch.finfo(dtype).eps):
            warn_accuracy(
                f"f reads t, which {dtype} resolves only to {coarseness:.0e} of this interval. "
                "Shift time so that it starts near zero, or solve in float64."
            )

    def _replace_lost_rows(self) -> None:
        """Solve a healthy row in place of each one that is not finite from the start.

        Its results are still NaN, but its activations cannot reach the gradient that all rows share.
        """
        with torch.no_grad():
            y0 = self._y0.detach()
            healthy = torch.isfinite(y0 + self._field(self._probe_times()[0], y0)).all(dim=1, keepdim=True)
        self._lost_rows = ~healthy.numpy(force=True)[:, 0]
        if self._lost_rows.any():
            self._y0 = self._y0.where(healthy, y0[int(np.argmin(self._lost_rows))])

    def _final_status(self, trajectory: Trajectory, loop: Integrator) -> Array:
        status = loop.status
        if status.any():
            diagnosis = Diagnosis(self._field, self._timeline, trajectory.wreck(loop), self._request.dt is not None)
            if self._request.throw:
                raise diagnosis.error(trajectory.problem.y0, self._request.max_steps)
            status = diagnosis.status
        return np.where(self._lost_rows, int(Status.NOT_FINITE), status)

    def _per_row(self, counts: Array) -> int | Tensor:
        return upload(counts, self._y0) if self._layout.per_sample else int(counts[0])

    def _interpolate(self, problem: Problem, readout: Readout, times: Any) -> Any:
        numbers = read_numbers(times, "times")
        local = self._timeline.locate(read_times(np.atleast_1d(numbers), "times", self._layout))
        with autocast_off(self._layout.device):
            states = readout.read(problem.outputs(local), _shifts(times, self._y0))
        return self._layout.unflatten(states if numbers.ndim else states[0])


def _count_backward(stats: Stats, evaluations: int) -> None:
    stats.backward_f_evals += evaluations


def _shifts(times: Any, y0: Tensor) -> Tensor | None:
    """Zeros of shape (count, rows, 1) whose gradient goes to `times`, or None if no time needs one."""
    if not (torch.is_grad_enabled() and requires_grad(times)):
        return None
    zeros = _zeros_of(times, y0)
    return (zeros if zeros.ndim == 2 else zeros.reshape(-1, 1)).expand(-1, len(y0))[:, :, None]


def _zeros_of(times: Any, like: Tensor) -> Tensor:
    if isinstance(times, list | tuple):
        return torch.stack([_zeros_of(item, like) for item in times])
    if not requires_grad(times):
        return like.new_zeros(read_numbers(times, "t").shape)
    cast = times.to(like.dtype).to(like.device)
    return cast - cast.detach()
