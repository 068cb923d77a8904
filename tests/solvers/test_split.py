"""`Split` and the IMEX method `kencarp4`."""

import functools
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from conftest import make_rig, on
from scipy.integrate import solve_ivp
from support.helpers import assert_near, loss_of, slow
from torch import nn

import odeadjoint as oa
from benchmarks.kuramoto_workload import Kuramoto
from odeadjoint.compiler.tracing.state_jacobian import StateJacobian
from odeadjoint.core.field_views import SecondField
from odeadjoint.solvers.methods import named_method
from odeadjoint.solvers.steppers import kencarp

DOUBLE = torch.float64
TIGHT = {"method": "kencarp4", "rtol": 1e-6, "atol": 1e-6}
USUAL = {"method": "kencarp4", "rtol": 1e-4, "atol": 1e-4}
TIMES = [0.0, 0.13, 0.5, 1.0]


@pytest.fixture(params=on("cpu-eager", "cuda-graph") + on("cpu-loops", slow=True))
def batched(request, monkeypatch):
    return make_rig(request.param, monkeypatch)


def double(values, grad=False):
    return torch.tensor(values, dtype=DOUBLE, requires_grad=grad)


def assert_same_with_gradients(found, expected, inputs, tolerance=5e-5):
    assert_near(found, expected, tolerance)
    for a, b in zip(*(torch.autograd.grad(loss_of(x), inputs) for x in (found, expected)), strict=True):
        assert_near(a, b, 10 * tolerance)


class Linear:
    """`y' = (p[0] A + p[1] B) y`, where `A` is stiff and does not commute with `B`."""

    def __init__(self, rig=None, dtype=DOUBLE):
        make = functools.partial(rig.tensor, dtype=dtype) if rig else double
        self.a, self.b = make([[-1.0, 0.5], [40.0, -60.0]]), make([[0.3, -1.0], [1.0, 0.0]])
        self.p, self.y0 = make([1.0, 1.5], grad=True), make([1.0, 0.5], grad=True)
        self.inputs, self.f = (self.p, self.y0), self.field(self.p)

    def field(self, p):
        return oa.Split(stiff=lambda t, y: p[0] * y @ self.a.T, nonstiff=lambda t, y: p[1] * y @ self.b.T)

    def flow(self, y, time, p=None):
        p = self.p if p is None else p
        return y @ torch.linalg.matrix_exp((p[0] * self.a + p[1] * self.b) * time).T

    def exact(self, times=TIMES, p=None):
        return torch.stack([self.flow(self.y0, t - times[0], p) for t in times])


def laplacian(roll, u):
    return (roll(u, 1, -1) - 2 * u + roll(u, -1, -1)) * u.shape[-1] ** 2


DIFFUSION = {
    "linear": lambda roll, t, u: laplacian(roll, u),
    "varying": lambda roll, t, u: laplacian(roll, u) * (1 + 4 * t),
    "nonlinear": lambda roll, t, u: laplacian(roll, u + u**3),
}


def fisher(kind, p, roll=torch.roll):
    """The terms of a reaction-diffusion equation on a ring."""
    return {"stiff": lambda t, u: p[0] * DIFFUSION[kind](roll, t, u), "nonstiff": lambda t, u: p[1] * u * (1 - u) - t}


def profile(points):
    return 0.5 + 0.4 * np.sin(2 * np.pi * np.arange(points) / points)


@functools.cache
def fisher_by_scipy(kind, points):
    """The solution for `p = (0.05, 2)`, and the gradient of `loss_of` it by central differences."""

    def solution(p):
        stiff, nonstiff = fisher(kind, p, np.roll).values()
        options = {"method": "LSODA", "t_eval": TIMES, "rtol": 1e-12, "atol": 1e-12}
        return solve_ivp(lambda t, u: stiff(t, u) + nonstiff(t, u), (0, 1), profile(points), **options).y.T

    p = np.array([0.05, 2.0])
    changes = [float(loss_of(torch.tensor(solution(p + h) - solution(p - h)))) for h in 1e-5 * np.eye(2)]
    return solution(p), np.array(changes) / 2e-5


