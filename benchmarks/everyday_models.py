"""Models as people write them. Nothing here is arranged for a compiler.

Their fields count calls, look inputs up in tables and normalise, and their times and batch sizes change from step to
step. Each model takes a device and `solve(f, y0, t, tol=, method=, dt=)`, and returns its `i`-th step as a function.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

Solve = Callable[..., Tensor]
Step = Callable[[int], Sequence[Tensor]]


def _mlp(*sizes: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def _gradient(loss: Tensor, *modules: nn.Module) -> Sequence[Tensor]:
    return torch.autograd.grad(loss, [x for module in modules for x in module.parameters()])


def spiral(device: str, solve: Solve) -> Step:
    """The tutorial problem: a tiny network, short windows and a small batch."""
    net, y0, t = _mlp(2, 50, 2).to(device), torch.randn(20, 2).to(device), torch.linspace(0, 1, 10).to(device)
    return lambda i: _gradient(solve(lambda t, y: net(y**3), y0, t, tol=1e-6).abs().mean(), net)


def counted(device: str, solve: Solve) -> Step:
    """An image block with GroupNorm and a time channel, which counts its evaluations."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norms = nn.ModuleList(nn.GroupNorm(8, 32) for _ in range(2))
            self.convs = nn.ModuleList(nn.Conv2d(33, 32, 3, padding=1) for _ in range(2))
            self.nfe = 0

        def forward(self, t: Tensor, y: Tensor) -> Tensor:
            self.nfe += 1
            for norm, conv in zip(self.norms, self.convs, strict=True):
                y = conv(torch.cat([t * torch.ones_like(y[:, :1]), nn.functional.silu(norm(y))], 1))
            return y

    f, y0, t = Block().to(device), torch.randn(64, 32, 7, 7).to(device), torch.tensor([0.0, 1.0]).to(device)
    return lambda i: _gradient(solve(f, y0, t, tol=1e-4)[-1].square().mean(), f)


def ragged(device: str, solve: Solve) -> Step:
    """A latent decoder whose batch size and observation times differ in every batch."""
    net, sizes = _mlp(16, 100, 100, 16, activation=nn.Softplus).to(device), torch.randint(40, 100, (97, 2)).tolist()
    batches = [(torch.randn(b, 16).to(device), (torch.rand(n) + 0.1).cumsum(0).div(10).to(device)) for b, n in sizes]
    return lambda i: _gradient(solve(lambda t, y: net(y), *batches[i % 97], tol=1e-5).square().mean(), net)


def ode_rnn(device: str, solve: Solve) -> Step:
    """An encoder: one short solve between each two of 31 observations."""
    net, cell = _mlp(20, 64, 20).to(device), nn.GRUCell(4, 20).to(device)
    x, times = torch.randn(30, 50, 4).to(device), (torch.rand(7, 31) * 0.2 + 0.01).cumsum(1).to(device)

    def step(i: int) -> Sequence[Tensor]:
        h = x.new_zeros(50, 20)
        for k in range(30):
            h = solve(lambda t, y: net(y), cell(x[k], h), times[i % 7, k : k + 2], tol=1e-4)[-1]
        return _gradient(h.square().mean(), net, cell)

    return step


def driven(device: str, solve: Solve) -> Step:
    """System identification: the field interpolates a measured input, indexing the table by a 0-dim tensor."""
    net, knots = _mlp(6, 64, 4).to(device), torch.linspace(0, 4, 41).to(device)
    u, y0 = torch.randn(41, 32, 2).cumsum(0).div(4).to(device), torch.randn(32, 4).to(device)

    def f(t: Tensor, y: Tensor) -> Tensor:
        k = torch.searchsorted(knots, t.detach().contiguous()).clamp(1, 40)
        w = (t - knots[k - 1]) / (knots[k] - knots[k - 1])
        return net(torch.cat([y, (1 - w) * u[k - 1] + w * u[k]], 1))

    return lambda i: _gradient(solve(f, y0, knots, tol=1e-5).square().mean(), net)


def flow(device: str, solve: Solve) -> Step:
    """Sampling from a flow-matching model with LayerNorm and a time embedding, in 32 midpoint steps."""
    blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(128), _mlp(128, 256, 128, activation=nn.GELU)) for _ in range(3))
    blocks, into, out = blocks.to(device), nn.Linear(34, 128).to(device), nn.Linear(128, 2).to(device)
    y0, t = torch.randn(256, 2).to(device), torch.tensor([0.0, 1.0]).to(device)

    def f(t: Tensor, y: Tensor) -> Tensor:
        phase = t * torch.exp(torch.arange(16, device=y.device) / 4)
        h = into(torch.cat([y, torch.cat([phase.sin(), phase.cos()]).expand(len(y), -1)], 1))
        for block in blocks:
            h = h + block(h)
        return out(h)

    return torch.no_grad()(lambda i: [solve(f, y0, t, method="midpoint", dt=1 / 32)[-1]])


def epidemic(device: str, solve: Solve) -> Step:
    """One mechanistic system of four numbers, fitted to 120 daily counts."""
    rates = nn.ParameterList([torch.tensor([-0.7, -1.6, -2.0])]).to(device)
    y0, t = torch.tensor([0.99, 0.01, 0.0, 0.0]).to(device), torch.arange(120.0).to(device)

    def f(t: Tensor, y: Tensor) -> Tensor:
        (beta, sigma, gamma), (s, e, i, _) = rates[0].exp(), y
        return torch.stack([-beta * s * i, beta * s * i - sigma * e, sigma * e - gamma * i, gamma * i])

    return lambda i: _gradient(solve(f, y0, t, tol=1e-6)[:, 2].square().sum(), rates)


MODELS = {x.__name__: x for x in (spiral, counted, ragged, ode_rnn, driven, flow, epidemic)}
