"""Gradients that need smaller steps than the solution does."""

import math

import numpy as np
import pytest
import torch
from scipy.linalg import expm
from support.helpers import Network, as_vector, assert_near, loss_of, unfused
from torch import nn

import odeadjoint as oa
from odeadjoint.core import field


def rotation(t, y):
    return 10 * torch.stack([y[..., 1], -y[..., 0]], dim=-1)


@pytest.mark.parametrize(("amplitude", "scale"), [(1e-9, 1.0), (1e-9, 1e-8), (0.0, 1e-30), (0.0, 1e25)])
def test_an_oscillator_at_rest(rig, adjoint, amplitude, scale):
    y0 = rig.leaf([amplitude, 0.0])
    (scale * rig.solve(rotation, y0, [0, 2], adjoint=adjoint).ys[-1, 0]).backward()
    assert_near(y0.grad / scale, [math.cos(20), math.sin(20)], 3e-4)


@pytest.mark.parametrize("method", ["dopri5", "dopri8", "bosh3", "heun"])
@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_every_method_at_rest_and_backward_in_time(eager, method, adjoint):
    y0 = eager.leaf([0.0, 0.0])
    eager.solve(rotation, y0, [1, 0.8], method=method, adjoint=adjoint, rtol=3e-4).ys[-1, 0].backward()
    assert_near(y0.grad, [math.cos(2), -math.sin(2)], 5e-3)


def test_double_precision_at_rest(rig, adjoint):
    y0 = rig.leaf([0.0, 0.0], torch.float64)
    rig.solve(rotation, y0, [0, 0.1], adjoint=adjoint).ys[-1, 0].backward()
    assert_near(y0.grad, [math.cos(1), math.sin(1)], 1e-7)


@pytest.mark.parametrize("dense", [False, unfused(True)])
def test_a_loss_inside_the_last_step(rig, adjoint, dense):
    y0 = rig.leaf([0.0, 0.0])
    solution = rig.solve(rotation, y0, [0, 1, 2], adjoint=adjoint, dense=dense, stops=[0.01])
    (solution(1.0) if dense else solution.ys[1])[0].backward()
    assert_near(y0.grad, [math.cos(10), math.sin(10)], 3e-4)


def test_a_parameter_that_sets_the_equilibrium(rig, adjoint):
    level, y0, times = rig.leaf(2.0), rig.leaf(2.0), np.array([0, 0.05, 1])
    rig.solve(lambda t, y: 30 * (level - y), y0, times, adjoint=adjoint).ys.sum().backward()
    assert_near(y0.grad, np.exp(-30 * times).sum(), 3e-4)
    assert_near(level.grad, (1 - np.exp(-30 * times)).sum(), 3e-4)


@pytest.mark.parametrize("frequency", [3.0, 10.0])
@pytest.mark.slow
def test_a_part_at_rest_beside_one_that_moves(rig, adjoint, frequency):
    matrix = np.array([[-1, 1, 0], [0, 0, frequency], [0, -frequency, 0]])
    y0, on_device = rig.leaf([1.0, 0.0, 0.0]), rig.tensor(matrix)
    rig.solve(lambda t, y: on_device @ y, y0, [0, 3], adjoint=adjoint).ys[-1].sum().backward()
    assert_near(y0.grad, expm(3 * matrix).sum(axis=0), 1e-3)


@pytest.mark.parametrize("moving", [0.0, 1.0])
@pytest.mark.slow
def test_a_rate_that_varies_quickly_while_the_state_rests(rig, adjoint, moving):
    y0 = rig.leaf([moving, 0.0])
    ys = rig.solve(lambda t, y: torch.stack([-y[0], torch.cos(50 * t) * y[1]]), y0, [0, 1], adjoint=adjoint).ys
    ys[-1, 1].backward()
    assert_near(y0.grad, [0, math.exp(math.sin(50) / 50)], 1e-3)


def test_one_row_at_rest_and_one_that_fails(rig, adjoint):
    y0, k = rig.leaf([[0.0, 0.0], [1.0, 0.0], [1.0, 1.0]]), rig.leaf(1.0)
    speed, options = rig.tensor([[0.5], [0.1], [20.0]]), {"per_sample": True, "throw": False, "max_steps": 60}
    solution = rig.solve(lambda t, y: k * speed * rotation(t, y), y0, [0, 1], adjoint=adjoint, **options)
    solution.ys[-1, :2, 0].sum().backward()
    assert solution.success.tolist() == [True, True, False]
    assert_near(y0.grad, [[math.cos(5), math.sin(5)], [math.cos(1), math.sin(1)], [0, 0]], 3e-4)
    assert_near(k.grad, -math.sin(1), 3e-4)


