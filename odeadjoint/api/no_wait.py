"""A prepared solve that never waits for the device, and so can be captured in a CUDA graph."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.feedback import TOO_COARSE, Feedback
from odeadjoint.api.launcher import Launcher, Sweep
from odeadjoint.api.lazy import LazySolution, LazyStats
from odeadjoint.api.passes import Launch, Passes
from odeadjoint.api.request import Request, without_continuous_adjoint
from odeadjoint.api.run import ForwardResult
from odeadjoint.api.solution import Solution
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import fixed_noise
from odeadjoint.sensitivity.function import AdjointFunction, Derivative


def why_waiting(request: Request) -> str:
    """Why a compiled plan needs the host during each call, if it does."""
    causes = {
        "it has throw=True": request.throw,
        "the host reads where events were": request.event is not None,
        "the host sorts out the times of jumps": request.jumps is not None,
        "it has dense=True": request.dense,
        "it has progress=True": request.progress,
        "the gradient of an implicit method is checked by the host": request.forward.scheme.stepper.is_stiff,
    }
    return next((cause for cause, applies in causes.items() if applies), "")


class NoWaitSolver:
    """Launches the solves of one variant. What the host would decide on the way, it decides from earlier calls."""

    def __init__(self, request: Request, inputs: AutogradInputs, reason: str) -> None:
        request = without_continuous_adjoint(replace(request, throw=False), "the plan may not wait for the device")
        self._launcher, self._reason, self._note = (
            Launcher(Passes(request, inputs, may_retry=False)),
            reason,
            request.note,
        )
        self._feedback = Feedback(self._launcher)

    def warm_up(self, request: Request, inputs: AutogradInputs, checked: ForwardResult | None) -> None:
        """Run the example. `checked` is from a solve of it that waited, unless that failed."""
        assert request.trusted is not None
        launcher, has_tape = self._launcher, self._launcher.needs_tape(inputs)
        if checked is not None:
            launcher.expect(checked.tape.step_count)
            launcher.passes.fit(checked.tape, checked.units)
        arguments = inputs.y0, launcher.times(request.t, inputs.y0), request.trusted.constants, has_tape
        launch, sweep = launcher.launch(*arguments)
        launcher.expect(0, tape=launch.tape)
        if has_tape:
            with torch.no_grad():
                found = sweep(cotangent := fixed_noise(launch.values)).gradients
                if launcher.passes.is_checked:  # which compiles what later estimates need
                    error, target = launcher.passes.estimate(launch, cotangent, found, launcher.expected_steps)
                    if (
                        checked is not None
                        and not checked.tape.rests(np.zeros(1, dtype=bool))
                        and float(error) > target
                    ):
                        warn_accuracy(f"in the example, {TOO_COARSE}.")
        del launch, sweep
        launcher.lease(*arguments)

    def solve(self, request: Request, inputs: AutogradInputs) -> Solution:
        assert request.trusted is not None
        self._feedback.review()
        launcher, y0, constants = self._launcher, inputs.y0, request.trusted.constants
        times, has_tape = launcher.times(request.t, y0), launcher.needs_tape(inputs)
        is_estimated = has_tape and self._feedback.wants_estimate()
        if not (is_estimated or launcher.is_paused(has_tape)) and (
            lease := launcher.lease(y0, times, constants, has_tape)
        ):
            launch, sweep = launcher.replay(lease, y0, times, constants)
            summary = launch.summary.clone()
            launch = launch._replace(
                summary=summary, rows=launch.rows.clone() if request.per_sample else summary[:3, None]
            )
        else:
            launch, sweep = launcher.launch(y0, times, constants, has_tape)
        self._feedback.note_forward(launch.summary)
        ys, field = launch.values, request.new_field(inputs)
        launcher.passes.guard.trust(field, constants)
        stats = LazyStats(launch, request.per_sample, launcher.passes.engine, self._reason, self._note, self._feedback)
        if has_tape:
            estimated = launch._replace(values=None) if is_estimated else None  # type: ignore[arg-type]

            derivative = Derivative(partial(self._backward, sweep, estimated, field, stats), _refuse_nesting)
            ys = AdjointFunction.apply(lambda: launch.values, derivative, y0, *field.parameters)
        return LazySolution.of(
            times.for_solution(request.t), inputs.layout.unflatten(ys), stats, tuple(field.parameters)
        )

    def _backward(
        self, sweep: Sweep, estimated: Launch | None, field: EagerField, stats: LazyStats, cotangent: Tensor, last: bool
    ) -> list[Tensor]:
        (gradients, _, evaluations), launcher, estimate = sweep(cotangent), self._launcher, None
        field.guard.require_unwritten()
        if estimated and not is_capturing(cotangent.device):
            estimate = launcher.passes.estimate(estimated, cotangent, gradients, launcher.expected_steps)
        self._feedback.note_backward(estimate, field)
        stats._note_backward(estimate, evaluations)
        return gradients


def _refuse_nesting(cotangent: Tensor) -> list[Tensor]:
    raise NotImplementedError(
        "a nested or batched gradient needs the host to read the steps. Prepare the solve with throw=True."
    )
