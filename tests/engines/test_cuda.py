"""What only a real GPU can show."""

import gc
import math
import warnings

import pytest
import torch
from support.helpers import Network, as_vector, assert_near, decay

import odeadjoint as oa
from odeadjoint.engines import selection
from odeadjoint.engines.fusion import products, splitting
from odeadjoint.engines.fusion.executable import Executable


def count_waits(work):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return result, sum("synchronizing" in str(x.message) for x in caught)


@pytest.mark.cuda
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("engine", ["eager", "graph", "fused"])
def test_waits_for_the_device(engine, per_sample):
    f, y0 = Network().cuda(), torch.randn(16, 3, device="cuda")

    def train():
        solution = oa.solve(f, y0, [0, 1, 2, 5], engine=engine, per_sample=per_sample)
        with torch.autograd.set_multithreading_enabled(False):
            solution.ys.sum().backward()
        return solution.stats

    train()
    stats, waits = count_waits(train)
    forward = int(torch.as_tensor(stats.steps + stats.rejected).max()) if engine == "eager" else 1
    assert 0 < waits <= forward + 1


@pytest.mark.cuda
def test_a_field_that_cannot_be_captured_leaves_cuda_usable():
    def f(t, y):
        return -y + 0 * torch.linalg.matrix_exp(y.expand(3, 2, 2)).sum()

    y0 = torch.ones(2, 2, device="cuda")
    for _ in range(3):
        solution = oa.solve(f, y0, [0, 1])
    assert "cannot be captured" in solution.stats.engine_reason
    assert_near(solution.ys[-1], y0 / math.e)
    assert torch.randn(4, device="cuda").isfinite().all()
    assert_near(oa.solve(decay, y0, [0, 1], engine="graph").ys[-1], y0 / math.e)


@pytest.mark.cuda
def test_graphs_survive_other_streams_evictions_and_an_emptied_allocator():
    f, y0 = Network(64).cuda(), torch.randn(512, 64, device="cuda")

    def gradient(engine, rows=512):
        return as_vector(
            torch.autograd.grad(oa.solve(f, y0[:rows], [0, 1], engine=engine).ys.sum(), list(f.parameters()))
        )

    expected = gradient("eager")
    for rows in range(1, 10):
        gradient("graph", rows)
        gc.collect()
        torch.cuda.empty_cache()
        assert_near(gradient("graph"), expected)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_near(gradient("graph"), expected)


@pytest.mark.cuda
def test_a_change_of_matmul_precision_is_seen():
    f, y0 = Network(64).cuda(), torch.randn(512, 64, device="cuda")
    expected = oa.solve(f, y0, [0, 1], engine="eager", dt=0.25).ys
    torch.set_float32_matmul_precision("high")
    try:
        oa.solve(f, y0, [0, 1], engine="graph", dt=0.25)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_near(oa.solve(f, y0, [0, 1], engine="graph", dt=0.25).ys, expected, 2e-6)


@pytest.mark.cuda
def test_an_exception_on_a_side_stream_of_a_capture_leaves_cuda_usable(monkeypatch):
    f, y0, run_call = Network().cuda(), torch.randn(4, 3, device="cuda"), Executable._run_call

    def gradient(engine):
        return as_vector(torch.autograd.grad(oa.solve(f, y0, [0, 1], engine=engine).ys.sum(), list(f.parameters())))

    def interrupted(*args):
        run_call(*args)
        if torch.cuda.current_stream() in backend._sides and torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt

    oa.clear_graph_cache()
    backend = selection.find_backend(y0.device)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Executable, "_run_call", interrupted)
        for module in (products, splitting):  # only the library's products are set aside
            patch.setattr(module, "_MOST_WORK", 0)
        gradient("graph")
    assert torch.randn(4, device="cuda").isfinite().all()
    assert_near(gradient("graph"), gradient("eager"))


@pytest.mark.cuda
def test_ctrl_c_just_as_a_capture_begins_leaves_cuda_usable(monkeypatch, ctrl_c):
    y0, begin = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph.capture_begin

    def interrupted(*args, **options):
        begin(*args, **options)
        ctrl_c()

    oa.clear_graph_cache()
    selection.find_backend(y0.device)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.cuda.CUDAGraph, "capture_begin", interrupted)
        oa.solve(decay, y0, [0, 1], engine="graph")
    assert torch.randn(4, device="cuda").isfinite().all()
    assert_near(oa.solve(decay, y0, [0, 1], engine="graph").ys[-1], y0 / math.e)
