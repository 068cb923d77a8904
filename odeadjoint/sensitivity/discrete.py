"""The bodies of the discrete adjoint: the exact transpose of the accepted steps and of the dense output."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from odeadjoint.core.host import select, unit_for
from odeadjoint.core.totals import accumulate, zero_totals
from odeadjoint.core.vector_field import ParameterizedField, VectorField
from odeadjoint.sensitivity.crossing_terms import CrossingSweep, add_crossing_term, start_sweep
from odeadjoint.solvers.bodies import ReplayStep
from odeadjoint.solvers.control import Scheme
from odeadjoint.solvers.held_field import MapResiduals
from odeadjoint.solvers.segment import SegmentInputs
from odeadjoint.solvers.steppers.base import BackwardStep, Cotangents
from odeadjoint.solvers.tape import Residuals

_WILD = 1e30


class HLambda(NamedTuple):
    """The step size times the rate at which the cotangent changes, `h |J^T v| / |v|`."""

    unit: Tensor  # about one over the cotangent's size, so that squares stay in range
    sums: Tensor  # over the steps: of the power with which a step's error grows, and of ones


class Sweep(NamedTuple):
    """What the backward loop carries."""

    cotangents: Cotangents
    totals: list[Tensor]
    h_lambda: HLambda | None
    memory: Any  # the stepper's
    crossings: CrossingSweep | None = None


@dataclass(frozen=True)
class InitSweep:
    """Starts from the last state's cotangent. The `largest` of any output is given if `h_lambda` is wanted."""

    scheme: Scheme
    in_phase: bool

    def __call__(self, field: ParameterizedField, last: Tensor, largest: Tensor | None) -> tuple[Sweep]:
        h_lambda = None if largest is None else HLambda(unit_for(largest), last.new_zeros(2))
        cotangents = Cotangents(last, torch.zeros_like(last))
        memory = self.scheme.stepper.init_backward(last, self.in_phase)
        crossings = start_sweep(last, self.scheme.slots) if self.scheme.has_terms else None
        return (Sweep(cotangents, zero_totals(field.parameters), h_lambda, memory, crossings),)


@dataclass(frozen=True)
class ReverseStep:
    """Pulls a sweep back through one step."""

    scheme: Scheme

    def __call__(
        self, field: VectorField, sweep: Sweep, seeds: Tensor | None, residuals: Residuals | None, *start: Any
    ) -> tuple[Sweep]:
        """Without `residuals`, the step is replayed from `start`: its segment's inputs, its report and its state."""
        stepper = self.scheme.stepper
        residuals = residuals or ReplayStep(self.scheme, "activations")(field, *start)[1]

        (dt, activations, own, held), totals, crossings = residuals, list(sweep.totals), sweep.crossings
        step = BackwardStep(
            field, dt, activations, own, sweep.cotangents, seeds, sweep.h_lambda is not None, totals, sweep.memory
        )
        if held and held.of_map:
            _pull_through_map(step, held.of_map, self.scheme.slots)
        if crossings:
            crossings = add_crossing_term(step, held, crossings, stepper.tableau._solution_stage)
        cotangents, h_lambda = stepper.step_vjp(step), sweep.h_lambda
        if held and self.scheme.is_fsal:  # each step has evaluated its own first slope
            cotangents = _pull_first_slope(field, cotangents, held.first_activations, totals)
        if h_lambda:
            term = self._measure(step, h_lambda.unit)
            h_lambda = h_lambda._replace(sums=h_lambda.sums + torch.stack([term, torch.ones_like(term)]))
        return (Sweep(cotangents, totals, h_lambda, step.memory, crossings),)

    def _measure(self, step: BackwardStep, unit: Tensor) -> Tensor:
        if not step.products:
            return torch.zeros_like(unit) if step.cancellation is None else step.cancellation
        pushed, pulled = zip(*step.products, strict=True)
        scales = torch.stack([unit.expand_as(step.dt), unit * step.dt])[:, None]
        both = (torch.stack([*pushed, *pulled]).unflatten(0, (2, -1)) * scales).flatten(1)
        before, after = torch.linalg.vector_norm(both, dim=1).unbind()
        # Once a sweep has overflowed, it shows nothing of earlier steps.
        ratio = (after / before.clamp(min=1e-18)).clamp(max=_WILD ** (1 / (power := self.scheme.tableau._error_power)))
        return (ratio**power).where(before - before == 0, 0.0)


def opening_activations(field: VectorField, inputs: SegmentInputs, y: Tensor) -> tuple[Any]:
    """The activations of the FSAL slope with which a segment starts from `y`."""
    start = inputs.bounds.start
    return (field.linearize(inputs.bounds.field_time(start, torch.zeros_like(start)), y)[1],)


def reverse_opening(field: VectorField, sweep: Sweep, activations: Any, inputs: Any, y: Tensor | None) -> tuple[Sweep]:
    """Pull back the FSAL slope with which a segment starts. Without `activations`, it is evaluated again at `y`."""
    if y is not None:
        (activations,) = opening_activations(field, inputs, y)
    totals = list(sweep.totals)
    return (sweep._replace(cotangents=_pull_first_slope(field, sweep.cotangents, activations, totals), totals=totals),)


def _pull_through_map(step: BackwardStep, residuals: MapResiduals, slots: int) -> None:
    after, rows = step.after.y, residuals.rows > 0
    cotangent = functional.pad(select(rows, after, 0.0), (0, slots))
    pulled, gradients = step.field.vjp(residuals.activations, cotangent, True)
    if not step.field.skips(torch.ones_like(rows)):  # then the map runs in each step, perhaps outside its domain
        gradients = [None if x is None else select(residuals.rows.sum() > 0, x, 0.0) for x in gradients]
    accumulate(step.totals, gradients)
    step.after = step.after._replace(y=select(rows, pulled, after))


def _pull_first_slope(field: VectorField, cotangents: Cotangents, activations: Any, totals: list[Tensor]) -> Cotangents:
    pulled, grads = field.vjp(activations, cotangents.slope, True)
    accumulate(totals, grads)
    return Cotangents(cotangents.y + pulled, torch.zeros_like(cotangents.slope))
