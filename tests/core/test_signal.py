"""`Signal` against SciPy and torchcde, on its own and inside a solve."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline, PPoly, interp1d
from support.helpers import assert_near, loss_of, slow, to_numpy
from torch import nn

import odeadjoint as oa
from odeadjoint.core.signal import Signal

KINDS = ["previous", "linear", "cubic"]
NAN = float("nan")


def samples(count=9, rows=3, channels=2, own_times=False, gaps=False):
    """Irregular times in about [0, count / 4], and values of shape (count, rows, channels)."""
    rng = np.random.default_rng(0)
    times = rng.uniform(0.05, 0.45, (count, rows) if own_times else count).cumsum(0)
    values = rng.normal(size=(count, rows, channels))
    if gaps:
        values[(rng.random(values.shape) < 0.35) & (np.arange(count) != 2)[:, None, None]] = NAN
        if own_times:
            times[-3:, 0] = times[0, 1] = times[4, 2] = NAN
    return times, values


def polynomial(times, values, kind):
    """SciPy's interpolant of one series, with constant pieces before and after it."""
    known = ~np.isnan(times + values)
    x, y = times[known], values[known]
    c = np.zeros((4, len(x) + 1))
    c[3] = [y[0], *y]
    if kind == "linear":
        c[2, 1:-1] = np.diff(y) / np.diff(x)
    if kind == "cubic" and len(x) > 1:
        c[:, 1:-1] = CubicSpline(x, y, bc_type="natural").c
    return PPoly(c, [x[0] - 1, *x, x[-1] + 1])


def expected(times, values, kind, t, order=0):
    """Shape (len(t), rows, channels)."""
    times = np.broadcast_to(times.reshape(len(times), -1), values.shape[:2])
    series = [[polynomial(times[:, b], x, kind)(t, order) for x in values[:, b].T] for b in range(values.shape[1])]
    return np.moveaxis(series, -1, 0)


def test_single_series_agree_with_numpy_and_scipy():
    times, values = samples()
    values, t = values[:, 0, 0], np.concatenate([times, np.linspace(times[0], times[-1], 50)])
    assert_near(Signal(times, values)(t), np.interp(t, times, values), 1e-14)
    assert_near(Signal(times, values, "previous")(t), interp1d(times, values, "previous")(t), 0)
    assert_near(Signal(times, values, "cubic")(t), CubicSpline(times, values, bc_type="natural")(t), 1e-14)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("own_times", [False, True])
@pytest.mark.parametrize("gaps", [False, True])
def test_values_and_derivatives_agree_with_scipy(eager, kind, own_times, gaps):
    times, values = (x.astype(np.float32) for x in samples(own_times=own_times, gaps=gaps))
    t = np.concatenate([times[~np.isnan(times)], np.linspace(-1, 4, 41, dtype=np.float32)])
    u = Signal(torch.tensor(times), eager.tensor(values), kind)
    for order, function in enumerate([u, u.derivative]):
        exact = expected(times.astype(float), values.astype(float), kind, t, order)
        assert_near(function(eager.tensor(t)[:, None]), exact, 1e-5)
        assert_near(function(eager.tensor(t[3])), exact[3], 1e-5)
        assert_near(function(float(t[3])), exact[3], 1e-5)
        assert_near(function(eager.tensor(t[[1, 5, 7]])), exact[[1, 5, 7], [0, 1, 2]], 1e-5)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 33, 65, 1000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_splines_of_any_length_are_exact_to_rounding(count, dtype, tolerance):
    rng = np.random.default_rng(0)
    times, values = (10 ** rng.uniform(-2, 0, count)).cumsum().astype(dtype), rng.normal(size=count).astype(dtype)
    t = np.linspace(-1, times[-1] + 1, 3000).astype(dtype)
    exact = polynomial(times.astype(float), values.astype(float), "cubic")
    assert_near(Signal(times, values, "cubic")(t), exact(t), tolerance)


