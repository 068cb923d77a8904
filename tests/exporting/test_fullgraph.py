"""A prepared plan under `torch.compile(fullgraph=True)`."""

import copy

import numpy as np
import pytest
import torch
from support.helpers import assert_near, slow
from torch import nn

import odeadjoint as oa
from odeadjoint.api.fullgraph import operators

pytestmark = pytest.mark.filterwarnings("error:.*has changed since prepare")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


class Model(nn.Module):
    """y' = -k u y + c, from y0 = x, with c = 2 b passed through args."""

    def __init__(self, device="cpu", engine="eager", **options):
        super().__init__()
        self.k, self.b = (nn.Parameter(torch.tensor(x, device=device)) for x in (0.7, 0.2))
        self.register_buffer("u", torch.ones((), device=device))
        self.register_buffer("t", torch.tensor([0, 0.4, 1], device=device))
        example = torch.ones(4, 2, device=device, requires_grad=True)
        self.plan = oa.prepare(self.f, example, self.t, args=(2 * self.b,), engine=engine, **options)

    def f(self, t, y, c):
        return -self.k * self.u * y + c

    def forward(self, x):
        return self.plan(x.sin(), self.t, 2 * self.b).ys.square().sum()

    def check(self, loss, x):
        """The loss and its gradients against the closed form in float64."""
        wide = k, b, start = [y.detach().cpu().double().requires_grad_() for y in (self.k, self.b, x)]
        rate, t = k * self.u.item(), self.t.cpu().double()[:, None, None]
        exact = (2 * b / rate + (start.sin() - 2 * b / rate) * (-rate * t).exp()).square().sum()
        found = torch.autograd.grad(loss, [self.k, self.b, x])
        for pair in zip([loss, *found], [exact, *torch.autograd.grad(exact, wide)], strict=True):
            assert_near(*pair)
        return found


def train(model, backend, device="cpu"):
    compiled, optimizer = whole(model, backend), torch.optim.SGD(model.parameters(), lr=0.02)
    for _ in range(3):
        x = torch.rand(4, 2, device=device, requires_grad=True)
        model.k.grad, model.b.grad, _ = model.check(compiled(x), x)
        optimizer.step()
        model.u.mul_(1.2)


@pytest.mark.parametrize("throw", [True, False])
@pytest.mark.slow
def test_training_on_the_compiled_engines(compiled, throw):
    train(Model(compiled.device, compiled.engine, throw=throw), "aot_eager", compiled.device)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", slow("inductor")])
def test_training(backend):
    train(Model(), backend)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("throw", [True, False])
def test_under_inductor_on_a_gpu(mode, throw):
    model = Model("cuda", "auto", throw=throw)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(4):
        model.check(compiled(x := torch.rand(4, 2, device="cuda", requires_grad=True)), x)
        model.k.data.mul_(1.1)


def test_a_copy_with_new_batch_sizes_and_several_calls_before_a_backward_pass():
    model = copy.deepcopy(Model(adjoint="backsolve"))
    compiled, batches = whole(model), [torch.rand(count, 2, requires_grad=True) for count in (3, 5, 6)]
    for loss, x in zip([compiled(x) for x in batches], batches, strict=True):
        model.check(loss, x)


def test_hooks_run_once_and_nothing_outlives_its_graph():
    model, x, calls = Model(), torch.rand(4, 2), []
    model.k.register_hook(calls.append)
    compiled, pending = whole(model), set(operators._pending)
    compiled(x).backward()
    compiled(x)
    with torch.inference_mode():
        compiled(x)
    assert len(calls) == 1 and set(operators._pending) <= pending


def test_nested_states_numbers_times_and_counts():
    def f(t, y, rate):
        return {"a": -rate * y["a"], "b": (torch.ones_like(y["b"][0]),)}

    y0 = {"a": torch.ones(2), "b": (torch.zeros(2, 3),)}
    plan = oa.prepare(f, y0, [0, 1], args=(1.0,), per_sample=True, engine="eager")

    @whole
    def run(end, rate):
        solution = plan(y0, [0, end], rate)
        return solution.ys, solution.success, solution.stats.steps

    for rate in (1.0, 2.0):
        ys, success, steps = run(end := torch.tensor(1.5, requires_grad=True), rate)
        assert_near(ys["a"][-1], np.full(2, np.exp(-1.5 * rate)))
        assert_near(torch.autograd.grad(ys["b"][0][-1].sum(), end)[0], 6.0)
        assert success.tolist() == [True, True] and (steps > 0).all()


def test_a_branch_that_the_example_does_not_take_has_its_gradient():
    early, late = (torch.tensor(x, requires_grad=True) for x in (1.0, 2.0))
    plan = oa.prepare(lambda t, y: (early if t < 1 else late) + 0 * y, torch.zeros(()), [0, 3], engine="eager")
    whole(lambda y0: plan(y0, [0, 3]).ys[-1])(torch.zeros(())).backward()
    assert_near(torch.stack([early.grad, late.grad]), [1, 2])


def test_a_gradient_that_would_be_lost_raises():
    late = torch.tensor(2.0, requires_grad=True) * 1
    plan = oa.prepare(lambda t, y: -y if t < 1 else late * y, torch.ones(()), [0, 3], engine="eager")
    with pytest.raises(RuntimeError, match="gradient would be lost"):
        whole(lambda y0: plan(y0, [0, 3]).ys)(torch.ones((), requires_grad=True))


def test_a_write_that_the_plan_would_miss_raises():
    model = Model()
    with pytest.raises(RuntimeError, match="through args"):
        whole(lambda x: (model.u.mul_(2), model(x)))(torch.rand(4, 2))


def test_a_failure_raises_as_it_does_outside():
    with pytest.raises(oa.NotFinite):
        whole(Model())(torch.full((4, 2), torch.nan))


def test_what_cannot_be_in_one_graph_says_why_and_works_with_a_break():
    y0 = torch.ones(())
    plan = oa.prepare(lambda t, y: -y, y0, [0, 1], dense=True, engine="eager")
    with pytest.raises(Exception, match="dense solution"):
        whole(lambda y0: plan(y0, [0, 1])(0.5))(y0)
    with pytest.raises(Exception, match=r"odeadjoint\.prepare"):
        whole(lambda y0: oa.solve(lambda t, y: -y, y0, [0, 1]).ys)(y0)
    assert_near(torch.compile(lambda y0: plan(y0, [0, 1])(0.5), backend="eager")(y0), np.exp(-0.5))
