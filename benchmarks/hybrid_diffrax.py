"""The hybrid workloads in JAX, solved by diffrax under `jit`, in each way that could be its fastest.

No solve checks for failure, which would show in the error.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.hybrid_workloads import Cde, Doses, Jacobian, oral_kinetics, saturable_kinetics

jax.config.update("jax_default_matmul_precision", "highest")  # no TF32, as on the PyTorch side

Steps = dict[str, Callable[[int], Any]]

_solve = partial(diffrax.diffeqsolve, solver=diffrax.Tsit5(), throw=False)


def _compiled(functions: dict[str, Callable[..., Any]], inputs: tuple[Any, ...], device: str) -> Steps:
    """Compile the variants side by side, to keep the whole benchmark short."""
    inputs = jax.device_put(inputs, jax.devices(device)[0])
    with ThreadPoolExecutor() as pool:
        pending = {name: pool.submit(jax.jit(x).lower(*inputs).compile) for name, x in functions.items()}

    def step(compiled: Callable[..., Any], i: int) -> Any:
        return jax.block_until_ready(compiled(*inputs))

    return {name: partial(step, x.result()) for name, x in pending.items()}


def doses(work: Doses, device: str) -> Steps:
    """diffrax cannot change the state within a solve, so a scan makes one solve for each dose."""
    term = diffrax.ODETerm(lambda t, y, parameters: jnp.stack(oral_kinetics(*y, *parameters)))
    control = {"stepsize_controller": diffrax.PIDController(work.tol, work.tol), "max_steps": 64}

    def loss(adjoint: Any, first_step: float | None, logs: Array, *schedule: Array) -> Array:
        def interval(y: Array, entry: tuple[Array, ...]) -> tuple[Array, Array]:
            start, amount, times = entry
            options = {"args": jnp.exp(logs), "saveat": diffrax.SaveAt(ts=times), "adjoint": adjoint, **control}
            ys = _solve(term, t0=start, t1=times[-1], dt0=first_step, y0=y.at[0].add(amount), **options).ys
            return ys[-1], ys[:-1, 1]

        return jnp.sum(jax.lax.scan(interval, jnp.zeros(2), schedule)[1] ** 2)

    def gradient(differentiate: Callable[..., Any], adjoint: Any, first_step: float | None) -> Callable[..., Any]:
        each = jax.vmap(differentiate(partial(loss, adjoint, first_step)), (0, -1, -1, -1))
        return lambda *inputs: [each(*inputs)]

    ends = np.vstack([work.dose_times[1:], work.sample_times[-1:, -1]])
    inputs = work.log_parameters, work.dose_times, work.amounts, np.hstack([work.sample_times, ends[:, None]])
    variants = {
        "checkpoints": gradient(jax.grad, diffrax.RecursiveCheckpointAdjoint(32), 0.25),
        "forward mode": gradient(jax.jacfwd, diffrax.ForwardMode(), None),
        "forward mode, first step given": gradient(jax.jacfwd, diffrax.ForwardMode(), 0.25),
    }
    return _compiled(variants, inputs, device)


def cde(work: Cde, device: str) -> Steps:
    def final_state(to_knots: bool, weights: list[Array], y0: Array, times: Array, coefficients: Array) -> Array:
        path = diffrax.CubicInterpolation(times, tuple(coefficients))

        def f(t: Array, y: Array, weights: list[Array]) -> Array:
            w1, b1, w2, b2 = weights
            matrices = jnp.tanh(jnp.tanh(y @ w1.T + b1) @ w2.T + b2).reshape(*y.shape, -1)
            return (matrices * path.derivative(t)[..., None, :]).sum(-1)

        controller = diffrax.PIDController(work.tol, work.tol)
        controller = diffrax.ClipStepSizeController(controller, step_ts=times) if to_knots else controller
        adjoint = diffrax.RecursiveCheckpointAdjoint(3 * work.knots)  # enough that no step is recomputed twice
        options = {"args": weights, "stepsize_controller": controller, "adjoint": adjoint}
        return _solve(diffrax.ODETerm(f), t0=times[0], t1=times[-1], dt0=None, y0=y0, **options).ys

    def gradient(solve: Callable[..., Array]) -> Callable[..., Any]:
        return jax.grad(lambda *inputs: jnp.mean(solve(*inputs) ** 2))

    variants = {
        "steps end at knots": gradient(partial(final_state, True)),
        "steps end at knots, vmap": gradient(jax.vmap(partial(final_state, True), (None, 0, None, 2))),
        "steps ignore knots": gradient(partial(final_state, False)),
    }
    return _compiled(variants, (work.weights, work.y0, work.times, work.spline().c.astype(np.float32)), device)


def jacobian(work: Jacobian, device: str) -> Steps:
    term = diffrax.ODETerm(lambda t, y, parameters: jnp.stack(saturable_kinetics(*y, *parameters)))
    control = {"stepsize_controller": diffrax.PIDController(work.tol, work.tol), "adjoint": diffrax.ForwardMode()}

    def concentrations(first_step: float | None, logs: Array, y0: Array, times: Array) -> Array:
        options = {"args": jnp.exp(logs), "saveat": diffrax.SaveAt(ts=times), **control}
        return _solve(term, t0=times[0], t1=times[-1], dt0=first_step, y0=y0, **options).ys[:, 1]

    def forward_mode(first_step: float | None) -> Callable[..., Any]:
        each = jax.vmap(jax.jacfwd(partial(concentrations, first_step)), (None, 0, 1), 1)
        return lambda *inputs: [each(*inputs)]

    variants = {"forward mode": forward_mode(None), "forward mode, first step given": forward_mode(0.1)}
    return _compiled(variants, (work.log_parameters, work.y0, work.times), device)
