import math

import numpy as np
import pytest
import torch
from support.helpers import assert_near, decay

import odeadjoint as oa

UNIX = 1_798_000_000


@pytest.mark.parametrize(
    "t",
    [
        torch.tensor([1e3, 1e3 + 2]),
        torch.tensor([1e5, 1e5 + 2]),
        torch.tensor([1e6, 1e6 + 2]),
        torch.tensor([UNIX, UNIX + 2]),
        torch.tensor([UNIX + 0.25, UNIX + 2.25], dtype=torch.float64),
        [UNIX, UNIX + 2],
        np.array([UNIX * 10**9 + 1, UNIX * 10**9 + 3]),
    ],
    ids=str,
)
def test_a_late_start_costs_no_precision(rig, t):
    for adjoint in ("checkpoint", "interpolate", "backsolve")[: 1 if rig.engine == "fused" else None]:
        k = rig.leaf(1.0)
        final = rig.solve(lambda t, y, k: -k * y, rig.tensor(1.0), t, args=(k,), adjoint=adjoint).ys[-1]
        final.backward()
        assert_near(final, math.exp(-2), 2e-5)
        assert_near(k.grad, -2 * math.exp(-2))


def test_a_field_that_reads_a_coarse_time_gets_a_warning(rig):
    with pytest.warns(oa.AccuracyWarning, match="Shift time") as caught:
        oa.solve(lambda t, y: torch.cos(t) + 0 * y, rig.tensor(0.0), [1e6, 1e6 + 2], rtol=1e-3, engine=rig.engine)
    assert caught[0].filename == __file__


@pytest.mark.slow
def test_the_clock_does_not_drift_in_a_long_solve():
    with torch.no_grad():
        ys = oa.solve(lambda t, y: torch.stack([y[1], -y[0]]), torch.tensor([1.0, 0.0]), [0, 1000], rtol=1e-6).ys
    assert_near(ys[-1], [math.cos(1000), -math.sin(1000)], 7e-5)


def test_a_field_that_ends_with_the_interval(rig, adjoint):
    k = rig.leaf(1.0)
    final = rig.solve(lambda t, y: k * torch.sqrt(1 - t) + 0 * y, rig.tensor(0.0), [0, 1], adjoint=adjoint).ys[-1]
    final.backward()
    assert_near(final, 2 / 3, 2e-4)
    assert_near(k.grad, 2 / 3, 2e-4)


@pytest.mark.parametrize("t", [[0.1, 0.3], [0.7, -0.1], [100.1, 100.7], [0, 1e-9]])
def test_f_is_never_called_outside_the_interval(adjoint, t):
    seen = []

    def f(t, y):
        seen.append(t.item())
        return -y

    oa.solve(f, torch.ones(1, requires_grad=True), t, adjoint=adjoint).ys.sum().backward()
    assert min(t) <= min(seen) <= max(seen) <= max(t)


def test_nan_in_a_trial_step_is_a_rejection(rig, adjoint):
    y0 = rig.leaf(1.0)
    solution = rig.solve(lambda t, y: -torch.sqrt(y), y0, [0, 1.9], rtol=1e-3, adjoint=adjoint)
    solution.ys[-1].backward()
    assert solution.stats.rejected > 0
    assert solution.ys[-1].item() == pytest.approx(0.0025, abs=1e-4)
    assert y0.grad.item() == pytest.approx(0.05, abs=2e-3)


@pytest.mark.parametrize(
    "t",
    [
        [0, 0, 0.5, 0.5, 1, 1],
        torch.tensor([0, 1, 2]),
        range(3),
        (0.0, 1.0),
        np.linspace(1, -1, 5),
        [3.0],
        [2, 2],
        torch.tensor([0, 1], dtype=torch.bfloat16),
    ],
    ids=str,
)
def test_every_kind_of_time_grid(rig, adjoint, t):
    y0, k = rig.leaf([1.0, 2.0]), rig.leaf(1.0)
    solution = rig.solve(lambda t, y: -k * y, y0, t, adjoint=adjoint)
    elapsed = np.array([float(x) for x in t]) - float(t[0])
    assert_near(solution.ts.float(), elapsed + float(t[0]), 0)
    assert_near(solution.ys, np.exp(-elapsed)[:, None] * [1, 2])
    grads = torch.autograd.grad(solution.ys.sum(), [y0, k], materialize_grads=True)
    assert_near(grads[0], [np.exp(-elapsed).sum()] * 2)
    assert_near(grads[1], -3 * (elapsed * np.exp(-elapsed)).sum())


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ([torch.bfloat16], torch.float32),
        ([torch.complex64], torch.float32),
        ([torch.complex128], torch.float64),
        ([torch.float32, torch.float64], torch.float64),
    ],
    ids=str,
)
def test_a_list_of_times_comes_back_real_and_in_at_least_single_precision(dtypes, expected):
    y0 = [torch.ones(1, dtype=dtype) for dtype in dtypes]
    assert oa.solve(lambda t, y: [-x for x in y], y0, [0, 1]).ts.dtype == expected


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_state(eager, adjoint, shape, per_sample):
    y0, k = eager.leaf(torch.ones(shape)), eager.leaf(1.0)
    ys = oa.solve(lambda t, y: -k * y, y0, [0, 1, 2], adjoint=adjoint, per_sample=per_sample).ys
    grads = torch.autograd.grad(ys.sum(), [y0, k], materialize_grads=True)
    assert (ys.shape, grads[0].shape, grads[1]) == ((3, *shape), shape, 0)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_unit_of_time_does_not_matter(rig, scale):
    solution = rig.solve(lambda t, y: -y / scale, rig.tensor(1.0), [0, scale])
    assert_near(solution.ys[-1], math.exp(-1), 1e-5)
    assert solution.stats.steps < 8


