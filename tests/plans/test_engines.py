"""The graph engine agrees with the eager one, or says why it cannot run."""

import gc
import math
import random
import re

import numpy as np
import pytest
import torch
from support.helpers import Decay, Network, as_vector, assert_near, decay, loss_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import odeadjoint as oa
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.batched_tape import BatchedTape


class Layers(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, t, y):
        return self.net(y) * torch.cos(t)


class Mechanistic(nn.Module):
    """Written as people write such models: literals, indexing and assignment."""

    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(torch.tensor([1.5, 1.0, 3.0]))

    def forward(self, t, y):
        mixing = torch.tensor([[1.0, 0.1], [0.0, 1.0]], device=y.device)
        mixing[1, 0] = 0.2
        slope = torch.zeros_like(y)
        slope[..., 0] = self.rates[0] * y[..., 1] - y[..., 0] ** 3
        slope[..., 1] -= self.rates[2] * y[..., 0] * torch.tensor(0.5)
        slope += y[..., [1, 0]].sin() * self.rates[1] * torch.tensor([1.0, -1.0]).to(y.device)
        return slope @ mixing


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, t, y):
        return functional.scaled_dot_product_attention(*self.project(y).chunk(3, dim=-1))


class Flow(Network):
    def forward(self, t, y):
        with torch.enable_grad():
            z = y[:, :3].requires_grad_()
            velocity = super().forward(t, z)
            trace = sum(torch.autograd.grad(velocity[:, i].sum(), z, create_graph=True)[0][:, i] for i in range(3))
        return torch.cat([velocity, -trace[:, None]], dim=1)


def convolutional():
    return Layers(
        nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(inplace=True), nn.Conv2d(8, 4, 3, padding=1)
    )


FIELDS = {
    "network": (Network, (40, 3)),
    "activations": (
        lambda: Layers(nn.Linear(3, 20), nn.GELU(), nn.LayerNorm(20), nn.Softplus(), nn.ELU(), nn.Linear(20, 3)),
        (2, 5, 3),
    ),
    "convolution": (convolutional, (2, 4, 5, 5)),
    "channels last": (lambda: convolutional().to(memory_format=torch.channels_last), (2, 4, 5, 5)),
    "frozen statistics": (lambda: Layers(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).eval(), (4, 3)),
    "mechanistic": (Mechanistic, (6, 2)),
    "attention": (Attention, (2, 2, 5, 8)),
    "flow": (Flow, (7, 4)),
}


@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=4), "interpolate", "backsolve"], ids=str)
@pytest.mark.parametrize("name", FIELDS)
def test_graph_agrees_with_eager(graph, name, adjoint):
    build, shape = FIELDS[name]
    f = build().to(graph.device)
    for _ in range(2):  # the second pass replays the first one's graphs on new values
        y0, results = graph.leaf(torch.randn(shape)), []
        for engine in ("graph", "eager"):
            solution = oa.solve(f, y0, [0, 0.3, 1], adjoint=adjoint, engine=engine, dt=0.125)
            assert solution.stats.engine == engine
            results.append([solution.ys, as_vector(torch.autograd.grad(loss_of(solution.ys), [y0, *f.parameters()]))])
        for found, expected in zip(*results, strict=True):
            assert_near(found, expected, 2e-5)
        with torch.no_grad():
            for parameter in f.parameters():
                parameter.mul_(0.9)


@pytest.mark.parametrize("per_sample", [False, True])
def test_graph_takes_the_steps_that_eager_takes(graph, per_sample):
    f, y0 = Network().to(graph.device, torch.float64), graph.tensor(torch.randn(4, 3), torch.float64)
    found, expected = (
        oa.solve(f, y0, [0, 1, 4], engine=x, per_sample=per_sample, rtol=1e-5) for x in ("graph", "eager")
    )
    assert_near(found.stats.steps, expected.stats.steps, 0)
    assert_near(found.stats.rejected, expected.stats.rejected, 0)
    assert_near(found.ys, expected.ys, 1e-10)


