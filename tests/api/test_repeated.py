"""A solve that repeats runs from a recording, and gives what an ordinary solve gives."""

import gc
import math
import queue
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support.helpers import Decay, Network, as_vector, assert_near, check_decay

import odeadjoint as oa
from odeadjoint.plans import recording, selection, stand_ins
from odeadjoint.sensitivity import memory


@pytest.fixture
def replays(monkeypatch):
    """Has one entry for each forward pass that came from a recording."""
    for table in selection.repeated_solves().values():
        table.clear()
    calls, forward = [], recording.Recording.forward
    monkeypatch.setattr(recording.Recording, "forward", lambda *x: calls.append(None) or forward(*x))
    return calls


@pytest.fixture(params=["solve", "prepare"])
def repeated(request, asynchronous, replays):
    """Makes a function of `(y0, t)` whose next call comes from a recording."""

    def make(f, y0, t, **options):
        options["engine"] = asynchronous.engine
        if request.param == "prepare":
            solve = oa.prepare(f, y0, t, **options)
        else:
            solve = lambda y0, t: oa.solve(f, y0, t, **options)  # noqa: E731
        replays.clear()
        assert any(solve(y0, t) and replays for _ in range(5))
        replays.clear()
        return solve

    return make


@pytest.fixture
def decaying(asynchronous, repeated):
    f, y0 = Decay().to(asynchronous.device), asynchronous.leaf([1.0, 2.0])
    return f, y0, repeated(f, y0, asynchronous.tensor([0, 1, 2]))


def test_each_call_has_its_own_state_times_weights_and_results(asynchronous, decaying, replays):
    f, _, solve = decaying
    found = []
    for t, k in [([0, 0.5, 2], 0.5), ([3, 2.5, 2], 0.7), ([1000, 1000, 1001], 1.5)]:
        f.k.data.fill_(k)
        solution = solve(y0 := asynchronous.leaf(torch.rand(2) + 0.5), asynchronous.tensor(t))
        (gradient,) = torch.autograd.grad(solution.ys.sum(), y0, retain_graph=True)
        check_decay(solution, y0, t, f.k)
        found.append((solution.ys.detach(), gradient, y0.detach(), np.exp(-k * (np.array(t) - t[0]))))
    for ys, gradient, y0, factors in found:
        assert_near(ys, factors[:, None] * y0.cpu().numpy())
        assert_near(gradient, [factors.sum()] * 2)
    assert len(replays) == 3


@pytest.mark.parametrize("tracked", [False, True])
def test_the_solution_is_that_of_an_ordinary_solve(asynchronous, repeated, replays, tracked):
    rig, per_sample = asynchronous, asynchronous.engine == "fused"
    f, y0, t = Network().to(rig.device), rig.tensor(torch.randn(4, 3)), [0, 0.4, 1, 3]
    with torch.set_grad_enabled(tracked):
        expected = rig.solve(f, y0, t, per_sample=per_sample)
        found = repeated(f, y0, t, per_sample=per_sample)(y0, t)
    assert replays and type(found) is oa.Solution and found.ys.requires_grad == tracked
    assert_near(found.ys, expected.ys, 1e-6)
    if tracked:
        for _ in range(2):  # the first gradients' errors are estimated
            torch.autograd.grad(rig.solve(f, y0, t, per_sample=per_sample).ys.sum(), list(f.parameters()))
        assert_near(
            *(as_vector(torch.autograd.grad(x.ys.sum(), list(f.parameters()))) for x in (found, expected)), 1e-5
        )
    for a, b in zip(
        *((x.ts, x.success, x.status, x.stats.steps, x.stats.rejected) for x in (found, expected)), strict=True
    ):
        assert type(a) is type(b) and torch.equal(torch.as_tensor(a), torch.as_tensor(b))
    assert abs(found.stats.f_evals - expected.stats.f_evals) <= 3  # calls that trace or check `f`
    assert abs(found.stats.backward_f_evals - expected.stats.backward_f_evals) <= 1


