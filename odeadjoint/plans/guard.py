"""The one test of whether `f` still does what a plan was compiled for."""

import copy
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.core.backward_guard import Evaluation
from odeadjoint.core.field import EagerField
from odeadjoint.core.vector_field import Mispredicted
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


class Checked(NamedTuple):
    """A call of `f` that has passed its guard."""

    constants: list[Tensor]
    skipped: SkippingCallTrace | None  # if it computed nothing, which leaves the field without a spot check


class _Places(NamedTuple):
    """What the tensors are that a call trace has captured, by their positions, and its count of writes."""

    constants: list[int | Tensor]  # or the tensor itself, if `f` makes it from the numbers in its calls
    counters: list[tuple[int, float]]
    writes: int
    unexplained: list[tuple[int, weakref.ref[Tensor]]]  # perhaps made by code that it cannot see, unless they stay


class Guard:
    """What a trace found out about `f`, and which compiled field it led to. It keeps no model's tensor alive.

    `f` may read other tensors in each solve, if they are alike. A solve can then start only after the check.
    """

    def __init__(
        self, compiled: CompiledField, trace: FieldTrace, field: EagerField, reason: str, budget: Budget
    ) -> None:
        self.reason, self.budget, self._signature = reason, budget, trace.signature
        self._compiled, self._constants = weakref.ref(compiled), [weakref.ref(x) for x in trace.constants]
        self._kinds, self._parameters = _kinds(trace.constants), trace.parameters
        self._time_dtype, self._inner_dtype = field.time_dtype if field.reads_time else None, trace.inner_dtype
        self._switches = field.watch.table and field.watch.table.copy(), field.watch.has_kinks, field.watch.interpolates
        self._counters, self._has_branches = field.function.counters.places, trace.has_branches
        self._tensor_counters = [weakref.ref(x) for x, _ in field.function.counters.tensors]
        self._iterator = field.guard.closure.iterator()
        self.keeps_tensors = True  # whether `f` has always read the same ones
        self._resized: CompiledField | None = None  # which no cache keeps alive
        self.entries: list[Any] | None = None  # of a call trace that agreed with a trace
        self._places = _Places([], [], 0, [])
        self._stand_ins: StandIns | None = None
        self._tries_call_traces: bool | None = None  # unknown until a trace has been asked
        self._has_passed = self._has_failed = False  # on a call trace alone

    @property
    def has_parameters(self) -> bool:
        return bool(self._parameters)

    @property
    def compiled(self) -> CompiledField | None:
        return self._compiled()

    @property
    def is_obsolete(self) -> bool:
        """Whether its compiled field or its model has gone."""
        return self.target() is None if self.keeps_tensors else self.compiled is None

    @property
    def is_resized(self) -> bool:
        return self._resized is not None

    def differs_only_in_rows(self, other: "Guard") -> bool:
        compiled, theirs = self._compiled(), other._compiled()
        if not (self._tries_call_traces and other._tries_call_traces):
            return False
        is_plain = self._switches[0] is None and self._kinds == other._kinds  # switches have slots for each row
        literals = [[x for x in guard._places.constants if isinstance(x, Tensor)] for guard in (self, other)]
        is_plain = is_plain and all(map(Tensor.equal, *literals))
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
        """The compiled field and the tensors that `f` last read, if they are all alive and still fit it."""
        compiled, constants = self._compiled(), [x for ref in self._constants if (x := ref()) is not None]
        return (compiled, constants) if compiled and self.accepts(constants) else None

    def accepts(self, constants: list[Tensor]) -> bool:
        """Whether the compiled field can safely run on these."""
        return _kinds(constants) == self._kinds

    def matches(self, trace: FieldTrace) -> bool:
        return trace.signature == self._signature

    def succeed(self, last: "Guard", trace: FieldTrace) -> None:
        """Take over from the `last` guard, whose `trace` has come again."""
        last._note_tensors(trace.constants)
        self.keeps_tensors = last.keeps_tensors
        if last._tries_call_traces is False or (last.entries and not last._has_passed and last._has_failed):
            self._tries_call_traces = False  # they differ although the trace does not

    def _note_tensors(self, constants: list[Tensor]) -> None:
        if not _are_same(self._constants, constants):
            self._constants, self.keeps_tensors = [weakref.ref(x) for x in constants], False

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

    def check(self, field: EagerField, times: Tensor, y0: Tensor, may_skip: bool = False) -> Checked | None:
        """Call `f`. If it does the same, `field` has its parameters. Otherwise the call is taken back."""
        closure, counts = (
            field.guard.closure,
            [(x, x.clone()) for ref in self._tensor_counters if (x := ref()) is not None],
        )
        if closure.iterator() != self._iterator:  # a new one, which could not be taken back
            field.watch.forget()
            return None
        if self._counters:
            field.function.counters.adopt(closure, self._counters)
        if self._tries_call_traces and self.entries:
            checked = self._check_calls(field, times, y0, may_skip)
            self._has_passed, self._has_failed = self._has_passed or bool(checked), not checked
        else:
            checked = self._check_trace(field, times, y0)
        if checked:
            self._note_tensors(checked.constants)
        else:
            field.start_over(closure, counts)
        return checked

    def _check_calls(self, field: EagerField, times: Tensor, y0: Tensor, may_skip: bool) -> Checked | None:
        if (constants := self._constants_of(calls := self._call_trace(field, times, y0, may_skip))) is None:
            return None
        # Skipped calls may have to be made later, where no path is forced and autocast is off.
        if may_skip and not (self._stand_ins or self._has_branches or self._inner_dtype or field.function.autocast):
            self._stand_ins = StandIns(calls)
        self.trust(field, constants, calls.spot_check())
        field.function.counters.tensors = [(calls.captured[place], n) for place, n in self._places.counters]
        return Checked(constants, calls if isinstance(calls, SkippingCallTrace) else None)

    def _check_trace(self, field: EagerField, times: Tensor, y0: Tensor) -> Checked | None:
        calls = self._call_trace(field, times, y0) if self._tries_call_traces else None
        with suppress(CannotCompile, Mispredicted):  # the latter if `f` has further switches
            if self.matches(trace := FieldTrace(field, times[0], y0)):
                trace.confirm_uploads(times[1].clone())
                self._learn(trace, calls, field, times[1])
                return Checked(trace.constants, None)
        return None

    def _constants_of(self, calls: CallTrace) -> list[Tensor] | None:
        """The constants of the compiled field, if `calls` are the expected ones."""
        writes = 0 if isinstance(calls, SkippingCallTrace) else self._places.writes
        if not (calls.is_complete and calls.entries == self.entries and calls.writes == writes):
            return None
        constants = [calls.captured[x] if isinstance(x, int) else x for x in self._places.constants]
        is_known = all(calls.captured[place] is ref() for place, ref in self._places.unexplained)
        return constants if is_known and self.accepts(constants) else None

    def learn_call_trace(self, trace: FieldTrace, field: EagerField, times: Tensor, y0: Tensor) -> None:
        """Get ready at once to do without traces, which otherwise takes two more solves."""
        with suppress(CannotCompile):
            self._learn(trace, None, field, times[1])
            if self._tries_call_traces:
                self._learn(trace, self._call_trace(field, times, y0), field, times[1])

    def _call_trace(self, field: EagerField, times: Tensor, y0: Tensor, may_skip: bool = False) -> CallTrace:
        if may_skip and (stand_ins := self._stand_ins) and self.entries:
            return SkippingCallTrace(field, times[0], y0, self.entries, stand_ins)
        return CallTrace(field, times[0], y0, self.entries, self._has_branches)

    def _learn(self, trace: FieldTrace, calls: CallTrace | None, field: EagerField, other_time: Tensor) -> None:
        if calls:
            places = _places_in(calls, trace, field) if calls.is_sound() else None
            if places:
                self._places, self.entries = places, calls.entries
            self._tries_call_traces = places is not None
        elif self._tries_call_traces is None:
            self._tries_call_traces = trace.allows_call_traces(other_time.clone())


def _places_in(calls: CallTrace, trace: FieldTrace, field: EagerField) -> _Places | None:
    """None if `calls` has not captured all that the trace reads. What `.grad` returns looks new to it, for example."""
    places, counters = {id(x): place for place, x in enumerate(calls.captured)}, field.function.counters.tensors
    used = {id(x) for x in (*trace.constants, *(x for x, _ in counters))} - {*map(id, trace.uploads)}
    if not used <= places.keys():
        return None
    known = used | field.guard.closure.tensor_names().keys()
    unexplained = [(place, weakref.ref(x)) for place, x in enumerate(calls.captured) if id(x) not in known]
    constants = [places.get(id(x), x) for x in trace.constants]
    return _Places(constants, [(places[id(x)], n) for x, n in counters], calls.writes, unexplained)


def _kinds(tensors: list[Tensor]) -> list[Hashable]:
    return [(x.dtype, x.shape, x.device) for x in tensors]


def _are_same(refs: list[weakref.ref[Tensor]], tensors: list[Tensor]) -> bool:
    return len(refs) == len(tensors) and all(ref() is x for ref, x in zip(refs, tensors, strict=True))
