"""The wall time of a step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

CALLS_UNTIL_STEADY = 7  # odeadjoint compiles in its second call, records in its fifth, and then learns its guard


def timed(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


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
