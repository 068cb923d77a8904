"""The discrete adjoint: the exact transpose of the accepted steps and of the dense output."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.engine import Dynamics
from odeadjoint.sensitivity.totals import accumulate, zero_totals
from odeadjoint.sensitivity.trajectory import Trajectory
from odeadjoint.solvers.outputs import Outputs
from odeadjoint.solvers.runge_kutta import Cotangents, step_transpose
from odeadjoint.solvers.tableau import Tableau


class Sweep(NamedTuple):
    """What the backward loop carries."""

    cotangents: Cotangents
    totals: list[Tensor]


@dataclass(frozen=True)
class ReverseStep:
    tableau: Tableau
    inherited_slope: bool  # whether the step took its first slope from the one before

    def __call__(self, dynamics: Dynamics, sweep: Sweep, kept: Any, seeds: Tensor) -> tuple[Sweep]:
        dt, activations = kept
        totals = list(sweep.totals)

        def pull_at(stage: int, cotangent: Tensor) -> Tensor:
            pulled, grads = dynamics.pull(activations[stage], cotangent, True)
            accumulate(totals, grads)
            return pulled

        return (
            Sweep(step_transpose(self.tableau, pull_at, sweep.cotangents, seeds, dt, self.inherited_slope), totals),
        )


def reverse_opening(dynamics: Dynamics, sweep: Sweep, activations: Any) -> tuple[Sweep]:
    """Undo the evaluation of a leg's first slope."""
    (y, slope), totals = sweep.cotangents, list(sweep.totals)
    pulled, grads = dynamics.pull(activations, slope, True)
    accumulate(totals, grads)
    return (Sweep(Cotangents(y + pulled, torch.zeros_like(slope)), totals),)


def discrete_gradients(
    trajectory: Trajectory, outputs: Outputs, cotangent: Tensor, consume: bool
) -> tuple[Tensor, list[Tensor]]:
    """The gradients for `y0` and the parameters. With `consume`, activations are freed on the way."""
    problem, engine, tableau = trajectory.problem, trajectory.problem.engine, trajectory.problem.scheme.tableau
    (rows, width), (first, last) = problem.y0.shape, outputs.end_cotangents(cotangent)
    no_seeds = engine.pack(last.new_zeros(()).expand(rows, 1 + len(tableau.b), width))
    seeds = (no_seeds if x is None else x for x in outputs.seeds(cotangent, trajectory.reports))
    sweep: Any = Sweep(Cotangents(last, torch.zeros_like(last)), zero_totals(problem.field.parameters))

    reverse = engine.bind(ReverseStep(tableau, inherited_slope=False))
    with engine.reevaluating() if len(trajectory.kept) < len(trajectory.reports) else nullcontext():
        for index, _, y in trajectory.recomputed(span=1):
            (sweep,) = reverse(sweep, trajectory.retake(index, y, "activations")[1], next(seeds))

    inherited = tableau._solution_stage is not None
    reverse, reverse_first = engine.bind(ReverseStep(tableau, inherited)), engine.bind(reverse_opening)
    for index, kept in _last_first(trajectory.kept, consume):
        (sweep,) = reverse(sweep, kept, next(seeds))
        if inherited and index in trajectory.openings:
            (sweep,) = reverse_first(sweep, trajectory.openings[index])

    sweep = engine.unpack(sweep)
    return sweep.cotangents.y + first, sweep.totals


def _last_first(items: list[Any], consume: bool) -> Iterator[tuple[int, Any]]:
    for index in reversed(range(len(items))):
        yield index, items.pop() if consume else items[index]