def test_calls_may_be_outstanding_together(asynchronous, decaying, replays):
    f, _, solve = decaying
    calls = [(asynchronous.leaf([1.0 + i, 1]), [0, 0.5, 1 + i / 2]) for i in range(3)]
    solutions = [solve(y0, asynchronous.tensor(t)) for y0, t in calls]
    for solution, call in zip(solutions, calls, strict=True):
        check_decay(solution, *call, f.k)
    assert len(replays) == 6  # each is displaced, and so runs once more before its backward pass


def test_a_displaced_solve_keeps_its_times_and_weights(asynchronous, replays):
    k, ends, solutions = asynchronous.leaf(0.5), [1.0, 0.6, 0.8], []

    def solve(end):
        return asynchronous.solve(lambda t, y: -k * y, asynchronous.tensor([1.0]), asynchronous.tensor([0, end])).ys[-1]

    for _ in range(7):
        solve(1.0).backward()
    replays.clear()
    for number, end in enumerate(ends):
        k.data.fill_(0.5 + number / 10)
        solutions.append(solve(end))
    assert len(replays) == 3
    for number in (1, 0, 2, 0):
        (gradient,) = torch.autograd.grad(solutions[number], k, retain_graph=True)
        assert_near(gradient, -ends[number] * math.exp(-(0.5 + number / 10) * ends[number]))


def test_a_large_solve_is_not_displaced(asynchronous, decaying, replays, monkeypatch):
    monkeypatch.setattr(recording, "_SMALL", 0)
    (f, y0, solve), t = decaying, asynchronous.tensor([0, 1, 2])
    for solution in [solve(y0, t), solve(y0, t)]:
        check_decay(solution, y0, [0, 1, 2], f.k)
    assert len(replays) == 1


@pytest.fixture
def layered(asynchronous, replays):
    """A layer, and a solve with it whose guard has come to compute nothing."""
    layer, y0, results = torch.nn.Linear(2, 2).to(asynchronous.device), asynchronous.leaf([1.0, 2.0]), []

    def solve(engine=asynchronous.engine):
        return oa.solve(lambda t, y: layer(y.contiguous()).tanh().reshape(y.shape) - y, y0, [0, 1], engine=engine).ys

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stand_ins.SkippingCallTrace, "spot_check", lambda self: results.append(None))
        for _ in range(9):
            solve().sum().backward()
    assert results
    return layer, y0, solve


def test_a_hook_that_starts_to_collect_activations_gets_real_ones(layered):
    (layer, y0, solve), seen = layered, []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    with pytest.raises(ValueError, match="side effect"):
        solve()
    assert_near(seen[0], (layer.weight @ y0 + layer.bias).detach().cpu())


def test_a_field_that_turns_to_another_tensor_halfway(asynchronous):
    rates, y0 = [], asynchronous.tensor([1.0])
    for number in range(10):
        rates[:] = [asynchronous.tensor(2.0)] * (number == 9)
        ys = asynchronous.solve(lambda t, y: -y * rates[0] if rates else (-y).clone(), y0, [0, 1]).ys
    assert_near(ys[1], [math.exp(-2)])


def test_a_log_that_no_snapshot_reaches_gets_real_values(asynchronous):
    log, y0 = queue.SimpleQueue(), asynchronous.tensor([1.0])
    for _ in range(9):
        asynchronous.solve(lambda t, y: (log.put(slope := -2 * y), slope)[1], y0, [0, 1])
    assert [log.get().item() for _ in range(log.qsize())][-2:] == [-2, -2]


def test_a_guard_that_computes_nothing_still_serves_a_nested_gradient(layered):
    layer, y0, solve = layered
    found, expected = (
        torch.autograd.grad(torch.autograd.grad(ys[-1].sum(), y0, create_graph=True)[0].sum(), layer.weight)[0]
        for ys in (solve(), solve("eager"))
    )
    assert_near(found, expected.cpu(), 1e-3)


def test_it_also_notices_a_write_that_no_version_count_shows(layered):
    layer, y0, solve = layered
    ys = solve()
    layer.weight.data.mul_(2)
    with pytest.raises(oa.FieldChanged, match="no longer returns"):
        torch.autograd.grad(ys.sum(), y0, create_graph=True)


