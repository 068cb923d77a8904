"""Fields that draw random numbers or keep statistics."""

import copy
import math
import threading

import numpy as np
import pytest
import torch
from support.helpers import as_vector, assert_near, loss_of, reference_solve
from torch import nn
from torch.nn import functional

import odeadjoint as oa


@pytest.mark.parametrize("per_sample", [False, True])
def test_dropout_keeps_one_mask_for_a_solve_and_its_backward_pass(eager, adjoint, per_sample):
    k, y0, drop = eager.leaf(1.0), eager.tensor(np.ones(64)), nn.Dropout(0.5)
    torch.manual_seed(1)
    mask = drop(torch.ones_like(y0))
    torch.manual_seed(1)
    solution = eager.solve(lambda t, y: -k * drop(y), y0, [0, 1], adjoint=adjoint, per_sample=per_sample)
    drop.eval()
    solution.ys[-1].sum().backward()
    assert_near(solution.ys[-1], torch.exp(-mask))
    assert_near(k.grad, -(mask * torch.exp(-mask)).sum())
    assert torch.as_tensor(solution.stats.steps + solution.stats.rejected).max() < 12


def test_each_solve_draws_a_new_mask_and_backward_draws_none(eager, adjoint):
    def draw_after(backward):
        torch.manual_seed(1)
        k = eager.leaf(1.0)
        finals = [
            eager.solve(lambda t, y: -k * functional.dropout(y), eager.tensor(np.ones(64)), [0, 1], adjoint=adjoint).ys[
                -1
            ]
            for _ in range(2)
        ]
        assert not torch.equal(*finals)
        if backward:
            sum(finals).sum().backward()
            assert_near(k.grad, sum((x * x.log()).sum() for x in finals))
        return torch.rand(3, device=eager.device).tolist()

    assert draw_after(backward=True) == draw_after(backward=False)


@pytest.mark.parametrize("options", [{}, {"dt": 0.05}], ids=["adaptive", "fixed"])
def test_dropout_in_a_branch_that_the_start_does_not_take(eager, adjoint, options):
    k = eager.leaf(1.0)

    def f(t, y):
        return -k * (functional.dropout(y) if t > 0.5 else y)

    final = eager.solve(f, eager.tensor(np.ones(64)), [0, 1], stops=[0.5], adjoint=adjoint, **options).ys[-1]
    final.sum().backward()
    exposure = 0.5 + (final < 0.4).float()
    assert 0.5 < exposure.mean() < 1.5
    assert_near(final, torch.exp(-exposure))
    assert_near(k.grad, -(exposure * torch.exp(-exposure)).sum())


def test_dropout_under_auto_says_why_it_is_eager(graph):
    y0 = graph.tensor(np.ones(64))
    for _ in range(3):
        solution = oa.solve(lambda t, y: -functional.dropout(y), y0, [0, 1])
    assert "random numbers" in solution.stats.engine_reason
    assert_near(solution.ys[-1], torch.exp(-2.0 * (solution.ys[-1] < 0.5)))


@pytest.mark.parametrize("own_generator", [False, True])
def test_noise_is_held_too_but_not_in_silence(eager, adjoint, own_generator):
    k, generator = eager.leaf(1.0), torch.Generator().manual_seed(3) if own_generator else None
    rates = torch.rand(5, generator=torch.Generator().manual_seed(3)).to(eager.device)
    torch.manual_seed(3)
    with pytest.warns(oa.AccuracyWarning, match=r"draws random numbers \(rand\)"):
        ys = eager.solve(
            lambda t, y: -k * torch.rand(5, generator=generator).to(y.device) * y,
            eager.tensor(np.ones(5)),
            [0, 1],
            adjoint=adjoint,
        ).ys
    ys[-1].sum().backward()
    assert_near(k.grad, -(rates * torch.exp(-rates)).sum())


def test_a_probe_that_f_draws_once_needs_no_warning(eager, adjoint):
    k, probes = eager.leaf(1.0), []

    def f(t, y):
        if not probes:
            probes.append(torch.rand_like(y))
        return -k * probes[0] * y

    eager.solve(f, eager.tensor([1.0]), [0, 1], adjoint=adjoint).ys[-1].backward()
    assert_near(k.grad, (-probes[0] * torch.exp(-probes[0]))[0])


def test_random_numbers_from_numpy_are_never_recomputed_in_silence(eager):
    k = eager.leaf(1.0)
    ys = eager.solve(lambda t, y: -k * y * np.random.rand(), eager.tensor(1.0), [0, 1], adjoint="backsolve", dt=0.1).ys
    with pytest.raises(oa.FieldChanged, match="random numbers outside PyTorch"):
        ys[-1].backward()


def test_draws_by_another_thread_are_left_alone():
    draws = []

    def f(t, y):
        thread = threading.Thread(target=lambda: draws.append(torch.rand(()).item()))
        thread.start()
        thread.join()
        return -y

    assert_near(oa.solve(f, torch.ones(()), [0, 3]).ys[-1], math.exp(-3))
    assert len(set(draws)) == len(draws)


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        self.register_buffer("calls", torch.zeros(()))
        self.average = torch.zeros(())

    def forward(self, t, y):
        self.calls += 1
        self.average = 0.9 * self.average + 0.1 * y.detach().mean()
        return self.net(y)

    def statistics(self):
        return [x.tolist() for x in (*self.buffers(), self.average)]


def test_backward_leaves_the_statistics_of_a_batch_norm_alone(eager, adjoint):
    f, y0 = Normalized(), torch.randn(6, 3)
    exact = copy.deepcopy(f).double()
    expected = torch.autograd.grad(loss_of(reference_solve(exact, y0, [0, 0.5, 1])), list(exact.parameters()))
    f, t = f.to(eager.device), eager.leaf([0, 0.5, 1])
    solution = eager.solve(f, eager.tensor(y0), t, adjoint=adjoint)
    before = f.statistics()
    found = torch.autograd.grad(loss_of(solution.ys), list(f.parameters()))
    assert f.statistics() == before
    assert_near(as_vector(found), as_vector(expected), 2e-4)


def test_every_adjoint_leaves_the_statistics_that_plain_evaluation_does(eager, adjoint):
    f, y0 = Normalized(), eager.tensor(torch.randn(6, 3))
    first, second = (copy.deepcopy(f).to(eager.device) for _ in range(2))
    eager.solve(first, y0, [0, 1], adjoint=adjoint).ys.sum().backward()
    with torch.no_grad():
        eager.solve(second, y0, [0, 1])
    for found, expected in zip(first.buffers(), second.buffers(), strict=True):
        assert_near(found, expected, 1e-6)


def test_batch_norm_cannot_be_solved_per_sample(eager):
    f, y0 = Normalized().to(eager.device), eager.tensor(torch.randn(6, 3))
    with pytest.raises(ValueError, match="BatchNorm in training mode"):
        eager.solve(f, y0, [0, 1], per_sample=True)
    assert eager.solve(f.eval(), y0, [0, 1], per_sample=True).success.all()


def test_states_that_f_logs_can_be_saved_and_loaded(tmp_path):
    logged = []
    oa.solve(lambda t, y: logged.append(y) or -y, torch.ones(2, requires_grad=True), [0, 0.1])
    torch.save(logged, tmp_path / "states.pt")
    assert torch.load(tmp_path / "states.pt", weights_only=True)[0].tolist() == [1, 1]
