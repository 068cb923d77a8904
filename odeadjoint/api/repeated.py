"""Recognising a solve that repeats, and so can take a short way through the host."""

from collections.abc import Hashable
from typing import Any

import torch

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.request import Request, Trusted
from odeadjoint.api.run import ForwardResult
from odeadjoint.api.short_way import ShortWay
from odeadjoint.api.solution import Solution
from odeadjoint.core.call_site import site_of
from odeadjoint.core.field import EagerField
from odeadjoint.core.flat_function import autocast_dtype
from odeadjoint.core.torch_private import current_stream_handle
from odeadjoint.plans.guard import Guard
from odeadjoint.plans.lru import LRU
from odeadjoint.plans.recording import RecordingSlot
from odeadjoint.plans.selection import repeated_solves
from odeadjoint.sensitivity import memory


def solve_if_repeated(request: Request, inputs: AutogradInputs) -> Solution | EagerField | None:
    """The solution by the short way. Otherwise the caller must solve, with the field if it gets one."""
    tables = [request.trusted.repeated] if request.trusted else [x for x in repeated_solves().values() if len(x)]
    key = _key(request, inputs) if tables else None
    solver = next((site.solver for table in tables if (site := table.get(key)) and site.solver), None)
    return solver.solve(request, inputs) if solver else None


def note_solve(request: Request, inputs: AutogradInputs, result: ForwardResult) -> None:
    """Learn from an ordinary solve. The second to pass the same guard, or a plan's first, prepares the short way."""
    guard, tape, plan = result.guard, result.tape, result.tape.problem.plan
    is_short = plan.name == "fused" or (plan.is_asynchronous and not tape.problem.is_stiff)
    if guard is None or not is_short or (key := _key(request, inputs)) is None:
        return
    table = request.trusted.repeated if request.trusted else repeated_solves()[plan.name]
    # A long solve gains nothing by it.
    if (
        result.status.any()
        or tape.step_count > memory.LONGEST_BLOCK
        or not tape.is_worth_recording
        or result.units is not None
        or tape.problem.tightening > 1
    ):
        return
    if (site := table.get(key)) is None:
        table.put(key, site := _Site())
    is_repeat = site.meet(guard) or guard.is_resized
    if site.solver is None and (trusted := request.trusted or (_trusted(guard) if is_repeat else None)):
        if not guard.is_resized:
            for other in [table] if request.trusted else repeated_solves().values():
                other.drop(lambda x: x is not site and x.guard and x.guard.is_obsolete)
        site.solver = ShortWay(request.trusting(trusted), inputs, result.engine_reason, site.slots)
        site.solver.launcher.passes.doubts.fit(tape, None)
    if solver := site.solver:
        solver.launcher.expect(tape.step_count, tape=tape)


class _Site:
    """The solves that have one key. Its slots outlast a change of `f`, and so grow wary of one that keeps changing."""

    def __init__(self) -> None:
        self.guard: Any = None
        self.solver: ShortWay | None = None
        self.slots = RecordingSlot(), RecordingSlot()

    def meet(self, guard: Guard) -> bool:
        """Returns whether the last solve had this guard too."""
        if guard is self.guard:
            return True
        self.guard, self.solver = guard, None
        for slot in self.slots:
            slot.clear()
        return False


def _trusted(guard: Guard) -> Trusted | None:
    target = guard.target()
    return target and Trusted(guard, *target, None, LRU(0))


def _key(request: Request, inputs: AutogradInputs) -> Hashable | None:
    """What the short way depends on, but for `f` and PyTorch's switches, or None if the solve needs the host."""
    stepping, adjoint, y0 = request.forward, request.adjoint, inputs.y0
    adapt = None if request.has_sensitivities else request.adapt
    features = request.event, request.stops, request.drive, adapt, stepping.step_times
    if any(x is not None for x in (*features, stepping.observer, stepping.patience, adjoint.checkpoints)):
        return None
    if request.dense or request.progress or adjoint.is_continuous or adjoint.uses_autograd:
        return None
    if request.fallback_reason or request.note or request.has_second or request.times_need_gradients:
        return None
    if request.trusted:
        return ()
    if not (isinstance(request.rtol, int | float | None) and isinstance(request.atol, int | float | None)):
        return None
    options = (
        request.switches,
        request.jumps is None,
        request.outer_hybrid and request.outer_hybrid.jumps is None,
        request.engine,
        request.rtol,
        request.atol,
        adjoint,
        stepping[:3],
        stepping.output_tableau,
    )
    modes = (
        torch.is_grad_enabled(),
        y0.requires_grad,
        autocast_dtype(y0.device),
        y0.is_cuda and current_stream_handle(y0.device),
    )
    return site_of(request.f), inputs.layout.signature, request.per_sample, options, modes
