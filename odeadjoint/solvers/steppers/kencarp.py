"""Kennedy and Carpenter's (2003) additive Runge-Kutta method ARK4(3)6L[2]SA, for the two terms of a `Split`.

The field is the sum of the terms, and its second function is the stiff one. That gets an L-stable ESDIRK method, and
the rest an explicit one with the same nodes and weights.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.frame import Frame
from odeadjoint.core.host import Array, summable
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.core.totals import accumulate
from odeadjoint.solvers.segment import Clock, Forward, SegmentInputs
from odeadjoint.solvers.steppers.base import BackwardStep, Cotangents, DifferentiableStep, Step, TrialStep
from odeadjoint.solvers.steppers.explicit import add_weighted
from odeadjoint.solvers.steppers.implicit import linear, replay
from odeadjoint.solvers.steppers.implicit.factors import Factors, factorized, factorized_at
from odeadjoint.solvers.steppers.implicit.newton import FAILED, Newton, Root
from odeadjoint.solvers.steppers.implicit.stages import Stages, damps_growth
from odeadjoint.solvers.steppers.implicit.stepper import ImplicitRungeKutta, stage_transpose
from odeadjoint.solvers.tableau import Row, Tableau

# fmt: off
DIAGONAL = 1 / 4
IMPLICIT = (  # below the diagonal
    (),
    (1 / 4,),
    (8611 / 62500, -1743 / 31250),
    (5012029 / 34652500, -654441 / 2922500, 174375 / 388108),
    (15267082809 / 155376265600, -71443401 / 120774400, 730878875 / 902184768, 2285395 / 8070912),
    (82889 / 524892, 0, 15625 / 83664, 69875 / 102672, -2260 / 8211),
)
EXPLICIT = (
    (),
    (1 / 2,),
    (13861 / 62500, 6889 / 62500),
    (-116923316275 / 2393684061468, -2731218467317 / 15368042101831, 9408046702089 / 11113171139209),
    (-451086348788 / 2902428689909, -2682348792572 / 7519795681897, 12662868775082 / 11960479115383,
     3355817975965 / 11060851509271),
    (647845179188 / 3216320057751, 73281519250 / 8382639484533, 552539513391 / 3454668386233,
     3354512671639 / 8306763924573, 4040 / 17871),
)
EMBEDDED = (4586570599 / 29645900160, 0, 178811875 / 945068544, 814220225 / 1159782912, -3700637 / 11593932,
            61727 / 225920)
# fmt: on
_CAUTION = 10.0  # a factor on the error estimate, without which errors are often 15 to 50 tolerances
_LAST = len(IMPLICIT) - 1
# The weights of the nonstiff slopes that lead from the last stage to the new state.
_CLOSING = (*(a - b for a, b in zip(IMPLICIT[_LAST], EXPLICIT[_LAST], strict=True)), DIAGONAL)
# Newton's iterations in a stage. A step that cannot be rejected gets more, but no more than a graph can hold.
_ITERATIONS, _ITERATIONS_TO_REPLAY, _ITERATIONS_IF_FIXED = 5, 8, 12
_ROUNDINGS = 10.0  # as a tolerance, of which Newton's method aims at a hundredth and accepts a third


class _ImplicitTableau(Tableau):
    """The implicit half, whose weights the explicit half shares. The last stage is not the new state."""

    diagonal = DIAGONAL

    def __init__(self) -> None:
        matrix = np.diag([0] + [DIAGONAL] * _LAST)
        for stage, row in enumerate(IMPLICIT):
            matrix[stage, :stage] = row
        error = _CAUTION * (matrix[_LAST] - EMBEDDED)
        self._define(matrix, matrix[_LAST], 4, [error], _interpolant(matrix).tolist())
        self._solution_stage = None


def _interpolant(matrix: Array) -> Array:
    """Return the dense output of order 3 that weighs only the values of the last four stages.

    Those stay bounded however stiff the problem is, and have stage order 2 in both halves. So its errors are about as
    large as the embedded method's, where those of the published interpolant are up to ten times larger.
    """
    c = matrix.sum(axis=1)
    conditions = np.array([c, c**2, matrix @ c**2, matrix[:, 1]])[:, 2:]
    targets = np.diag([1, 1, 1 / 3, 0])[:, :3]
    return matrix[2:].T @ np.linalg.solve(conditions, targets)


def _predictor(nodes: Row, stage: int) -> Row:
    """Return the weights of the earlier changes in a first guess: the polynomial through zero and the last two."""
    used = {0, *range(max(stage - 2, 0), stage)}
    return tuple(
        math.prod((nodes[stage] - nodes[j]) / (nodes[i] - nodes[j]) for j in used - {i}) if i in used - {0} else 0.0
        for i in range(stage)
    )


class _Slopes(NamedTuple):
    """The slopes of each term at the stages so far."""

    stiff: list[Tensor]
    nonstiff: list[Tensor]

    def explicit_part(self, base: Tensor, dt: Tensor, stage: int) -> Tensor:
        return add_weighted(base, dt, (*IMPLICIT[stage], *EXPLICIT[stage]), [*self.stiff, *self.nonstiff])

    def new_state(self, last_stage: Tensor, dt: Tensor) -> Tensor:
        return add_weighted(last_stage, dt, _CLOSING, self.nonstiff)

    def sums(self) -> list[Tensor]:
        return [a + b for a, b in zip(self.stiff, self.nonstiff, strict=True)]


class _Stages:
    """The stages of one step, which `solve` finds in turn."""

    def __init__(self, step: Step) -> None:
        assert isinstance(step.system, Forward)  # no continuous adjoint takes implicit steps
        self._step, self._stiff, self._keeps = step, step.field.second, step.system.keep_activations
        self._is_linear = self._stiff.constant_jacobian is not None
        self._idle, self._zero = step.size == 0, torch.zeros_like(step.y)
        self._factors = None if step.memory is None else Factors.of(step.memory)
        self._activations: list[Any] = []  # of the stiff term
        self.scaled, self.changes, self.slopes = step.dt * DIAGONAL, [self._zero], _Slopes([], [])

    def solve(self) -> TrialStep:
        step, slopes, zero = self._step, self.slopes, self._zero
        slopes.stiff.append(self._evaluate(0, step.y))
        newton, penalty, defect = self._newton(0, step.y), torch.zeros_like(step.size), zero
        first = self._factors
        for stage in range(1, _LAST + 1):
            explicit = slopes.explicit_part(zero, step.dt, stage)
            guess = add_weighted(zero, 1.0, _predictor(step.nodes, stage), self.changes)
            if stage == _LAST:  # an old Jacobian that makes corrections look small then shows in the error estimate
                newton = self._newton(stage, step.y + guess)
            root = self._root(newton, stage, explicit, guess)
            penalty, self._idle = penalty + root.penalty, self._idle | (root.penalty > 0)
            self.changes.append(root.value)
            # The stiff term itself would multiply what the solve has left by the stiffness.
            slopes.stiff.append(((root.value - explicit) / self.scaled).masked_fill(self._idle, 0.0))
            defect = defect + (self._evaluate(stage, step.y + root.value) - slopes.stiff[stage])
        if self._is_linear:  # the proof is of autograd's Jacobian, so check that the values follow it too
            mean = defect * (self.scaled / _LAST)
            penalty = newton._replace(most_iterations=1).solve(lambda _: mean, step.y, zero, self._idle).penalty
        sums, y = slopes.sums(), slopes.new_state(step.y + self.changes[_LAST], step.dt)
        if first and first.jacobian is not None and step.memory is not None and not step.is_fixed:
            penalty = penalty.masked_fill(
                damps_growth(step.y, sums[0], first.jacobian, step.dt) & (penalty == 0), FAILED
            )
        memory = self._factors and self._factors.memory(with_jacobian=not self._is_linear)
        return TrialStep(y, sums, self._activations if self._keeps else None, memory, penalty)

    def _evaluate(self, stage: int, y: Tensor) -> Tensor:
        """Add the nonstiff slope at this stage, and return the stiff term. Linearizing finds the parameters of `f`."""
        t = self._step.moments[stage].t
        (total, of_total), (stiff, of_stiff) = self._step.field.linearize(t, y), self._stiff.linearize(t, y)
        self._step.activations[stage] = of_total if self._keeps else None
        self._activations.append(of_stiff)
        self.slopes.nonstiff.append(total - stiff)
        return stiff

    def _residual(self, stage: int, explicit: Tensor, change: Tensor) -> Tensor:
        slope = self._stiff(self._step.moments[stage].t, self._step.y + change)
        return torch.addcmul(explicit - change, self.scaled, slope)

    def _root(self, newton: Newton, stage: int, explicit: Tensor, guess: Tensor) -> Root:
        residual, (rtol, atol) = partial(self._residual, stage, explicit), newton.tolerances
        if self._is_linear:
            change = guess + newton.correct(residual(guess), guess)
            return Root(change.masked_fill(self._idle, 0.0), torch.zeros_like(self.scaled))
        if self._step.is_fixed:  # then the explicit part can be far larger than the state, and so can its rounding
            rounding = _ROUNDINGS * torch.finfo(guess.dtype).eps * guess.shape[1] ** 0.5
            newton = newton._replace(tolerances=Tolerances(rtol, torch.add(atol, explicit.abs(), alpha=rounding)))
        return newton.solve(residual, self._step.y, guess, self._idle)

    def _newton(self, stage: int, y: Tensor) -> Newton:
        """Return the solver with the Jacobian at `y`. At the start, that which the last step ended with will do."""
        step, stiff, old, t = self._step, self._stiff, self._factors, self._step.moments[stage].t
        is_replay = step.memory is None
        iterations = _ITERATIONS_IF_FIXED if step.is_fixed else _ITERATIONS_TO_REPLAY if is_replay else _ITERATIONS
        if not linear.is_dense(y):
            correct = linear.krylov_corrector(stiff, t, y, self.scaled)
            return Newton(correct, step.inputs.tolerances, iterations, stiff.skips)
        if stage == 0 and old and old.jacobian is not None:
            self._factors = factorized(stiff, old.jacobian, self.scaled, old)
        else:
            activations = stiff.linearize(t, y)[1] if stage else self._activations[0]
            self._factors = factorized_at(stiff, activations, y, self.scaled, old, exact=False)
        return Newton(self._factors.correct, step.inputs.tolerances, iterations, stiff.skips)


class KenCarp4(ImplicitRungeKutta):
    """The additive stepper. Its memory, in both directions, is the last `Factors` if the Jacobian is dense."""

    advice_on_short_steps = f" All that is stiff must be in the term `stiff`.{ImplicitRungeKutta.advice_on_short_steps}"
    dead_band = (0.95, 1.2)  # a step keeps its size, and so its factors, unless it should change by more

    def __init__(self) -> None:
        super().__init__(_ImplicitTableau())

    def init(self, field: Any, t: Callable[[], Tensor], y: Tensor) -> tuple[Tensor | None, Tensor]:
        jacobian, longest = super().init(stiff := field.second, t, y)
        if jacobian is None:
            return None, longest
        return Factors.unknown(y, jacobian).memory(with_jacobian=stiff.constant_jacobian is None), longest

    def step(self, step: Step) -> TrialStep:
        return _Stages(step).solve()

    def init_backward(self, y: Tensor, in_phase: bool) -> Any:
        return Factors.unknown(y).memory(with_jacobian=False) if linear.is_dense(y) else None

    def step_vjp(self, step: BackwardStep) -> Cotangents:
        (of_y, *seeds), after, dt = step.seeds(), step.after, step.dt
        transpose = _Transpose(step)
        # The weights with which each later sum took the slopes of the two terms, and the cotangent of that sum.
        stiff_rows, nonstiff_rows, pulled = [(0.0,) * len(seeds)], [_CLOSING], [after.y]
        for stage in reversed(range(len(seeds))):
            of_stiff, of_nonstiff = (
                add_weighted(seeds[stage], dt, [row[stage] for row in rows], pulled)
                for rows in (stiff_rows, nonstiff_rows)
            )
            of_value = transpose.nonstiff(stage, of_nonstiff)
            pulled.append(transpose.stiff(stage, of_stiff, of_value + after.y if stage == _LAST else of_value))
            stiff_rows.append(IMPLICIT[stage])
            nonstiff_rows.append(EXPLICIT[stage])
        transpose.hand_on()
        return after._replace(y=sum(pulled[1:], of_y))

    @property
    def error_weights(self) -> Sequence[Row]:
        return self.tableau._estimates

    def differentiable_steps(self, field: Any, frame: Frame, y0: Tensor, is_fixed: bool) -> DifferentiableStep:
        return _Replay(self.tableau, field, frame, y0, is_fixed).step

    def graph_fallback_reason(self, is_fixed: bool, width: int) -> str:
        most = linear.LARGEST_DENSE
        return "" if width <= most else f"an implicit method has over {most} numbers in a row of the state"

    def fused_fallback_reason(self) -> str:
        return "the kernels lack kencarp4"


class _Transpose:
    """The transposes of the stages of one step. Each adds to the parameters' gradients."""

    def __init__(self, step: BackwardStep) -> None:
        self._step, self._stiff, self._scaled = step, step.field.second, step.dt * DIAGONAL
        self._factors = None if step.memory is None else Factors.of(step.memory)

    def nonstiff(self, stage: int, cotangent: Tensor) -> Tensor:
        """Return the cotangent of the stage's value from that of its nonstiff slope."""
        step = self._step
        of_total, gradients = step.field.vjp(step.activations[stage], cotangent, True)
        of_stiff, excess = self._stiff.vjp(step.residuals[stage], cotangent, True)
        accumulate(step.totals, [_difference(*pair) for pair in zip(gradients, excess, strict=True)])
        return of_total - of_stiff

    def stiff(self, stage: int, of_slope: Tensor, of_value: Tensor) -> Tensor:
        """Return the cotangent of the stage's explicit part from those of its stiff slope and its value."""
        step, vjp = self._step, partial(self._stiff.vjp, self._step.residuals[stage], parameters=True)
        if stage == 0:
            pulled, gradients = vjp(of_slope)
            accumulate(step.totals, gradients)
            return pulled + of_value
        system, refinements = self._system(stage, of_slope), int(self._factors is not None)
        result, parts = stage_transpose(vjp, system.solve, self._scaled, of_slope, of_value, refinements)
        for gradients in parts:
            accumulate(step.totals, gradients)
        if step.measures_rounding and stage == _LAST and isinstance(system, linear.TransposedDenseSystem):
            step.cancellation = system.cancellation()
        return result

    def hand_on(self) -> None:
        """Leave the factors for the step before. Only the eager engine can make use of the Jacobian."""
        if self._factors:
            self._step.memory = self._factors.memory(self._stiff.skips(torch.ones_like(self._scaled, dtype=torch.bool)))

    def _system(self, stage: int, like: Tensor) -> linear.TransposedDenseSystem | linear.KrylovSystem:
        activations, scaled = self._step.residuals[stage], self._scaled
        if self._factors is None:
            return linear.transposed_system(self._stiff, activations, scaled, like)
        self._factors = factors = factorized_at(self._stiff, activations, like, scaled, self._factors, exact=True)
        assert factors.jacobian is not None
        return linear.TransposedDenseSystem(linear.stage_matrix(factors.jacobian, scaled), factors.inverse)