def square(rows):
    matrix = np.zeros((6, 6))
    for stage, row in enumerate(rows):
        matrix[stage, :stage] = row
    return matrix


def test_the_order_conditions_hold_for_every_mix_of_the_two_halves():
    halves = square(kencarp.EXPLICIT), square(kencarp.IMPLICIT) + np.diag([0] + [kencarp.DIAGONAL] * 5)
    tableau = named_method("kencarp4")
    c = np.array(tableau.c)
    for a, b in itertools.product(halves, repeat=2):
        assert np.abs(a.sum(axis=1) - c).max() < 1e-15
        up_to_three = np.array([c**0, 2 * c, 3 * c**2, 6 * a @ c])
        fourth = np.array([4 * c**3, 8 * c * (a @ c), 12 * a @ c**2, 24 * a @ b @ c])
        assert np.abs(np.vstack([up_to_three, fourth]) @ tableau.b - 1).max() < 1e-14
        assert np.abs(up_to_three @ kencarp.EMBEDDED - 1).max() < 1e-14
        weights = sum(np.array(x) * 0.3**m * 0.7 ** (3 - m) for m, x in enumerate(tableau._control_points, start=1))
        assert np.abs(up_to_three @ weights - 0.3 ** np.array([1, 2, 3, 3])).max() < 1e-13


def test_fixed_steps_show_order_four(batched):
    f = oa.Split(stiff=lambda t, y: t - y.flip(0) * y, nonstiff=lambda t, y: y.flip(0).sin() * (2 * t).cos())
    options = {"method": "DOP853", "rtol": 1e-13, "atol": 1e-13}
    exact = solve_ivp(lambda t, y: f(double(t), double(y)).numpy(), (0, 2), [1.0, 0.3], **options).y[:, -1]
    y0, options = batched.tensor([1.0, 0.3], DOUBLE), {"method": "kencarp4", "rtol": 1e-12, "atol": 1e-12}
    ends = [batched.solve(f, y0, [0, 2], dt=2 / n, **options).ys[-1].cpu().numpy() for n in (16, 32, 64)]
    orders = -np.diff(np.log2([np.linalg.norm(x - exact) for x in ends]))
    assert (np.abs(orders - 4) < 0.15).all()


def test_a_linear_system_with_each_adjoint(batched, adjoint):
    if adjoint == "direct" and batched.engine == "graph":
        batched.engine = "auto"
    system = Linear(batched)
    found = batched.solve(system.f, system.y0, TIMES, adjoint=adjoint, **USUAL)
    assert_same_with_gradients(found.ys, system.exact(), system.inputs)


@pytest.mark.unfused
def test_float32_with_default_tolerances(rig):
    system, wide = Linear(rig, torch.float32), Linear()
    ys = rig.solve(system.f, system.y0, TIMES, method="kencarp4").ys
    assert_near(ys, wide.exact(), 1e-4)
    assert_near(
        torch.autograd.grad(loss_of(ys), system.p)[0], torch.autograd.grad(loss_of(wide.exact()), wide.p)[0], 1e-3
    )


def test_long_fixed_steps_from_a_rough_start_in_float32(batched):
    wave = (2 * torch.pi * torch.arange(256) / 256).sin()
    f = oa.Split(stiff=lambda t, u: 0.1 * laplacian(torch.roll, u), nonstiff=lambda t, u: 2 * u)
    y0 = batched.tensor(1 + wave + 0.3 * (-1) ** torch.arange(256))
    rate = 0.1 * (512 * math.sin(math.pi / 256)) ** 2
    found = batched.solve(f, y0, [0, 0.2], method="kencarp4", dt=0.02).ys[-1]
    assert_near(found, math.exp(0.4) * (1 + math.exp(-0.2 * rate) * wave), 1e-5)