def test_a_longer_solve_is_right_and_is_recorded_in_turn(asynchronous, repeated, replays):
    k, y0, t = asynchronous.leaf(1.0), asynchronous.tensor([1.0, 0.0]), asynchronous.tensor([0, 10])
    solve = repeated(lambda t, y: k * torch.stack([y[1], -y[0]]), y0, t / 20)
    for _ in range(9):
        replays.clear()
        assert_near(torch.autograd.grad(solve(y0, t).ys[-1, 0], k)[0], -10 * math.sin(10), 1e-3)
    assert replays


@pytest.mark.parametrize(
    ("y0", "t", "error"),
    [([math.nan, 1], [0, 1, 2], oa.NotFinite), ([1, 1], [0, 2, 1], ValueError), ([1, 1], [0, 1, math.inf], ValueError)],
)
def test_a_failure_raises_as_ever(asynchronous, decaying, replays, y0, t, error):
    with pytest.raises(error):
        decaying[2](asynchronous.leaf(y0), asynchronous.tensor(t))
    assert replays


def test_a_small_state_gets_its_own_atol(asynchronous, decaying, replays):
    solution = decaying[2](asynchronous.leaf([1e-12, 2e-12]), asynchronous.tensor([0, 1, 8]))
    assert_near(solution.ys[:2] * 1e12, [[1, 2], [1 / math.e, 2 / math.e]])
    assert replays


def test_late_times_still_warn(asynchronous, repeated):
    y0, t = asynchronous.tensor([1.0]), asynchronous.tensor([0, 3], torch.float64)
    solve = repeated(lambda t, y: t.cos() + 0 * y, y0, t)
    with pytest.warns(oa.AccuracyWarning, match="f reads t"):
        solve(y0, t + 1e5)


def test_steps_are_refined_for_a_state_at_rest(asynchronous, decaying, replays):
    (y0, t), solve = (asynchronous.leaf([0.0, 0.0]), asynchronous.tensor([0, 0, 8])), decaying[2]
    solution = solve(y0, t)
    t.fill_(0)
    assert_near(torch.autograd.grad(solution.ys[-1].sum(), y0)[0] * math.exp(8), [1, 1], 1e-2)
    assert replays and "at rest" in solution.stats.gradient_note


def test_a_weight_that_falls_to_zero_brings_an_estimate_forward(asynchronous, repeated, replays):
    k, y0, t = asynchronous.leaf([1.0, 1.0]), asynchronous.tensor([1.0]), [0, 1]
    solve = repeated(lambda t, y: k[0] + k[1] * (8 * y).sin().square(), y0, t)
    for _ in range(3):
        torch.autograd.grad((solution := solve(y0, t)).ys[-1], k)
    assert solution.stats.gradient_error is None
    k.data[1] = 0
    (solution := solve(y0, t)).ys[-1].backward()
    assert replays and "in place of" in solution.stats.gradient_note
    assert_near(k.grad, [1, 0.5 - (math.sin(32) - math.sin(16)) / 32])


def test_nested_and_batched_gradients(asynchronous, decaying, replays):
    (f, y0, solve), t = decaying, asynchronous.tensor([0, 1, 2])
    ys = solve(y0, t).ys
    (first,) = torch.autograd.grad(ys[-1, 0], f.k, create_graph=True)
    assert_near(torch.autograd.grad(first, f.k, retain_graph=True)[0], 4 * math.exp(-2))
    (rows,) = torch.autograd.grad(ys[:, 0], y0, torch.eye(3, device=y0.device), is_grads_batched=True)
    assert_near(rows[:, 0], np.exp([0, -1, -2]))
    assert replays


def test_a_write_to_a_weight_before_the_backward_pass_raises(asynchronous, decaying):
    f, y0, solve = decaying
    ys = solve(y0, asynchronous.tensor([0, 1, 2])).ys
    with torch.no_grad():
        f.k.add_(1)
    with pytest.raises(oa.FieldChanged, match="`k`"):
        ys.sum().backward()


