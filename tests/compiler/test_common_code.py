"""Counters, tables and branches on time, as people write them, on the compiled engines."""

import collections
import math

import numpy as np
import pytest
import torch
import torchcde
from support.helpers import CountingDecay, assert_like_eager, assert_near, sources_built
from torch import nn

import odeadjoint as oa


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.nfe, self.counts = 0, collections.Counter(calls=0)
        self.register_buffer("evaluations", torch.tensor(0.0))


def test_counters_count_the_evaluations(native):
    model, k, total = Counted().to(native.device), native.leaf(1.0), 0

    def f(t, y):
        nonlocal total
        model.nfe, total = model.nfe + 1, total + 0.5
        model.counts["calls"] += 2
        model.evaluations += 1
        return -k * y

    for _ in range(8):  # so through traces, guards and the short way
        model.nfe = model.counts["calls"] = total = 0
        model.evaluations.zero_()
        solution = native.solve(f, native.tensor([1.0, 2.0]), [0, 1])
        count = solution.stats.f_evals
        assert (model.nfe, model.counts["calls"], total, model.evaluations) == (count, 2 * count, count / 2, count)
        assert type(model.nfe) is int and count > 6 * solution.stats.steps
        assert_near(torch.autograd.grad(solution.ys[1].sum(), k)[0], -3 / math.e)


def test_a_plan_keeps_counting():
    f = CountingDecay()
    plan = oa.prepare(f, torch.ones(2), [0, 1])
    for _ in range(3):
        f.calls = 0
        stats = plan(torch.ones(2), [0, 1]).stats
        assert f.calls == stats.f_evals
    assert stats.engine == "fused"


@pytest.mark.parametrize(
    "use",
    [
        lambda n: 1 + (n > 30),
        lambda n: ([1] * 30 + [2] * 9999)[n],
        lambda n: 1 + (n == 30),
        lambda n: 1 + 0 * len(f"{n}"),
    ],
)
def test_a_count_that_f_reads_is_no_counter(use):
    state = {"n": 0}

    def f(t, y):
        state["n"] += 1
        return -use(state["n"]) * y

    with pytest.raises(ValueError, match=r"side effect: it changes `state\.n`"):
        oa.solve(f, torch.ones(2), [0, 1], engine="fused")
    assert type(state["n"]) is int


def test_a_tensor_that_f_adds_to_and_reads_is_no_counter():
    count = torch.zeros(())
    with pytest.raises(ValueError, match="writes to a tensor that outlives the call"):
        oa.solve(lambda t, y: -y * count.add_(1).clamp(max=1), torch.ones(2), [0, 1], engine="fused")


@pytest.mark.parametrize("holder", ["number", "tensor", "array", "iterator"])
def test_an_attempt_to_compile_leaves_a_position_that_f_reads_alone(holder):
    """Each Euler step takes the next input."""
    inputs, state = torch.arange(20.0), {}

    def f(t, y):
        if holder == "iterator":
            return next(state["k"]) + 0 * y
        state["k"] += 1
        return inputs[state["k"] - 1] + 0 * y

    starts = {
        "number": int,
        "tensor": lambda: torch.tensor(0),
        "array": lambda: np.array(0),
        "iterator": inputs.__iter__,
    }
    oa.clear_graph_cache()
    with pytest.warns(oa.PerformanceWarning):
        for _ in range(4):
            state["k"] = starts[holder]()
            assert_near(oa.solve(f, torch.zeros(1), [0, 1], method="euler", dt=0.1).ys[1], [4.5])


def test_counters_beside_a_branch_on_time(native):
    model = Counted().to(native.device)

    def f(t, y):
        model.nfe += 1
        model.evaluations += 1
        return -2 * y if t > 0.5 else -y

    for _ in range(6):
        model.nfe = int(model.evaluations.zero_())
        solution = native.solve(f, native.tensor([1.0]), [0, 1])
        assert model.nfe == model.evaluations == solution.stats.f_evals
    assert_near(solution.ys[1], [math.exp(-1.5)])


@pytest.mark.parametrize(("is_late", "end", "expected"), [(False, 0.5, 2), (False, 1, 3), (True, 0.5, 0), (True, 1, 1)])
def test_a_counter_on_one_branch_counts_only_that(is_late, end, expected):
    count = torch.tensor(0)

    def f(t, y):
        if bool(t > 0.5) == is_late:
            count.add_(1)
        return -y

    for engine in ("eager", "auto", "auto"):
        count.zero_()
        oa.solve(f, torch.ones(1), [0, end], method="euler", dt=0.25, engine=engine)
        assert count == expected


