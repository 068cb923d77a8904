"""The continuous adjoint equation `a' = -a df/dy`, and the quadrature of `a df/dp` along it.

The backward state is `[y, a]`. When `y` is read from the forward solution, its half of the state is
still integrated, for its error estimate alone: it makes the steps follow `f` where `a` barely moves.

Step control sees nothing of `df/dp`, which may vary much faster than `f` does, as when parameters start at zero.
So each quadrature estimates its own error.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from odeadjoint.core.engine import Dynamics
from odeadjoint.core.host import Array, constant
from odeadjoint.sensitivity.totals import accumulate, zero_totals
from odeadjoint.solvers import dense
from odeadjoint.solvers.attempt import Moment, Setting
from odeadjoint.solvers.tableau import Tableau

Rule = list[tuple[float, float]]  # nodes in [0, 1] and their weights


class Window(NamedTuple):
    """Consecutive forward steps."""

    steps: Tensor  # (4, rows, count): the high and low start, the size, and the signed size
    stages: Tensor  # (rows, count, 1 + stages, width)


@dataclass(frozen=True)
class AdjointSystem:
    """The backward solve's clock is the negated local time. Its data is a `Window`, or None to backsolve."""

    tableau: Tableau  # of the forward steps
    sampled: tuple[int, ...]  # the stages at which to keep `a df/dp`

    def __call__(self, dynamics: Dynamics, window: Window | None, moment: Moment, z: Tensor) -> tuple[Tensor, Any]:
        y, adjoint = self.split(window, moment, z)
        slope, activations = dynamics.linearize(moment.t, y)
        pulled, grads = dynamics.pull(activations, adjoint, moment.stage in self.sampled)
        return torch.cat([slope, -pulled], dim=1), tuple(grads) if moment.stage in self.sampled else None

    def split(self, window: Window | None, moment: Moment, z: Tensor) -> tuple[Tensor, Tensor]:
        y, adjoint = z.chunk(2, dim=1)
        return (y if window is None else self._look_up(window, moment)).contiguous(), adjoint.contiguous()

    def _look_up(self, window: Window, moment: Moment) -> Tensor:
        high, low, size, dt = window.steps.unbind()
        elapsed = (-moment.high - high) - (moment.offset + low)
        index = (elapsed > size).sum(dim=1, keepdim=True).clamp(max=size.shape[1] - 1)
        fraction = (elapsed / size.clamp(min=torch.finfo(size.dtype).tiny)).gather(1, index).clamp(0.0, 1.0)
        stages = window.stages.gather(1, index[:, :, None, None].expand(-1, 1, *window.stages.shape[2:]))
        return dense.interpolate(stages[:, 0], dense.weights(self.tableau, fraction, dt.gather(1, index)))


class Integral(NamedTuple):
    """The parameter gradients so far, with what is needed to judge each."""

    totals: list[Tensor]
    norms: list[Tensor]  # for each, the summed norms of its pieces, and those of their error estimates
    activity: Tensor  # the integral of |a f|, which shows how large a gradient's terms are before they cancel


