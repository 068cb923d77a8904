"""`M y' = f`, with regular and singular mass matrices."""

import math

import numpy as np
import pytest
import torch
from scipy.linalg import expm
from support.dae_problems import AMPLIFIER, ROBERTSON, differences, integrate, weights_like
from support.helpers import as_vector, assert_near, loss_of, slow, to_numpy

import odeadjoint as oa
from odeadjoint.solvers.pencils import find_pivots, rank_misfit

STIFF = {"method": "kvaerno5"}
LOOSE = {"rtol": 1e-6, **STIFF}
REGULAR = [[2.0, 1.0], [-0.5, 3.0]]
SEMI_EXPLICIT = [[1.0, 0.0], [0.0, 0.0]]
TIMES = [0.0, 0.3, 1.0]
# A singular matrix that is itself a leaf could gain rank, which rightly gives a warning.
TRAINS_ITS_ZEROS = pytest.mark.filterwarnings("ignore:mass is singular only at the present value")


@pytest.fixture(autouse=True)
def eager_by_default(monkeypatch):
    """A test that names no engine should not wait for a compiler."""
    monkeypatch.setenv("ODEADJOINT_ENGINE", "eager")


def double(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def squared(k=1.0):
    """`x' = -z` with `z = k x**2`, in an equation that is not linear in `z`."""

    def f(t, y):
        x, z = y.unbind(-1)
        return torch.stack([-z, torch.sinh(k * x**2) - torch.sinh(z)], dim=-1)

    return f


def squared_solution(x0, k, elapsed):
    x = x0 / (1 + k * x0 * elapsed)
    return torch.stack([x, k * x**2], dim=-1)


def driven(source):
    """`x' = z - x` with `z = source(t, x)`."""
    return lambda t, y: torch.stack([y[..., 1] - y[..., 0], source(t, y[..., 0]) ** 3 - y[..., 1] ** 3], dim=-1)


def relaxed(x0, level, elapsed):
    """The solution of `driven` for a constant source."""
    x = level + (x0 - level) * torch.exp(-torch.as_tensor(elapsed, dtype=x0.dtype))
    return torch.stack([x, level + 0 * x], dim=-1)


def check(found, expected, inputs, tolerance=2e-5):
    """Values and gradients agree with those of a closed form."""
    assert_near(found, expected, tolerance)
    own, exact = (torch.autograd.grad(loss_of(x), inputs, materialize_grads=True) for x in (found, expected))
    assert_near(as_vector(own), as_vector(exact), tolerance)


@pytest.mark.parametrize("is_singular", [False, True])
def test_the_order_is_five(is_singular):
    """Both equations and both variables are mixed, so the singular matrix has no zero."""
    left, right = double([[1.0, 2.0], [-1.0, 1.0]]), double([[1.0, 0.5], [0.25, -1.0]])
    inner = double(REGULAR if not is_singular else SEMI_EXPLICIT)

    def f(t, y):
        u = right @ y
        return left @ (squared()(t, u) if is_singular else inner @ torch.stack([-u[1], -2 * u[0] * u[1]]))

    start, end = (right.inverse() @ squared_solution(double(1.0), 1.0, t) for t in (0.0, 1.0))
    options = {"mass": left @ inner @ right, "rtol": 1e-13, "engine": "eager", **STIFF}
    errors = [(oa.solve(f, start, [0, 1], dt=1 / n, **options).ys[-1] - end).abs() for n in (16, 32)]
    assert ((errors[0] / errors[1]).log2() - 5).abs().max() < 0.4


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_a_regular_matrix_gets_its_gradient(rig, adjoint):
    rates, start = np.array([[-1.0, 2.0], [-3.0, -40.0]]), np.array([1.0, -1.0])

    def exact(mass):
        return np.array([expm(t * np.linalg.solve(np.reshape(mass, (2, 2)), rates)) @ start for t in TIMES])

    mass, matrix = rig.leaf(REGULAR), rig.tensor(rates)
    ys = rig.solve(lambda t, y: matrix @ y, rig.tensor(start), TIMES, mass=mass, adjoint=adjoint, **STIFF).ys
    loss_of(ys).backward()
    assert_near(ys, exact(REGULAR))
    assert_near(
        mass.grad.flatten(), differences(lambda x: (exact(x) * weights_like(exact(x))).sum(), np.ravel(REGULAR))
    )


def check_against_scipy(rig, problem, dtype, tolerance, **options):
    (ys, of_y0, of_p), y0, p = problem.reference, rig.leaf(problem.y0, dtype), rig.leaf(problem.p, dtype)
    found = rig.solve(problem.f, y0, problem.times, args=(p,), mass=problem.mass(p), **options, **STIFF).ys
    loss_of(found / rig.tensor(problem.units, dtype)).backward()
    assert_near(to_numpy(found) / problem.units, ys / problem.units, tolerance)
    assert_near(to_numpy(y0.grad) * problem.units, of_y0 * problem.units, 10 * tolerance)
    assert_near(p.grad * p, of_p, 10 * tolerance)
    return found


@pytest.mark.parametrize(
    ("dtype", "rtol", "adjoint"),
    [(torch.float32, 1e-5, "checkpoint"), slow(torch.float64, 1e-5, "direct")],
)
def test_robertsons_dae(rig, dtype, rtol, adjoint):
    ys = check_against_scipy(rig, ROBERTSON, dtype, 3 * rtol, rtol=rtol, adjoint=adjoint)
    np.testing.assert_allclose(to_numpy(ys[-1]), [0.71582707, 9.1855348e-6, 0.28416375], rtol=10 * rtol)  # problem D5


@pytest.mark.slow
def test_the_transistor_amplifier(rig):
    check_against_scipy(rig, AMPLIFIER, torch.float32, 1e-5)


@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=2), "direct", "interpolate"])
def test_inconsistent_values_are_repaired(adjoint):
    y0, k, c = double([1.0, -7.0], True), double(0.8, True), double(2.0, True)
    mass = torch.diag(torch.stack([c, 0 * c]))
    ys = oa.solve(squared(k), y0, TIMES, mass=mass, adjoint=adjoint, **LOOSE).ys
    assert ys[0, 0] == 1
    check(ys, squared_solution(y0[0], k, double(TIMES) / c), [y0, k, c])


