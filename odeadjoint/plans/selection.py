"""Choosing the plan for a solve."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.compiler.fallback import forget_refusals
from odeadjoint.compiler.per_row.eligibility import Job
from odeadjoint.compiler.targets.nvidia import is_nvidia, require_nvrtc
from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace, require_no_iterator
from odeadjoint.core.errors import PerformanceWarning, warn_caller
from odeadjoint.core.field import EagerField
from odeadjoint.core.torch_private import current_stream_handle
from odeadjoint.core.vector_field import Mispredicted
from odeadjoint.plans.budget import Deferred, evaluation_seconds
from odeadjoint.plans.cache import Cache, CallSite, Compiler
from odeadjoint.plans.cpu_batched import CpuBatchedCompiler
from odeadjoint.plans.eager import EagerPlan
from odeadjoint.plans.fused_compiler import FusedCompiler
from odeadjoint.plans.graph import GraphCompiler
from odeadjoint.plans.guard import Guard
from odeadjoint.plans.lru import LRU
from odeadjoint.sensitivity.interfaces import Plan
from odeadjoint.sensitivity.schedule import forget_schedules

NEEDS_NVIDIA = "the graph engine needs a CPU or an NVIDIA GPU"
NEEDS_AUTOGRAD = 'adjoint="direct" needs autograd to see every step'

_REFUSALS_BEFORE_WARNING = 3
_cache = Cache()


Refusals = dict[str, CannotCompile]  # by engine


class EngineRefused(ValueError):
    """The engine that was asked for by name cannot run a solve."""


class Spec(NamedTuple):
    """All that the choice of a plan depends on, but for `f` and the state's layout."""

    engine: str  # as requested
    job: Job
    fallback_reason: str  # why only the eager engine will do, if so
    is_prepared: bool = False  # whether to compile at once, rather than when the problem repeats
    graph_fallback_reason: str = ""  # why the graph engine cannot run the method, if so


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


def repeated_solves() -> dict[str, LRU[Any]]:
    """For each engine, the solves that may take the short way."""
    return _cache.repeated


def select_plan(spec: Spec, field: EagerField, times: Tensor, y0: Tensor) -> Selection:
    """The plan for a solve. Once it is confirmed, `field` has been probed at the start.

    `times` are the start and another time at which `f` may be called.
    """
    name, refusals = spec.engine, dict[str, CannotCompile]()
    try:
        require_compiling_allowed(name, spec.fallback_reason, y0.numel())
        compilers = _compilers(spec, field, refusals)
        if compilers and (chosen := _compiled_plan(spec, compilers, field, times, y0, refusals)):
            return chosen
        reason = explain(str(refusals.get(name) or refusals["graph"]), refusals.get("fused"))
    except CannotCompile as refusal:
        reason = str(refusal)
    if name not in ("auto", "eager"):
        raise EngineRefused(f'engine="{name}" cannot run this solve: {reason}. Use engine="auto".')
    field.probe_once(times[0], y0)
    return Selection(EagerPlan(field), reason)


def explain(reason: str, not_fused: object) -> str:
    return (
        reason if not_fused is None or str(not_fused) == reason else f"{reason}. It is not fused, because {not_fused}"
    )


def where_it_runs(device_type: str) -> str:
    """What to add to the reason for a compiled engine."""
    return (
        "" if device_type in ("cpu", "cuda") else f". The kernels run on the CPU, and results return to {device_type}"
    )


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


def _compilers(spec: Spec, field: EagerField, refusals: Refusals) -> list[Compiler]:
    """Those that may serve, fastest first."""
    name, job, layout, compilers = spec.engine, spec.job, field.function.layout, list[Compiler]()
    if name != "graph":
        try:
            compilers.append(FusedCompiler(job, field, is_optional=name == "auto"))
        except CannotCompile as refusal:
            refusals["fused"] = refusal.again()
    if name != "fused":
        try:
            if spec.graph_fallback_reason:
                raise CannotCompile(spec.graph_fallback_reason)
            compilers.append(graph_compiler(layout.device))
        except CannotCompile as refusal:
            refusals["graph"] = refusal.again()
    return compilers


def graph_compiler(device: torch.device) -> Compiler:
    """Raises `CannotCompile` if the graph engine cannot run on `device`."""
    try:
        return GraphCompiler(find_graphs(device))
    except CannotCompile:
        if device.type != "cpu":
            raise
    return CpuBatchedCompiler()


