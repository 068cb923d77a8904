"""The default `atol`, for components far from unit size."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.helpers import assert_near


def test_a_tiny_source_from_zero(rig, adjoint):
    k = rig.leaf(2.0)
    final = 1e9 * rig.solve(lambda t, y: 1e-9 - k * y, rig.tensor(0.0), [0, 10], adjoint=adjoint).ys[-1]
    final.square().backward()
    assert_near(final, 0.5)
    assert_near(k.grad, -0.25, 1e-3)


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_tiny_component_beside_an_ordinary_one(rig, per_sample):
    rates, y0 = rig.tensor([0.1, 2.0]), rig.tensor([[1, 1e-9]])
    final = rig.solve(lambda t, y: -rates * y, y0, [0, 5], per_sample=per_sample).ys[-1]
    assert_near(final / y0, [[math.exp(-0.5), math.exp(-10)]], 1e-5)


@pytest.mark.parametrize("unit", [1e-12, 1e-9, 1e-6, 1.0, 1e6])
def test_reversible_binding_in_any_unit(rig, unit):
    def flux(y, on):
        return on * y[0] * y[1] - y[2]

    expected = solve_ivp(lambda t, y: flux(y, 10) * np.array([-1, -1, 1]), (0, 10), [1, 2, 0], rtol=1e-10, atol=1e-12)
    signs, on = rig.tensor([-1.0, -1.0, 1.0]), rig.tensor(10 / unit)
    solution = rig.solve(lambda t, y: flux(y, on) * signs, rig.tensor([unit, 2 * unit, 0]), [0, 10])
    assert_near(solution.ys[-1] / unit, expected.y[:, -1])


@pytest.mark.parametrize(("seed", "source"), [(1e-10, 0.0), (0.0, 2e-10)])
def test_growth_from_a_tiny_seed_or_source(rig, seed, source):
    final = rig.solve(lambda t, y: source + 2 * y * (1 - y), rig.tensor(seed), [0, 12]).ys[-1]
    assert_near(final, 1 / (1 + 1e10 * math.exp(-24)), 1e-3)


def test_a_component_of_pure_rounding_costs_no_steps(eager):
    def f(t, y):
        return torch.stack([-y[0], y[0].sin() ** 2 + y[0].cos() ** 2 - 1])

    steps = [eager.solve(f, eager.tensor([1.0, 0.0]), [0, 1], atol=atol).stats.steps for atol in (None, 1e-7)]
    assert steps[0] <= 2 * steps[1]


def test_a_given_atol_is_left_alone(eager):
    steps = [eager.solve(lambda t, y: -2 * y, eager.tensor(1e-9), [0, 5], atol=x).stats.steps for x in (1e-7, None)]
    assert 2 * steps[0] < steps[1]


def test_a_large_state_of_ordinary_numbers_is_solved_once(eager):
    y0 = eager.tensor(torch.randn(500, 400))
    counts = [eager.solve(lambda t, y: y.sin(), y0, [0, 1], atol=atol).stats.f_evals for atol in (None, 1e-7)]
    assert y0.abs().min() < 1e-4 and counts[0] == counts[1]
