"""Solves share compiled graphs, and each still gets its own answer."""

import gc
import itertools
import math
import threading
import weakref

import pytest
import torch
from support.helpers import Decay, assert_near, decay
from torch import nn

import odeadjoint as oa
from odeadjoint.plans import selection


def test_auto_compiles_only_what_repeats(graph):
    f = Decay().to(graph.device)
    stats = [oa.solve(f, graph.tensor([1.0] * size), [0, 1], dense=True).stats for size in (1, 2, 1, 2, 1)]
    assert [x.engine for x in stats] == ["eager", "eager", "graph", "eager", "graph"]
    assert "long enough" in stats[3].engine_reason
    assert "repeats" in stats[0].engine_reason


def test_a_replay_sees_every_kind_of_change(graph):
    f, scale = Decay().to(graph.device), graph.tensor(1.0)

    def check(rate, slope_by_k, size=2, t=1.0):
        final = graph.solve(lambda t, y: scale * f(t, y), graph.leaf([1.0] * size), [0, t]).ys[-1, 0]
        assert_near(final, math.exp(-rate * t))
        if f.k.requires_grad:
            assert_near(torch.autograd.grad(final, f.k)[0], -slope_by_k * t * math.exp(-rate * t))

    check(1, 1)
    f.k.data.fill_(2)
    check(2, 1)
    f.u = 0.5
    check(1, 0.5)
    scale = graph.tensor(3.0)
    check(3, 1.5)
    f.k = nn.Parameter(graph.tensor(0.5))
    check(0.75, 1.5, size=5)
    check(0.75, 1.5, t=0.01)
    f.k.requires_grad_(False)
    check(0.75, None)


def test_a_replay_sees_a_change_in_the_backward_pass_alone(graph):
    k = graph.leaf(1.0)

    def f(t, y, factor):
        rate = k * 1
        rate.register_hook(lambda grad: factor * grad)
        return -rate * y

    for factor in (1.0, 2.0):
        final = graph.solve(f, graph.tensor(1.0), [0, 1], args=(factor,)).ys[-1]
        assert_near(torch.autograd.grad(final, k)[0], -factor / math.e)


def test_a_replay_sees_what_stops_a_gradient(graph):
    k = graph.leaf(1.0)

    def f(t, y, frozen):
        with torch.set_grad_enabled(not frozen):
            rate = k * 1
        return -rate * k * y

    for frozen, expected in ((False, -2 / math.e), (True, -1 / math.e)):
        final = graph.solve(f, graph.tensor(1.0), [0, 1], args=(frozen,)).ys[-1]
        assert_near(torch.autograd.grad(final, k)[0], expected)


def test_a_replay_sees_new_host_values_and_keeps_autograds_literals(graph):
    power = graph.leaf(1.0)
    for rate in (1.0, 2.0):
        final = graph.solve(lambda t, y, c: -torch.tensor(c) * y**power, graph.tensor(1.0), [0, 1], args=(rate,)).ys[-1]
        assert_near(torch.autograd.grad(final, power)[0], rate**2 / 2 * math.exp(-rate))
    final = graph.solve(lambda t, y: -(y**power), graph.tensor(1.0), [0, 1]).ys[-1]
    assert_near(torch.autograd.grad(final, power)[0], 0.5 / math.e)


def test_a_cached_graph_is_not_lent_to_a_field_that_only_starts_alike(graph):
    y0 = graph.tensor([1.0, 1.0])
    graph.solve(lambda t, y: torch.tensor([0.0, 1.0], device=y.device) - y, y0, [0, 1])
    solution = oa.solve(lambda t, y: torch.tensor([t, 1.0], device=y.device) - y, y0, [0, 1])
    assert_near(solution.ys[-1], [2 / math.e, 1])


def test_a_write_that_no_version_count_shows_does_not_reach_an_earlier_solve(graph):
    f = Decay().to(graph.device)
    f.u = graph.tensor(1.0)
    middle = graph.solve(f, graph.tensor(1.0), [0, 0.5]).ys[-1]
    f.u.data.fill_(3)
    graph.solve(f, middle, [0.5, 1]).ys[-1].backward()
    assert_near(f.k.grad, -0.270671)


@pytest.mark.parametrize("change", ["number", "tensor", "frozen", "branch", "error"])
def test_a_change_after_many_equal_solves_is_seen(graph, change):
    """By then the engine starts on a guess, and traces `f` only while the device works."""

    class Changing(Decay):
        def forward(self, t, y):
            return 1 / self.fine * super().forward(t, y) * (2 if self.branches and t >= 0 else 1)

    f = Changing().to(graph.device)
    f.fine, f.branches = 1, False
    f.k.requires_grad_(change != "frozen")
    for _ in range(5):
        assert_near(oa.solve(f, graph.tensor(1.0), [0, 1]).ys[-1], 1 / math.e)
    old = f.k
    f.u, f.branches = 2.0 if change in ("number", "frozen", "error") else 1.0, change == "branch"
    f.k = nn.Parameter(graph.tensor(2.0)) if change == "tensor" else old.requires_grad_()
    if change == "error":
        f.fine = 0
        with pytest.raises(ZeroDivisionError):
            oa.solve(f, graph.tensor(1.0), [0, 1])
        f.fine = 1
    final = oa.solve(f, graph.tensor(1.0), [0, 1]).ys[-1]
    assert_near(final, math.exp(-2))
    assert_near(torch.autograd.grad(final, f.k)[0], -2 * math.exp(-2) / f.k)


