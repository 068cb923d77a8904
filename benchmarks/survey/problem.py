"""What a problem of the survey consists of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Array = Any  # of PyTorch, NumPy or JAX
Ops = Any  # `TorchOps`, or its counterpart for NumPy or JAX
Values = SimpleNamespace  # the parameters and constants, by name
Field = Callable[[Ops, Array, Array, Values], Array]
Rng = np.random.Generator


def _rounded(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.float32).astype(np.float64)


@dataclass
class Problem:
    """An ODE and a loss. Arrays are rounded to float32, so that every dtype is given the same numbers.

    The gradient is taken for all of `parameters`. They should be of comparable size, or its norm would hide some.
    """

    f: Field
    y0: np.ndarray
    ts: np.ndarray
    parameters: dict[str, np.ndarray]
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    scale: np.ndarray = 1.0  # the size of each state, by which the loss divides it
    weights: np.ndarray = 1.0
    targets: np.ndarray = 0.0

    def __post_init__(self) -> None:
        for name in ("y0", "ts", "scale", "weights", "targets"):
            setattr(self, name, _rounded(getattr(self, name)))
        self.parameters = {name: _rounded(value) for name, value in self.parameters.items()}
        self.constants = {name: _rounded(value) for name, value in self.constants.items()}

    def loss(self, ys: Array, convert: Callable[[np.ndarray], Array] = np.asarray) -> Array:
        """Weighted least squares over all outputs but the first. `convert` makes arrays of the kind of `ys`."""
        return (convert(self.weights) * (ys[1:] / convert(self.scale) - convert(self.targets)) ** 2).sum()


def outputs(rng: Rng, end: float) -> np.ndarray:
    """The start and the end, and often some times between."""
    return np.linspace(0, end, rng.choice([2, 2, 4, 7, 12]))


def around(rng: Rng, **typical: ArrayLike) -> dict[str, np.ndarray]:
    """Each value, changed by up to a quarter."""
    return {name: np.asarray(value) * rng.uniform(0.75, 1.25, np.shape(value)) for name, value in typical.items()}
