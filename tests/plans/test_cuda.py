"""NVIDIA GPUs: mostly what only a real one can show."""

import gc
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.helpers import Network, as_vector, assert_near, decay, run_python

import odeadjoint as oa
from odeadjoint.compiler.batched import matmul, split_k
from odeadjoint.compiler.batched.executable import Executable
from odeadjoint.compiler.targets import nvidia
from odeadjoint.plans import selection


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
    f, y0 = Network().cuda(), torch.randn(12, 3, device="cuda")

    def train(engine=engine):
        solution = oa.solve(f, y0, [0, 1, 2, 5], engine=engine, per_sample=per_sample)
        with torch.autograd.set_multithreading_enabled(False):
            solution.ys.sum().backward()
        return solution.stats

    train("eager"), train("eager"), train(engine)  # the first two estimate their errors
    stats, waits = count_waits(train)
    forward = int(torch.as_tensor(stats.steps + stats.rejected).max()) if engine == "eager" else 1
    forward += engine == "eager" and not per_sample  # the host keeps that clock, so it reads the first step's size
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
    backend = selection.find_graphs(y0.device)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Executable, "_run_call", interrupted)
        for module in (matmul, split_k):  # only the library's products are set aside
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
    selection.find_graphs(y0.device)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.cuda.CUDAGraph, "capture_begin", interrupted)
        oa.solve(decay, y0, [0, 1], engine="graph")
    assert torch.randn(4, device="cuda").isfinite().all()
    assert_near(oa.solve(decay, y0, [0, 1], engine="graph").ys[-1], y0 / math.e)


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["fused", "graph"])
def test_a_backward_pass_is_the_first_work_of_autograds_thread(engine):
    output = run_python(f"""
        import torch, odeadjoint as oa

        k = torch.tensor(1.0, device="cuda", requires_grad=True)
        ys = oa.solve(lambda t, y: -k * y, torch.ones(4, device="cuda"), [0, 1], per_sample=True, engine="{engine}").ys
        ys.backward(torch.ones_like(ys))
        print(k.grad.item())
    """)
    assert_near(float(output), -4 / math.e)


@pytest.mark.cuda
def test_a_card_newer_than_its_compiler_gets_both_engines():
    output = run_python("""
        import torch, odeadjoint as oa
        from odeadjoint.compiler.targets import nvrtc

        major, minor = torch.cuda.get_device_capability()
        older = [x for x in nvrtc.supported_architectures() if x < 10 * major + minor]
        nvrtc.supported_architectures = lambda: older
        assert nvrtc.target(torch.device("cuda", 0)).startswith("compute_")
        for engine in ("fused", "graph"):
            k = torch.tensor(1.0, device="cuda", requires_grad=True)
            ys = oa.solve(lambda t, y: -k * y, torch.ones(1, device="cuda"), [0, 1], per_sample=True, engine=engine).ys
            print(torch.autograd.grad(ys[-1].sum(), k)[0].item())
    """)
    assert_near([float(x) for x in output.split()], [-1 / math.e] * 2)


@pytest.mark.cuda
def test_threads_on_their_own_streams_capture_and_evict_at_once():
    def train(rate):
        with torch.cuda.stream(torch.cuda.Stream()):
            k, found = torch.full((), rate, device="cuda", requires_grad=True), []
            for rows in range(1, 9):
                engine, y0 = ("graph", "fused")[rows % 2], torch.ones(rows, rows, device="cuda")
                ys = oa.solve(lambda t, y: -k * y, y0, [0, 1], per_sample=True, engine=engine).ys
                found.append(torch.autograd.grad(ys[-1].mean(), k)[0].item())
                oa.clear_graph_cache()
            return found

    rates = [0.5, 1.0, 1.5, 2.0]
    with ThreadPoolExecutor(len(rates)) as pool:
        assert_near(list(pool.map(train, rates)), [[-math.exp(-rate)] * 8 for rate in rates])


@pytest.mark.parametrize(("card", "target"), [(90, "sm_90"), (87, "compute_86"), (121, "compute_90")])
def test_the_architecture_for_a_card(card, target):
    assert nvidia.choose_architecture(card, [75, 80, 86, 90]) == target


def test_a_card_older_than_its_compiler_is_refused():
    with pytest.raises(RuntimeError, match="no longer supports sm_70"):
        nvidia.choose_architecture(70, [75, 80])


@pytest.mark.cuda
def test_a_refusal_by_the_compiler_is_paid_for_once():
    output = run_python("""
        import torch, odeadjoint as oa
        from odeadjoint.compiler.targets import nvrtc

        asked = []
        nvrtc.supported_architectures = lambda: asked.append(None) or [9999]
        for rows in (1, 1, 1, 2, 2, 2):
            stats = oa.solve(lambda t, y: -y, torch.ones(rows, device="cuda"), [0, 1], per_sample=True).stats
        print(len(asked), stats.engine, "no longer supports" in stats.engine_reason)
    """)
    assert output == "1 eager True"
