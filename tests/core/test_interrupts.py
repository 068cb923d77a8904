"""Solves that are cut short."""

import inspect
import math
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import emulated_mps
from support.helpers import Decay, Network, assert_near, decay

import odeadjoint as oa
from odeadjoint.compiler.batched import matmul, split_k
from odeadjoint.compiler.batched.executable import Executable
from odeadjoint.compiler.targets.stream_lock import StreamLock
from odeadjoint.core.interrupts import interrupts_deferred
from odeadjoint.plans import selection

PACKAGE = str(Path(oa.__file__).parent)


def is_plain_function_of_ours(code):
    """Not a generator: a context manager resumes one to clean up, and Python ignores errors while closing one."""
    return code.co_filename.startswith(PACKAGE) and not code.co_flags & inspect.CO_GENERATOR and not is_emulating()


def is_emulating():
    """The emulated device calls the audit's table of kernels. An exception from one of its kernels can be fatal."""
    frames = traceback.walk_stack(None) if emulated_mps.installed() else ()
    return any(frame.f_code is emulated_mps.kernel.__code__ for frame, _ in frames)


class Interrupter:
    """Calls `send` on entering call number `at` of the `chosen` functions. Without one, it raises on the spot."""

    def __init__(self, at, chosen=is_plain_function_of_ours, send=None):
        self.at, self.calls, self.chosen, self.send = at, 0, chosen, send

    def __call__(self, frame, event, arg):
        if self.chosen(frame.f_code):
            self.calls += 1
            if self.calls == self.at:
                if self.send is None:
                    raise KeyboardInterrupt
                self.send()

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

    for _ in range(4):  # after which a solve no longer gets shorter
        step()
    prepare()
    (counter := Interrupter(None)).run(step)
    for at in range(1, counter.calls * 9 // 10, counter.calls // (12 if compiled else 4)):
        prepare()
        with pytest.raises(KeyboardInterrupt):
            Interrupter(at).run(step)
        seen.clear()
        assert torch.is_grad_enabled()
        assert_near(step(), -0.1 * math.exp(-0.1))
        assert len(seen) == 1


@pytest.mark.parametrize("rig", ["cpu-graph", "cpu-blocks"], indirect=True)
@pytest.mark.slow
def test_no_exception_leaves_the_gpus_lock_held(rig, monkeypatch):
    """On a GPU the backward pass runs in another thread, which would wait for ever."""
    stream = mock.Mock(cuda_stream=0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 1, raising=False)
    lock, f = StreamLock(torch.device("cpu")), Decay()
    monkeypatch.setattr(selection.find_graphs(rig.device), "locked", lock.held)

    def step():
        return torch.autograd.grad(rig.solve(f, rig.tensor([1.0]), [0, 0.1], rtol=1e-3).ys[-1], f.k)[0]

    for _ in range(5):
        step()
    (counter := Interrupter(None)).run(step)
    for at in range(1, counter.calls):
        with suppress(KeyboardInterrupt):
            Interrupter(at).run(step)
        assert not lock._lock._is_owned()
        assert_near(step(), -0.1 * math.exp(-0.1))
    assert stream.wait_stream.called


@pytest.mark.parametrize("graph", ["cpu-graph"], indirect=True)
def test_an_exception_in_a_capture_leaves_no_side_stream_out(graph, monkeypatch):
    backend, run_call = selection.find_graphs(graph.device), Executable._run_call

    def interrupted(*args):
        if backend.unjoined:
            raise KeyboardInterrupt
        run_call(*args)

    monkeypatch.setattr(Executable, "_run_call", interrupted)
    for module in (matmul, split_k):  # only the library's products are set aside
        monkeypatch.setattr(module, "_MOST_WORK", 0)
    ys = graph.solve(Network(), torch.ones(4, 3), [0, 0.1], dt=0.1).ys
    with pytest.raises(KeyboardInterrupt):
        ys.sum().backward()
    assert not backend.unjoined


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


def is_edge_of_a_context(code):
    return code.co_name in ("__enter__", "__exit__")


def test_a_real_ctrl_c_at_the_edge_of_any_context_changes_nothing(ctrl_c):
    f, y0 = Decay(), torch.ones(1)
    f.k.register_hook(lambda grad: 2 * grad)

    def step():
        f.u = 1.0
        solution = oa.solve(f, y0, [0, 0.1], method="midpoint", dt=0.1, dense=True, engine="eager")
        f.u = 3.0  # the backward pass must undo this for a while
        return torch.autograd.grad(solution(torch.tensor(0.1, requires_grad=True)), f.k)[0]

    step()  # only the first one fills caches
    (counter := Interrupter(None, is_edge_of_a_context)).run(step)
    assert counter.calls > 50
    for at in range(1, counter.calls + 1):
        with pytest.raises(KeyboardInterrupt) as caught:  # held, as a notebook holds the last exception
            Interrupter(at, is_edge_of_a_context, ctrl_c).run(step)
        in_solve = any(entry.name == "solve" for entry in caught.traceback)
        assert f.u == (1.0 if in_solve else 3.0) and torch._C._len_torch_dispatch_stack() == 0
        assert_near(step(), 2 * -0.09)  # the slope of 1 - k t + (k t)^2 / 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_within_f_takes_effect_at_once(ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        oa.solve(lambda t, y: ctrl_c() or pytest.fail("f went on"), torch.ones(1), [0, 1])


@pytest.mark.parametrize("body", ["TryStep", "ReverseStep"])
@pytest.mark.unfused
def test_ctrl_c_stops_a_loop_within_a_step(rig, ctrl_c, body):
    if (rig.device, rig.engine) == ("cuda", "graph"):
        pytest.skip("a loop on the device stops between blocks")
    y0 = rig.leaf([1.0])

    def is_step(code):
        eagerly = "runge_kutta_step" if body == "TryStep" else "ReverseStep.__call__"
        return code.co_qualname in (eagerly, "HostLoop._iterate")

    def step():
        return rig.solve(decay, y0, [0, 1], dt=0.05).ys[-1]

    step().backward()
    work = step if body == "TryStep" else step().backward
    with pytest.raises(KeyboardInterrupt):
        (interrupter := Interrupter(5, is_step, ctrl_c)).run(work)
    assert interrupter.calls == 5


def test_a_second_ctrl_c_does_not_wait(ctrl_c):
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts_deferred():
        for count in (1, 2):
            ctrl_c()
            reached.append(count)
    assert reached == [1]


def test_an_applications_own_handler_is_left_in_charge(ctrl_c):
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append(1))
    ys = oa.solve(lambda t, y: ctrl_c() or -y, torch.ones(()), [0, 1]).ys
    assert_near(ys[-1], 1 / math.e)
    assert seen
