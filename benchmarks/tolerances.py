"""Gradient error against time, over tolerances: python -m benchmarks.tolerances cuda [latent] --out tolerances.png"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.contestants import CONTESTANTS, Contestant, reference_gradient, relative_error
from benchmarks.plot import Curve, save_log_log
from benchmarks.report import hardware, print_header, print_row
from benchmarks.timing import median_milliseconds, steady_milliseconds
from benchmarks.workloads import Workload

LABELS = (
    *("odeadjoint", "odeadjoint interpolate", "odeadjoint backsolve"),
    *("torchdiffeq odeint", "diffrax checkpoint", "diffrax backsolve"),
)


def steps_at(tolerances: list[float], label: str, work: Workload, device: str) -> Iterator[Contestant]:
    if label.startswith("diffrax"):  # which would otherwise compile for each
        return map(CONTESTANTS[label](work, device).at_tolerance, tolerances)
    return (CONTESTANTS[label](replace(work, tol=tol), device) for tol in tolerances)


def measure(label: str, work: Workload, truth: np.ndarray, options: argparse.Namespace) -> Curve:
    """Milliseconds and error at each tolerance, which are printed as they come."""
    curve, name = [], display_name(label)
    milliseconds = steady_milliseconds if label.startswith("odeadjoint") else median_milliseconds
    try:
        steps = steps_at(options.tolerances, label, work, options.device)
        for tol, step in zip(options.tolerances, steps, strict=True):
            step()  # all the warm-up that a peer needs
            ms, error = milliseconds(step, options.seconds), relative_error(step(), truth)
            print_row(name, f"{tol:.0e}", f"{ms:.2f}", f"{error:.1e}")
            curve.append((ms, error))
    except Exception as failure:  # a library that is missing or fails should not cost the other curves
        print_row(name, f"failed: {type(failure).__name__}: {str(failure)[:200]}")
    return curve


def display_name(label: str) -> str:
    return "odeadjoint checkpoint" if label == "odeadjoint" else label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("workload", nargs="?", choices=workloads.EXPLICIT, default="latent")
    parser.add_argument("--tolerances", type=float, nargs="+", default=[1e-2, 1e-3, 1e-4, 1e-5, 1e-6])
    parser.add_argument("--only", nargs="+", choices=LABELS, default=LABELS, metavar="CONTESTANT")
    parser.add_argument("--seconds", type=float, default=0.25, help="how long to time each point")
    parser.add_argument("--out", type=Path, help="where to save the plot, as a PNG")
    options = parser.parse_args()
    work = workloads.build(options.workload)
    truth = reference_gradient(replace(work, tol=min(options.tolerances)), options.device)
    print(f"{hardware(options.device)}\n")
    print_header("contestant", "tolerance", "ms", "gradient error")
    curves = {display_name(label): measure(label, work, truth, options) for label in options.only}
    if options.out:
        span = f"{max(options.tolerances):.0e} to {min(options.tolerances):.0e}"
        title = f"Gradient error against time on {work.name}, at tolerances from {span}\n{hardware(options.device)}"
        save_log_log(options.out, curves, title, "ms per training step", "relative error of the gradient")


if __name__ == "__main__":
    main()