def test_a_trainable_zero_that_would_raise_the_rank_is_loud():
    with pytest.warns(oa.AccuracyWarning, match="raises the rank"):
        oa.solve(squared(), double([1.0, 1.0]), [0, 0.1], mass=double([2.0, 0.0], True).diag(), **LOOSE)


def test_a_consistent_start_is_kept_exactly():
    y0, p = double(ROBERTSON.y0), double(ROBERTSON.p)
    assert torch.equal(oa.solve(ROBERTSON.f, y0, [0.0], args=(p,), mass=ROBERTSON.mass(p), **STIFF).ys[0], y0)


@pytest.mark.parametrize("guess", [-5.0, 5.0])
def test_a_diode_is_found_from_far_away(guess):
    def f(t, y):
        return torch.stack([-y[0], y[0] - 1e-12 * torch.expm1(y[1] / 0.026) - 1e-9 * y[1]])

    ys = oa.solve(f, double([1e-3, guess]), [0.0], mass=double(SEMI_EXPLICIT), **STIFF).ys
    assert_near(ys[0, 1], 0.026 * math.log(1e9), 1e-7)


@pytest.mark.parametrize("options", [{}, {"adjoint": "direct"}, {"stops": [0.5]}, slow({"engine": "fused"})])
def test_the_null_spaces_of_the_matrix_may_turn(options):
    """With `M = a b^T`, the variable `b . y` is differential. The start is not consistent."""
    a, b, y0 = double([1.0, 0.4], True), double([0.7, -0.3], True), double([1.0, 0.5], True)
    rates = double([[-1.0, 0.5], [0.3, 2.0]])
    ys = oa.solve(lambda t, y: rates @ y, y0, TIMES, mass=torch.outer(a, b), **options, **LOOSE).ys
    mode = torch.linalg.solve(rates, a)
    check(ys, torch.outer((b @ y0) / (b @ mode) * torch.exp(double(TIMES) / (b @ mode)), mode), [a, b, y0])


