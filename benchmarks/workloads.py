"""The workloads. Their numbers are NumPy arrays, so that PyTorch and JAX start from the same ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Workload:
    name: str
    weights: list[np.ndarray]
    y0: np.ndarray
    ts: np.ndarray
    tol: float = 1e-5  # rtol, and as a rule atol
    error_bound: float = 3e-4  # a time counts only if the relative error of the step's result is within this
    probe: np.ndarray | None = None  # for Hutchinson's trace estimate
    method: str = "tsit5"
    atol: float | None = None  # if it is not `tol`
    forward_only: bool = False  # the result is then the final state, and not a gradient


def _layers(rng: np.random.Generator, *widths: int) -> list[np.ndarray]:
    pairs = [(rng.normal(0, 2 / n**0.5, (m, n)), rng.normal(0, 0.1, m)) for n, m in pairwise(widths)]
    return [array for pair in pairs for array in pair]


def _small(rng: np.random.Generator) -> Workload:
    return Workload("small", _layers(rng, 2, 64, 64, 2), rng.normal(size=(256, 2)), np.linspace(0, 5, 21))


def _latent(rng: np.random.Generator) -> Workload:
    return Workload("latent", _layers(rng, 32, 256, 256, 32), rng.normal(size=(1024, 32)), np.linspace(0, 3, 50))


def _cnf(rng: np.random.Generator) -> Workload:
    y0 = np.pad(rng.normal(size=(4096, 8)), ((0, 0), (0, 1)))  # the last column is the log-density
    weights = _layers(rng, 9, 128, 128, 8)
    return Workload("cnf", weights, y0, np.array([0.0, 1.0]), probe=rng.choice([-1.0, 1.0], size=(4096, 8)))


def _sample(rng: np.random.Generator) -> Workload:
    return replace(_cnf(rng), name="sample", forward_only=True)


def _conv(rng: np.random.Generator) -> Workload:
    kernels = [rng.normal(0, 1 / 12, (64, 64, 3, 3)) for _ in range(2)]
    return Workload("conv", kernels, rng.normal(size=(128, 64, 16, 16)), np.array([0.0, 1.0]), 1e-3, 1e-2)


def _lorenz(rng: np.random.Generator) -> Workload:
    count = 2**17
    rates = np.column_stack([np.full(count, 10.0), rng.uniform(0, 21, count), np.full(count, 8 / 3)])
    return Workload("lorenz", [rates], np.tile([1.0, 0.0, 0.0], (count, 1)), np.array([0.0, 1.0]))


def _robertson(rng: np.random.Generator) -> Workload:
    """Each system has its own three rates, of which the logarithms are trained."""
    log_rates = np.log([0.04, 3e7, 1e4]) + rng.uniform(-0.5, 0.5, (1024, 3))
    y0, ts = np.tile([1.0, 0.0, 0.0], (1024, 1)), np.array([0, 0.04, 0.4, 4, 40])
    return Workload("robertson", [log_rates], y0, ts, method="kvaerno5", atol=1e-8)


def _sde(name: str, method: str, rng: np.random.Generator) -> Workload:
    """A drift and a diagonal diffusion, each a network with one hidden layer. `tol` is the step size."""
    weights, y0 = _layers(rng, 32, 256, 32) + _layers(rng, 32, 256, 32), rng.normal(size=(1024, 32))
    return Workload(name, weights, y0, np.linspace(0, 200 / 256, 11), 1 / 256, method=method)


SDE_METHODS = {"sde": "euler", "sde_midpoint": "midpoint", "sde_reversible": "reversible_heun"}
_BUILDERS: dict[str, Callable[[np.random.Generator], Workload]] = {
    **{"small": _small, "latent": _latent, "cnf": _cnf, "conv": _conv, "lorenz": _lorenz, "robertson": _robertson},
    "sample": _sample,
    **{name: partial(_sde, name, method) for name, method in SDE_METHODS.items()},
}
NAMES = tuple(_BUILDERS)
EXPLICIT = NAMES[:5]


def build(name: str) -> Workload:
    return _BUILDERS[name](np.random.default_rng(0))


class Field(nn.Module):
    """A workload's vector field in ordinary PyTorch."""

    def __init__(self, work: Workload, device: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.kind, self.forward_only = work.name, work.forward_only
        self.weights = nn.ParameterList(torch.tensor(w, dtype=dtype, device=device) for w in work.weights)
        self.probe = None if work.probe is None else torch.tensor(work.probe, dtype=dtype, device=device)

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        special: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
            "cnf": self.flow,
            "sample": self.flow,
            "conv": self.conv,
            "lorenz": self.lorenz,
            "robertson": self.robertson,
        }
        return special[self.kind](t, y) if self.kind in special else self.mlp(y)

    def mlp(self, x: Tensor) -> Tensor:
        w1, b1, w2, b2, w3, b3 = self.weights
        return functional.linear(functional.linear(functional.linear(x, w1, b1).tanh(), w2, b2).tanh(), w3, b3)

    def flow(self, t: Tensor, y: Tensor) -> Tensor:
        with torch.enable_grad():  # the trace needs autograd also under no_grad, but then no graph of its own
            z = y[:, :-1] if y.requires_grad else y[:, :-1].detach().requires_grad_()
            velocity = self.mlp(torch.cat([z, t.reshape(-1, 1).expand(len(z), 1)], dim=1))
            (pulled,) = torch.autograd.grad(velocity, z, self.probe, create_graph=not self.forward_only)
        return torch.cat([velocity, -(pulled * self.probe).sum(1, keepdim=True)], dim=1)

    def conv(self, t: Tensor, y: Tensor) -> Tensor:
        first, second = self.weights
        return functional.conv2d(functional.conv2d(y, first, padding=1).tanh(), second, padding=1)

    def lorenz(self, t: Tensor, y: Tensor) -> Tensor:
        (sigma, rho, beta), (u, v, w) = self.weights[0].unbind(-1), y.unbind(-1)
        return torch.stack([sigma * (v - u), u * (rho - w) - v, u * v - beta * w], dim=-1)

    def robertson(self, t: Tensor, y: Tensor) -> Tensor:
        return torch.stack(robertson(y.unbind(-1), self.weights[0].exp().unbind(-1)), dim=-1)


def robertson(y: Any, rates: Any) -> list[Any]:
    slow, fast, back = rates[0] * y[0], rates[1] * y[1] * y[1], rates[2] * y[1] * y[2]
    return [back - slow, slow - back - fast, fast]


class Sde(nn.Module):
    noise_type = "diagonal"

    def __init__(self, work: Workload, device: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.sde_type = "ito" if work.method == "euler" else "stratonovich"
        self.weights = nn.ParameterList(torch.tensor(w, dtype=dtype, device=device) for w in work.weights)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.mlp(y, 0)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.mlp(y, 4).sigmoid()

    def mlp(self, y: Tensor, first: int) -> Tensor:
        w1, b1, w2, b2 = (self.weights[first + index] for index in range(4))
        return functional.linear(functional.linear(y, w1, b1).tanh(), w2, b2)
