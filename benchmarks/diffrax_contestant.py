"""The workloads in JAX, solved by diffrax under `jit`."""

from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optimistix
from jax import Array

from benchmarks.workloads import Workload, robertson

jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as on the PyTorch side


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


class DiffraxContestant:
    def __init__(self, adjoint: str, work: Workload, device: str) -> None:
        target = jax.devices(device)[0]

        def put(array: Any) -> Array:
            return jax.device_put(array.astype("float32"), target)

        f = (
            partial(_flow, put(work.probe))
            if work.name == "cnf"
            else {"conv": _conv, "lorenz": _lorenz, "robertson": _robertson}.get(work.name, _mlp)
        )
        # Enough checkpoints that no step of any workload is recomputed twice.
        how = diffrax.BacksolveAdjoint() if adjoint == "backsolve" else diffrax.RecursiveCheckpointAdjoint(64)
        method, first_step = diffrax.Tsit5(), None
        if work.method == "kvaerno5":
            # With its default root finder and first step, it takes ten times the steps or fails in float32.
            method, first_step = diffrax.Kvaerno5(root_finder=optimistix.Chord(work.tol, work.atol)), 1e-5
        settings = {
            "saveat": diffrax.SaveAt(ts=put(work.ts)),
            "stepsize_controller": diffrax.PIDController(rtol=work.tol, atol=work.atol or work.tol),
            "adjoint": how,
        }

        def solve(weights: list[Array], y0: Array) -> Array:
            start, end = work.ts[[0, -1]].tolist()
            return diffrax.diffeqsolve(diffrax.ODETerm(f), method, start, end, first_step, y0, weights, **settings).ys

        batched = jax.vmap(solve) if work.name in ("lorenz", "robertson") else solve
        self._gradient = jax.jit(jax.grad(lambda weights, y0: jnp.mean(batched(weights, y0) ** 2)))
        self._inputs = [put(w) for w in work.weights], put(work.y0)

    def __call__(self) -> list[Any]:
        return jax.block_until_ready(self._gradient(*self._inputs))

    def peak_bytes(self) -> int:
        """XLA plans all of its memory in advance."""
        plan = self._gradient.lower(*self._inputs).compile().memory_analysis()
        return plan.temp_size_in_bytes + plan.output_size_in_bytes