def test_a_tensor_counter_in_a_solve_that_checks_its_scale():
    count = torch.tensor(0)
    solution = oa.solve(lambda t, y: (count.add_(1), -y)[1], torch.tensor([1.0, 1e-9]), [0, 1], engine="eager")
    assert_near(solution.ys[1, 1] * 1e9, 1 / math.e)


def test_noise_that_the_first_call_draws_and_keeps(fused):
    noise, y0 = {"e": None}, fused.tensor([1.0, 2.0])

    def f(t, y):
        if noise["e"] is None:
            noise["e"] = torch.rand_like(y)
        return -noise["e"] * y

    for seed in range(7):
        noise["e"], _ = None, torch.manual_seed(seed)
        ys, _ = fused.solve(f, y0, [0, 1]).ys, torch.manual_seed(seed)
        assert_near(ys[1], (y0 * (-torch.rand_like(y0)).exp()).cpu())


def interpolating(knots, u):
    def f(t, y):
        k = torch.searchsorted(knots, t.detach().contiguous()).clamp(1, len(knots) - 1)
        w = (t - knots[k - 1]) / (knots[k] - knots[k - 1])
        return (1 - w) * u[k - 1] + w * u[k]

    return f


def test_an_interpolated_table_with_its_gradient(native):
    knots, u = native.tensor([0, 0.3, 0.5, 1.2], torch.float64), native.leaf(torch.randn(4, 3, 2), torch.float64)
    ys = native.solve(interpolating(knots, u), torch.zeros_like(u[0]), [0, 1.2], stops=[0.3, 0.5]).ys
    assert_near(ys[1], np.trapezoid(u.numpy(force=True), knots.numpy(force=True), axis=0), 1e-9)
    assert_near(torch.autograd.grad(ys[1, 0, 0], u)[0][:, 0, 0], [0.15, 0.25, 0.45, 0.35], 1e-9)


def test_tables_of_any_length_share_their_kernels(fused):
    with sources_built() as sources:
        for length, rows in [(5, 3), (12, 6), (100_000, 4)]:
            knots = fused.tensor(np.linspace(0, 1, length), torch.float64)
            u = (3 * knots[:, None, None] ** 2 + fused.tensor(range(rows), torch.float64)[:, None]).expand(-1, -1, 2)
            solution = fused.solve(interpolating(knots, u), torch.zeros_like(u[0]), [0, 1], stops=knots[1:12])
            assert_near(solution.ys[1], np.trapezoid(u.numpy(force=True), dx=1 / (length - 1), axis=0), 1e-7)
            assert solution.stats.steps < 500
    assert len(sources) == 1


def test_an_index_that_leaves_its_table_is_loud(native):
    u = native.tensor([1.0, 2.0, 3.0])
    with pytest.raises((IndexError, oa.NotFinite)):
        native.solve(lambda t, y: (y + u[t.long()]).tanh(), native.tensor([0.0]), [0, 4], dt=0.25, method="euler")


def test_integers_beyond_the_floats_range_are_loud(fused):
    with pytest.raises(oa.NotFinite):
        fused.solve(
            lambda t, y: (t.long() * (2**24 - 1) + 2) % 2 + 0 * y, fused.tensor([0.0]), [0, 3], dt=1, method="euler"
        )


@pytest.mark.parametrize("kind", ["cubic", "linear"])
def test_torchcdes_paths(native, kind):
    x, weight = native.tensor(torch.randn(5, 6, 2), torch.float64), native.leaf(torch.randn(3, 6), torch.float64)
    cubic = torchcde.CubicSpline(torchcde.hermite_cubic_coefficients_with_backward_differences(x))
    path = cubic if kind == "cubic" else torchcde.LinearInterpolation(x)

    def f(t, y):
        return ((y @ weight).tanh().view(5, 3, 2) @ path.derivative(t)[..., None])[..., 0] + path.evaluate(t)[:, :1]

    y0 = native.leaf(torch.randn(5, 3), torch.float64)
    assert_like_eager(f, y0, [0, 5], [weight], engine=native.engine, method="midpoint", dt=0.4)


