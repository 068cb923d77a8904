"""What the host does for a DAE: it checks the index, and makes the states consistent that no step starts from."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.mass import NormalForm, mass_function
from odeadjoint.api.request import Request
from odeadjoint.core.discovery import Watcher
from odeadjoint.core.errors import SolveError
from odeadjoint.core.field import EagerField
from odeadjoint.core.frame import Frame
from odeadjoint.core.host import Array, fixed_noise, upload
from odeadjoint.core.switches.roles import Role
from odeadjoint.core.timeline import Timeline
from odeadjoint.core.tolerances import make_tolerances
from odeadjoint.core.torch_private import saved_tensor_hooks_suspended
from odeadjoint.core.trees import map_tensors
from odeadjoint.sensitivity import time_gradients
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.solvers.pencils import pencil_index
from odeadjoint.solvers.steppers.implicit.constraints import Mass, differentiable_projection, project

_POLISH = 1e-8  # times `atol`, because a default one may yet prove too large for the state
_NUDGE = 0.01
_NOT_FOUND = (
    "Newton's method found no state at t={:.7g} that meets the algebraic equations and keeps M y. There may be none, "
    "or their Jacobian may be singular on the way. Give the algebraic variables of y0 a better guess, and use float64 "
    "if the terms of an equation differ by many decades."
)
_HIGHER_INDEX = (
    "this DAE has index {}, and only index 1 can be solved: its algebraic equations do not determine the algebraic "
    "variables. Replace such an equation by its time derivative, until they do."
)
_UNDETERMINED = (
    "this DAE has no finite index: its equations leave a part of y undetermined. An algebraic equation may be "
    "redundant, or autograd may not see how f depends on y."
)


class Constraints:
    """The algebraic equations of one solve, on a field of their own whose switches are not held."""

    def __init__(self, request: Request, inputs: AutogradInputs, timeline: Timeline) -> None:
        self._request, self._layout, self._y0, self._timeline = request, inputs.layout, inputs.y0, timeline
        y, self._t0 = inputs.y0.detach(), timeline.probe_times(inputs.y0)[0]
        with torch.no_grad(), saved_tensor_hooks_suspended():
            self._field = field = self._new_field(request.f, request.second(self._layout))
            field.probe(self._t0, y, Watcher)
            self._mass = Mass.at(field, self._t0, y)
            self._tolerances = make_tolerances(request.rtol, request.atol, field.function, y, timeline.columns.span)[0]
        if field.function.draws:
            raise NotImplementedError(
                "with a singular mass matrix, f cannot draw random numbers. Draw them beforehand."
            )
        self._frame = Frame(field.under_autograd)

    def consistent_start(self) -> Tensor:
        """Return the state with the `M y` of `y0` that meets the algebraic equations, or NaN in a row with none."""
        y0 = self._y0
        with torch.no_grad(), saved_tensor_hooks_suspended():
            is_refused = self._check_index(y0.detach())
        return self._projection(self._t0, y0.masked_fill(upload(is_refused[:, None], y0), torch.nan))(self._t0, y0)

    def moved(self, times: Array, y: Tensor, shift: Tensor | None, is_start: bool = False) -> Tensor:
        """Make `y` consistent at the local `times`, and advance it along the solution as `time_gradients.move` does."""
        t = upload(self._timeline.field_times(times[None])[0][:, None], y)
        projected = self._projection(t, y)
        if shift is None:
            return projected(t, y)

        def flow(t: Tensor, y: Tensor) -> Tensor:  # whose `M y` is that of the solution
            return self._frame.f(t, time_gradients.finite(projected(t, y)))

        moved = time_gradients.move(flow, t[None], y[None], shift[None], is_start)[0]
        return projected(t if is_start else t + shift, moved)

    def at_the_ends(
        self, timeline: Timeline, times: Array, states: Tensor, shifts: Tensor | None, moved: Tensor
    ) -> Tensor:
        """Replace the `moved` states that the dense output does not give: at the start, and after a last jump."""
        is_due = timeline.is_at_start(times) & (shifts is not None)
        is_due |= (timeline.rounded(times) >= timeline.end) & timeline.is_right_continuous
        if not is_due.any():
            return moved
        parts = list(moved.unbind())
        for index in np.flatnonzero(is_due.any(axis=1)):
            own = self.moved(times[index], states[index], None if shifts is None else shifts[index])
            parts[index] = own.where(upload(is_due[index, :, None], own), parts[index].contiguous())
        return torch.stack(parts)

    def _new_field(self, f: Callable[..., Any], second: Any) -> EagerField:
        request = self._request
        return EagerField(f, request.args, self._layout, False, request.adapt, needs_jacobian=True, second=second)

    def _projection(self, t: Tensor, y: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the differentiable projection, for arguments with the values of `t` and of `M y`."""
        field, mass, guess = self._field, self._mass, y.detach()
        with torch.no_grad(), saved_tensor_hooks_suspended():
            is_lost = ~torch.isfinite(guess + field(t, guess)).all(dim=1, keepdim=True)  # which the solve will report
            root, _, failed = project(field, mass, t, guess, self._tolerances, is_lost)
            if self._request.throw and failed.any():
                raise SolveError(self._in_row(failed.numpy(force=True)[:, 0], _NOT_FOUND.format(t[failed][0].item())))
            is_kept, finer = ~(failed | is_lost), self._tolerances._replace(atol=self._tolerances.atol * _POLISH)
            root = project(field, mass, t, root, finer, ~is_kept).y
            # Zero times NaN in another row would spoil the gradient that all rows share.
            root = root.where(is_kept, root.index_select(0, is_kept.to(y.dtype).argmax(dim=0)))
            projected = differentiable_projection(self._frame, field, mass, t, root, is_kept)
            other = guess.masked_fill(failed, torch.nan)
        if not (torch.is_grad_enabled() and is_kept.any()):
            return lambda t, y: root.where(is_kept, other)
        return lambda t, y: projected(t, y.where(is_kept, root)).where(is_kept, other)

    def _check_index(self, y: Tensor) -> Array:
        """Return the rows whose index is above one, at `y` and nearby. `f` is taken as given, to see what cancels."""
        f = self._request.f
        assert isinstance(f, NormalForm)
        field = self._new_field(f.given, mass_function(map_tensors(Tensor.clone, f.mass), f.layout))
        field.probe(self._t0, y, Watcher)
        mass, nearby = Mass.at(field, self._t0, y).matrix.numpy(force=True).astype(float), y.abs().clamp(min=1.0)
        is_high = np.ones(len(y), dtype=bool)
        for point in (y, y + nearby * (_NUDGE * (2 + fixed_noise(y)))):
            jacobian = field.jacobian(field.linearize(self._t0, point)[1], y).numpy(force=True).astype(float)
            is_finite = np.isfinite(jacobian).all(axis=(1, 2))
            index = pencil_index(mass, np.where(is_finite[:, None, None], jacobian, 0.0), field.function.eps)
            is_high &= is_finite & ((index > 1) | (index < 0))
            if not is_high.any():
                return is_high
        if self._request.throw or is_high.all():
            found = int(index[is_high][0])
            raise ValueError(self._in_row(is_high, _UNDETERMINED if found < 0 else _HIGHER_INDEX.format(found)))
        return is_high

    def _in_row(self, rows: Array, message: str) -> str:
        return f"in row {rows.argmax()}, {message}" if self._layout.per_sample else message


def check_features(problem: Problem) -> None:
    """Refuse what moves a state along `f` as if that were `y'`, or misses that algebraic variables can jump."""
    scheme, field = problem.forward.scheme, problem.field
    hybrid, table = field.watch.options.hybrid, field.watch.table
    if problem.event and (scheme.slots or len(problem.timeline.segments) > 1):
        raise NotImplementedError(
            "with a singular mass matrix, an event cannot have a reset, or be combined with jumps, stops, switches, "
            "a Signal or jacobian. Solve from each event or jump to the next."
        )
    is_moving = (table and table.needs_terms) or (hybrid and hybrid.shifts_maps)
    if is_moving and (Role.SENSITIVITY in scheme.roles or (field.collecting and field.differentiable)):
        raise NotImplementedError(
            "with a singular mass matrix, there is no gradient through a switch, a stop or a jump whose time can move. "
            "Smooth the switch, detach the time, or solve under torch.no_grad()."
        )
