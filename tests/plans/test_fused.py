"""The fused engine's driver, its tape, and its choice by "auto"."""

import math
import os
import signal
import threading

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.helpers import Network, assert_near, decay

import odeadjoint as oa
from odeadjoint.compiler.per_row import compiled
from odeadjoint.compiler.targets import cpu
from odeadjoint.core import openmp
from odeadjoint.sensitivity import memory
from odeadjoint.solvers import methods

UNCHECKED = oa.Checkpoint(refine=False)


def spring(t, y, frequency):
    return frequency[:, None] * torch.stack([y[:, 1], -y[:, 0]], dim=1)


def solve_springs(rig, frequency, end=1.0, **options):
    """Returns the solution, and checks it and its gradient against the closed form."""
    y0 = rig.leaf([[1.0, 0.0]] * len(frequency))
    t = rig.tensor([0, end / 3, end])
    solution = rig.solve(spring, y0, t, args=(frequency,), per_sample=True, rtol=1e-6, **options)
    exact = y0[:, 0] * torch.cos(frequency * t[:, None]) + y0[:, 1] * torch.sin(frequency * t[:, None])
    assert_near(solution.ys[..., 0], exact, 3e-4)
    for a, b in zip(
        *(torch.autograd.grad(x.sum(), [y0, frequency]) for x in (solution.ys[..., 0], exact)), strict=True
    ):
        assert_near(a, b, 3e-4)
    return solution


@pytest.fixture
def launches(monkeypatch):
    """The name, the rows and the tape of each launch."""
    seen, launch = [], compiled.BoundKernels.launch

    def noting(self, name, arguments, **results):
        seen.append((name, arguments.row_count, 0 if arguments.tape is None else arguments.tape.nbytes))
        launch(self, name, arguments, **results)

    monkeypatch.setattr(compiled.BoundKernels, "launch", noting)
    return seen


def test_a_tape_that_fills_is_recorded_again_and_longer_next_time(any_target, launches):
    oa.clear_graph_cache()
    frequency = any_target.leaf([1.0, 90.0, 3.0])
    assert solve_springs(any_target, frequency, adjoint=UNCHECKED).stats.steps[1] > 200
    solve_springs(any_target, frequency, adjoint=UNCHECKED)
    assert [x[0] for x in launches] == ["solve", "solve", "sweep", "solve", "sweep"]


def test_a_tape_beyond_the_budget_is_recorded_for_a_few_rows_at_a_time(any_target, launches, monkeypatch):
    monkeypatch.setattr(memory, "allowance", lambda device: 0)
    monkeypatch.setattr(memory, "tape_budget", lambda device: 5000)
    solve_springs(any_target, any_target.leaf(np.linspace(1, 9, 37)), adjoint=UNCHECKED)
    assert max(x[2] for x in launches) <= 5000
    assert sum(rows for name, rows, _ in launches if name == "sweep") == 37 < 10 * len(launches)


def test_a_bound_on_checkpoints_limits_the_tape(fused, launches):
    solve_springs(fused, fused.leaf(np.linspace(1, 60, 4000)), adjoint=oa.Checkpoint(checkpoints=8))
    assert max(x[2] for x in launches) <= 4 * 2**20 < sum(x[2] for x in launches if x[0] == "sweep")


def test_no_tape_is_kept_without_a_gradient(fused, launches):
    with torch.no_grad():
        ys = fused.solve(decay, fused.leaf([1.0, 2.0]), [0, 1], per_sample=True, adjoint="backsolve").ys
    assert_near(ys[-1], [1 / math.e, 2 / math.e])
    assert launches == [("solve", 2, 0)]


def test_one_oscillator_among_resting_rows_keeps_its_own_error_and_all_get_their_gradient(fused):
    y0, frequency = fused.tensor(np.zeros((4096, 2))), fused.leaf([20.0] * 4096)
    y0[0, 0] = 1
    solution = fused.solve(spring, y0.requires_grad_(), [0, 1], args=(frequency,), per_sample=True)
    solution.ys[-1, :, 0].sum().backward()
    assert_near(solution.ys[-1, 0], [math.cos(20), -math.sin(20)], 5e-5)
    assert_near(y0.grad, [[math.cos(20), math.sin(20)]] * 4096, 3e-4)
    assert solution.stats.steps[0] > 2 * solution.stats.steps[1] and "at rest" in solution.stats.gradient_note