def test_many_solves_before_one_backward(graph, adjoint):
    rates = [graph.leaf(0.3 * (index + 1)) for index in range(5)]
    finals = [
        graph.solve(lambda t, y, k: -k * y, graph.tensor(1.0), [0, i + 1], args=(k,), adjoint=adjoint).ys[-1]
        for i, k in enumerate(rates)
    ]
    assert len(selection._cache.fields["graph"]) == 1
    oa.clear_graph_cache()
    sum(finals).backward()
    for index, k in enumerate(rates):
        assert_near(k.grad, -(index + 1) * math.exp(-0.3 * (index + 1) ** 2), 2e-3)


def test_the_cache_is_bounded_and_does_not_thrash(graph):
    def solve(size, engine):
        return oa.solve(decay, graph.tensor([1.0] * size), [0, 1], method="euler", dt=0.5, dense=True, engine=engine)

    solve(1, "graph")
    first = weakref.ref(next(iter(selection._cache.fields["graph"]._entries.values())))
    for size in range(2, 12):
        assert_near(solve(size, "graph").ys[-1], [0.25] * size)
    gc.collect()
    assert first() is None
    assert len(selection._cache.fields["graph"]) == 8
    engines = [solve(size, "auto").stats.engine for size in (1, 1, 2, 2, 2, 3, 3, 3)]
    assert engines[2:] == ["eager"] * 6


def test_two_threads_share_graphs(graph):
    results = {}

    def work(rate):
        for _ in range(5):
            k = graph.leaf(rate)
            graph.solve(lambda t, y: -k * y, graph.tensor(1.0), [0, 1]).ys[-1].backward()  # noqa: B023
            results.setdefault(rate, []).append(k.grad.item())

    threads = [threading.Thread(target=work, args=(rate,)) for rate in (1.0, 2.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for rate in (1.0, 2.0):
        assert_near(results[rate], [-math.exp(-rate)] * 5)


@pytest.mark.parametrize("call", [0, 1])
def test_a_hook_that_another_thread_registers_during_a_trace_is_no_obstacle(graph, call):
    k, elsewhere, calls = graph.leaf(1.0), graph.leaf(1.0), itertools.count()

    def f(t, y):
        if next(calls) == call:
            thread = threading.Thread(target=elsewhere.register_hook, args=(torch.neg,))
            thread.start()
            thread.join()
        return -k * y

    graph.solve(f, graph.tensor(1.0), [0, 1]).ys[-1].backward()
    assert_near(k.grad, -1 / math.e)


def test_a_hook_that_only_later_calls_of_f_register_is_noticed_and_held_against_that_f_alone(graph):
    k, calls = graph.leaf(1.0), itertools.count()

    def f(t, y):
        rate = k * 1
        if next(calls):
            rate.register_hook(lambda grad: grad.clamp(-10, 10))  # idle at the check's small cotangent
        return -rate * y

    with pytest.raises(ValueError, match="where the next runs clamp"):
        graph.solve(f, graph.tensor(1.0), [0, 1])
    graph.solve(lambda t, y: -(k * 1) * y, graph.tensor(1.0), [0, 1]).ys[-1].backward()
    assert_near(k.grad, -1 / math.e)


@pytest.mark.parametrize("reason", ["item", "numpy"])
def test_auto_calls_a_field_that_stays_eager_once_for_each_euler_step(graph, reason):
    calls = []

    def f(t, y):
        calls.append(None)
        return -y * (y.sum().item() if reason == "item" else float(y.cpu().numpy()[0]))

    with torch.no_grad():
        for _ in range(8):
            calls.clear()
            solution = oa.solve(f, graph.tensor([1.0]), [0, 0.5], method="euler", dt=0.5)
    assert solution.stats.engine == "eager" and len(calls) == 1 and solution.ys[-1] == 0.5


SWITCHES = {
    torch.backends.cuda.matmul: [
        "allow_fp16_accumulation",
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
    ],
    torch.backends.cudnn: ["enabled", "benchmark", "deterministic", "allow_tf32"],
}


@pytest.mark.parametrize(
    ("owner", "name"), [pytest.param(owner, name, id=name) for owner in SWITCHES for name in SWITCHES[owner]]
)
def test_a_switch_that_chooses_kernels_gets_a_new_graph(graph, monkeypatch, owner, name):
    def captures_of_a_solve():
        captures.clear()
        assert_near(graph.solve(decay, graph.tensor([1.0]), [0, 1], dt=0.25).ys[-1], [1 / math.e])
        return len(captures)

    backend, captures = selection.find_graphs(graph.tensor(0).device), []
    monkeypatch.setattr(backend, "capture", lambda work, capture=backend.capture: captures.append(0) or capture(work))
    assert [captures_of_a_solve() for _ in range(5)][-1] == 0
    before = getattr(owner, name)
    setattr(owner, name, not before)
    try:
        assert captures_of_a_solve() > 0
    finally:
        setattr(owner, name, before)
