"""The two passes of a compiled solve as functions of tensors alone, which never read from the device."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.doubts import Doubts
from odeadjoint.api.request import Request, build_problem
from odeadjoint.core.device_times import stop_table, time_tables
from odeadjoint.core.errors import Status
from odeadjoint.core.field import EagerField
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.timeline import TimeTables, make_timeline, read_stops
from odeadjoint.core.totals import as_gradient_of
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.error_indicators import Readings, measure
from odeadjoint.sensitivity.finer_steps import SHORTER, Level, revealing_share
from odeadjoint.sensitivity.gradient_error import relative_errors, scrambled, target_of
from odeadjoint.sensitivity.interfaces import Gradients
from odeadjoint.sensitivity.problem import NoWait
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.tape import Counters

_ROW = Counters(*range(len(Counters._fields)))
_RETRY_AFTER = 4 * memory.LONGEST_BLOCK  # attempts. The host takes over, as it can be interrupted and can give up early


class Launch(NamedTuple):
    """A forward pass that the device may still be running."""

    values: Tensor
    summary: Tensor  # the largest of each entry of `Counters`, followed by the flags of `Doubts`
    rows: Tensor  # the status, steps and rejected steps of each row
    evaluations: tuple[int, int]  # outside the loop, and in each attempt
    tape: Tape


class Swept(NamedTuple):
    """A backward pass that the device may still be running."""

    gradients: list[Tensor]  # of y0 and of the parameters
    signs: Readings | None  # if the steps are checked, and the caller may wait
    evaluations: tuple[int, int]  # outside the loop, and in each step


class Passes:
    """Those of solves like the example `request`, which has a `trusted` field. It keeps neither `f` nor its tensors.

    Args:
        may_retry: Whether the caller reads the summary, and solves again in the ordinary way if anything is amiss.
            Otherwise tapes get spare room, and rows that fail become NaN.
    """

    def __init__(self, request: Request, inputs: AutogradInputs, may_retry: bool) -> None:
        assert request.trusted is not None
        field, timeline = request.new_field(inputs), make_timeline(request.t, request.stops, inputs.layout)
        with torch.no_grad():
            example = build_problem(request, field, timeline, inputs)[0]
        self.engine, self.doubts = example.plan.name, Doubts(example, has_default_atol=request.atol is None)
        stepping = example.forward._replace(max_steps=request.forward.max_steps)
        self.example = replace(example, field=None, plan=None, y0=example.y0.new_empty(0), forward=stepping)  # type: ignore[arg-type]
        self.guard, self.compiled, self.may_retry = request.trusted.guard, request.trusted.compiled, may_retry

        # A batch size that needed no trace is one of many, each too rare to record.
        self.may_record = example.plan.is_asynchronous and not self.guard.is_resized
        self.layout, self.is_checked = inputs.layout, example.checks_steps
        stops, stop_eps = read_stops(request.stops, inputs.layout)
        self._stepping = stepping._replace(max_steps=min(stepping.max_steps, _RETRY_AFTER)) if may_retry else stepping
        self.stops, self._stop_table = request.stops, stop_table(stops, inputs.y0, stop_eps)

    def fit(self, example: Tape, units: Tensor | None) -> None:
        """Use the tolerances of an `example` solve, which suit its scale."""
        self.doubts.fit(example, units)
        self.example = replace(self.example, tolerances=example.problem.tolerances)

    def forward(self, steps: tuple[int, int | None], has_tape: bool, count: int, inputs: list[Tensor]) -> Launch:
        """`steps` are as in `NoWait`. `inputs` are the state, `count` tensors of `Times`, and the constants."""
        y0, times, constants = inputs[0].detach(), inputs[1 : 1 + count], inputs[1 + count :]
        field = EagerField(_absent, (), self.layout, has_tape)
        field.collecting, is_valid = has_tape, None
        self.guard.trust(field, constants)
        plan = self.guard.plan(self.compiled, constants, field, None)
        if count == 1:
            *times, is_valid = plan.bind(time_tables)(times[0].detach(), self._stop_table)
        no_wait = NoWait(TimeTables(*(x.contiguous() for x in times)), *steps)
        tape = plan.forward(
            replace(self.example, field=field, plan=plan, y0=y0, forward=self._stepping, no_wait=no_wait)
        )
        values, counters = tape.values, tape.counters
        if is_valid is not None:
            counters[_ROW.status].masked_fill_(~is_valid, int(Status.INVALID_TIMES))
        summary = self.doubts.appended(counters.amax(dim=1), tape)
        rows = counters[:3] if self.layout.per_sample else summary[:3, None]
        values = values if self.may_retry else values.masked_fill_(rows[_ROW.status, :, None] != 0, torch.nan)
        usage = field.usage
        return Launch(values, summary, rows, (usage.slopes + usage.linearizations, usage.per_attempt), tape)

    def backward(self, launch: Launch, cotangent: Tensor) -> Swept:
        tape, field, signs = launch.tape, launch.tape.problem.field, None
        cotangent = cotangent if self.may_retry else cotangent.where(launch.rows[_ROW.status, :, None] == 0, 0.0)
        before, has_signs = field.usage.vjps, self.is_checked and self.may_retry
        with autocast_off(cotangent.device):
            found = tape.problem.plan.backward(tape, tape.outputs, cotangent.contiguous(), has_signs)
        if has_signs and found.h_lambda is not None:
            signs = Readings(measure(field, [found.y0, *found.parameters], found.h_lambda), found.h_lambda)
        gradients = [as_gradient_of(x, total) for total, x in zip(found.parameters, field.parameters, strict=True)]
        return Swept([found.y0, *gradients], signs, (field.usage.vjps - before, field.usage.per_step))

    def estimate(self, launch: Launch, cotangent: Tensor, found: list[Tensor], steps: int) -> tuple[Tensor, float]:
        """The relative error of the gradients that a solve of so many `steps` has `found`, and its target.

        The error stays on the device. It is NaN if the finer solve fails.
        """
        tape, problem = launch.tape, launch.tape.problem
        assert problem.no_wait is not None
        share = min(1 / (SHORTER * max(steps, 1)), revealing_share(problem))
        level, target = Level().finer(problem, share), target_of(tape, steps)
        room = 4 * steps + int(1 / level.step_share)
        with autocast_off(cotangent.device):
            finer = replace(
                level.applied(problem), no_wait=problem.no_wait._replace(expected_steps=room, most_steps=room)
            )
            cotangent = cotangent.where(launch.rows[_ROW.status, :, None] == 0, 0.0).contiguous()
            steps_taken = problem.plan.forward(finer)
            sweep = partial(problem.plan.backward, steps_taken, steps_taken.outputs)
            better, terms = sweep(cotangent), sweep(scrambled(cotangent))
        error = relative_errors(Gradients(found[0], found[1:]), better, terms, tape, cotangent, target).amax()
        is_lost = ((steps_taken.counters[_ROW.status] != 0) & (launch.rows[_ROW.status] == 0)).any()
        return error.masked_fill(is_lost, torch.nan), target


def _absent(*arguments: Any) -> None:
    raise AssertionError("these passes run only the trace of f")
