"""Learn a thermostat's threshold, and the time at which the heating starts, from noisy readings of a room.

Both appear only in comparisons, to which autograd gives no gradient. The solver finds the comparisons, ends its steps
where they change, and adds what moving each switch does to the loss. The readings are simulated here, by SciPy.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from torch import Tensor
from tqdm import tqdm

import odeadjoint as oa

HOURS, READINGS, NOISE = 9.0, 91, 0.15
START, OUTSIDE = 16.0, 5.0  # °C
POWER, COOLING, WARMING, LEAK = 40.0, 0.8, 0.15, 0.15  # °C per hour, and three rates per hour
TRUE_THRESHOLD, TRUE_ONSET = 20.0, 1.5
FIRST_GUESS = 18.0, 0.5


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def house(t: Tensor, y: Tensor, threshold: Tensor, onset: Tensor) -> Tensor:
    """The radiator takes time to warm and to cool, so the room swings about the threshold and never slides along it."""
    room, radiator = y
    heating = torch.where((t > onset) & (room < threshold), POWER, 0.0)
    excess = radiator - room
    return torch.stack([WARMING * excess - LEAK * (room - OUTSIDE), heating - COOLING * excess])


def predict(settings: Tensor, hours: Tensor) -> Tensor:
    threshold, onset = settings
    return oa.solve(house, hours.new_full((2,), START), hours, args=(threshold, onset)).ys[:, 0]


def simulate(threshold: float, onset: float, hours: np.ndarray) -> np.ndarray:
    """The room's temperature without odeadjoint. SciPy needs a solve for each stretch between switches."""

    def slope(t: float, y: np.ndarray, heating: float) -> list[float]:
        room, radiator = y
        return [WARMING * (radiator - room) - LEAK * (room - OUTSIDE), heating - COOLING * (radiator - room)]

    def crossing(t: float, y: np.ndarray, heating: float) -> float:
        return y[0] - threshold

    options = {"dense_output": True, "rtol": 1e-10, "atol": 1e-10, "max_step": 0.05}
    stretch = solve_ivp(slope, (0, onset), [START, START], args=(0,), **options)
    rooms, cold = stretch.sol(hours)[0], stretch.y[0, -1] < threshold
    while (t := stretch.t[-1]) < HOURS:
        crossing.terminal, crossing.direction = True, 1 if cold else -1
        stretch = solve_ivp(slope, (t, HOURS), stretch.y[:, -1], args=(POWER * cold,), events=crossing, **options)
        rooms, cold = np.where(hours > t, stretch.sol(hours)[0], rooms), not cold
    return rooms


def take_readings() -> tuple[np.ndarray, np.ndarray]:
    hours = np.linspace(0, HOURS, READINGS)
    return hours, simulate(TRUE_THRESHOLD, TRUE_ONSET, hours) + np.random.default_rng(0).normal(0, NOISE, READINGS)


def fit(hours: Tensor, readings: Tensor, evaluations: int) -> Tensor:
    settings = hours.new_tensor(FIRST_GUESS).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [settings], max_iter=evaluations, max_eval=evaluations, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = (predict(settings, hours) - readings).square().mean()
        loss.backward()
        bar.set_postfix(loss=loss.item(), refresh=False)
        bar.update()
        return loss

    with tqdm(desc="L-BFGS") as bar:
        optimizer.step(closure)
    return settings.detach()


def plot(hours: Tensor, readings: Tensor, settings: Tensor, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, (threshold, onset) = figure.subplots(), settings.tolist()
    axes.plot(hours.cpu(), readings.cpu(), "k.", label="readings")
    axes.plot(hours.cpu(), predict(hours.new_tensor(FIRST_GUESS), hours).cpu(), color="silver", label="first guess")
    axes.plot(hours.cpu(), predict(settings, hours).cpu(), label="fitted")
    axes.axhline(threshold, color="black", linestyle="--", linewidth=1, label="fitted threshold")
    axes.axvline(onset, color="black", linestyle=":", linewidth=1, label="fitted onset")
    axes.set(xlabel="hours", ylabel="room temperature, °C")
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=best_device())
    parser.add_argument("--short", action="store_true", help="take fewer evaluations")
    arguments = parser.parse_args()
    hours, readings = (torch.tensor(x, dtype=torch.float32, device=arguments.device) for x in take_readings())

    settings = fit(hours, readings, evaluations=15 if arguments.short else 50)
    misfit = (predict(settings, hours) - readings).square().mean().sqrt()
    print(f"By least squares, on {arguments.device}:")
    print(f"  threshold {settings[0]:.3f} degrees (true {TRUE_THRESHOLD}, first guess {FIRST_GUESS[0]})")
    print(f"  onset     {settings[1]:.3f} hours (true {TRUE_ONSET}, first guess {FIRST_GUESS[1]})")
    print(f"  misfit    {misfit:.3f} degrees (noise {NOISE})")
    plot(hours, readings, settings, Path("thermostat.png"))
    print("Saved thermostat.png")


if __name__ == "__main__":
    main()
