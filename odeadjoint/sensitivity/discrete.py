"""The discrete adjoint: the exact transpose of the accepted steps and of the dense output."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.engine import Dynamics
from odeadjoint.core.host import Array, constant, unit_of
from odeadjoint.sensitivity.totals import accumulate, zero_totals
from odeadjoint.sensitivity.trajectory import Trajectory
from odeadjoint.solvers.outputs import Outputs
from odeadjoint.solvers.runge_kutta import Cotangents, step_transpose
from odeadjoint.solvers.tableau import Tableau

# What to measure of the strain. "each" step's comes with the gradient of the lower-order method that estimates errors.
Measure = Literal["nothing", "mean", "each"]


class Strain(NamedTuple):
    """The step size times the rate at which the cotangent changes, `h |J^T v| / |v|`."""

    unit: Tensor  # about one over the cotangent's size, so that squares stay in range
    latest: Tensor
    total: Tensor  # over the steps, of the power with which a step's error grows


class Sweep(NamedTuple):
    """What the backward loop carries."""

    cotangents: Cotangents
    totals: list[Tensor]
    strain: Strain | None


class Gradients(NamedTuple):
    y0: Tensor
    parameters: list[Tensor]
    strain: Tensor | None = None  # the numbers from which the tape works out the mean strain
    strains: Array | None = None  # of each step


@dataclass(frozen=True)
class ReverseStep:
    tableau: Tableau
    inherited_slope: bool  # whether the step took its first slope from the one before
    embedded: bool  # whether to undo the lower-order method that estimates the error

    def __call__(self, dynamics: Dynamics, sweep: Sweep, kept: Any, seeds: Tensor) -> tuple[Sweep]:
        dt, activations = kept
        totals, pushed, pulled = list(sweep.totals), [], []

        def pull_at(stage: int, cotangent: Tensor) -> Tensor:
            result, grads = dynamics.pull(activations[stage], cotangent, True)
            accumulate(totals, grads)
            pushed.append(cotangent)
            pulled.append(result)
            return result

        if self.embedded:
            # The outputs within the step count as well, although the embedded method has no interpolant.
            weights = constant((0.0, *self.tableau._estimates[0]), seeds)[:, None]
            seeds = seeds - weights * (dt * (sweep.cotangents.y + seeds[:, 0]))[:, None]
        cotangents = step_transpose(self.tableau, pull_at, sweep.cotangents, seeds, dt, self.inherited_slope)
        return (Sweep(cotangents, totals, sweep.strain and self._measure(sweep.strain, pushed, pulled, dt)),)

    def _measure(self, strain: Strain, pushed: list[Tensor], pulled: list[Tensor], dt: Tensor) -> Strain:
        scales = torch.stack([strain.unit.expand_as(dt), strain.unit * dt])[:, None]
        both = torch.stack([*pushed, *pulled]).unflatten(0, (2, -1)) * scales
        # The embedded sweep runs when steps may be wild. The maximum norm then has no squares to overflow.
        before, after = torch.linalg.vector_norm(both.flatten(1), torch.inf if self.embedded else 2, dim=1).unbind()
        latest = after / before.clamp(min=1e-18)
        return Strain(strain.unit, latest, strain.total + latest**self.tableau._error_power)


def reverse_opening(dynamics: Dynamics, sweep: Sweep, activations: Any) -> tuple[Sweep]:
    """Undo the evaluation of a leg's first slope."""
    (y, slope), totals = sweep.cotangents, list(sweep.totals)
    pulled, grads = dynamics.pull(activations, slope, True)
    accumulate(totals, grads)
    return (Sweep(Cotangents(y + pulled, torch.zeros_like(slope)), totals, sweep.strain),)


def discrete_gradients(trajectory: Trajectory, outputs: Outputs, cotangent: Tensor, measure: Measure) -> Gradients:
    """One sweep."""
    embedded, strains = measure == "each", []
    strain = None if measure == "nothing" else Strain(unit_of(cotangent), *[cotangent.new_zeros(())] * 2)
    problem, engine, tableau = trajectory.problem, trajectory.problem.engine, trajectory.problem.tableau
    (rows, width), (first, last) = problem.y0.shape, outputs.end_cotangents(cotangent)
    no_seeds = engine.pack(last.new_zeros(()).expand(rows, 1 + len(tableau.b), width))
    seeds = (no_seeds if x is None else x for x in outputs.seeds(cotangent, trajectory.reports))
    sweep: Any = Sweep(Cotangents(last, torch.zeros_like(last)), zero_totals(problem.field.parameters), strain)
    reverse = {inherited: engine.bind(ReverseStep(tableau, inherited, embedded)) for inherited in (False, True)}
    reverse_first = engine.bind(reverse_opening)
    with nullcontext() if trajectory.is_whole else engine.reevaluating():
        for index, kept, inherited in _last_first(trajectory):
            (sweep,) = reverse[inherited](sweep, kept, next(seeds))
            del kept
            if inherited and index in trajectory.openings:
                (sweep,) = reverse_first(sweep, trajectory.openings[index])
            if embedded:
                strains.append(engine.unpack(sweep).strain.latest.clone())
    sweep = engine.unpack(sweep)
    each = torch.stack(strains[::-1]).numpy(force=True) if strains else None
    return Gradients(sweep.cotangents.y + first, sweep.totals, sweep.strain and sweep.strain.total, each)


def _last_first(trajectory: Trajectory) -> Iterator[tuple[int, Any, bool]]:
    """Each step's index, its activations, and whether it inherited its first slope."""
    for index, _, y in trajectory.recomputed(span=1):
        yield index, trajectory.retake(index, y, "activations")[1], False
    inherited = bool(trajectory.openings) and trajectory.problem.tableau._solution_stage is not None
    for index in reversed(range(len(trajectory.kept))):
        yield index, trajectory.kept[index], inherited
