"""Learn the density of a ring of Gaussians with a continuous normalising flow.

The method is that of Chen, Rubanova, Bettencourt and Duvenaud (2018), Neural Ordinary Differential Equations. The data
are drawn here.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import odeadjoint as oa

MODES, RADIUS, SPREAD = 5, 2.0, 0.35
BATCH, WIDTH = 256, 64


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def draw_data(count: int, device: str) -> Tensor:
    angles = torch.randint(MODES, (count,), device=device) * (2 * math.pi / MODES)
    return RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1) + SPREAD * torch.randn(count, 2, device=device)


class Flow(nn.Module):
    """Carries the data at t = 0 to a standard normal at t = 1."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(3, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2)
        )

    def velocity(self, t: Tensor, x: Tensor) -> Tensor:
        return self.net(torch.cat([x, t.expand(len(x))[:, None]], dim=1))

    def velocity_and_divergence(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """The solver lets f differentiate by its state, even under no_grad. Detaching x would spoil the gradient."""
        x, _ = state
        velocity = self.velocity(t, x)
        slopes = [torch.autograd.grad(velocity[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2)]
        return velocity, sum(slopes)

    def log_density(self, x: Tensor, tolerance: float = 1e-5) -> Tensor:
        start = (x, x.new_zeros(len(x)))
        z, log_expansion = oa.solve(self.velocity_and_divergence, start, [0, 1], rtol=tolerance, atol=tolerance).ys
        return log_expansion[-1] - z[-1].square().sum(1) / 2 - math.log(2 * math.pi)

    def sample(self, count: int, device: str) -> Tensor:
        return oa.solve(self.velocity, torch.randn(count, 2, device=device), [1, 0]).ys[-1]


def train(flow: Flow, steps: int, device: str) -> None:
    optimizer = torch.optim.Adam(flow.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=steps)
    for _ in (bar := trange(steps, desc="Training")):
        optimizer.zero_grad()
        loss = -flow.log_density(draw_data(BATCH, device), tolerance=1e-3).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(flow.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)


def density_on_grid(flow: Flow, axis: Tensor) -> Tensor:
    return flow.log_density(torch.cartesian_prod(axis, axis)).exp().view(len(axis), len(axis))


def plot(data: Tensor, axis: Tensor, density: Tensor, samples: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, middle, right = panels = figure.subplots(1, 3)
    left.plot(*data.T, "k.", markersize=2)
    figure.colorbar(middle.contourf(axis, axis, density.T, levels=20), ax=middle, shrink=0.8)
    right.plot(*samples.T, ".", markersize=2)
    for axes, title in zip(panels, ("data", "density of the flow", "samples of the flow"), strict=True):
        axes.set(title=title, xlim=(-4, 4), ylim=(-4, 4), aspect="equal")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=best_device())
    parser.add_argument("--short", action="store_true", help="train for fewer steps, and use a coarser grid")
    parser.add_argument("--save", type=Path, help="where to save the grid's axis and the density on it")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    device = arguments.device

    flow = Flow().to(device)
    train(flow, 50 if arguments.short else 400, device)
    data, axis = draw_data(2000, device), torch.linspace(-5, 5, 61 if arguments.short else 161, device=device)
    with torch.no_grad():
        loss, density, samples = -flow.log_density(data).mean(), density_on_grid(flow, axis), flow.sample(2000, device)
    entropy = math.log(MODES * 2 * math.pi * math.e * SPREAD**2)  # the modes hardly overlap
    print(f"Negative log-likelihood of new data, on {device}: {loss:.2f} nats (the true density: about {entropy:.2f})")
    print(f"Integral of the density: {torch.trapezoid(torch.trapezoid(density, axis), axis):.4f}")
    if arguments.save:
        torch.save({"axis": axis.cpu(), "density": density.cpu()}, arguments.save)
    plot(data.cpu(), axis.cpu(), density.cpu(), samples.cpu(), Path("normalizing_flow.png"))
    print("Saved normalizing_flow.png")


if __name__ == "__main__":
    main()
