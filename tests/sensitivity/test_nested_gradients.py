"""Losses that contain a gradient through a solve."""

import math

import pytest
import torch
from support.helpers import Decay, Network, as_vector, assert_near, loss_of, reference_solve
from torch.autograd import functional

import odeadjoint as oa

CAPABLE = pytest.mark.parametrize(
    "adjoint", ["checkpoint", oa.Checkpoint(checkpoints=4), "direct"], ids=["checkpoint", "checkpoint-4", "direct"]
)


def derivative(value, x):
    return torch.autograd.grad(value, x, create_graph=True)[0]


@CAPABLE
def test_second_derivatives_are_right(rig, adjoint):
    k, start, end = rig.leaf(0.5), rig.leaf(0.0), rig.leaf(1.0)
    y = rig.solve(lambda t, y: -k * y, rig.tensor(1.0), [start, end], adjoint=adjoint).ys[-1]
    hessian = [derivative(derivative(y, a), b) for a in (k, start, end) for b in (k, start, end)]
    assert_near(torch.stack(hessian) / 0.606531, [1, 0.5, -0.5, 0.5, 0.25, -0.25, -0.5, -0.25, 0.25])
    (y + derivative(y, k) ** 2).backward(inputs=[k])
    assert_near(k.grad, -1.342290)


@pytest.mark.parametrize("adjoint", ["interpolate", "backsolve"])
def test_the_continuous_adjoints_name_one_that_can(eager, adjoint):
    k = eager.leaf(0.5)
    y = eager.solve(lambda t, y: -k * y, eager.tensor(1.0), [0, 1], adjoint=adjoint).ys[-1]
    with pytest.raises(NotImplementedError, match=f'{adjoint}.*adjoint="checkpoint".*adjoint="direct"'):
        derivative(y, k)


@CAPABLE
def test_derivatives_up_to_the_fourth(adjoint):
    k, end = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.5, 1.0))
    by_k = by_end = oa.solve(lambda t, y: -k * y * y, torch.ones_like(k), [0, end], adjoint=adjoint).ys[-1]
    for order in range(1, 5):
        by_k, by_end = derivative(by_k, k), derivative(by_end, end)
        expected = math.factorial(order) * (-1) ** order / 1.5 ** (order + 1)
        assert_near(torch.stack([by_k, by_end]), [expected, expected * 0.5**order], 1e-5)


@CAPABLE
@pytest.mark.parametrize("per_sample", [False, True])
def test_gradgradcheck(eager, adjoint, per_sample):
    def solve(y0, weight):
        def f(t, y):
            return torch.tanh(y @ weight) * torch.cos(t).reshape(-1, 1)

        return eager.solve(f, y0, [0, 0.3, 0.5], dt=0.25, method="rk4", adjoint=adjoint, per_sample=per_sample).ys

    inputs = [eager.leaf(torch.randn(2, 2), torch.float64) for _ in range(2)]
    assert torch.autograd.gradgradcheck(solve, inputs, check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_gradgradcheck_with_adaptive_steps_and_times(eager, adjoint):
    def solve(y0, k, t):
        return eager.solve(lambda t, y: -k * y.sin() * (1 + t), y0, t, adjoint=adjoint, rtol=1e-10).ys

    inputs = [eager.leaf(x, torch.float64) for x in ([1.0, 2.0], 0.7, [0.1, 0.2, 0.4])]
    assert torch.autograd.gradgradcheck(solve, inputs, fast_mode=True)


@CAPABLE
def test_a_gradient_penalty_on_a_network(rig, adjoint):
    def gradients(solve, f, y0):
        loss = loss_of(solve(f, y0, [0, 0.4, 1]))
        return as_vector(torch.autograd.grad(loss + derivative(loss, y0).square().sum(), [y0, *f.parameters()]))

    f, y0 = Network(), torch.randn(4, 3)
    found = gradients(lambda *x: rig.solve(*x, adjoint=adjoint, rtol=1e-6).ys, f.to(rig.device), rig.leaf(y0))
    assert_near(found, gradients(reference_solve, f.cpu().double(), y0.double().requires_grad_()), 3e-4)


@CAPABLE
def test_inputs_that_depend_on_each_other_across_chained_solves(eager, adjoint):
    f, calls = Decay().to(eager.device), []
    f.k.register_hook(calls.append)
    f.u = f.k / 2
    middle = eager.solve(f, f.k * 1, [0, 1], adjoint=adjoint).ys[-1]
    f.u = 3.0
    y = eager.solve(f, middle, [0, 0.5], adjoint=adjoint).ys[-1]
    # y = k exp(-k^2 / 2 - 3 k / 2)
    assert_near(first := derivative(y, f.k), -1.5 * math.exp(-2))
    assert_near(derivative(first, f.k), 0.25 * math.exp(-2), 1e-3)
    assert len(calls) == 2


@CAPABLE
def test_a_second_derivative_at_rest(eager, adjoint):
    w, y0 = eager.leaf(5.0), eager.leaf([0.0, 0.0])
    x = eager.solve(lambda t, y: w * torch.stack([y[1], -y[0]]), y0, [0, 2], adjoint=adjoint).ys[-1, 0]
    assert_near(derivative(derivative(x, y0)[0], w), -2 * math.sin(10), 1e-3)


def test_dropout_keeps_its_mask_in_the_replay(eager):
    k, dropout = eager.leaf(0.5), torch.nn.Dropout(0.5)
    y = eager.solve(lambda t, y: -k * dropout(y), eager.tensor([1.0] * 16), [0, 1]).ys[-1]
    assert_near(derivative(derivative(y.sum(), k), k), 4 * math.exp(-1) * (y < 0.9).sum().item())


def test_the_initial_state_may_be_overwritten_before_the_replay():
    k, y0 = torch.tensor(0.5, requires_grad=True), torch.ones(())
    solution = oa.solve(lambda t, y: -k * y, y0, [0, 1])
    y0.zero_()
    assert_near(derivative(derivative(solution.ys[-1], k), k), 0.606531)
    assert "replayed" in solution.stats.gradient_note


def test_vectorized_jacobians(eager, adjoint):
    matrix = eager.tensor([[0.0, 1.0], [-2.0, -0.5]])

    def final(y0):
        return eager.solve(lambda t, y: matrix @ y, y0, [0, 1], adjoint=adjoint).ys[-1]

    expected, y0 = torch.linalg.matrix_exp(matrix.cpu()), eager.leaf([1.0, 2.0])
    assert_near(functional.jacobian(final, y0, vectorize=True), expected)
    y = final(y0)
    rows = torch.vmap(lambda v: torch.autograd.grad(y, y0, v)[0])(torch.eye(2, device=eager.device))
    assert_near(rows, expected)


def test_products_by_the_double_backward_trick():
    def final(k):
        return oa.solve(lambda t, y: -k * y, torch.ones(()), [0, 1]).ys[-1]

    k, direction = torch.tensor(0.5), torch.tensor(2.0)
    assert_near(functional.jvp(final, k, direction)[1], -2 * 0.606531)
    assert_near(functional.hvp(final, k, direction)[1], 2 * 0.606531)
    assert_near(functional.hessian(final, k, vectorize=True), 0.606531)