@pytest.mark.parametrize(("per_sample", "is_shared"), [(False, False), (True, True), slow(True, False)])
def test_batches(rig, per_sample, is_shared):
    y0, k = rig.leaf([[1.0, 0.0], [0.2, 1.0]]), rig.leaf(0.8)
    c = rig.leaf(2.0 if is_shared else [2.0, 0.1])
    mass = c[..., None, None] * rig.tensor(SEMI_EXPLICIT)
    ys = rig.solve(squared(k), y0, TIMES, mass=mass, per_sample=per_sample, **STIFF).ys
    check(ys, squared_solution(y0[:, 0], k, rig.tensor(TIMES)[:, None] / c), [y0, k, c], 1e-4)


def test_the_rank_may_differ_within_a_batch():
    mass, y0 = double([np.eye(2).tolist(), SEMI_EXPLICIT]), double([[1.0, 3.0], [1.0, 3.0]])
    ys = oa.solve(lambda t, y: 1 - y, y0, TIMES, mass=mass, per_sample=True, **LOOSE).ys
    assert_near(ys[:, :, 1], np.column_stack([1 + 2 * np.exp(-np.array(TIMES)), np.ones(3)]), 1e-6)


def test_a_tuple_state_takes_a_matrix_or_a_number_for_each_tensor():
    def f(t, y):
        return -y[1], y[0] ** 2 - y[1]

    x0, c = double([1.0, 0.5], True), double(2.0, True)
    ys = oa.solve(f, (x0, torch.zeros_like(x0)), TIMES, mass=(c, 0), **LOOSE).ys
    check(torch.stack(ys, dim=-1), squared_solution(x0, 1.0, double(TIMES)[:, None] / c), [x0, c])


def test_a_complex_state():
    c, y0 = torch.tensor(1j + 1, dtype=torch.complex128, requires_grad=True), torch.ones(2, dtype=torch.complex128)
    mass = c * double(SEMI_EXPLICIT)
    ys = oa.solve(lambda t, y: torch.stack([-y[1], 2j * y[0] - y[1]]), y0, TIMES, mass=mass, **LOOSE).ys
    x = torch.exp(-2j * double(TIMES) / c)
    check(torch.view_as_real(ys), torch.view_as_real(torch.stack([x, 2j * x], dim=1)), [c])


def test_finite_elements_beyond_the_dense_limit():
    size, ones = 300, torch.ones(299, dtype=torch.float64)
    neighbours, grid = torch.diag(ones, 1) + torch.diag(ones, -1), torch.arange(1, 301, dtype=torch.float64) / 301
    mass, stiffness = (4 * torch.eye(size) + neighbours) / 6, (neighbours - 2 * torch.eye(size)) * 301**2
    y0, cosine = torch.sin(math.pi * grid), math.cos(math.pi / 301)
    ys = oa.solve(lambda t, y: stiffness @ y, y0, [0, 0.1], mass=mass, **LOOSE).ys
    assert_near(ys[-1], y0 * math.exp(0.1 * 6 * 301**2 * (cosine - 1) / (cosine + 2)), 1e-5)


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
@pytest.mark.parametrize("times", [[0.5, 0.9, 1.5], [0.5, 0.2, -0.3], [0.5]])
def test_times_get_gradients(adjoint, times):
    y0, t = double([1.0, 0.0], True), double(times, True)
    f, mass = lambda t, y: torch.stack([y[1], t * y[0] - y[1]]), double(SEMI_EXPLICIT)
    x = y0[0] * torch.exp((t**2 - t[0] ** 2) / 2)
    ys = oa.solve(f, y0, t, mass=mass, adjoint=adjoint, rtol=1e-7, **STIFF).ys
    check(ys, torch.stack([x, t * x], dim=1), [y0, t])


