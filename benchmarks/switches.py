"""What locating switches and controlling the gradient's error cost: python -m benchmarks.switches cuda"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

import odeadjoint as oa
from benchmarks import workloads
from benchmarks.contestants import as_vector, relative_error
from benchmarks.report import hardware, print_header, print_row
from benchmarks.timing import CALLS_UNTIL_STEADY, timed

END, TOLERANCE = 3.0, 1e-5
UNCHECKED = {"switches": False, "adjoint": oa.Checkpoint(refine=False)}


class Relays(nn.Module):
    """Leaky tanks, each of whose inflow falls to a quarter once its level passes one."""

    def __init__(self) -> None:
        super().__init__()
        self.inflow = nn.Parameter(torch.linspace(0.7, 1.5, 1024)[:, None])
        self.register_buffer("y0", torch.zeros(1024, 1))
        self.options = {"per_sample": True}

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return torch.where(y > 1, self.inflow / 4, self.inflow) - y / 10

    def exact_end(self) -> Tensor:
        crossing, limit = -10 * torch.log1p(-0.1 / self.inflow), 2.5 * self.inflow
        return limit + (1 - limit) * torch.exp((crossing - END) / 10)


class Network(nn.Module):
    """The `small` workload with another activation."""

    def __init__(self, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        work = workloads.build("small")
        self.weights = nn.ParameterList(torch.tensor(w / 2).float() for w in work.weights)
        self.register_buffer("y0", torch.tensor(work.y0).float())
        self.activation, self.options = activation, {}

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        w1, b1, w2, b2, w3, b3 = self.weights
        return linear(self.activation(linear(self.activation(linear(y, w1, b1)), w2, b2)), w3, b3)

    def exact_end(self) -> Tensor:
        from torchdiffeq import odeint

        return odeint(self, self.y0, self.y0.new_tensor([0, END]), method="rk4", options={"step_size": END / 400})[-1]


MODELS: dict[str, Callable[[], Any]] = {
    "1,024 relays, per sample": Relays,
    "`relu`": partial(Network, torch.relu),
    "`where(h > 0, h, 0.1 * h)`": partial(Network, lambda h: torch.where(h > 0, h, 0.1 * h)),
}


def gradient(model: nn.Module, end: Tensor) -> list[Tensor]:
    found = list(torch.autograd.grad(end.square().mean(), list(model.parameters())))
    if end.is_cuda:
        torch.cuda.synchronize()
    return found


def training_step(model: Any, **options: Any) -> list[Tensor]:
    solution = oa.solve(model, model.y0, [0, END], rtol=TOLERANCE, atol=TOLERANCE, **model.options, **options)
    return gradient(model, solution.ys[-1])


def compare(make: Callable[[], Any], device: str, steps: int) -> list[str]:
    """The mean time and the gradient's error, by default and unchecked, and the ratio of the times."""
    exact = make().to(device, torch.float64)
    truth = as_vector(gradient(exact, exact.exact_end()))
    runs = [partial(training_step, make().to(device), **options) for options in ({}, UNCHECKED)]
    times = np.array([[timed(run) for run in runs] for _ in range(CALLS_UNTIL_STEADY + steps)])[CALLS_UNTIL_STEADY:]
    means = 1e3 * times.mean(axis=0)
    cells = [(f"{mean:.3g}", f"{relative_error(run(), truth):.1e}") for mean, run in zip(means, runs, strict=True)]
    return [*cells[0], *cells[1], f"{means[0] / means[1]:.2f}x"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args(argv)
    print(hardware(arguments.device), end="\n\n")
    print_header("Model", "Default, ms", "Gradient error", "Unchecked, ms", "Gradient error", "Cost")
    for name, make in MODELS.items():
        print_row(name, *compare(make, arguments.device, arguments.steps))


if __name__ == "__main__":
    main()
