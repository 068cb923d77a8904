"""Fields that jump at certain times, which are either parameters or fixed. The solver is told of none."""

import numpy as np

from benchmarks.survey.problem import Array, Ops, Problem, Rng, Values, around, outputs


def onset(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return p.rate * m.greater(t, p.start) - p.decay * y

    return Problem(f, rng.uniform(0, 1), outputs(rng, 3), around(rng, rate=1, start=1.2, decay=0.5))


def pulse(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        pushed = m.greater(t, p.start) & m.less(t, p.start + p.width)
        return m.stack(v, p.force * pushed - p.stiffness * x - 0.2 * v)

    parameters = around(rng, start=2, width=rng.choice([0.3, 1]), force=2, stiffness=1)
    return Problem(f, [0.3, 0], outputs(rng, 6), parameters)


def infusion(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        blood, tissue = m.unbind(y)
        exchange = p.exchange * (blood - tissue)
        inflow = m.where(m.less(t, p.duration), p.dose / p.duration, 0)
        return m.stack(inflow - p.clearance * blood - exchange, exchange)

    return Problem(f, [0, 0], outputs(rng, 4), around(rng, duration=0.8, dose=2, clearance=0.6, exchange=0.5))


def lagged_absorption(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        gut, blood = m.unbind(y)
        absorbed = m.where(m.greater(t, p.lags), p.absorption * gut, 0)
        return m.stack(-absorbed, absorbed - p.elimination * blood)

    rows = rng.integers(2, 7)
    parameters = around(rng, lags=rng.uniform(0.3, 1.5, rows), absorption=1.2, elimination=0.3)
    return Problem(f, np.tile([2, 0], (rows, 1)), outputs(rng, 4), parameters)


def intervention(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        rate = m.branch(m.less(t, p.day), lambda: p.before, lambda: -p.after)
        return rate * y * (1 - y / 4)

    return Problem(f, 0.3, outputs(rng, 4), around(rng, day=2, before=1, after=0.5))


def learnt_period(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        on = m.less(m.remainder(t, p.period), p.duty * p.period)
        return p.power * on - p.decay * y

    return Problem(f, 0, outputs(rng, 5), around(rng, period=1.3, duty=0.4, power=2, decay=0.7))


def learnt_bins(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return m.take(p.inputs, m.floor(t / p.width)) - p.decay * y

    return Problem(f, 0.5, outputs(rng, 5), around(rng, inputs=rng.uniform(-1, 2, 8), width=0.9, decay=0.5))


def learnt_knots(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return m.take(p.rates, m.searchsorted(p.knots, t)) * y * (1 - y / 3)

    parameters = {"knots": np.arange(1, 5) + rng.uniform(-0.4, 0.4, 4), "rates": rng.uniform(-1, 1.5, 5)}
    return Problem(f, 1, outputs(rng, 5), parameters)


def square_wave(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, p.force * m.sign(m.sin(p.frequency * t + p.phase)) - x - p.damping * v)

    return Problem(f, [0, 0], outputs(rng, 7), around(rng, force=1, frequency=2, phase=0.6, damping=0.4))


def fixed_step(rng: Rng) -> Problem:
    when = rng.uniform(0.5, 3)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return m.where(m.less(t, when), p.before, -p.after) - p.decay * y

    return Problem(f, 0.5, outputs(rng, 4), around(rng, before=1, after=0.5, decay=0.6))


def meal(rng: Rng) -> Problem:
    start = rng.uniform(4, 18)
    stop = start + rng.uniform(0.3, 1.5)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return p.rate * (m.greater(t, start) & m.less(t, stop)) - 0.1 * p.decay * y

    return Problem(f, 1, outputs(rng, 24), around(rng, rate=2, decay=1))


def hourly_rates(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return -m.take(p.rates, m.floor(t)) * y

    hours = rng.choice([8, 12, 24])
    rates = np.full(hours, 0.05) if rng.random() < 0.5 else rng.uniform(0.02, 0.1, hours)
    return Problem(f, 2, outputs(rng, hours), {"rates": rates})


def repeated_doses(rng: Rng) -> Problem:
    interval, duration = rng.uniform(1.5, 3), rng.uniform(0.2, 0.8)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        gut, blood = m.unbind(y)
        absorbed = p.absorption * gut
        return m.stack(p.rate * m.less(m.remainder(t, interval), duration) - absorbed, absorbed - p.clearance * blood)

    return Problem(f, [0, 0], outputs(rng, 10), around(rng, rate=2, absorption=1, clearance=0.4))


def recorded_input(rng: Rng) -> Problem:
    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        x, v = m.unbind(y)
        return m.stack(v, p.gain * m.take(p.inputs, m.searchsorted(p.knots, t)) - p.stiffness * x - p.damping * v)

    record = {"knots": np.sort(rng.uniform(0, 6, 9)), "inputs": rng.normal(0, 1, 10)}
    return Problem(f, [0.5, 0], outputs(rng, 6), around(rng, gain=1, stiffness=2, damping=0.4), record)


def fixed_regimes(rng: Rng) -> Problem:
    when = rng.uniform(1, 4)

    def f(m: Ops, t: Array, y: Array, p: Values) -> Array:
        return m.branch(m.less(t, when), lambda: p.growth * y * (1 - y / p.capacity), lambda: -p.decay * y)

    return Problem(f, 0.2, outputs(rng, 5), around(rng, growth=1.5, capacity=2, decay=0.4))


LEARNT = [
    onset,
    pulse,
    infusion,
    lagged_absorption,
    intervention,
    learnt_period,
    learnt_bins,
    learnt_knots,
    square_wave,
]
FIXED = [fixed_step, meal, hourly_rates, repeated_doses, recorded_input, fixed_regimes]
