"""Choosing an engine, and the cache of compiled fields."""

import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.discovery import Watcher
from odeadjoint.core.engine import Engine
from odeadjoint.core.field import Field
from odeadjoint.engines.backend import Backend
from odeadjoint.engines.bundles import Bundle
from odeadjoint.engines.eager import EagerEngine
from odeadjoint.engines.graph import CompiledField, GraphEngine
from odeadjoint.engines.lru import LRU
from odeadjoint.engines.tracing.field_trace import CannotReplay, FieldTrace

_MAX_FIELDS = 8
_SOLVES_BEFORE_RECOMPILING = 32  # keeps many alternating shapes from compiling over and over

_lock = threading.Lock()
_compiled: LRU[CompiledField] = LRU(_MAX_FIELDS)
_refusals: LRU[str] = LRU(256)
_countdowns: LRU[int] = LRU(256)  # eager solves left until "auto" compiles


def clear_graph_cache() -> None:
    """Forget every compiled field, and free the buffers of their CUDA graphs."""
    with _lock:
        for cache in (_compiled, _refusals, _countdowns):
            cache.clear()


def select_engine(name: str, field: Field, times: Tensor, y0: Tensor, obstacle: str | None) -> tuple[Engine, str]:
    """The engine for a solve and the reason for it. Either way, `field` is probed at `(times[0], y0)`.

    `times[1]` is another time at which `f` may be called. `obstacle` is a reason against graphs
    that the caller already knows.
    """
    reason = 'engine="eager" was requested'
    if name != "eager":
        try:
            return _graph_engine(field, times, y0, obstacle, patient=name == "auto")
        except CannotReplay as refusal:
            if name == "graph":
                raise ValueError(f'engine="graph" cannot run this solve: {refusal}. Use engine="eager".') from refusal
            reason = str(refusal)
    if not field.probed:
        field.probe(times[0], y0, Watcher)
    return EagerEngine(field), reason


def find_backend(device: torch.device) -> Backend:
    if device.type != "cuda" or torch.version.hip:
        raise CannotReplay(f"graphs need an NVIDIA GPU, and y0 is on {device}")
    try:
        from odeadjoint.engines.cuda import backend_for

        return backend_for(device, torch.cuda.current_stream(device).cuda_stream)
    except (ImportError, RuntimeError) as error:
        raise CannotReplay(f"graphs need the package cuda-bindings and a working NVRTC ({error})") from error


def _graph_engine(field: Field, times: Tensor, y0: Tensor, obstacle: str | None, patient: bool) -> tuple[Engine, str]:
    backend = find_backend(y0.device)
    if obstacle or y0.numel() == 0:
        raise CannotReplay(obstacle or "the state is empty")
    trace = FieldTrace(field, times[0], y0, torch.ones_like(y0))
    key: Any = (trace.signature, backend, _library_settings())
    constants = Bundle.of(trace.constants)
    with _lock:
        compiled = _compiled.get(key)
        if compiled is None:
            _require_worthwhile(key, patient)
    if compiled is None:
        compiled = _compile(key, trace, times[1].clone(), constants, backend)
    elif trace.uses_host_values:
        trace.repeated(times[1].clone())
    return GraphEngine(
        compiled, constants, field
    ), "this problem repeats" if patient else 'engine="graph" was requested'


def _require_worthwhile(key: Hashable, patient: bool) -> None:
    if refusal := _refusals.get(key):
        raise CannotReplay(refusal)
    countdown = _countdowns.get(key)
    if patient and countdown != 0:
        _countdowns.put(key, (countdown or 1) - 1)
        raise CannotReplay("graphs are compiled only once a problem repeats")


def _compile(
    key: Hashable, trace: FieldTrace, other_time: Tensor, constants: Bundle, backend: Backend
) -> CompiledField:
    try:
        program, literals = trace.verified_program(other_time)
        with backend.lock:
            backend.check_capture(lambda: program.run([*trace.inputs, *trace.constants, *literals]))
    except CannotReplay as refusal:
        with _lock:
            _refusals.put(key, str(refusal))
        raise
    compiled = CompiledField(program, constants, literals, backend)
    with _lock:
        if (evicted := _compiled.put(key, compiled)) is not None:
            _countdowns.put(evicted, _SOLVES_BEFORE_RECOMPILING)
    return compiled


def _library_settings() -> Hashable:
    """The global switches that decide which kernel an operator runs."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    precisions = matmul.fp32_precision, cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return *precisions, cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
