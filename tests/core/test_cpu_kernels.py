import copy

import pytest
import torch
from support.helpers import as_vector, assert_near, loss_of, reference_solve
from support.host_threads import COMPILER
from torch import nn

import odeadjoint as oa
from odeadjoint.core import cpu_kernels

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def products(monkeypatch):
    """The products that went to oneDNN, which is used whatever this processor is."""
    seen, linear = [], cpu_kernels.onednn_linear
    monkeypatch.setattr(cpu_kernels, "mkl_is_held_back", lambda: True)
    monkeypatch.setattr(cpu_kernels, "onednn_linear", lambda *args: seen.append(None) or linear(*args))
    return seen


def test_products_in_every_layout(products):
    a, bias = torch.randn(400, 400), torch.randn(400)
    factors = [a[:200, :200].contiguous(), a[:200, :200].contiguous().t(), a[::2, ::2], a[0, :200].expand(200, 200)]
    cases = [(b, x, y) for x in factors for y in factors for b in (bias[:200], bias[::2], a[:200, :1])]
    with cpu_kernels.OneDnnKernels():
        results = [(x @ y, torch.addmm(b, x, y), torch.addmm(b, x, y, alpha=2)) for b, x, y in cases]
    assert products
    for (b, x, y), found in zip(cases, results, strict=True):
        exact = x.double() @ y.double()
        assert_near(torch.stack(found), torch.stack([exact, b + exact, b + 2 * exact]), 1e-6)


def test_tanh_keeps_its_relative_accuracy():
    x = torch.cat([torch.logspace(-30, 2, 2**16), torch.tensor([0, torch.inf, torch.nan])])
    x = torch.stack([x, -x])
    with cpu_kernels.OneDnnKernels():
        found = x.tanh()
    torch.testing.assert_close(found.double(), x.double().tanh(), rtol=5e-7, atol=0, equal_nan=True)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, t, y):
        return self.second(self.first(y).tanh())


def test_a_large_field_has_the_right_gradient(products, adjoint):
    torch.manual_seed(0)
    f, y0 = Wide(), torch.randn(256, 256)
    exact = copy.deepcopy(f).double()
    found = torch.autograd.grad(
        loss_of(oa.solve(f, y0, [0, 0.3], adjoint=adjoint, engine="eager").ys), list(f.parameters())
    )
    expected = torch.autograd.grad(loss_of(reference_solve(exact, y0, [0, 0.3])), list(exact.parameters()))
    assert products
    assert_near(as_vector(found), as_vector(expected))


def test_small_fields_and_the_switch_leave_the_kernels_alone(products, monkeypatch):
    oa.solve(Wide(), torch.randn(4, 256), [0, 0.1])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    oa.solve(Wide(), torch.randn(256, 256), [0, 0.1])
    assert not products


@pytest.mark.skipif(COMPILER is None, reason="needs a C++ compiler")
def test_a_batch_that_is_large_enough_for_onednn_still_fuses(products):
    weight, y0 = -torch.eye(16), torch.ones(2**17, 16)
    solution = oa.solve(lambda t, y: y @ weight, y0, [0, 1], per_sample=True, engine="fused")
    assert_near(solution.ys[-1], y0 / torch.e)
    assert not products
    oa.solve(lambda t, y: y @ weight, y0, [0, 0.1], engine="eager")
    assert products
