"""Smooth mechanistic fields whose gradients need finer steps than their states suggest, or might."""

import numpy as np

from benchmarks.survey.problem import Array, Ops, Problem, Rng, Values, around, outputs


def _one_hard_row(rng: Rng, hard: float) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A constant `pace` for each row, which is about 1 in all but one, and weights that put the loss on that one."""
    rows = rng.choice([128, 256, 1024])
    chosen = np.arange(rows) == rng.integers(rows)
    return {"pace": np.where(chosen, hard, rng.uniform(0.8, 1.2, rows))}, chosen[:, None]


def van_der_pol_rows(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, p.damping * p.pace * (1 - x**2) * v - p.stiffness * x)

    pace, weights = _one_hard_row(rng, rng.uniform(10, 20))
    y0 = np.ones((len(weights), 2))
    return Problem(f, y0, outputs(rng, 6), around(rng, damping=1, stiffness=1), pace, weights=weights)


def pendulum_rows(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        angle, speed = m.unbind(y)
        return m.stack(p.pace * speed, -p.pace * p.gravity * m.sin(angle) - p.damping * speed)

    pace, weights = _one_hard_row(rng, rng.uniform(5, 12))
    y0 = rng.uniform(-1, 1, (len(weights), 2))
    return Problem(f, y0, outputs(rng, 5), around(rng, gravity=1, damping=0.2), pace, weights=weights)


def predator_rows(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        prey, predators = m.unbind(y)
        return m.stack(p.pace * prey * (p.birth - predators), predators * (prey - p.death))

    pace, weights = _one_hard_row(rng, rng.uniform(10, 20))
    y0 = rng.uniform(0.5, 2, (len(weights), 2))
    return Problem(f, y0, outputs(rng, 5), around(rng, birth=1, death=1), pace, weights=weights)


def forced_rows(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        (x,) = m.unbind(y)
        return m.stack(p.force * p.pace * m.sin(p.pace * t) - p.decay * x**3)

    pace, weights = _one_hard_row(rng, rng.uniform(8, 20))
    y0 = rng.uniform(-1, 1, (len(weights), 1))
    return Problem(f, y0, outputs(rng, 4), around(rng, force=1, decay=0.5), pace, weights=weights)


def cancelled_forcing(rng: Rng) -> Problem:
    frequency, level = rng.uniform(15, 50), rng.uniform(0.001, 1)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return -y + (p.force - p.level) * m.sin(frequency * t)

    return Problem(f, 1, outputs(rng, 2), {"force": level}, {"level": level})


def zero_amplitudes(rng: Rng) -> Problem:
    frequency = rng.uniform(5, 20)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return -0.1 * p.decay * y + p.first * m.sin(frequency * t) + p.second * m.sin(2 * frequency * t + 1)

    return Problem(f, 1, outputs(rng, 3), {"first": 0, "second": 0} | around(rng, decay=1))


def zero_bump(rng: Rng) -> Problem:
    centre, width = rng.uniform(1, 4), rng.uniform(0.1, 0.4)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return -p.decay * y + p.height * m.exp(-(((t - centre) / width) ** 2))

    return Problem(f, 1, outputs(rng, 5), {"height": 0}, around(rng, decay=0.2))


def resting_oscillator(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        level, x, v = m.unbind(y)
        return m.stack(-p.decay * level, v, p.coupling * level - 9 * p.stiffness * x - 0.2 * v)

    return Problem(f, [1, 0, 0], outputs(rng, 5), {"coupling": 0} | around(rng, decay=0.3, stiffness=1))


def steady_state(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        a, b = m.unbind(y)
        return m.stack(p.source - p.conversion * a, p.conversion * a - p.decay * b)

    rate = rng.uniform(0.5, 4)
    return Problem(f, [1, 2], outputs(rng, 6), {"source": rate, "conversion": rate, "decay": rate / 2})


def resting_rows(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        angle, speed = m.unbind(y)
        return m.stack(speed, -p.gravity * m.sin(angle) - p.damping * speed)

    y0 = np.zeros((rng.integers(4, 33), 2))
    y0[:2] = rng.uniform(-1.5, 1.5, (2, 2))
    return Problem(f, y0, outputs(rng, 6), around(rng, gravity=2, damping=0.3))


def absent_species(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        prey, predators = m.unbind(y)
        eaten = p.appetite * prey * predators
        return m.stack(p.birth * prey * (1 - prey / p.capacity) - eaten, eaten - p.death * predators)

    return Problem(f, [0.2, 0], outputs(rng, 6), around(rng, appetite=1, birth=1, capacity=2, death=0.5))


def settled_early(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        fast, slow = m.unbind(y)
        return m.stack(p.rate * (p.level - fast), 0.05 * (p.gain * fast - slow))

    return Problem(f, [0, 0], outputs(rng, 30), around(rng, rate=2, level=1, gain=1))


def fast_follower(rng: Rng) -> Problem:
    stiffness = rng.uniform(30, 150)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return stiffness * p.rate * (p.amplitude * m.sin(p.frequency * t) - y)

    return Problem(f, 1, outputs(rng, 2), around(rng, rate=1, amplitude=1, frequency=2))


def enzyme(rng: Rng) -> Problem:
    stiffness = rng.uniform(20, 80)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        substrate, bound, _ = m.unbind(y)
        binding = stiffness * (p.on * substrate * (0.5 - bound) - p.off * bound)
        return m.stack(-binding, binding - p.turnover * bound, p.turnover * bound)

    return Problem(f, [1, 0, 0], outputs(rng, 3), around(rng, on=1, off=0.5, turnover=1.5))


def nerve(rng: Rng) -> Problem:
    stiffness = rng.uniform(10, 30)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        voltage, recovery = m.unbind(y)
        return m.stack(
            stiffness * (voltage - voltage**3 / 3 - recovery + p.current), voltage + p.bias - p.leak * recovery
        )

    return Problem(f, [-1, -0.5], outputs(rng, 4), around(rng, current=0.7, bias=0.7, leak=0.8))


def heated_rod(rng: Rng) -> Problem:
    stiffness = rng.uniform(10, 40)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        cells = m.unbind(y)
        padded = [p.source, *cells, cells[-1]]
        flows = (padded[i] - 2 * cell + padded[i + 2] for i, cell in enumerate(cells))
        return stiffness * p.conduction * m.stack(*flows) - p.loss * y

    return Problem(f, rng.uniform(0, 1, 6), outputs(rng, 2), around(rng, source=1.5, conduction=1, loss=0.5))


HARD_ROW = [van_der_pol_rows, pendulum_rows, predator_rows, forced_rows]
HIDDEN = [cancelled_forcing, zero_amplitudes, zero_bump]
RESTING = [resting_oscillator, steady_state, resting_rows, absent_species, settled_early]
STIFF = [fast_follower, enzyme, nerve, heated_rod]