def _compiled_plan(
    spec: Spec, compilers: list[Compiler], field: EagerField, times: Tensor, y0: Tensor, refusals: Refusals
) -> Selection | None:
    needs = field.collecting, field.needs_jacobian, field.watch.options.key, y0.dtype
    contexts = tuple([x.context for x in compilers])
    site = _cache.site((field.function.site, needs, contexts, spec.engine, *map(str, refusals.values())))
    site.budget.note_solve(field.usage)
    if not (field.probed or spec.is_prepared) and (predicted := _predicted_plan(site, field, times, y0)):
        return predicted
    is_optional = spec.engine == "auto" and not spec.is_prepared
    if is_optional and site.budget.refusal and site.budget.skips_trace():
        raise site.budget.refusal.again()
    try:
        if spec.engine == "auto":
            require_no_iterator(field)
        chosen = _traced_plan(spec, compilers, site, FieldTrace(field, times[0], y0), field, times, refusals)
    except CannotCompile as refusal:
        _note_refusal(site, field, refusal if is_optional else None)
        raise
    last = None if chosen else refusals[compilers[-1].name]
    _note_refusal(site, field, last if is_optional and last and last.rewrite else None)
    return chosen


def _predicted_plan(site: CallSite, field: EagerField, times: Tensor, y0: Tensor) -> Selection | None:
    """The plan for what this call site did the last two times. If it can, the host checks that after the start."""
    shape = field.function.layout.signature
    if not site.has_seen(shape) and (resized := site.resizer.guard_for(field.function.layout)):
        site.expect(shape, resized)
    if not ((guard := site.predict(shape)) and (compiled := guard.compiled)):
        return None
    check = partial(_check, guard, site, shape, field, times, y0)
    if guard.keeps_tensors and (target := guard.target()):
        return Selection(guard.plan(*target, field, partial(check, has_started=True)), guard.reason, guard)
    guard.prime(field)
    return Selection(compiled.plan(check(has_started=False), field, None), guard.reason, guard)


def _traced_plan(
    spec: Spec,
    compilers: list[Compiler],
    site: CallSite,
    trace: FieldTrace,
    field: EagerField,
    times: Tensor,
    refusals: Refusals,
) -> Selection | None:
    y0, is_auto, is_prepared = trace.inputs[1], spec.engine == "auto", spec.is_prepared
    site.budget.evaluation_seconds = evaluation_seconds(trace, field)
    has_repeated = _cache.has_repeated(compilers[0], trace) if is_auto and not is_prepared else None
    for compiler in compilers:
        try:
            if is_new := (compiled := _cache.find(site, compiler, trace)) is None:
                compiled = _cache.compile(site, compiler, trace, times[1].clone(), has_repeated)
            else:
                (trace.repeated if is_prepared else trace.confirm_uploads)(times[1].clone())
        except CannotCompile as refusal:
            refusals[compiler.name] = refusal.again()
            if isinstance(refusal, Deferred):  # a slower engine must not take what this one is waiting for
                refusals.update({x.name: refusal.again() for x in compilers if x.name not in refusals})
                return None
            continue
        assert compiled is not None
        cause = explain("the solve was prepared" if is_prepared else compiler.chosen, refusals.get("fused"))
        cause = cause if is_auto else f'engine="{compiler.name}" was requested'
        guard = Guard(compiled, trace, field, cause + where_it_runs(y0.device.type), site.budget)
        if not is_prepared:
            site.observe(field.function.layout.signature, guard, trace)
        if is_new and compiler.name == "fused" and not is_prepared:
            guard.learn_call_trace(trace, field, times, y0)
            site.resizer.learn(field.function.layout, guard)
        return Selection(compiled.plan(trace.constants, field, None), guard.reason, guard, trace)
    return None


def _check(
    guard: Guard, site: CallSite, shape: Hashable, field: EagerField, times: Tensor, y0: Tensor, has_started: bool
) -> Any:
    """Return the constants of the solve, or raise `Mispredicted`."""
    if not (checked := guard.check(field, times, y0)) or (has_started and not guard.keeps_tensors):
        site.observe(shape, guard, None)
        raise Mispredicted
    return checked.constants


def _note_refusal(site: CallSite, field: EagerField, refusal: CannotCompile | None) -> None:
    """Note what in `f` keeps an "auto" solve eager, if anything does. Once that has repeated, say how to change it."""
    site.budget.note_refusal(refusal)
    if refusal and refusal.rewrite and site.budget.refusals >= _REFUSALS_BEFORE_WARNING and not site.has_warned:
        site.has_warned, place = True, refusal.site or field.function.definition()
        warn_caller(
            PerformanceWarning(
                f"this solve repeats, but runs eagerly and so several times slower, because {refusal}"
                f'{f", at {place}" if place else ""}. {refusal.rewrite}. engine="eager" accepts the cost.'
            )
        )
