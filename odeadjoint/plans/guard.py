"""The one test of whether `f` still does what a plan was compiled for."""

import copy
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Protocol

from torch import Tensor

from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.core.backward_guard import Evaluation
from odeadjoint.core.field import EagerField
from odeadjoint.plans.budget import Budget
from odeadjoint.plans.call_trace import CallTrace
from odeadjoint.plans.stand_ins import SkippingCallTrace, StandIns
from odeadjoint.sensitivity.interfaces import Plan


class CompiledField(Protocol):
    """What all solves share whose `f` has the same trace."""

    graphs: Graphs | None  # those whose buffers it uses, if any
    can_be_recorded: bool

    def plan(self, constants: list[Tensor], field: EagerField, check: Callable[[], None] | None) -> Plan:
        """One solve's plan. `check` raises `Mispredicted` unless `f` still has this trace and these `constants`."""

    def differs_only_in_rows(self, other: Any) -> bool:
        """Whether `other` is the same field for another batch size, so that `for_rows` can make any."""

    def for_rows(self, rows: int) -> "CompiledField":
        """Raises `CannotCompile` if the engine does not suit so many."""


class Guard:
    """What a trace found out about `f`, and which compiled field it led to. It keeps no tensor alive."""

    def __init__(
        self, compiled: CompiledField, trace: FieldTrace, field: EagerField, reason: str, budget: Budget
    ) -> None:
        self.reason, self.budget, self._signature = reason, budget, trace.signature
        self._compiled, self._constants = weakref.ref(compiled), [weakref.ref(x) for x in trace.constants]
        self._kinds, self._parameters = _kinds(trace.constants), trace.parameters
        self._time_dtype, self._inner_dtype = field.time_dtype if field.reads_time else None, trace.inner_dtype
        self._switches = field.watch.table and field.watch.table.copy(), field.watch.has_kinks
        counters, self._has_branches = field.function.counters, trace.has_branches
        self._counters, self._tensor_counters = counters.places, [(weakref.ref(x), n) for x, n in counters.tensors]
        self._resized: CompiledField | None = None  # which no cache keeps alive
        self.entries: list[Any] | None = None  # of a call trace that agreed with a trace
        self._captured: list[weakref.ref[Tensor]] = []
        self._stand_ins: StandIns | None = None
        self._tries_call_traces: bool | None = None  # unknown until a trace has been asked

    @property
    def has_parameters(self) -> bool:
        return bool(self._parameters)

    @property
    def is_resized(self) -> bool:
        return self._resized is not None

    def differs_only_in_rows(self, other: "Guard") -> bool:
        compiled, theirs = self._compiled(), other._compiled()
        if not (self._tries_call_traces and other._tries_call_traces):
            return False
        is_plain = self._switches[0] is None and self._kinds == other._kinds  # switches have slots for each row
        return bool(is_plain and compiled and theirs and compiled.differs_only_in_rows(theirs))

    def resized(self, rows: int, entries: list[Any]) -> "Guard | None":
        """The guard for a batch of so many `rows`, at which `f` must have a call trace with these `entries`."""
        twin = copy.copy(self)
        if (compiled := self._compiled()) is None:
            return None
        try:
            twin._resized = compiled.for_rows(rows)
        except CannotCompile:
            return None
        twin._compiled, twin._signature, twin.entries = weakref.ref(twin._resized), None, entries
        twin._stand_ins = None
        return twin

    def target(self) -> tuple[CompiledField, list[Tensor]] | None:
        """The compiled field and the tensors that `f` read, if they are all alive and still fit it."""
        compiled, constants = self._compiled(), [x for ref in self._constants if (x := ref()) is not None]
        return (compiled, constants) if compiled and self.accepts(constants) else None

    def accepts(self, constants: list[Tensor]) -> bool:
        """Whether the compiled field can safely run on these."""
        return _kinds(constants) == self._kinds

    def matches(self, trace: FieldTrace) -> bool:
        return trace.signature == self._signature and _are_same(self._constants, trace.constants)

    def plan(
        self, compiled: CompiledField, constants: list[Tensor], field: EagerField, check: Callable[[], None] | None
    ) -> Plan:
        """The plan for a solve that has not called `f`."""
        self.prime(field)
        return compiled.plan(constants, field, check)

    def prime(self, field: EagerField) -> None:
        """Tell `field` what must be known of `f` before any call of it."""
        field.function.set_inner_dtype(self._inner_dtype)
        field.watch.recall(*self._switches)

    def trust(self, field: EagerField, constants: list[Tensor], spot_check: Evaluation | None = None) -> None:
        """Give `field` what a trace would find, in place of one."""
        field.assume([constants[position] for position in self._parameters], constants, self._time_dtype, spot_check)

    def check(
        self, field: EagerField, constants: list[Tensor], times: Tensor, y0: Tensor, may_skip: bool = False
    ) -> CallTrace | FieldTrace | None:
        """Call `f`, and return a record of that if it does the same with the same tensors. `field` then has those.

        With `may_skip`, the record may be a `SkippingCallTrace`, which leaves `field` without a spot check.
        """
        if self._counters:
            field.function.counters.adopt(field.guard.closure, self._counters)
        calls = self._call_trace(field, times, y0, may_skip) if self._tries_call_traces else None
        if calls and calls.is_complete and calls.entries == self.entries and _are_same(self._captured, calls.captured):
            # Skipped calls may have to be made later, where no path is forced and autocast is off.
            if may_skip and not (self._stand_ins or self._has_branches or self._inner_dtype or field.function.autocast):
                self._stand_ins = StandIns(calls)
            self.trust(field, constants, calls.spot_check())
            field.function.counters.tensors = [(x, n) for ref, n in self._tensor_counters if (x := ref()) is not None]
            return calls
        if isinstance(calls, SkippingCallTrace):
            self._stand_ins = None
            calls.fill_stand_ins()
        with suppress(CannotCompile):
            if self.matches(trace := FieldTrace(field, times[0], y0)):
                self._learn(trace, calls, times[1])
                return trace
        field.watch.forget()
        return None

    def learn_call_trace(self, trace: FieldTrace, field: EagerField, times: Tensor, y0: Tensor) -> None:
        """Get ready at once to do without traces, which otherwise takes two more solves."""
        with suppress(CannotCompile):
            self._learn(trace, None, times[1])
            if self._tries_call_traces:
                self._learn(trace, self._call_trace(field, times, y0), times[1])

    def _call_trace(self, field: EagerField, times: Tensor, y0: Tensor, may_skip: bool = False) -> CallTrace:
        if may_skip and (stand_ins := self._stand_ins) and self.entries:
            return SkippingCallTrace(field, times[0], y0, self.entries, stand_ins)
        return CallTrace(field, times[0], y0, self.entries, self._has_branches)

    def _learn(self, trace: FieldTrace, calls: CallTrace | None, other_time: Tensor) -> None:
        if calls:
            # A call trace that fails although the trace is the same would fail again.
            self._tries_call_traces = self.entries is None and calls.is_sound_for(trace.constants)
            self.entries, self._captured = calls.entries, [weakref.ref(x) for x in calls.captured]
        elif self._tries_call_traces is None:
            self._tries_call_traces = trace.allows_call_traces(other_time.clone())


def _kinds(tensors: list[Tensor]) -> list[Hashable]:
    return [(x.dtype, x.shape, x.device) for x in tensors]


def _are_same(refs: list[weakref.ref[Tensor]], tensors: list[Tensor]) -> bool:
    return len(refs) == len(tensors) and all(ref() is x for ref, x in zip(refs, tensors, strict=True))