def test_second_derivatives():
    def curvature(solve):
        x = double([1.0, 0.8, 2.0, 0.1], True)
        (slope,) = torch.autograd.grad(loss_of(solve(*x)), x, create_graph=True)
        return torch.autograd.grad(loss_of(slope), x)[0]

    def solve(x0, k, c, t0):
        y0, t = torch.stack([x0, 0 * x0]), [t0, 0.5]
        return oa.solve(squared(k), y0, t, mass=c * double(SEMI_EXPLICIT), adjoint="direct", **LOOSE).ys

    expected = curvature(lambda x0, k, c, t0: squared_solution(x0, k, torch.stack([0 * t0, 0.5 - t0]) / c))
    assert_near(curvature(solve), expected)


def test_dense_output_and_an_event_on_an_algebraic_variable():
    y0, k = double([1.0, 0.0], True), double(0.8, True)
    options = {"mass": double(SEMI_EXPLICIT), "rtol": 1e-7, **STIFF}
    solution = oa.solve(squared(k), y0, [0, 1], dense=True, **options)
    check(solution(double([0.0, 0.123, 0.77])), squared_solution(y0[0], k, double([0.0, 0.123, 0.77])), [y0, k])
    solution = oa.solve(squared(k), y0, [0, 5], event=lambda t, y: y[1] - 0.2, **options)
    check(solution.event_t, ((k / 0.2).sqrt() - 1 / y0[0]) / k, [y0, k])


@pytest.mark.parametrize("adjoint", ["checkpoint", oa.Checkpoint(checkpoints=2), "direct"])
@pytest.mark.parametrize("kind", ["stop", "switch", "signal"])
def test_algebraic_variables_jump_with_f(kind, adjoint):
    y0, levels = double([0.5, 2.0], True), double([1.0, 3.0], True)
    signal = oa.Signal(double([0.0, 0.5]), levels, kind="previous")
    source = {
        "stop": lambda t, x: levels[int(t.item() > 0.5)],
        "switch": lambda t, x: torch.where(t > 0.5, levels[1], levels[0]),
        "signal": lambda t, x: signal(t),
    }[kind]
    options = {"stops": [0.5], "switches": False} if kind == "stop" else {}
    ys = oa.solve(
        driven(source), y0, [0, 0.4, 0.5001, 1], mass=double(SEMI_EXPLICIT), adjoint=adjoint, **options, **LOOSE
    )
    before = relaxed(y0[0], levels[0], [0, 0.4, 0.5])
    check(ys.ys, torch.cat([before[:2], relaxed(before[2, 0], levels[1], [0.0001, 0.5])]), [y0, levels])


@pytest.mark.parametrize("options", [{"engine": "eager"}, {"adjoint": "direct"}, slow({"engine": "fused"})])
def test_algebraic_variables_follow_jumps_of_the_state(options):
    y0, k, doses = double([0.5, 0.0], True), double(0.8, True), double([[0.5, 0.0], [1.0, 9.0], [0.3, 0.0]], True)
    jumps = oa.Jumps([0.0, 0.5, 1.0], add=doses)
    ys = oa.solve(squared(k), y0, [0, 0.5, 1], mass=double(SEMI_EXPLICIT), jumps=jumps, **options, **LOOSE).ys
    xs = [y0[0] + doses[0, 0]]
    for dose in doses[1:, 0]:
        xs.append(squared_solution(xs[-1], k, 0.5)[0] + dose)
    check(ys, squared_solution(torch.stack(xs), k, 0.0), [y0, k, doses])


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_rows_of_a_batch_jump_at_their_own_times(engine):
    y0, level, at = double([[0.5, 1.0], [0.1, 1.0]], True), double(3.0, True), double([0.3, 0.8])
    f = driven(lambda t, x: torch.where(t > at, level, 1.0))
    t = torch.stack([0 * at, at + 1e-4, at + 1])
    ys = oa.solve(f, y0, t, mass=double(SEMI_EXPLICIT), per_sample=True, engine=engine, **LOOSE).ys
    check(ys[1:], relaxed(relaxed(y0[:, 0], double(1.0), at)[:, 0], level, t[1:] - at), [y0, level])


def test_the_graph_engine_declines_a_dae_with_a_signal(graph):
    signal = oa.Signal(graph.tensor([0.0, 0.5]), graph.tensor([1.0, 3.0]))
    f = driven(lambda t, x: signal(t))
    with pytest.raises(ValueError, match="many iterations"):
        graph.solve(f, graph.tensor([1.0, 1.0]), [0, 1], mass=graph.tensor(SEMI_EXPLICIT), **STIFF)


