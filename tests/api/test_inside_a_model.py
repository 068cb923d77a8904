"""A model that contains a solve, under the rest of PyTorch."""

import copy
import functools
import io
import math
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.helpers import Decay, Network, as_vector, assert_near, loss_of, reference_solve
from torch import nn
from torch.utils.checkpoint import checkpoint

import odeadjoint as oa


def elapsed(t, y):
    return t - 1


def with_an_event(f, y, engine):
    return oa.solve(f, y, [0, 3], event=elapsed, engine=engine).event_y


def by_odeint(function, f, y, engine, **keywords):
    options = {"engine": engine, **({"step_size": 0.05} if keywords else {})}
    return function(f, y, torch.tensor([0, 1.0]), options=options, rtol=1e-6, **keywords)[-1]


SOLVERS = {
    "layer": None,
    "event": with_an_event,
    "odeint": functools.partial(by_odeint, oa.odeint, method="rk4"),
    "odeint_adjoint": functools.partial(by_odeint, oa.odeint_adjoint),
}


class Model(nn.Module):
    def __init__(self, rig, solver="layer", **options):
        super().__init__()
        self.first, self.last = nn.Linear(2, 3), nn.Linear(3, 1)
        self.ode = oa.NeuralODE(Network(), engine=rig.engine, **options)
        self.solve = SOLVERS[solver] and functools.partial(SOLVERS[solver], engine=rig.engine)
        self.to(rig.device)

    def forward(self, x):
        y = self.first(x).tanh()
        return self.last((self.solve(self.ode.f, y) if self.solve else self.ode(y)).sin())


def outcome(model, output):
    return as_vector([output, *torch.autograd.grad(loss_of(output), list(model.parameters()))])


def expected_outcome(model, x):
    exact = copy.deepcopy(model).cpu().double()
    exact.solve = lambda f, y: reference_solve(f, y, [0, 1])[-1]
    return outcome(exact, exact(x.cpu().double()))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.slow
def test_under_torch_compile(eager, solver):
    eager.require_real_device("the compiler does not know it")
    torch.compiler.reset()
    model, graphs = Model(eager, solver), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    step = torch.compile(lambda x: outcome(model, model(x)), backend=backend)
    for scale in (1, 5):
        x = scale * eager.tensor(torch.randn(4, 2))
        assert_near(step(x), expected_outcome(model, x), 3e-4)
    # What surrounds the solve is compiled, and none of the solver is.
    assert any("tanh" in code for code in graphs) and any("sin" in code for code in graphs) and len(graphs) < 8


@pytest.mark.cuda
@pytest.mark.parametrize("graph", ["cuda-graph"], indirect=True)  # Inductor takes long on a CPU
def test_a_model_and_its_field_under_inductor(graph):
    model, x = Model(graph), graph.tensor(torch.randn(4, 2))
    expected = expected_outcome(model, x)
    for _ in range(3):
        assert_near(outcome(model, torch.compile(model)(x)), expected, 3e-4)
    model.ode = oa.NeuralODE(torch.compile(model.ode.f), engine="eager")
    assert_near(outcome(model, model(x)), expected, 3e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_without_gradients_and_then_with_them(eager, solver):
    model, x = Model(eager, solver), eager.tensor(torch.randn(4, 2))
    expected = expected_outcome(model, x)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            output = model(x)
        assert not output.requires_grad
        assert_near(output.flatten(), expected[:4])
    assert_near(outcome(model, model(x)), expected, 3e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("solver", "adjoint"), [*((name, "checkpoint") for name in SOLVERS), ("layer", "direct")])
def test_under_activation_checkpointing(eager, solver, adjoint, reentrant):
    model, x = Model(eager, solver, adjoint=adjoint), eager.leaf(torch.randn(4, 2))
    expected = expected_outcome(model, x)
    loss_of(output := checkpoint(model, x, use_reentrant=reentrant)).backward()
    assert_near(as_vector([output, *(x.grad for x in model.parameters())]), expected, 3e-4)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
@pytest.mark.unfused
def test_a_copy_is_whole_and_on_its_own(rig, duplicate):
    rig.require_real_device("its tensors cannot be pickled")
    ralston = oa.Tableau([[], [2 / 3]], [1 / 4, 3 / 4], order=2, error=[-3 / 4, 3 / 4])
    options = {"method": ralston, "adjoint": oa.Checkpoint(checkpoints=4), "controller": oa.PID(0.1), "rtol": 1e-3}
    layer = oa.NeuralODE(Decay(), (0, 3), event=oa.Event(elapsed, 1), engine=rig.engine, **options).to(rig.device)
    layer(rig.tensor(1.0)).backward()
    twin = duplicate(layer)
    twin.load_state_dict({"f.k": torch.tensor(0.5)})
    assert_near(torch.autograd.grad(twin(rig.tensor(1.0)), twin.f.k)[0], -0.606531, 1e-3)
    assert_near(layer(rig.tensor(1.0)), 1 / math.e, 1e-3)


def in_two_threads(work):
    """The results of `work(thread)`, with the threads taking turns as often as Python allows."""
    interval, barrier = sys.getswitchinterval(), threading.Barrier(2)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda thread: (barrier.wait(), work(thread))[1], range(2)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("adjoint", ["checkpoint", "backsolve"])
@pytest.mark.slow
def test_from_two_threads(rig, adjoint):
    model, inputs = Model(rig, adjoint=adjoint), [scale * rig.tensor(torch.randn(4, 2)) for scale in (1, 5)]
    results = in_two_threads(lambda thread: [outcome(model, model(inputs[thread])) for _ in range(3)])
    for x, found in zip(inputs, results, strict=True):
        assert_near(torch.stack(found), expected_outcome(model, x).expand(3, -1), 3e-4)


def test_two_threads_share_a_computed_tensor_and_a_hook(eager):
    k, w = eager.leaf(0.25), eager.leaf(1.0)
    rate = 2 * k
    w.register_hook(lambda grad: 10 * grad)

    def work(thread):
        finals = (eager.solve(lambda t, y: -rate * w * y, eager.tensor(1.0), [0, 1]).ys[1] for _ in range(20))
        return torch.stack([as_vector(torch.autograd.grad(y, [k, w], retain_graph=True)) for y in finals])

    assert_near(torch.cat(in_two_threads(work)) / -0.606531, [[2, 5]] * 40)


def test_two_threads_with_dropout(eager):
    k, dropout = eager.leaf(0.5), nn.Dropout()

    def work(thread):
        for _ in range(10):
            y = eager.solve(lambda t, y: -k * dropout(y), eager.tensor([1.0] * 32), [0, 1], adjoint="backsolve").ys[1]
            assert_near(y, torch.where(y < 0.9, 1 / math.e, 1))
            assert_near(torch.autograd.grad(y.sum(), k)[0], -2 / math.e * (y < 0.9).sum())

    in_two_threads(work)
