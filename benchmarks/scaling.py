"""The fused engine's time to compile, and its cost against the number of rows: python -m benchmarks.scaling cuda"""

import argparse
import dataclasses
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks import workloads
from benchmarks.contestants import TorchContestant, with_odeadjoint
from benchmarks.timing import steady_milliseconds, timed


def contestant(name: str, device: str, copies: int = 1, engine: str = "fused") -> TorchContestant:
    work = workloads.build(name)
    weights = [np.tile(work.weights[0], (copies, 1))] if name == "lorenz" else work.weights
    work = dataclasses.replace(work, weights=weights, y0=np.tile(work.y0, (copies, 1)))
    return TorchContestant(partial(with_odeadjoint, per_sample=True, engine=engine), work, device)


def seconds_to_compile(name: str, device: str) -> float:
    """What the first step takes beyond a later one, once PyTorch itself has warmed up."""
    contestant(name, device, engine="eager")()
    step = contestant(name, device)
    return timed(step) - timed(step)


def in_new_process(name: str, device: str) -> float:
    """The seconds to compile when only the folder is shared. No process stays behind to slow a later timing."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(seconds_to_compile, name, device).result()


def cost(name: str, device: str, copies: int) -> tuple[float, float]:
    """Median milliseconds, and peak MiB."""
    step = contestant(name, device, copies)
    return steady_milliseconds(step, seconds=0.2), step.peak_bytes() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    print("| workload | first compile, s | from the cache, s | ms | with 10x the rows | peak MiB | with 10x the rows |")
    print("|---|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ODEADJOINT_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1")  # NVRTC has a cache of its own
        for name in ("small", "lorenz"):
            cold, cached = (in_new_process(name, device) for _ in range(2))
            (ms, peak), (more_ms, more_peak) = (cost(name, device, copies) for copies in (1, 10))
            growth = f"{ms:.1f} | {more_ms / ms:.1f}x | {peak:.1f} | {more_peak / peak:.2f}x"
            print(f"| {name} | {cold:.2f} | {cached:.2f} | {growth} |", flush=True)


if __name__ == "__main__":
    main()