def test_reversed_time_with_a_field_that_reads_it(rig, adjoint):
    k, times = rig.leaf(0.5), np.array([2, 1.3, -0.5])
    ys = rig.solve(lambda t, y: k * t * y, rig.tensor(1.0), times, adjoint=adjoint).ys
    ys.sum().backward()
    exponent = (times**2 - 4) / 2
    assert_near(ys, np.exp(0.5 * exponent))
    assert_near(k.grad, (exponent * np.exp(0.5 * exponent)).sum())


@pytest.mark.parametrize("t", [[0, 5.05, 10], [10, 5.05, 0]])
@pytest.mark.parametrize("closed", ["left", "right"])
def test_stops_put_f_on_the_right_side(rig, adjoint, t, closed):
    k = rig.leaf(1.0)

    def pulse(t, y):
        on = (t >= 5) & (t < 5.1) if closed == "left" else (t > 5) & (t <= 5.1)
        return 10 * k * on + 0 * y

    solution = rig.solve(pulse, rig.tensor(0.0), t, stops=[5.1, 5, 5, -3, 12], adjoint=adjoint)
    solution.ys[-1].backward()
    sign = 1 if t[0] == 0 else -1
    assert_near(solution.ys, [0, sign * 0.5, sign], 1e-5)
    assert_near(k.grad, sign, 1e-5)
    assert solution.stats.rejected == 0


def test_stops_at_the_ends_and_with_fixed_steps(rig):
    def staircase(t, y):
        return torch.ceil(t) + 0 * y

    assert_near(
        rig.solve(staircase, rig.tensor(0.0), [0, 3], stops=[0, 1, 2, 3], method="rk4", dt=0.4).ys[-1], 6.0, 1e-6
    )


def test_an_undeclared_jump_far_from_zero_is_crossed(rig):
    ys = rig.solve(lambda t, y: 100.0 * (t > 400) + 0 * y, rig.tensor(0.0), [0, 1000]).ys
    assert_near(ys[-1], 60000.0, 1e-5)


def test_output_times_do_not_change_the_steps(rig):
    few, many = (rig.solve(decay, rig.tensor(1.0), np.linspace(0, 3, count)) for count in (2, 5000))
    assert few.stats.steps == many.stats.steps
    assert_near(many.ys, np.exp(-np.linspace(0, 3, 5000)), 1e-5)


def test_gradients_of_times(rig, adjoint):
    t = torch.tensor([0.5, 1.0, 1.5], dtype=torch.float64, requires_grad=True)
    ys = rig.solve(lambda t, y: -t * y, rig.tensor(1.0), t, adjoint=adjoint).ys
    (expected,) = torch.autograd.grad(torch.exp((t[0] ** 2 - t**2) / 2).sum(), t)
    assert_near(torch.autograd.grad(ys.sum(), t)[0], expected)


def test_a_trainable_end_time_in_a_list(rig, adjoint):
    end = rig.leaf(-0.7)
    rig.solve(decay, rig.tensor(1.0), [0, end], adjoint=adjoint).ys[-1].backward()
    assert_near(end.grad, -math.exp(0.7))


@pytest.mark.unfused
def test_dense_output_is_differentiable(rig, adjoint):
    y0, k, times = rig.leaf([1.0, 2.0]), rig.leaf(0.8), rig.leaf([1.7, 0.0, 0.2, 2.0, 0.2])
    solution = rig.solve(lambda t, y: -k * y, y0, [0, 2], dense=True, adjoint=adjoint)
    found = solution(times).square().sum() + solution(0.9).sum() + solution.ys[-1].sum()
    expected = (y0 * torch.exp(-k * times[:, None])).square().sum() + (
        y0 * (torch.exp(-0.9 * k) + torch.exp(-2 * k))
    ).sum()
    assert solution(0.9).shape == (2,)
    assert_near(found, expected)
    for a, b in zip(*(torch.autograd.grad(x, [y0, k, times]) for x in (found, expected)), strict=True):
        assert_near(a, b)


def test_dense_output_refuses_what_it_does_not_know():
    with pytest.raises(ValueError, match="dense=True"):
        oa.solve(decay, torch.ones(1), [0, 1])(0.5)
    with pytest.raises(ValueError, match=r"1\.5 is outside"):
        oa.solve(decay, torch.ones(1), [0, 1], dense=True)([0.5, 1.5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_oscillator_on_a_scale_of_femtoseconds(eager, adjoint, dtype):
    phase, y0 = eager.leaf(20.0, dtype), eager.leaf([1.0, 0.0], dtype)
    ys = eager.solve(lambda t, y: 1e14 * phase * torch.stack([y[1], -y[0]]), y0, [0, 1e-14], adjoint=adjoint).ys
    ys[-1, 0].backward()
    assert_near(torch.cat([y0.grad, phase.grad[None]]), [math.cos(20), math.sin(20), -math.sin(20)], 1e-3)
