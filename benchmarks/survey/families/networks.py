"""Small networks at batches of 1 to 8."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from benchmarks.survey.problem import Array, Ops, Problem, Rng, Values, outputs


def _network(
    rng: Rng,
    activation: Callable[[Ops, Array], Array],
    *,
    depth: int = 1,
    leak: float = 0,
    zeroed: tuple[str, ...] = (),
    gated: bool = False,
) -> Problem:
    """Initialised as by `nn.Linear`, with weights up to three times as large, as after some training."""
    size, gain = rng.integers(2, 5), rng.uniform(1, 3)
    widths = [size, *[rng.choice([8, 16]) if depth == 1 else 8] * depth, size]
    parameters = {"gate": np.zeros(())} if gated else {}
    for i, (inputs, units) in enumerate(pairwise(widths)):
        parameters[f"weight{i}"] = gain * rng.uniform(-1, 1, (units, inputs)) / np.sqrt(inputs)
        parameters[f"bias{i}"] = rng.uniform(-1, 1, units) / np.sqrt(inputs)
    parameters |= {name: np.zeros_like(parameters[name]) for name in zeroed}

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x = m.linear(y, p.weight0, p.bias0)
        for i in range(1, depth + 1):
            x = m.linear(activation(m, x), getattr(p, f"weight{i}"), getattr(p, f"bias{i}"))
        x = p.gate * x if gated else x
        return x - leak * y if leak else x

    return Problem(f, rng.normal(0, 1, (rng.integers(1, 9), size)), outputs(rng, rng.uniform(1, 3)), parameters)


def relu_net(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.relu(x))


def deep_relu_net(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.relu(x), depth=2)


def leaky_relu_net(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.leaky_relu(x, 0.1))


def damped_relu_net(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.relu(x), leak=0.5)


def tanh_net(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.tanh(x))


def deep_tanh_net(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.tanh(x), depth=2)


def softplus_net(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.softplus(x), leak=0.3)


def swish_net(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: x * m.sigmoid(x))


def sine_net(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.sin(2 * x))


def zero_last_layer(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.tanh(x), zeroed=("weight1", "bias1"))


def zero_correction(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.sin(3 * x), leak=0.7, zeroed=("weight1", "bias1"))


def zero_gate(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.tanh(x), depth=2, leak=0.5, gated=True)


def zero_relu_correction(rng: Rng) -> Problem:
    return _network(rng, lambda m, x: m.relu(x), leak=1, zeroed=("weight1", "bias1"))


KINKED = [relu_net, deep_relu_net, leaky_relu_net, damped_relu_net]
SMOOTH = [tanh_net, deep_tanh_net, softplus_net, swish_net, sine_net]
ZEROED = [zero_last_layer, zero_correction, zero_gate, zero_relu_correction]