def test_a_switch_of_the_state_gives_values_but_refuses_gradients():
    f, mass = driven(lambda t, x: torch.where(x > 0.5, 3.0, 1.0).double()), double(SEMI_EXPLICIT)
    ys = oa.solve(f, double([0.0, 1.0]), [0, 1], mass=mass, **LOOSE).ys
    assert_near(ys[-1], relaxed(double(0.5), double(3.0), 1 - math.log(2)), 1e-5)
    with pytest.raises(NotImplementedError, match="no gradient through a switch"):
        oa.solve(f, double([0.0, 1.0], True), [0, 1], mass=mass, **LOOSE)


def test_a_regular_matrix_works_with_resets_and_torch_func():
    def height(c):
        event = oa.Event(lambda t, y: y[0] - 0.5, reset=lambda t, y: 2 * y)
        return oa.solve(lambda t, y: -y, double([1.0]), [0, 1], mass=c.reshape(1, 1), event=event, **LOOSE).ys[-1, 0]

    c = double([1.0, 1.2])
    assert_near(torch.vmap(torch.func.grad(height))(c), 2 * torch.exp(-1 / c) / c**2)


@pytest.mark.parametrize("is_singular", [False, True])
def test_jacobian(is_singular):
    y0, c = double([1.0, 1.0], True), double(2.0, True)
    mass = c * (double(SEMI_EXPLICIT) if is_singular else torch.eye(2, dtype=c.dtype))
    f = squared() if is_singular else lambda t, y: torch.stack([-(y[0] ** 2), -2 * y[0] ** 3])
    found = oa.jacobian(f, y0, TIMES, wrt=[c], mass=mass, **LOOSE).jacobians[0]
    assert_near(found, torch.autograd.functional.jacobian(lambda c: squared_solution(1.0, 1.0, double(TIMES) / c), c))


@pytest.mark.parametrize("is_singular", [False, True])
@TRAINS_ITS_ZEROS
def test_a_plan_reads_the_matrix_at_each_call(rig, is_singular):
    mass, y0 = rig.leaf([[2.0, 0.0], [0.0, 0.0 if is_singular else 1.0]]), rig.tensor([1.0, 0.0])
    plan = oa.prepare(lambda t, y: -y, y0, TIMES, mass=mass, engine=rig.engine, **STIFF)
    for _ in range(3):
        with torch.no_grad():
            mass *= 1.5
        check(plan(y0, TIMES).ys[:, 0], torch.exp(-rig.tensor(TIMES) / mass[0, 0]), [mass], 1e-4)


@pytest.mark.parametrize("last", [0.0, 1.0])
@TRAINS_ITS_ZEROS
def test_a_repeated_solve_reads_the_matrix_and_repairs_its_start(fused, last):
    for c in (1.0, 2.0, 3.0, 4.0):
        mass, y0 = fused.leaf([[c, 0.0], [0.0, last]]), fused.tensor([1.0, 1.0])
        found = oa.gradient(lambda ys: ys[-1, 0], lambda t, y: -y, y0, [0, 1], mass=mass, engine="fused", **STIFF)
        (of_mass,) = found.params.values()
        assert_near(of_mass[0, 0], math.exp(-1 / c) / c**2)
        assert found.solution.ys[0].tolist() == [1, last]


@pytest.mark.slow
@TRAINS_ITS_ZEROS
def test_a_compiled_model_differentiates_the_matrix():
    mass, y0 = (2 * double(SEMI_EXPLICIT)).requires_grad_(), double([1.0, 0.0])
    plan = oa.prepare(squared(), y0, double(TIMES), mass=mass, engine="eager", **LOOSE)
    torch.compile(lambda y0, t: plan(y0, t).ys, fullgraph=True, backend="aot_eager")(y0, double(TIMES))[
        -1, 0
    ].backward()
    assert_near(mass.grad[0, 0], 1 / 9)