@pytest.mark.parametrize("amplitude", [0.0, 1e-4])
def test_a_parameter_at_zero_that_hides_a_forcing(rig, adjoint, amplitude):
    k = rig.leaf(amplitude)
    rig.solve(lambda t, y: 1 + k * torch.cos(50 * t), rig.tensor(1.0), [0, 1], adjoint=adjoint).ys[-1].backward()
    assert_near(k.grad, math.sin(50) / 50, 3e-3)


def test_one_zero_among_the_parameters(rig, adjoint):
    p = rig.leaf([1.0, 0.0])
    ys = rig.solve(lambda t, y: -p[0] * y + p[1] * torch.sin(30 * t), rig.tensor(1.0), [0, 2], adjoint=adjoint).ys
    ys[-1].backward()
    forced = (math.sin(60) - 30 * math.cos(60) + 30 * math.exp(-2)) / 901
    assert_near(p.grad, [-2 * math.exp(-2), forced], 3e-4)


def test_a_last_layer_that_starts_at_zero(rig, adjoint):
    hidden, last = nn.Linear(2, 8), nn.Linear(8, 1, bias=False)
    nn.init.zeros_(last.weight)
    times = (np.arange(4000) + 0.5) / 1000
    inputs = np.stack([np.ones(4000), np.sin(3 * times)], axis=1)
    expected = np.tanh(inputs @ hidden.weight.numpy(force=True).T + hidden.bias.numpy(force=True)).sum(0) / 1000
    hidden, last = hidden.to(rig.device), last.to(rig.device)

    def f(t, y):
        return last(hidden(torch.cat([y, torch.sin(3 * t)[None]])).tanh())

    rig.solve(f, rig.tensor([1.0]), [0, 4], adjoint=adjoint).ys[-1].backward()
    assert_near(last.weight.grad[0], expected, 3e-4)


def test_second_derivatives_at_rest(eager):
    rate, y0 = eager.leaf(1.0), eager.leaf([0.0, 0.0])
    final = eager.solve(lambda t, y: rate * rotation(t, y), y0, [0, 1], adjoint="direct").ys[-1, 0]
    (by_y0,) = torch.autograd.grad(final, y0, create_graph=True)
    assert_near(torch.autograd.grad(by_y0[0], rate)[0], -10 * math.sin(10), 3e-4)


def test_the_stats_say_what_was_done(rig):
    def note(y0, **options):
        solution = rig.solve(rotation, rig.leaf(y0), [0, 1], **options)
        solution.ys[-1, 0].backward()
        return solution.stats.gradient_note

    assert "steps in place of" in note([0.0, 0.0]) and "at rest" in note([0.0, 0.0])
    assert note([1.0, 0.0]) == note([0.0, 0.0], dt=0.5) == note([0.0, 0.0], adjoint=oa.Checkpoint(refine=False)) == ""


@pytest.mark.unfused
@pytest.mark.parametrize("bias", ["usual", "zero", "of a norm layer"])
def test_an_ordinary_network_pays_for_one_sweep_after_its_first_solves(rig, bias):
    f, y0 = Network(), rig.tensor(torch.randn(32, 3))
    if bias == "zero":
        nn.init.zeros_(f.net[0].bias), nn.init.zeros_(f.net[2].bias)
    elif bias == "of a norm layer":
        f.net.insert(1, nn.LayerNorm(24))
    f.to(rig.device)
    for count in range(4):
        loss_of((solution := rig.solve(f, y0, [0, 1, 2])).ys).backward()
        stats = solution.stats
        assert stats.gradient_note == "" and (stats.gradient_error is None) == (count >= 2)
    assert stats.backward_f_evals == 6 * stats.steps + 1


def test_a_cotangent_that_only_seems_fast_takes_no_more_steps(rig):
    """Unequal units make it seem so."""
    oa.clear_graph_cache()
    y0 = rig.leaf([1.0, 0.0])
    solution = rig.solve(lambda t, y: torch.stack([y[1], -100 * y[0]]), y0, [0, 2])
    solution.ys[-1, 0].backward()
    assert solution.stats.gradient_note == "" and solution.stats.gradient_error < 3e-4
    assert_near(y0.grad, [math.cos(20), math.sin(20) / 10], 3e-4)


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_a_gradient_that_cannot_be_resolved_says_so(adjoint):
    y0 = torch.zeros(2, requires_grad=True)
    with pytest.warns(oa.AccuracyWarning, match="gradient of y0 is inaccurate.*at rest"):
        oa.solve(lambda t, y: 1e4 * rotation(t, y), y0, [0, 1], adjoint=adjoint, max_steps=200).ys[-1, 0].backward()


