"""Peak memory of each adjoint against the number of steps: python -m benchmarks.memory cuda --out memory.png"""

import argparse
import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import odeadjoint as oa
from benchmarks import workloads
from benchmarks.contestants import TorchContestant, with_odeadjoint
from benchmarks.peak_memory import peak_bytes_of_each
from benchmarks.plot import save_log_log
from benchmarks.report import hardware, print_header, print_row
from benchmarks.workloads import Workload

ADJOINTS = {
    "Checkpoint(checkpoints=16)": oa.Checkpoint(checkpoints=16),
    "Interpolate(checkpoints=16)": oa.Interpolate(checkpoints=16),
    '"backsolve"': "backsolve",
    '"interpolate"': "interpolate",
    '"checkpoint"': "checkpoint",
}


def peak_mebibytes(work: Workload, device: str, adjoint: Any, counts: list[int]) -> list[float]:
    """For each of the rising `counts` of fixed steps."""
    work = dataclasses.replace(work, ts=work.ts[[0, -1]])  # many outputs would hide what the adjoint keeps
    options = {"adjoint": adjoint}
    # One field for all counts: with new weights, the library would first start a solve on the old ones.
    step = TorchContestant(lambda *problem: with_odeadjoint(*problem, **options), work, device)

    def run(count: int) -> None:
        options["dt"] = (work.ts[-1] - work.ts[0]) / count
        step()

    oa.clear_graph_cache()  # of what an earlier adjoint left
    for _ in range(2):  # the second call compiles, for every step size
        run(counts[0])
    return [peak / 2**20 for peak in peak_bytes_of_each([partial(run, count) for count in counts], device)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--workload", choices=workloads.EXPLICIT, default="latent")
    parser.add_argument("--steps", type=int, nargs="+", default=[30, 100, 300, 1000])
    parser.add_argument("--out", type=Path, help="where to save the plot, as a PNG")
    options = parser.parse_args()
    work, counts, curves = workloads.build(options.workload), sorted(options.steps), {}
    print(f"{hardware(options.device)}\n")
    print_header("adjoint", *(f"MiB at {count} steps" for count in counts), "last over first")
    for label, adjoint in ADJOINTS.items():
        peaks = peak_mebibytes(work, options.device, adjoint, counts)
        print_row(f"`{label}`", *(f"{peak:.1f}" for peak in peaks), f"{peaks[-1] / peaks[0]:.2f}")
        curves[label] = list(zip(counts, peaks, strict=True))
    if options.out:
        title = f"Peak memory of each adjoint on {work.name}\n{hardware(options.device)}"
        save_log_log(options.out, curves, title, "fixed steps", "peak MiB")


if __name__ == "__main__":
    main()