def test_solve_notices_that_f_has_changed(asynchronous, replays):
    settings, y0 = {"rate": 1.0, "k": asynchronous.leaf(1.0)}, asynchronous.leaf([1.0])
    for change in ({}, {"rate": 2.0}, {"k": asynchronous.leaf(0.5)}):
        settings.update(change)
        for _ in range(40):  # each change makes it wait longer
            replays.clear()
            solution = asynchronous.solve(lambda t, y: -settings["rate"] * settings["k"] * y, y0, [0, 1])
            end = math.exp(-settings["rate"] * settings["k"].item())
            assert_near(torch.autograd.grad(solution.ys[-1], settings["k"])[0], -settings["rate"] * end)
        assert replays


def test_an_f_that_turns_random_draws_what_the_eager_engine_would(asynchronous, replays):
    oa.clear_graph_cache()  # or the call site has spent its one compile on another engine
    layer, y0 = torch.nn.Dropout().eval(), asynchronous.tensor([1.0] * 64)
    keep = torch.clone if asynchronous.engine == "fused" else lambda y: y + 0 * y.erfinv().isnan()  # which has no rule

    def solve(engine):
        torch.manual_seed(0)
        return oa.solve(lambda t, y: -layer(keep(y)), y0, [0, 1], engine=engine).ys

    for _ in range(8):
        solve("auto")
    replays.clear(), layer.train()
    assert torch.equal(solve("auto"), solve("eager")) and replays


def test_an_f_that_keeps_changing_is_not_recorded_again_and_again(asynchronous, replays):
    settings, y0 = {"rate": 1.0}, asynchronous.tensor([1.0])
    for step in range(40):
        settings["rate"] = 1.0 + step // 4 % 2
        ys = asynchronous.solve(lambda t, y: -settings["rate"] * y, y0, [0, 1]).ys
        assert_near(ys[-1], [math.exp(-settings["rate"])])
    assert len(replays) <= 4


def test_two_modules_of_one_class_each_get_a_recording(asynchronous, replays):
    blocks, y0 = [Decay().to(asynchronous.device) for _ in range(2)], asynchronous.leaf([1.0])
    blocks[1].k.data.fill_(2.0)
    for _ in range(6):
        replays.clear()
        for block in blocks:
            check_decay(asynchronous.solve(lambda t, y: block(t, y), y0, [0, 1]), y0, [0, 1], block.k)  # noqa: B023
    assert len(replays) == 2


def test_threads_share_a_recording(asynchronous, decaying):
    if asynchronous.device == "cpu":
        pytest.skip("the stand-ins run one kernel at a time")
    (f, _, solve), passed = decaying, []

    def work(size):
        for _ in range(50):
            y0 = asynchronous.leaf([size, 1.0])
            check_decay(solve(y0, asynchronous.tensor([0, 1, size])), y0, [0, 1, size], f.k)
        passed.append(size)

    threads = [threading.Thread(target=work, args=(size,)) for size in (1.5, 2.0, 2.5)]
    [x.start() for x in threads], [x.join() for x in threads]
    assert len(passed) == 3


@pytest.mark.parametrize("throw", [True, False])
def test_recordings_keep_to_a_budget_and_go_with_their_plan(asynchronous, monkeypatch, throw):
    f, y0, options = Decay().to(asynchronous.device), asynchronous.leaf([1.0]), {"engine": asynchronous.engine}
    gc.collect()
    gc.disable()
    try:
        before, plan = len(recording._alive), oa.prepare(f, y0, [0, 1], throw=throw, **options)
        assert len(recording._alive) == before + 1
        del plan
        monkeypatch.setattr(memory, "recording_budget", lambda device: 0)
        check_decay(oa.prepare(f, y0, [0, 1], throw=throw, **options)(y0, [0, 1]), y0, [0, 1], f.k)
        assert len(recording._alive) == before
    finally:
        gc.enable()


def test_each_setback_doubles_the_wait_and_a_long_run_ends_it():
    slot, made = recording.RecordingSlot(), []

    def served(keys):
        return "".join(
            "x" if not slot.is_paused() and slot.lease(key, lambda: made.append(None) or Mock()) else "."
            for key in keys
        )

    assert served("aababbb") == "xx.x.xx" and len(made) == 2
    slot.pause()
    assert served("b" * 71) == "." * 7 + "x" * 64
    slot.pause()
    assert served("bb") == ".x"
