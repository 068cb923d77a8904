"""The fused engine with adaptive steps that all rows share, and so one error norm."""

import math
import os
import signal
import threading

import pytest
import torch
from support.helpers import Network, assert_like_eager, assert_near, results

import odeadjoint as oa
from odeadjoint.compiler.targets import cpu

AS_CHOSEN = {"rtol": 1e-6, "atol": 1e-6, "adjoint": oa.Checkpoint(refine=False)}


def test_it_takes_the_steps_of_the_eager_engine_whatever_the_batch_size(any_target):
    """Lanes and threads without a row repeat the last one, which is far the fastest here."""
    f = Network().to(any_target.device, torch.float64)
    for rows in (2, 17, 35):
        y0 = any_target.leaf(torch.cat([torch.randn(rows - 1, 3) / 100, torch.full((1, 3), 2.0)]), torch.float64)
        fused, eager = (oa.solve(f, y0, [0, 1, 3], engine=x, **AS_CHOSEN).stats for x in ("fused", "eager"))
        assert (fused.steps, fused.rejected) == (eager.steps, eager.rejected)
        assert_like_eager(f, y0, [0, 1, 3], list(f.parameters()), 1e-9, **AS_CHOSEN)


def test_a_thread_for_each_row_over_several_blocks(any_target):
    rates, y0 = (any_target.leaf(torch.rand(150, 1) + 0.5, torch.float64) for _ in range(2))
    ys, of_y0, of_rates = results(lambda t, y: -rates * y, y0, [0, 1], [rates], engine="fused", stops=[0.4])
    weights = torch.arange(300, dtype=torch.float64, device=y0.device).cos().view(2, 150, 1)
    assert_near(ys[1], y0 * (-rates).exp(), 1e-8)
    assert_near(of_y0, weights[0] + weights[1] * (-rates).exp(), 1e-8)
    assert_near(of_rates, -weights[1] * y0 * (-rates).exp(), 1e-7)


def test_one_row_that_fails_stops_all(any_target):
    y0 = any_target.tensor([[0.1]] * 20 + [[2.0]])
    with pytest.raises(oa.SolveError, match=r"t=0\.(5|49)"):
        any_target.solve(lambda t, y: y * y, y0, [0, 1])
    assert not any_target.solve(lambda t, y: y * y, y0, [0, 1], throw=False).success


def test_an_onset_that_rows_share_gets_its_gradient(any_target):
    onset, y0 = any_target.leaf(0.4, torch.float64), any_target.leaf(torch.rand(20, 300), torch.float64)
    ys = any_target.solve(lambda t, y: torch.where(t > onset, -y, 0), y0[:, :40], [0, 1]).ys
    assert_near(torch.autograd.grad(ys[1].sum(), onset)[0], y0[:, :40].sum() * math.exp(-0.6), 1e-6)


def test_a_tape_that_must_be_recorded_for_a_few_rows_at_a_time(fused):
    k, y0 = fused.leaf(30.0, torch.float64), fused.leaf(torch.randn(2000, 2), torch.float64)
    turn = fused.tensor([1, -1], torch.float64)
    ys = fused.solve(lambda t, y: k * turn * y.flip(1), y0, [0, 1], adjoint=oa.Checkpoint(checkpoints=2)).ys
    (of_k,) = torch.autograd.grad(ys[1, :, 0].sum(), k)
    assert_near(of_k, (y0[:, 1] * math.cos(30) - y0[:, 0] * math.sin(30)).sum(), 1e-6)


def test_the_result_does_not_depend_on_the_number_of_threads(monkeypatch):
    monkeypatch.setattr(cpu, "_WORK_PER_THREAD", 1)
    f, y0, before, found = Network(), torch.randn(100, 3, requires_grad=True), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(results(f, y0, [0, 2], list(f.parameters()), engine="fused"))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


@pytest.mark.slow
def test_ctrl_c_ends_a_long_solve(ctrl_c):
    def f(t, y):
        return 1e3 * torch.stack([y[:, 1], -y[:, 0]], 1)

    oa.solve(f, y0 := torch.ones(20_000, 2), [0, 1e-3], engine="fused")
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        oa.solve(f, y0, [0, 1e4], engine="fused", max_steps=10**9)