def test_an_infinite_derivative_is_passed_on_as_autograd_would():
    y0 = torch.zeros(1, requires_grad=True)
    solution = oa.solve(lambda t, y: y.sqrt(), y0, [0, 1])
    with pytest.warns(oa.AccuracyWarning, match="y0 is not finite.*sqrt"):
        solution.ys[-1].backward()
    assert not y0.grad.isfinite().any()
    assert solution.stats.backward_f_evals < 200  # one check, and no refinement


@pytest.mark.parametrize("adjoint", ["checkpoint", "direct"])
def test_activations_that_serve_only_once(eager, adjoint, monkeypatch):
    """As those of a compiled module do."""
    monkeypatch.setattr(field, "is_compiled_node", lambda node: True)
    rate, y0 = eager.leaf(1.0), eager.leaf([0.0, 0.0])
    eager.solve(lambda t, y: rate * rotation(t, y), y0, [0, 1], adjoint=adjoint).ys[-1, 0].backward()
    assert_near(as_vector([y0.grad, rate.grad]), [math.cos(10), math.sin(10), 0], 3e-4)


def test_a_parameter_that_is_narrower_than_the_state_raises_no_alarm(rig, adjoint):
    """Its gradient has rounding errors far above the tolerance, which no smaller step removes."""
    k, y0 = rig.leaf(0.0), rig.tensor([1.0, 2.0], torch.float64)
    solution = rig.solve(lambda t, y: (k.double() - 1) * y, y0, [0, 1], adjoint=adjoint, rtol=1e-12)
    solution.ys[-1].sum().backward()
    assert_near(k.grad, 3 / math.e, 1e-6)
    assert "in place of" not in solution.stats.gradient_note and "pieces" not in solution.stats.gradient_note


@pytest.mark.parametrize("centre", [6.3, 7.1])
@pytest.mark.slow
def test_a_bump_between_the_stages_of_a_step_at_rest(eager, adjoint, centre):
    k = eager.leaf(0.0)

    def f(t, y):
        return k * (1 - (t - centre).square() * 4).relu().pow(4) + 0 * y

    eager.solve(f, eager.tensor(1.0), [0, 10], adjoint=adjoint).ys[-1].backward()
    assert_near(k.grad, 128 / 315, 2e-3)


@pytest.mark.parametrize("adjoint", ["checkpoint", "interpolate"])
def test_a_forcing_that_the_first_rounds_alias(adjoint):
    k = torch.zeros((), requires_grad=True)
    oa.solve(lambda t, y: k * torch.sin(40 * t) ** 2 + 0 * y, torch.ones(()), [0, 3], adjoint=adjoint).ys[-1].backward()
    assert_near(k.grad, 1.5 - math.sin(240) / 160, 1e-3)


def test_a_stiff_equilibrium_is_named():
    level = torch.ones((), requires_grad=True)
    solution = oa.solve(lambda t, y: -1000 * (y - level), torch.ones(()), [0, 10], max_steps=400)
    with pytest.warns(oa.AccuracyWarning, match="`level` is inaccurate.*stiff"):
        solution.ys[-1].backward()


@pytest.mark.parametrize("adjoint", ["interpolate", "backsolve"])
def test_a_continuous_adjoint_names_an_infinite_derivative(adjoint):
    y0 = torch.tensor([0.0, 1.0], requires_grad=True)
    with pytest.raises(oa.NotFinite, match="derivative of f is not finite"):
        oa.solve(lambda t, y: -y * (y * y).sqrt(), y0, [0, 1], adjoint=adjoint).ys[-1].sum().backward()


@pytest.mark.parametrize(
    ("term", "expected"),
    [(lambda y: torch.sin(10 * y), (1 - math.cos(30)) / 10), (lambda y: torch.exp(-100 * (y - 1.3) ** 2), 0.177245)],
    ids=["wave", "bump"],
)
@pytest.mark.parametrize("adjoint", ["checkpoint", "interpolate", "backsolve", "direct"])
def test_a_term_in_y_that_hides_behind_exact_steps(adjoint, term, expected):
    k = torch.tensor([1.0, 0.0], requires_grad=True)
    oa.solve(lambda t, y: k[0] + k[1] * term(y), torch.zeros(()), [0, 3], adjoint=adjoint).ys[-1].backward()
    assert_near(k.grad[1], expected, 3e-3)
