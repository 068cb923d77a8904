import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from support.helpers import assert_near, decay, unfused

import odeadjoint as oa


@pytest.mark.parametrize("shape", [(), (1,), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, unfused(torch.complex64), unfused(torch.complex128)])
def test_the_result_is_like_y0(rig, shape, dtype):
    y0 = rig.tensor(torch.randn(shape, dtype=dtype), dtype)
    ys = rig.solve(decay, y0, [0, 0.5, 1]).ys
    assert (ys.dtype, ys.device, ys.shape) == (dtype, y0.device, (3, *shape))
    assert torch.equal(ys[0], y0)
    assert_near(ys[-1], y0 * math.exp(-1), 1e-5 if dtype.to_real() == torch.float32 else 1e-8)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.unfused
@pytest.mark.slow
def test_a_nested_state_of_mixed_dtypes(rig, adjoint, per_sample):
    Pair = namedtuple("Pair", "x v")
    k, x0 = rig.leaf(2.0), rig.leaf([[1.0], [2.0]])
    y0 = {
        "spring": Pair(x0, torch.zeros_like(x0)),
        "rest": [rig.tensor([1, 1j], torch.complex64), rig.tensor([0, 0], torch.float64)],
    }

    def f(t, y):
        (x, v), (z, _) = y["spring"], y["rest"]
        return {"rest": (1j * z, (x * x).sum(1).double()), "spring": [k * v, -k * x]}

    ys = rig.solve(f, y0, [0, 1], adjoint=adjoint, per_sample=per_sample).ys
    assert list(ys) == ["spring", "rest"]
    assert_near(ys["spring"].x[-1], x0 * math.cos(2))
    assert_near(ys["rest"][0][-1], np.array([1, 1j]) * np.exp(1j))
    exact = (x0 * x0).sum() * (0.5 + torch.sin(2 * k) / (4 * k))
    for a, b in zip(*(torch.autograd.grad(x, [k, x0]) for x in (ys["rest"][1][-1].sum(), exact)), strict=True):
        assert_near(a, b)


@pytest.mark.unfused
def test_a_complex_state_with_a_real_parameter(rig, adjoint):
    k = rig.leaf(1.0)
    ys = rig.solve(lambda t, y: 1j * (k * y), rig.tensor([1], torch.complex64), [0, 1], adjoint=adjoint).ys
    ys[-1].real.backward()
    assert_near(k.grad, -0.841471)


@pytest.mark.unfused
def test_a_complex_field_that_is_not_holomorphic(rig, adjoint):
    c, y0 = rig.leaf(0.3 + 0.8j, torch.complex64), rig.leaf([1 + 2j, -1j], torch.complex64)
    final = rig.solve(lambda t, y: c * y.conj(), y0, [0, 1], adjoint=adjoint).ys[-1]
    exact = torch.cosh(c.abs()) * y0 + torch.sinh(c.abs()) * c.sgn() * y0.conj()
    for a, b in zip(*(torch.autograd.grad((x * (1 + 3j)).real.sum(), [c, y0]) for x in (final, exact)), strict=True):
        assert_near(a, b)


@pytest.mark.unfused
@pytest.mark.slow
def test_a_large_leaf_does_not_hide_a_small_one(rig):
    y0 = (rig.tensor([1.0, 0.0]), rig.tensor(torch.ones(20_000)))
    ys = rig.solve(lambda t, y: (20 * torch.stack([y[0][1], -y[0][0]]), 0 * y[1]), y0, [0, 1]).ys
    assert_near(ys[0][-1], [math.cos(20), -math.sin(20)], 1e-4)


@pytest.mark.unfused
def test_tolerances_per_leaf_and_per_element(rig):
    def steps(y0, **tolerances):
        def f(t, y):
            return (-y[0], 30j * y[1]) if isinstance(y, tuple) else rig_rates * y

        return rig.solve(f, y0, [0, 1], **tolerances).stats.steps

    rig_rates = rig.tensor([-1, 30j], torch.complex64)
    pair, joined = (rig.tensor(1.0), rig.tensor(1, torch.complex64)), rig.tensor([1, 1], torch.complex64)
    assert steps(pair, atol=[1e-6, 1e20]) < steps(pair) / 5
    assert steps(joined, atol=torch.tensor([1e-6, 1e20], dtype=torch.float64)) < steps(joined) / 5


@pytest.mark.slow
def test_y0_need_not_be_contiguous_and_may_change_afterwards(rig, adjoint):
    base, k = rig.tensor(torch.arange(1.0, 13).view(3, 4)), rig.leaf(1.0)
    ys = rig.solve(lambda t, y: -k * y.view(-1).view_as(y), base.t()[::2], [0, 1], adjoint=adjoint).ys
    expected = base.t()[::2] * math.exp(-1)
    if adjoint != "direct":
        base.zero_()
    ys[-1].sum().backward()
    assert_near(ys[-1], expected)
    assert_near(k.grad, -expected.sum())


def test_f_may_return_its_input_a_constant_or_a_reused_buffer(eager):
    y0, rate, buffer = eager.tensor([1.0]), eager.leaf([2.0]), eager.tensor([0.0])
    assert_near(eager.solve(lambda t, y: y, y0, [0, 1]).ys[-1], [math.e])
    eager.solve(lambda t, y: rate, y0, [0, 3]).ys[-1].backward()
    assert_near(rate.grad, [3.0])
    with torch.no_grad():
        assert_near(eager.solve(lambda t, y: torch.neg(y, out=buffer), y0, [0, 1]).ys[-1], [1 / math.e])


def test_a_numpy_field_is_solved_but_not_differentiated():
    def f(t, y):
        return torch.from_numpy(-y.numpy())

    assert_near(oa.solve(f, torch.ones(1), [0, 1]).ys[-1], [1 / math.e])
    with pytest.raises(RuntimeError, match="numpy"):
        oa.solve(f, torch.ones(1, requires_grad=True), [0, 1])


@pytest.mark.unfused
def test_slopes_that_are_a_leaf_a_computed_tensor_or_real_for_a_complex_state(rig, adjoint):
    k, y0 = rig.leaf(3.0), (rig.leaf(1.0), rig.leaf(2.0), rig.leaf(1j, torch.complex64))
    doubled = 2 * k
    ys = rig.solve(lambda t, y: (y[1], doubled, y[1] * k), y0, [0, 1], adjoint=adjoint).ys
    travelled = y0[1] + k
    found, exact = ys[0][-1] + ys[2][-1].abs(), y0[0] + travelled + (y0[2] + k * travelled).abs()
    for a, b in zip(*(torch.autograd.grad(x, [k, *y0]) for x in (found, exact)), strict=True):
        assert_near(a, b)
