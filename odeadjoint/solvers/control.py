"""Choosing step sizes: the error norm, the PID controller and the first step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.switches.roles import Role, Roles
from odeadjoint.core.switches.table import Switches
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.solvers.steppers.base import Stepper
from odeadjoint.solvers.steppers.explicit import add_weighted
from odeadjoint.solvers.tableau import Tableau
from odeadjoint.solvers.tape import StepReport

FIRST_ERROR = 0.1  # what the first step aims at, in tolerances
_TINY, HUGE = 1e-30, 1e30
LEAST_ERROR = 1e-20  # the controller takes no squared error to be smaller
STRETCH = 1.01  # by which a step may grow in order to land on its target
UNDERFLOW_ROUNDINGS, UNDERFLOW_SIZE = 1e-4, 1e-32  # a step underflows below so many roundings of the time, or this size


@dataclass(frozen=True)
class PID:
    """The gains of the step size controller (Soderlind 2003, Digital filters in adaptive time-stepping).

    `i=1` alone is the textbook controller. `p` damps oscillations of the step size, which appear
    when stability limits it: try `PID(p=0.4, i=0.3)` if many steps are rejected.
    """

    p: float = 0.0
    i: float = 1.0
    d: float = 0.0

    def __post_init__(self) -> None:
        if not (all(map(math.isfinite, (self.p, self.i, self.d))) and self.i > 0):
            raise ValueError(f"the gains must be finite and i must be positive, but they are {self}")

    @property
    def _weights(self) -> tuple[float, float, float]:
        """The weights of the logarithms of the last three errors, latest first."""
        return self.p + self.i + self.d, -self.p - 2 * self.d, self.d


def _squared_norm(x: Tensor) -> Tensor:
    return (x * x).sum(dim=1, keepdim=True)


class Control(NamedTuple):
    """How adaptive steps are sized."""

    gains: PID = PID()
    safety: float = 0.9
    least_factor: float = 0.1  # with `most_factor`, the range of one step's size over the last one's
    most_factor: float = 10.0
    first_step: float | None = None
    shortest_step: float = 0.0  # a finite step of this size is accepted whatever its error
    squared_norm: Callable[[Tensor], Tensor] = _squared_norm  # of each row of errors, given in tolerances
    dead_band: tuple[float, float] | None = None  # factors within which an accepted step keeps its size


_ONLY_SWITCHES = Roles()


class Scheme(NamedTuple):
    """A method with its step size control."""

    stepper: Stepper
    control: Control | None  # None for fixed steps
    checks_finite: bool = True  # or else fixed steps carry NaN along, as plain arithmetic does
    slots: int = 0  # in which the switches of `f` are held
    has_terms: bool = False  # whether their crossings add terms to a gradient
    eps: float = 0.0  # the precision of their operands
    roles: Roles = _ONLY_SWITCHES  # of the slots

    @property
    def tableau(self) -> Tableau:
        return self.stepper.tableau

    @property
    def is_fsal(self) -> bool:
        return self.tableau._solution_stage is not None

    @property
    def locates(self) -> bool:
        """Whether any slot has a margin, whose crossings steps must find."""
        return self.slots > len(self.roles) or Role.SWITCH in self.roles or Role.EVENT in self.roles

    def holding(self, table: Switches, has_terms: bool) -> "Scheme":
        stepper = self.stepper.for_jumps() if table.count else self.stepper
        return self._replace(stepper=stepper, slots=table.count, has_terms=has_terms, eps=table.eps, roles=table.roles)

    @property
    def report_entries(self) -> int:
        return len(StepReport._fields) + (self.slots and 2 + self.slots)


class Proposal(NamedTuple):
    """The controller's memory, each entry of shape (rows, 1)."""

    size: Tensor
    last_error: Tensor  # the logarithms of the squared errors of the last two accepted steps
    earlier_error: Tensor
    last_reach: Tensor | None = None  # for a stiff method: the size that would have suited the last accepted step


