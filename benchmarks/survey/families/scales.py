"""States of 1e-12 to 1e-6. The parameters are of order one, and the loss measures each state in its own unit."""

import numpy as np

from benchmarks.survey.problem import Array, Ops, Problem, Rng, Values, around, outputs


def _tiny(rng: Rng) -> float:
    return 10 ** rng.uniform(-12, -6)


def tiny_source(rng: Rng) -> Problem:
    unit = _tiny(rng)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return unit * p.source - p.decay * y

    return Problem(f, 0, outputs(rng, 8), around(rng, source=2, decay=2), scale=unit)


def tiny_oscillator(rng: Rng) -> Problem:
    unit = _tiny(rng)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, -p.stiffness * x - p.damping * v)

    return Problem(f, [unit, 0], outputs(rng, 6), around(rng, stiffness=3, damping=0.3), scale=unit)


def trace_beside_bulk(rng: Rng) -> Problem:
    unit = _tiny(rng)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        bulk, trace = m.unbind(y)
        return m.stack(-0.1 * p.slow * bulk, p.fast * (unit * p.source * bulk - trace))

    parameters = around(rng, slow=1, fast=2, source=1)
    return Problem(f, [1, unit * rng.choice([0, 3])], outputs(rng, 5), parameters, scale=[1, unit])


def binding(rng: Rng) -> Problem:
    unit = _tiny(rng)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        ligand, receptor, bound = m.unbind(y)
        rate = (p.on / unit * ligand) * receptor - p.off * bound
        return m.stack(-rate, -rate, rate)

    return Problem(f, [2 * unit, unit, 0], outputs(rng, 3), around(rng, on=1, off=0.5), scale=unit)


def seeded_growth(rng: Rng) -> Problem:
    seed = _tiny(rng)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return p.rate * y * (1 - y / p.capacity)

    parameters = around(rng, rate=1, capacity=1)
    return Problem(f, seed, outputs(rng, (rng.uniform(-1, 2) - np.log(seed)) / parameters["rate"]), parameters)


def first_cases(rng: Rng) -> Problem:
    seed = _tiny(rng)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        susceptible, infected = m.unbind(y)
        new = p.contacts * susceptible * infected
        return m.stack(-new, new - p.recovery * infected)

    parameters = around(rng, contacts=1.5, recovery=0.5)
    end = (rng.uniform(0, 3) - np.log(seed)) / (parameters["contacts"] - parameters["recovery"])
    return Problem(f, [1, seed], outputs(rng, end), parameters)


def driven_sensor(rng: Rng) -> Problem:
    unit = _tiny(rng)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        level, x, v = m.unbind(y)
        return m.stack(-p.decay * level, v, unit * p.coupling * level - 9 * p.stiffness * x - 0.3 * v)

    parameters = around(rng, decay=0.2, coupling=5, stiffness=1)
    return Problem(f, [1, 0, 0], outputs(rng, 5), parameters, scale=[1, unit, 3 * unit])


def tiny_chain(rng: Rng) -> Problem:
    first, second = _tiny(rng), _tiny(rng)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        a, b = m.unbind(y)
        return m.stack(first * p.source * m.sin(3 * t) - p.decay * a, second / first * p.gain * a - 2 * b)

    parameters = around(rng, source=3, decay=1, gain=3)
    return Problem(f, [0, 0], outputs(rng, 5), parameters, scale=[first, second])


def tiny_feedback(rng: Rng) -> Problem:
    unit = _tiny(rng)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        cells, hormone = m.unbind(y)
        growth = p.growth * cells * (1 - hormone / unit)
        return m.stack(growth, unit * p.release * cells - p.clearance * hormone)

    parameters = around(rng, growth=0.4, release=3, clearance=3)
    return Problem(f, [0.3, 0], outputs(rng, 6), parameters, scale=[1, unit])


MODELS = [
    tiny_source,
    tiny_oscillator,
    trace_beside_bulk,
    binding,
    seeded_growth,
    first_cases,
    driven_sensor,
    tiny_chain,
    tiny_feedback,
]
