"""Compiled fields by what they compute, and the rule for when compiling one pays."""

import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from odeadjoint.engines.backend import Backend
from odeadjoint.engines.bundles import Bundle
from odeadjoint.engines.graph import CompiledField
from odeadjoint.engines.lru import LRU
from odeadjoint.engines.tracing.field_trace import CannotReplay, FieldTrace

_MAX_FIELDS = 8
_SOLVES_BEFORE_RECOMPILING = 32  # keeps many alternating shapes from compiling over and over


class Prediction(NamedTuple):
    """What a trace is expected to show."""

    compiled: CompiledField
    constants: list[Tensor]

    def matches(self, compiled: CompiledField | None, constants: list[Tensor]) -> bool:
        return compiled is self.compiled and list(map(id, constants)) == list(map(id, self.constants))


class _Habit(NamedTuple):
    """The last solve from one call site. It keeps nothing alive."""

    compiled: weakref.ref[CompiledField]
    constants: list[weakref.ref[Tensor]]
    repeated: bool

    def prediction(self) -> Prediction | None:
        compiled, constants = self.compiled(), [x for ref in self.constants if (x := ref()) is not None]
        return Prediction(compiled, constants) if compiled and len(constants) == len(self.constants) else None


class Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self.fields: LRU[CompiledField] = LRU(_MAX_FIELDS)
            self._refusals: LRU[str] = LRU(256)
            self._countdowns: LRU[int] = LRU(256)  # eager solves left until "auto" compiles
            self._habits: LRU[_Habit] = LRU(256)

    def find(self, key: Hashable) -> CompiledField | None:
        with self._lock:
            return self.fields.get(key)

    def compile(
        self, key: Hashable, site: Hashable, trace: FieldTrace, other_time: Tensor, backend: Backend, patient: bool
    ) -> CompiledField:
        """Raises `CannotReplay` if that is impossible, or if `patient` and the problem has not yet repeated."""
        self._require_worthwhile(key, site, patient)
        try:
            program, literals = trace.verified_program(other_time)
            with backend.lock:
                backend.check_capture(lambda: program.run([*trace.inputs, *trace.constants, *literals]))
        except CannotReplay as refusal:
            with self._lock:
                self._refusals.put((key, site), str(refusal))  # another `f` may start alike, and be fine
            raise
        compiled = CompiledField(program, Bundle.of(trace.constants).schema, literals, backend)
        with self._lock:
            if (evicted := self.fields.put(key, compiled)) is not None:
                self._countdowns.put(evicted, _SOLVES_BEFORE_RECOMPILING)
        return compiled

    def predict(self, site: Hashable) -> Prediction | None:
        """What the last two solves from `site` both did, if they did the same."""
        with self._lock:
            habit = self._habits.get(site)
        prediction = habit.prediction() if habit and habit.repeated else None
        fits = prediction and Bundle.of(prediction.constants).schema is prediction.compiled.schema
        on_device = prediction and all(x.device == prediction.compiled.backend.device for x in prediction.constants)
        return prediction if fits and on_device else None

    def observe(self, site: Hashable, compiled: CompiledField, constants: list[Tensor]) -> None:
        with self._lock:
            last = habit.prediction() if (habit := self._habits.get(site)) else None
            repeated = last is not None and last.matches(compiled, constants)
            self._habits.put(site, _Habit(weakref.ref(compiled), [weakref.ref(x) for x in constants], repeated))

    def distrust(self, site: Hashable) -> None:
        with self._lock:
            if habit := self._habits.get(site):
                self._habits.put(site, habit._replace(repeated=False))

    def _require_worthwhile(self, key: Hashable, site: Hashable, patient: bool) -> None:
        with self._lock:
            if refusal := self._refusals.get((key, site)):
                raise CannotReplay(refusal)
            countdown = self._countdowns.get(key)
            if patient and countdown != 0:
                self._countdowns.put(key, (countdown or 1) - 1)
                raise CannotReplay("graphs are compiled only once a problem repeats")