def squared_error(
    stepper: Stepper,
    rule: Control,
    tolerances: Tolerances,
    y: Tensor,
    y_new: Tensor,
    slopes: Sequence[Tensor],
    dt: Tensor,
) -> Tensor:
    """The squared local error in units of the tolerance. It is NaN or infinite if the step is."""
    tableau, weight = (
        stepper.tableau,
        dt / torch.addcmul(tolerances.atol, tolerances.rtol, torch.maximum(y.abs(), y_new.abs())),
    )
    poison = _nan_unless_finite(y_new, slopes, [tableau.b, tableau._estimates[0]])
    fine, *others = [rule.squared_norm(add_weighted(poison, weight, row, slopes)) for row in stepper.error_weights]
    for row in tableau._estimates[1:]:  # DOP853's coarse estimate
        fine = fine * (fine / (fine + 0.01 * rule.squared_norm(add_weighted(poison, weight, row, slopes)) + _TINY))
    return sum(others, fine)


def zero_if_finite(tableau: Tableau, y_new: Tensor, slopes: Sequence[Tensor]) -> Tensor:
    """What stands in for the error of a fixed step: zero, or NaN if the step is not finite."""
    return _nan_unless_finite(y_new, slopes, [tableau.b]).sum(dim=1, keepdim=True)


def _nan_unless_finite(y_new: Tensor, slopes: Sequence[Tensor], covered: Sequence[Sequence[float]]) -> Tensor:
    """Zeros, with NaN wherever the state or a slope with no weight in `covered` is not finite."""
    total = sum((slope for slope, *weights in zip(slopes, *covered, strict=True) if not any(weights)), y_new)
    return total - total


def propose(rule: Control, power: int, memory: Proposal, size: Tensor, error: Tensor, accepted: Tensor) -> Proposal:
    """The next step size, after a step of `size` whose squared error was `error`."""
    error, scale = error.clamp(min=LEAST_ERROR), -0.5 / power
    factor = error.pow(scale)
    gains, last, earlier = rule.gains, memory.last_error, memory.earlier_error
    if (gains.p, gains.i, gains.d) != (0, 1, 0):
        log_error = error.log()
        weights = gains._weights
        filtered = scale * (weights[0] * log_error + weights[1] * last + weights[2] * earlier)
        # The history says nothing about a rejected step, which must simply shrink.
        factor = torch.where(accepted, filtered.exp(), factor)
        last, earlier = torch.where(accepted, log_error.clamp(min=-18.0), last), torch.where(accepted, last, earlier)
    reach = memory.last_reach
    if reach is not None:
        factor, reach = _predict(factor, size * error.clamp(min=1e-4).pow(scale), reach, accepted)
    factor = (factor * rule.safety).clamp(rule.least_factor, rule.most_factor)
    if rule.dead_band:
        factor = factor.masked_fill(accepted & (factor >= rule.dead_band[0]) & (factor <= rule.dead_band[1]), 1.0)
    return Proposal(size * factor, last, earlier, reach)


def _predict(factor: Tensor, reach: Tensor, last_reach: Tensor, accepted: Tensor) -> tuple[Tensor, Tensor]:
    """Expect steps that have shrunk to shrink on (Gustafsson 1994), or every other one fails on the way into a jump."""
    trend = (reach / last_reach).clamp(0.2, 1.0)
    return torch.where(accepted, factor * trend, factor), torch.where(accepted, reach, last_reach)


def first_step(
    tableau: Tableau,
    tolerances: Tolerances,
    y: Tensor,
    slope: Tensor,
    span: Tensor,
    slope_after: Callable[[Tensor], Tensor],
) -> Tensor:
    """A first step size (Hairer, Norsett and Wanner, section II.4), in a form that ignores the unit of time.

    `slope_after(h)` is the slope at the end of an Euler step of size `h`.
    """
    scale = torch.addcmul(tolerances.atol, tolerances.rtol, y.abs())
    size, rate = _squared_norm(y / scale).sqrt(), _squared_norm(slope / scale).sqrt()
    cautious = span * 1e-6
    guess = torch.where((size > 1) & (rate > _TINY), 0.01 * size / rate, cautious)
    guess = torch.minimum(torch.maximum(guess, cautious * 1e-6), span)
    curvature = _squared_norm((slope_after(guess) - slope) / scale).sqrt() / guess
    # If each derivative is `pace` times the last, the error is `constant * rate / pace * (pace * h) ** power`.
    pace = torch.maximum(curvature / rate.clamp(min=_TINY), 1 / span)
    accurate = (FIRST_ERROR / tableau._error_constant * pace / rate.clamp(min=_TINY)).pow(
        1 / tableau._error_power
    ) / pace
    chosen = torch.minimum(torch.minimum(100 * guess, accurate), span)
    return torch.where(chosen > cautious * 1e-6, chosen, guess)
