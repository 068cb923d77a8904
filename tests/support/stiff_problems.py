"""Three classic stiff problems (Hairer and Wanner, section IV.10), with values and gradients from SciPy's Radau."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.integrate import solve_ivp

from support.helpers import to_numpy


def robertson(y, k):
    slow, back, fast = k[0] * y[0], k[2] * y[1] * y[2], k[1] * y[1] * y[1]
    return [back - slow, slow - back - fast, fast]


def hires(y, k):
    bound = k[2] * y[5] * y[7] - 1.81 * y[6]
    return [
        -k[0] * y[0] + 0.43 * y[1] + k[1] * y[2] + 0.0007,
        k[0] * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        k[1] * y[1] + k[0] * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
        -k[2] * y[5] * y[7] + 0.69 * y[3] + k[0] * y[4] - 0.43 * y[5] + 0.69 * y[6],
        bound,
        -bound,
    ]


def van_der_pol(y, k):
    return [y[1], k[0] * (1 - y[0] * y[0]) * y[1] - y[0]]


@dataclass(frozen=True)
class Problem:
    field: Callable
    y0: tuple
    rates: tuple
    times: tuple

    def torch_field(self, t, y, rates):
        return torch.stack(self.field(y.unbind(-1), rates.unbind(-1)), dim=-1)

    @property
    def weights(self):
        """Of each output in the loss."""
        return np.cos(np.arange(len(self.times) * len(self.y0))).reshape(len(self.times), -1)

    def radau_steps(self, rtol, atol):
        return len(self._radau(lambda t, y: self.field(y, self.rates), self.y0, rtol=rtol, atol=atol).t) - 1

    @functools.cache  # noqa: B019
    def reference(self):
        """The states and the loss's gradient. The forward sensitivities' slopes come from complex steps."""
        rates, tiny = np.array(self.rates), 1e-30
        nudged = rates[:, None] * (1 + 1j * tiny * np.eye(len(rates)))

        def with_sensitivities(t, z):
            z = z.reshape(len(self.y0), -1)
            slopes = np.array(self.field(z[:, :1] + 1j * tiny * z[:, 1:], nudged))
            return np.hstack([slopes[:, :1].real, slopes.imag / tiny]).ravel()

        z0 = np.pad(np.array(self.y0)[:, None], ((0, 0), (0, len(rates)))).ravel()
        z = self._radau(with_sensitivities, z0, t_eval=self.times, rtol=1e-9, atol=1e-13).y.T
        z = z.reshape(len(self.times), len(self.y0), -1)
        return z[:, :, 0], np.einsum("ti,tip->p", self.weights, z[:, :, 1:]) / rates

    def _radau(self, f, y0, **options):
        return solve_ivp(f, (self.times[0], self.times[-1]), y0, "Radau", **options)


PROBLEMS = {
    "robertson": Problem(robertson, (1.0, 0.0, 0.0), (0.04, 3e7, 1e4), (0, 0.01, 0.4, 4, 40)),
    "hires": Problem(hires, (1.0, 0, 0, 0, 0, 0, 0, 0.0057), (1.71, 8.32, 280.0), (0, 1, 10, 100, 321.8122)),
    "van_der_pol": Problem(van_der_pol, (2.0, 0.0), (1000.0,), (0, 500, 1000, 1500, 2000)),
}
D5 = [0.71582707, 9.1855348e-6, 0.28416375]  # Robertson's state at t = 40


def assert_agrees_with_radau(rig, problem, dtype, rtol, atol):
    """Solves by kvaerno5, checks the values and the gradient of the rates, and returns the solution's `stats`."""
    (expected, gradient), rates = problem.reference(), rig.leaf(problem.rates, dtype)
    options = {"args": (rates,), "method": "kvaerno5", "rtol": rtol, "atol": atol}
    solution = rig.solve(problem.torch_field, rig.tensor(problem.y0, dtype), problem.times, **options)
    (solution.ys * rig.tensor(problem.weights, dtype)).sum().backward()
    np.testing.assert_allclose(to_numpy(solution.ys), expected, rtol=10 * rtol, atol=10 * atol)
    np.testing.assert_allclose(to_numpy(rates.grad), gradient, rtol=20 * rtol)
    return solution.stats


def tracking(rate, amplitude=1.0, speed=1.0):
    """Prothero and Robinson's problem, whose solution from `amplitude` is `amplitude * cos(speed * t)` at any rate."""
    return lambda t, y: -rate * (y - amplitude * torch.cos(speed * t)) - amplitude * speed * torch.sin(speed * t)


def relaxation(y, stiffness, pull, library):
    x, v = y[..., 0], y[..., 1]
    return library.stack([v, stiffness * ((1 - x * x) * v - pull * x)], -1)


def decay_with_a_numpy_backward(wrap=lambda backward: backward):
    """`-1e5 * y`, with a backward pass that autograd can neither batch nor differentiate."""

    class Decay(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: -1e5 * y)
        backward = staticmethod(wrap(lambda ctx, grad: torch.from_numpy(-1e5 * grad.detach().numpy())))

    return Decay.apply
