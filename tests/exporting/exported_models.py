"""Models with closed forms, for the tests of exports."""

import io

import numpy as np
import pytest
import torch
from torch import nn

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
RATE = 1.5


class Logistic(nn.Module):
    """y' = k y (1 - y) for each entry of a (batch, 2) state. `run(self, *inputs)` is the forward pass."""

    def __init__(self, run=None, t=(0.0, 0.3, 1.0)):
        super().__init__()
        self.rate, self.run = nn.Linear(2, 2, bias=False), run
        self.rate.weight.data = RATE * torch.eye(2)
        self.register_buffer("t", torch.tensor(t))

    def f(self, t, y):
        return self.rate(y) * (1 - y)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def logistic(y0, t):
    """The states at `t`, of shape (T,) or (T, batch), in float64."""
    y0, t = (np.asarray(torch.as_tensor(x, dtype=torch.float64).detach().cpu()) for x in (y0, t))
    elapsed = (t - t[0]).reshape(len(t), -1, 1)
    return 1 / (1 + (1 / y0 - 1) * np.exp(-RATE * elapsed))


def states(count, device="cpu", dtype=torch.float32):
    return (0.1 + 0.8 * torch.rand(count, 2, dtype=dtype)).to(device)


def exported(model, *inputs, dynamic=None):
    """The model's program. `dynamic` has a dict of dimensions, or None, for each input."""
    return torch.export.export(model, inputs, dynamic_shapes=dynamic and (dynamic,))


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()


def dtypes_in(program):
    graphs = [x.graph for x in program.graph_module.modules()]
    values = [node.meta.get("val") for graph in graphs for node in graph.nodes]
    return {x.dtype for x in values if isinstance(x, torch.Tensor)}
