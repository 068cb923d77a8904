"""Symplectic splitting methods for a separable field, `q' = v(p)` and `p' = F(t, q)`.

A step is a sequence of *drifts*, which move `q` and the time, and *kicks*, which move `p`. `f` is evaluated after each.
A kick must leave the force as it was and a drift the velocity, so every step checks that the field is separable.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.discovery import Watcher
from odeadjoint.core.errors import SolveError
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import as_real, fixed_noise, select, summable
from odeadjoint.core.isolation import isolated
from odeadjoint.core.layout import Layout
from odeadjoint.solvers.steppers.base import BackwardStep, Cotangents, Step, Stepper, TrialStep
from odeadjoint.solvers.steppers.explicit import add_weighted
from odeadjoint.solvers.tableau import Tableau

_Q, _P = 0, 1
_MEAN = 1  # the stage in whose place a step returns its mean slope
_ROUNDINGS = 64  # by which two evaluations may differ, as when a GPU sums in another order
_REMEDY = (
    "A symplectic method needs a dq/dt that depends only on p, and a dp/dt that depends only on q and t. "
    'For damping or a magnetic force, use another method, such as "tsit5".'
)


class NotSeparable(SolveError, ValueError):
    """A symplectic method was given a field that is not separable."""


class Move(NamedTuple):
    """A drift of `q` or a kick of `p`, over this share of the step."""

    part: int
    weight: float


class SplittingTableau(Tableau):
    """The nodes of a splitting, and Hermite's cubic through the first, the mean and the last slope of its step.

    Its stage matrix gives only the nodes, since `q` and `p` have different weights.
    """

    def __init__(self, moves: Sequence[Move], order: int) -> None:
        matrix, dense = np.zeros((len(moves) + 1,) * 2), np.zeros((len(moves) + 1, 3))
        matrix[1:-1, 0] = list(itertools.accumulate(weight * (part == _Q) for part, weight in moves[:-1]))
        matrix[-1, _MEAN] = 1
        dense[[0, _MEAN, -1]] = (1, -2, 1), (0, 3, -2), (0, -1, 1)
        self._define(matrix, matrix[-1], 1, [], dense.tolist())
        self.order, self.dense_order, self._error_power = order, min(order, 3), order + 1
        self._hash = hash(self._key)


@dataclass(frozen=True)
class Symplectic(Stepper):
    """The method that takes these `moves`, of which drifts and kicks alternate."""

    moves: tuple[Move, ...]
    share_of_q: Fraction = Fraction(1, 2)  # of a row's width, which an engine may cut into samples

    why_no_continuous_adjoint = "the method is symplectic"
    fixed_step_failure = f"f is not separable in the step from {{}}. {_REMEDY}"
    fixed_step_error = NotSeparable

    def for_layout(self, layout: Layout) -> "Symplectic":
        widths = layout.assemble([leaf.width for leaf in layout.leaves])
        if not (isinstance(widths, tuple | list) and len(widths) == 2):
            raise TypeError("a symplectic method needs y0 to be a pair (q, p), and f to return (dq/dt, dp/dt)")
        width_of_q = sum(leaf.width for leaf in layout.leaves if leaf.path.startswith("[0]"))
        return replace(self, share_of_q=Fraction(width_of_q, layout.width or 1))

    def check_field(self, new_field: Callable[[], EagerField], times: Tensor, y0: Tensor) -> None:
        """Probe `f` near the start. The steps cannot see what acts only on the gradient, as at rest."""
        field, (q0, p0), (start, later) = new_field(), self._parts(y0), times
        q, p = q0 + _nudge(q0, 0.01), p0 + _nudge(p0, 0.25)
        base, is_p = _joined(q, p), _joined(torch.zeros_like(q), torch.ones_like(p)) > 0
        field.probe(later, base, Watcher)
        for fault, time, other, mask in (
            ("dp/dt depends on p", later, _joined(q, p / 2), is_p),
            ("dq/dt depends on q or t", start, _joined(q0 + _nudge(q0, 0.05), p), ~is_p),
        ):
            if detail := _dependence(field, [(later, base), (time, other)], mask):
                raise NotSeparable(f"f is not separable: {detail.format(fault)}. {_REMEDY}")

    def step(self, step: Step) -> TrialStep:
        slopes = [step.slope(0, step.y) if step.first_slope is None else step.first_slope]
        parts, y = self._parts(step.y), step.y
        for stage, (part, weight) in enumerate(self.moves, start=1):
            parts[part] = add_weighted(parts[part], step.dt, [weight], [self._parts(slopes[-1])[part]])
            y = _joined(*parts)
            if step.state_only and stage == len(self.moves):
                return TrialStep(y, slopes)
            slopes.append(step.slope(stage, y))
        penalty = self._penalty(step.y.detach(), y.detach(), [x.detach() for x in slopes])
        slopes[_MEAN] = _joined(self._mean(_Q, slopes), self._mean(_P, slopes))
        return TrialStep(y, slopes, penalty=penalty)

    def step_vjp(self, step: BackwardStep) -> Cotangents:
        (of_y, *seeds), after, moved = step.seeds(), step.after, step.dt.sign().abs()
        pulled = after.y + step.vjp(len(self.moves), torch.addcmul(seeds[-1], after.slope, moved))
        for stage, (part, weight) in reversed(list(enumerate(self.moves))):
            parts = self._parts(torch.addcmul(seeds[_MEAN], step.dt, pulled))
            of_slope = _joined(*(x * weight if i == part else torch.zeros_like(x) for i, x in enumerate(parts)))
            if stage:
                pulled = pulled + step.vjp(stage, of_slope)
        # A row that did not move handed its first slope on unchanged.
        return Cotangents(of_y + pulled, torch.addcmul(seeds[0] + of_slope, after.slope, 1 - moved))

    def _parts(self, x: Tensor) -> list[Tensor]:
        end = x.shape[1] * self.share_of_q.numerator // self.share_of_q.denominator
        return [x[:, :end], x[:, end:]]

    def _mean(self, part: int, slopes: list[Tensor]) -> Tensor:
        pairs = zip(self.moves, slopes, strict=False)
        first, *rest = (self._parts(slope)[part] * move.weight for move, slope in pairs if move.part == part)
        return sum(rest, first)

    def _penalty(self, y: Tensor, y_new: Tensor, slopes: list[Tensor]) -> Tensor:
        """Above one in a row whose last kick has changed the force, or whose last drift the velocity."""
        before, after = self._parts(y)[_Q], self._parts(y_new)[_Q]
        force_change = _row_sum((self._parts(slopes[-1])[_P] - self._parts(slopes[0])[_P]).abs())
        # Forces that nearly cancel are uncertain by as much as a rounding of `q` changes them.
        floors = 0.0, force_change * (_row_sum(after.abs()) / _row_sum((after - before).abs())) / max(after.shape[1], 1)
        first, second = (
            _count_changes(self._parts(a)[part], self._parts(b)[part], floors[part])
            for (part, _), (a, b) in zip(self.moves[-2:], itertools.pairwise(slopes[-3:]), strict=True)
        )
        return (first + second) * 2


def verlet() -> Symplectic:
    """The Stormer-Verlet method in its velocity form: kick, drift, kick."""
    moves = (Move(_P, 1 / 2), Move(_Q, 1.0), Move(_P, 1 / 2))
    return Symplectic(SplittingTableau(moves, order=2), moves)


def yoshida4() -> Symplectic:
    """Yoshida's (1990) composition of three Verlet steps. They start with a drift, so no kick lies outside the step."""
    outer = 1 / (2 - 2 ** (1 / 3))
    half = Move(_Q, outer / 2), Move(_P, outer), Move(_Q, (1 - outer) / 2)
    moves = (*half, Move(_P, 1 - 2 * outer), *reversed(half))
    return Symplectic(SplittingTableau(moves, order=4), moves)