@pytest.mark.parametrize("kind", DIFFUSION)
def test_reaction_and_diffusion_agree_with_scipy(batched, kind):
    p, (values, gradient) = batched.leaf([0.05, 2.0], DOUBLE), fisher_by_scipy(kind, 24)
    solution = batched.solve(oa.Split(**fisher(kind, p)), batched.tensor(profile(24), DOUBLE), TIMES, **TIGHT)
    assert_near(solution.ys, values, 2e-6)
    assert_near(torch.autograd.grad(loss_of(solution.ys), p)[0], gradient, 1e-4)
    assert solution.stats.steps < 100


@pytest.mark.slow
@pytest.mark.parametrize("points", [256, 300])
def test_wide_rows(batched, points):
    p, (values, gradient) = batched.leaf([0.05, 2.0], DOUBLE), fisher_by_scipy("linear", points)
    call = functools.partial(oa.solve, oa.Split(**fisher("linear", p)), batched.tensor(profile(points), DOUBLE), TIMES)
    if points > 256 and batched.engine == "graph":
        with pytest.raises(ValueError, match="over 256 numbers"):
            call(engine="graph", **TIGHT)
        return
    ys = call(engine=batched.engine, **TIGHT).ys
    assert_near(ys, values, 2e-6)
    assert_near(torch.autograd.grad(loss_of(ys), p)[0], gradient, 1e-4)


@pytest.mark.slow
def test_the_whole_loop_on_the_device_with_rows_apart(graph):
    p, (values, gradient) = graph.leaf([[0.05, 0.01], [2.0, 1.0]], DOUBLE), fisher_by_scipy("linear", 24)
    stiff, nonstiff = fisher("linear", p[:, :, None]).values()
    f, y0 = oa.Split(stiff=stiff, nonstiff=lambda t, u: nonstiff(t[:, None], u)), np.tile(profile(24), (2, 1))
    solution = graph.solve(f, graph.tensor(y0, DOUBLE), TIMES, per_sample=True, **TIGHT)
    assert_near(solution.ys[:, 0], values, 2e-6)
    assert_near(torch.autograd.grad(loss_of(solution.ys[:, 0]), p)[0], np.stack([gradient, np.zeros(2)], axis=1), 1e-4)
    assert solution.stats.engine_reason == 'engine="graph" was requested'


@pytest.mark.slow
def test_kuramoto_sivashinsky(batched):
    work = Kuramoto(duration=2.0, outputs=5)
    p, y0 = batched.leaf(work.coefficients, DOUBLE), batched.leaf(work.y0, DOUBLE)
    f = oa.Split(stiff=lambda t, u: work.stiff(torch.roll, u, p), nonstiff=lambda t, u: work.nonstiff(torch.roll, u, p))
    gradients = torch.autograd.grad(batched.solve(f, y0, work.times, **TIGHT).ys.square().mean(), [p, y0])
    assert_near(torch.cat(gradients), work.reference(), 1e-6)


@pytest.mark.parametrize("kind", ["linear", "nonlinear"])
def test_the_gradient_is_that_of_the_steps(batched, kind):
    def loss(p, y0):
        options = {"method": "kencarp4", "dt": 0.05, "rtol": 1e-11, "atol": 1e-11}
        return loss_of(batched.solve(oa.Split(**fisher(kind, p)), y0, [0, 0.07, 0.2], **options).ys)

    inputs = batched.leaf([0.02, 2.0], DOUBLE), batched.leaf(profile(18), DOUBLE)
    directions = [1e-6 * torch.randn_like(x) for x in inputs]
    found = sum((x * d).sum() for x, d in zip(torch.autograd.grad(loss(*inputs), inputs), directions, strict=True))
    moved = [loss(*(x + sign * d for x, d in zip(inputs, directions, strict=True))) for sign in (1, -1)]
    assert_near(found, (moved[0] - moved[1]) / 2, 1e-7)


