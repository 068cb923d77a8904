"""The continuous adjoint equation `a' = -a df/dy`, and the quadrature of `a df/dp` along it.

The backward state is `[y, a]`. When `y` is read from the forward solution, its half of the state is
still integrated, for its error estimate alone: it makes the steps follow `f` where `a` barely moves.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.engine import Dynamics
from odeadjoint.sensitivity.totals import accumulate
from odeadjoint.solvers import dense
from odeadjoint.solvers.attempt import Clock, Moment, Setting, moments
from odeadjoint.solvers.tableau import Tableau


class Window(NamedTuple):
    """Consecutive forward steps."""

    steps: Tensor  # (4, rows, count): the high and low start, the size, and the signed size
    stages: Tensor  # (rows, count, 1 + stages, width)


@dataclass(frozen=True)
class AdjointSystem:
    """The backward solve's clock is the negated local time. Its data is a `Window`, or None to backsolve."""

    tableau: Tableau

    def __call__(self, dynamics: Dynamics, window: Window | None, moment: Moment, z: Tensor) -> tuple[Tensor, None]:
        y, adjoint = self.split(window, moment, z)
        slope, activations = dynamics.linearize(moment.t, y)
        return torch.cat([slope, -dynamics.pull(activations, adjoint, False)[0]], dim=1), None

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


@dataclass(frozen=True)
class Quadrature:
    """Adds one backward step's share to the parameter gradients, by Gauss's rule of the method's order."""

    system: AdjointSystem

    def __call__(
        self, dynamics: Dynamics, setting: Setting, totals: list[Tensor], report: Tensor, stages: Tensor
    ) -> tuple[list[Tensor]]:
        high, low, size = report.unbind()
        tableau, totals = self.system.tableau, list(totals)
        dt = size * setting.course.direction
        nodes, weights = _gauss_rule((tableau.order + 1) // 2)
        for node, weight, moment in zip(
            nodes, weights, moments(setting.course, Clock(high, low), size, nodes), strict=True
        ):
            z = dense.interpolate(stages, dense.weights(tableau, torch.full_like(size, node), dt))
            y, adjoint = self.system.split(setting.data, moment, z)
            accumulate(totals, dynamics.pull(dynamics.linearize(moment.t, y)[1], adjoint * (dt * -weight), True)[1])
        return (totals,)


@functools.cache
def _gauss_rule(count: int) -> tuple[Any, Any]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return tuple(((nodes + 1) / 2).tolist()), tuple((weights / 2).tolist())
