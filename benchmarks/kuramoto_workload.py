"""The Kuramoto-Sivashinsky equation by finite differences, and a reference that uses no contestant's solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp

Roll = Callable[[Any, int, int], Any]  # NumPy's, PyTorch's or JAX's
_IMAGINARY_STEP = 1e-30


@dataclass(frozen=True)
class Kuramoto:
    """`u' = -a u_xx - b u_xxxx - c u u_x` on a periodic interval, in float64. It is chaotic at this length.

    The loss is the mean square of the outputs, and its gradient is for `(a, b, c)` and the initial state.
    """

    points: int = 64
    length: float = 22.0
    duration: float = 20.0
    outputs: int = 21

    @property
    def coefficients(self) -> np.ndarray:
        return np.ones(3)

    @property
    def y0(self) -> np.ndarray:
        angle = 2 * np.pi * np.arange(self.points) / self.points
        return np.cos(angle) * (1 + np.sin(angle)) + 0.5 * np.sin(3 * angle + 1)

    @property
    def times(self) -> np.ndarray:
        return np.linspace(0, self.duration, self.outputs)

    def stiff(self, roll: Roll, u: Any, coefficients: Any) -> Any:
        curvature = self._second_derivative(roll, u)
        return -coefficients[0] * curvature - coefficients[1] * self._second_derivative(roll, curvature)

    def nonstiff(self, roll: Roll, u: Any, coefficients: Any) -> Any:
        square = u * u
        return coefficients[2] * (roll(square, 1, -1) - roll(square, -1, -1)) * (self.points / self.length / 4)

    def _second_derivative(self, roll: Roll, u: Any) -> Any:
        return (roll(u, 1, -1) - 2 * u + roll(u, -1, -1)) * (self.points / self.length) ** 2

    def reference(self) -> np.ndarray:
        """The gradient by complex steps: one row for each input, all solved together by SciPy's DOP853."""
        inputs = np.hstack([self.coefficients, self.y0])
        inputs = inputs + 1j * _IMAGINARY_STEP * np.eye(len(inputs))
        coefficients, y0 = inputs[:, :3].T[:, :, None], inputs[:, 3:]

        def f(t: float, y: np.ndarray) -> np.ndarray:
            u = y.reshape(y0.shape)
            return (self.stiff(np.roll, u, coefficients) + self.nonstiff(np.roll, u, coefficients)).ravel()

        # Step control does not see the imaginary parts, so a bound keeps the steps stable for them too.
        longest = 2 / (16 * (self.points / self.length) ** 4)
        options = {"t_eval": self.times, "rtol": 1e-12, "atol": 1e-12, "max_step": longest}
        ys = solve_ivp(f, (0, self.duration), y0.ravel(), "DOP853", **options).y
        return (ys.reshape(len(inputs), -1) ** 2).mean(axis=1).imag / _IMAGINARY_STEP