def test_loops_that_are_longer_than_a_block(graph):
    k, y0, t = graph.leaf(1.5), graph.leaf([1.0, -2.0]), np.array([0, 0.31, 0.77, 1])
    for _ in range(2):  # the second solve knows how many steps to make in one go
        solution = graph.solve(lambda t, y: -k * y, y0, t, dt=1 / (2 * memory.LONGEST_BLOCK + 1))
        assert_near(solution.ys, np.exp(-1.5 * t)[:, None] * [1, -2])
        gradients = torch.autograd.grad(solution.ys.sum(), [k, y0])
        assert_near(as_vector(gradients), np.exp(-1.5 * t) @ np.column_stack([t, t**0, t**0]))


@pytest.fixture
def blocks(monkeypatch):
    """Each block that any tape is given, with that tape."""
    added, add = [], BatchedTape.add
    monkeypatch.setattr(BatchedTape, "add", lambda tape, block: (added.append((tape, block.columns)), add(tape, block)))
    return added


@pytest.mark.parametrize("engine", ["eager", "graph"])
def test_a_solve_without_a_gradient_keeps_no_tape(graph, engine, blocks):
    f = Decay().to(graph.device)
    with torch.no_grad():
        assert_near(oa.solve(f, graph.tensor(np.ones(5)), [0, 2], engine=engine).ys[-1], np.full(5, math.exp(-2)))
    assert blocks
    for tape, columns in blocks:
        assert columns == (None, None, None) and not tape.blocks and tape.checkpoints is None


def test_unused_capacity_does_not_stay_on_the_tape(graph, blocks):
    frequency, y0 = graph.tensor(100.0), graph.leaf(np.ones(5))

    def f(t, y):
        return y * (frequency * t).cos()

    graph.solve(f, y0, [0, 1])
    frequency.fill_(0.5)  # the engine still expects the many steps of the first solve
    graph.solve(f, y0, [0, 1]).ys[-1].sum().backward(retain_graph=True)
    tape, (_, _, residuals) = blocks[-1]
    assert 0 < residuals.rows.untyped_storage().nbytes() <= 2 * tape.step_count * residuals.rows[0].nbytes
    assert_near(y0.grad, np.full(5, math.exp(math.sin(0.5) / 0.5)))


