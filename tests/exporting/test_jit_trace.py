"""`torch.jit.trace` of `odeint` with fixed steps, against torchdiffeq in float64."""

import copy

import pytest
import torch
import torchdiffeq
from exported_models import DEVICES, Logistic, states
from support.helpers import assert_near, loss_of

import odeadjoint as oa

pytestmark = pytest.mark.filterwarnings("error::torch.jit.TracerWarning")


def solving(odeint, method, options):
    def run(self, y0, t):
        return odeint(lambda t, y: self.f(t, y) * torch.cos(t), y0, t, method=method, options=options)

    return Logistic(run)


def thirds(func, y0, t):
    return torch.stack([t[0], (2 * t[0] + t[-1]) / 3, t[-1]])


@DEVICES
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("rk4", None),
        ("euler", {"step_size": 0.3}),
        ("midpoint", {"step_size": 0.3, "interp": "cubic"}),
        ("heun3", {"grid_constructor": thirds, "perturb": True}),
    ],
)
def test_a_trace_takes_new_states_and_times_and_has_gradients(device, method, options):
    model, reference = solving(oa.odeint, method, options).to(device), solving(torchdiffeq.odeint, method, options)
    traced = torch.jit.trace(model, (states(1, device), model.t.clone()))
    y0, t = states(3), torch.tensor([2, 1.6, 0.95])
    outcomes = []
    for module, given in ((traced, [y0.to(device), t.to(device)]), (reference.double(), [y0.double(), t.double()])):
        given = [x.clone().requires_grad_() for x in given]
        ys = module(*given)
        outcomes.append([ys, *torch.autograd.grad(loss_of(ys), [*given, module.rate.weight])])
    for found, expected in zip(*outcomes, strict=True):
        assert_near(found, expected, 1e-5)


def test_a_tuple_and_a_list_of_times_are_saved_and_loaded(tmp_path):
    def run(self, y0, odeint=oa.odeint_adjoint, t=(0, 0.5, 1)):
        return odeint(lambda t, y: (self.f(t, y[0]), -y[1]), (y0, y0[:, 0]), t, method="rk4")

    torch.jit.trace(model := Logistic(run), states(4)).save(tmp_path / "model.pt")
    expected = run(
        copy.deepcopy(model).double(), (y0 := states(3)).double(), torchdiffeq.odeint, torch.linspace(0, 1, 3).double()
    )
    for pair in zip(torch.jit.load(tmp_path / "model.pt")(y0), expected, strict=True):
        assert_near(*pair, 1e-6)


@pytest.mark.parametrize(
    ("options", "t"), [({"step_size": 0.3}, [0, 1, 2.0]), (None, [0, 1, 2, 3.0]), (None, [0, 2, 1.0])]
)
def test_times_that_the_traced_steps_do_not_suit_give_nan(options, t):
    model = solving(oa.odeint, "euler", options)
    assert torch.jit.trace(model, (states(4), model.t.clone()))(states(4), torch.tensor(t)).isnan().all()
