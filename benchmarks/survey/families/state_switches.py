"""Fields that jump where the state crosses a level."""

import numpy as np

from benchmarks.survey.problem import Array, Ops, Problem, Rng, Values, around, outputs


def slowed_growth(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return m.where(m.greater(y, p.level), p.share * p.rate, p.rate) - p.decay * y

    return Problem(f, 0, outputs(rng, 3), around(rng, level=1, share=0.4, rate=1, decay=0.1))


def thermostat(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        room, radiator = m.unbind(y)
        heating = p.power * m.less(room, p.level)
        return m.stack(radiator - p.leak * room, heating - p.cooling * radiator)

    return Problem(f, [0, 0], outputs(rng, 7), around(rng, power=1.2, level=1, leak=0.5, cooling=0.8))


def dry_friction(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, -p.stiffness * x - 0.1 * p.friction * m.sign(v))

    return Problem(f, [1.5, rng.uniform(0.2, 1)], outputs(rng, 8), around(rng, stiffness=1.5, friction=1))


def damped_contact(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        contact = m.where(m.less(x, 0), -200 * p.stiffness * x - 2 * p.damping * v, 0)
        return m.stack(v, contact - 9.81 * p.gravity)

    return Problem(f, [rng.uniform(0.7, 1.5), 0], outputs(rng, 2), around(rng, stiffness=1, damping=1, gravity=1))


def relay_oscillator(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, -p.force * m.sign(x - p.offset) - p.damping * v)

    return Problem(f, [1.5, 0], outputs(rng, 7), around(rng, force=1, offset=0.2, damping=0.15))


def lockdown(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        susceptible, infected = m.unbind(y)
        contacts = m.branch(m.greater(infected, 0.1 * p.level), lambda: p.share * p.contacts, lambda: p.contacts)
        new = contacts * susceptible * infected
        return m.stack(-new, new - p.recovery * infected)

    parameters = around(rng, level=0.7, share=0.65, contacts=1.2, recovery=0.3)
    return Problem(f, [0.99, 0.01], outputs(rng, 6), parameters, scale=[1, 0.3])


def harvest(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        prey, predators = m.unbind(y)
        caught = p.effort * prey * m.greater(predators, p.level)
        return m.stack(prey * (p.birth - predators) - caught, predators * (prey - p.death))

    return Problem(f, [2, 0.5], outputs(rng, 8), around(rng, effort=0.3, level=1.2, birth=1, death=1))


def gene_switches(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        a, b = m.unbind(y)
        made_a, made_b = p.gain_a * m.less(b, p.level_b), p.gain_b * m.greater(a, p.level_a)
        return m.stack(made_a - p.decay * a, made_b - p.decay * b)

    parameters = around(rng, gain_a=1, gain_b=1, level_a=1, level_b=1, decay=0.5)
    return Problem(f, [0.1, 0.2], outputs(rng, 5), parameters)


def overflowing_tanks(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return p.inflow - p.drain * y - m.where(m.greater(y, p.rim), p.spill * y, 0)

    parameters = around(rng, inflow=1.5, drain=0.3, rim=1, spill=0.5)
    return Problem(f, rng.uniform(0, 0.7, rng.integers(2, 9)), outputs(rng, 2), parameters)


def parachute(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        height, speed = m.unbind(y)
        drag = m.branch(m.less(height, p.opens), lambda: p.canopy * speed**2, lambda: p.body * speed**2)
        return m.stack(-speed, 1 - drag)

    return Problem(f, [3, 0], outputs(rng, 4), around(rng, opens=1.5, canopy=3, body=0.2))


def switched_linear(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        stiffness = m.where(m.greater(x + p.tilt * v, 0.3), p.stiff, p.soft)
        return m.stack(v, -stiffness * x - 0.05 * v)

    y0 = np.column_stack([rng.uniform(1, 2, 3), rng.uniform(-1, 1, 3)])
    return Problem(f, y0, outputs(rng, 6), around(rng, tilt=0.2, stiff=3, soft=1))


MODELS = [
    slowed_growth,
    thermostat,
    dry_friction,
    damped_contact,
    relay_oscillator,
    lockdown,
    harvest,
    gene_switches,
    overflowing_tanks,
    parachute,
    switched_linear,
]
