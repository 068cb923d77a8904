"""The short way for a solve that repeats: a recording, or the fused kernels, with nothing between them on the host.

Whenever anything is amiss, the ordinary solve runs in its place.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.launcher import Launcher, Slots, Sweep, Times
from odeadjoint.api.passes import Launch, Passes
from odeadjoint.api.request import Request
from odeadjoint.api.results import note_backward
from odeadjoint.api.solution import Solution, Stats
from odeadjoint.core.errors import Status
from odeadjoint.core.field import EagerField
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.timeline import make_timeline
from odeadjoint.core.torch_private import clone_all, saved_tensor_hooks_suspended, transforms_suspended, version
from odeadjoint.core.vector_field import Usage
from odeadjoint.plans.guard import Checked
from odeadjoint.plans.recording import Lease
from odeadjoint.plans.stand_ins import SkippingCallTrace
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.error_indicators import as_signs
from odeadjoint.sensitivity.function import AdjointFunction, Derivative
from odeadjoint.sensitivity.interfaces import Verdict
from odeadjoint.sensitivity.readout import SweptReadout
from odeadjoint.sensitivity.schedule import schedule_of
from odeadjoint.sensitivity.stiff_refinement import with_rounding
from odeadjoint.solvers.tape import Counters


class _Launched(NamedTuple):
    """A forward pass, and what the ordinary solve would need to take it again."""

    launch: Launch
    sweep: Sweep
    times: Times
    constants: list[Tensor]
    lease: Lease | None
    copies: list[Tensor]  # of the constants, if there is a tape but no lease

    def inputs(self) -> tuple[Any, list[Tensor]]:
        """Return the times and the constants, with the values that they had at the launch."""
        times, constants = self.times.tensors, self.copies
        if self.lease:
            _, *copies = self.lease.own_inputs()
            times, constants = copies[: len(times)], copies[len(times) :]
        return times[0] if self.times.on_host is None else self.times.on_host, constants


class ShortWay:
    """Launches first. Then it checks `f` and builds the solution while the device works, and waits once."""

    def __init__(self, request: Request, inputs: AutogradInputs, reason: str, slots: Slots) -> None:
        self.launcher, self._reason = Launcher(Passes(request, inputs, may_retry=True), slots), reason

    def solve(self, request: Request, inputs: AutogradInputs) -> Solution | EagerField | None:
        """None if the caller must solve. If `f` has changed, the field that noticed, which holds any random draws."""
        launcher, y0, has_tape = self.launcher, inputs.y0, self.launcher.needs_tape(inputs)
        if launcher.is_paused(has_tape):
            return None
        launched, checked = self._launch_checked(request, inputs, field := request.new_field(inputs), has_tape)
        if checked is None:
            launcher.pause(has_tape)
            return field
        if launched is None:
            return None
        if launched.lease and not (request.trusted or launched.lease.recording.has_same_settings()):
            launcher.pause(has_tape)
            return None
        (launch, _, times, _, lease, _), stats = launched, Stats(0, 0, 0, 0, launcher.passes.engine, self._reason)
        backward = _Backward(launcher, launched, field, y0, stats, checked.skipped) if has_tape else None
        solution = _solution(request, inputs, times, launch, field, stats, backward)
        most, doubts = launcher.passes.doubts.read(launch.summary.tolist())
        if lease:
            lease.rest()
        if most.status or doubts:
            launcher.pause(has_tape)
            return None
        _count(stats, most, launch, field, request.per_sample)
        launcher.passes.guard.budget.note_solve(field.usage)
        if backward:
            backward.most = most
        return solution

    def _launch_checked(
        self, request: Request, inputs: AutogradInputs, field: EagerField, has_tape: bool
    ) -> tuple[_Launched | None, Checked | None]:
        """Return the launch if there was one, and the check if it has passed. `field` then has its parameters."""
        guard, y0, trusted = self.launcher.passes.guard, inputs.y0, request.trusted
        guard.prime(field)
        if trusted:
            guard.trust(field, trusted.constants)
            return self._launch(request.t, y0, trusted.constants, has_tape), Checked(trusted.constants, None)
        if not (guard.keeps_tensors and (target := guard.target())):
            checked = self._check(field, make_timeline(request.t, None, inputs.layout).probe_times(y0), y0)
            return checked and self._launch(request.t, y0, checked.constants, has_tape), checked
        if (launched := self._launch(request.t, y0, target[1], has_tape)) is None:
            return None, Checked(target[1], None)
        checked = self._check(field, launched.launch.tape.first_times.clone(memory_format=torch.contiguous_format), y0)
        return launched, checked if guard.keeps_tensors else None

    def _launch(self, t: Any, y0: Tensor, constants: list[Tensor], has_tape: bool) -> _Launched | None:
        launcher = self.launcher
        if launcher.passes.may_record:
            times = launcher.times(t, y0)
            if times.fixed_steps <= memory.LONGEST_BLOCK and (lease := launcher.lease(y0, times, constants, has_tape)):
                return _Launched(*launcher.replay(lease, y0, times, constants), times, constants, lease, [])
        if (
            launcher.passes.engine != "fused"
            or (times := launcher.host_times(t, y0)).fixed_steps > memory.LONGEST_BLOCK
        ):
            return None
        launch, sweep = launcher.launch(y0, times, constants, has_tape)
        with torch.no_grad():
            return _Launched(launch, sweep, times, constants, None, clone_all(constants if has_tape else []))

    def _check(self, field: EagerField, times: Tensor, y0: Tensor) -> Checked | None:
        with autocast_off(y0.device), torch.no_grad(), saved_tensor_hooks_suspended():
            checked = self.launcher.passes.guard.check(field, times, y0.detach(), may_skip=True)
        field.end_stepping()
        return checked


def _solution(
    request: Request,
    inputs: AutogradInputs,
    times: Times,
    launch: Launch,
    field: EagerField,
    stats: Stats,
    backward: "_Backward | None",
) -> Solution:
    """The solution if all goes well, with only the counts that each row has."""
    ys, success = launch.values, True
    status: Any = Status.SUCCESS
    if backward:
        field.close()
        derivative = Derivative(backward.sweep, backward.replay)
        ys = AdjointFunction.apply(lambda: launch.values, derivative, inputs.y0, *field.parameters)
    if request.per_sample:
        status, stats.steps, stats.rejected = launch.rows.clone().unbind()
        success = status == 0
    ts, ys = times.for_solution(request.t), inputs.layout.unflatten(ys)
    return Solution(ts, ys, success, status, stats, None, inputs.as_given(field.parameters))


def _count(stats: Stats, most: Counters, launch: Launch, field: EagerField, per_sample: bool) -> None:
    field.usage.slopes += launch.evaluations[0] + launch.evaluations[1] * most.attempts + most.evaluations
    stats.f_evals = field.usage.slopes + field.usage.linearizations
    field.advance_counters()
    if not per_sample:
        stats.steps, stats.rejected = most.steps, most.rejected


class _Backward:
    """The derivative of one such solve. A checked or nested gradient comes from an ordinary tape."""

    most: Counters

    def __init__(
        self,
        launcher: Launcher,
        launched: _Launched,
        field: EagerField,
        y0: Tensor,
        stats: Stats,
        skipped: SkippingCallTrace | None,
    ) -> None:
        self._launcher, self._field, self._y0, self._report = launcher, field, y0, partial(note_backward, stats, "")
        # The values must go, because their autograd node holds this object.
        self._launched, self._skipped = launched._replace(launch=launched.launch._replace(values=None)), skipped  # type: ignore[arg-type]

    def sweep(self, cotangent: Tensor, last: bool) -> Sequence[Tensor | None]:
        gradients, signs, (fixed, per_step) = self._launched.sweep(cotangent)
        numbers = signs and signs.read()
        if lease := self._launched.lease:
            lease.rest()
        self._field.guard.require_unwritten()
        if numbers and self._needs_finer_steps(numbers):
            return self._ordinary.sweep(cotangent, last)
        count = fixed + per_step * self.most.steps
        self._field.usage.add(Usage(linearizations=count * (self._launcher.passes.engine == "fused"), vjps=count))
        self._field.advance_counters()
        self._report(count, Verdict())
        return gradients

    def replay(self, cotangent: Tensor) -> Sequence[Tensor | None]:
        self._launcher.pause(has_tape=True)
        return self._ordinary.replay(cotangent)

    def _needs_finer_steps(self, numbers: list[list[float]]) -> bool:
        """Whether an estimate is due, or an earlier one has asked for them."""
        tape, field = self._launched.launch.tape, self._field
        signs = as_signs(tape, numbers, self.most.steps, self.most.at_rest)
        signs = with_rounding(signs, numbers[0][0], self._y0.dtype) if tape.problem.is_stiff else signs
        schedule = schedule_of(tape.problem, field.function.site)
        if schedule.level:
            self._launcher.pause(has_tape=True)
        if "_ordinary" in vars(self) or schedule.level or schedule.is_due(signs, field.parameters):
            return True
        schedule.skip()
        return False

    @cached_property
    def _ordinary(self) -> Derivative:
        """Takes the same steps again, from the times and constants of the launch."""
        passes, field, y0 = self._launcher.passes, self._field, self._y0
        field.guard.require_unwritten()
        with transforms_suspended(), autocast_off(y0.device), torch.no_grad(), saved_tensor_hooks_suspended():
            t, constants = self._launched.inputs()
            if self._skipped:
                field.guard.spot_checks = self._skipped.late_spot_checks(self._launched.constants, constants)
            timeline = make_timeline(t, None, field.function.layout)
            timeline = timeline.right_continuous if passes.example.timeline.is_right_continuous else timeline
            plan = passes.guard.plan(passes.compiled, constants, field, None)
            problem = replace(passes.example, field=field, plan=plan, timeline=timeline, y0=self._y0.detach())
            with field.reopened():
                tape = plan.forward(problem)
        assert not tape.outcomes.status.any()
        tape.values_version = version(tape.values)
        readout = SweptReadout(tape, np.zeros(1, dtype=bool), self._report)
        readout.start(self._y0)
        return readout.derivative(tape.outputs)
