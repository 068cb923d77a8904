"""The engine that a training loop would get on the target, and whether `f` fuses, worked out without the target."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.request import Request, make_spec, probe_times
from odeadjoint.api.solve import make_request
from odeadjoint.auditing.libraries import Library
from odeadjoint.auditing.problem import AuditedProblem
from odeadjoint.auditing.sde_library import SdeLibrary
from odeadjoint.compiler.per_row import eligibility
from odeadjoint.compiler.per_row.instructions import RowProgram
from odeadjoint.compiler.targets.cxx import find_compiler
from odeadjoint.compiler.tracing.fallback_reasons import MOVES_A_TENSOR
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace, require_no_iterator
from odeadjoint.core.field import EagerField
from odeadjoint.core.timeline import make_timeline
from odeadjoint.plans import selection
from odeadjoint.plans.fused_compiler import find_target


class Forecast(NamedTuple):
    engine: str | None = None
    engine_reason: str | None = None
    fuses: bool | None = None
    not_fused_reason: str | None = None


class _Solve(NamedTuple):
    """What the choice of an engine depends on."""

    field: EagerField
    times: Tensor
    y0: Tensor
    spec: selection.Spec


def forecast_engine(library: Library, problem: AuditedProblem, target: str, downloads: bool) -> Forecast:
    """`downloads` says whether `f` moves a tensor to the host."""
    if not isinstance(library, SdeLibrary):
        solve = _ode_solve(problem)
    elif isinstance(translation := library.translation(problem), str):
        return Forecast("eager", translation, False, translation)
    else:
        solve = _sde_solve(translation.request())
    trial = _Trial(solve, target, downloads)
    with torch.no_grad():  # as in a solve
        unfusable = _refusal(trial.row_program)
        engine, reason = trial.choose(solve.spec.engine)
    return Forecast(engine, reason, unfusable is None, unfusable)


def _ode_solve(problem: AuditedProblem) -> _Solve:
    (_, times, y0), request = problem.start(), make_request(problem.f, problem.y0, problem.t, **problem.options)
    inputs = AutogradInputs(request := request.called_with(problem.y0, problem.t, problem.args))
    layout, hybrid = inputs.layout, request.hybrid(inputs)
    switches, second = request.switch_options(layout, hybrid), request.second(layout)
    field = EagerField(request.f, problem.args, layout, True, switches=switches, second=second)
    timeline = make_timeline(problem.t, request.stops, layout)
    return _Solve(
        field, times, y0, make_spec(request, timeline, y0.shape[1], needs_gradient=True, is_hybrid=hybrid is not None)
    )


def _sde_solve(request: Request) -> _Solve:
    caller = AutogradInputs(request)
    field, y0 = EagerField(request.f, request.args, caller.layout, True, request.adapt), caller.y0.detach()
    timeline = make_timeline(request.t, None, caller.layout)
    spec = make_spec(request, timeline, y0.shape[1], needs_gradient=False, is_hybrid=False)
    return _Solve(field, probe_times(timeline, request.drive, y0), y0, spec)


def _refusal(check: Callable[[], object]) -> str | None:
    try:
        check()
    except CannotCompile as refusal:
        return str(refusal)
    return None


class _Trial:
    """Each check raises `CannotCompile` where the engine would."""

    def __init__(self, solve: _Solve, target: str, downloads: bool) -> None:
        self._target, self._downloads = target, downloads
        self._field, self._times, self._y0, self._spec = solve
        self._job, self._fallback_reason = self._spec.job, self._spec.fallback_reason
        self._layout, self._size = self._field.function.layout, self._y0.numel()

    def choose(self, name: str) -> tuple[str, str]:
        if refusal := _refusal(lambda: selection.require_compiling_allowed(name, self._fallback_reason, self._size)):
            return "eager", refusal
        if name == "auto" and (refusal := _refusal(lambda: require_no_iterator(self._field))):
            return "eager", refusal
        when, not_fused = "once the problem repeats" if name == "auto" else "at once", None
        if name != "graph":
            if (not_fused := _refusal(lambda: self._require_kernels(name == "auto"))) is None:
                return "fused", f"f fuses, so it is compiled {when}{selection.where_it_runs(self._target)}"
            if name == "fused":
                return "eager", not_fused
        refusal = _refusal(self._require_graphs)
        reason = selection.explain(refusal or f"f can be replayed, so it is compiled {when}", not_fused)
        return "eager" if refusal else "graph", reason

    def row_program(self) -> RowProgram:
        selection.require_compiling_allowed("fused", self._fallback_reason, self._size)
        eligibility.require_plain(self._job, self._field)
        job, other_time = self._job.holding(self._trace), self._times[1].clone()
        return eligibility.plan(job, self._trace, self._field, other_time, self._target)[0]

    @functools.cached_property
    def _trace(self) -> FieldTrace:
        if self._downloads and self._target != "cpu":  # which a trace on the CPU cannot show
            raise CannotCompile(f"f {MOVES_A_TENSOR}")
        return FieldTrace(self._field, self._times[0], self._y0)

    def _require_kernels(self, is_optional: bool) -> None:
        if self._target != "cuda":
            find_target(torch.device("cpu"), self._layout.dtype)
        program = self.row_program()
        if is_optional:
            eligibility.require_worthwhile(program, self._job, self._target)

    def _require_graphs(self) -> None:
        if self._spec.graph_fallback_reason:
            raise CannotCompile(self._spec.graph_fallback_reason)
        if self._target == "cpu":
            find_compiler()
        elif self._target != "cuda":
            raise CannotCompile(f"{selection.NEEDS_NVIDIA}, and the target is {self._target}")
        self._trace.verified_program(self._times[1].clone())
