"""The hybrid workloads in PyTorch, solved by odeadjoint, torchcde and torchdiffeq.

Each function takes a workload and a device. It returns named variants, each of which is the `i`-th step as a function.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torchdiffeq
from torch import Tensor

import odeadjoint as oa
from benchmarks import everyday, everyday_models
from benchmarks.everyday_models import Solve, Step
from benchmarks.hybrid_workloads import Cde, Doses, Jacobian, OdeRnn, oral_kinetics, saturable_kinetics

Steps = dict[str, Step]


class Solving:
    """A step that differentiates `loss(solve(i).ys)`, and notes the engine."""

    engine = ""

    def __init__(self, solve: Callable[[int], Any], loss: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> None:
        self._solve, self._loss, self._inputs = solve, loss, inputs

    def __call__(self, i: int) -> Sequence[Tensor]:
        solution = self._solve(i)
        self.engine = solution.stats.engine
        return torch.autograd.grad(self._loss(solution.ys), self._inputs)


def _on(device: str, *arrays: np.ndarray) -> list[Tensor]:
    return [torch.tensor(x, dtype=torch.float32, device=device) for x in arrays]


def _field(kinetics: Callable[..., list[Tensor]], logs: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda t, y: torch.stack(kinetics(*y.unbind(-1), *logs.exp().unbind(-1)), dim=-1)


def _final_mean_square(ys: Tensor) -> Tensor:
    return ys[-1].square().mean()


def _solve_and_prepare(f: Callable[..., Tensor], y0: Tensor, t: Tensor, **options: Any) -> dict[str, Any]:
    plan = oa.prepare(f, y0, t, **options)
    return {"`solve`": lambda i: oa.solve(f, y0, t, **options), "`prepare`": lambda i: plan(y0, t)}


def doses(work: Doses, device: str) -> Steps:
    t = np.vstack([np.zeros(work.subjects), *work.sample_times])
    amounts = np.stack([work.amounts, np.zeros_like(work.amounts)], axis=-1)
    logs, t, times, amounts = _on(device, work.log_parameters, t, work.dose_times, amounts)
    f, y0 = _field(oral_kinetics, logs.requires_grad_()), torch.zeros_like(amounts[0])
    options = {"jumps": oa.Jumps(times, add=amounts), "per_sample": True, "rtol": work.tol, "atol": work.tol}
    solves = _solve_and_prepare(f, y0, t, **options)
    return {name: Solving(x, lambda ys: ys[..., 1].square().sum(), [logs]) for name, x in solves.items()}


def cde(work: Cde, device: str) -> Steps:
    net, (times, values, y0) = work.network().to(device), _on(device, work.times, work.values, work.y0)
    u, t, options = oa.Signal(times, values, kind="cubic"), times[[0, -1]], {"rtol": work.tol, "atol": work.tol}

    def f(t: Tensor, y: Tensor) -> Tensor:
        return (net(y) @ u.derivative(t)[..., None]).squeeze(-1)

    solves = _solve_and_prepare(f, y0, t, **options)
    return {name: Solving(x, _final_mean_square, list(net.parameters())) for name, x in solves.items()}


def cde_by_torchcde(work: Cde, device: str) -> Steps:
    """Backpropagation through the steps, which is faster than its adjoint method."""
    import torchcde

    net, (times, values, y0) = work.network().to(device), _on(device, work.times, work.values, work.y0)
    path = torchcde.CubicSpline(torchcde.natural_cubic_coeffs(values.transpose(0, 1), times), times)
    solve = partial(torchcde.cdeint, path, lambda t, y: net(y), y0, path.interval, False, rtol=work.tol, atol=work.tol)

    def step(options: dict[str, Tensor], i: int) -> Sequence[Tensor]:
        return torch.autograd.grad(solve(options=options)[:, -1].square().mean(), list(net.parameters()))

    return {"steps end at knots": partial(step, {"step_t": times}), "steps ignore knots": partial(step, {})}


def _population(work: Jacobian, device: str) -> tuple[Tensor, tuple[Any, ...], dict[str, Any]]:
    logs, y0, t = _on(device, work.log_parameters, work.y0, work.times)
    options = {"per_sample": True, "rtol": work.tol, "atol": work.tol}
    return logs, (_field(saturable_kinetics, logs.requires_grad_()), y0, t), options


def jacobian(work: Jacobian, device: str) -> Steps:
    logs, problem, options = _population(work, device)

    def step(i: int) -> Sequence[Tensor]:
        result = oa.jacobian(*problem, wrt=[logs], **options)
        step.engine = result.solution.stats.engine
        return [result.jacobians[0][:, :, 1]]

    return {"`jacobian`": step}


def jacobian_summed(work: Jacobian, device: str) -> Steps:
    """One gradient of the same problem, that of the sum of the concentrations."""
    logs, problem, options = _population(work, device)
    return {"`solve`": Solving(lambda i: oa.solve(*problem, **options), lambda ys: ys[..., 1].sum(), [logs])}


def ode_rnn(work: OdeRnn, device: str) -> Steps:
    net, cell, x, times = (part.to(device) for part in work.parts())

    def solve(i: int) -> Any:
        t = times[i % 7]
        jumps = oa.Jumps(t[:-1], update=lambda k, t, h: cell(x[k], h))
        return oa.solve(lambda t, h: net(h), x.new_zeros(50, 20), t[[0, -1]], jumps=jumps, rtol=work.tol, atol=work.tol)

    one_solve = Solving(solve, _final_mean_square, [*net.parameters(), *cell.parameters()])
    return {"one `solve` with jumps": one_solve, "a loop of `solve`": _loop(device, everyday.WithSolve())}


def ode_rnn_by_torchdiffeq(work: OdeRnn, device: str) -> Steps:
    return {"a loop of `odeint`": _loop(device, everyday.with_odeint(torchdiffeq.odeint))}


def _loop(device: str, solve: Solve) -> Step:
    torch.manual_seed(0)
    return everyday_models.ode_rnn(device, solve)
