"""Time doses, a neural CDE, a Jacobian and an ODE-RNN against peers: python -m benchmarks.hybrid cuda [doses ...]"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from benchmarks import hybrid_torch
from benchmarks.contestants import relative_error
from benchmarks.hybrid_workloads import Cde, Doses, Jacobian, OdeRnn
from benchmarks.report import hardware, print_header, print_row
from benchmarks.timing import CALLS_UNTIL_STEADY, MeanTimer

OURS = "odeadjoint"


class Entry(NamedTuple):
    """One library's ways to solve a workload."""

    library: str
    variants: Callable[[Any, str], dict[str, Callable[[int], Any]]]
    expected: Callable[[np.ndarray], np.ndarray] = np.asarray  # their result, from the workload's reference


def _diffrax(name: str) -> Entry:
    return Entry("diffrax", lambda *inputs: getattr(import_module("benchmarks.hybrid_diffrax"), name)(*inputs))


# The first variant of a workload's first entry is the one with which all others are compared.
WORKLOADS: dict[str, tuple[Any, list[Entry]]] = {
    "doses": (Doses, [Entry(OURS, hybrid_torch.doses), _diffrax("doses")]),
    "cde": (Cde, [Entry(OURS, hybrid_torch.cde), _diffrax("cde"), Entry("torchcde", hybrid_torch.cde_by_torchcde)]),
    "jacobian": (
        Jacobian,
        [
            Entry(OURS, hybrid_torch.jacobian),
            Entry(f"{OURS}, one gradient", hybrid_torch.jacobian_summed, lambda x: x.reshape(-1, 4).sum(0)),
            _diffrax("jacobian"),
        ],
    ),
    "ode_rnn": (OdeRnn, [Entry(OURS, hybrid_torch.ode_rnn), Entry("torchdiffeq", hybrid_torch.ode_rnn_by_torchdiffeq)]),
}


class Contestant(MeanTimer):
    """One variant of one library, after its warm-up."""

    def __init__(self, library: str, variant: str, step: Callable[[int], Any], truth: np.ndarray, device: str) -> None:
        super().__init__(lambda: step(len(self.times)), device)
        self.library, self.variant, self._solver = library, variant, step
        for i in range(CALLS_UNTIL_STEADY if library.startswith(OURS) else 0):
            step(i)
        self.error = relative_error(self.run(), truth)

    @property
    def engine(self) -> str:
        return getattr(self._solver, "engine", "")


def contestants_for(name: str, work: Any, device: str) -> Iterator[Contestant]:
    """A peer that is not installed gets a row which says so."""
    truth = work.reference()
    for library, variants, expected in WORKLOADS[name][1]:
        try:
            steps = variants(work, device)
        except ModuleNotFoundError as error:
            print_row(f"`{name}`", library, f"failed: {error}", "", "", "", "")
            continue
        yield from (Contestant(library, variant, step, expected(truth), device) for variant, step in steps.items())


def race(name: str, device: str, seconds: float, rounds: int) -> list[Contestant]:
    """Contestants take turns, so that a machine whose speed drifts favours none."""
    contestants = list(contestants_for(name, WORKLOADS[name][0](), device))
    for number, contestant in itertools.product(range(1, rounds + 1), contestants):
        contestant.run_until(seconds * number / rounds, steps=2)
    for x in contestants:
        figures = f"{x.milliseconds:.2f}", f"{x.milliseconds / contestants[0].milliseconds:.3g}x", f"{x.error:.0e}"
        print_row(f"`{name}`", x.library, x.variant, *figures, x.engine)
    return contestants


def print_summary(results: dict[str, list[Contestant]]) -> None:
    """Our first variant against the fastest of each other entry."""
    print_header("Workload", "Ours, ms", "Error", "Against", "Its fastest, ms", "Its error", "Speed-up")
    for name, (ours, *others) in results.items():
        for library in dict.fromkeys(x.library for x in others if x.library != OURS):
            best = min((x for x in others if x.library == library), key=lambda x: x.milliseconds)
            cells = [(f"{x.milliseconds:.2f}", f"{x.error:.0e}") for x in (ours, best)]
            print_row(f"`{name}`", *cells[0], library, *cells[1], f"{best.milliseconds / ours.milliseconds:.3g}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each contestant")
    parser.add_argument("--rounds", type=int, default=4, help="in how many turns")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)!r}. Choose from {', '.join(WORKLOADS)}.")
    print(f"{hardware(options.device)}\n")
    print_header("Workload", "Library", "Variant", "ms", "Time over ours", "Error", "Engine")
    results = {name: race(name, options.device, options.seconds, options.rounds) for name in options.workloads}
    print()
    print_summary(results)


if __name__ == "__main__":
    main()
