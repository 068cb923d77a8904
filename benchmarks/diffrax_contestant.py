"""The workloads in JAX, solved by diffrax under `jit`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jax import Array

from benchmarks.workloads import Workload, robertson

jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as on the PyTorch side

_ADJOINTS = {
    "checkpoint": diffrax.RecursiveCheckpointAdjoint(64),  # enough that no step of any workload is recomputed twice
    "backsolve": diffrax.BacksolveAdjoint(),
    "forward": diffrax.ForwardMode(),  # plain loops, with no provision for a backward pass
}


def _mlp(t: Array, y: Array, weights: list[Array]) -> Array:
    w1, b1, w2, b2, w3, b3 = weights
    return jnp.tanh(jnp.tanh(y @ w1.T + b1) @ w2.T + b2) @ w3.T + b3


def _flow(probe: Array, t: Array, y: Array, weights: list[Array]) -> Array:
    velocity, pull = jax.vjp(lambda z: _mlp(t, jnp.column_stack([z, jnp.full(len(z), t)]), weights), y[:, :-1])
    return jnp.column_stack([velocity, -(pull(probe)[0] * probe).sum(1)])


def _conv(t: Array, y: Array, weights: list[Array]) -> Array:
    convolve = partial(jax.lax.conv, window_strides=(1, 1), padding="SAME")
    return convolve(jnp.tanh(convolve(y, weights[0])), weights[1])


def _lorenz(t: Array, y: Array, weights: list[Array]) -> Array:
    (sigma, rho, beta), (u, v, w) = weights[0], y
    return jnp.stack([sigma * (v - u), u * (rho - w) - v, u * v - beta * w])


def _robertson(t: Array, y: Array, weights: list[Array]) -> Array:
    return jnp.stack(robertson(y, jnp.exp(weights[0])))


def _solver(adjoint: str, work: Workload, put: Callable[[Any], Array]) -> Callable[..., Array]:
    fields = {"conv": _conv, "lorenz": _lorenz, "robertson": _robertson}
    term = diffrax.ODETerm(fields.get(work.name, _mlp) if work.probe is None else partial(_flow, put(work.probe)))
    method, first_step = diffrax.Tsit5(), None
    if work.method == "kvaerno5":
        # With its default root finder and first step, it takes ten times the steps or fails in float32.
        method, first_step = diffrax.Kvaerno5(root_finder=optimistix.Chord(work.tol, work.atol)), 1e-5
    start, end = work.ts[[0, -1]].tolist()
    settings = {"saveat": diffrax.SaveAt(ts=put(work.ts))}
    if work.forward_only:  # no interpolation, and no check at run time: a failure would show in the error
        settings = {"saveat": diffrax.SaveAt(t1=True), "throw": False}

    def solve(weights: list[Array], y0: Array, traced_tol: Array | None) -> Array:
        tol = work.tol if traced_tol is None else traced_tol
        control = {"stepsize_controller": diffrax.PIDController(tol, work.atol or tol), "adjoint": _ADJOINTS[adjoint]}
        return diffrax.diffeqsolve(term, method, start, end, first_step, y0, weights, **control, **settings).ys

    return jax.vmap(solve, (0, 0, None)) if work.name in ("lorenz", "robertson") else solve


class DiffraxContestant:
    def __init__(self, adjoint: str, work: Workload, device: str) -> None:
        self._target = jax.devices(device)[0]
        solve = _solver(adjoint, work, self._put)
        if work.forward_only:
            self._step = jax.jit(lambda *inputs: [solve(*inputs)[-1]])
        else:
            self._step = jax.jit(jax.grad(lambda *inputs: jnp.mean(solve(*inputs) ** 2)))
        self._inputs = [self._put(w) for w in work.weights], self._put(work.y0), None

    def __call__(self) -> list[Any]:
        return jax.block_until_ready(self._step(*self._inputs))

    def at_tolerance(self, tol: float) -> Self:
        """A copy whose tolerance is an argument of the compiled step, so that all such copies compile once."""
        other = copy.copy(self)
        other._inputs = *self._inputs[:2], self._put(tol)
        return other

    def peak_bytes(self) -> int:
        """XLA plans all of its memory in advance."""
        plan = self._step.lower(*self._inputs).compile().memory_analysis()
        return plan.temp_size_in_bytes + plan.output_size_in_bytes

    def _put(self, numbers: Any) -> Array:
        return jax.device_put(np.asarray(numbers, "float32"), self._target)
