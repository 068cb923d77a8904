"""The data of the hybrid benchmark, and float64 references that use no contestant's solver.

Arrays hold float32 numbers, so that every contestant and the reference solve the same problem.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline
from torch import Tensor, nn

SUBSTEPS = 6  # of the references' RK4, between two knots or jumps


def _rounded(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32)


def _rk4(f: Callable[[float, Tensor], Tensor], y: Tensor, start: float, end: float) -> Tensor:
    h = (end - start) / SUBSTEPS
    for t in start + h * np.arange(SUBSTEPS):
        k1 = f(t, y)
        k2 = f(t + h / 2, y + h / 2 * k1)
        k3 = f(t + h / 2, y + h / 2 * k2)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + f(t + h, y + h * k3))
    return y


def _gradient(loss: Tensor, inputs: list[Any]) -> np.ndarray:
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, inputs)]).numpy()


def oral_kinetics(gut: Any, concentration: Any, absorption: Any, elimination: Any, volume: Any) -> list[Any]:
    return [-absorption * gut, absorption * gut / volume - elimination * concentration]


def saturable_kinetics(gut: Any, concentration: Any, absorption: Any, most: Any, half: Any, volume: Any) -> list[Any]:
    """Elimination follows Michaelis and Menten."""
    return [-absorption * gut, absorption * gut / volume - most * concentration / (half + concentration)]


@dataclass
class Doses:
    """Oral doses at each subject's own times, with two observations after each.

    The result is the gradient of the sum of squared concentrations in each subject's three log parameters.
    """

    subjects: int = 1000
    doses: int = 10
    tol: float = 1e-5

    def __post_init__(self) -> None:
        rng, shape = np.random.default_rng(0), (self.doses, self.subjects)
        gaps = rng.uniform(8, 16, shape)
        fractions = np.stack([rng.uniform(0.05, 0.3, shape), rng.uniform(0.6, 0.95, shape)], axis=1)
        self.dose_times, self.amounts = _rounded(gaps.cumsum(0) - gaps), _rounded(rng.uniform(2, 6, shape))
        self.sample_times = _rounded(self.dose_times[:, None] + fractions * gaps[:, None])  # (dose, 2, subject)
        self.log_parameters = _rounded(np.log([1.2, 0.1, 0.5]) + 0.25 * rng.normal(size=(self.subjects, 3)))

    def reference(self) -> np.ndarray:
        """From the closed form, a sum of Bateman functions."""
        logs = torch.tensor(self.log_parameters, dtype=torch.float64, requires_grad=True)
        absorption, elimination, volume = logs.exp().T
        ages = torch.tensor(self.sample_times[:, :, None].astype(float) - self.dose_times).relu()
        shapes = (torch.exp(-elimination * ages) - torch.exp(-absorption * ages)) / (absorption - elimination)
        concentrations = (torch.tensor(self.amounts) * shapes).sum(2) * absorption / volume
        return _gradient(concentrations.square().sum(), [logs])


@dataclass
class Cde:
    """A neural CDE on natural cubic splines through time and noisy waves. Each contestant fits them beforehand.

    The result is the gradient of the final state's mean square in the weights.
    """

    rows: int = 256
    knots: int = 100
    channels: int = 4
    hidden: int = 16
    width: int = 64
    tol: float = 1e-4

    def __post_init__(self) -> None:
        rng, shape = np.random.default_rng(0), (self.rows, self.channels)
        self.times = _rounded(np.linspace(0, 1, self.knots))
        waves = np.sin(rng.uniform(2, 12, shape) * self.times[:, None, None] + rng.uniform(0, 2 * np.pi, shape))
        self.values = _rounded(waves + 0.05 * rng.normal(size=waves.shape))
        self.values[..., 0] = self.times[:, None]
        self.y0 = _rounded(rng.normal(size=(self.rows, self.hidden)))
        layers = pairwise([self.hidden, self.width, self.hidden * self.channels])
        self.weights = [_rounded(rng.uniform(-1, 1, size) / a**0.5) for a, b in layers for size in ((b, a), b)]

    def spline(self) -> CubicSpline:
        return CubicSpline(self.times.astype(float), self.values.astype(float), bc_type="natural")

    def network(self) -> nn.Module:
        """From states to matrices of shape (hidden, channels)."""
        first, second = nn.Linear(self.hidden, self.width), nn.Linear(self.width, self.hidden * self.channels)
        net = nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Unflatten(-1, (self.hidden, self.channels)))
        net.load_state_dict(dict(zip(net.state_dict(), map(torch.tensor, self.weights), strict=True)))
        return net

    def reference(self) -> np.ndarray:
        net, slopes, y = self.network().double(), self.spline().derivative(), torch.tensor(self.y0).double()
        for start, end in pairwise(self.times.tolist()):
            y = _rk4(lambda t, y: (net(y) * torch.tensor(slopes(t))[:, None]).sum(-1), y, start, end)
        return _gradient(y.square().mean(), list(net.parameters()))


@dataclass
class Jacobian:
    """One oral dose with saturable elimination, observed at each subject's own times.

    The result is the Jacobian of the concentrations in four shared log parameters, of shape (time, subject, 4).
    """

    subjects: int = 24
    observations: int = 11
    tol: float = 1e-5

    def __post_init__(self) -> None:
        rng = np.random.default_rng(0)
        planned = np.geomspace(0.25, 24, self.observations)[:, None]
        taken = planned * rng.uniform(0.9, 1.1, (self.observations, self.subjects))
        self.times = _rounded(np.vstack([np.zeros(self.subjects), taken]))
        self.y0 = _rounded(np.column_stack([rng.uniform(3, 6, self.subjects), np.zeros(self.subjects)]))
        self.log_parameters = _rounded(np.log([1.2, 1.0, 4.0, 0.5]))

    def reference(self) -> np.ndarray:
        """By SciPy, with a complex step in each parameter."""
        parameters = np.exp(self.log_parameters.astype(float)[:, None] + 1e-20j * np.eye(4))

        def f(t: float, y: np.ndarray) -> np.ndarray:
            return np.concatenate(saturable_kinetics(*y.reshape(2, 4), *parameters))

        solutions = [
            solve_ivp(f, t[[0, -1]], y0.repeat(4).astype(complex), "DOP853", t, rtol=1e-11, atol=1e-11)
            for t, y0 in zip(self.times.T.astype(float), self.y0, strict=True)
        ]
        return np.stack([1e20 * x.y[4:].imag.T for x in solutions], axis=1).ravel()


@dataclass
class OdeRnn:
    """`everyday_models.ode_rnn`. The result is its gradient on the first of its seven sets of times."""

    tol: float = 1e-4

    def parts(self) -> tuple[nn.Module, nn.Module, Tensor, Tensor]:
        """The field, the cell, the observations and the times, drawn as that model draws them."""
        torch.manual_seed(0)
        net, cell = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 20)), nn.GRUCell(4, 20)
        return net, cell, torch.randn(30, 50, 4), (torch.rand(7, 31) * 0.2 + 0.01).cumsum(1)

    def reference(self) -> np.ndarray:
        net, cell, observations, times = (x.double() for x in self.parts())
        h = observations.new_zeros(50, 20)
        for x, (start, end) in zip(observations, pairwise(times[0].tolist()), strict=True):
            h = _rk4(lambda t, y: net(y), cell(x, h), start, end)
        return _gradient(h.square().mean(), [*net.parameters(), *cell.parameters()])
