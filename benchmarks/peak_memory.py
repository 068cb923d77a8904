"""The most memory that PyTorch's tensors take during a training step, beyond its inputs."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch

import odeadjoint as oa


def peak_bytes(step: Callable[[], Any], device: str) -> int:
    return _on_cuda(step) if device == "cuda" else _on_cpu(step)


def _on_cpu(step: Callable[[], Any]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def _on_cuda(step: Callable[[], Any]) -> int:
    """Counts the buffers that CUDA graphs hold between steps, and the pool of their temporaries."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    step()
    peak, with_graphs = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    oa.clear_graph_cache()
    gc.collect()
    inputs = torch.cuda.memory_allocated()
    pooled = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    temporaries = sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)
    return peak - inputs + (temporaries if with_graphs > inputs else 0)
