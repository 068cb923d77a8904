"""`torch.func` and forward-mode differentiation through a solve."""

import math

import numpy as np
import pytest
import torch
from support.helpers import Network, as_vector, assert_near, decay, loss_of, reference_solve
from torch import func
from torch.autograd import forward_ad

import odeadjoint as oa


def by_closure(k, y0, end, **options):
    return oa.solve(lambda t, y: -k * y, y0, [0, end / 2, end], **options).ys[-1]


def by_function(k, y0, end, **options):
    return oa.ODEFunction.apply(lambda t, y, k: -k * y, y0, torch.stack([0 * end, end]), options, k)[-1]


def by_odeint(k, y0, end):
    return oa.odeint_adjoint(lambda t, y: -k * y, y0, torch.stack([0 * end, end]))[-1]


def exact(k, y0, end):
    return y0 * torch.exp(-k * end)


def with_dual_tensors(f):
    def tangent(*inputs):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(*(forward_ad.make_dual(x, x + 1) for x in inputs))).tangent

    return tangent


def without_grad(f):
    return torch.no_grad()(f)


ALL = (0, 1, 2)
TRANSFORMS = {
    "grad": lambda f: func.grad(f, ALL),
    "vjp": lambda f: lambda *x: func.vjp(f, *x)[1](x[0]),
    "jacrev": lambda f: func.jacrev(f, ALL),
    "jvp": lambda f: lambda *x: func.jvp(f, x, x),
    "jacfwd": lambda f: func.jacfwd(f, ALL),
    "hessian": lambda f: func.hessian(f, ALL),
    "jacrev twice": lambda f: func.jacrev(func.jacrev(f, ALL), ALL),
    "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(f, ALL), ALL),
    "dual tensors": with_dual_tensors,
    "jacrev under no_grad": lambda f: without_grad(func.jacrev(f, ALL)),
    "jacfwd under no_grad": lambda f: without_grad(func.jacfwd(f, ALL)),
}


def flat(tree):
    return tree.flatten() if isinstance(tree, torch.Tensor) else torch.cat([flat(x) for x in tree])


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("solve", [by_closure, by_function])
def test_derivatives(eager, transform, solve):
    inputs = [eager.tensor(x) for x in (0.5, 2.0, 1.5)]
    assert_near(flat(transform(solve)(*inputs)), flat(transform(exact)(*inputs)))