@pytest.mark.slow
def test_a_relaxation_oscillator(fused):
    """Van der Pol's equation with its cubic as an algebraic variable, through a fast transition."""

    def f(t, y):
        return torch.stack([mu * (y[1] - y[2]), -y[0] / mu, y[0] ** 3 / 3 - y[0] - y[2]])

    def reference(mu):
        x = integrate(lambda t, y: [mu[0] * (y[1] - y[0] ** 3 / 3 + y[0]), -y[0] / mu[0]], [2, 2 / 3], [0, 120])[-1, 0]
        return x**3 / 3 - x

    mu, y0, diagonal = fused.leaf(100.0, torch.float64), *fused.tensor([[2, 2 / 3, 0], [1, 1, 0]], torch.float64)
    fused.solve(f, y0, [0, 120], mass=diagonal.diag(), rtol=1e-5, **STIFF).ys[-1, 2].backward()
    assert_near(mu.grad, differences(reference, [100.0])[0], 1e-3)


def test_float32_follows_an_algebraic_variable_through_zero(rig):
    """Rounding of the time and of the large terms exceeds `atol` there."""

    def f(t, y):
        return torch.stack([-y[0], (100 * y[0] + y[1]) - 5 * torch.sin(t) - 100 * torch.exp((10 - t) / 1e3)])

    t = np.linspace(10, 20, 7)
    solution = rig.solve(f, rig.tensor([1.0, 0.0]), t, mass=rig.tensor([[1e3, 0.0], [0.0, 0.0]]), **STIFF)
    assert_near(solution.ys[:, 1], 5 * np.sin(t))
    assert solution.stats.steps + solution.stats.rejected < 200


def test_a_resting_oscillator_gets_the_gradient_of_a_moving_one():
    def f(t, y):
        return torch.stack([y[1], -100 * y[2], torch.sinh(y[0]) - y[2]])

    y0 = double([0.0, 0.0, 0.0], True)
    oa.solve(f, y0, [0, 2], mass=torch.diag(double([1.0, 1.0, 0.0])), rtol=1e-4, **STIFF).ys[-1, 2].backward()
    assert_near(y0.grad, [math.cos(20), math.sin(20) / 10, 0], 1e-2)


def pendulum(index):
    def f(t, y):
        x, z, u, w, force = y
        position, speed = x**2 + z**2 - 1, x * u + z * w
        constraint = {3: position, 2: speed, 1: u**2 + w**2 - force * (x**2 + z**2) - z}[index]
        return torch.stack([u, w, -force * x, -force * z - 1, constraint])

    return f


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("index", [2, 3])
def test_a_higher_index_is_named(index, is_mixed):
    mass, y0 = torch.diag(double([1.0, 1.0, 1.0, 1.0, 0.0])), double([0.6, -0.8, 0.0, 0.0, 0.8])
    left = torch.eye(5, dtype=y0.dtype) + is_mixed * torch.rand(5, 5, dtype=y0.dtype)
    with pytest.raises(ValueError, match=f"has index {index}"):
        oa.solve(lambda t, y: left @ pendulum(index)(t, y), y0, [0, 1], mass=left @ mass, **STIFF)


def test_the_pendulum_of_index_one():
    mass, y0 = torch.diag(double([1.0, 1.0, 1.0, 1.0, 0.0])), double([0.6, -0.8, 0.0, 0.0, 0.0])
    angle = integrate(lambda t, x: [x[1], -math.sin(x[0])], [math.asin(0.6), 0], TIMES)[:, 0]
    assert_near(oa.solve(pendulum(1), y0, TIMES, mass=mass, **LOOSE).ys[:, 0], np.sin(angle), 1e-6)