def test_the_clock_does_not_drift(fused):
    ys = fused.solve(spring, fused.tensor([[1.0, 0]]), [0, 1000], args=(fused.tensor([1.0]),), rtol=1e-6).ys
    assert_near(ys[-1, 0], [math.cos(1000), -math.sin(1000)], 1.5e-4)


def van_der_pol(t, y):
    return torch.stack([y[:, 1], 2 * (1 - y[:, 0] ** 2) * y[:, 1] - y[:, 0]], dim=1)


def assert_same_steps(rig, dtype, **options):
    """The rows have steps, some of them rejected, whose errors are well above rounding."""
    y0 = rig.tensor([[2.0, 0], [0.5, 1]], dtype)
    ours, eager = (
        oa.solve(van_der_pol, y0, [0, 2, 3], per_sample=True, stops=[1], engine=x, **options)
        for x in ("fused", "eager")
    )
    assert ours.stats.steps.tolist() == eager.stats.steps.tolist()
    assert ours.stats.rejected.tolist() == eager.stats.rejected.tolist()
    assert_near(ours.ys, eager.ys, torch.finfo(dtype).eps ** 0.7)
    return ours.ys


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "method", [name for name in methods._METHODS if name not in ("verlet", "yoshida4", "kencarp4")]
)
def test_every_method_takes_the_steps_of_the_eager_engine(any_target, method, dtype):
    is_adaptive = bool(methods.named_method(method)._estimates)
    assert_same_steps(any_target, dtype, method=method, **{"rtol": 1e-3, "atol": 1e-3} if is_adaptive else {"dt": 0.07})


@pytest.mark.parametrize(
    "options",
    [
        {"method": "dopri8", "controller": oa.PID(p=0.3, i=0.4, d=0.1), "rtol": [[1e-6], [1e-9]]},
        {"method": oa.Tableau([[], [2 / 3]], [1 / 4, 3 / 4], order=2, error=[-3 / 4, 3 / 4]), "rtol": 1e-4},
    ],
    ids=["dopri8", "ralston"],
)
def test_steps_are_chosen_as_by_the_eager_engine(any_target, options):
    exact = solve_ivp(
        lambda t, y: van_der_pol(t, torch.tensor(y)[None])[0], (0, 3), [0.5, 1], t_eval=[2, 3], rtol=1e-11, atol=1e-12
    )
    assert_near(assert_same_steps(any_target, torch.float64, **options)[1:, 1], exact.y.T, 1e-4)


def test_a_block_of_threads_handles_failure_and_refinement(any_target):
    """Rows: one that moves, one at rest, one that is not finite."""
    width = 40
    matrix = any_target.leaf(torch.randn(width, width) / 3 - torch.eye(width))
    y0 = any_target.leaf(torch.randn(width) * torch.tensor([[1], [0], [math.nan]]))
    solution = any_target.solve(lambda t, y: y @ matrix, y0, [0, 1], per_sample=True, throw=False)
    exact = y0[:2] @ matrix.double().matrix_exp().float()
    assert solution.success.tolist() == [True, True, False]
    found, expected = (torch.autograd.grad(x.sum(), [y0, matrix]) for x in (solution.ys[-1, :2], exact))
    for a, b in zip(found, expected, strict=True):
        assert_near(a, b)
    assert "in place of" in solution.stats.gradient_note


def test_fixed_steps_fail_together(fused):
    k = fused.leaf(1.0)
    problem = (lambda t, y: k * y * y, fused.tensor([0.1, 1.0, 2.0]), [0, 2])
    with pytest.raises(oa.NotFinite, match=r"t=0\.[56]"):
        fused.solve(*problem, dt=0.05)
    solution = fused.solve(*problem, dt=0.05, throw=False)
    assert solution.status is oa.Status.NOT_FINITE and solution.ys.isnan().all()
    for create_graph in (True, False):
        assert torch.autograd.grad(solution.ys.nan_to_num().sum(), k, create_graph=create_graph)[0] == 0


