"""The parameters' gradients in a continuous adjoint: the integral of `a df/dp` over the backward steps.

Step control sees nothing of `df/dp`, which may vary much faster than `f` does, as when parameters start at zero.
So unless the steps are fixed, each rule estimates its own error.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from odeadjoint.core.host import Array, upload
from odeadjoint.core.totals import accumulate, zero_totals
from odeadjoint.core.vector_field import VectorField
from odeadjoint.sensitivity.adjoint_equation import AdjointSystem, TryAdjointStep
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.solvers import dense
from odeadjoint.solvers.bodies import State
from odeadjoint.solvers.control import Scheme
from odeadjoint.solvers.segment import Moment, SegmentInputs
from odeadjoint.solvers.steppers.explicit import ExplicitRungeKutta, add_weighted
from odeadjoint.solvers.tableau import Tableau
from odeadjoint.solvers.tape import Block, Record

Rule = list[tuple[float, float]]  # nodes in [0, 1] and their weights

_SLACK = 10.0
_GAUSS_PIECES = (4, 32, 256)  # per backward step, in successive tries


class Integral(NamedTuple):
    """The parameter gradients so far, with what is needed to judge each."""

    totals: list[Tensor]
    variations: list[Tensor]  # the summed magnitudes of the pieces
    errors: list[Tensor]  # the summed magnitudes of their error estimates
    activity: Tensor  # the integral of |a f|, which shows how large a gradient's terms are before they cancel


class Quadrature(Protocol):
    """A running integral is a value that the engine may have packed, so a backward solve can go back to it."""

    attempt: TryAdjointStep  # that the backward solve must repeat
    in_attempt: bool  # whether the attempt carries the integral in its state. If not, `add` takes each block.

    def zero(self) -> Any: ...

    def add(self, integral: Any, block: Block) -> Any: ...

    def read(self, integral: Any) -> Integral:
        """With one entry for each parameter."""

    def allowed_error(self, steps: int) -> float:
        """Relative to a parameter's variation."""


class ByStages:
    """The method's own weights integrate what its stages kept, with no further evaluation of `f`."""

    in_attempt = True

    def __init__(self, problem: Problem, passes_outputs: bool) -> None:
        stepping, self._problem = problem.backward, problem
        stepper = stepping.lean_stepper or stepping.scheme.stepper
        if passes_outputs and problem.plan.is_asynchronous and type(stepper) is ExplicitRungeKutta:
            # An FSAL slope is stale after each output. One more evaluation in a step costs less than a wait there.
            stepper = ExplicitRungeKutta(stepper.tableau._without_fsal())
        scheme = stepping.scheme._replace(stepper=stepper)
        self._sizes = tuple(x.numel() for x in problem.field.parameters)
        system = AdjointSystem(problem.tableau, _weighted_stages(scheme), self._sizes)
        self.attempt: TryAdjointStep = _TrySummingStep(scheme, system)

    @staticmethod
    def suits(problem: Problem) -> bool:
        """A stage's gradients are summed over rows before any row has accepted its step, and kept as one vector."""
        y0, parameters = problem.y0, problem.field.parameters
        kinds = {(x.dtype, x.device, x.layout) for x in parameters}
        return len(y0) == 1 and kinds == {(y0.dtype, y0.device, y0.layout)}

    def zero(self) -> Integral:
        zeros = [self._problem.y0.new_zeros(sum(self._sizes))]
        return Integral(zeros, zeros, zeros, self._problem.y0.new_zeros(()))

    def add(self, integral: Any, block: Block) -> Any:
        return integral

    def read(self, integral: Any) -> Integral:
        *vectors, activity = self._problem.plan.unpack(integral)
        totals, variations, errors = (vector.split(self._sizes) for (vector,) in vectors)
        shaped = [total.view(x.shape) for total, x in zip(totals, self._problem.field.parameters, strict=True)]
        return Integral(shaped, [x.sum() for x in variations], [x.sum() for x in errors], activity)

    def allowed_error(self, steps: int) -> float:
        """Like the state, it may err by a tolerance in each step."""
        rtol = self._problem.backward_rtol
        return min(rtol * max(_SLACK, 2 * steps), _lobatto_limit(rtol, self._problem.backward.scheme.tableau))


class ByGauss:
    """Evaluations of its own, in this many `pieces` of each step."""

    in_attempt = False

    def __init__(self, problem: Problem, pieces: int) -> None:
        self._problem, self._pieces = problem, pieces if problem.field.parameters else 0
        scheme, system = problem.backward.scheme, AdjointSystem(problem.tableau)
        self.attempt = TryAdjointStep(scheme, system)
        self._body = problem.plan.bind(_GaussRule(system, scheme.tableau, not problem.backward.is_fixed))

    def zero(self) -> Integral:
        totals = zero_totals(self._problem.field.parameters)
        norms = [torch.zeros((), dtype=x.dtype.to_real(), device=x.device) for x in totals]
        return Integral(totals, norms, norms, self._problem.y0.new_zeros(()))

    def add(self, integral: Any, block: Block) -> Any:
        for report, stages in zip(block.reports, block.columns.stages, strict=False):
            for index in range(self._pieces):
                piece = np.concatenate([report[:3], np.outer([index, 1], np.full(report.shape[1], 1 / self._pieces))])
                (integral,) = self._body(block.inputs, integral, upload(piece[:, :, None], self._problem.y0), stages)
        return integral

    def read(self, integral: Any) -> Integral:
        return self._problem.plan.unpack(integral)

    def allowed_error(self, steps: int) -> float:
        return _lobatto_limit(self._problem.backward_rtol, self.attempt.scheme.tableau)