@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_gaps_agree_with_torchcde(kind):
    torchcde = pytest.importorskip("torchcde")
    times, values = map(torch.tensor, samples(gaps=True))
    values[0], values[-1] = 1.0, -1.0
    fit, interpolant = {
        "linear": (torchcde.linear_interpolation_coeffs, torchcde.LinearInterpolation),
        "cubic": (torchcde.natural_cubic_coeffs, torchcde.CubicSpline),
    }[kind]
    theirs, ours = interpolant(fit(values.transpose(0, 1), times), times), Signal(times, values, kind)
    for t in torch.linspace(times[0] + 0.01, times[-1] - 0.01, 20, dtype=torch.float64):
        assert_near(ours(t), theirs.evaluate(t), 1e-12)
        assert_near(ours.derivative(t), theirs.derivative(t), 1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_one_finite_value_is_a_constant(kind):
    for u in (Signal([1], [3], kind), Signal([0, 1, 2], [NAN, 3, NAN], kind), Signal([NAN, 1], [np.inf, 3], kind)):
        assert u([-1, 0.5, 1, 1.5, 9]).tolist() == [3] * 5 and u.derivative([-1, 1, 9]).tolist() == [0] * 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("own_times", "gaps"), [(False, False), (False, True), (True, True)])
def test_gradients_agree_with_finite_differences(kind, own_times, gaps):
    def evaluate(times, values, t):
        u = Signal(times, values, kind)
        return u(t) + u.derivative(t).sin()

    times, values = samples(6, own_times=own_times, gaps=gaps)
    inputs = [torch.tensor(x, requires_grad=True) for x in (times, values, np.linspace(-0.2, 2, 8)[:, None])]
    assert torch.autograd.gradcheck(evaluate, inputs, fast_mode=True)
    assert torch.autograd.gradcheck(lambda *xs: evaluate(*(1 * x for x in xs)), inputs, fast_mode=True)


def test_shapes():
    times = torch.arange(5.0)
    for of_times, of_values, of_t, result in [
        ((5,), (5,), (), ()),
        ((5,), (5,), (7, 2), (7, 2)),
        ((5,), (5, 3), (7,), (7, 3)),
        ((5,), (5, 1), (1,), (1, 1)),
        ((5,), (5, 7, 3), (7,), (7, 3)),
        ((5,), (5, 7, 3), (9, 1), (9, 7, 3)),
        ((5,), (5, 1, 3), (3,), (3, 3)),
        ((5,), (5, 1, 3, 2), (3,), (3, 3, 2)),
        ((5, 1), (5, 7), (7,), (7,)),
        ((5, 1), (5, 1), (7,), (7,)),
        ((5, 7), (5, 7), (), (7,)),
        ((5, 7), (5, 7, 3, 2), (9, 7), (9, 7, 3, 2)),
    ]:
        own = times[:, None].expand(of_times) if len(of_times) == 2 else times
        for kind in KINDS:
            u = Signal(own, torch.rand(of_values), kind)
            assert u(torch.rand(of_t)).shape == u.derivative(torch.rand(of_t)).shape == result


def test_the_meaning_of_t_never_depends_on_a_coincidence_of_sizes():
    with pytest.raises(ValueError, match=r"times\[:, None\].*values\[:, None\]"):
        Signal([0, 1], torch.rand(2, 3))(torch.rand(3))
    with pytest.raises(ValueError, match=r"batch of 3 rows.*t\[:, None\]"):
        Signal([0, 1], torch.rand(2, 3, 4))(torch.rand(5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.complex64])
def test_results_have_the_dtype_and_device_of_the_values(eager, dtype):
    u = Signal(torch.tensor([1000, 1000.1, 1000.2], dtype=torch.float64), eager.tensor([1, NAN, 3], dtype), "cubic")
    for t in (1000.1, np.float64(1000.1), np.array(1000.1), torch.tensor(1000.1, dtype=torch.float64)):
        assert (u(t).dtype, u(t).device, u(t).shape) == (dtype, u.values.device, ()) and abs(u(t).item() - 2) < 1e-3