@pytest.mark.parametrize("forced_term", ["stiff", "nonstiff"])
def test_dense_output_follows_a_very_stiff_component(forced_term):
    """Prothero and Robinson's problem, on which the steps' ends are far more accurate than their insides."""
    terms = {"stiff": lambda t, y: -1e4 * y, "nonstiff": lambda t, y: 0 * y + t.cos()}
    plain = terms[forced_term]
    terms[forced_term] = lambda t, y: plain(t, y) + 1e4 * t.sin()
    times = torch.linspace(0, 0.5, 400, dtype=DOUBLE)
    solution = oa.solve(oa.Split(**terms), double([0.0]), [0, 0.5], method="kencarp4", rtol=1e-3, atol=1e-3, dense=True)
    assert (solution(times)[:, 0] - times.sin()).abs().max() < 3e-4


@pytest.mark.parametrize("stiff_share", [0.0, 0.5, 1.0])
def test_errors_are_about_as_large_as_the_tolerance(stiff_share):
    def turn(share, t, y):
        return share * torch.stack([y[1], -y[0]])

    f = oa.Split(stiff=functools.partial(turn, stiff_share), nonstiff=functools.partial(turn, 1 - stiff_share))
    times = torch.linspace(0, 6, 50, dtype=DOUBLE)
    assert (oa.solve(f, double([0.0, 1.0]), times, **USUAL).ys[:, 0] - times.sin()).abs().max() < 5 * USUAL["atol"]


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or original(*args))
    return calls


@pytest.mark.parametrize("engine", ["eager", slow("graph")])
def test_a_linear_term_is_factorised_once_for_each_step_size(engine, monkeypatch):
    p, options = double([0.05, 2.0], grad=True), {"adjoint": oa.Checkpoint(refine=False), "engine": engine, **TIGHT}
    solve = functools.partial(oa.solve, oa.Split(**fisher("linear", p)), double(profile(24)), TIMES, **options)

    def counts(**further):
        solve(**further).ys.sum().backward()  # which compiles
        inverses = counted(monkeypatch, torch.linalg, "inv_ex")
        jacobians = counted(
            monkeypatch, *((SecondField, "jacobian") if engine == "eager" else (StateJacobian, "__call__"))
        )
        (solution := solve(**further)).ys.sum().backward()
        return solution.stats.steps, len(inverses), len(jacobians)

    passes = 2 if engine == "eager" else 1
    assert counts(dt=1 / 32) == (32, 2, passes)
    steps, inverses, jacobians = counts()
    assert inverses < steps and jacobians == passes  # for two passes


def test_a_term_that_only_looks_linear_to_autograd(batched):
    f = oa.Split(stiff=lambda t, y: -y - 30 * y.detach() ** 2, nonstiff=lambda t, y: 0 * y)
    solution = batched.solve(f, batched.tensor([1.0], DOUBLE), TIMES, **TIGHT)
    assert_near(solution.ys[:, 0], 1 / (31 * np.exp(TIMES) - 30), 2e-6)
    with pytest.raises(oa.SolveError, match="did not converge"):
        batched.solve(f, batched.tensor([1.0], DOUBLE), TIMES, dt=0.5, **TIGHT)


def test_a_stiffness_that_vanishes_within_a_step(batched):
    def rate(t):
        return 1e6 * (-40 * t).exp()

    f = oa.Split(stiff=lambda t, y: -rate(t) * (y - 1), nonstiff=lambda t, y: 0 * y + t)
    options = {"method": "Radau", "t_eval": TIMES, "rtol": 1e-11, "atol": 1e-11}
    expected = solve_ivp(lambda t, y: f(double(t), double(y)).numpy(), (0, 1), [1.0], **options).y.T
    found = batched.solve(f, batched.tensor([1.0], DOUBLE), TIMES, **USUAL)
    assert_near(found.ys, expected, 3e-5)


