"""The wall time of a step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

CALLS_UNTIL_STEADY = 7  # odeadjoint compiles in its second call, records in its fifth, and then learns its guard


def timed(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


class MeanTimer:
    """The mean time of a step, over several turns."""

    def __init__(self, step: Callable[[], Any], device: str) -> None:
        self._step, self._device = step, device
        self.times: list[float] = []

    def run(self) -> Any:
        """Take one step without timing it, and wait for the device."""
        result = self._step()
        if self._device == "cuda":
            torch.cuda.synchronize()
        return result

    def run_until(self, seconds: float, steps: int) -> None:
        """Go on until the timed steps add up to `seconds`, and there are at least so many."""
        spent = sum(self.times)
        while len(self.times) < steps or spent < seconds:
            self.times.append(timed(self.run))
            spent += self.times[-1]

    @property
    def milliseconds(self) -> float:
        return 1e3 * sum(self.times) / len(self.times)


def median_milliseconds(step: Callable[[], Any], seconds: float) -> float:
    """Of at least three calls, and as many more as fill `seconds`."""
    times = [timed(step) for _ in range(3)]
    while sum(times) < seconds:
        times.append(timed(step))
    return 1e3 * statistics.median(times)


def steady_milliseconds(step: Callable[[], Any], seconds: float) -> float:
    for _ in range(CALLS_UNTIL_STEADY):
        step()
    return median_milliseconds(step, seconds)
