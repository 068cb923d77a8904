"""Long training runs, and solves that are cut short."""

import gc
import inspect
import itertools
import math
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import Decay, Network, assert_near

import odeadjoint as oa
from odeadjoint.engines import selection
from odeadjoint.engines.fusion.executable import Executable
from odeadjoint.engines.undisturbed import undisturbed

PACKAGE = str(Path(oa.__file__).parent)


def held():
    """Python's objects, its other allocations, and the bytes of tensors on a GPU."""
    gc.collect()
    sys._clear_type_cache()  # it holds up to 4,096 attribute names, and takes thousands of steps to fill
    return len(gc.get_objects()), sys.getallocatedblocks(), torch.cuda.memory_allocated()


def test_a_thousand_training_steps_leak_nothing(rig):
    f, y0 = Decay().to(rig.device), rig.tensor([1.0, 2.0])
    optimizer = torch.optim.SGD(f.parameters(), lr=0.5)
    adjoints = ["checkpoint"] * 16 + ["interpolate", "backsolve", oa.Checkpoint(checkpoints=1)]
    adjoints = itertools.cycle([*adjoints, "direct" if rig.engine == "eager" else "checkpoint"])

    def train(steps):
        for step in steps:
            optimizer.zero_grad()
            end = 0.5 + step * 1e-5  # a new grid in each step, which no cache may keep for good
            ys = rig.solve(f, y0, [0, end], adjoint=next(adjoints), method="midpoint", dt=1).ys
            (ys[-1] - 0.625 * y0).square().mean().backward()
            optimizer.step()

    train(range(100))
    before = held()
    train(range(100, 1100))
    objects, blocks, gpu_bytes = (now - then for now, then in zip(held(), before, strict=True))
    assert objects < 100 and blocks < 900 and gpu_bytes <= 0  # one leak a step would be a thousand
    assert_near(f.k, 0.5 / 0.51099, 1e-3)  # the midpoint rule gives 0.625 when k t = 0.5


def is_plain_function_of_ours(code):
    """Not a generator: a context manager resumes one to clean up, and Python ignores errors while closing one."""
    return code.co_filename.startswith(PACKAGE) and not code.co_flags & inspect.CO_GENERATOR


def is_exit_of_a_torch_context(code):
    return code.co_name == "__exit__" and code.co_filename.startswith(str(Path(torch.__file__).parent))


class Interrupter:
    """Raises KeyboardInterrupt, as Ctrl-C would, on entering call number `at` of the functions that are `chosen`."""

    def __init__(self, at, chosen=is_plain_function_of_ours):
        self.at, self.calls, self.chosen = at, 0, chosen

    def __call__(self, frame, event, arg):
        if self.chosen(frame.f_code):
            self.calls += 1
            if self.calls == self.at:
                raise KeyboardInterrupt

    def run(self, work):
        previous = sys.gettrace()
        with torch.autograd.set_multithreading_enabled(False):  # so that the backward pass is traced too
            sys.settrace(self)
            try:
                work()
            finally:
                sys.settrace(previous)


@pytest.mark.parametrize("adjoint", ["checkpoint", "backsolve", "direct"])
@pytest.mark.parametrize("compiled", [False, True])
def test_ctrl_c_at_any_moment_leaves_the_next_solve_working(rig, adjoint, compiled):
    f, y0, seen = Decay().to(rig.device), rig.tensor([1.0]), []
    f.k.register_hook(seen.append)

    def step():
        return torch.autograd.grad(rig.solve(f, y0, [0, 0.1], adjoint=adjoint, rtol=1e-3).ys[-1], f.k)[0]

    def prepare():
        step() if compiled else oa.clear_graph_cache()

    if rig.engine == "eager" and not compiled:
        pytest.skip("the eager engine has nothing to compile")
    step(), step(), prepare()
    (counter := Interrupter(None)).run(step)
    for at in range(1, counter.calls * 9 // 10, counter.calls // (12 if compiled else 4)):
        prepare()
        with pytest.raises(KeyboardInterrupt):
            Interrupter(at).run(step)
        seen.clear()
        assert torch.is_grad_enabled()
        assert_near(step(), -0.1 * math.exp(-0.1))
        assert len(seen) == 1


def test_ctrl_c_that_skips_the_exit_of_a_context_leaves_no_mode_on():
    f, y0 = Decay(), torch.ones(1)

    def step():
        ys = oa.solve(f, y0, [0, 0.1], method="midpoint", dt=0.1, adjoint=oa.Checkpoint(checkpoints=1)).ys
        return torch.autograd.grad(ys[-1], f.k)[0]

    (counter := Interrupter(None, is_exit_of_a_torch_context)).run(step)
    assert counter.calls > 3
    for at in range(1, counter.calls + 1):
        with pytest.raises(KeyboardInterrupt):
            Interrupter(at, is_exit_of_a_torch_context).run(step)
        assert torch._C._len_torch_dispatch_stack() == 0
        assert_near(step(), -0.09)  # of 1 - k t + (k t)^2 / 2


@pytest.mark.parametrize("graph", ["cpu-graph"], indirect=True)
def test_an_exception_in_a_capture_leaves_no_side_stream_out(graph, monkeypatch):
    backend, run_call = selection.find_backend(graph.device), Executable._run_call

    def interrupted(*args):
        if backend.unjoined:
            raise KeyboardInterrupt
        run_call(*args)

    monkeypatch.setattr(Executable, "_run_call", interrupted)
    ys = graph.solve(Network(), torch.ones(4, 3), [0, 0.1], dt=0.1).ys
    with pytest.raises(KeyboardInterrupt):
        ys.sum().backward()
    assert not backend.unjoined


def test_ctrl_c_waits_for_the_end_of_a_capture(ctrl_c):
    handler, collecting = signal.getsignal(signal.SIGINT), []
    with pytest.raises(KeyboardInterrupt), undisturbed():
        ctrl_c()
        collecting.append(gc.isenabled())
    assert collecting == [False] and gc.isenabled()
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("when", ["first call", "later", "backward"])
def test_an_exception_from_f_leaves_the_next_solve_working(eager, adjoint, error, when):
    k, countdown = eager.leaf(1.0), iter([False] * 5 if when == "later" else [])

    def fail(*_):
        if next(countdown, True):
            raise error

    class Gate(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(fail)

    def faulty(t, y):
        return Gate.apply(-k * y) if when == "backward" else fail() or -k * y

    with pytest.raises(error):
        eager.solve(faulty, eager.tensor(1.0), [0, 0.1], adjoint=adjoint).ys[-1].backward()
    eager.solve(lambda t, y: -k * y, eager.tensor(1.0), [0, 0.1], adjoint=adjoint).ys[-1].backward()
    assert_near(k.grad, -0.1 * math.exp(-0.1))
