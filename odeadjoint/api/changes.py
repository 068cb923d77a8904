"""Noticing that Python which a prepared `f` reads has changed, although the plan reads it only once."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.request import Request
from odeadjoint.compiler.tracing.field_trace import FieldTrace
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.errors import warn_caller
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.pinned_closure import PinnedClosure
from odeadjoint.core.signal import Signal
from odeadjoint.core.timeline import make_timeline
from odeadjoint.core.torch_private import saved_tensor_hooks_suspended, transform_is_active, tree_flatten
from odeadjoint.core.trees import map_tensors

_CALLS_PER_TRACE = 16  # while only variables change that have done so harmlessly before, such as a count of steps


class ChangeWatch:
    """Pins the variables that `f` can see. When one changes, a new trace of the example tells whether that matters."""

    def __init__(self, example: Request, inputs: AutogradInputs) -> None:
        self._f, self._device, self._expected = example.f, inputs.y0.device, None
        self._live = [x for x in tree_flatten(example.args)[0] if not isinstance(x, Tensor)]  # each call reads these
        self._maps = hybrid.functions() if (hybrid := example.hybrid(inputs)) else None
        self._warned, self._harmless, self._reviews = set[str](), set[str](), 0
        if self._may_trace():
            y0, args = (map_tensors(_copy, x) for x in (example.y0, example.args))
            self._example = replace(example, y0=y0, t=example.t if example.jumps else None, args=args)
            self._time = make_timeline(example.t, None, inputs.layout).probe_times(inputs.y0)[0]
            self._expected = self._trace()
        self.closure = PinnedClosure(self._f, self._live, self._maps)
        self._signals = [x for x in self.closure.values() if type(x) is Signal]

    def review(self) -> bool:
        """Warn once of each change that may matter. Returns whether `f` needs its old values put back."""
        for signal in self._signals:
            signal._is_table_current()  # which raises if its data have been written to
        # Containers cannot be pinned, but neither need they be if `f` is never traced.
        changed = self.closure.changes(of_lengths=self._expected is not None)
        if not (new := [name for name in changed if name not in self._warned]):
            return bool(changed)
        self._reviews += 1
        if self._harmless.issuperset(new) and self._reviews % _CALLS_PER_TRACE:
            return True
        if self._expected is not None and self._may_trace() and self._is_same(self._trace()):
            self.closure, self._harmless = PinnedClosure(self._f, self._live, self._maps), self._harmless.union(new)
            return False
        self._warned.update(new)
        name = min(new, key=self._harmless.__contains__)
        warn_caller(
            UserWarning(
                f"`{name}` has changed since prepare, and the plan may go on with its old value. "
                "Pass it through args, change a tensor in place, or prepare again."
            )
        )
        return True

    def _may_trace(self) -> bool:
        return not (transform_is_active() or is_capturing(self._device))

    def _trace(self) -> tuple[Any, list[Tensor]] | None:
        """What `f` does to the example, and with which tensors, if a trace can tell."""
        with suppress(Exception), autocast_off(self._device), torch.enable_grad():  # a solve explains what `f` raises
            inputs = AutogradInputs(self._example)
            field = self._example.new_field(inputs)
            with torch.no_grad(), saved_tensor_hooks_suspended():
                trace = FieldTrace(field, self._time.clone(), inputs.y0)
            return trace.signature, trace.constants
        return None

    def _is_same(self, found: tuple[Any, list[Tensor]] | None) -> bool:
        assert self._expected is not None
        signature, constants = self._expected
        return found is not None and found[0] == signature and [*map(id, found[1])] == [*map(id, constants)]


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone()
