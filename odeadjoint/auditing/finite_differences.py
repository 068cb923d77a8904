"""Checking a gradient against directional finite differences, which see what autograd cannot.

Inputs and gradients are flat real vectors. Sets of their entries are arrays of indices.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from odeadjoint.core.host import Array

_STEPS = (1e-3, 1e-4, 1e-5, 1e-6)  # relative to the direction
_AGREEMENT = 1e-3  # relative to the typical derivative in a random direction
_SIGNIFICANCE = 10  # how many times its own noise a discrepancy must be
_ROUNDING = 1e-13  # the relative rounding error of the loss


class Mismatch(NamedTuple):
    """A directional derivative that contradicts the gradient. `direction` has a root mean square of one."""

    entries: Array
    direction: Array
    derivative: float


class FiniteDifferences:
    """Difference quotients of a loss at `x`, along one fixed random direction restricted to sets of entries.

    `loss(shift, refinement)` is the loss at `x + shift`, or NaN. It solves with its tolerances multiplied by
    `refinement`, which shrinks with the step, so that the solver's error shows up as a spread between the quotients.
    """

    def __init__(self, loss: Callable[[Array, float], float], value: float, x: Array, gradient: Array) -> None:
        self._loss, self._values, self._gradient = loss, {1.0: value}, gradient
        self._direction = _random_direction(x, gradient)
        self._tolerance = _AGREEMENT * np.linalg.norm(gradient * self._direction)

    def check(self, blocks: list[Array]) -> list[Mismatch] | None:
        """The mismatches in these blocks of entries, or None if noise or curvature leaves the question open.

        All blocks are shifted together, so that a sound gradient costs two solves. The step shrinks until the central
        difference agrees with the gradient, or the one-sided quotients of two steps agree with each other.
        """
        entries, previous = np.concatenate(blocks), np.full(2, np.nan)
        for index, step in enumerate(_STEPS):
            quotients = self._quotients(entries, step)
            if self._discrepancy(entries, quotients) <= self._tolerance:
                return []
            noise = self._noise(np.concatenate([previous, quotients]), step)
            if self._discrepancy(entries, quotients) > _SIGNIFICANCE * noise:
                located = self._locate(blocks, _STEPS[index - 1]) if len(blocks) > 1 else []
                return located or [self._mismatch(entries, previous)]
            previous = quotients
        return None

    def _locate(self, blocks: list[Array], step: float) -> list[Mismatch]:
        """The mismatch of each block on its own, at a step that is known to work."""
        measured = [(block, self._quotients(block, step)) for block in blocks]
        return [
            self._mismatch(block, quotients)
            for block, quotients in measured
            if self._discrepancy(block, quotients) > max(self._noise(quotients, step), self._tolerance)
        ]

    def _quotients(self, entries: Array, step: float) -> Array:
        """The forward and the backward difference quotient."""
        shift, refinement = np.zeros_like(self._direction), step / _STEPS[0]
        if refinement not in self._values:
            self._values[refinement] = self._loss(shift, refinement)
        shift[entries] = step * self._direction[entries]
        changes = np.array([self._loss(sign * shift, refinement) for sign in (1, -1)]) - self._values[refinement]
        return changes / [step, -step]

    def _discrepancy(self, entries: Array, quotients: Array) -> float:
        return abs(quotients.mean() - self._gradient[entries] @ self._direction[entries])

    def _noise(self, quotients: Array, step: float) -> float:
        """The spread of the quotients. It also covers curvature, and a kink at which no derivative exists."""
        return np.ptp(quotients) + _ROUNDING * abs(self._values[1.0]) / step

    def _mismatch(self, entries: Array, quotients: Array) -> Mismatch:
        size = np.sqrt(np.mean(self._direction[entries] ** 2))
        return Mismatch(entries, self._direction[entries] / size, quotients.mean() / size)


def _random_direction(x: Array, gradient: Array) -> Array:
    """Each entry moves in proportion to its size, but at least to the size of those that the loss depends on most."""
    weighted, total = np.linalg.norm(gradient * x), np.linalg.norm(gradient)
    scale = np.maximum(np.abs(x), weighted / total if weighted else 1.0)
    generator = np.random.default_rng(0)
    return scale * generator.uniform(0.5, 1, len(x)) * generator.choice([-1, 1], len(x))


def split_into_blocks(tensors: list[Array], count: int) -> list[Array]:
    """At most `count` blocks of the entries of `tensors`: single entries if possible, or else single tensors."""
    share = count if sum(map(len, tensors)) <= count else max(count // len(tensors), 1)
    pieces = [piece for entries in tensors for piece in np.array_split(entries, min(share, len(entries)))]
    groups = np.array_split(np.arange(len(pieces)), min(count, len(pieces)))
    return [np.concatenate([pieces[index] for index in group]) for group in groups]
