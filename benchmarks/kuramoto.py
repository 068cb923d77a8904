"""Time a Kuramoto-Sivashinsky gradient against diffrax's KenCarp4, at equal error: python -m benchmarks.kuramoto cpu"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch

import odeadjoint as oa
from benchmarks.hybrid import OURS, Contestant
from benchmarks.hybrid_torch import Solving
from benchmarks.kuramoto_workload import Kuramoto
from benchmarks.report import hardware, print_header, print_row

# diffrax takes the published error estimate as it is, and odeadjoint ten times that.
TOLERANCES = {OURS: (1e-3, 1e-4, 1e-5, 1e-6), "diffrax": (1e-4, 1e-5, 1e-6, 1e-7)}
ERRORS = (1e-4, 1e-5, 1e-6, 1e-7)  # of the gradient, at which times are compared

Steps = Callable[[float], Callable[[int], Any]]  # from a tolerance to the `i`-th step as a function


def ours(work: Kuramoto, device: str) -> dict[str, Steps]:
    coefficients, y0, t = (torch.tensor(x, device=device) for x in (work.coefficients, work.y0, work.times))
    inputs = coefficients.requires_grad_(), y0.requires_grad_()
    f = oa.Split(
        stiff=lambda t, u: work.stiff(torch.roll, u, coefficients),
        nonstiff=lambda t, u: work.nonstiff(torch.roll, u, coefficients),
    )

    def steps(adjoint: oa.Checkpoint, tol: float) -> Solving:
        solve = partial(oa.solve, f, y0, t, method="kencarp4", adjoint=adjoint, rtol=tol, atol=tol)
        return Solving(lambda i: solve(), lambda ys: ys.square().mean(), inputs)

    return {
        "default": partial(steps, oa.Checkpoint()),
        "gradient unchecked": partial(steps, oa.Checkpoint(refine=False)),
    }


def diffrax(work: Kuramoto, device: str) -> dict[str, Steps]:
    variants = import_module("benchmarks.kuramoto_diffrax").variants(work, device)
    return {name: lambda tol, gradient=x: lambda i: gradient(tol) for name, x in variants.items()}


def contestants_for(work: Kuramoto, device: str) -> Iterator[tuple[float, Contestant]]:
    """Each with its tolerance. A peer that is not installed gets a row which says so."""
    truth = work.reference()
    for library, make in ((OURS, ours), ("diffrax", diffrax)):
        try:
            variants = make(work, device)
        except ModuleNotFoundError as error:
            print_row(library, f"failed: {error}", "", "", "", "")
            continue
        for (variant, steps), tol in itertools.product(variants.items(), TOLERANCES[library]):
            yield tol, Contestant(library, variant, steps(tol), truth, device)


def milliseconds_at(error: float, runs: Sequence[Any]) -> float:
    """The least time in which one variant's `runs` reach `error`, interpolated between tolerances on log scales."""
    times = [x.milliseconds for x in runs if x.error <= error]
    for coarse, fine in itertools.pairwise(runs):
        if fine.error <= error < coarse.error:
            share = math.log(coarse.error / error) / math.log(coarse.error / fine.error)
            times.append(coarse.milliseconds ** (1 - share) * fine.milliseconds**share)
    return min(times, default=math.inf)


def print_summary(contestants: Sequence[Any]) -> None:
    """Each of our variants at each error, against the peer's fastest variant there."""
    curves = {key: list(runs) for key, runs in itertools.groupby(contestants, lambda x: (x.library, x.variant))}
    print_header("Our variant", "Error", "Ours, ms", "diffrax's fastest, ms", "Speed-up")
    for key, error in itertools.product((x for x in curves if x[0] == OURS), ERRORS):
        own = milliseconds_at(error, curves[key])
        peer = min((milliseconds_at(error, runs) for x, runs in curves.items() if x[0] != OURS), default=math.nan)
        print_row(key[1], f"{error:.0e}", f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.3g}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to time each contestant")
    parser.add_argument("--rounds", type=int, default=3, help="in how many turns")
    options = parser.parse_args()
    print(f"{hardware(options.device)}\n")
    print_header("Library", "Variant", "Tolerance", "ms", "Error", "Engine")
    entries = list(contestants_for(Kuramoto(), options.device))
    for number, (_, contestant) in itertools.product(range(1, options.rounds + 1), entries):
        contestant.run_until(options.seconds * number / options.rounds, steps=1)
    for tol, x in entries:
        print_row(x.library, x.variant, f"{tol:.0e}", f"{x.milliseconds:.1f}", f"{x.error:.1e}", x.engine)
    print()
    print_summary([x for _, x in entries])


if __name__ == "__main__":
    main()
