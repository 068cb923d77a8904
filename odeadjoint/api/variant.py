"""A prepared solve for one layout of its arguments."""

import warnings
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.execution import execute, execute_plain
from odeadjoint.api.mass import mass_tensors
from odeadjoint.api.no_wait import NoWaitSolver, why_waiting
from odeadjoint.api.repeated import note_solve, solve_if_repeated
from odeadjoint.api.request import Request, Trusted, choose_plan
from odeadjoint.api.run import ForwardResult, Run
from odeadjoint.api.signature import blame_signature
from odeadjoint.api.solution import Solution
from odeadjoint.compiler.tracing.field_trace import FieldTrace
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.errors import SolveError, a_type
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.host import fixed_noise
from odeadjoint.core.pinned_closure import PinnedClosure
from odeadjoint.core.timeline import make_timeline
from odeadjoint.core.tolerances import make_tolerances
from odeadjoint.core.torch_private import saved_tensor_hooks_suspended, tree_flatten
from odeadjoint.core.trees import map_tensors
from odeadjoint.plans.lru import LRU
from odeadjoint.plans.selection import EngineRefused, Selection

PLAIN_VALUES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, np.number, np.bool_)


def flattened(args: tuple[Any, ...]) -> tuple[list[Any], Hashable]:
    """The leaves of `args`, and how they are nested unless they are all plain."""
    if all(isinstance(x, (Tensor, *PLAIN_VALUES)) for x in args):
        return list(args), None
    leaves, structure = tree_flatten(args)
    return leaves, str(structure)


class Variant:
    """Traces and compiles the example `request`. Calls then run that trace on their own tensors, with no guard."""

    def __init__(self, request: Request, closure: PinnedClosure) -> None:
        # Copies are tensors that `f` can get only through `args`, so later calls can put theirs in the same places.
        request = replace(request, args=map_tensors(_example, request.args))
        leaves, inputs = tree_flatten(request.args)[0], AutogradInputs(request)
        self._jump_examples = _jump_tensors(inputs)
        given = [x for x in leaves if isinstance(x, Tensor)] + mass_tensors(request) + self._jump_examples
        selection, field = _select(request, inputs)
        self._searches_event = field.watch.options.hybrid is None
        self._closure, self._guard, self._reason = closure, selection.guard, selection.reason
        self._no_wait: NoWaitSolver | None = None
        self._repeated: LRU[Any] = LRU(1)
        trace, target = selection.trace, selection.guard.target() if selection.guard else None
        if trace is None or target is None or (why := _why_guarded(trace, leaves, inputs.y0.device)):
            self._guard, self._is_eager = None, trace is None
            self._reason = why if trace and target else selection.reason
            return
        places = {id(x): place for place, x in enumerate(given)}
        self._compiled, self._sources = target[0], [places.get(id(x), x) for x in trace.constants]
        self._differentiates, self._tracked = field.differentiable, [x.requires_grad for x in trace.constants]
        self._why_waiting = why_waiting(request) if selection.plan.is_asynchronous else "the device is a CPU"
        if selection.plan.is_asynchronous:
            self._warm_up(self._bound(request, inputs), inputs)

    @property
    def calls_f(self) -> bool:
        return self._guard is None

    def fits(self, args: list[Tensor], state_requires_grad: bool) -> bool:
        """Whether a call with these tensors in `args` and from `mass` can use this variant."""
        if self._guard is None:
            return True
        if not self._guard.accepts(constants := self._constants(args + self._jump_examples)):
            return False
        tracked = [x.requires_grad for x in constants]
        needs_gradient = torch.is_grad_enabled() and (state_requires_grad or any(tracked))
        return not needs_gradient or (self._differentiates and tracked == self._tracked)

    def solve(self, request: Request, inputs: AutogradInputs) -> Solution:
        if self._guard is None:
            return self._solve_guarded(request, inputs)
        request = self._bound(request, inputs)
        why = self._why_waiting or ("t requires grad" if request.times_need_gradients else "")
        if self._no_wait and not why:
            return self._no_wait.solve(request, inputs)
        _require_no_capture(inputs, why)
        return execute_plain(request, inputs)

    def _solve_guarded(self, request: Request, inputs: AutogradInputs) -> Solution:
        _require_no_capture(inputs, self._reason)
        if self._is_eager:
            return execute(replace(request, fallback_reason=self._reason))
        solution = execute(request)
        solution.stats.engine_reason += f". But {self._reason}"
        return solution

    def _constants(self, args: list[Tensor]) -> list[Tensor]:
        return [args[x] if isinstance(x, int) else x for x in self._sources]

    def _bound(self, request: Request, inputs: AutogradInputs) -> Request:
        """The request with its constants. A nested gradient calls `f`, which must then get those very tensors."""
        tensors = [x for x in flattened(request.args)[0] if isinstance(x, Tensor)]
        constants = self._constants(tensors + (others := mass_tensors(request) + _jump_tensors(inputs)))
        if tensors and (len({*map(id, constants)}) < len(constants) or not all(x.is_contiguous() for x in tensors)):
            # A tensor that is given twice needs two autograd nodes, or a replay would count its gradient twice.
            args = map_tensors(lambda x: x.contiguous().view_as(x), request.args)
            request = request.called_with(request.y0, request.t, args)
            constants = self._constants([x for x in flattened(args)[0] if isinstance(x, Tensor)] + others)
        assert self._guard is not None
        request = replace(request, searches_event=self._searches_event) if request.event else request
        return request.trusting(Trusted(self._guard, self._compiled, constants, self._closure, self._repeated))

    def _warm_up(self, request: Request, inputs: AutogradInputs) -> None:
        """Solve the example, to compile the loops and count its steps. It is only an example, so it may well fail."""
        result = self._solve_example(request, inputs)
        if not self._why_waiting:
            self._no_wait = NoWaitSolver(request, inputs, self._reason)
            self._no_wait.warm_up(request, inputs, result if result and not result.status.any() else None)
        elif result:
            note_solve(request, inputs, result)
            del result
            solve_if_repeated(request, inputs)

    def _solve_example(self, request: Request, inputs: AutogradInputs) -> ForwardResult | None:
        run = Run(replace(request, throw=False, progress=False), inputs)
        with warnings.catch_warnings(), suppress(SolveError), autocast_off(inputs.y0.device):
            warnings.simplefilter("ignore")
            tape, problem = (result := run.result()).tape, result.tape.problem
            if self._why_waiting and self._differentiates and not problem.adjoint.is_continuous:
                with torch.no_grad():
                    problem.plan.backward(tape, tape.outputs, fixed_noise(tape.values), problem.checks_steps)
            return result
        return None


