"""What "auto" chooses, what it may spend on that, and what it says."""

import math
import warnings

import numpy as np
import pytest
import torch
from support.helpers import Decay, Network, assert_like_eager, assert_near, check_decay, decay, results, sources_built
from torch import nn

import odeadjoint as oa
from odeadjoint.api import default_engine
from odeadjoint.compiler.per_row import eligibility
from odeadjoint.compiler.tracing.field_trace import FieldTrace
from odeadjoint.plans import selection


def test_new_batch_sizes_need_no_trace(auto, monkeypatch):
    f, traced, trace = Network().to(auto.device, torch.float64), [], selection.FieldTrace
    monkeypatch.setattr(selection, "FieldTrace", lambda *x: traced.append(x[2].numel() // 3) or trace(*x))
    for rows in [*range(20, 30), 5, 4, 25, 25, 25, 1]:
        y0, t = auto.leaf(torch.randn(rows, 3), torch.float64), auto.leaf([0, 0.3 + rows / 50], torch.float64)
        assert_like_eager(f, y0, t if rows == 5 else t.detach(), [*f.parameters(), *[t][: rows == 5]], 1e-6, "auto")
    assert traced == [20, 21, 22, 24, 1]  # 24 is also the width of a layer


def test_a_field_that_uses_the_batch_size_is_right_for_each(auto):
    for rows in [*range(20, 26), 3]:
        ys = auto.solve(lambda t, y: -y / len(y) * 50, auto.tensor([[1.0]] * rows), [0, 1], rtol=1e-6).ys
        assert_near(ys[1], [[math.exp(-50 / rows)]] * rows, 1e-2)


def test_a_batch_as_long_as_another_dimension_is_traced(auto):
    """Without `dim`, `cross` takes the first dimension of size three."""
    inertia = auto.tensor([1, 2, 3], torch.float64)
    for rows in (5, 7, 9, 11, 3, 3):
        y0 = auto.leaf(torch.randn(rows, 3), torch.float64)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            assert_like_eager(lambda t, y: torch.cross(inertia * y, y), y0, [0, 0.5], [], 1e-6, "auto")


def test_a_literal_that_follows_the_batch_size(auto):
    for rows in range(20, 26):
        ys = auto.solve(lambda t, y: y.new_tensor(len(y)) + 0 * y, auto.tensor([[0.0]] * rows), [0, 1]).ys
        assert_near(ys[1], [[rows]] * rows)


@pytest.fixture
def traces(monkeypatch):
    """Has one entry for each trace of `f`."""
    made, start = [], FieldTrace.__init__
    monkeypatch.setattr(FieldTrace, "__init__", lambda *x: made.append(None) or start(*x))
    return made


class Conditioned(nn.Module):
    """A wrapper that is made anew for each batch, as torchcde's is."""

    def __init__(self, decay, rates):
        super().__init__()
        self.decay, self.rates = decay, rates

    def forward(self, t, y):
        return self.rates * self.decay(t, y)


@pytest.mark.parametrize("stops", [None, [0.5]], ids=["short way", "ordinary way"])
def test_new_tensors_in_each_solve_need_no_trace(auto, traces, stops):
    decay, y0 = Decay().to(auto.device), auto.tensor([1.0, 2.0])
    for number in range(12):
        del traces[: len(traces) * (number < 9)]
        code = auto.leaf(torch.rand(2))
        ys = auto.solve(Conditioned(decay, 2 * code), y0, [0, 1], stops=stops).ys
        expected = (y0 * (-2 * code).exp()).detach().cpu()
        assert_near(ys[1], expected)
        assert_near(torch.autograd.grad(ys[1].sum(), code)[0], -2 * expected)
    assert not traces


def test_assignments_and_literals_need_no_trace_until_they_change(auto, traces):
    settings = {"rate": 3.0}

    def f(t, y):
        slope = torch.zeros_like(y)
        slope[:, 0], slope[:, 1] = settings["rate"], y[:, 0]
        return torch.relu_(slope) * y.new_tensor([1.0, 2.0]) * np.sqrt(4.0)

    for number, rate in enumerate([3.0] * 10 + [5.0] * 3):
        settings["rate"], before = rate, len(traces)
        assert_near(auto.solve(f, auto.tensor([[0.0, 0.0]]), [0, 1]).ys[1], [[2 * rate, 4 * rate]])
        assert number not in (8, 9) or len(traces) == before


def test_an_array_that_f_converts_is_read_in_each_solve(auto):
    rates = np.ones(600, dtype=np.float32)
    for number in range(9):
        rates[0] = 1 + (number > 6)
        ys = auto.solve(lambda t, y: -torch.from_numpy(rates)[:1].to(y) * y, auto.tensor([1.0]), [0, 1]).ys
        assert_near(ys[1], [math.exp(-rates[0])])


def test_an_index_on_the_host_is_read_in_each_solve(accelerated):
    table, k = accelerated.tensor([1.0, 2.0]), torch.tensor(0)
    for number in range(9):
        k.fill_(number > 6)
        assert_near(oa.solve(lambda t, y: table[k] + 0 * y, table[:1] * 0, [0, 1]).ys[1], [1 + int(k)])


@pytest.mark.parametrize("before", [3, 5, 12])
def test_a_further_switch_at_a_call_site_that_had_one(auto, before):
    onsets = [0.25]

    def f(t, y):
        return sum(torch.where(t > onset, 1.0, 0.0) for onset in onsets) + 0 * y

    for number in range(before + 3):
        onsets[1:] = [0.5] * (number >= before)
        assert_near(auto.solve(f, auto.tensor([0.0]), [0, 1]).ys[1], [0.75 + 0.5 * (number >= before)])


@pytest.mark.filterwarnings("ignore::odeadjoint.PerformanceWarning")
@pytest.mark.parametrize("before", [3, 4, 12])
@pytest.mark.parametrize("holder", ["number", "tensor", "iterator"])
def test_a_field_that_starts_to_read_its_position_gets_the_first(auto, holder, before):
    inputs, count, state = auto.tensor(range(20)), auto.tensor(0, torch.int64), {"reads": False, "inputs": None}

    def f(t, y):
        state["n"] += 1
        count.add_(1)
        if not state["reads"]:
            return 0 * y
        return 0 * y + (next(state["inputs"]) if state["inputs"] else inputs[(count if is_tensor else state["n"]) - 1])

    is_tensor = holder == "tensor"
    for number in range(before + 4):
        state.update(n=int(count.zero_()), reads=number >= before)
        state["inputs"] = iter(inputs) if holder == "iterator" and number >= before else None
        ys = auto.solve(f, auto.tensor([0.0]), [0, 1], method="euler", dt=0.1).ys
        assert abs(ys[1].item() - 4.5 * (number >= before)) < 1e-5


@pytest.mark.parametrize("kind", ["global", "backward"])
def test_a_hook_that_starts_to_log_sees_every_evaluation(auto, kind):
    layer, seen, y0 = nn.Linear(2, 2).to(auto.device), [], auto.leaf([1.0, 2.0])
    for _ in range(9):
        auto.solve(lambda t, y: layer(y), y0, [0, 1])
    register = nn.modules.module.register_module_forward_hook if kind == "global" else layer.register_full_backward_hook
    with register(lambda *x: seen.append(None)):
        solution = auto.solve(lambda t, y: layer(y), y0, [0, 1])
        solution.ys.sum().backward()
    assert solution.stats.engine == "eager" and len(seen) >= 6 * solution.stats.steps


def test_attention_runs_on_the_graph_engine(auto):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).to(auto.device, torch.float64)
    y0, weights = auto.leaf(torch.randn(4, 5, 8), torch.float64), [layer.linear1.weight]
    for _ in range(2):
        assert_like_eager(f := lambda t, y: layer(y), y0, [0, 0.2], weights, 1e-9, "auto", method="midpoint", dt=0.1)
    assert auto.solve(f, y0, [0, 0.2], method="midpoint", dt=0.1).stats.engine != "eager"


def test_a_fault_in_a_compiler_leaves_the_solve_to_another_engine(auto, monkeypatch):
    monkeypatch.setattr(eligibility, "plan", lambda *x: [][0])
    solution = [auto.solve(decay, auto.tensor([1.0]), [0, 1]) for _ in range(2)][1]
    assert_near(solution.ys[1], [1 / math.e])
    assert "its compiler fails with IndexError" in solution.stats.engine_reason


def test_a_new_network_behind_the_same_lambda_compiles_at_once(auto):
    scope = {}
    f = eval("lambda t, y: net(y)", scope)  # as in a script, where `net` is a global
    for width in (2, 3):
        scope["net"] = nn.Linear(width, width).to(auto.device)
        engines = [auto.solve(f, auto.tensor([1.0] * width), [0, 0.1]).stats.engine for _ in range(2)]
        assert engines[1] == "fused"


def test_a_new_number_needs_no_new_kernels(auto):
    with sources_built() as sources:
        for rate in (2.0, 2.0, *(3 + n / 8 for n in range(30))):
            solution = auto.solve(lambda t, y, rate=rate: -rate * y, auto.tensor([1.0]), [0, 1])
            assert_near(solution.ys[1], [math.exp(-rate)], 1e-3)
    assert len(sources) == 1


def test_a_call_site_builds_again_only_once_its_solves_have_paid_for_that(auto):
    layer = nn.Linear(2, 2).to(auto.device)
    model = nn.Sequential(layer)

    def f(t, y):
        return model(y)

    def engines(count, end=1):
        with torch.no_grad():
            return [auto.solve(f, auto.tensor([[1.0, 0]]), [0, end], dt=1 / 64).stats.engine for _ in range(count)]

    assert engines(2) == ["eager", "fused"]
    model.append(nn.Softsign())
    later = engines(80)
    assert set(later[:10]) == {"eager"} and later[-1] == "fused"


def test_a_convolution_runs_on_the_graph_engine(auto):
    net = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1)).to(auto.device, torch.float64)

    def f(t, y):
        return net(y) * (1 + t)

    y0 = auto.leaf(torch.randn(6, 8, 9, 9), torch.float64)
    for _ in range(2):
        assert_like_eager(f, y0, [0, 0.2, 0.5], list(net.parameters()), 1e-7, "auto")
    assert auto.solve(f, y0, [0, 0.2, 0.5]).stats.engine == "graph"