def test_a_gradient_holds_no_memory_but_its_own(graph):
    f = Network().to(graph.device)
    graph.solve(f, graph.tensor(np.ones((4, 3))), [0, 1]).ys.sum().backward()
    assert all(x.grad.untyped_storage().nbytes() == x.nbytes for x in f.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_solve_inside_torch_checkpoint(rig, adjoint, reentrant):
    f = Decay().to(rig.device)
    # A skip must come here. From inside `checkpoint`, torch 2.11 would leave its hooks on for the next test.
    rig.solve(f, rig.leaf(1.0), [0, 1], adjoint=adjoint)
    for _ in range(2):
        f.k.grad = None
        checkpoint(
            lambda y: rig.solve(f, y, [0, 1], adjoint=adjoint).ys[-1] ** 2, rig.leaf(1.0), use_reentrant=reentrant
        ).backward()
        assert_near(f.k.grad, -2 * math.exp(-2))


def unreplayable_fields(device):
    class Counting(nn.Module):
        calls = 0

        def forward(self, t, y):
            self.calls += 1
            return -y if self.calls > 0 else y

    history, counter, host_counter = [], torch.zeros((), device=device), torch.zeros(())
    norm, array, sparse = nn.BatchNorm1d(2).to(device), np.zeros(1), (-torch.eye(2, device=device)).to_sparse()
    return {
        "branch": (lambda t, y: -y if y.sum() > 0 else y, "reads the value"),
        "item": (lambda t, y: -y * math.cos(0 * t.item()), "reads the value"),
        "tolist": (lambda t, y: -y * (1 if t.tolist() < 5 else 2), "outside PyTorch|another device|reads the value"),
        "rebuilt": (lambda t, y: -y * torch.tensor([t < 5], device=device), "values of others|reads the value"),
        "mask": (lambda t, y: -y[y > -5].view_as(y), "mask"),
        "random": (lambda t, y: -y + 0 * torch.randn_like(y), "random numbers"),
        "python random": (lambda t, y: -y * (1 + 1e-9 * random.random()), "random numbers|repeats"),
        "counter": (Counting(), "side effect"),
        "list": (lambda t, y: history.append(1) or -y, "changes `history`"),
        "tensor counter": (lambda t, y: -y + 0 * counter.add_(1), "outlives the call"),
        "host counter": (lambda t, y: (host_counter.mul_(2), -y)[1], "outlives the call"),
        "statistics": (lambda t, y: -y + 0 * norm(y), "outlives the call|BatchNorm"),
        "array counter": (lambda t, y: (np.add(array, 1, out=array), -y)[1], "changes `array`"),
        "rare event": (lambda t, y: -y if np.random.rand() < 2 else y, "random numbers on the host"),
        "sparse": (lambda t, y: torch.sparse.mm(sparse, y), "sparse"),
        "linalg": (lambda t, y: -torch.linalg.cholesky(torch.eye(2, device=device)) @ y, "waits"),
    }


@pytest.mark.filterwarnings("ignore:f draws random numbers", "ignore::odeadjoint.PerformanceWarning")
@pytest.mark.parametrize("name", unreplayable_fields("cpu"))
def test_what_cannot_be_replayed_falls_back_or_raises(graph, name):
    f, reason = unreplayable_fields(graph.device)[name]
    y0 = graph.tensor([[1.0, 2.0], [3.0, 5.0]])
    for _ in range(3):
        solution = oa.solve(f, y0, [0, 1])
        assert_near(solution.ys[-1], y0 / math.e)
    assert solution.stats.engine == "eager"
    assert re.search(reason, solution.stats.engine_reason)
    with pytest.raises(ValueError, match=f'engine="graph" cannot run this solve.*({reason})'):
        graph.solve(f, y0, [0, 1])


def test_work_that_no_operator_shows_is_noticed(graph):
    def f(t, y):
        slope = torch.zeros_like(y)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
            slope.sub_(y)  # as a hand-written kernel would
        return slope

    with pytest.raises(ValueError, match="operators do not show"):
        graph.solve(f, graph.tensor([1.0]), [0, 1])


def test_direct_has_no_graph(graph):
    with pytest.raises(ValueError, match="direct"):
        oa.solve(decay, graph.leaf(1.0), [0, 1], adjoint="direct", engine="graph")


def test_tracing_leaves_the_random_stream_alone(graph):
    y0 = graph.leaf([1.0])
    expected = torch.rand(2, device=graph.device)
    torch.manual_seed(0)
    graph.solve(decay, y0, [0, 1]).ys.sum().backward()
    assert torch.equal(torch.rand(2, device=graph.device), expected)


def test_inference_first_and_training_after(rig):
    f = Decay().to(rig.device)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            ys = rig.solve(f, rig.tensor([1.0]), [0, 1]).ys
        assert not ys.requires_grad
        assert_near(ys[-1], [1 / math.e])
    rig.solve(f, rig.tensor([1.0]), [0, 1]).ys[-1].backward()
    assert_near(f.k.grad, -1 / math.e)


def test_a_solve_frees_what_it_kept_without_the_collector(rig, adjoint):
    def new_objects(*kinds):
        return [x for x in gc.get_objects() if type(x).__name__ in kinds and id(x) not in older]

    gc.collect()
    gc.disable()
    older = {}  # what other tests in this process have left
    older.update((id(x), x) for x in new_objects("Outputs", "BatchedTape", "FusedTape"))
    try:
        y0 = rig.leaf([1.0])
        rig.solve(decay, y0, [0, 0.5, 1], adjoint=adjoint).ys.sum().backward()
        assert new_objects("Outputs") == []
        rig.solve(decay, y0, [0, 1], adjoint=adjoint).ys.sum().backward()
        loss = rig.solve(decay, y0, [0, 1], adjoint=adjoint).ys.sum()
        loss.backward()
        tapes = new_objects("BatchedTape", "FusedTape")
        assert all(x.problem.no_wait for x in tapes)  # which belong to recordings
    finally:
        gc.enable()


def test_the_budget_is_a_share_of_free_memory(eager):
    device = torch.device(eager.device, 0)
    if eager.is_mps:
        most = torch.get_device_module(device).recommended_max_memory() / 2
    else:
        most = torch.cuda.mem_get_info()[1] / 2 if device.type == "cuda" else 2**32
    assert memory.allowance(device) < memory.tape_budget(device) < most


def test_a_refusal_names_the_operator_that_changes_between_calls(graph):
    rates = iter([1.0, 2.0])
    with pytest.raises(ValueError, match=r"one runs mul\(%\d+, 1.0\) where the next runs mul\(%\d+, 2.0\)"):
        graph.solve(lambda t, y: y * next(rates), graph.tensor(1.0), [0, 1])
