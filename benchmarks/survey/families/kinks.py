"""Mechanistic fields that are continuous, but whose derivatives jump."""

from benchmarks.survey.problem import Array, Ops, Problem, Rng, Values, around, outputs


def elastic_contact(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, 400 * p.stiffness * m.relu(-x) - 9.81 * p.gravity)

    return Problem(f, [rng.uniform(0.7, 1.3), 0], outputs(rng, 3), around(rng, stiffness=1, gravity=1))


def quadratic_drag(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, -p.stiffness * x - p.drag * v * m.abs(v))

    return Problem(f, [1.5, 0.3], outputs(rng, 8), around(rng, stiffness=2, drag=0.3))


def saturated_control(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, m.clamp(-p.gain * x - p.damping * v, -p.limit, p.limit))

    return Problem(f, [2, 0], outputs(rng, 6), around(rng, gain=4, damping=0.8, limit=1))


def scarcest_nutrient(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        cells, nitrogen, phosphorus = m.unbind(y)
        growth = p.rate * cells * m.minimum(nitrogen / (1 + nitrogen), phosphorus / (p.half + phosphorus))
        return m.stack(growth - 0.1 * cells, -0.3 * growth, -p.need * growth)

    return Problem(f, [0.2, 1.5, 1.5], outputs(rng, 6), around(rng, rate=1.2, half=0.5, need=1))


def backlash(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, -10 * p.stiffness * (m.relu(x - p.play) - m.relu(-x - p.play)) - p.damping * v)

    return Problem(f, [0, 2], outputs(rng, 5), around(rng, stiffness=1, play=0.4, damping=0.2))


def rectifier(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return 5 * p.conductance * m.relu(p.amplitude * m.sin(4 * t) - y) - p.load * y

    return Problem(f, 0.1, outputs(rng, 5), around(rng, conductance=1, amplitude=1.5, load=0.5))


def absolute_spring(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, -p.stiffness * x + p.asymmetry * m.abs(x) - 0.1 * v)

    return Problem(f, rng.uniform(-1.5, 1.5, (4, 2)), outputs(rng, 6), around(rng, stiffness=3, asymmetry=1.2))


def bottleneck(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        queue, served = m.unbind(y)
        flow = m.minimum(p.speed * queue, p.capacity)
        return m.stack(p.demand * (1 + m.sin(2 * t)) - flow, flow - m.maximum(served, p.least))

    return Problem(f, [0.1, 1], outputs(rng, 7), around(rng, speed=2, capacity=1.2, demand=0.8, least=0.7))


MODELS = [
    elastic_contact,
    quadratic_drag,
    saturated_control,
    scarcest_nutrient,
    backlash,
    rectifier,
    absolute_spring,
    bottleneck,
]
