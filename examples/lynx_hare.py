"""Fit the Lotka-Volterra model, and then a neural ODE, to twenty years of lynx and hare pelt counts."""

import argparse
import csv
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import odeadjoint as oa

PUBLISHED = {"hare birth": 0.55, "hare predation": 0.028, "lynx death": 0.84, "lynx growth": 0.026}


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def load_counts(device: str) -> tuple[list[int], Tensor]:
    """The years, and thousands of (hare, lynx) in each."""
    lines = Path(__file__).with_suffix(".csv").read_text().splitlines()
    rows = list(csv.DictReader(line for line in lines if not line.startswith("#")))
    counts = [[float(row["hare_thousands"]), float(row["lynx_thousands"])] for row in rows]
    return [int(row["year"]) for row in rows], torch.tensor(counts, device=device)


def lotka_volterra(t: Tensor, y: Tensor, rates: Tensor) -> Tensor:
    (hare, lynx), (birth, predation, death, growth) = y.unbind(-1), rates.unbind(-1)
    return torch.stack([hare * (birth - predation * lynx), lynx * (growth * hare - death)], dim=-1)


def fit_rates(years: list[int], counts: Tensor, steps: int) -> Tensor:
    """Least squares by Gauss-Newton.

    The Jacobian comes from one backward pass: the batch has a copy of the problem, with its own
    rates, for each residual.
    """
    rates, copies = counts.new_tensor([0.5, 0.025, 0.9, 0.03]), counts.numel()
    for _ in range(steps):
        own_rates = rates.repeat(copies, 1).requires_grad_()
        ys = oa.solve(lotka_volterra, counts[0].expand(copies, 2), years, args=(own_rates,), rtol=1e-6).ys
        residuals = ys.transpose(0, 1).flatten(1).diagonal() - counts.flatten()
        (jacobian,) = torch.autograd.grad(residuals.sum(), own_rates)
        step = torch.linalg.lstsq((jacobian * rates).cpu(), -residuals.detach().cpu()[:, None]).solution
        rates = rates * step[:, 0].to(rates.device).exp()
    return rates


class Populations(nn.Module):
    """A network learns each species' growth rate, so that no population can turn negative."""

    def __init__(self, typical: Tensor) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
        self.register_buffer("typical", typical)

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return y * self.net(y / self.typical - 1)


def descend(parameters: Iterable[Tensor], loss: Callable[[], Tensor], steps: int, rate: float, label: str) -> None:
    optimizer = torch.optim.Adam(parameters, lr=rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"  {label}, step {step:3}: RMS error {value.item() ** 0.5:.2f}", flush=True)


def train_network(years: list[int], counts: Tensor, window_steps: int, whole_steps: int) -> Populations:
    """Short forecasts first, because the loss of one long oscillating forecast has many false minima."""
    torch.manual_seed(0)
    f = Populations(counts.mean(0)).to(counts.device)
    windows = counts.unfold(0, 3, 1).permute(2, 0, 1)

    def error(observed: Tensor, t: list[int]) -> Tensor:
        return (oa.solve(f, observed[0], t, rtol=1e-4).ys - observed).square().mean()

    descend(f.parameters(), lambda: error(windows, [0, 1, 2]), window_steps, 3e-2, "two-year forecasts")
    descend(f.parameters(), lambda: error(counts, years), whole_steps, 2e-3, "all twenty years")
    return f


def plot(years: list[int], counts: Tensor, solutions: dict[str, oa.Solution], path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    times = torch.linspace(years[0], years[-1], 400)
    for column, (species, axes) in enumerate(zip(("hare", "lynx"), figure.subplots(2, sharex=True), strict=True)):
        axes.plot(years, counts[:, column].cpu(), "ko", label="pelts")
        for name, solution in solutions.items():
            axes.plot(times, solution(times)[:, column].cpu(), label=name)
        axes.set(ylabel=f"{species}, thousands", xticks=years[::4])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=best_device())
    parser.add_argument("--plot", type=Path, default=Path("lynx_hare.png"), help="where to save the figure")
    parser.add_argument("--steps", type=int, default=200, help="the most steps of each fit, for a quick run")
    parser.add_argument("--short", action="store_true", help="take fewer steps, which leaves the network rough")
    arguments = parser.parse_args()
    device = arguments.device
    budgets = (6, 60, 15) if arguments.short else (12, 200, 150)
    rate_steps, window_steps, whole_steps = (min(steps, arguments.steps) for steps in budgets)
    years, counts = load_counts(device)

    print(f"Lotka-Volterra rates by least squares, on {device}:")
    rates = fit_rates(years, counts, rate_steps)
    for (name, published), rate in zip(PUBLISHED.items(), rates.tolist(), strict=True):
        print(f"  {name:15} {rate:.5f}  (published {published})")

    print("Neural ODE:")
    network = train_network(years, counts, window_steps, whole_steps)
    with torch.no_grad():
        solutions = {
            "Lotka-Volterra": oa.solve(lotka_volterra, counts[0], years, args=(rates,), dense=True),
            "neural ODE": oa.solve(network, counts[0], years, dense=True),
        }
    for name, solution in solutions.items():
        print(f"RMS error of the {name} fit: {(solution.ys - counts).square().mean().sqrt():.2f} thousand")
    plot(years, counts, solutions, arguments.plot)
    print(f"Saved {arguments.plot}")


if __name__ == "__main__":
    main()
