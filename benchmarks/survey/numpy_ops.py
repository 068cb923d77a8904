"""The operations of `TorchOps` in NumPy, with every switch and kink held on one branch.

Each array has one more axis at its end, along which it holds several evaluations. They may be complex.
"""

from collections.abc import Callable

import numpy as np

from benchmarks.survey.problem import Array

_INTEGERS = np.arange(1.0, 65.0)[:, None]


class NumpyOps:
    """Serves one call of a field. All that is not smooth comes down to asking whether some gap is positive.

    The answers are taken from `sides`, one for each question in turn. Without `sides`, the gaps themselves decide.
    """

    sin, exp, tanh, where = np.sin, np.exp, np.tanh, staticmethod(np.where)

    def __init__(self, sides: list[np.ndarray] | None = None) -> None:
        self.sides = [] if sides is None else sides
        self.gaps: list[np.ndarray] = []
        self.may_jump: list[bool] = []  # for each gap; false if the field is continuous across it
        self._decides = sides is None

    def _positive(self, gap: np.ndarray, may_jump: bool = False) -> np.ndarray:
        if self._decides:
            self.sides.append(gap[..., :1].real > 0)
        self.gaps.append(gap)
        self.may_jump.append(may_jump)
        return self.sides[len(self.gaps) - 1]

    def greater(self, a: Array, b: Array) -> Array:
        return self._positive(a - b, may_jump=True)

    def less(self, a: Array, b: Array) -> Array:
        return self.greater(b, a)

    def sign(self, x: Array) -> Array:
        return np.where(self.greater(x, 0), 1.0, -1.0)

    def searchsorted(self, knots: Array, x: Array) -> Array:
        return self.greater(x, knots).sum(0)

    def floor(self, x: Array) -> Array:
        """For a scalar from 0 to 64."""
        return self.searchsorted(_INTEGERS, x)

    def remainder(self, x: Array, period: Array) -> Array:
        return x - period * self.floor(x / period)

    def maximum(self, a: Array, b: Array) -> Array:
        return np.where(self._positive(a - b), a, b)

    def minimum(self, a: Array, b: Array) -> Array:
        return np.where(self._positive(a - b), b, a)

    def clamp(self, x: Array, low: Array, high: Array) -> Array:
        return self.minimum(self.maximum(x, low), high)

    def abs(self, x: Array) -> Array:
        return self.maximum(x, -x)

    def relu(self, x: Array) -> Array:
        return self.maximum(x, 0)

    def leaky_relu(self, x: Array, slope: float) -> Array:
        return self.maximum(x, slope * x)

    def sigmoid(self, x: Array) -> Array:
        return 1 / (1 + np.exp(-x))

    def softplus(self, x: Array) -> Array:
        return np.log(1 + np.exp(x))

    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        return np.einsum("...in,oin->...on", x, weight) + bias

    def branch(self, condition: Array, then: Callable[[], Array], otherwise: Callable[[], Array]) -> Array:
        return np.where(condition, then(), otherwise())

    def take(self, table: Array, index: Array) -> Array:
        return table[min(index.item(), len(table) - 1)]

    def unbind(self, y: Array) -> list[Array]:
        return [y[..., i, :] for i in range(y.shape[-2])]

    def stack(self, *parts: Array) -> Array:
        return np.stack(np.broadcast_arrays(*parts), axis=-2)
