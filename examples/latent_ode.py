"""Forecast irregularly sampled oscillations with a latent ODE, whose ODE-RNN encoder is one solve with jumps.

The model is that of Rubanova, Chen and Duvenaud (2019), Latent ODEs for Irregularly-Sampled Time Series. Each series
has its own number of observations at its own times. The data are simulated here.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import odeadjoint as oa

SEEN, HORIZON = 5.0, 8.0  # the encoder sees the times up to the first, and the decoder goes on to the second
SLOTS, NOISE = 24, 0.1
HIDDEN, LATENT = 16, 4


class Batch(NamedTuple):
    times: Tensor  # (slot, series), increasing, with NaN where a series has ended
    values: Tensor  # (slot, series)
    waves: Tensor  # (3, series): the amplitude, frequency and phase behind the values


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def true_values(times: Tensor, waves: Tensor) -> Tensor:
    amplitude, frequency, phase = waves
    return amplitude * torch.sin(frequency * times + phase)


def simulate(count: int, device: str) -> Batch:
    times = HORIZON * torch.rand(SLOTS, count)
    times = times.masked_fill(torch.rand(SLOTS, count) < 0.2, torch.nan).sort(dim=0).values
    waves = torch.tensor([[0.5], [0.9], [0.0]]) + torch.tensor([[1.0], [0.3], [2 * torch.pi]]) * torch.rand(3, count)
    values = (true_values(times, waves) + NOISE * torch.randn(SLOTS, count)).nan_to_num()
    return Batch(times.to(device), values.to(device), waves.to(device))


def network(size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(size, 32), nn.Tanh(), nn.Linear(32, size))


class LatentODE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.drift, self.cell, self.posterior = network(HIDDEN), nn.GRUCell(1, HIDDEN), nn.Linear(HIDDEN, 2 * LATENT)
        self.dynamics, self.readout = network(LATENT), nn.Linear(LATENT, 1)

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation of the latent state at time 0.

        The solve runs back from `SEEN`, and the cell takes in each observation that it passes. Later ones lie outside
        the solve, and so do not apply.
        """
        times, values = batch.times.flip(0), batch.values.flip(0)[..., None]
        jumps = oa.Jumps(times, update=lambda k, t, h: self.cell(values[k], h))
        start = values.new_zeros(values.shape[1], HIDDEN)
        solution = oa.solve(lambda t, h: self.drift(h), start, [SEEN, 0], jumps=jumps, per_sample=True, rtol=1e-3)
        return self.posterior(solution.ys[-1]).chunk(2, dim=-1)

    def decode(self, latent: Tensor, times: Tensor) -> Tensor:
        """The values at `times`, and NaN where those are NaN."""
        times = torch.cat([torch.zeros_like(times[:1]), times])
        states = oa.solve(lambda t, z: self.dynamics(z), latent, times, per_sample=True, rtol=1e-3).ys[1:]
        return self.readout(states.nan_to_num())[..., 0].masked_fill(times[1:].isnan(), torch.nan)


def negative_elbo(model: LatentODE, batch: Batch) -> Tensor:
    """Per series, and up to a constant."""
    mean, log_std = model.encode(batch)
    predicted = model.decode(mean + log_std.exp() * torch.randn_like(mean), batch.times)
    misfit = ((predicted - batch.values)[~batch.times.isnan()] / NOISE).square().sum() / 2
    divergence = ((mean.square() + (2 * log_std).exp()) / 2 - log_std).sum()
    return (misfit + divergence) / len(mean)


def train(model: LatentODE, iterations: int, device: str) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=iterations)
    for _ in (bar := trange(iterations, desc="Adam")):
        optimizer.zero_grad()
        loss = negative_elbo(model, simulate(64, device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)


def plot(batch: Batch, times: Tensor, predicted: Tensor, path: Path) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    truth, is_seen = true_values(times, batch.waves), batch.times <= SEEN
    for k, axes in enumerate(figure.subplots(2, 3, sharex=True, sharey=True).flat):
        axes.plot(batch.times[is_seen[:, k], k].cpu(), batch.values[is_seen[:, k], k].cpu(), "k.", label="observed")
        axes.plot(times[:, k].cpu(), truth[:, k].cpu(), color="silver", label="true")
        axes.plot(times[:, k].cpu(), predicted[:, k].cpu(), label="predicted")
        axes.axvline(SEEN, color="black", linestyle=":", linewidth=1)
    axes.legend()
    figure.supxlabel("time")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=best_device())
    parser.add_argument("--short", action="store_true", help="train for fewer iterations")
    parser.add_argument("--save", type=Path, help="where to save the weights, new series and their predictions")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = LatentODE().to(arguments.device)
    train(model, 200 if arguments.short else 1500, arguments.device)

    batch = simulate(64, arguments.device)
    times = torch.linspace(0, HORIZON, 81, device=arguments.device)[:, None].expand(-1, 64)
    with torch.no_grad():
        predicted = model.decode(model.encode(batch)[0], times)
    truth, is_seen = true_values(times, batch.waves), times <= SEEN
    print(f"Root mean square errors on new series, on {arguments.device}:")
    print(f"  interpolation {(predicted - truth)[is_seen].square().mean().sqrt():.3f}")
    print(f"  forecast      {(predicted - truth)[~is_seen].square().mean().sqrt():.3f}")
    print(f"  always zero   {truth.square().mean().sqrt():.3f}")
    plot(batch, times, predicted, Path("latent_ode.png"))
    print("Saved latent_ode.png")
    if arguments.save:
        torch.save({"weights": model.state_dict(), "batch": tuple(batch), "predicted": predicted}, arguments.save)


if __name__ == "__main__":
    main()
