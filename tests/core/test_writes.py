"""Fields that write to memory, and threads that write to a model during its backward pass."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
import torchdiffeq
from support.helpers import Decay, assert_near

import odeadjoint as oa
from odeadjoint.core.field import EagerField


def rotation_into(buffer):
    def f(t, y):
        buffer[0], buffer[1] = y[1], -y[0]
        return buffer

    return f


@pytest.mark.parametrize("grad_mode", [False, True])
def test_a_field_may_fill_and_return_one_buffer(eager, grad_mode):
    buffer = eager.tensor([0.0, 0.0])
    with torch.set_grad_enabled(grad_mode):
        for _ in range(3):
            ys = oa.solve(rotation_into(buffer), eager.tensor([1.0, 0.0]), [0, 0.5, 1]).ys
            assert_near(ys[1:, 0], [math.cos(0.5), math.cos(1)])
    assert not buffer.requires_grad


def test_a_gradient_through_a_buffer_is_refused_by_name_and_leaves_it_alone(eager, adjoint):
    buffer = eager.tensor([0.0, 0.0])
    with pytest.raises(ValueError, match="`buffer`, which each call overwrites"):
        eager.solve(rotation_into(buffer), eager.leaf([1.0, 0.0]), [0, 1], adjoint=adjoint)
    assert not buffer.requires_grad


@pytest.mark.parametrize("write", [lambda y: y.detach().numpy(), lambda y: y.data], ids=["numpy", "data"])
@pytest.mark.parametrize("solve", [lambda *x: oa.solve(*x).ys, oa.odeint], ids=["solve", "odeint"])
def test_a_write_to_y_that_pytorch_cannot_see_spoils_nothing(solve, write):
    def f(t, y):
        memory = write(y)
        memory[0], memory[1] = float(memory[1]), -float(memory[0])
        return y

    y0 = torch.tensor([1.0, 0.0])
    assert_near(solve(f, y0, torch.tensor([0.0, 1.0]))[-1], [math.cos(1), -math.sin(1)])
    assert y0.tolist() == [1, 0]


@pytest.mark.parametrize("t", [[0.0, 1.0], [0.0, 0.33, 1.0]])
@pytest.mark.parametrize("method", ["euler", "midpoint", "heun2", "heun3", "rk4"])
def test_fixed_steps_survive_a_reused_buffer_and_a_spoilt_state(method, t):
    rotation, y0, t = rotation_into(torch.zeros(2)), torch.tensor([1.0, 0.0]), torch.tensor(t)

    def f(t, y):
        slope = rotation(t, y)
        y.data.fill_(math.nan)
        return slope

    options = {"method": method, "options": {"step_size": 0.1}}
    expected = torchdiffeq.odeint(lambda t, y: torch.stack([y[1], -y[0]]), y0.double(), t.double(), **options)
    assert_near(oa.odeint(f, y0, t, **options), expected)


@pytest.fixture
def during_backward(monkeypatch):
    """Takes a function, which another thread then runs once, in the middle of the next backward pass."""
    pending, pull = [], EagerField.vjp

    def interrupted(*args, **options):
        while pending:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(pending.pop()).result()
        return pull(*args, **options)

    monkeypatch.setattr(EagerField, "vjp", interrupted)
    return pending.append


def test_kept_activations_need_nothing_rebound(during_backward):
    f, seen = Decay(), []
    ys = oa.solve(f, torch.ones(1), [0, 1], dt=0.1, engine="eager").ys
    f.u = 2.0
    f.eval()
    during_backward(lambda: seen.append((f.u, f.training)))
    ys[-1].sum().backward()
    assert seen == [(2.0, False)]
    assert_near(f.k.grad, -1 / math.e)


@pytest.mark.parametrize("name", ["checkpoint", "interpolate", "backsolve"])
@pytest.mark.parametrize("rebound", [False, True])
def test_the_write_of_another_thread_is_kept_and_the_gradient_is_right_or_refused(during_backward, name, rebound):
    f = Decay()
    ys = oa.solve(f, torch.ones(1), [0, 1], adjoint=name, engine="eager").ys
    f.u = 2.0 if rebound else f.u
    during_backward(lambda: setattr(f.eval(), "u", 3.0))
    with suppress(*[oa.FieldChanged] * (name != "checkpoint")):
        ys[-1].sum().backward()
        assert_near(f.k.grad, -1 / math.e)
    assert (f.u, f.training) == (3.0, False)


@pytest.mark.parametrize("name", ["interpolate", "backsolve"])
def test_an_optimizer_step_of_another_thread_is_noticed(during_backward, name):
    f = Decay()
    ys = oa.solve(f, torch.ones(1), [0, 1], adjoint=name, engine="eager").ys
    during_backward(torch.no_grad()(lambda: f.k.add_(0.01)))
    with pytest.raises((oa.FieldChanged, RuntimeError), match=r"another thread|inplace operation"):
        ys[-1].sum().backward()
