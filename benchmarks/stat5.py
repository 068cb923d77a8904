"""Time a gradient of the stiff model of examples/stat5.py against SciPy's forward solve: python -m benchmarks.stat5"""

import argparse
import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.integrate import solve_ivp

import odeadjoint as oa
from benchmarks.contestants import relative_error
from benchmarks.report import hardware, print_header, print_row
from benchmarks.timing import CALLS_UNTIL_STEADY, MeanTimer
from examples.stat5 import MINUTES, RATES, START, reactions, stat5

LOG_RATES = np.log(list(RATES.values()))


def by_scipy(log_rates: np.ndarray, tolerance: float, method: str = "LSODA") -> np.ndarray:
    """The states. The right-hand side works on Python floats, which is faster than on NumPy's."""
    rates = np.exp(log_rates).tolist()

    def f(t: float, y: np.ndarray) -> list[float]:
        return reactions(y.tolist(), rates, math.exp(-rates[0] * t))

    return solve_ivp(f, (0, MINUTES[-1]), START, method, MINUTES, rtol=tolerance, atol=tolerance).y.T


def reference_gradient() -> np.ndarray:
    """Of the mean square of the states, by central differences."""
    shifts = 1e-4 * np.eye(len(LOG_RATES))
    ahead, behind = ([np.mean(by_scipy(LOG_RATES + sign * x, 1e-12) ** 2) for x in shifts] for sign in (1, -1))
    return np.subtract(ahead, behind) / 2e-4


def our_gradient(tolerance: float) -> Callable[[], torch.Tensor]:
    log_rates, y0 = torch.tensor(LOG_RATES, requires_grad=True), torch.tensor(START, dtype=torch.float64)

    def step() -> torch.Tensor:
        solution = oa.solve(stat5, y0, MINUTES, args=(log_rates,), method="kvaerno5", rtol=tolerance, atol=tolerance)
        return torch.autograd.grad(solution.ys.square().mean(), log_rates)[0]

    return step


def race(tolerance: float, seconds: float, rounds: int) -> None:
    """The two take turns. Our mean includes the error estimates that fall among the timed steps."""
    ours, theirs = MeanTimer(our_gradient(tolerance), "cpu"), MeanTimer(lambda: by_scipy(LOG_RATES, tolerance), "cpu")
    for _ in range(CALLS_UNTIL_STEADY):
        ours.run()
    for number, timer in itertools.product(range(1, rounds + 1), (ours, theirs)):
        timer.run_until(seconds * number / rounds, steps=2)
    errors = (
        relative_error(ours.run().numpy(), reference_gradient()),
        relative_error(theirs.run().ravel(), by_scipy(LOG_RATES, 1e-12, "Radau").ravel()),
    )
    cells = [
        cell
        for timer, error in zip((ours, theirs), errors, strict=True)
        for cell in (f"{timer.milliseconds:.2f}", f"{error:.0e}")
    ]
    print_row(f"{tolerance:g}", *cells, f"{ours.milliseconds / theirs.milliseconds:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each contestant")
    parser.add_argument("--rounds", type=int, default=10, help="in how many turns")
    options = parser.parse_args()
    print(f"{hardware('cpu')}\n")
    print_header("Tolerances", "Our gradient, ms", "Its error", "LSODA's solve, ms", "Its error", "Gradient in solves")
    for tolerance in (1e-6, 1e-8, 1e-10):
        race(tolerance, options.seconds, options.rounds)


if __name__ == "__main__":
    main()
