"""Train a recurrent network to steer a pendulum to a set point, through a frozen neural ODE of the pendulum.

The controller sees the angle but not the speed, and holds each torque until its next look. The data are simulated here.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import odeadjoint as oa

HOLD, HOLDS, MAX_TORQUE, SET_POINT = 0.5, 10, 2.0, 1.0
BATCH, PENALTY_WEIGHT = 64, 1.0
Field = Callable[[Tensor, Tensor, Tensor], Tensor]


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def pendulum(t: Tensor, y: Tensor, torque: Tensor) -> Tensor:
    angle, speed = y.split(1, dim=1)
    return torch.cat([speed, torque - angle.sin() - 0.1 * speed], dim=1)


class Plant(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.acceleration = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, t: Tensor, y: Tensor, torque: Tensor) -> Tensor:
        return torch.cat([y[:, 1:], self.acceleration(torch.cat([y, torque], dim=1))], dim=1)


class Controller(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(1, 32), nn.Linear(32, 1)

    def forward(self, angle: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        memory = self.cell(angle - SET_POINT, memory)
        return MAX_TORQUE * self.head(memory).tanh(), memory


def hold(f: Field, y: Tensor, torque: Tensor) -> Tensor:
    """One step is enough for so short a time. Second derivatives need plain autograd, so "direct" is the quickest."""
    return oa.solve(f, y, [0, HOLD], args=(torque,), method="rk4", dt=HOLD, adjoint="direct").ys[-1]


def steer(f: Field, controller: Controller, start: Tensor) -> tuple[Tensor, Tensor]:
    """The states and the torques. Each torque depends on the state before it, so each has a solve of its own."""
    states, torques, memory = [start], [], None
    for _ in range(HOLDS):
        torque, memory = controller(states[-1][:, :1], memory)
        states.append(hold(f, states[-1], torque))
        torques.append(torque)
    return torch.stack(states), torch.stack(torques)


def uniform(rows: int, columns: int, device: str) -> Tensor:
    """Drawn on the CPU, so that every device trains on the same numbers."""
    return 2 * torch.rand(rows, columns).to(device) - 1


def forecast_loss(plant: Plant, device: str) -> Tensor:
    y, torque = 2 * uniform(4 * BATCH, 2, device), MAX_TORQUE * uniform(4 * BATCH, 1, device)
    return (hold(plant, y, torque) - hold(pendulum, y, torque)).square().mean()


def miss_and_penalty(f: Field, controller: Controller, start: Tensor) -> tuple[Tensor, Tensor]:
    """The penalty asks that the final angle not depend on the start. Its gradient is a second derivative."""
    start = start.detach().requires_grad_()
    angles = steer(f, controller, start)[0][..., 0]
    (sensitivity,) = torch.autograd.grad(angles[-1].sum(), start, create_graph=True)
    return (angles[HOLDS // 2 :] - SET_POINT).square().mean(), sensitivity.square().sum(1).mean()


def control_loss(plant: Plant, controller: Controller, device: str) -> Tensor:
    miss, penalty = miss_and_penalty(plant, controller, uniform(BATCH, 2, device))
    return miss + PENALTY_WEIGHT * penalty


def train(model: nn.Module, loss: Callable[[], Tensor], steps: int, label: str) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-2, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in (bar := trange(steps, desc=label)):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=value.item(), refresh=False)


def plot(states: Tensor, torques: Tensor, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    times = HOLD * torch.arange(HOLDS + 1)
    for angles, held in zip(states[..., 0].T, torques[..., 0].T, strict=True):
        top.plot(times, angles, ".-")
        bottom.stairs(held, times, baseline=None, linewidth=1.5)
    top.axhline(SET_POINT, color="black", linestyle="--", label="set point")
    top.set(title="The true pendulum, from six starts", ylabel="angle, radians")
    top.legend()
    bottom.set(xlabel="time", ylabel="torque")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=best_device())
    parser.add_argument("--short", action="store_true", help="train for fewer steps")
    parser.add_argument("--save", type=Path, help="where to save the controller's weights")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    device = arguments.device

    plant, controller = Plant().to(device), Controller().to(device)
    train(plant, lambda: forecast_loss(plant, device), 150 if arguments.short else 1000, "Plant")
    plant.requires_grad_(False)
    train(controller, lambda: control_loss(plant, controller, device), 45 if arguments.short else 400, "Controller")

    start = uniform(BATCH, 2, device)
    print(f"From {BATCH} new starts, on {device}:")
    for name, f in (("neural plant", plant), ("true pendulum", pendulum)):
        miss = (steer(f, controller, start)[0][-1, :, 0] - SET_POINT).abs().max()
        penalty = miss_and_penalty(f, controller, start)[1]
        print(f"  {name:13}  largest final miss {miss:.4f} radians, gradient penalty {penalty:.1e}")
    if arguments.save:
        torch.save(controller.state_dict(), arguments.save)
    with torch.no_grad():
        states, torques = steer(pendulum, controller, start)
    plot(states[:, :6].cpu(), torques[:, :6].cpu(), Path("controller.png"))
    print("Saved controller.png")


if __name__ == "__main__":
    main()
