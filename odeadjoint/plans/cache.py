"""Compiled fields by what they compute, and what is known of each call site."""

import threading
from collections.abc import Hashable
from typing import Any, Protocol

from torch import Tensor

from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.plans.budget import Budget, Deferred
from odeadjoint.plans.guard import CompiledField, Guard
from odeadjoint.plans.lru import LRU
from odeadjoint.plans.resizing import Resizer

_CAPACITIES = {"graph": 8, "fused": 256}  # graphs hold buffers as large as a step's activations, and kernels do not
_MOST_SITES = 256
_WAITING = "a problem is compiled only once it repeats"
_NEVER_REPEATS = "Pass a number that changes as a tensor, and pad the state to a few shapes"
_MOST_NOVELTIES = 32
_COMPILER_FAULTS = (RuntimeError, LookupError, AssertionError)  # `f` itself has run, so a slower engine can serve


class Compiler(Protocol):
    """Turns a trace into a compiled field for one engine."""

    name: str  # of its engine
    chosen: str  # the reason, when "auto" chooses it
    context: Any  # hashable: all but the trace that the result depends on

    def pays(self, trace: FieldTrace, budget: Budget, has_repeated: bool) -> bool:
        """Whether "auto" should try to compile now. `has_repeated` says whether it has seen this very trace before."""

    def compile(self, trace: FieldTrace, other_time: Tensor, budget: Budget | None) -> CompiledField:
        """Raises `CannotCompile` if that is impossible, or beyond the `budget`."""


class CallSite:
    """The solves of one `f` with one set of options, whatever their shapes."""

    def __init__(self) -> None:
        self.budget, self.resizer = Budget(), Resizer()
        self.has_warned, self.novelties = False, 0  # solves in a row whose problem was new
        self.refusals: LRU[CannotCompile] = LRU(_MOST_SITES)  # by trace. Another `f` may start alike, and be fine.
        self._guards: LRU[tuple[Guard, bool]] = LRU(_MOST_SITES)  # with whether the last two solves did the same

    def predict(self, shape: Hashable) -> Guard | None:
        """The guard of what the last two solves with this state `shape` both did, if they did the same."""
        guard, has_repeated = self._guards.get(shape) or (None, False)
        return guard if has_repeated else None

    def has_seen(self, shape: Hashable) -> bool:
        return self._guards.get(shape) is not None

    def observe(self, shape: Hashable, guard: Guard, trace: FieldTrace | None) -> None:
        """Note a solve with this `trace`. None says that its guard has failed."""
        last, _ = self._guards.get(shape) or (None, False)
        if last and trace and last.matches(trace):
            guard.succeed(last, trace)
            self._guards.put(shape, (guard, True))
        else:
            self._guards.put(shape, (guard, False))

    def expect(self, shape: Hashable, guard: Guard) -> None:
        self._guards.put(shape, (guard, True))


class Cache:
    """Compiled fields by engine and trace, and the call sites."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self.fields = {name: LRU[CompiledField](count) for name, count in _CAPACITIES.items()}
            self.repeated = {name: LRU[Any](count) for name, count in _CAPACITIES.items()}  # see api/repeated.py
            self._seen: LRU[bool] = LRU(_MOST_SITES)
            self._sites: LRU[CallSite] = LRU(_MOST_SITES)

    def site(self, key: Hashable) -> CallSite:
        with self._lock:
            if (site := self._sites.get(key)) is None:
                self._sites.put(key, site := CallSite())
        return site

    def find(self, site: CallSite, compiler: Compiler, trace: FieldTrace) -> CompiledField | None:
        with self._lock:
            found = self.fields[compiler.name].get((trace.signature, compiler.context))
        site.novelties *= found is None
        return found

    def has_repeated(self, compiler: Compiler, trace: FieldTrace) -> bool:
        """Note a solve with this trace whose first choice is `compiler`, and return whether there was one before."""
        key = trace.signature, compiler.context
        with self._lock:
            found = self._seen.get(key)
            self._seen.put(key, True)
        return bool(found)

    def compile(
        self, site: CallSite, compiler: Compiler, trace: FieldTrace, other_time: Tensor, has_repeated: bool | None
    ) -> CompiledField:
        """Raises `CannotCompile` if that is impossible or would not pay yet. `has_repeated` is None if it must."""
        key, is_optional = (trace.signature, compiler.context), has_repeated is not None
        with self._lock:
            refusal = site.refusals.get(key)
        if refusal and not (isinstance(refusal, Deferred) and site.budget.can_afford(refusal.seconds)):
            raise refusal.again()
        if is_optional and not compiler.pays(trace, site.budget, bool(has_repeated)):
            site.novelties += 1
            raise Deferred(_WAITING, _NEVER_REPEATS if site.novelties >= _MOST_NOVELTIES else "")
        site.novelties = 0
        try:
            compiled = compiler.compile(trace, other_time, site.budget if is_optional else None)
        except (CannotCompile, *_COMPILER_FAULTS) as error:
            refusal = error if isinstance(error, CannotCompile) else CannotCompile(f"its compiler fails with {error!r}")
            with self._lock:
                site.refusals.put(key, refusal.again())
            raise refusal from None
        with self._lock:
            self.fields[compiler.name].put(key, compiled)
        return compiled
