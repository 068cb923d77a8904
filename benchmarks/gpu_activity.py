"""What a GPU does during a step, from the profiler's trace."""

import json
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


class Activity(NamedTuple):
    """Of one step."""

    kernels: float
    busy_milliseconds: float


def gpu_activity(step: Callable[[], Any], repeats: int = 5) -> Activity:
    """`step` must wait for the GPU before it returns."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            step()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        profile.export_chrome_trace(str(trace))
        return activity_in(json.loads(trace.read_text(errors="replace"), strict=False)["traceEvents"], repeats)


def activity_in(events: list[dict[str, Any]], repeats: int) -> Activity:
    work = [event for event in events if event.get("cat") in _ON_THE_GPU]
    if not work:
        raise RuntimeError("the profiler recorded no work on the GPU")
    microseconds = union_length([(event["ts"], event["ts"] + event["dur"]) for event in work])
    return Activity(sum(event["cat"] == "kernel" for event in work) / repeats, microseconds / 1e3 / repeats)


def union_length(intervals: list[tuple[float, float]]) -> float:
    """Kernels on different streams overlap, so the sum of their lengths would be too much."""
    length, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        length += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return length
