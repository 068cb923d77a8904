"""Train a NeuralODE in several processes: torchrun --standalone --nproc-per-node 2 examples/distributed.py

Each rank has data of its own, and so takes its own number of steps. The ranks meet only to average gradients.
"""

import argparse
import cmath
import os

import torch

# Import this before the process group exists. DistributedDataParallel would import it later, and its default arguments
# would then keep the group and gloo's threads alive, which now and then aborts the process as Python exits.
import torch.distributed.nn
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

import odeadjoint as oa


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
        self.calls = 0

    def forward(self, t: Tensor, y: Tensor, duration: float) -> Tensor:
        self.calls += 1  # only to show that the ranks differ. Without it, a GPU would run this as a graph.
        return duration * self.net(y)


def make_model() -> oa.NeuralODE:
    torch.manual_seed(0)
    return oa.NeuralODE(Field(), t=(0, 1))


def make_batch(rank: int, step: int) -> tuple[Tensor, float, Tensor]:
    """Points, a duration, and where the points are after circling the origin for that long."""
    points = torch.randn(64, dtype=torch.complex64, generator=torch.Generator().manual_seed(1000 * step + rank))
    duration = 6.0 if rank % 2 else 0.5
    return torch.view_as_real(points), duration, torch.view_as_real(points * cmath.exp(0.3j * duration))


def train(steps: int, device: torch.device, save: str | None) -> None:
    rank, layer = distributed.get_rank(), make_model().to(device)
    model = DistributedDataParallel(layer)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(steps):
        points, duration, targets = make_batch(rank, step)
        layer.f.calls = 0
        loss = nn.functional.mse_loss(model(points.to(device), duration), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        if step % 20 == 0 or step == steps - 1:
            print(f"rank {rank}, step {step}: loss {loss:.4f} from {layer.f.calls} evaluations\n", end="", flush=True)
        if save and rank == 0 and step == steps - 1:
            torch.save({name: (x.detach(), x.grad) for name, x in layer.named_parameters()}, save)
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", help="a file for the last step's weights and gradients")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    distributed.init_process_group("nccl" if has_gpus else "gloo")
    try:
        train(options.steps, device, options.save)
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
