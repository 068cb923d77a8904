"""The Kuramoto-Sivashinsky workload in JAX, solved by diffrax's KenCarp4 under `jit` in several ways.

No solve checks for failure, which would show in the error.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import lineax
from jax import Array

from benchmarks.kuramoto_workload import Kuramoto

_MOST_STEPS = 1024  # and as many checkpoints, so that no step is recomputed twice


def variants(work: Kuramoto, device: str) -> dict[str, Callable[[float], Any]]:
    """Each variant gives the gradient at a tolerance, which is an argument, so that it is compiled only once."""
    terms = diffrax.MultiTerm(
        *(diffrax.ODETerm(lambda t, u, args, x=x: x(jnp.roll, u, args)) for x in (work.nonstiff, work.stiff))
    )

    def loss(gains: dict[str, float], kappa: float, coefficients: Array, y0: Array, tol: Array) -> Array:
        chord = diffrax.VeryChord(rtol=tol, atol=tol, kappa=kappa, linear_solver=lineax.LU())
        solver = diffrax.KenCarp4(root_finder=chord, scan_kind="bounded")  # the default is twice as slow
        options = {
            "saveat": diffrax.SaveAt(ts=work.times),
            "stepsize_controller": diffrax.PIDController(tol, tol, **gains),
            "adjoint": diffrax.RecursiveCheckpointAdjoint(_MOST_STEPS),
            "max_steps": _MOST_STEPS,
        }
        ys = diffrax.diffeqsolve(terms, solver, 0, work.duration, None, y0, coefficients, throw=False, **options).ys
        return jnp.mean(ys**2)

    def gradient(compiled: Callable[..., Any], tol: float) -> Any:
        with jax.enable_x64():
            return jax.block_until_ready(compiled(*inputs, tol))

    def compile_for(gains: dict[str, float], kappa: float) -> Callable[..., Any]:
        with jax.enable_x64():
            return jax.jit(jax.grad(partial(loss, gains, kappa), (0, 1))).lower(*inputs, 1e-3).compile()

    with jax.enable_x64():
        inputs = jax.device_put((work.coefficients, work.y0), jax.devices(device)[0])
    settings = {
        "I controller": ({}, 0.01),
        "PI controller": ({"pcoeff": 0.3, "icoeff": 0.4}, 0.01),
        "loose Newton": ({}, 100.0),
    }
    with ThreadPoolExecutor() as pool:
        pending = {name: pool.submit(compile_for, *x) for name, x in settings.items()}
    return {name: partial(gradient, x.result()) for name, x in pending.items()}
