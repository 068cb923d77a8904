"""The interpolant within one step."""

import torch
from torch import Tensor

from odeadjoint.core.host import constant
from odeadjoint.solvers.tableau import Tableau


def weights(tableau: Tableau, fraction: Tensor, dt: Tensor) -> Tensor:
    """The weights for the states at `fraction` of steps of size `dt`, both of shape (count, 1).

    The result has shape (count, stages, 1). It weighs the first slope, and each later slope's
    difference from it. Those differences are small, so the large weights lose little to cancellation.
    """
    degree = len(tableau._control_points)
    rising = constant(tuple(range(1, degree + 1)), fraction)
    falling = constant(tuple(range(degree - 1, -1, -1)), fraction)
    basis = fraction.pow(rising) * (1 - fraction).pow(falling)
    later = (basis[:, :, None] * constant(tableau._control_points, fraction)[:, 1:]).sum(dim=1)
    return (torch.cat([fraction, later], dim=1) * dt)[:, :, None]


def interpolate(stages: Tensor, weights: Tensor) -> Tensor:
    """The states, from `stages` of shape (count, 1 + stages, width)."""
    y, first = stages[:, 0], stages[:, 1]
    bend = ((stages[:, 2:] - first[:, None]) * weights[:, 1:]).sum(dim=1)
    return y + torch.addcmul(bend, weights[:, 0], first)


def transposed_weights(weights: Tensor) -> Tensor:
    """The derivative of `interpolate` with respect to each of `stages`."""
    first = weights[:, :1] - weights[:, 1:].sum(dim=1, keepdim=True)
    return torch.cat([torch.ones_like(first), first, weights[:, 1:]], dim=1)
