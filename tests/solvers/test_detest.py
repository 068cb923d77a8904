"""The non-stiff problems of Hull, Enright, Fellen and Sedgwick (1972), less the five-body C5, against SciPy."""

import functools
import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import odeadjoint as oa

TIMES = np.linspace(0, 20, 11)


def linear(matrix):
    return lambda t, y: y.new_tensor(matrix) @ y, np.eye(len(matrix))[0]


def chain(rates):
    return linear(np.diag(-np.append(rates, 0.0)) + np.diag(rates, -1))


def diffusion(size):
    return linear(np.eye(size, k=1) + np.eye(size, k=-1) - 2 * np.eye(size))


def orbit(eccentricity):
    start = [1 - eccentricity, 0, 0, math.sqrt((1 + eccentricity) / (1 - eccentricity))]
    return lambda t, y: torch.cat([y[2:], -y[:2] / y[:2].norm() ** 3]), start


def second_order(acceleration, start):
    return lambda t, y: torch.stack([y[1], acceleration(t, *y)]), start


def spiral(t, y):
    radius = y[:2].norm()
    return torch.stack([-y[1] - y[0] * y[2] / radius, y[0] - y[1] * y[2] / radius, y[0] / radius])


PROBLEMS = {
    "A1": (lambda t, y: -y, [1]),
    "A2": (lambda t, y: -(y**3) / 2, [1]),
    "A3": (lambda t, y: y * t.cos(), [1]),
    "A4": (lambda t, y: y / 4 * (1 - y / 20), [1]),
    "A5": (lambda t, y: (y - t) / (y + t), [4]),
    "B1": (lambda t, y: torch.stack([2 * (y[0] - y[0] * y[1]), y[0] * y[1] - y[1]]), [1, 3]),
    "B2": (linear(np.array([[-1, 1, 0], [1, -2, 1], [0, 1, -1.0]]))[0], [2, 0, 1]),
    "B3": (lambda t, y: torch.stack([-y[0], y[0] - y[1] ** 2, y[1] ** 2]), [1, 0, 0]),
    "B4": (spiral, [3, 0, 0]),
    "B5": (lambda t, y: torch.stack([y[1] * y[2], -y[0] * y[2], -0.51 * y[0] * y[1]]), [0, 1, 1]),
    "C1": chain(np.ones(9)),
    "C2": chain(np.arange(1.0, 10)),
    "C3": diffusion(10),
    "C4": diffusion(51),
    **{f"D{number}": orbit(0.2 * number - 0.1) for number in range(1, 6)},
    "E1": second_order(
        lambda t, x, v: -v / (t + 1) - (1 - 0.25 / (t + 1) ** 2) * x, [0.671396707141803, 0.0954005144474744]
    ),
    "E2": second_order(lambda t, x, v: (1 - x**2) * v - x, [2, 0]),
    "E3": second_order(lambda t, x, v: x**3 / 6 - x + 2 * (2.78535 * t).sin(), [0, 0]),
    "E4": second_order(lambda t, x, v: 0.032 - 0.4 * v**2, [30, 0]),
    "E5": second_order(lambda t, x, v: (1 + v**2).sqrt() / (25 - t), [0, 0]),
}


@functools.cache
def scipy_solution(name):
    f, y0 = PROBLEMS[name]

    def field(t, y):
        return f(torch.tensor(t, dtype=torch.float64), torch.tensor(y)).numpy()

    return solve_ivp(field, (0, 20), np.array(y0, dtype=float), "DOP853", TIMES, rtol=1e-13, atol=1e-13).y.T


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize(
    ("dtype", "method", "tolerance"),
    [
        (torch.float32, "tsit5", 1e-6),
        (torch.float32, "dopri8", 1e-6),
        (torch.float64, "tsit5", 1e-9),
        (torch.float64, "dopri5", 1e-9),
        (torch.float64, "dopri8", 1e-10),
    ],
)
def test_agrees_with_scipy(name, dtype, method, tolerance):
    f, y0 = PROBLEMS[name]
    # Where stability limits its steps, DOP853's dense output errs by 100 tolerances, as SciPy's does.
    asked = tolerance / 10 if method == "dopri8" else tolerance
    with torch.no_grad():
        ys = oa.solve(f, torch.tensor(y0, dtype=dtype), TIMES, method=method, rtol=asked, atol=asked).ys
    expected = scipy_solution(name)
    # The periods of the orbits depend on their energy, so their errors grow with the square of time.
    growth = 2000 if name[0] == "D" or name == "B1" else 100
    assert ys.dtype == dtype
    assert np.abs(ys.numpy() - expected).max() <= growth * tolerance * np.abs(expected).max()