def _joined(q: Tensor, p: Tensor) -> Tensor:
    return torch.cat([q, p], dim=1)


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(dim=1, keepdim=True)


def _count_changes(a: Tensor, b: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    """How many entries of each row differ by more than rounding. Those that are not finite do not count."""
    size = a.abs() + b.abs()
    limit = (size + _row_sum(size) / max(a.shape[1], 1) + floor) * (_ROUNDINGS / 4 * torch.finfo(a.dtype).eps)
    return _row_sum(torch.where((a - b).abs() > limit, torch.ones_like(a), 0.0))


def _nudge(x: Tensor, share: float) -> Tensor:
    """An arbitrary change of up to this `share` of each entry. A zero takes its size from its row, or else one."""
    largest = x.abs().amax(dim=1, keepdim=True) if x.numel() else x
    return select(x != 0, x, largest.where(largest > 0, 1.0)) * (share / 4 * (3 + fixed_noise(x)))


def _dependence(field: EagerField, points: list[tuple[Tensor, Tensor]], mask: Tensor) -> str:
    """How the masked slope, or its gradient for a parameter, differs between two points. `{}` stands for the fault."""
    if _count_changes(*(field(t, y).where(mask, 0.0) for t, y in points)).any():
        return "{}"
    if not (parameters := list(field.parameters)):
        return ""
    activations, cotangent = [field.linearize(t, y)[1] for t, y in points], fixed_noise(points[0][1]) * mask
    with isolated(field.parameters):
        gradients = [field.vjp(x, cotangent, True)[1] for x in activations]
    for parameter, *pair in zip(parameters, *gradients, strict=False):
        a, b = (_dense(x, parameter) for x in pair)
        if (a - b).norm() > field.gradient_eps**0.5 * (a.norm() + b.norm()):
            return f"{{}} as soon as {field.guard.name_of(parameter)}, which requires grad, changes"
    return ""


def _dense(gradient: Any, parameter: Tensor) -> Tensor:
    return parameter.new_zeros(()).real if gradient is None else as_real(summable(gradient).to_dense())
