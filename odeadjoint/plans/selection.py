"""Choosing the plan for a solve."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.compiler.fallback import forget_refusals
from odeadjoint.compiler.per_row.eligibility import Job, is_candidate
from odeadjoint.compiler.targets.nvidia import is_nvidia, require_nvrtc
from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.core.field import EagerField
from odeadjoint.core.torch_private import current_stream_handle
from odeadjoint.core.vector_field import Mispredicted
from odeadjoint.plans.cache import Cache, Compiler
from odeadjoint.plans.eager import EagerPlan
from odeadjoint.plans.fused_compiler import FusedCompiler
from odeadjoint.plans.graph import GraphCompiler
from odeadjoint.plans.guard import Guard
from odeadjoint.plans.lru import LRU
from odeadjoint.sensitivity.interfaces import Plan
from odeadjoint.sensitivity.schedule import forget_schedules

NEEDS_NVIDIA = "graphs need an NVIDIA GPU"
NEEDS_AUTOGRAD = 'adjoint="direct" needs autograd to see every step'

_cache = Cache()


class Spec(NamedTuple):
    """All that the choice of a plan depends on, but for `f` and the state's layout."""

    engine: str  # as requested
    job: Job
    fallback_reason: str  # why only the eager engine will do, if so
    is_prepared: bool = False  # whether to compile at once, rather than when the problem repeats


class Selection(NamedTuple):
    plan: Plan
    reason: str
    guard: Guard | None = None  # if the plan is compiled
    trace: FieldTrace | None = None  # if `f` has just been traced


def clear_graph_cache() -> None:
    """Forget every compiled field and refusal, and free CUDA graphs' buffers. Kernels stay in the cache folder."""
    _cache.clear()
    forget_refusals()
    forget_schedules()


def repeated_solves() -> LRU[Any]:
    return _cache.repeated


def select_plan(spec: Spec, field: EagerField, times: Tensor, y0: Tensor) -> Selection:
    """The plan for a solve. Once it is confirmed, `field` has been probed at the start.

    `times` are the start and another time at which `f` may be called.
    """
    name, refusals = spec.engine, dict[str, str]()
    try:
        require_compiling_allowed(name, spec.fallback_reason, y0.numel())
        compilers = _compilers(name, field, spec.job, refusals)
        if compilers and (chosen := _compiled_plan(spec, compilers, field, times, y0, refusals)):
            return chosen
        reason = explain(refusals.get(name) or refusals["graph"], refusals.get("fused"))
    except CannotCompile as refusal:
        reason = str(refusal)
    if name not in ("auto", "eager"):
        raise ValueError(f'engine="{name}" cannot run this solve: {reason}. Use engine="auto".')
    field.probe_once(times[0], y0)
    return Selection(EagerPlan(field), reason)


def explain(reason: str, not_fused: str | None) -> str:
    return reason if not_fused in (None, reason) else f"{reason}. It is not fused, because {not_fused}"


def require_compiling_allowed(name: str, fallback_reason: str, state_size: int) -> None:
    """Raises `CannotCompile` for the reasons that depend on neither `f` nor the device."""
    if name == "eager":
        raise CannotCompile('engine="eager" was requested')
    if fallback_reason:
        raise CannotCompile(fallback_reason)
    if state_size == 0:
        raise CannotCompile("the state is empty")


def find_graphs(device: torch.device) -> Graphs:
    if not is_nvidia(device):
        raise CannotCompile(f"{NEEDS_NVIDIA}, and y0 is on {device}")
    require_nvrtc(device)
    from odeadjoint.compiler.targets.cuda_graphs import graphs_for

    try:
        return graphs_for(device, current_stream_handle(device))
    except RuntimeError as error:
        raise CannotCompile(f"a CUDA graph cannot be captured ({error})") from error


def has_graphs(device: torch.device) -> bool:
    with suppress(CannotCompile):
        return find_graphs(device) is not None
    return False


def _compilers(name: str, field: EagerField, job: Job, refusals: dict[str, str]) -> list[Compiler]:
    """Those that may serve, fastest first."""
    layout, compilers = field.function.layout, list[Compiler]()
    if name == "fused" or (name == "auto" and is_candidate(job, layout)):
        try:
            compilers.append(FusedCompiler(job, field, is_optional=name == "auto"))
        except CannotCompile as refusal:
            refusals["fused"] = str(refusal)
    if name != "fused":
        try:
            compilers.append(GraphCompiler(find_graphs(layout.device)))
        except CannotCompile as refusal:
            refusals["graph"] = str(refusal)
    return compilers


def _compiled_plan(
    spec: Spec, compilers: list[Compiler], field: EagerField, times: Tensor, y0: Tensor, refusals: dict[str, str]
) -> Selection | None:
    contexts = tuple([x.context for x in compilers])
    shapes, needs = (times.shape, y0.shape, y0.dtype), (field.collecting, field.needs_jacobian, field.watch.options[:2])
    site = (field.function.site, shapes, needs, contexts, spec.engine, *refusals.values())
    is_prepared = spec.is_prepared
    if not (field.probed or is_prepared) and (guard := _cache.predict(site)) and (target := guard.target()):
        # The GPU starts on what this call site did the last two times, while the host checks that it still does.
        check = partial(_check, guard, site, field, target[1], times, y0)
        return Selection(guard.plan(*target, field, check), guard.reason, guard)
    trace, is_optional = FieldTrace(field, times[0], y0), spec.engine == "auto"
    for compiler in compilers:
        key = (trace.signature, compiler.context)
        try:
            if (compiled := _cache.find(key)) is None:
                compiled = _cache.compile(key, site, compiler, trace, times[1].clone(), is_optional and not is_prepared)
            elif trace.uses_host_values or is_prepared:
                trace.repeated(times[1].clone())
        except CannotCompile as refusal:
            refusals[compiler.name] = str(refusal)
            continue
        cause = explain("the solve was prepared" if is_prepared else compiler.chosen, refusals.get("fused"))
        guard = Guard(compiled, trace, field, cause if is_optional else f'engine="{compiler.name}" was requested')
        if not is_prepared:
            _cache.observe(site, guard, trace)
        return Selection(compiled.plan(trace.constants, field, None), guard.reason, guard, trace)
    return None


def _check(guard: Guard, site: Hashable, field: EagerField, constants: list[Tensor], times: Tensor, y0: Tensor) -> None:
    if not guard.check(field, constants, times, y0):
        _cache.observe(site, guard, None)
        raise Mispredicted
