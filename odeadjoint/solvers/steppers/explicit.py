"""Explicit Runge-Kutta methods: one step, and its exact transpose."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from odeadjoint.solvers.steppers.base import BackwardStep, Cotangents, Step, Stepper, TrialStep
from odeadjoint.solvers.tableau import Tableau

StageVjp = Callable[[int, Tensor, Tensor | None], Tensor]


def add_weighted(base: Tensor, scale: Tensor | float, weights: Sequence[float], terms: Sequence[Tensor]) -> Tensor:
    """`base + scale * sum(weights * terms)`.

    This is not a matrix product, because TF32 would silently cut that to three digits. No weight is
    factored out either: ratios of weights round so that their sum is off, and long solves drift.
    """
    total, used = None, [(weight, term) for weight, term in zip(weights, terms, strict=False) if weight]
    if isinstance(scale, float) and len(used) == 1:
        return torch.add(base, used[0][1], alpha=scale * used[0][0])
    for weight, term in used:
        total = (term if weight == 1 else term * weight) if total is None else torch.add(total, term, alpha=weight)
    if total is None:
        return base
    return torch.add(base, total, alpha=scale) if isinstance(scale, float) else torch.addcmul(base, scale, total)


def runge_kutta_step(
    tableau: Tableau,
    slope_at: Callable[[int, Tensor], Tensor],
    y: Tensor,
    dt: Tensor | float,
    first_slope: Tensor | None = None,
    state_only: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """The new state and the stages' slopes. `slope_at(stage, u)` evaluates the right-hand side.

    With `state_only`, the stages that serve only the error estimate or the dense output are skipped.
    """
    slopes = [slope_at(0, y) if first_slope is None else first_slope]
    solution = None
    for stage in range(1, len(tableau.b)):
        u = add_weighted(y, dt, tableau.a[stage], slopes)
        if stage == tableau._solution_stage:
            solution = u
            if state_only:
                break
        slopes.append(slope_at(stage, u))
    return add_weighted(y, dt, tableau.b, slopes) if solution is None else solution, slopes


def step_transpose(tableau: Tableau, vjp_at: StageVjp, step: BackwardStep) -> Cotangents:
    """The vector-Jacobian product of a Runge-Kutta step.

    `vjp_at(stage, v, w)` gives the cotangent of a stage's explicit sum from the cotangent `v` of its slope and, at the
    FSAL stage, `w` of its value. So this function serves implicit steps too.
    """
    (y_seed, *slope_seeds), after, dt = step.seeds(), step.after, step.dt
    is_fsal = tableau._solution_stage is not None
    # The rows of the tableau that have been undone, and the cotangent of the state that each formed.
    rows, pulled = ([tableau.b], [after.y]) if not is_fsal else ([], [])
    slope, moved = after.slope, dt.sign().abs()
    for stage in reversed(range(len(tableau.b))):
        cotangent = add_weighted(slope_seeds[stage], dt, [row[stage] for row in rows], pulled)
        if stage == tableau._solution_stage:
            cotangent = torch.addcmul(cotangent, after.slope, moved)
        if is_fsal and stage == 0:
            # A row that did not move handed its first slope on unchanged.
            slope = torch.addcmul(cotangent, after.slope, 1 - moved)
            break
        pulled.append(vjp_at(stage, cotangent, after.y if stage == tableau._solution_stage else None))
        rows.append(tableau.a[stage])
    return Cotangents(sum(pulled, y_seed), slope)


class ExplicitRungeKutta(Stepper):
    """The method that an explicit tableau defines."""

    def step(self, step: Step) -> TrialStep:
        return TrialStep(
            *runge_kutta_step(self.tableau, step.slope, step.y, step.dt, step.first_slope, step.state_only)
        )

    def step_vjp(self, step: BackwardStep) -> Cotangents:
        def vjp_at(stage: int, of_slope: Tensor, of_value: Tensor | None) -> Tensor:
            return step.vjp(stage, of_slope) if of_value is None else step.vjp(stage, of_slope) + of_value

        return step_transpose(self.tableau, vjp_at, step)

    @property
    def is_plain_explicit(self) -> bool:
        return type(self) is ExplicitRungeKutta
