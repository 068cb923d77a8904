"""On a GPU, a solve waits once, a plan with `throw=False` never does, and a user's graph can hold a training step."""

import copy
import math
import warnings
from contextlib import contextmanager

import pytest
import torch
from support.helpers import Decay, Network, as_vector, assert_near, decay

import odeadjoint as oa

pytestmark = pytest.mark.cuda
engines = pytest.mark.parametrize(
    "options", [{}, {"per_sample": True}, {"per_sample": True, "engine": "graph"}], ids=str
)


@contextmanager
def waits():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        caught.clear()
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


def captured(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    return graph, result


def problem():
    return Network().cuda(), torch.randn(8, 3, device="cuda"), torch.linspace(0, 2, 5, device="cuda")


@engines
@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=64)], ids=["recorded", "ordinary"])
def test_a_repeated_solve_waits_once(options, adjoint, monkeypatch):
    (f, y0, t), events, synchronize = problem(), [], torch.cuda.Event.synchronize
    for _ in range(7):
        oa.solve(f, y0, t, adjoint=adjoint, **options)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda x: events.append(x) or synchronize(x))
    with waits() as caught:
        solution = oa.solve(f, y0, t, adjoint=adjoint, **options)
    assert max(len(caught), len(events)) == 1 and solution.stats.engine != "eager"


def test_a_write_to_t_that_no_version_count_shows_is_noticed():
    y0, t = torch.ones(1, device="cuda"), torch.tensor([0.0, 1.0], device="cuda")
    for end in (1.0, 1.0, 1.0, 2.0, 3.0, 3.0, 2.5, 2.0):
        t.data[1] = end
        assert_near(oa.solve(decay, y0, t).ys[-1], [math.exp(-end)])


@engines
@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=4), "backsolve"], ids=str)
def test_a_plan_that_does_not_throw_never_waits(options, adjoint):
    f, y0, t = problem()
    plan, other = oa.prepare(f, y0, t, throw=False, adjoint=adjoint, **options), t * 1.5
    with waits() as caught:
        for times in (t, other, [0, 0.5, 1.25]):
            (solution := plan(y0, times)).ys.sum().backward()
    assert not caught and torch.as_tensor(solution.success).all()


@engines
@pytest.mark.parametrize("stops", [None, [0.7]])
def test_a_captured_step_trains_as_solve_does(options, stops):
    f, y0, t = problem()
    twin, plan = copy.deepcopy(f), oa.prepare(f, y0, t, throw=False, stops=stops, **options)
    optimizers = {x: torch.optim.SGD(x.parameters(), lr=0.05, momentum=0.5) for x in (f, twin)}

    def step(model=f):
        optimizers[model].zero_grad()
        solution = plan(y0, t) if model is f else oa.solve(twin, y0, t, stops=stops, **options | {"engine": "eager"})
        solution.ys.square().mean().backward()
        optimizers[model].step()
        return solution

    graph, solution = captured(step)
    step(twin)
    steps = []
    for scale in (1.0, 3.0, 0.2):
        y0.normal_(), t.mul_(scale)
        graph.replay()
        assert_near(solution.ys, step(twin).ys, 1e-3)
        steps.append(int(torch.as_tensor(solution.stats.steps).max()))
        oa.clear_graph_cache(), torch.cuda.empty_cache(), plan(y0 + 1, t)  # none of which may disturb the graph
    assert_near(as_vector(list(f.parameters())), as_vector(list(twin.parameters())), 1e-3)
    assert steps[1] > steps[2]


def test_a_captured_graph_outlives_its_plan_and_reports_each_replay():
    f, y0 = Decay().cuda(), torch.ones(2, device="cuda")
    plans = [oa.prepare(f, y0, [0, 1], throw=False)]
    graph, solution = captured(lambda: plans[0](y0, [0, 1]))
    plans.clear(), oa.clear_graph_cache(), torch.cuda.empty_cache()
    for value, status in ((math.nan, oa.Status.NOT_FINITE), (2.0, oa.Status.SUCCESS)):
        y0.fill_(value)
        graph.replay()
        assert solution.status is status
    assert_near(solution.ys[-1], [2 / math.e] * 2)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("options", "size", "message"),
    [
        (None, 2, "prepare"),
        ({}, 2, "throw=True"),
        ({"throw": False, "dense": True}, 2, "dense=True"),
        ({"throw": False, "engine": "eager"}, 2, "eager"),
        ({"throw": False}, 3, "before the capture"),
    ],
)
def test_what_cannot_be_captured_says_why(options, size, message):
    y0 = torch.ones(size, device="cuda")
    plan = (lambda *x: oa.solve(decay, *x)) if options is None else oa.prepare(decay, y0[:2], [0, 1], **options)
    with pytest.raises(RuntimeError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
        plan(y0, [0, 1])
    assert_near(plan(y0, [0, 1]).ys[-1], y0 / math.e)


def test_a_tensor_on_the_host_is_read_in_each_call():
    rate, y0 = torch.tensor(1.0), torch.ones(1, device="cuda")
    for f in (lambda t, y: -rate * y, lambda t, y: -rate.item() * y, lambda t, y: -rate.tolist() * y):
        plan = oa.prepare(f, y0, [0, 1])
        for value in (2.0, 0.5):
            rate.fill_(value)
            assert_near(plan(y0, [0, 1]).ys[-1], [math.exp(-value)])


@pytest.mark.parametrize("has_while_nodes", [True, False])
def test_the_host_repeats_the_steps_only_without_while_nodes(has_while_nodes, adjoint, monkeypatch):
    oa.clear_graph_cache()
    f, y0 = Decay().cuda(), torch.ones(2, device="cuda")
    monkeypatch.setattr(oa.plans.selection.find_graphs(y0.device), "has_while_nodes", has_while_nodes)
    solution = oa.solve(f, y0, [0, 0.5, 1], adjoint=adjoint, engine="eager" if adjoint == "direct" else "graph")
    assert_near(torch.autograd.grad(solution.ys[-1, 0], f.k)[0], -1 / math.e)
    assert ("WHILE" in solution.stats.engine_reason) == (not has_while_nodes and adjoint != "direct")
    oa.clear_graph_cache()


@engines
@pytest.mark.parametrize("throw", [True, False])
def test_a_thousand_steps_leak_nothing(options, throw):
    f, y0, t = problem()
    plan, levels = oa.prepare(f, y0, t, throw=throw, **options), []
    for count in (200, 1000):  # an estimate of the error, which has come by then, uploads the times once
        for _ in range(count):
            plan(y0, t).ys.sum().backward()
        levels.append(torch.cuda.memory_allocated())
    assert levels[0] == levels[1]