@pytest.mark.slow
def test_a_repeated_solve_follows_its_parameters_and_its_terms(auto):
    system = Linear(auto)
    for count in range(9):
        with torch.no_grad():
            system.p[0] += 0.1
        if count == 7:
            system.f.stiff, system.f.nonstiff = system.f.nonstiff, system.f.stiff
        solution = oa.solve(system.f, system.y0, TIMES[:2], **USUAL)
        assert_same_with_gradients(solution.ys, system.exact(TIMES[:2]), system.inputs)
        assert count != 6 or solution.stats.engine == "graph"
    with pytest.raises(ValueError, match="the kernels lack kencarp4"):
        oa.solve(system.f, system.y0, TIMES, engine="fused", **USUAL)


def test_a_plan_takes_its_rates_as_arguments(batched):
    system = Linear(batched)
    f = oa.Split(stiff=lambda t, y, p: p[0] * y @ system.a.T, nonstiff=lambda t, y, p: p[1] * y @ system.b.T)
    plan = oa.prepare(f, system.y0, TIMES, args=(system.p,), engine=batched.engine, **USUAL)
    p = batched.leaf([2.0, -1.0], DOUBLE)
    assert_same_with_gradients(plan(system.y0, TIMES, p).ys, system.exact(p=p), [p, system.y0])


@pytest.mark.parametrize("adjoint", ["checkpoint", slow("direct")])
def test_jumps_and_time_gradients(batched, adjoint):
    batched.engine = "eager" if adjoint == "direct" else batched.engine
    system, when, t = Linear(batched), batched.leaf([0.2], DOUBLE), batched.leaf([0.0, 0.1, 0.4], DOUBLE)
    dose = batched.leaf([[1.0, 0.7]], DOUBLE)
    found = batched.solve(system.f, system.y0, t, jumps=oa.Jumps(when, add=dose), adjoint=adjoint, **TIGHT).ys
    last = system.flow(system.flow(system.y0, when[0] - t[0]) + dose[0], t[2] - when[0])
    assert_same_with_gradients(found, torch.cat([system.exact(t[:2]), last[None]]), [*system.inputs, when, dose, t])


@pytest.mark.parametrize("resets", [False, True])
def test_events(batched, resets):
    rates = batched.leaf([3.0, 1.0], DOUBLE)
    f = oa.Split(stiff=lambda t, y: -rates[0] * y, nonstiff=lambda t, y: -rates[1] * y)
    event = oa.Event(lambda t, y: y[0] - 0.5, reset=(lambda t, y: y + 1) if resets else None)
    solution = batched.solve(f, batched.tensor([1.0], DOUBLE), [0, 0.3], event=event, **TIGHT)
    found, expected = (
        (solution.ys[-1, 0], 3 * (-0.3 * rates.sum()).exp())
        if resets
        else (solution.event_t, math.log(2) / rates.sum())
    )
    assert_same_with_gradients(found, expected, [rates])


@pytest.mark.parametrize("term", ["stiff", "nonstiff"])
def test_a_switch_in_either_term(batched, term):
    level, rate = batched.leaf(0.5, DOUBLE), batched.leaf(4.0, DOUBLE)
    terms = {"stiff": lambda t, y: -y, "nonstiff": lambda t, y: -y}
    terms[term] = lambda t, y: torch.where(y < level, -rate * y, -y)
    found = batched.solve(oa.Split(**terms), batched.tensor([1.0], DOUBLE), [0, 0.6], **TIGHT).ys[-1, 0]
    assert_same_with_gradients(found, level * (-(1 + rate) * (0.6 + level.log() / 2)).exp(), [level, rate])


