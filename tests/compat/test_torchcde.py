"""A real client of torchdiffeq, with its calls routed to us."""

import pytest
import torch
import torchdiffeq
from support.helpers import as_vector, assert_near, loss_of
from torch import nn

import odeadjoint as oa

torchcde = pytest.importorskip("torchcde")


class Controlled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 6, dtype=torch.float64)

    def forward(self, t, z):
        return self.linear(z).tanh().view(-1, 3, 2)


def gradients(library, monkeypatch, path, adjoint, **keywords):
    monkeypatch.setattr(torchcde.solver, "torchdiffeq", library)
    torch.manual_seed(0)
    f = Controlled()
    data, z0 = (0.5 * torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 4, 2), (2, 3)])
    if path == "cubic":
        coefficients = torchcde.hermite_cubic_coefficients_with_backward_differences(data)
        control = torchcde.CubicSpline(coefficients)
    else:
        coefficients = torchcde.linear_interpolation_coeffs(data)
        control = torchcde.LinearInterpolation(coefficients)
    if "method" not in keywords:
        keywords |= {"rtol": 1e-8, "atol": 1e-8, "options": {"jump_t": control.grid_points}}
    if adjoint:
        keywords["adjoint_params"] = (*f.parameters(), coefficients)
    zs = torchcde.cdeint(control, f, z0, control.grid_points, adjoint=adjoint, **keywords)
    return zs, as_vector(torch.autograd.grad(loss_of(zs), [data, z0, *f.parameters()]))


@pytest.mark.parametrize("path", ["cubic", "linear"])
@pytest.mark.parametrize(
    ("adjoint", "keywords", "tolerance"),
    [
        (False, {}, 1e-6),
        (True, {}, 1e-6),
        (False, {"method": "rk4", "options": {"step_size": 1.0}}, 1e-13),
        (True, {"method": "rk4", "options": {"step_size": 1 / 16, "perturb": True}}, 1e-6),
    ],
    ids=["dopri5", "dopri5 adjoint", "rk4", "rk4 adjoint"],
)
def test_the_gradients_are_the_same(monkeypatch, path, adjoint, keywords, tolerance):
    ours, theirs = (gradients(x, monkeypatch, path, adjoint, **keywords) for x in (oa, torchdiffeq))
    for found, expected in zip(ours, theirs, strict=True):
        assert_near(found, expected, tolerance)
