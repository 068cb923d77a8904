"""The forward pass of one solve, on plain tensors, and what the host makes of its outcome."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.dae import Constraints, check_features
from odeadjoint.api.mass import for_dae
from odeadjoint.api.progress import progress_bar
from odeadjoint.api.request import Request, build_problem, check_time_resolution
from odeadjoint.api.scale import in_units, least_entry, small_size, smaller_units
from odeadjoint.api.times import TimeReader
from odeadjoint.core.errors import NotFinite, Status, warn_accuracy
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import Array
from odeadjoint.core.torch_private import saved_tensor_hooks_suspended
from odeadjoint.core.vector_field import Mispredicted
from odeadjoint.plans.guard import Guard
from odeadjoint.plans.selection import EngineRefused, Selection
from odeadjoint.sensitivity import direct, time_gradients
from odeadjoint.sensitivity.error_indicators import is_at_rest
from odeadjoint.sensitivity.interfaces import Verdict
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.slopes import field_times
from odeadjoint.sensitivity.solution_error import TIGHTENED, is_suspect, needs_tightening
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.bodies import replace_lost_rows
from odeadjoint.solvers.diagnosis import UNDEFINED_EVENT, Diagnosis

_MOST_SCALINGS = 2  # the first solve may not even show how small a component is
_LEAVES_DOMAIN = "f is not finite just beyond it while it is held. Clamp the input of the branch that ends there"
_WHY_NOT_HELD = {
    int(Status.MAX_STEPS): "there are too many crossings for max_steps. Use per_sample=True, or smooth the switch",
    int(Status.SLIDING): "the state slides along it. Smooth the switch",
}


class ForwardResult(NamedTuple):
    """A finished forward pass."""

    tape: Tape  # whose outcomes and values are those of the solve
    steps: Tape  # the same, or finer ones that resolve the gradient of plain autograd
    status: Array  # for each row
    engine_reason: str
    verdict: Verdict  # on the gradient
    guard: Guard | None = None  # if the plan is compiled
    units: Tensor | None = None  # factors on the default `atol`, if components were too small for it
    constraints: Constraints | None = None  # of a DAE


class Run:
    """Integrates, and does so again if the result shows that a guess or a default was wrong."""

    def __init__(self, request: Request, inputs: AutogradInputs, field: EagerField | None = None) -> None:
        self._request, self._inputs = request, inputs
        self._times = TimeReader(request.t, request.stops, inputs.layout)
        self._field = field or request.new_field(inputs)
        self._lost_rows = np.zeros(1, dtype=bool)
        self._is_tightened = False  # for an error that step control missed
        self._may_lose_rows = request.per_sample and not request.throw

    def result(self) -> ForwardResult:
        if self._request.mass is None:
            return self._result()
        constraints = Constraints(self._request, self._inputs, self._times.timeline)
        self._inputs.y0 = constraints.consistent_start()
        self._field.state_requires_grad |= self._inputs.y0.requires_grad
        return self._result()._replace(constraints=constraints, guard=None)  # a short way would skip this

    def _result(self) -> ForwardResult:
        result = self._integrate_at_its_scale()
        if not result.status.all() and is_suspect(result.tape):
            with saved_tensor_hooks_suspended():
                self._is_tightened = needs_tightening(result.tape, result.status != 0)
            result = self._integrate_at_its_scale() if self._is_tightened else result
        if (table := self._field.watch.table) and self._field.collecting:
            is_tracked = any(x.requires_grad for x in (result.tape.values, *self._field.guard.captured()))
            table.warn(self._field.differentiable or is_tracked)
        if result.tape.values.requires_grad and is_at_rest(result.tape, result.status != 0):
            # Only a one-pass adjoint has such values, and it cannot refine steps that say nothing of the gradient.
            self._request = replace(self._request, adjoint=direct.DirectAdjoint())
            result = self._integrate_at_its_scale()
        adjoint = result.tape.problem.adjoint
        if adjoint.is_one_pass or not (adjoint.uses_autograd and self._field.collecting):
            return result
        resolved, verdict = direct.resolve_steps(tape := result.tape.batched(), result.status != 0)
        tape.release()
        return result._replace(steps=resolved, verdict=verdict)

    def _integrate_at_its_scale(self) -> ForwardResult:
        """Solve again, with a smaller default `atol`, while some components prove too small for the last one."""
        request, y0 = self._request, self._inputs.y0
        least = least_entry(y0) if request.atol is None and not request.forward.is_fixed and y0.numel() else None
        result = self._integrate(request)
        has_waited = result.tape.step_count > 0 or result.status.any()
        may_be_small = least is not None and has_waited and not least >= small_size(result.tape.problem)
        for _ in range(_MOST_SCALINGS if may_be_small else 0):
            with saved_tensor_hooks_suspended():
                last = 1.0 if result.units is None else result.units
                units = smaller_units(result.tape, last, request.takes_terms_apart)
            if units is None:
                break
            scaled = self._integrate(replace(self._request, units=units))._replace(units=units)
            if ((scaled.status != 0) & (result.status == 0)).any():
                warn_accuracy(
                    "a part of the state stays too small for the default atol to control it, and with an atol in "
                    "proportion to it the solve fails. Set atol, or rescale the state."
                )
                break
            result = scaled
        return result._replace(status=self._final_status(result.tape, request.throw))

    def _integrate(self, request: Request) -> ForwardResult:
        """Holding switches can fail where the plain solve does not, as when a held branch leaves its domain."""
        held = self._integrate_until_sure(request)
        problem = held.tape.problem
        excused = (held.status != 0) & ((held.status != Status.SLIDING) | request.is_drop_in)
        excused &= held.status != Status.ENDLESS_EVENTS
        table = problem.field.watch.table
        if not (table and table.holds_switches and excused.any()) or problem.field.watch.options.stops:
            return held
        saved, cause = (self._request, self._field), _WHY_NOT_HELD.get(int(held.status[excused][0]), _LEAVES_DOMAIN)
        engine = "eager" if request.engine == "eager" else "auto"
        self._request = replace(self._request, why_not_held=cause, trusted=None, engine=engine)
        self._restart_field(self._request)
        plain = self._integrate_until_sure(replace(self._request, units=request.units))
        if (excused & (plain.status == 0)).any():
            return plain._replace(guard=None)  # the next solve must try holding them again
        self._request, self._field = saved
        return held

    def _restart_field(self, request: Request) -> None:
        self._field.guard.closure.rewind()
        self._field = request.new_field(self._inputs)

    def _integrate_until_sure(self, request: Request) -> ForwardResult:
        while True:
            with suppress(Mispredicted):  # no guess is made twice about the same solve
                return self._integrate_once(request)

    def _integrate_once(self, request: Request) -> ForwardResult:
        problem, (_, reason, guard, _) = self._build(request)
        if request.mass is not None:
            check_features(problem)
            if problem.forward.scheme.slots and problem.plan.name == "graph":  # which was chosen before they showed
                self._request, request = (replace(for_dae(x, True), trusted=None) for x in (self._request, request))
                self._restart_field(request)
                return self._integrate_once(request)
        if request.units is not None:
            problem = replace(problem, tolerances=in_units(problem, request.units))
            is_own = request.adjoint.rtol is not None or request.adjoint.atol is not None
            problem = problem if is_own else replace(problem, backward_tolerances=problem.tolerances)
        problem = TIGHTENED.applied(problem) if self._is_tightened else problem
        is_plain = problem.adjoint.is_one_pass
        if is_plain and problem.forward.scheme.slots:  # only a replay can add the terms of their crossings
            self._restart_field(request)
            return self._integrate_until_sure(replace(request, adjoint=direct.DirectAdjoint()))
        if request.is_plain_if_eager and not is_plain and problem.plan.name == "eager":
            self._restart_field(request)
            return self._integrate_once(replace(request, adjoint=direct.OnePassAdjoint()))
        if is_plain and (shifts := self._inputs.shifts(request.t)) is not None:
            start = field_times(problem, problem.timeline.outputs[:1])
            (y0,) = time_gradients.move(self._field.under_autograd, start, problem.y0[None], shifts[:1], is_start=True)
            problem = replace(problem, y0=y0)
        if self._may_lose_rows:
            problem = self._without_lost_rows(problem)
        grad_mode, hooks = (
            (nullcontext(), nullcontext()) if is_plain else (torch.no_grad(), saved_tensor_hooks_suspended())
        )
        with grad_mode, hooks, progress_bar(problem.timeline, request.progress) as on_step:
            tape = problem.plan.forward(problem, on_step)
        self._times.confirm(has_waited=tape.step_count > 0)
        self._field.end_stepping()
        self._field.advance_counters()
        check_time_resolution(tape.problem)
        if request.mass is not None:  # a later branch of `f` may have needed a gradient
            check_features(problem)
        if problem.plan.fallback_reason:
            effect = (
                "The host repeats each step" if problem.plan.is_asynchronous else "Steps run one operator at a time"
            )
            reason = f"{reason}. {effect}, because {problem.plan.fallback_reason}"
        return ForwardResult(tape, tape, tape.outcomes.status, reason, Verdict(problem.note), guard)

    def _build(self, request: Request) -> tuple[Problem, Selection]:
        """An event that no engine compiles is left to the host's search, beside which `f` may still be compiled."""
        searched = replace(request, searches_event=True)
        if self._field.watch.options.hybrid and not (
            request.trusted or request.outer_hybrid or searched.hybrid(self._inputs)
        ):
            with suppress(EngineRefused):
                if (built := self._build_as_it_is(request))[1].guard:
                    return built
            self._request = replace(self._request, searches_event=True)
            self._restart_field(searched)
        return self._build_as_it_is(request)

    def _build_as_it_is(self, request: Request) -> tuple[Problem, Selection]:
        # An outer `checkpoint` would run the whole solve again for every vector-Jacobian product.
        with torch.no_grad(), saved_tensor_hooks_suspended():
            return build_problem(request, self._field, self._times.timeline, self._inputs)

    def _without_lost_rows(self, problem: Problem) -> Problem:
        replace_rows, t0 = problem.plan.bind(replace_lost_rows), problem.timeline.probe_times(problem.y0)[0]
        with torch.no_grad(), saved_tensor_hooks_suspended():
            y0, healthy = replace_rows(t0, problem.y0)
            problem.plan.confirm()
            if healthy.all():
                return problem
            if self._field.parameters and not (mended := replace_rows(t0, y0)[1]).all():
                warn_accuracy(
                    f"f is not finite in row {int(mended.int().argmin())} whatever its state, so gradients that rows "
                    "share may be NaN. Drop that row, or make the data that f reads for it finite."
                )
        self._lost_rows = self._lost_rows | ~healthy.numpy(force=True)[:, 0]
        self._inputs.y0 = self._inputs.y0.where(healthy, y0)
        return replace(problem, y0=y0)

    def _final_status(self, tape: Tape, throw: bool) -> Array:
        status, stepping, lost, timeline = (
            tape.outcomes.status,
            self._request.forward,
            self._lost_rows,
            self._times.timeline,
        )
        if status.any():
            with torch.no_grad(), saved_tensor_hooks_suspended():
                diagnosis = Diagnosis(
                    self._field, timeline, tape.outcomes.failure_state(), tape.problem.forward.scheme, tape.last_levels
                )
                if throw:
                    raise stepping.reword(diagnosis.error(tape.problem.y0.detach(), stepping.max_steps))
            status = diagnosis.status
        if tape.crossing and (undefined := tape.crossing.undefined).any():
            if throw:
                time = timeline.absolute(tape.problem.timeline.end)[undefined][0]
                raise NotFinite(UNDEFINED_EVENT.format(f"t={time:.7g}"))
            lost = lost | undefined
        return np.where(lost, int(Status.NOT_FINITE), status) if lost.any() else status