def quadratures(problem: Problem, passes_outputs: bool) -> Iterator[tuple[Quadrature, str]]:
    """Those to try in turn, each with what to say if it was needed."""
    if ByStages.suits(problem):
        yield ByStages(problem, passes_outputs), ""
    yield ByGauss(problem, 1), ""
    for pieces in _GAUSS_PIECES:
        yield ByGauss(problem, pieces), f"parameter gradients varied so fast that they took {pieces} pieces per step"


def unresolved_parameter(problem: Problem, integral: Integral, allowed: float) -> Tensor | None:
    """One whose quadrature error is too large."""
    _, variations, errors, activity = integral
    if not errors or problem.backward.is_fixed:
        return None
    norms = torch.stack([x.to(activity) for x in (*errors, *variations, activity)]).numpy(force=True)
    error, scale = norms[: len(errors)], norms[len(errors) :]
    # A gradient that is all rounding error, such as that of a bias before a normalisation, has no scale.
    noise = 100 * problem.field.gradient_eps * scale.max()
    excess = np.flatnonzero(error > allowed * scale[:-1] + noise)
    return problem.field.parameters[excess[0]] if len(excess) else None


def _node_count(tableau: Tableau, estimate_error: bool) -> int:
    return max((tableau.order + 1) // 2, 2 if estimate_error else 1)


def _lobatto_limit(rtol: float, tableau: Tableau) -> float:
    """The estimate is that of a rule two orders below the one in use."""
    return _SLACK * rtol ** (1 - 1 / _node_count(tableau, True))


def _weighted_stages(scheme: Scheme) -> frozenset[int]:
    tableau = scheme.tableau
    rows = [tableau.b, tableau._estimates[0]] if scheme.control else [tableau.b]
    return frozenset({0, tableau._solution_stage or 0, *(i for row in rows for i, weight in enumerate(row) if weight)})


class _TrySummingStep(TryAdjointStep):
    """Its `State.sums` are the `Integral`, and what the slope that a step inherits has kept."""

    def __call__(self, field: VectorField, inputs: SegmentInputs, state: State) -> tuple[State, Tensor, Record]:
        after, report, (_, stages, (dt, samples, *_)) = super().__call__(field, inputs, state)
        ((total,), (variation,), (error,), activity), first = state.sums
        tableau, weight = self.scheme.tableau, -dt.view(1)
        samples, accepted, zero = [samples[0] if first is None else first, *samples[1:]], weight != 0, weight - weight

        def integrated(weights: Sequence[float]) -> Tensor:
            return add_weighted(zero, weight, weights, samples).where(accepted, zero)  # a rejected step may hold NaN

        share = integrated(tableau.b)
        if self.scheme.control:
            variation, error = variation + share.abs(), error + integrated(tableau._estimates[0]).abs()
            slope, adjoint = stages[0, 1].chunk(2)[0], stages[0, 0].chunk(2)[1]
            activity = activity + _norm((slope * adjoint * weight).where(accepted, zero))
        if tableau._solution_stage:
            first = samples[tableau._solution_stage].where(accepted, first)
        integral = Integral([total + share], [variation], [error], activity)
        return after._replace(sums=(integral, first)), report, Record()


@dataclass(frozen=True)
class _GaussRule:
    """Of the method's order. Lobatto's rule with as many nodes, which is two orders lower, estimates the error."""

    system: AdjointSystem
    tableau: Tableau  # of the backward steps
    estimate_error: bool

    def __call__(
        self, field: VectorField, inputs: SegmentInputs, integral: Integral, piece: Tensor, stages: Tensor
    ) -> tuple[Integral]:
        """`piece` stacks the step's high and low start and its size, and the part's first and length as fractions."""
        high, low, size, first, length = piece.unbind()
        dt = size * inputs.bounds.direction

        activities: list[Tensor] = []

        @functools.cache
        def integrand(node: float) -> Sequence[Tensor | None]:
            fraction = torch.add(first, length, alpha=node)
            offset = torch.addcmul(low, fraction, size)
            z = dense.interpolate(stages, dense.weights(self.tableau, fraction, dt))
            moment = Moment(inputs.bounds.field_time(high, offset), high, offset)
            y, adjoint = self.system.split(inputs.data, moment, z)
            (slope, activations), cotangent = field.linearize(moment.t, y), adjoint * (-dt * length)
            if not activities:
                activities.append(_norm(slope * cotangent))
            return field.vjp(activations, cotangent, True)[1]

        def apply(rule: Rule) -> list[Tensor]:
            sums = zero_totals(integral.totals)
            for node, weight in rule:
                accumulate(sums, [None if grad is None else grad * weight for grad in integrand(node)])
            return sums

        nodes = _node_count(self.tableau, self.estimate_error)
        shares, (totals, variations, errors) = apply(_gauss(nodes)), map(list, integral[:3])
        accumulate(totals, shares)
        if self.estimate_error:
            accumulate(variations, [_norm(share) for share in shares])
            accumulate(errors, [_norm(a - b) for a, b in zip(shares, apply(_lobatto(nodes)), strict=True)])
        return (Integral(totals, variations, errors, integral.activity + activities[0]),)


def _norm(x: Tensor) -> Tensor:
    return x.abs().sum()


def _on_unit_interval(nodes: Array, weights: Array) -> Rule:
    return list(zip(((nodes + 1) / 2).round(15).tolist(), (weights / 2).tolist(), strict=True))


@functools.cache
def _gauss(count: int) -> Rule:
    return _on_unit_interval(*legendre.leggauss(count))


@functools.cache
def _lobatto(count: int) -> Rule:
    polynomial = legendre.Legendre.basis(count - 1)
    nodes = np.concatenate([[-1], polynomial.deriv().roots().real, [1]])
    return _on_unit_interval(nodes, 2 / (count * (count - 1) * polynomial(nodes) ** 2))