@pytest.mark.parametrize("inner", ["none", "grad", "jacfwd"])
@pytest.mark.parametrize("mapped", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
def test_vmap_over_any_input(eager, inner, mapped):
    inputs = [eager.tensor([0.5, 2.0, 1.5] if dim == 0 else 0.7) for dim in mapped]
    transform = TRANSFORMS.get(inner, lambda f: f)
    assert_near(*(flat(func.vmap(transform(f), mapped)(*inputs)) for f in (by_closure, exact)))


@pytest.mark.parametrize("solve", [by_function, by_odeint])
def test_vmaps_nest_and_are_differentiated_from_outside(eager, solve):
    def total(f):
        return lambda *x: loss_of(func.vmap(func.vmap(f, (None, 0, 0)), (0, 1, None))(*x))

    inputs = eager.leaf([0.5, 1.0]), eager.leaf(torch.randn(3, 2)), eager.leaf([1.0, -1.0, 2.0])
    expected = flat(func.grad(total(exact), ALL)(*inputs))
    assert_near(flat(func.grad(total(solve), ALL)(*inputs)), expected)
    assert_near(flat(torch.autograd.grad(total(solve)(*inputs), inputs)), expected)


def test_each_member_has_its_own_steps_and_fate(eager):
    def solve(y0):
        solution = oa.solve(lambda t, y: y * y, y0, [0, 1], throw=False)
        return solution.ys[-1], (solution.stats.steps, solution.success)

    slopes, (steps, success) = func.vmap(func.grad(solve, has_aux=True))(eager.tensor([0.01, 0.9, 2.0, math.nan]))
    assert success.tolist() == [True, True, False, False] and 2 * steps[0] < steps[1]
    assert_near(slopes[:2], [1 / 0.99**2, 100], 1e-3)


def test_gradients_for_each_example_of_a_module(eager):
    layer, y0 = oa.NeuralODE(Network(), rtol=1e-6).to(eager.device), eager.tensor(torch.randn(2, 1, 3))

    def loss(parameters, y0):
        return loss_of(func.functional_call(layer, parameters, (y0,)))

    found = func.vmap(func.grad(loss), (None, 0))({k: x.detach() for k, x in layer.named_parameters()}, y0)
    assert all(x.grad is None and x.requires_grad for x in layer.parameters())
    f = layer.f.cpu().double()
    for row, start in enumerate(y0.cpu()):
        expected = torch.autograd.grad(loss_of(reference_solve(f, start, [0, 1])[-1]), list(f.parameters()))
        assert_near(as_vector([x[row] for x in found.values()]), as_vector(expected))


def test_per_sample_nested_and_complex_states_with_stops_and_dense_output():
    def solve(k, stop):
        def f(t, y):
            return {"z": 1j * k * y["z"], "n": k * (t < stop)[:, None] + 0 * y["n"]}

        y0 = {"z": torch.ones(2, dtype=torch.complex64), "n": torch.zeros(2, 1)}
        solution = oa.solve(f, y0, [[0, 0], [1, 2]], per_sample=True, stops=stop, dense=True)
        return torch.cat([solution.ys["z"][-1].real, solution(stop / 2)["n"][:, 0], solution.ys["n"][-1, :, 0]])

    k, stop = np.array([1.0, 3.0]), np.array([0.5, 0.8])
    found = func.vmap(func.jacrev(solve))(torch.tensor(k).float(), torch.tensor(stop).float())
    assert_near(found, np.transpose([-np.sin(k), -2 * np.sin(2 * k), stop / 2, stop / 2, stop, stop]))


@pytest.mark.parametrize("transform", [lambda f: f, func.grad, func.jacfwd, func.hessian])
def test_events(eager, transform):
    def time(c):
        return oa.solve(decay, torch.ones_like(c), [0, 5], event=oa.Event(lambda t, y: y - c, -1)).event_t

    levels = eager.tensor([0.5, 0.1])
    assert_near(func.vmap(transform(time))(levels), func.vmap(transform(lambda c: -c.log()))(levels))


@pytest.mark.parametrize("transform", [func.grad, func.jacfwd, lambda f: without_grad(func.jacrev(f))])
def test_steps_are_refined_for_what_is_differentiated(transform):
    def forced(a):
        return oa.solve(lambda t, y: a * torch.sin(30 * t) - y, torch.ones(()), [0, 1]).ys[-1]

    def at_rest(x):
        return oa.solve(lambda t, y: 5 * torch.stack([y[1], -y[0]]), torch.stack([x, 0 * x]), [0, 2]).ys[-1, 0]

    zero = torch.zeros(())
    assert_near(transform(forced)(zero), (math.sin(30) - 30 * math.cos(30) + 30 / math.e) / 901, 1e-3)
    assert_near(transform(at_rest)(zero), math.cos(10), 1e-3)
    assert not zero.requires_grad


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_has_one_mask(randomness):
    def solve(k):
        y = oa.solve(lambda t, y: -k * torch.nn.functional.dropout(y), torch.ones(32), [0, 1]).ys[-1]
        return y, y

    slopes, ys = func.vmap(func.jacrev(solve, has_aux=True), randomness=randomness)(torch.ones(2) / 2)
    assert_near(slopes, (ys < 0.9) * -2 / math.e)
    assert torch.equal(ys[0] < 0.9, ys[1] < 0.9) == (randomness == "same")


def test_f_may_use_transforms_and_caches_of_its_own():
    def solve(k):
        cache = {}

        def f(t, y):
            rate = cache.setdefault("rate", 2 * k)
            return -func.grad(lambda x: rate * x * x / 2)(y)

        return oa.solve(f, torch.ones(()), [0, 1]).ys[-1]

    assert_near(func.vmap(func.grad(solve))(torch.tensor([0.5, 1])), [-2 / math.e, -2 / math.e**2])


def test_the_fallback_records_its_reason(adjoint):
    stats = []

    def solve(y0):
        solution = oa.solve(decay, y0, [0, 1], adjoint=adjoint)
        stats.append(solution.stats)
        return solution.ys[-1]

    assert_near(func.grad(solve)(torch.ones(())), 1 / math.e)
    assert "torch.func" in stats[0].engine_reason and 'adjoint="direct"' in stats[0].gradient_note


@pytest.mark.parametrize(
    ("transform", "options", "error", "message"),
    [
        (func.vmap, lambda x: {"rtol": x}, NotImplementedError, "vmap cannot map over rtol"),
        (func.jacfwd, lambda x: {"dt": x[0]}, ValueError, "dt cannot require grad"),
        (func.jacfwd, lambda x: {"stops": x, "dt": 0.1}, ValueError, "stops cannot require grad"),
        (func.jacrev, lambda x: {"stops": x, "dt": 0.1}, ValueError, "stops cannot require grad"),
        (func.vmap, lambda x: {"engine": "graph"}, ValueError, "torch.func"),
        (func.functionalize, lambda x: {}, NotImplementedError, "functionalize"),
    ],
)
def test_what_cannot_work_is_refused(transform, options, error, message):
    with pytest.raises(error, match=message):
        transform(lambda x: oa.solve(decay, x, [0, 1], **options(x)).ys)(torch.ones(2) / 10)
    assert_near(oa.solve(decay, torch.ones(()), [0, 1]).ys[1], 1 / math.e)


@pytest.mark.parametrize("transform", [func.grad, func.jacfwd, with_dual_tensors])
def test_a_tensor_that_is_hidden_and_used_late(transform):
    def final(k):
        hidden = torch.distributions.Normal(k, 1.0)
        return oa.solve(lambda t, y: -hidden.mean * y if t > 0.5 else 0 * y, torch.ones(()), [0, 1], stops=0.5).ys[1]

    assert_near(transform(final)(torch.zeros(())), -0.5)


@pytest.mark.parametrize("transform", [func.grad, func.jacfwd, with_dual_tensors])
def test_a_dense_solution_from_outside(transform, adjoint):
    k = torch.tensor(2.0, requires_grad=True)
    solution = oa.solve(lambda t, y: -k * y, torch.ones(()), [-1, 1], dense=True, adjoint=adjoint)
    slope = transform(solution)(torch.zeros(()))
    assert_near(slope, -2 / math.e**2)
    assert_near(torch.autograd.grad(slope, k)[0], 1 / math.e**2, 3e-4)


def test_a_complex_tensor_at_an_odd_place_in_the_state():
    def final(w):
        y0 = torch.ones(()), torch.ones((), dtype=torch.complex64)
        return oa.solve(lambda t, y: (-y[0], 1j * w * y[1]), y0, [0, 3]).ys[1][-1].imag

    assert_near(func.grad(final)(torch.tensor(2.0)), 3 * math.cos(6))


def test_a_vectorized_forward_over_reverse_hessian():
    def time(c):
        return oa.solve(decay, torch.ones(()), [0, 2], event=lambda t, y: y - c[0]).event_t * c[1]

    options = {"vectorize": True, "outer_jacobian_strategy": "forward-mode"}
    assert_near(torch.autograd.functional.hessian(time, torch.tensor([0.5, 1]), **options), [[4, -2], [-2, 0]])
