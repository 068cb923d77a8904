"""One solve from start to finish: set-up, the forward pass, and the differentiable result."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.progress import progress_bar
from odeadjoint.api.request import Request, check_time_resolution, pose
from odeadjoint.api.small_state import SmallState
from odeadjoint.api.solution import Solution, Stats
from odeadjoint.core.engine import Mispredicted
from odeadjoint.core.errors import Status, warn_accuracy
from odeadjoint.core.field import Field
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.host import Array, read_numbers, requires_grad, upload
from odeadjoint.core.interrupts import interrupts_deferred
from odeadjoint.core.layout import Layout
from odeadjoint.core.timeline import make_timeline, read_times
from odeadjoint.core.torch_private import saved_tensor_hooks_suspended
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.readout import Readout
from odeadjoint.sensitivity.trajectory import Trajectory
from odeadjoint.solvers.diagnosis import Diagnosis
from odeadjoint.solvers.integrator import Integrator


class _Pass(NamedTuple):
    trajectory: Trajectory
    values: Tensor
    status: Array
    stats: Stats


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
        request, field = self._request, self._field
        with autocast_off(self._layout.device):
            if request.per_sample and not request.throw:
                self._replace_lost_rows()
            trajectory, values, status, stats = self._integrate_at_its_scale()
            start_shift = None if self._shifts is None else self._shifts[0]
            readout = Readout(trajectory, self._y0, start_shift, status != 0, partial(_note_backward, stats))
            states = readout.read(trajectory.outputs, self._shifts, values)
        stats.f_evals = field.usage.slopes + field.usage.linearizations
        outcome, t = self._per_row(status), request.t
        return Solution(
            ts=t if isinstance(t, Tensor) else upload(read_numbers(t, "t").astype(float), values),
            ys=self._layout.unflatten(states),
            success=outcome == 0,
            status=Status(outcome) if isinstance(outcome, int) else outcome,
            stats=stats,
            _interpolate=partial(self._interpolate, trajectory.problem, readout) if request.dense else None,
            _parameters=tuple(field.parameters),
        )

    def _integrate_at_its_scale(self) -> _Pass:
        request = self._request
        if request.atol is not None or request.dt is not None or not self._y0.numel():
            return self._integrate(request)
        small_state = SmallState(self._y0)
        first = self._integrate(request)
        atol = first.trajectory.reports and small_state.better_atol(first.trajectory.problem, first.values)
        if not atol:
            return first
        second = self._integrate(replace(request, atol=atol, throw=False))
        if np.array_equal(second.status, first.status):
            return second
        warn_accuracy(
            f"the state stays too small for the default atol to control it, and with atol={atol:.0e} the solve fails. "
            "Set atol, or rescale the state."
        )
        return first

    def _integrate(self, request: Request) -> _Pass:
        while True:
            with suppress(Mispredicted):  # an engine makes no second guess about the same solve
                return self._integrate_once(request)

    def _integrate_once(self, request: Request) -> _Pass:
        # An outer `checkpoint` would run the whole solve again for every vector-Jacobian product.
        with torch.no_grad(), saved_tensor_hooks_suspended():
            problem, reason = pose(request, self._field, self._timeline, self._y0)
            trajectory = Trajectory(problem)
            with progress_bar(self._timeline, request.progress) as on_step:
                values, loop = trajectory.integrate(on_step)
            self._field.randomness.stop_looking()
            check_time_resolution(problem)
            status = self._final_status(trajectory, loop, request.throw)
        stats = Stats(self._per_row(loop.accepted), self._per_row(loop.rejected), 0, 0, problem.engine.name, reason)
        return _Pass(trajectory, values, status, stats)

    def _replace_lost_rows(self) -> None:
        """Solve a healthy row in place of each one that is not finite from the start.

        Its results are still NaN, but its activations cannot reach the gradient that all rows share.
        """
        healthy = self._finite_rows()
        self._lost_rows = ~healthy.numpy(force=True)[:, 0]
        if not self._lost_rows.any():
            return
        self._y0 = self._y0.where(healthy, self._y0.detach()[int(np.argmin(self._lost_rows))])
        if self._field.parameters and not (healthy := self._finite_rows()).all():
            warn_accuracy(
                f"f is not finite in row {int(healthy.int().argmin())} whatever its state, so gradients that rows "
                "share may be NaN. Drop that row, or make the data that f reads for it finite."
            )

    @torch.no_grad()
    def _finite_rows(self) -> Tensor:
        t0, y0 = upload(self._timeline.probe_times[0], self._y0), self._y0.detach()
        return torch.isfinite(y0 + self._field(t0, y0)).all(dim=1, keepdim=True)

    def _final_status(self, trajectory: Trajectory, loop: Integrator, throw: bool) -> Array:
        status = loop.status
        if status.any():
            diagnosis = Diagnosis(self._field, self._timeline, trajectory.wreck(loop), self._request.dt is not None)
            if throw:
                raise diagnosis.error(trajectory.problem.y0, self._request.max_steps)
            status = diagnosis.status
        return np.where(self._lost_rows, int(Status.NOT_FINITE), status)

    def _per_row(self, counts: Array) -> int | Tensor:
        return upload(counts, self._y0) if self._layout.per_sample else int(counts[0])

    def _interpolate(self, problem: Problem, readout: Readout, times: Any) -> Any:
        numbers = read_numbers(times, "times")
        local = self._timeline.locate(read_times(np.atleast_1d(numbers), "times", self._layout))
        with interrupts_deferred(), autocast_off(self._layout.device):
            states = readout.read(problem.outputs(local), _shifts(times, self._y0))
        return self._layout.unflatten(states if numbers.ndim else states[0])


def _note_backward(stats: Stats, evaluations: int, note: str) -> None:
    stats.backward_f_evals += evaluations
    stats.gradient_note = note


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