def test_signals_in_both_terms(batched):
    knots, values = batched.tensor([0.0, 0.3, 0.7], DOUBLE), batched.leaf([1.0, 3.0, 2.0], DOUBLE)
    u, v = oa.Signal(knots, values, kind="previous"), oa.Signal(knots + 0.1, values, kind="previous")
    f = oa.Split(stiff=lambda t, y: -u(t) * y, nonstiff=lambda t, y: 0.5 * v(t) * y)
    found = batched.solve(f, batched.tensor([1.0], DOUBLE), [0, 1], **TIGHT).ys[-1, 0]
    assert_same_with_gradients(found, (values @ batched.tensor([-0.1, -0.2, -0.2], DOUBLE)).exp(), [values])


def test_a_nested_complex_state_backward_in_time(batched):
    rate = batched.leaf(50.0, DOUBLE)
    f = oa.Split(
        stiff=lambda t, y: {"u": rate * y["u"], "z": (1j * y["z"][0],)},
        nonstiff=lambda t, y: {"u": 0 * y["u"] + 50, "z": (y["z"][0] * rate / 50,)},
    )
    y0 = {"u": batched.tensor([1.0], DOUBLE), "z": (batched.tensor([1.0], torch.complex128),)}
    ys = batched.solve(f, y0, [0, -0.5], **TIGHT).ys
    expected = [(1 + 50 / rate) * (-rate / 2).exp() - 50 / rate, (-0.5 * (1j + rate / 50)).exp().imag]
    assert_same_with_gradients(torch.cat([ys["u"][-1], ys["z"][0][-1].imag]), torch.stack(expected), [rate])


def test_jacobian(batched):
    system = Linear(batched)
    found = oa.jacobian(system.f, system.y0.detach(), TIMES, wrt=[system.p], engine=batched.engine, **USUAL)
    assert_near(found.jacobians[0], torch.autograd.functional.jacobian(lambda p: system.exact(p=p), system.p), 1e-4)


@pytest.mark.parametrize("transform", ["vmap", "jacfwd", slow("hessian"), slow("double backward")])
def test_transforms_and_second_derivatives(transform):
    system, times = Linear(), TIMES[:2]
    transformed = {
        "vmap": lambda g: torch.func.vmap(g)(double([[1.0, 1.5], [2.0, 0.5]])),
        "jacfwd": lambda g: torch.func.jacfwd(g)(system.p),
        "hessian": lambda g: torch.func.hessian(lambda p: loss_of(g(p)))(system.p),
        "double backward": lambda g: torch.autograd.functional.hessian(lambda p: loss_of(g(p)), system.p),
    }[transform]
    found = transformed(lambda p: oa.solve(system.field(p), system.y0, times, **USUAL).ys)
    assert_near(found, transformed(lambda p: system.exact(times, p)), 1e-3)


def test_failed_rows_leave_the_others_their_gradient(batched):
    rate, y0 = batched.leaf(1.0, DOUBLE), batched.tensor([[0.5], [5.0], [math.nan]], DOUBLE)
    f = oa.Split(stiff=lambda t, y: -rate * y, nonstiff=lambda t, y: y * y)
    solution = batched.solve(f, y0, [0, 1], per_sample=True, throw=False, max_steps=40, **TIGHT)
    assert solution.ys[-1, 1:].isnan().all()
    assert_same_with_gradients(solution.ys[-1, 0, 0], rate / (1 + (2 * rate - 1) * rate.exp()), [rate])


def test_an_empty_state():
    f, y0 = oa.Split(stiff=lambda t, y: -y, nonstiff=lambda t, y: y), torch.ones(0, requires_grad=True)
    assert torch.autograd.grad(oa.solve(f, y0, TIMES, method="kencarp4").ys.sum(), y0)[0].shape == (0,)