def test_equations_without_a_solution_are_named():
    def solve(constraint, y0=(1.0, 1.0), **options):
        def f(t, y):
            return torch.stack([-1 + 0 * y[..., 0], constraint(*y.unbind(-1))], dim=-1)

        return oa.solve(f, double(y0), [0, 2], mass=double(SEMI_EXPLICIT), rtol=1e-3, **options, **STIFF)

    with pytest.raises(ValueError, match="undetermined"):
        solve(lambda x, z: 0 * z)
    with pytest.raises(oa.SolveError, match="found no state at t=0"):
        solve(lambda x, z: z**2 + x)
    with pytest.raises(oa.StepSizeUnderflow, match=r"t=(1|0\.999).*algebraic equations"):
        solve(lambda x, z: z**2 - x)
    k = double(1.0, True)
    solution = solve(lambda x, z: z**2 - k * x, [[-1.0, 1.0], [6.0, 1.0]], per_sample=True, throw=False)
    assert solution.success.tolist() == [False, True]
    assert_near(torch.autograd.grad(solution.ys[-1, 1, 1], k)[0], 1.0, 1e-3)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"method": "tsit5"}, ValueError, 'needs method="kvaerno5"'),
        ({"mass": torch.ones(2)}, ValueError, "torch.diag"),
        ({"mass": torch.ones(3, 2, 2)}, ValueError, r"has shape \(3, 2, 2\)"),
        ({"mass": double(REGULAR)}, TypeError, "same dtype"),
        ({"mass": REGULAR}, TypeError, "as_tensor"),
        ({"mass": np.eye(2)}, TypeError, "not an ndarray"),
        ({"mass": torch.eye(2).to_sparse()}, TypeError, "to_dense"),
        ({"f": lambda t, y: 0}, TypeError, "returned an int"),
        ({"mass": lambda t: 1}, TypeError, "constant"),
        ({"mass": torch.full((2, 2), math.nan)}, ValueError, "not finite"),
        ({"mass": torch.tensor([[1, 1], [1, 1 + 1e-5]])}, oa.AccuracyWarning, "nearly singular"),
        ({"y0": torch.ones(200, 2)}, NotImplementedError, "per_sample=True"),
        ({"f": lambda t, y: y[:1]}, ValueError, "f returned shape"),
        ({"f": lambda y: y}, TypeError, r"called as f\(t, y\)"),
        ({"event": oa.Event(lambda t, y: y[0] - 0.5, reset=lambda t, y: 2 * y)}, NotImplementedError, "an event"),
        ({"event": lambda t, y: y[0] - 0.5, "stops": [0.5]}, NotImplementedError, "an event"),
        ({"stops": torch.tensor([0.5], requires_grad=True)}, NotImplementedError, "time can move"),
        ({"jumps": oa.Jumps(torch.ones(1, requires_grad=True), add=torch.ones(1))}, NotImplementedError, "can move"),
        ({"jumps": oa.Jumps([1.0, 1.0], update=lambda k, t, y: 2 * y)}, NotImplementedError, "same time"),
        ({"stops": [0.5], "engine": "graph"}, ValueError, "many iterations"),
    ],
)
def test_what_cannot_be_solved_is_refused(options, kind, message):
    given = {"f": squared(), "y0": torch.ones(2), "t": [0, 2], "mass": torch.tensor(SEMI_EXPLICIT), **STIFF}
    with pytest.raises(kind, match=message):
        oa.solve(**given | {"engine": "eager"} | options)


def test_inference_mode_and_an_empty_batch():
    with torch.inference_mode():
        ys = oa.solve(squared(), double([1.0, 0.0]), [0, 1], mass=2 * double(SEMI_EXPLICIT), **LOOSE).ys
    assert_near(ys[-1], [2 / 3, 4 / 9])
    assert oa.solve(squared(), torch.ones(0, 2), TIMES, mass=torch.tensor(SEMI_EXPLICIT), **STIFF).ys.shape == (3, 0, 2)


def test_a_layer_trains_its_matrix():
    layer = oa.NeuralODE(lambda t, y: -y, mass=torch.nn.Parameter(torch.eye(1)), **STIFF).double()
    layer(double([1.0])).sum().backward()
    assert_near(as_vector([x.grad for x in layer.parameters()]), [math.exp(-1)])


