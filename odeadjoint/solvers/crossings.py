"""Locating the crossings of held switches, from a polynomial through each margin within a step.

The fused kernels do the same in compiler/per_row/kernels/switches.h.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from odeadjoint.core.host import constant

NODES = tuple(((1 - np.cos(np.linspace(0, np.pi, 5))) / 2).round(15).tolist())  # fractions at which margins are read
POINTS = 9  # evenly spaced, around each of which a parabola stands for the polynomial
REACH = 0.6 / (POINTS - 1)  # of a parabola, to either side
ROUGHNESS = 2e-3  # the largest last coefficient, relative to the margin, of a polynomial that can be trusted
FAR = 1e30  # stands for no crossing
FAINT = 1e-33  # below which a margin has lost its digits
FARTHEST = 32.0  # steps ahead, beyond which a forecast is mostly rounding
MOST_RETURNS = 6  # straight back through a switch, with no ordinary step between, before a row counts as sliding
SLACK_GROWTH = 8.0  # at most. It starts gently, because one stall is often just the rounding of the time.
SHORTEST_SHARE = 1e-4  # of the interval. A rough margin shortens no step below it.
CLEARANCE = 1e3  # roundings over which a difference is taken
GOLDEN = 0.618034  # whose multiples make a pattern that never repeats
TRUSTED_ERROR = 1e4  # above it, a step says nothing of where a crossing lies
SOON = 64.0  # roundings of its time within which an event follows the one before at once
STEPS_TO_EVENT = (
    16.0  # after a step that ran far past an event, the next is at most so many times as long as the way there
)
SHARED_WITH_KERNELS = (
    *("REACH", "ROUGHNESS", "FAR", "FARTHEST", "FAINT", "MOST_RETURNS", "SLACK_GROWTH"),
    *("SHORTEST_SHARE", "CLEARANCE", "GOLDEN", "TRUSTED_ERROR", "SOON", "STEPS_TO_EVENT"),
)


@functools.cache
def weights() -> tuple[tuple[float, ...], ...]:
    """From margins at `NODES` to the value, slope and half the curvature at each point, and two last coefficients."""
    basis, points = np.linalg.inv(chebyshev.chebvander(2 * np.array(NODES) - 1, 4)), np.linspace(-1, 1, POINTS)
    rows = [chebyshev.chebval(points, chebyshev.chebder(basis, k)).T * scale for k, scale in enumerate((1, 2, 2))]
    return tuple(map(tuple, np.concatenate([*rows, 0.1 * basis[3:4], basis[4:]]).round(13).tolist()))


class Forecast(NamedTuple):
    """For each row and slot."""

    fraction: Tensor  # of the step, at which the margin first turns negative. It may lie beyond the step.
    slope: Tensor  # of the margin at the end, for the whole step
    size: Tensor  # the largest reading
    tail: Tensor  # the size of the last coefficients


def forecast(margins: Tensor) -> Forecast:
    """`margins` has shape (nodes, rows, slots), and is finite."""
    size = margins.abs().amax(dim=0).clamp(min=torch.finfo(margins.dtype).tiny)
    last = margins[-1] / size
    # Differences from the last reading keep its value exact, and a constant margin free of noise.
    found = (constant(weights(), margins)[:, :, None, None] * (margins / size - last)).sum(dim=1)
    value, slope, bend, tail = found.split(POINTS)
    value, points = value + last, constant(tuple(np.linspace(0, 1, POINTS).tolist()), margins)[:, None, None]
    offset = 2 * value / ((slope * slope - 4 * value * bend).sqrt() - slope)  # to the zero at which it falls
    is_near = (offset >= -REACH) & (offset <= torch.where(points < 1, REACH, FAR)) & (points + offset >= 0)
    fractions = torch.where(is_near, points + offset, torch.where(value < 0, points - REACH, FAR))
    fraction = torch.where(margins[0] < 0, 0.0, fractions.amin(dim=0).clamp(min=0.0))
    return Forecast(fraction, slope[-1] * size, size, tail.abs().sum(dim=0) * size)


def bisected(margins: Tensor, just_before: Tensor) -> Tensor:
    """The fraction to try next if the polynomial cannot be trusted: halfway to the first negative reading.

    It is one if only the last is negative, and not the one `just_before` it.
    """
    fraction = torch.where(margins[-1] < 0, torch.ones_like(just_before), FAR)
    for node, reading in reversed(list(enumerate([*margins[:-1], just_before]))):
        fraction = fraction.masked_fill(reading < 0, (NODES[max(node - 1, 0)] + NODES[node]) / 2)
    return fraction