def _difference(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    return total if total is None or part is None else summable(total) - summable(part)


class _Replay(replay.ImplicitReplay):
    """Takes the steps of a solve in turn under plain autograd."""

    _plain_slopes: _Slopes  # of the latest step

    def step(self, inputs: SegmentInputs, report: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        frame, lift, (high, low, size) = self._frame, self._frame.lift, report.unbind()
        with frame.outside(), torch.no_grad():
            found, solvers = self._solve(inputs, Clock(high, low), size, y)
            dt = size * inputs.bounds.direction
        dt, t, value = lift(dt), lift(found.times[0][0]), y
        scaled, slopes = dt * DIAGONAL, _Slopes([first := frame.second(t, y)], [frame.f(t, y) - first])
        for stage, solver in enumerate(solvers, start=1):
            t, explicit = lift(found.times[stage][0]), slopes.explicit_part(y, dt, stage)
            residual = partial(self._stiff_residual, t, explicit, scaled)
            value = replay.with_derivatives(lift(found.values[stage]), residual, solver)
            derivative = replay.derivative_of(value - explicit) / scaled.where(dt != 0, 1.0)
            slopes.stiff.append(lift(self._plain_slopes.stiff[stage]) + derivative)
            slopes.nonstiff.append(frame.f(t, value) - frame.second(t, value))
        return slopes.new_state(value, dt), torch.stack([y, *slopes.sums()], dim=1)

    def _stages(self, step: Step) -> Stages:
        trial = (stages := _Stages(step)).solve()
        self._plain_slopes = stages.slopes
        return Stages(trial, [[x.t] for x in step.moments], [step.y + change for change in stages.changes])

    def _stiff_residual(self, t: Tensor, explicit: Tensor, scaled: Tensor, value: Tensor) -> Tensor:
        return torch.addcmul(explicit - value, scaled, self._frame.second(t, value))

    def _solver(self, f: Any, times: list[Tensor], y: Tensor, scaled: Tensor) -> replay.Solver:
        return replay.stage_solver(self._frame, self._field.second, times[0], y, scaled)
