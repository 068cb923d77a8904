"""Each library's gradient of a problem, and how it compares with the truth."""

import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import odeadjoint as oa
from benchmarks.survey.problem import Problem, Values
from benchmarks.survey.torch_ops import TorchOps

NAMES = ("odeadjoint", "torchdiffeq", "diffrax")
PEER_TOLERANCES = {"float32": (1e-5, 1e-7), "float64": (1e-8, 1e-10)}  # odeadjoint's defaults, as is the next
PEER_MAX_STEPS = 100_000
RIGHT, FAR_OFF = 0.01, 0.05
Contestant = Callable[[Problem], np.ndarray]


class Outcome(NamedTuple):
    error: float  # relative, in the 2-norm; infinite if there is no finite gradient
    alarm: str  # an exception or an `AccuracyWarning`, if there was one
    seconds: float

    @property
    def verdict(self) -> str:
        if self.error <= RIGHT:
            return "false alarm" if self.alarm else "right"
        return "loud" if self.alarm else "silently wrong"


def load(name: str, dtype: str) -> Contestant:
    """Raises `ImportError` for a peer that is not installed."""
    rtol, atol = PEER_TOLERANCES[dtype]
    if name == "diffrax":
        from benchmarks.survey import diffrax_contestant

        return partial(diffrax_contestant.gradient, dtype=dtype, rtol=rtol, atol=atol, max_steps=PEER_MAX_STEPS)
    solve = _solve_by_default
    if name == "torchdiffeq":
        from torchdiffeq import odeint

        solve = partial(odeint, method="dopri5", rtol=rtol, atol=atol, options={"max_num_steps": PEER_MAX_STEPS})
    return partial(_torch_gradient, solve, getattr(torch, dtype))


def _solve_by_default(f: Callable[[Tensor, Tensor], Tensor], y0: Tensor, ts: Tensor) -> Tensor:
    oa.clear_graph_cache()  # so that the choice of engine owes nothing to earlier problems
    return oa.solve(f, y0, ts).ys


def _torch_gradient(solve: Callable[..., Tensor], dtype: torch.dtype, problem: Problem) -> np.ndarray:
    convert = partial(torch.tensor, dtype=dtype)
    leaves = {name: convert(value, requires_grad=True) for name, value in problem.parameters.items()}
    values, f = Values(**leaves, **{name: convert(value) for name, value in problem.constants.items()}), problem.f
    ys = solve(lambda t, y: f(TorchOps, t, y, values), convert(problem.y0), convert(problem.ts))
    # A parameter that gets no gradient is left alone by an optimizer, as if it were zero.
    gradients = torch.autograd.grad(problem.loss(ys, convert), list(leaves.values()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients]).double().numpy()


def judge(contestant: Contestant, problem: Problem, truth: np.ndarray) -> Outcome:
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            gradient = contestant(problem)
        except Exception as error:
            return Outcome(math.inf, _first_line(error), time.perf_counter() - start)
    alarms = [_first_line(warning.message) for warning in caught if issubclass(warning.category, oa.AccuracyWarning)]
    error = float(np.linalg.norm(gradient - truth) / np.linalg.norm(truth))
    return Outcome(error if math.isfinite(error) else math.inf, " ".join(alarms[:1]), time.perf_counter() - start)


def _first_line(alarm: Exception) -> str:
    return f"{type(alarm).__name__}: {alarm}".splitlines()[0]