def test_a_parameter_in_a_later_branch_gets_its_gradient():
    late = double(2.0, grad=True)
    f = oa.Split(stiff=lambda t, y: -y, nonstiff=lambda t, y: late * y * (t - 0.5) if t > 0.5 else 0 * y)
    found = oa.solve(f, double([1.0]), [0, 1], stops=[0.5], **TIGHT).ys[-1, 0]
    assert_same_with_gradients(found, (late / 8 - 1).exp(), [late])


@pytest.mark.parametrize("method", ["tsit5", slow("kvaerno5")])
def test_to_other_methods_it_is_the_sum(rig, method):
    system = Linear(rig)
    found = rig.solve(system.f, system.y0, TIMES[:2], method=method, rtol=1e-8, atol=1e-8)
    assert_same_with_gradients(found.ys, system.exact(TIMES[:2]), system.inputs)


class Term(nn.Linear):
    def forward(self, t, y):
        return super().forward(y)


def test_terms_that_are_modules_are_trained_and_saved():
    layer = pickle.loads(pickle.dumps(oa.NeuralODE(oa.Split(stiff=Term(2, 2), nonstiff=Term(2, 2)), method="kencarp4")))
    layer(torch.ones(3, 2)).sum().backward()
    gradients = [x.grad for x in layer.parameters()]
    assert len(gradients) == 4
    assert_near(gradients[0], gradients[2], 1e-3)  # as the two matrices are only added


def test_mistakes_are_named():
    y0, decay = torch.ones(3), lambda t, y: -y
    solve = functools.partial(oa.solve, y0=y0, t=[0, 1], method="kencarp4")
    with pytest.raises(TypeError, match=r"needs f in two terms.*kvaerno5"):
        solve(decay)
    with pytest.raises(TypeError, match="stiff must be a function"):
        oa.Split(stiff=torch.eye(3), nonstiff=decay)
    with pytest.raises(TypeError, match=r"nonstiff is called as f\(t, y\)"):
        solve(oa.Split(stiff=decay, nonstiff=nn.Linear(3, 3)))
    with pytest.raises(ValueError, match=r"nonstiff returned shape \(\)"):
        solve(oa.Split(stiff=decay, nonstiff=lambda t, y: t))
    with pytest.raises(oa.MaxStepsExceeded, match="must be in the term `stiff`"):
        solve(oa.Split(stiff=decay, nonstiff=lambda t, y: -1e6 * y), max_steps=10)
    with pytest.raises(ValueError, match="takes no mass matrix"):
        solve(oa.Split(stiff=decay, nonstiff=decay), mass=torch.eye(3))
    with pytest.raises(Exception, match="only explicit steps are exported"):
        torch.export.export(oa.NeuralODE(oa.Split(stiff=Term(3, 3), nonstiff=Term(3, 3)), method="kencarp4"), (y0,))


def cancelling(source):
    """The second entry is made in one term and removed in the other, so only `source` times the third moves it."""
    return oa.Split(
        stiff=lambda t, y: torch.stack([-y[0], -10 * y[1] - y[0], 0 * y[2]]),
        nonstiff=lambda t, y: torch.stack([0 * y[0], y[0] + source * y[2], 1e-7 + 0 * y[2]]),
    )


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-7), (DOUBLE, 1e-10)])
def test_an_entry_in_which_the_terms_cancel_gets_no_smaller_atol(batched, dtype, atol):
    def solve(**options):
        y0 = batched.tensor([1.0, 0.0, 1.0], dtype)
        return batched.solve(cancelling(0.0), y0, [0, 0.1], method="kencarp4", **options)

    found = solve()
    assert found.stats.steps == solve(atol=atol).stats.steps and found.ys[-1, 1].abs() < 1e-6


def test_a_small_entry_beside_terms_that_cancel_is_still_resolved():
    y = oa.solve(cancelling(1.0), torch.tensor([1e-6, 0, 0]), [0, 1], method="kencarp4", engine="eager").ys[-1]
    assert y[1].item() == pytest.approx(1e-9 * (9 + math.exp(-10)), rel=1e-4)
