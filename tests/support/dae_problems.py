"""Index-1 DAEs. Each reference eliminates the algebraic variables by hand, and solves the ODE that is left by SciPy."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import brentq


def weights_like(ys):
    """Those of `helpers.loss_of`."""
    return np.cos(np.arange(ys.size)).reshape(ys.shape)


def differences(function, x, share=1e-4):
    """The gradient of a scalar `function` by central differences, with steps in proportion to each entry."""
    x = np.asarray(x, dtype=float)
    steps = np.diag(share * np.where(x != 0, np.abs(x), 1e-3))
    return np.array([(function(x + step) - function(x - step)) / (2 * step.sum()) for step in steps])


def integrate(f, x0, times, method="LSODA"):
    found = solve_ivp(f, (times[0], times[-1]), x0, method, times, rtol=1e-12, atol=1e-15)
    assert found.success
    return found.y.T


@dataclass(frozen=True)
class Dae:
    """`f(t, y, p)` and `mass(p)` take tensors, and `solution(y0, p, times)` arrays."""

    f: Callable
    mass: Callable
    solution: Callable
    y0: tuple
    p: tuple
    times: tuple
    units: tuple = (1.0,)  # of the state, in the loss

    @functools.cached_property
    def reference(self):
        """The states, and the gradients of their weighted sum for `y0` and for the logarithm of `p`."""

        def loss(y0, p):
            ys = self.solution(np.array(y0), np.array(p), self.times)
            return (ys / self.units * weights_like(ys)).sum()

        of_y0, of_p = differences(lambda x: loss(x, self.p), self.y0), differences(lambda x: loss(self.y0, x), self.p)
        return self.solution(np.array(self.y0), np.array(self.p), self.times), of_y0, of_p * self.p


def _robertson(y, p):
    fast = p[1] * y[1] ** 2
    slow = p[2] * y[1] * y[2] - p[0] * y[0]
    return slow, -slow - fast, y[0] + y[1] + y[2] - p[3]


def _robertson_solution(y0, p, times):
    xs = integrate(lambda t, x: _robertson([*x, p[3] - x.sum()], p)[:2] / p[4:], y0[:2], times)
    return np.column_stack([xs, p[3] - xs.sum(axis=1)])


# The parameters are three rates, the total, and two entries of the mass matrix.
ROBERTSON = Dae(
    lambda t, y, p: torch.stack(_robertson(y.unbind(-1), p), dim=-1),
    lambda p: torch.diag(torch.cat([p[4:], p.new_zeros(1)])),
    _robertson_solution,
    y0=(1.0, 0.0, 0.0),
    p=(0.04, 3e7, 1e4, 1.0, 1.0, 1.0),
    times=(0.0, 0.4, 4.0, 40.0),
    units=(1.0, 1e-4, 1.0),
)


def _node_currents(t, u, p, lib):
    """The amplifier of Hairer and Wanner, section VI.1: what flows into each node, but for the capacitors."""
    diode, source = 1e-6 * (lib.exp((u[1] - u[2]) / 0.026) - 1), p[3] * lib.sin(200 * np.pi * t)
    return (
        (source - u[0]) / 1000,
        (6 - 2 * u[1]) / 9000 - 0.01 * diode,
        diode - u[2] / 9000,
        (6 - u[3]) / p[4] - 0.99 * diode,
        -u[4] / 9000,
    )


def _capacitances(p):
    across = p.new_tensor([[1.0, -1.0], [-1.0, 1.0]])
    return torch.block_diag(p[0] * across, p[1].reshape(1, 1), p[2] * across)


def _amplifier_solution(y0, p, times):
    """The ODE is for the voltages `x` of the three capacitors."""

    def voltages(t, x):
        def currents(u2, u5):
            return _node_currents(t, (u2 + x[0], u2, x[1], u5 + x[2], u5), p, np)

        u2 = brentq(lambda u: sum(currents(u, 0.0)[:2]), x[1] - 20, x[1] + 1, xtol=1e-15)
        u5 = sum(currents(u2, 0.0)[3:]) / (1 / p[4] + 1 / 9000)
        return u2 + x[0], u2, x[1], u5 + x[2], u5

    x0 = [y0[0] - y0[1], y0[2], y0[3] - y0[4]]
    xs = integrate(lambda t, x: np.array(_node_currents(t, voltages(t, x), p, np))[[0, 2, 3]] / p[:3], x0, times)
    return np.array([voltages(t, x) for t, x in zip(times, xs, strict=True)])


# The parameters are three capacitances, the input's amplitude and a resistance. `y0` is not consistent.
AMPLIFIER = Dae(
    lambda t, y, p: torch.stack(_node_currents(t, y.unbind(-1), p, torch), dim=-1),
    _capacitances,
    _amplifier_solution,
    y0=(0.5, 3.5, 3.0, 7.0, 1.0),
    p=(1e-6, 2e-6, 3e-6, 0.4, 9000.0),
    times=(0.0, 0.002, 0.006, 0.0115),
)