def test_two_parameters_with_one_total_get_separate_gradients(fused):
    a, b = fused.leaf([0.5]), fused.leaf([[0.5]])
    for _ in range(3):
        a.grad = b.grad = None
        fused.solve(lambda t, y: -(a + b[0]) * y, fused.tensor([1, 1]), [0, 1], per_sample=True).ys[-1].sum().backward()
        a.grad.zero_()
        assert_near(b.grad, [[-2 / math.e]])


def test_nested_gradients_and_transforms_work_once_auto_fuses(fused):
    k, y0 = fused.leaf(0.5), fused.tensor([1.0, 2.0])
    t = fused.tensor([[0, 0], [0.2, 1], [1, 2]])

    def solve(k):
        return oa.solve(lambda t, y: -k * y, y0, t, per_sample=True, stops=[0.6])

    exact = y0 * torch.exp(-0.5 * t)
    solution = [solve(k) for _ in range(5)][-1]
    (first,) = torch.autograd.grad(solution.ys.sum(), k, create_graph=True)
    assert solution.stats.engine == "fused"
    assert_near(first, (-t * exact).sum())
    assert_near(torch.autograd.grad(first, k)[0], (t * t * exact).sum())
    assert_near(torch.func.jacrev(lambda k: solve(k).ys)(k.detach()), -t * exact)


def test_auto_fuses_what_repeats_or_is_long_and_says_why_not(fused):
    def engines(f, count=2, **options):
        stats = [oa.solve(f, fused.tensor([1.0, 2.0]), [0, 1], **options).stats for _ in range(count)]
        return [x.engine for x in stats], stats[-1].engine_reason

    oa.clear_graph_cache()
    assert engines(decay, per_sample=True)[0] == engines(decay, dt=0.5)[0] == engines(decay)[0] == ["eager", "fused"]
    assert engines(decay, 1, dt=1e-4, method="rk4")[0] == ["fused"]
    found, reason = engines(lambda t, y: y.lgamma(), 5, per_sample=True)
    assert found[1:] == ["graph"] * 4 and "not fused, because f uses lgamma" in reason


def test_the_number_of_threads_changes_no_bit():
    f, y0, found, before = Network(), torch.randn(300, 3), [], torch.get_num_threads()
    try:
        for threads, region in [(1, openmp.parallel_region), (3, openmp.parallel_region), (2, None)]:
            torch.set_num_threads(threads)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(openmp, "parallel_region", region)
                patch.setattr(cpu, "_WORK_PER_THREAD", 1)
                ys = oa.solve(f, y0, [0, 1], per_sample=True, engine="fused").ys
                (gradient,) = torch.autograd.grad(ys, f.net[0].weight, torch.ones_like(ys))
                found.append((ys, gradient))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(x[0], found[0][0]) for x in found)
    assert_near(found[1][1], found[0][1], 1e-6), assert_near(found[2][1], found[0][1], 1e-6)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_long_kernel_on_a_cpu():
    y0, finished = torch.ones(2**17), []
    oa.solve(decay, y0, [0, 1], dt=0.5, engine="fused")
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
        patch.setattr(oa.plans.fused, "_outcomes", lambda *_: finished.append(1))
        oa.solve(decay, y0, [0, 1], dt=2e-5, engine="fused")
    assert not finished


@pytest.mark.parametrize(
    ("f", "options", "engine", "reason"),
    [
        (decay, {"per_sample": True}, "fused", None),
        (decay, {}, "fused", None),
        (lambda t, y: y.lgamma(), {"dt": 0.5}, "graph", "f uses lgamma"),
        (decay, {"per_sample": True, "adjoint": "backsolve"}, "graph", "continuous adjoints"),
    ],
)
def test_the_audit_says_whether_a_field_fuses(f, options, engine, reason):
    report = oa.audit(f, torch.ones(2, 2), [0, 0.1], target="cuda", rtol=1e-3, **options)
    assert (report.engine, report.fuses) == (engine, reason is None)
    assert "Fuses: yes" in str(report) if reason is None else reason in report.to_dict()["not_fused_reason"]
