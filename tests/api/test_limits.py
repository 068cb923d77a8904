"""Inputs that are too large are refused before they cost much, and large ones cost in proportion."""

import math
import sys

import numpy as np
import pytest
import torch
from support.helpers import assert_near, decay, run_python

import odeadjoint as oa
from odeadjoint.solvers import outputs

ENDS = torch.tensor([0.0, 1.0])
TOO_MANY = torch.zeros(()).expand(10**8)  # which takes no memory until it is read


def never(t, y):
    pytest.fail("f was called")


@pytest.mark.parametrize(
    "call",
    [
        lambda y0: oa.solve(never, y0, TOO_MANY),
        lambda y0: oa.solve(never, y0, np.broadcast_to(0.0, 10**8)),
        lambda y0: oa.solve(never, y0, range(10**8)),
        lambda y0: oa.solve(never, y0, ENDS, stops=TOO_MANY),
        lambda y0: oa.solve(decay, y0, ENDS, dense=True)(TOO_MANY),
        lambda y0: oa.odeint(never, y0, TOO_MANY),
        lambda y0: oa.odeint_adjoint(never, y0, TOO_MANY, method="rk4"),
        lambda y0: oa.odeint(never, y0, ENDS, options={"jump_t": TOO_MANY}),
    ],
    ids=["tensor", "array", "range", "stops", "dense output", "odeint", "odeint_adjoint", "jump_t"],
)
def test_too_many_times(call):
    with pytest.raises(ValueError, match="100,000,000 times, of at most 20,000,000"):
        call(torch.ones(1))


@pytest.mark.parametrize(("method", "option"), [("rk4", "step_size"), ("dopri5", "max_step")])
@pytest.mark.parametrize("function", [oa.odeint, oa.odeint_adjoint])
def test_too_short_a_step_for_odeint(function, method, option):
    with pytest.raises(oa.MaxStepsExceeded, match=f"{option}=1e-08 needs 1e.08 steps, of at most 20,000,000"):
        function(never, torch.ones(1), ENDS, method=method, options={option: 1e-8})


DOOMED = {"dt": {"dt": 1e-12}, "stops": {"stops": np.linspace(0, 1, 200_002), "max_steps": 100_000}}


@pytest.mark.parametrize("options", DOOMED.values(), ids=DOOMED)
def test_a_solve_that_must_run_out_of_steps_is_refused_without_a_step(options):
    with pytest.raises(oa.MaxStepsExceeded, match="max_steps="):
        oa.solve(never, torch.ones(1), ENDS, **options)


@pytest.mark.parametrize("options", DOOMED.values(), ids=DOOMED)
def test_without_throw_such_a_solve_fails_after_one_step(rig, options):
    k = rig.leaf(1.0)
    solution = rig.solve(lambda t, y: -k * y, rig.tensor([1, 2]), [0, 1], per_sample=True, throw=False, **options)
    assert solution.status.tolist() == [oa.Status.MAX_STEPS] * 2 and solution.ys.isnan().all()
    assert solution.stats.steps.tolist() == [1, 1]
    assert torch.autograd.grad(solution.ys.nan_to_num().sum(), k)[0] == 0


def test_a_row_with_few_enough_steps_is_solved_beside_one_with_too_many():
    t = torch.tensor([[0, 0], [0.1, 10]])
    solution = oa.solve(decay, torch.ones(2), t, per_sample=True, throw=False, dt=0.01, max_steps=10)
    assert solution.success.tolist() == [True, False]
    assert_near(solution.ys[-1, 0], math.exp(-0.1))


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("solve", [oa.solve, oa.odeint, oa.audit])
def test_what_is_cyclic_or_too_deep(solve):
    cyclic = [torch.ones(1)]
    cyclic += [cyclic, cyclic]
    for y0, t in [(cyclic, ENDS), (nested(torch.ones(1), 5000), ENDS), (torch.ones(1), cyclic)]:
        with pytest.raises(ValueError, match="contains itself, or is nested more than 100 deep"):
            solve(never, y0, t)


def test_a_state_at_the_limit_of_depth():
    def innermost(tree):
        return innermost(tree[0]) if isinstance(tree, list) else tree

    ys = oa.solve(lambda t, y: nested(-innermost(y), 100), nested(torch.ones(1), 100), ENDS).ys
    assert_near(innermost(ys)[-1], [1 / math.e])


@pytest.mark.parametrize("per_sample", [False, True])
def test_outputs_that_are_worked_on_in_blocks(eager, adjoint, per_sample, monkeypatch):
    monkeypatch.setattr(outputs, "_BLOCK", 7)
    monkeypatch.setattr(outputs, "_FEW_WEIGHTS", 0)
    k, t = eager.leaf([1.0, 3.0]), eager.tensor(np.linspace(0, 2, 23))
    solution = eager.solve(
        lambda t, y: -k * y, eager.tensor([1, 1]), t, adjoint=adjoint, per_sample=per_sample, dense=True
    )
    shuffled = t[torch.randperm(23).to(t.device)]
    found, exact = torch.cat([solution.ys, solution(shuffled)]), torch.exp(-k * torch.cat([t, shuffled])[:, None])
    assert_near(found, exact)
    assert_near(*(torch.autograd.grad(x.sum(), k)[0] for x in (found, exact)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("call", ["oa.solve(f, y0, t, engine='eager').ys", "oa.odeint(f, y0, t)"])
def test_ten_million_outputs_fit_in_an_address_space_in_proportion(call):
    """The process may grow by 25 times the result."""
    output = run_python(f"""
        import resource, torch, odeadjoint as oa

        f, y0, t = lambda t, y: -y, torch.ones(()), torch.linspace(0, 1, 10**7)
        with open("/proc/self/statm") as file:
            size = int(file.read().split()[0]) * resource.getpagesize()
        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_AS, (size + 10**9, -1))
        print(torch.allclose({call}, torch.exp(-t), rtol=1e-4))
    """)
    assert output == "True"


@pytest.mark.slow
def test_thousands_of_leaves():
    k, y0 = torch.tensor(0.5, requires_grad=True), [torch.ones(()) for _ in range(2000)]
    ys = oa.solve(lambda t, y: [-k * x for x in y], y0, [0, 0.5], method="rk4", dt=0.25).ys
    ys[-1][-1].backward()
    assert_near(k.grad, -0.5 * math.exp(-0.25))