def test_the_graph_engine_on_a_cpu_with_each_adjoint(loops, adjoint):
    if adjoint == "direct":
        adjoint = oa.Checkpoint(refine=False)
    k, y0, t = loops.leaf(0.8), loops.leaf(torch.rand(40_000) + 1), [0, 0.4, 1]
    check_decay(loops.solve(lambda t, y: -k * y, y0, t, adjoint=adjoint), y0, t, k)


def test_the_graph_engine_on_a_cpu_with_broadcasts_slices_and_rows_of_their_own(loops):
    weight, scale = loops.leaf(torch.randn(50, 50) / 7, torch.float64), loops.leaf(torch.rand(40, 1), torch.float64)

    def f(t, y):
        return torch.cat([y[:, 1:] * scale, y[:, :1] * t[:, None]], 1).sort(1).values.tanh() @ weight - y * weight[0]

    y0 = loops.leaf(torch.randn(40, 50), torch.float64)
    assert_like_eager(f, y0, [0, 0.3, 1], [weight, scale], engine="graph", per_sample=True, dt=0.25)


def branching(t, y):
    return -y if y.sum() > 0 else y


def test_a_repeated_eager_solve_warns_once_with_the_line_and_the_rewrite(auto):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = [(auto.solve(branching, auto.tensor([1.0]), [0, 1]), len(caught))[1] for _ in range(20)]
        for _ in range(4):
            oa.solve(branching, auto.tensor([1.0]), [0, 1], engine="eager")
    assert counts[:3] == [0, 0, 1] and [x.category for x in caught] == [oa.PerformanceWarning]
    assert "(`return -y if y.sum() > 0 else y`). Use torch.where" in str(caught[0].message)


