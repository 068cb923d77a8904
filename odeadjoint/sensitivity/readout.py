"""Differentiable states at chosen times, from a finished forward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import cast

import torch
from torch import Tensor

from odeadjoint.core.engine import Dynamics
from odeadjoint.core.host import Array, upload
from odeadjoint.core.torch_private import is_view
from odeadjoint.sensitivity import time_gradients
from odeadjoint.sensitivity.adjoints import Checkpoint, Direct
from odeadjoint.sensitivity.continuous import continuous_gradients
from odeadjoint.sensitivity.discrete import discrete_gradients
from odeadjoint.sensitivity.function import AdjointFunction
from odeadjoint.sensitivity.trajectory import Trajectory
from odeadjoint.solvers.attempt import Retake
from odeadjoint.solvers.outputs import Outputs


class Readout:
    """Connects a trajectory to autograd.

    Args:
        y0: The state matrix, with its autograd history.
        start_shift: Zeros of shape (rows, 1) that carry the gradient of the start time, or None.
        failed: For each row, whether its results must be NaN.
        count_backward: Told how many evaluations each backward pass took.
    """

    def __init__(
        self,
        trajectory: Trajectory,
        y0: Tensor,
        start_shift: Tensor | None,
        failed: Array,
        count_backward: Callable[[int], None],
    ) -> None:
        self._trajectory, self._problem = trajectory, trajectory.problem
        self._failed, self._count_backward = failed, count_backward
        field = self._problem.field
        self._differentiable = torch.is_grad_enabled() and field.differentiable
        self._direct = self._differentiable and isinstance(self._problem.adjoint, Direct)
        self._stages, self._final_state = trajectory.dense_stages, trajectory.final_state
        if self._direct and not y0.requires_grad:
            y0 = y0.detach().requires_grad_()  # for an `f` that differentiates with respect to `y`
        if self._direct:
            field.sameness.scope.rewind()  # `f` is about to run through the solve a second time
        else:
            field.close()
        start = self._problem.timeline.outputs[:1]
        self._y0 = y0 if start_shift is None else self._shifted(start, y0[None], -start_shift[None])[0]
        if self._direct:
            self._stages, self._final_state = self._retake_under_autograd()

    def read(self, outputs: Outputs, shifts: Tensor | None, values: Tensor | None = None) -> Tensor:
        """The states at the times of `outputs`, whose gradients `shifts` carry. `values` are the states, if known."""
        times = outputs.times
        if self._direct or values is None:
            values = self._y0.expand(len(times), -1, -1).clone() if self._direct else outputs.blank()
            outputs.fill(values, self._trajectory.reports, self._stages)
            outputs.finish(values, self._final_state)
        if self._differentiable and not self._direct and torch.is_grad_enabled():
            known, inputs = values, [self._y0, *self._problem.field.parameters]
            values = AdjointFunction.apply(lambda: known, partial(self._backward, outputs), *inputs)
        assert values is not None
        if shifts is not None and len(times):
            values = self._shifted(times, values, shifts)
        return values.where(upload(~self._failed[:, None], values), torch.nan) if self._failed.any() else values

    def _backward(self, outputs: Outputs, cotangent: Tensor, last: bool) -> list[Tensor]:
        problem, field = self._problem, self._problem.field
        before = field.usage.slopes + field.usage.pulls
        consume = last and not problem.dense
        field.retain_activations = not consume
        with field.differentiating():
            if isinstance(problem.adjoint, Checkpoint):
                y0, totals = discrete_gradients(self._trajectory, outputs, cotangent.contiguous(), consume)
            else:
                y0, totals = continuous_gradients(self._trajectory, outputs.times, cotangent.contiguous(), self._failed)
        self._count_backward(field.usage.slopes + field.usage.pulls - before)
        # The totals may be views of one large buffer, which a `.grad` should not keep alive.
        return [
            y0,
            *(total.to(x.dtype, copy=is_view(total)) for total, x in zip(totals, field.parameters, strict=True)),
        ]

    def _retake_under_autograd(self) -> tuple[list[Tensor], Tensor]:
        """The stages and the last state. Autograd never sees a rejected step, which may hold NaN."""
        body = partial(
            Retake(self._problem.scheme.tableau, "stages"), cast(Dynamics, self._problem.field.under_autograd)
        )
        y, stages = self._y0, []
        for index in range(len(self._trajectory.reports)):
            y, step_stages = self._trajectory.retake(index, y, "stages", body)
            stages.append(step_stages)
        return stages, y

    def _shifted(self, times: Array, states: Tensor, shifts: Tensor) -> Tensor:
        problem = self._problem
        field_times = upload(problem.timeline.field_times(times)[:, :, None], states)
        if self._direct:
            move = time_gradients.second_order(problem.field.under_autograd)
        else:
            move = time_gradients.first_order(problem.engine.bind(time_gradients.slope))
        with nullcontext() if self._direct else problem.engine.reevaluating():
            return torch.stack([move(*entry) for entry in zip(field_times, states, shifts, strict=True)])
