"""True gradients, from SciPy in float64 and without autograd.

The state and its sensitivities are integrated with every branch held, so each piece is smooth. Where a gap changes sign
the piece ends, the sensitivities get the jump term, and the other branch takes over. Derivatives of the field and of
the gaps are taken by complex steps, which are exact to rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.integrate import DOP853
from scipy.optimize import brentq

from benchmarks.survey.numpy_ops import NumpyOps
from benchmarks.survey.problem import Problem, Rng, Values

TINY = 1e-30  # the complex step
RTOL, MOST_STEPS, SAMPLES_PER_STEP = 1e-10, 4000, 8
NUDGE, MOST_CHANGE, MOST_DISAGREEMENT = 1e-5, 3e-3, 1e-4
NEAR_MISS, SLOWEST_CROSSING = 2e-3, 5e-2  # as shares of a gap's largest size, the second over the whole interval
Interpolant = Callable[[float | np.ndarray], np.ndarray]


class Unsuitable(Exception):
    """The problem has no gradient that a float32 solver could fairly be asked for, or its truth does not check."""


class Truth(NamedTuple):
    loss: float
    gradient: np.ndarray  # of all parameters, flattened in their order
    crossings: int


def checked_truth(problem: Problem, rng: Rng) -> Truth:
    """Solves again with the parameters nudged either way, to compare with a difference and to see the conditioning."""
    point = _flat(problem)
    sizes = np.where(point == 0, 1, np.abs(point))
    nudge = NUDGE * sizes * rng.choice([-1, 1], point.size) * rng.uniform(0.5, 1, point.size)
    truth, above, below = (_Integration(problem, point + sign * nudge).run() for sign in (0, 1, -1))
    change = max(np.linalg.norm(other.gradient - truth.gradient) for other in (above, below))
    if not change < MOST_CHANGE * np.linalg.norm(truth.gradient):
        raise Unsuitable("it is ill-conditioned")
    disagreement = abs((above.loss - below.loss) / 2 - truth.gradient @ nudge)
    if not disagreement < MOST_DISAGREEMENT * np.linalg.norm(truth.gradient * nudge):
        raise Unsuitable("a finite difference disagrees")
    return truth


def unchecked_truth(problem: Problem) -> Truth:
    return _Integration(problem, _flat(problem)).run()


def _flat(problem: Problem) -> np.ndarray:
    return np.concatenate([value.ravel() for value in problem.parameters.values()])


def _values(problem: Problem, columns: np.ndarray) -> Values:
    """Each column holds all parameters for one evaluation."""
    values, start = {name: value[..., None] for name, value in problem.constants.items()}, 0
    for name, value in problem.parameters.items():
        values[name] = columns[start : start + value.size].reshape(*value.shape, -1)
        start += value.size
    return Values(**values)


class _Integration:
    """One solve. Along its last axis, a `z` holds the state and then its derivative by each parameter."""

    def __init__(self, problem: Problem, point: np.ndarray) -> None:
        self._problem, self._span = problem, problem.ts[-1] - problem.ts[0]
        self._shape = (*problem.y0.shape, 1 + point.size)
        self._real = _values(problem, point[:, None])
        self._complex = _values(problem, point[:, None] + 1j * TINY * np.eye(point.size))
        self._instant = 1e-9 * self._span
        self._sides: list[np.ndarray] = []
        self._margins_seen: list[np.ndarray] = []  # a column for each sample, with a column of NaN at each crossing
        self._crossing_rates: list[tuple[int, float]] = []

    def run(self) -> Truth:
        problem, t, end = self._problem, self._problem.ts[0], self._problem.ts[-1]
        z = np.zeros(self._shape)
        z[..., 0] = problem.y0
        self._choose_sides(t, z, np.zeros_like(z))
        self._choose_sides(t, z, self._slope(t, z))  # for gaps that start at zero
        self._may_jump = self._which_may_jump(t, z)
        zs, stepper = [z], self._stepper(t, z, None)
        for _ in range(MOST_STEPS):
            if failure := stepper.step():
                raise Unsuitable(failure)
            interpolant = stepper.dense_output()
            crossing = self._first_crossing(interpolant, stepper.t_old, stepper.t)
            t = stepper.t if crossing is None else crossing[0]
            zs += [interpolant(time).reshape(self._shape) for time in problem.ts[len(zs) :] if time <= t]
            if t == end:
                self._refuse_grazing()
                return self._result(np.stack(zs))
            if crossing is not None:
                z = self._cross(*crossing, interpolant(t).reshape(self._shape))
                stepper = self._stepper(t, z, min(stepper.step_size, end - t))
        raise Unsuitable("it takes too many steps")

    def _stepper(self, t: float, z: np.ndarray, first_step: float | None) -> DOP853:
        y0, scale = np.abs(self._problem.y0), self._problem.scale
        size = np.where(y0 == 0, scale, np.minimum(y0, scale))
        return DOP853(
            lambda t, z: self._slope(t, z.reshape(self._shape)).ravel(),
            t,
            z.ravel(),
            self._problem.ts[-1],
            max_step=self._span / 16,
            rtol=RTOL,
            atol=np.broadcast_to(1e-2 * RTOL * size[..., None], self._shape).ravel(),
            first_step=first_step,
        )

    def _call(self, t: float | np.ndarray, y: np.ndarray, values: Values) -> tuple[np.ndarray, NumpyOps]:
        ops = NumpyOps(self._sides)
        return self._problem.f(ops, np.atleast_1d(t), y, values), ops

    def _slope(self, t: float, z: np.ndarray) -> np.ndarray:
        slope = self._call(t, z[..., :1] + 1j * TINY * z[..., 1:], self._complex)[0]
        result = np.empty(self._shape)
        result[..., :1], result[..., 1:] = slope.real[..., :1], slope.imag / TINY
        return result

    def _choose_sides(self, t: float, z: np.ndarray, slope: np.ndarray) -> None:
        """Those that hold an instant later."""
        ops = NumpyOps()
        self._problem.f(ops, np.atleast_1d(t + self._instant), (z + self._instant * slope)[..., :1], self._real)
        self._sides = ops.sides

    def _which_may_jump(self, t: float, z: np.ndarray) -> np.ndarray:
        ops = self._call(t, z[..., :1], self._real)[1]
        return np.repeat(np.array(ops.may_jump, bool), [side.size for side in ops.sides])

    def _margins(self, t: float | np.ndarray, y: np.ndarray, values: Values) -> np.ndarray:
        """A row for each gap, with the sign that makes it positive while its branch is the right one."""
        ops, width = self._call(t, y, values)[1], y.shape[-1]
        signed = (np.where(side, gap, -gap) for side, gap in zip(ops.sides, ops.gaps, strict=True))
        return np.concatenate([np.broadcast_to(x, (*x.shape[:-1], width)).reshape(-1, width) for x in signed])

    def _first_crossing(self, interpolant: Interpolant, start: float, stop: float) -> tuple[float, int] | None:
        """Its time and its gap. Samples within the step also find a gap that changes sign and changes back."""
        if not self._sides or stop - start <= self._instant:
            return None

        def margins(times: np.ndarray) -> np.ndarray:
            return self._margins(times, interpolant(times).reshape(*self._shape, -1)[..., 0, :], self._real)

        times = np.linspace(start, stop, SAMPLES_PER_STEP + 1)
        sampled = margins(times[1:])
        wrong = (sampled < 0).any(0)
        valid = wrong.argmax() if wrong.any() else SAMPLES_PER_STEP
        self._margins_seen.append(sampled[:, :valid])
        if valid == SAMPLES_PER_STEP:
            return None
        self._margins_seen.append(np.full((len(sampled), 1), np.nan))
        crossed = np.flatnonzero(sampled[:, valid] < 0)

        def least(t: float) -> float:
            return margins(np.array([t]))[crossed].min()

        # Just after a crossing, the gap is zero at the start of the step, and that is not the root to find.
        left = next((t for t in (times[valid] + self._instant, times[valid]) if least(t) >= 0), None)
        if left is None:
            raise Unsuitable("it slides along a switch")
        t = brentq(least, left, times[valid + 1], xtol=1e-14 * self._span)
        return t, crossed[margins(np.array([t]))[crossed].argmin()]

    def _rate(self, t: float, gap: int, z: np.ndarray, slope: np.ndarray) -> float:
        return self._margins(t + 1j * TINY, (z + 1j * TINY * slope)[..., :1], self._real)[gap, 0].imag / TINY

    def _cross(self, t: float, gap: int, z: np.ndarray) -> np.ndarray:
        """Changes branch. A crossing that comes later leaves the old slope in force for longer, which is the jump."""
        before = self._slope(t, z)
        rate = self._rate(t, gap, z, before)
        if not rate < 0:
            raise Unsuitable("it grazes a switch")
        delay = -self._margins(t, z[..., :1] + 1j * TINY * z[..., 1:], self._complex)[gap].imag / TINY / rate
        self._choose_sides(t, z, before)
        after = self._slope(t, z)
        if self._may_jump[gap]:
            rate_after = self._rate(t, gap, z, after)
            if not rate_after > 0:
                raise Unsuitable("it slides along a switch")
            if delay.any() and np.abs(self._problem.ts - t).min() < 1e-4 * self._span:
                raise Unsuitable("a switch falls on an output")
            self._crossing_rates.append((gap, min(-rate, rate_after)))
        return z + (before - after)[..., :1] * np.append(0, delay)

    def _refuse_grazing(self) -> None:
        """The loss jumps or has a cusp where a switch is just touched. At a kink, the nudges show if that matters."""
        if not self._may_jump.any():
            return
        margins = np.concatenate(self._margins_seen, axis=1)
        sizes, inner = np.nanmax(margins, axis=1), margins[:, 1:-1]
        near_miss = (inner < margins[:, :-2]) & (inner < margins[:, 2:]) & (inner < NEAR_MISS * sizes[:, None])
        slow = any(rate * self._span < SLOWEST_CROSSING * sizes[gap] for gap, rate in self._crossing_rates)
        if slow or near_miss[self._may_jump].any():
            raise Unsuitable("it grazes a switch")

    def _result(self, zs: np.ndarray) -> Truth:
        ys, sensitivities = zs[..., 0], np.moveaxis(zs[..., 1:], -1, 0)
        gradient = [self._problem.loss(ys + 1j * TINY * sensitivity).imag / TINY for sensitivity in sensitivities]
        crossings = sum(np.isnan(margins).any() for margins in self._margins_seen)
        return Truth(float(self._problem.loss(ys)), np.array(gradient), int(crossings))
