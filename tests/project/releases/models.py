"""The models and objects that each release stores.

The stored files name this module and its classes. Add to it, but never rename or change what a release has stored.
"""

import torch
from torch import nn

import odeadjoint as oa

RATES, TIMES, GAIN, FACTOR, HIGH, LOW = [0.75, 0.25], [0.5, 2.0], 1.5, 0.5, 1.5, 1.0
Y0 = [[2.0, -1.0]]
TIGHT = {"rtol": 1e-8, "atol": 1e-9}


def parameter(values, dtype=torch.float64):
    return nn.Parameter(torch.tensor(values, dtype=dtype))


class Decay(nn.Module):
    """y' = -rates * gain * factor * y."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.rates = parameter(RATES, dtype)

    def forward(self, t, y, gain=1.0, factor=1.0):
        return -self.rates * gain * factor * y


class Band(nn.Module):
    """An event function that falls through zero as the first entry of y decays to HIGH, and rises at `low`."""

    def __init__(self):
        super().__init__()
        self.low = parameter(LOW)

    def forward(self, t, y):
        return (y[0, 0] - HIGH) * (y[0, 0] - self.low)


def adaptive_tableau():
    """Bogacki and Shampine's pair, with its dense output given."""
    b = [2 / 9, 1 / 3, 4 / 9]
    dense = [[1, -4 / 3, 5 / 9], [0, 1, -2 / 3], [0, 4 / 3, -8 / 9], [0, -1, 1]]
    error = [-5 / 72, 1 / 12, 1 / 9, -1 / 8]
    return oa.Tableau([[], [1 / 2], [0, 3 / 4], b], [*b, 0], order=3, error=error, dense=dense)


def fixed_tableau():
    """Kutta's 3/8 rule, whose dense output is derived."""
    return oa.Tableau([[], [1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8], order=4)


def options():
    """One object of each class of options, with no argument at its default."""
    return {
        "checkpoint": oa.Checkpoint(checkpoints=3, refine=False),
        "interpolate": oa.Interpolate(checkpoints=5, rtol=1e-9, atol=1e-10),
        "backsolve": oa.Backsolve(checkpoints=2, rtol=1e-7, atol=1e-11),
        "pid": oa.PID(0.25, 0.5, 0.0625),
        "adaptive_tableau": adaptive_tableau(),
        "fixed_tableau": fixed_tableau(),
        "event": oa.Event(Band(), direction=1),
    }


def models():
    """Layers by name. The one called "used" is stored after it has solved and been differentiated."""
    x = options()

    def layer(t=TIMES, **chosen):
        return oa.NeuralODE(Decay(), t, **chosen)

    return {
        "defaults": oa.NeuralODE(Decay(torch.float32)),
        "checkpoint": layer(parameter(TIMES), adjoint=x["checkpoint"], args=(parameter(GAIN), FACTOR), **TIGHT),
        "interpolate": layer(adjoint=x["interpolate"], method="dopri5", stops=[1.25], max_steps=500, **TIGHT),
        "backsolve": layer(adjoint=x["backsolve"], per_sample=True, throw=False, engine="eager", **TIGHT),
        "adaptive_tableau": layer(method=x["adaptive_tableau"], controller=x["pid"], **TIGHT),
        "fixed_tableau": layer(method=x["fixed_tableau"], dt=0.0625, engine="eager"),
        "event": layer(event=x["event"], **TIGHT),
        "used": layer(adjoint=x["checkpoint"], method=x["adaptive_tableau"], per_sample=True, **TIGHT),
    }


def results():
    """What the functions return, for y' = -rates * y with the sum of the last state as the loss."""
    y0 = torch.tensor(Y0, dtype=torch.float64)
    with torch.no_grad():
        solution = oa.solve(Decay(), y0, TIMES, **TIGHT)
    return {"solution": solution, "gradient": oa.gradient(lambda ys: ys[-1].sum(), Decay(), y0, TIMES, **TIGHT)}
