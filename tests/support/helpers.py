"""Fields and comparisons that several test files use."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torchdiffeq
from torch import nn

import odeadjoint as oa
from odeadjoint.compiler.per_row import source


def unfused(*values):
    """Parameters of a test that the fused engine is meant to decline."""
    return pytest.param(*values, marks=pytest.mark.unfused)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def to_numpy(x):
    return x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)


def assert_near(found, expected, tolerance=1e-4):
    """The error, relative to the norm of `expected`, is within `tolerance`."""
    found, expected = to_numpy(found), to_numpy(expected)
    assert found.shape == expected.shape
    error = np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1.0)
    assert error <= tolerance, f"relative error {error:.1e}: found {found}, expected {expected}"


def decay(t, y):
    return -y


class Decay(nn.Module):
    """y' = -k u y, with a parameter k and a plain attribute u."""

    def __init__(self):
        super().__init__()
        self.k = nn.Parameter(torch.tensor(1.0))
        self.u = 1.0

    def forward(self, t, y):
        return -self.k * self.u * y


class CountingDecay(Decay):
    """Counts its evaluations in an attribute."""

    calls = 0

    def forward(self, t, y):
        self.calls += 1
        return super().forward(t, y)


class Network(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 24), nn.Tanh(), nn.Linear(24, width))

    def forward(self, t, y):
        return 3 * self.net(y) * (1 + torch.sin(2 * t).reshape(-1, 1))


def loss_of(ys):
    """Every output matters, each with its own weight."""
    return (ys * torch.arange(ys.numel(), dtype=ys.dtype, device=ys.device).cos().view(ys.shape)).sum()


def as_vector(tensors):
    return torch.cat([x.flatten() for x in tensors])


def reference_solve(f, y0, t):
    """An independent float64 solution, differentiable by plain autograd."""
    return torchdiffeq.odeint(f, y0.double(), torch.as_tensor(t, dtype=torch.float64), rtol=1e-10, atol=1e-11)


def run_python(code, *arguments):
    """What `code` prints in a new process, which can import `support`."""
    command, tests = [sys.executable, "-c", textwrap.dedent(code), *arguments], Path(__file__).parents[1]
    path = os.pathsep.join(filter(None, [str(tests.parent), str(tests), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def check_decay(solution, y0, t, k):
    """Values, and the gradients of their sum, against `y0 exp(-k t)`."""
    elapsed, start = np.asarray(t, dtype=float)[:, None] - t[0], y0.detach().cpu().numpy()
    factors = np.exp(-k.item() * elapsed)
    assert_near(solution.ys, factors * start)
    of_y0, of_k = torch.autograd.grad(solution.ys.sum(), [y0, k])
    assert_near(of_y0, factors.sum() + 0 * start)
    assert_near(of_k, (-elapsed * factors * start).sum())


def results(f, y0, t, parameters, **options):
    """The states, and the gradients of `loss_of` them."""
    solution = oa.solve(f, y0, t, **options)
    ys, leaves = (list(x) if isinstance(x, tuple) else [x] for x in (solution.ys, y0))
    inputs = [x for x in (*leaves, *parameters) if x.requires_grad]
    return [*ys, *torch.autograd.grad(sum(map(loss_of, ys)), inputs, materialize_grads=True)]


def assert_like_eager(f, y0, t, parameters, tolerance=1e-11, engine="fused", **options):
    found, expected = (results(f, y0, t, parameters, engine=name, **options) for name in (engine, "eager"))
    for a, b in zip(found, expected, strict=True):
        assert_near(a, b, tolerance)


@contextmanager
def sources_built():
    """Yields the set of the fused engine's sources that are asked for in the block."""
    sources, write = set(), source.kernel_source
    with mock.patch.object(source, "kernel_source", lambda *x: sources.add(text := write(*x)) or text):
        yield sources