def test_a_field_that_is_mended_compiles_after_all(auto):
    mended = [False]

    def f(t, y):
        return -y if mended[0] or y.sum() > 0 else y

    with pytest.warns(oa.PerformanceWarning):
        for _ in range(8):
            auto.solve(f, auto.tensor([1.0]), [0, 0.1])
    mended[0] = True
    assert [auto.solve(f, auto.tensor([1.0]), [0, 0.1]).stats.engine for _ in range(8)][-1] == "fused"


def test_the_default_engine_reaches_the_drop_in_functions(monkeypatch):
    monkeypatch.setattr(default_engine, "_chosen", None)
    calls, y0, t = [], torch.ones(2), torch.tensor([0.0, 1.0])
    monkeypatch.setattr(selection, "FieldTrace", lambda *x, trace=selection.FieldTrace: calls.append(0) or trace(*x))
    oa.odeint(decay, y0, t)
    assert not calls
    oa.set_default_engine("fused")
    assert_near(oa.odeint(decay, y0, t)[1], [1 / math.e] * 2)
    assert calls and oa.solve(decay, y0, t).stats.engine == "fused"
    assert oa.solve(decay, y0, t, engine="eager").stats.engine == "eager"
    oa.set_default_engine(None)
    monkeypatch.setenv("ODEADJOINT_ENGINE", "eager")
    assert oa.solve(decay, y0, t).stats.engine_reason == 'engine="eager" was requested'
    monkeypatch.setenv("ODEADJOINT_ENGINE", "fsued")
    with pytest.raises(ValueError, match=r"unknown ODEADJOINT_ENGINE 'fsued'\. Did you mean 'fused'"):
        oa.odeint(decay, y0, t)
    with pytest.raises(ValueError, match="unknown engine 'fast'"):
        oa.set_default_engine("fast")


def test_a_small_problem_on_mps_runs_on_the_cpus_kernels(mps):
    k, y0, t = mps.leaf(0.8), mps.leaf(torch.rand(20) + 1), [0, 0.4, 1]
    for _ in range(7):
        solution = oa.solve(lambda t, y: -k * y, y0, t)
        check_decay(solution, y0, t, k)
    assert (solution.ys.device, solution.ys.dtype, solution.stats.engine) == (y0.device, torch.float32, "fused")
    assert "run on the CPU" in solution.stats.engine_reason


def test_a_network_with_a_table_on_mps(mps):
    net, table, y0 = Network().to(mps.device), mps.tensor([1.0, 0.5, 2.0]), mps.leaf(torch.randn(20, 3))

    def f(t, y):
        return net(t, y) * table[(2 * t).long()]

    assert_like_eager(f, y0, [0, 1], list(net.parameters()), 1e-3)
    assert all(x.device == y0.device for x in results(f, y0, [0, 1], list(net.parameters()), engine="fused"))


def test_a_large_problem_on_mps_stays_there(mps):
    net = nn.Linear(64, 64).to(mps.device)
    with torch.no_grad():
        stats = [oa.solve(lambda t, y: net(y), mps.tensor(torch.ones(4096, 64)), [0, 0.01]).stats for _ in range(2)]
    assert stats[1].engine == "eager" and "whole batches are faster" in stats[1].engine_reason