@pytest.mark.parametrize("options", [{}, {"dt": 1 / 64, "stops": [0.5, 1.5]}], ids=["adaptive", "fixed"])
def test_branches_on_time(native, options):
    """The root and the lookup are valid only on their own branches."""
    a, b, table = native.leaf(0.7, torch.float64), native.leaf(2.0, torch.float64), native.tensor([3.0], torch.float64)

    def f(t, y):
        if t < 0.5:
            return -a * y
        if t < 1.5:
            return b * (t - 0.25).sqrt() + 0 * y
        return table.gather(0, (t - 1.25).floor().long()[None] * 2).expand_as(y)

    ys, area = (
        native.solve(f, native.tensor([1.0, 1.0], torch.float64), [0, 2], **options).ys,
        (1.25**1.5 - 0.125) / 1.5,
    )
    assert_near(ys[1, 0], math.exp(-0.35) + 2 * area + 1.5, 1e-7)
    assert_near(torch.stack(torch.autograd.grad(ys[1, 0], [a, b])), [-0.5 * math.exp(-0.35), area], 1e-7)


def test_a_branch_on_time_with_a_state_in_parts(fused):
    k, y0 = fused.leaf(0.5), (fused.tensor(torch.ones(2000, 3)), fused.tensor(torch.zeros(2000)))
    ys = fused.solve(lambda t, y: (-k * y[0] if t > 0.5 else 0 * y[0], y[0][:, 0]), y0, [0, 1]).ys
    assert_near(torch.autograd.grad(ys[0][1, 7, 0], k)[0], -0.5 * math.exp(-0.25))


def test_a_branch_at_a_time_that_is_trained(native):
    onset = native.leaf(0.6, torch.float64)
    ys = native.solve(lambda t, y: -y if t > onset else 0 * y, native.tensor([1.0], torch.float64), [0, 1]).ys
    assert_near(torch.autograd.grad(ys[1, 0], onset)[0], math.exp(-0.4), 1e-6)


def test_a_window_between_trained_times_gives_no_warning(native):
    edges = native.leaf([0.4, 0.9], torch.float64)
    for solve in (oa.solve, native.solve):
        ys = solve(lambda t, y: 1 + 0 * y if edges[0] <= t < edges[1] else 0 * y, edges.new_zeros(1), [0, 2]).ys
        assert_near(torch.autograd.grad(ys[1, 0], edges)[0], [-1, 1], 1e-6)


def test_constants_that_are_not_finite_matter_only_on_a_branch_that_is_taken(native):
    volume, k, duration, y0 = native.leaf(10.0), native.leaf(0.0), native.tensor(0.0), native.leaf([1.0])

    def f(t, y):
        return 100 / duration / volume + y * (k - 1).log() if t < duration else -y / volume

    gradients = torch.autograd.grad(native.solve(f, y0, [0, 2]).ys[1, 0], [volume, k, y0])
    assert_near(torch.stack([x.sum() for x in gradients]), [0.02 * math.exp(-0.2), 0, math.exp(-0.2)])
    ys = native.solve(lambda t, y: k.sqrt() * y if t < 1 else -y, y0, [0, 2], dt=0.25).ys
    assert not torch.autograd.grad(ys[1, 0], k)[0].isfinite()


def test_a_change_on_a_later_branch_is_noticed(fused):
    late = {"rate": 1.0}

    def f(t, y):
        return -late["rate"] * y if t > 0.5 else -y

    for rate in [2.0] * 6 + [3.0]:
        late["rate"] = rate
        assert_near(fused.solve(f, fused.tensor([1.0]), [0, 1]).ys[1], [math.exp(-0.5 - rate / 2)])


def test_a_branch_that_is_never_taken_leaves_no_mark():
    seen, total = {"late": False}, torch.zeros(2)

    def flags(t, y):
        if t > 5:
            seen["late"] = True
        return -y

    def writes(t, y):
        return total.add_(y) if t > 5 else -y

    def raises(t, y):
        assert t < 5
        return -y

    def loops(t, y):
        while t > 5:
            t = t - 5
        return -y

    for f in (flags, writes, raises, loops):
        for _ in range(2):
            solution = oa.solve(f, torch.ones(2), [0, 1])
        assert solution.stats.engine == "eager"
        assert_near(solution.ys[1], [1 / math.e] * 2)
    assert not (seen["late"] or total.any())