@pytest.mark.parametrize("keys", [(0, 1), ("to", "a.b")])
def test_a_layer_owns_the_tensors_in_a_nested_mass_or_jump(keys):
    def nested(*parts):
        return parts if keys == (0, 1) else dict(zip(keys, parts, strict=True))

    def make(value):
        c, dose = (torch.nn.Parameter(torch.full(shape, value)) for shape in ((), (1, 1)))
        jumps = oa.Jumps([0.5], add=nested(dose, torch.zeros(1, 1)))
        mass = nested(c, torch.zeros(1, 1))
        return oa.NeuralODE(lambda t, y: nested(-y[keys[1]], y[keys[0]] - y[keys[1]]), mass=mass, jumps=jumps, **LOOSE)

    layer = make(5.0).double()
    layer.load_state_dict(make(1.0).state_dict())
    layer(nested(double([1.0]), double([1.0])))[keys[0]].sum().backward()
    of_dose, of_mass = (x.grad for x in layer.parameters())
    assert len(layer.state_dict()) == 2
    assert_near(as_vector([of_dose, of_mass]), [math.exp(-0.5), math.exp(-1) + math.exp(-0.5) / 2], 1e-4)


def test_a_layer_converts_a_constant_matrix():
    layer = oa.NeuralODE(lambda t, y: -y, mass=2 * torch.eye(1), **STIFF).double()
    assert_near(layer(double([1.0])), [math.exp(-0.5)])
    assert not layer.state_dict()


def test_the_drop_in_does_not_ignore_a_mass():
    with pytest.raises(ValueError, match=r"Use solve\("):
        oa.odeint(squared(), torch.ones(2), torch.tensor(TIMES), options={"mass": torch.eye(2)}, **STIFF)


@pytest.mark.parametrize("small", [3e-12, 1e-12, 1e-14])
def test_a_capacitance_that_rounding_has_lost_gives_a_warning(small):
    def start(dtype):
        incidence = torch.tensor([[1, 0], [-1, 1], [0, -1]], dtype=dtype)
        mass = incidence * torch.tensor([1e-5, small], dtype=dtype) @ incidence.T
        return oa.solve(lambda t, y: -y, torch.tensor([1, 2, 6], dtype=dtype), [0], mass=mass, **STIFF).ys[0]

    with pytest.warns(oa.AccuracyWarning, match="small capacitance"):
        start(torch.float32)
    assert_near(start(torch.float64), [-2.0, -1.0, 3.0], 1e-5)


@pytest.mark.parametrize("current", [1e-4, 1e-3, 3e-3, 1e-2])
def test_a_diode_is_found_from_a_guess_of_zero_in_float32(current):
    def f(t, y):
        return -y[0], 1e-14 * torch.expm1(y[1] / 0.025) - current * y[0]

    z = oa.solve(f, (torch.ones(1), torch.zeros(1)), [0], mass=(1, 0), **STIFF).ys[1]
    assert z.item() == pytest.approx(0.025 * math.log1p(current / 1e-14), rel=1e-5)


@pytest.mark.slow
def test_the_audit_compares_with_the_same_equations():
    c = torch.tensor(2.0, requires_grad=True)
    report = oa.audit(lambda t, y: (-y[1], y[0] - y[1]), (torch.ones(1), torch.ones(1)), [0, 1], mass=(c, 0), **STIFF)
    assert not report.findings


def test_a_random_dae_is_refused():
    with pytest.warns(oa.AccuracyWarning), pytest.raises(NotImplementedError, match="random"):
        oa.solve(lambda t, y: torch.rand(2) - y, torch.ones(2), TIMES, mass=torch.tensor(SEMI_EXPLICIT), **STIFF)


def test_torch_func_refuses_a_singular_matrix():
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda y0: oa.solve(squared(), y0, TIMES, mass=0, **STIFF).ys.sum())(torch.ones(2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("size", "rank"), [(2, 1), (5, 3), (12, 11), (40, 20), (12, 12)])
def test_the_rank_is_found_in_any_units(size, rank, dtype):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(100, size, size)))[0][:, :rank].astype(dtype) for _ in range(2))
    rows, columns = (10 ** random.uniform(-6, 6, shape) for shape in ((100, size, 1), (100, 1, size)))
    matrices = (rows * (left.swapaxes(1, 2) @ right) * columns).astype(dtype).astype(float)
    pivots = find_pivots(matrices, np.finfo(dtype).eps)
    assert (pivots.rows.sum(axis=1) == rank).all() and rank_misfit(matrices, pivots) < np.finfo(dtype).eps ** 0.5