def _why_guarded(trace: FieldTrace, leaves: list[Any], device: torch.device) -> str:
    """Why each call must run `f` once, if it must."""
    if others := [x for x in leaves if not isinstance(x, (Tensor, *PLAIN_VALUES))]:
        return f"args holds {a_type(others[0])}, so each call runs f once to see what is in it"
    if trace.counts:
        return "f counts its evaluations, so each call runs f once to find its counters"
    if trace.reads_the_host or any(isinstance(x, Tensor) and x.device != device for x in leaves):
        return "f reads a tensor on another device than y0, so each call runs f once to see its values"
    return ""


def _jump_tensors(inputs: AutogradInputs) -> list[Tensor]:
    return inputs.jumps.tensors() if inputs.jumps else []


def _example(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)


def _select(request: Request, inputs: AutogradInputs) -> tuple[Selection, Any]:
    """An event that no engine compiles is left to the host's search."""
    searched = replace(request, searches_event=True)
    if request.hybrid(inputs) and not searched.hybrid(inputs):
        with suppress(EngineRefused):
            if (found := _select_as_it_is(request, inputs))[0].guard:
                return found
    return _select_as_it_is(searched, inputs)


def _select_as_it_is(request: Request, inputs: AutogradInputs) -> tuple[Selection, Any]:
    request, field = replace(request, is_prepared=True), request.new_field(inputs)
    timeline = make_timeline(request.t, request.stops, inputs.layout)
    try:
        with autocast_off(inputs.y0.device), torch.no_grad(), saved_tensor_hooks_suspended():
            # The tolerances are made only to check them.
            make_tolerances(request.rtol, request.atol, field.function, inputs.y0, timeline.columns.span)
            return choose_plan(request, field, timeline, inputs.y0.detach()), field
    except TypeError as error:
        blame_signature(request.f, request.args, error)
        raise


def _require_no_capture(inputs: AutogradInputs, why: str) -> None:
    if is_capturing(inputs.y0.device):
        raise RuntimeError(f"this plan waits for the device, so it cannot be captured in a CUDA graph: {why}")