@dataclass(frozen=True)
class StageQuadrature:
    """Adds the share of one backward step to the parameter gradients, with no further evaluation of `f`.

    The method's own weights integrate what its stages kept, and those of its error estimate judge the result.
    That is a sum over rows, so they must share their steps.
    """

    tableau: Tableau
    estimate_error: bool

    @functools.cached_property
    def sampled(self) -> tuple[int, ...]:
        weighted = {stage for row in self._rows for stage, weight in enumerate(row) if weight}
        return tuple(sorted({0, self.tableau._solution_stage or 0, *weighted}))

    @functools.cached_property
    def _weights(self) -> tuple[tuple[float, ...], ...]:
        return tuple(tuple(-row[stage] for stage in self.sampled) for row in self._rows)

    @property
    def _rows(self) -> tuple[tuple[float, ...], ...]:
        return (self.tableau.b, self.tableau._estimates[0]) if self.estimate_error else (self.tableau.b,)

    def __call__(
        self, dynamics: Dynamics, integral: Integral, first: Any, kept: Any, stages: Tensor
    ) -> tuple[Integral, Any]:
        """`first` is what the step's first slope kept, if it came from before. Also returns that for the next step."""
        dt, samples = kept
        samples = [samples[0] or first, *samples[1:]]
        weights = constant(self._weights, dt) * dt
        totals, norms = list(integral.totals), list(integral.norms)
        for index, grads in enumerate(zip(*(samples[stage] for stage in self.sampled), strict=True)):
            if (sums := _weighted_sums(weights, grads, totals[index])) is not None:
                totals[index] = totals[index] + sums[0]
                if self.estimate_error:
                    norms[index] = norms[index] + sums.abs().reshape(2, -1).sum(dim=1)
        activity = integral.activity
        if self.estimate_error:
            width = stages.shape[2] // 2
            activity = activity + _norm(stages[0, 1, :width] * stages[0, 0, width:] * dt)
        last = self.tableau._solution_stage
        return Integral(totals, norms, activity), samples[last] if last else None


def _weighted_sums(weights: Tensor, grads: Sequence[Tensor | None], like: Tensor) -> Tensor | None:
    """One sum of `grads` for each row of `weights`. It is no matrix product, which TF32 would round."""
    if all(x is None for x in grads):
        return None
    terms = torch.stack([torch.zeros_like(like) if x is None else x.to_dense() if x.is_sparse else x for x in grads])
    factors = weights if weights.device == like.device and weights.dtype == like.dtype else weights.to(like)
    return (factors.view(*factors.shape, *[1] * like.ndim) * terms).sum(dim=1)


@dataclass(frozen=True)
class GaussQuadrature:
    """Adds the share of a part of one backward step to the parameter gradients, from evaluations of its own.

    It uses Gauss's rule of the method's order. Unless the steps are fixed, Lobatto's rule with as many nodes,
    which is two orders lower, estimates the error.
    """

    system: AdjointSystem
    tableau: Tableau  # of the backward steps
    estimate_error: bool

    @property
    def nodes(self) -> int:
        return max((self.tableau.order + 1) // 2, 2 if self.estimate_error else 1)

    def __call__(
        self, dynamics: Dynamics, setting: Setting, integral: Integral, piece: Tensor, stages: Tensor
    ) -> tuple[Integral]:
        """`piece` stacks the step's high and low start and its size, and the part's first and length as fractions."""
        high, low, size, first, length = piece.unbind()
        dt = size * setting.course.direction

        activities: list[Tensor] = []

        @functools.cache
        def integrand(node: float) -> Sequence[Tensor | None]:
            fraction = torch.add(first, length, alpha=node)
            offset = torch.addcmul(low, fraction, size)
            z = dense.interpolate(stages, dense.weights(self.tableau, fraction, dt))
            moment = Moment(setting.course.field_time(high, offset), high, offset)
            y, adjoint = self.system.split(setting.data, moment, z)
            (slope, activations), cotangent = dynamics.linearize(moment.t, y), adjoint * (-dt * length)
            if not activities:
                activities.append(_norm(slope * cotangent))
            return dynamics.pull(activations, cotangent, True)[1]

        def apply(rule: Rule) -> list[Tensor]:
            sums = zero_totals(integral.totals)
            for node, weight in rule:
                accumulate(sums, [None if grad is None else grad * weight for grad in integrand(node)])
            return sums

        shares, totals, norms = apply(_gauss(self.nodes)), list(integral.totals), list(integral.norms)
        accumulate(totals, shares)
        if self.estimate_error:
            pairs = zip(shares, apply(_lobatto(self.nodes)), strict=True)
            accumulate(norms, [torch.stack([_norm(a), _norm(a - b)]) for a, b in pairs])
        return (Integral(totals, norms, integral.activity + activities[0]),)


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
