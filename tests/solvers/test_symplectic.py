"""The symplectic methods: their orders, their invariants, their gradients, and what they refuse."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from support.helpers import assert_near, slow
from torch import nn

import odeadjoint as oa

ORDERS = {"verlet": 2, "yoshida4": 4}
each_method = pytest.mark.parametrize("method", ORDERS)


def double(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def spring(t, y):
    return y[1], -y[0]


def driven_pendulum(t, y, k=1.5):
    q, p = y
    return p / (1 + p * p).sqrt(), -k * q.sin() + (2 * t).cos()


def kepler(t, y):
    q, p = y
    return p, -q * (q * q).sum(-1, keepdim=True) ** -1.5


def exact_spring(q0, p0, k, t):
    w, t = k.sqrt(), t.reshape(-1, *[1] * q0.ndim)
    return q0 * (w * t).cos() + p0 / w * (w * t).sin(), p0 * (w * t).cos() - q0 * w * (w * t).sin()


@each_method
@pytest.mark.parametrize("end", [2.0, -2.0])
def test_order_at_steps_and_between_them(method, end):
    def field(t, y):
        return torch.stack(driven_pendulum(double(t), double(y))).numpy()

    t = np.linspace(0, end, 378)
    exact = solve_ivp(field, (0, end), [1.0, 0.3], "DOP853", t, rtol=1e-13, atol=1e-13).y
    errors = []
    for dt in (0.05, 0.025):
        ys = oa.solve(driven_pendulum, (double(1.0), double(0.3)), t, method=method, dt=dt, engine="eager").ys
        error = np.abs(torch.stack(ys).numpy() - exact)
        errors.append([error[:, -1].max(), error[:, :-1].max()])
    assert np.log2(np.divide(*errors)) == pytest.approx(ORDERS[method], abs=0.15)


@each_method
def test_a_step_keeps_area_and_can_be_taken_back(method):
    def flow(y, t=(0.0, 2.0)):
        return torch.stack(oa.solve(driven_pendulum, tuple(y), t, method=method, dt=0.5).ys)[:, -1]

    y0 = double([1.0, 0.3])
    assert torch.autograd.functional.jacobian(flow, y0).det().item() == pytest.approx(1, abs=1e-13)
    assert_near(flow(flow(y0), (2.0, 0.0)), y0, 1e-13)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "steps", "bound"), [("verlet", 60, 2e-2), ("yoshida4", 40, 3e-3)])
def test_energy_of_a_kepler_orbit_does_not_drift_over_1000_periods(method, steps, bound):
    e, dt = 0.3, 2 * math.pi / steps
    y0, t = (double([1 - e, 0]), double([0, math.sqrt((1 + e) / (1 - e))])), np.arange(1000 * steps + 1) * dt
    q, p = oa.solve(kepler, y0, t, method=method, dt=dt).ys
    error = ((p * p).sum(1) / 2 - 1 / q.norm(dim=1) + 0.5).abs()
    assert error.max() < bound
    assert error[-50 * steps :].max().item() == pytest.approx(error[: 50 * steps].max().item(), rel=1e-2)
    assert ((q[:, 0] * p[:, 1] - q[:, 1] * p[:, 0]) - math.sqrt(1 - e * e)).abs().max() < 1e-11


@pytest.mark.parametrize(("method", "dt"), [("verlet", 0.01), ("yoshida4", 0.05)])
@pytest.mark.parametrize("per_sample", [False, True])
def test_a_batch_agrees_with_the_closed_form_on_every_engine(rig, method, dt, per_sample):
    values = [[1.0, 0.5], [0.0, -1.0], [0.2, 0.0]], [[0.0, 1.0], [0.5, 0.0], [0.3, 0.0]], 2.0
    t = torch.tensor([0.0, 0.333, 0.52])
    (q0, p0, k), exact = [rig.leaf(x) for x in values], [double(x, True) for x in values]
    ys = rig.solve(lambda t, y: (y[1], -k * y[0]), (q0, p0), t, method=method, dt=dt, per_sample=per_sample).ys
    results = [
        [q, p, *torch.autograd.grad((q * q + p).sum(), inputs)]
        for (q, p), inputs in ((ys, (q0, p0, k)), (exact_spring(*exact, t), exact))
    ]
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, 1e-4)


@each_method
@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=2), "direct", "interpolate", "backsolve"])
def test_gradients_agree_with_finite_differences(method, adjoint):
    def outputs(q0, p0, k):
        options = {"method": method, "dt": 0.25, "adjoint": adjoint, "stops": [0.6], "engine": "eager"}
        return torch.stack(oa.solve(driven_pendulum, (q0, p0), [0, 0.4, 1.1], args=(k,), **options).ys)

    assert torch.autograd.gradcheck(outputs, [double(x, True) for x in (1.0, 0.3, 1.5)], atol=1e-8, rtol=1e-6)


def test_a_continuous_adjoint_says_what_stands_in_for_it():
    solution = oa.solve(spring, (double(1.0, True), double(0.0)), [0, 1], method="verlet", dt=0.1, adjoint="backsolve")
    assert "symplectic" in solution.stats.gradient_note


class Hamiltonian(nn.Module):
    """Both slopes come from one gradient, for a state in which q and p are joined."""

    def __init__(self):
        super().__init__()
        self.potential = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1, bias=False)).double()

    def forward(self, t, y):
        with torch.enable_grad():
            x = torch.cat(y, dim=-1).requires_grad_()
            energy = self.potential(x[:, :2]).sum() + x[:, 2:].square().sum() / 2
            (slope,) = torch.autograd.grad(energy, x, create_graph=True)
        return slope[:, 2:], -slope[:, :2]


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
@pytest.mark.parametrize("engine", ["eager", slow("auto")])
def test_a_hamiltonian_network(adjoint, engine):
    f, y0 = Hamiltonian(), (torch.randn(3, 2).double(), torch.randn(3, 2).double())
    weight = f.potential[0].weight

    def loss():
        return oa.solve(f, y0, [0, 1], method="yoshida4", dt=0.2, adjoint=adjoint, engine=engine).ys[0].square().sum()

    (gradient,), direction, sides = torch.autograd.grad(loss(), weight), torch.randn_like(weight), []
    with torch.no_grad():
        for shift in (1e-6, -2e-6):
            weight += shift * direction
            sides.append(loss())
    assert_near((gradient * direction).sum(), (sides[0] - sides[1]) / 2e-6, 1e-6)


def test_q_and_p_may_differ_in_size_and_be_nested(rig):
    def wave(t, y):
        u, v = y[0]["u"], y[1]
        return {"u": nn.functional.pad(v, (0, 1)) - nn.functional.pad(v, (1, 0))}, u[:, 1:] - u[:, :-1]

    u0 = rig.tensor([[1.0, 0.0], [0.0, 2.0]])
    q, p = rig.solve(wave, ({"u": u0}, rig.tensor([[0.0], [0.0]])), [0, 1], method="yoshida4", dt=0.05).ys
    assert_near(p[-1, :, 0], np.array([-1, 2]) * math.sin(2**0.5) / 2**0.5)
    assert_near(q["u"][-1].sum(1), [1.0, 2.0])


NOT_SEPARABLE = {
    "damping": lambda t, y: (y[1], -y[0] - 0.1 * y[1]),
    "quadratic drag": lambda t, y: (y[1], -y[0] - y[1] * y[1].abs()),
    "magnetic force": lambda t, y: (y[1], y[1].flip(0) * y[1].new_tensor([1, -1])),
    "mass that depends on q": lambda t, y: (y[1] / (1 + y[0] ** 2), -y[0]),
    "mass that depends on t": lambda t, y: (y[1] / (1 + t), -y[0]),
    "damping that starts from zero": lambda t, y: (y[1], -y[0] - t * y[1]),
}


@each_method
@pytest.mark.parametrize("name", NOT_SEPARABLE)
@pytest.mark.parametrize("q0", [0.0, 1.0])
def test_a_field_that_is_not_separable_is_refused_even_at_rest(method, name, q0):
    with pytest.raises(ValueError, match="not separable"):
        oa.solve(NOT_SEPARABLE[name], (torch.full((2,), q0), torch.zeros(2)), [0, 1], method=method, dt=0.1)


@each_method
def test_damping_that_sets_in_late_stops_the_rows_that_meet_it(rig, method):
    def contact(t, y):
        return y[1], -y[0] - (-y[0]).relu() * y[1]

    y0 = rig.tensor([[1.0], [1.0]]), rig.tensor([[0.0], [5.0]])
    with pytest.raises(ValueError, match=r"not separable in the step from t=1\.5"):
        rig.solve(contact, y0, [0, 2], method=method, dt=0.25)
    solution = rig.solve(contact, y0, [0, 2], method=method, dt=0.25, per_sample=True, throw=False)
    assert solution.success.tolist() == [False, True]


def test_a_trainable_damping_of_zero_is_refused_only_if_it_gets_a_gradient():
    friction = torch.zeros((), requires_grad=True)

    def run():
        y0 = torch.ones(1), torch.zeros(1)
        return oa.solve(lambda t, y: (y[1], -y[0] - friction * y[1]), y0, [0, 1], method="yoshida4", dt=0.1)

    with pytest.raises(ValueError, match=r"not separable.*`friction`"):
        run()
    with torch.no_grad():
        assert_near(run().ys[0][-1], [math.cos(1)])


def test_a_separable_field_may_be_a_matrix_product_or_use_dropout_or_numpy():
    matrix, y0 = torch.tensor([[0.0, 1.0], [-1.0, 0.0]]), (torch.ones(4), torch.zeros(4))
    for f in (
        lambda t, y: tuple(matrix @ torch.stack(y)),
        lambda t, y: (y[1], torch.from_numpy(-y[0].numpy())),
    ):
        assert_near(oa.solve(f, y0, [0, 1], method="yoshida4", dt=0.1).ys[0][-1], [math.cos(1)] * 4)
    q = oa.solve(lambda t, y: (y[1], -torch.dropout(y[0], 0.5, True)), y0, [0, 1], method="yoshida4", dt=0.05).ys[0][-1]
    assert_near(q, np.where(q == 1, 1, math.cos(2**0.5)))


def test_bad_arguments_and_a_blow_up_are_named():
    x = torch.ones(2)
    for y0 in (x, (x, x, x), {"q": x, "p": x}):
        with pytest.raises(TypeError, match=r"pair \(q, p\)"):
            oa.solve(lambda t, y: y, y0, [0, 1], method="verlet", dt=0.1)
    with pytest.raises(ValueError, match="Pass dt"):
        oa.solve(spring, (x, x), [0, 1], method="verlet")
    with pytest.raises(oa.NotFinite, match="Reduce dt"):
        oa.solve(spring, (x, x), [0, 1000], method="verlet", dt=10.0)
    with pytest.raises(NotImplementedError, match="jacfwd"):
        oa.jacobian(spring, (x.requires_grad_(), x), [0, 1], wrt=[x], method="verlet", dt=0.1)


FINE = {"method": "yoshida4", "dt": 0.02}


def test_dense_output_and_the_gradients_of_times_and_events():
    k, t = double(2.0, True), double([0.0, 0.5], True)
    y0 = double(1.0), double(0.0)
    solution = oa.solve(lambda t, y: (y[1], -k * y[0]), y0, t, dense=True, **FINE)
    q, p = exact_spring(*y0, k.detach(), double([0.123, 0.5]))
    assert_near(solution(0.123)[0], q[0], 1e-6)
    assert_near(torch.autograd.grad(solution.ys[0][-1], t)[0], [-p[1], p[1]], 1e-6)
    time = oa.solve(lambda t, y: (y[1], -k * y[0]), y0, [0, 2], event=lambda t, y: y[0], **FINE).event_t
    assert_near(time, math.pi / 2 / 2**0.5, 1e-6)
    assert_near(torch.autograd.grad(time, k)[0], -math.pi / 4 / 2**1.5, 1e-5)


def test_jumps_resets_and_signals():
    y0, push = (double([0.0]), double([0.0])), double([[2.0]], True)
    jumps = oa.Jumps([0.33], add=(torch.zeros_like(push), push))
    q = oa.solve(spring, y0, [0, 1], jumps=jumps, **FINE).ys[0][-1, 0]
    assert_near([q.item(), torch.autograd.grad(q, push)[0].item()], np.array([2, 1]) * math.sin(0.67), 1e-6)

    bounce = oa.Event(lambda t, y: y[0], -1, reset=lambda t, y: (y[0], -y[1]))
    q0 = double(1.0, True)
    q = oa.solve(spring, (q0, double(0.0)), [0, 2], event=bounce, **FINE).ys[0][-1]
    assert_near([q.item(), torch.autograd.grad(q, q0)[0].item()], [-math.cos(2)] * 2, 1e-6)

    values = double([0.0, 0.33, 0.33], True)
    force = oa.Signal([0, 0.33, 1], values)
    q = oa.solve(lambda t, y: (y[1], force(t) - y[0]), y0, [0, 1], **FINE).ys[0][-1, 0]
    assert_near(q, 0.33 - math.sin(1) + math.sin(0.67), 1e-6)
    assert_near(torch.autograd.grad(q, values)[0].sum(), 1 - math.cos(1), 1e-6)


def test_transforms_and_second_derivatives():
    def position(k):
        return oa.solve(lambda t, y: (y[1], -k * y[0]), (double(1.0), double(0.0)), [0, 0.5], **FINE).ys[0][-1]

    def exact(k):
        return (k.sqrt() / 2).cos()

    ks, func = double([1.0, 2.0]), torch.func
    assert_near(func.vmap(func.grad(position))(ks), func.vmap(func.grad(exact))(ks), 1e-6)
    assert_near(func.jacfwd(position)(ks[1]), func.grad(exact)(ks[1]), 1e-6)
    assert_near(torch.autograd.functional.hessian(position, ks[1]), func.hessian(exact)(ks[1]), 1e-5)


def test_a_plan_still_checks_its_steps():
    friction, y0 = torch.zeros(()), (torch.ones(2, 1), torch.zeros(2, 1))
    plan = oa.prepare(lambda t, y: (y[1], -y[0] - friction * y[1]), y0, [0, 1], **FINE)
    assert_near(plan(y0, [0, 1]).ys[0][-1], [[math.cos(1)]] * 2)
    friction += 0.5
    with pytest.raises(ValueError, match="not separable"):
        plan(y0, [0, 1])


@pytest.mark.slow
def test_export():
    class Model(nn.Module):
        def forward(self, q, p):
            return oa.solve(spring, (q, p), [0, 0.5, 1], method="verlet", dt=0.01).ys[0]

    y0 = torch.ones(2), torch.zeros(2)
    found = torch.export.export(Model(), y0, strict=False).module()(*y0)
    assert_near(found[:, 0], np.cos([0, 0.5, 1]))