def test_lists_and_arrays():
    assert Signal([0, 2], [0, 1])(1).dtype == Signal(np.arange(2.0), torch.arange(2))(1).dtype == torch.float32
    assert Signal([0, 2], np.ones(2))(1).dtype == Signal(torch.arange(2.0).double(), [0, 1])(1).dtype == torch.float64
    assert Signal(range(3), np.ma.masked_equal([0, -99, 2], -99))(torch.tensor(1)) == 1
    assert Signal(np.arange(3.0), np.arange(3.0)[::-1])(0.5) == 1.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 2, 1], [1, 2, 3]), "1 follows 2"),
        (([0, 1, NAN, 1], [1, 2, 3, 4]), "1 is repeated"),
        (([[0, 1], [1, 0]], [[1, 2], [3, 4]]), "0 follows 1 in row 1"),
        (([0, np.inf], [1, 2]), "must be finite"),
        (([0, 1], [1, -np.inf]), r"values\[1\].*infinite"),
        (([0, 1], [1, 2, 3]), "must start with the dimensions"),
        ((np.zeros((1, 2)), np.zeros((1, 3))), "must start with the dimensions"),
        (([], []), "not be empty"),
        ((0, 1), r"shape \(N,\)"),
        (([0, 1], [1, 2], "cubical"), "Did you mean 'cubic'"),
        (([0, 1], [[1, NAN], [2, NAN]]), r"values\[:, 1\].*no sample"),
        (([[0, NAN], [1, NAN]], [[1, 2], [3, 4]]), r"values\[:, 1\].*no sample"),
        (([NAN, 1], [1, NAN]), r"values\[:\].*no sample"),
        (([1e9, 1e9 + 1], [1, 2]), "cannot tell the times"),
        (([0, 1e15, 2e15], [1, 2, 1], "cubic"), "too far apart"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        Signal(*arguments)


def test_times_that_rounding_distorts_give_a_warning():
    with pytest.warns(oa.AccuracyWarning, match="Subtract the first time"):
        Signal([1e6, 1e6 + 0.1], [1, 2])


def test_a_list_does_not_lose_a_gradient():
    with pytest.raises(TypeError, match=r"torch\.stack"):
        Signal([0, torch.ones((), requires_grad=True)], [1, 2])


def test_data_that_were_written_to_are_refused():
    values = torch.ones(2)
    u = Signal([0, 1], values)
    values += 1
    with pytest.raises(RuntimeError, match="Make a new Signal"):
        u(0.5)


def test_a_leaf_is_read_in_each_call():
    values = torch.tensor([[0.0, 1.0]], requires_grad=True)
    u = Signal([0, 1], values[0])
    for step in range(3):
        assert u(0.25).item() == 0.25 + step
        u(0.25).backward()
        values.data += 1
    assert values.grad.tolist() == [[2.25, 0.75]]


def test_a_tensor_may_come_to_require_grad():
    values = torch.ones(2)
    u = Signal([0, 1], values)
    assert torch.autograd.grad((values.requires_grad_(), u(0.25))[1], values)[0].tolist() == [0.75, 0.25]


def test_trained_times_that_cross_are_loud(native):
    times, y0 = native.leaf([0, 1, 2]), native.tensor([0])
    u = Signal(times, native.tensor([1, 2, 3]))
    plan = oa.prepare(lambda t, y: u(t) - y, y0, [0, 2], engine=native.engine)
    with torch.no_grad():
        times[1] = 3
    with pytest.raises((oa.NotFinite, ValueError), match=r"NaN|must increase"):
        plan(y0, [0, 2])
    with pytest.raises(ValueError, match="2 follows 3"):
        u(0.5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_follows_the_copy_of_its_model(duplicate):
    model = nn.Module()
    model.values = nn.Parameter(torch.tensor([0.0, 2.0]))
    model.u, model.data = Signal([0, 1], model.values, "cubic"), Signal(np.arange(3), [0, NAN, 4])
    other = duplicate(model)
    other.load_state_dict({"values": torch.tensor([0.0, 4.0])})
    assert (model.u(0.5), other.u(0.5), other.data(0.5), other.u.kind) == (1, 2, 1, "cubic")


def test_transforms():
    times, values = samples(gaps=True)
    found = torch.func.vmap(lambda x: Signal(times, x, "cubic")(1.0), in_dims=1)(torch.tensor(values))
    assert_near(found, expected(times, values, "cubic", [1.0])[0], 1e-13)
    assert torch.func.grad(lambda x: Signal([0, 1], x)(0.25))(torch.ones(2)).tolist() == [0.75, 0.25]


def integral_weights(times, kind):
    """The integral over all of `times` is linear in the values, with these weights."""
    return np.array([polynomial(times, x, kind).integrate(times[0], times[-1]) for x in np.eye(len(times))])


@pytest.mark.parametrize("kind", [slow("previous"), "linear", slow("cubic")])
@pytest.mark.parametrize("prepared", [False, True])
def test_training_the_values(rig, kind, prepared):
    if kind == "cubic":
        rig.require_real_device("it takes minutes to fit a spline in every call")
    times = np.array([0, 0.5, 0.75, 1.5, 2])
    exact, weights = np.array([1.0, -1, 2, 0, 1]), integral_weights(times, kind)
    values, y0, options = rig.leaf(exact), rig.tensor([0]), {"engine": rig.engine, "rtol": 1e-6, "stops": times}
    u, optimizer = Signal(times, values, kind), torch.optim.SGD([values], lr=0.1)

    def f(t, y):
        return u(t).expand_as(y)

    solve = oa.prepare(f, y0, [0, 2], **options) if prepared else lambda *x: oa.solve(f, *x, **options)
    for _ in range(4):
        optimizer.zero_grad()
        solve(y0, [0, 2]).ys[-1].square().sum().backward()
        optimizer.step()
        exact = exact - 0.2 * (weights @ exact) * weights
        assert_near(values, exact)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_new_signal_in_args_for_each_batch(rig, prepared):
    def f(t, y, u):
        return u(t)

    times, y0 = np.array([0, 0.5, 0.75, 1.5, 2]), rig.tensor([0, 0, 0])
    options = {"engine": rig.engine, "stops": times}
    plan = oa.prepare(f, y0, [0, 2], args=(Signal(times, rig.leaf(np.ones((5, 3))) * 1),), **options)
    for _ in range(4):
        values = rig.leaf(torch.randn(5, 3))
        u = Signal(times, values * 1)
        ys = (plan(y0, [0, 2], u) if prepared else oa.solve(f, y0, [0, 2], args=(u,), **options)).ys
        weights = integral_weights(times, "linear")
        assert_near(ys[-1], weights @ to_numpy(values))
        assert_near(torch.autograd.grad(ys[-1].sum(), values)[0], np.tile(weights[:, None], 3))


@pytest.mark.parametrize(("per_sample", "own_times"), [(False, False), slow(True, False), (True, True)])
def test_a_neural_cde(rig, per_sample, own_times):
    times, values = samples(7, rows=5, channels=2, own_times=own_times)
    net, y0 = nn.Sequential(nn.Linear(3, 6), nn.Tanh()).to(rig.device), rig.leaf(torch.randn(5, 3))
    u = Signal(times, rig.tensor(values), "cubic")
    ys = rig.solve(
        lambda t, y: (net(y).view(5, 3, 2) @ u.derivative(t)[..., None]).squeeze(-1),
        y0,
        [0.5, 1.0],
        per_sample=per_sample,
        rtol=1e-6,
    ).ys
    weight, bias = (to_numpy(x).astype(float) for x in net.parameters())
    knots = np.broadcast_to(times.reshape(7, -1), (7, 5))
    paths = [[polynomial(knots[:, b], x, "cubic").derivative() for x in values[:, b].T] for b in range(5)]

    def reference(start):
        def f(t, y):
            slopes = np.array([[x(t) for x in row] for row in paths])
            return (np.tanh(y.reshape(5, 3) @ weight.T + bias).reshape(5, 3, 2) @ slopes[..., None]).ravel()

        end = solve_ivp(f, (0.5, 1), start.ravel(), rtol=1e-10, atol=1e-10).y[:, -1]
        return torch.tensor(np.stack([start, end.reshape(5, 3)]))

    start, direction = to_numpy(y0).astype(float), np.random.default_rng(0).normal(size=(5, 3))
    assert_near(ys, reference(start))
    change = loss_of(reference(start + 1e-3 * direction) - reference(start - 1e-3 * direction)) / 2e-3
    assert_near((to_numpy(torch.autograd.grad(loss_of(ys), y0)[0]) * direction).sum(), change, 1e-3)
