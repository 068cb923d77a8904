"""The interpolant within one step."""

import torch
from torch import Tensor

from odeadjoint.core.host import constant
from odeadjoint.solvers.tableau import Tableau


def _weights(tableau: Tableau, fraction: Tensor, dt: Tensor) -> Tensor:
    """The weights of the slopes after the first, of shape (count, stages - 1, 1)."""
    degree = len(tableau._control_points)
    rising = constant(tuple(range(1, degree + 1)), fraction)
    falling = constant(tuple(range(degree - 1, -1, -1)), fraction)
    basis = fraction.pow(rising) * (1 - fraction).pow(falling) * dt
    return (basis[:, :, None] * constant(tableau._control_points, fraction)[:, 1:]).sum(dim=1)[:, :, None]


def interpolate(tableau: Tableau, stages: Tensor, fraction: Tensor, dt: Tensor) -> Tensor:
    """The states at `fraction` of steps of size `dt`.

    `stages` has shape (count, 1 + stages, width) and the other two (count, 1). The large weights
    multiply differences from the first slope, which are small, so little is lost to cancellation.
    """
    y, first = stages[:, 0], stages[:, 1]
    bend = ((stages[:, 2:] - first[:, None]) * _weights(tableau, fraction, dt)).sum(dim=1)
    return y + torch.addcmul(bend, fraction * dt, first)


def interpolate_transpose(tableau: Tableau, cotangent: Tensor, fraction: Tensor, dt: Tensor) -> Tensor:
    """The cotangent of `stages` in `interpolate`."""
    later = _weights(tableau, fraction, dt)
    first = (fraction * dt)[:, None] - later.sum(dim=1, keepdim=True)
    return torch.cat([torch.ones_like(first), first, later], dim=1) * cotangent[:, None]
