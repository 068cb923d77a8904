"""The rate of a finished solution at chosen times, from which their gradients follow."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.host import Array, upload
from odeadjoint.core.torch_private import is_vectorized
from odeadjoint.sensitivity import time_gradients
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.outputs import Steps
from odeadjoint.solvers.rates import dense_rates

_MOST_ROUNDING = 1e-3  # of the gradient of the start time


def field_times(problem: Problem, times: Array) -> Tensor:
    return upload(problem.timeline.field_times(times)[:, :, None], problem.y0)


def dense_steps(tape: Tape) -> Steps | None:
    """The steps whose dense output gives the solution's rate, if `f` does not."""
    return tape.batched().steps if tape.problem.needs_dense_rates and tape.step_count else None


def slopes_at(
    problem: Problem, times: Array, states: Tensor, steps: Steps | None, levels: Tensor | None = None
) -> Tensor:
    """The solution's rate after the forward pass, without a history."""
    if steps:
        rates = dense_rates(problem.tableau, problem.timeline, steps, times, problem.y0)
        return by_f_at_start(problem, times, rates, lambda i: slopes_at(problem, times[i], states[i], None))
    slope = problem.plan.bind(time_gradients.slope)
    with torch.no_grad(), autocast_off(states.device), problem.plan.reevaluating():
        return torch.stack(
            [slope(t, y, levels)[0] for t, y in zip(field_times(problem, times), states.detach(), strict=True)]
        )


def by_f_at_start(
    problem: Problem,
    times: Array,
    values: Tensor,
    by_f: Callable[[slice], Tensor],
    lift: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """The initial state moves along `f`, so an output at the start must too, for the two to cancel."""
    timeline, parts = problem.timeline, list(values.split(1))
    at_start = timeline.is_at_start(times)
    if timeline.is_right_continuous:  # and no step follows a last jump or event
        at_start = at_start | (timeline.rounded(times) >= timeline.end)
    for index in np.flatnonzero(at_start.any(axis=1)):
        rows = lift(upload(at_start[index, :, None], problem.y0))
        parts[index] = by_f(slice(index, index + 1)).where(rows, parts[index].contiguous())
    return torch.cat(parts)


def watch_start_time(problem: Problem, y0: Tensor) -> None:
    """Its gradient is the first slope times the adjoint, whose terms cancel if a stiff solve starts abruptly."""
    plain, span = problem.y0, upload(problem.timeline.span[:, None], problem.y0)
    slope = slopes_at(problem, problem.timeline.outputs[:1], plain[None], None)[0]

    def check(adjoint: Tensor | None) -> None:
        if adjoint is None or is_vectorized(adjoint):
            return
        terms = adjoint.detach() * slope
        rounding = torch.finfo(plain.dtype).eps * terms.abs().sum(dim=1, keepdim=True)
        usual = (adjoint.detach() * plain).abs().sum(dim=1, keepdim=True) / span
        if (rounding > _MOST_ROUNDING * torch.maximum(terms.sum(dim=1, keepdim=True).abs(), usual)).any():
            warn_accuracy(
                f"the gradient of t[0] is inaccurate: f starts too fast for {plain.dtype}. Use a wider dtype."
            )

    y0.register_hook(check)
