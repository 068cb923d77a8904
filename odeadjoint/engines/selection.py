"""Choosing the engine for a solve."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.engine import Engine, Mispredicted
from odeadjoint.core.field import Field
from odeadjoint.engines.backend import Backend
from odeadjoint.engines.cache import Cache, Prediction
from odeadjoint.engines.eager import EagerEngine
from odeadjoint.engines.graph import GraphEngine
from odeadjoint.engines.tracing.field_trace import CannotReplay, FieldTrace

NEEDS_NVIDIA = "graphs need an NVIDIA GPU"
NEEDS_AUTOGRAD = 'adjoint="direct" needs autograd to see every step'

_cache = Cache()


def clear_graph_cache() -> None:
    """Forget every compiled field, and free the buffers of their CUDA graphs."""
    _cache.clear()


def select_engine(name: str, field: Field, times: Tensor, y0: Tensor, obstacle: str) -> tuple[Engine, str]:
    """The engine for a solve and the reason for it. Once it is confirmed, `field` has been probed at the start.

    `times` are the start and another time at which `f` may be called. `obstacle` is why only eager will do, if so.
    """
    try:
        require_graphs_allowed(name, obstacle, y0.numel())
        engine = _graph_engine(field, times, y0, patient=name == "auto")
        return engine, "this problem repeats" if name == "auto" else 'engine="graph" was requested'
    except CannotReplay as refusal:
        if name == "graph":
            raise ValueError(f'engine="graph" cannot run this solve: {refusal}. Use engine="eager".') from refusal
        reason = str(refusal)
    if not field.probed:
        field.prime(times[0], y0)
    return EagerEngine(field), reason


def require_graphs_allowed(name: str, obstacle: str, state_size: int) -> None:
    """Raises `CannotReplay` for the reasons that depend on neither `f` nor the device."""
    if name == "eager":
        raise CannotReplay('engine="eager" was requested')
    if obstacle:
        raise CannotReplay(obstacle)
    if state_size == 0:
        raise CannotReplay("the state is empty")


def find_backend(device: torch.device) -> Backend:
    if device.type != "cuda" or torch.version.hip:
        raise CannotReplay(f"{NEEDS_NVIDIA}, and y0 is on {device}")
    try:
        from odeadjoint.engines.cuda import backend_for

        return backend_for(device, torch.cuda.current_stream(device).cuda_stream)
    except (ImportError, RuntimeError) as error:
        raise CannotReplay(f"graphs need the package cuda-bindings and a working NVRTC ({error})") from error


def _graph_engine(field: Field, times: Tensor, y0: Tensor, patient: bool) -> GraphEngine:
    backend = find_backend(y0.device)
    context = (backend, _library_settings())
    site: Any = (field.function.site, y0.shape, y0.dtype, field.collecting, context)
    if not field.probed and (prediction := _cache.predict(site)):
        # The GPU starts on what this call site did the last two times, while the host checks that it still does.
        confirm = partial(_confirm, prediction, site, context, field, times, y0)
        return GraphEngine(prediction.compiled, prediction.constants, field, confirm)
    trace = FieldTrace(field, times[0], y0, torch.ones_like(y0))
    key: Any = (trace.signature, context)
    compiled = _cache.find(key)
    if compiled is None:
        compiled = _cache.compile(key, site, trace, times[1].clone(), backend, patient)
    elif trace.uses_host_values:
        trace.repeated(times[1].clone())
    _cache.observe(site, compiled, trace.constants)
    return GraphEngine(compiled, trace.constants, field, None)


def _confirm(prediction: Prediction, site: Hashable, context: Any, field: Field, times: Tensor, y0: Tensor) -> None:
    with suppress(CannotReplay):
        trace = FieldTrace(field, times[0], y0, torch.ones_like(y0))
        if prediction.matches(_cache.find((trace.signature, context)), trace.constants):
            return
    _cache.distrust(site)
    raise Mispredicted


def _library_settings() -> Hashable:
    """The global switches that decide which kernel an operator runs."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    precisions = matmul.fp32_precision, cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return *precisions, cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
