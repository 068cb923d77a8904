"""The survey's problems in JAX, solved by diffrax."""

from collections.abc import Callable
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.survey.problem import Problem, Values

jax.config.update("jax_platforms", "cpu")  # as on the PyTorch side


class JaxOps:
    """The operations of `TorchOps`."""

    greater, less, remainder = jnp.greater, jnp.less, jnp.remainder
    where, sign, floor, searchsorted = jnp.where, jnp.sign, jnp.floor, jnp.searchsorted
    abs, relu, clamp, minimum, maximum = jnp.abs, jax.nn.relu, jnp.clip, jnp.minimum, jnp.maximum
    sin, exp, tanh, sigmoid = jnp.sin, jnp.exp, jnp.tanh, jax.nn.sigmoid
    softplus, leaky_relu = jax.nn.softplus, jax.nn.leaky_relu

    @staticmethod
    def linear(x: Array, weight: Array, bias: Array) -> Array:
        return x @ weight.T + bias

    @staticmethod
    def branch(condition: Array, then: Callable[[], Array], otherwise: Callable[[], Array]) -> Array:
        return jnp.where(condition, then(), otherwise())

    @staticmethod
    def take(table: Array, index: Array) -> Array:
        return table[jnp.clip(index.astype(int), 0, len(table) - 1)]

    @staticmethod
    def unbind(y: Array) -> tuple[Array, ...]:
        return jnp.unstack(y, axis=-1)

    @staticmethod
    def stack(*parts: Array) -> Array:
        return jnp.stack(parts, axis=-1)


def gradient(problem: Problem, *, dtype: str, rtol: float, atol: float, max_steps: int) -> np.ndarray:
    """Compiles anew for each problem, which is most of its time."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    convert = partial(jnp.asarray, dtype=dtype)
    constants, ts = {name: convert(value) for name, value in problem.constants.items()}, convert(problem.ts)
    term = diffrax.ODETerm(lambda t, y, parameters: problem.f(JaxOps, t, y, Values(**parameters, **constants)))
    settings = {"saveat": diffrax.SaveAt(ts=ts), "stepsize_controller": diffrax.PIDController(rtol, atol)}

    def loss(parameters: dict[str, Array]) -> Array:
        inputs = ts[0], ts[-1], None, convert(problem.y0), parameters
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), *inputs, max_steps=max_steps, **settings)
        return problem.loss(solution.ys, convert)

    jax.clear_caches()  # or every problem's program stays in memory
    gradients = jax.jit(jax.grad(loss))({name: convert(value) for name, value in problem.parameters.items()})
    return np.concatenate([np.asarray(gradients[name], np.float64).ravel() for name in problem.parameters])
