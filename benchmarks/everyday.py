"""Time models as people write them against torchdiffeq: python -m benchmarks.everyday cuda [spiral counted ...]"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torchdiffeq
from torch import Tensor

import odeadjoint as oa
from benchmarks.everyday_models import MODELS, Solve
from benchmarks.report import hardware, print_header, print_row
from benchmarks.timing import MeanTimer

WARM_UP = 6  # steps. Whatever is compiled or checked later counts.


def with_odeint(odeint: Callable[..., Tensor]) -> Solve:
    def solve(f: Any, y0: Tensor, t: Tensor, tol: float = 1e-7, method: str | None = None, dt: Any = None) -> Tensor:
        return odeint(f, y0, t, rtol=tol, atol=tol, method=method, options=dt and {"step_size": dt})

    return solve


class WithSolve:
    def __init__(self, **options: Any) -> None:
        self._options, self.engine = options, ""

    def __call__(self, f: Any, y0: Tensor, t: Tensor, tol: float | None = None, **options: Any) -> Tensor:
        solution = oa.solve(f, y0, t, rtol=tol, atol=tol, **options, **self._options)
        self.engine = solution.stats.engine
        return solution.ys


class Contestant(MeanTimer):
    """One model with one solver, after its warm-up."""

    def __init__(self, name: str, device: str, solve: Solve) -> None:
        torch.manual_seed(0)
        step, numbers = MODELS[name](device, solve), itertools.count()
        super().__init__(lambda: step(next(numbers)), device)
        self.result = torch.cat([x.flatten() for x in [self.run() for _ in range(WARM_UP)][-1]])


def race(name: str, device: str, seconds: float, rounds: int) -> None:
    """Contestants take turns, so that a machine whose speed drifts favours none."""
    solvers = [with_odeint(torchdiffeq.odeint), auto := WithSolve(), with_odeint(oa.odeint), WithSolve(engine="eager")]
    peer, ours, *others = contestants = [Contestant(name, device, solve) for solve in solvers]
    for number, contestant in itertools.product(range(1, rounds + 1), contestants):
        contestant.run_until(seconds * number / rounds, steps=len(contestant.times) + 1)
    ratios = [f"{peer.milliseconds / x.milliseconds:.3g}x" for x in (ours, *others)]
    gap = (ours.result - peer.result).norm() / peer.result.norm()
    print_row(
        f"`{name}`",
        f"{peer.milliseconds:.1f}",
        f"{ours.milliseconds:.2f}",
        ratios[0],
        auto.engine,
        f"{gap:.0e}",
        *ratios[1:],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time each contestant")
    parser.add_argument("--rounds", type=int, default=5, help="in how many turns")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    print(f"{hardware(options.device)}\n")
    print_header(
        "Model", "torchdiffeq, ms", "`solve`, ms", "Speed-up", "Engine", "Differs by", "Our `odeint`", "Eager `solve`"
    )
    for name in options.models:
        race(name, options.device, options.seconds, options.rounds)


if __name__ == "__main__":
    main()
