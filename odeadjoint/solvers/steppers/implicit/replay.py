"""An implicit step under plain autograd.

Its stages are solved for on plain tensors. They then get their derivatives by the implicit function theorem, as
Newton corrections that are zero in value. With the exact Jacobian, each round gets one more derivative right.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.errors import SolveError
from odeadjoint.core.frame import RIGHT_DERIVATIVES, Frame
from odeadjoint.core.torch_private import transform_is_active, unwrapped
from odeadjoint.solvers.segment import Clock, Forward, SegmentInputs
from odeadjoint.solvers.steppers.base import Step
from odeadjoint.solvers.steppers.explicit import add_weighted
from odeadjoint.solvers.steppers.implicit import linear, matrices
from odeadjoint.solvers.steppers.implicit.kvaerno import Kvaerno5
from odeadjoint.solvers.steppers.implicit.overshoot import Extrapolated
from odeadjoint.solvers.steppers.implicit.stages import StageEquations, Stages, solve_stages

Solver = Callable[[Tensor], Tensor]


class ImplicitReplay:
    """Takes the steps of a solve in turn."""

    def __init__(self, tableau: Kvaerno5, field: Any, frame: Frame, y0: Tensor, is_fixed: bool) -> None:
        self._tableau, self._field, self._frame, self._plain, self._is_fixed = tableau, field, frame, y0, is_fixed
        self._is_first = True
        require_dense_under_transforms(y0)

    def step(self, inputs: SegmentInputs, report: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The new state and the stages. `inputs` and `report` are plain."""
        tableau, lift, (high, low, size) = self._tableau, self._frame.lift, report.unbind()
        with self._frame.outside(), torch.no_grad():
            found, solvers = self._solve(inputs, Clock(high, low), size, y)
            dt = size * inputs.bounds.direction
        dt, (y, slope) = lift(dt), self._start(lift(found.times[0][0]), y)
        moves, scaled, values, slopes = dt != 0, dt * tableau.diagonal, [y], [slope]
        for stage, solver in enumerate(solvers, start=1):
            explicit, value = add_weighted(y, dt, tableau.a[stage], slopes), lift(found.values[stage])
            f, times = Extrapolated(self._frame.f, tableau.c[stage]), [lift(t) for t in found.times[stage]]
            value = with_derivatives(value, partial(self._residual, f, times, explicit, scaled), solver)
            values.append(value)
            slopes.append(lift(found.trial.slopes[stage]) + derivative_of(value - explicit) / scaled.where(moves, 1.0))
        return values[tableau.solution_stage], torch.stack([y, *slopes], dim=1)

    def _solve(self, inputs: SegmentInputs, clock: Clock, size: Tensor, y: Tensor) -> tuple[Stages, list[Solver]]:
        """Take the step on plain tensors, from the values of the caller's `y`, which a jump may have changed."""
        if not self._is_first:  # a `vmap` need not map over `y0`, but does over every later state
            self._plain = unwrapped(y)[0].detach().reshape(self._plain.shape)
        field, tableau = self._field, self._tableau
        found = self._stages(Step(field, Forward(False), inputs, tableau.c, clock, self._plain, size, self._is_fixed))
        if found.trial.penalty is not None and found.trial.penalty.any():
            raise SolveError("Newton's iteration failed when a step was retaken for its gradient. Tighten rtol.")
        self._is_first, scaled = False, size * inputs.bounds.direction * tableau.diagonal
        stages = zip(tableau.c, found.times, found.values, strict=True)
        return found, [self._solver(Extrapolated(field, c), t, y, scaled) for c, t, y in list(stages)[1:]]

    def _stages(self, step: Step) -> Stages:
        return solve_stages(self._tableau, StageEquations(step))

    def _start(self, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The state from which the stages start, and its slope."""
        return y, self._frame.f(t, y)

    def _residual(self, f: Extrapolated, times: list[Tensor], explicit: Tensor, scaled: Tensor, y: Tensor) -> Tensor:
        return torch.addcmul(explicit - y, scaled, f(times, y))

    def _solver(self, f: Extrapolated, times: list[Tensor], y: Tensor, scaled: Tensor) -> Solver:
        return stage_solver(self._frame, f, times, y, scaled)


def require_dense_under_transforms(y0: Tensor) -> None:
    if not linear.is_dense(y0) and transform_is_active():
        raise NotImplementedError(
            f"under torch.func or forward mode, an implicit method needs at most {linear.LARGEST_DENSE} numbers "
            "in a row of the state. Use per_sample=True, or plain autograd."
        )


def stage_solver(frame: Frame, f: Any, times: Any, y: Tensor, scaled: Tensor) -> Solver:
    """Return the differentiable solve with `I - scaled * J`, for the Jacobian of the plain field `f` at `y`."""
    activations = f.linearize(times, y)[1]
    if not linear.is_dense(y):
        forward = linear.KrylovSystem(linear.jacobian_product(f, times, y), y, scaled)
        backward = linear.KrylovSystem(partial(linear.state_vjp, f, activations), y, scaled)
        return lambda rhs: _KrylovSolve.apply(rhs, forward, backward)
    inverse = matrices.inverse(linear.stage_matrix(f.jacobian(activations, y), scaled)).transpose(0, 1)
    return lambda rhs: (frame.lift(inverse) * rhs).sum(dim=2).transpose(0, 1)


def with_derivatives(root: Tensor, residual: Callable[[Tensor], Tensor], solver: Solver) -> Tensor:
    """Return the plain `root` of `residual` with its autograd history. `solver` gives Newton's exact correction."""
    for _ in range(RIGHT_DERIVATIVES):
        root = root + solver(derivative_of(residual(root)))
    return root


def derivative_of(x: Tensor) -> Tensor:
    """Return zeros with the derivatives of `x`."""
    return x - x.detach()


class _KrylovSolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rhs: Tensor, system: linear.KrylovSystem, transposed: linear.KrylovSystem) -> Tensor:
        ctx.systems = transposed, system
        return system.solve(rhs) if rhs.any() else torch.zeros_like(rhs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, None, None]:
        return _KrylovSolve.apply(cotangents[0].contiguous(), *ctx.systems), None, None
