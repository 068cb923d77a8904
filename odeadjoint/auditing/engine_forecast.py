"""The engine that a training loop would get on the target, and whether `f` fuses, worked out without the target."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from odeadjoint.api import options
from odeadjoint.api.request import fused_job
from odeadjoint.auditing.problem import Problem, leaves_of
from odeadjoint.core.timeline import make_timeline
from odeadjoint.engines import selection
from odeadjoint.engines.fused import plan
from odeadjoint.engines.fused.engine import NEEDS_CPU_OR_NVIDIA, find_target
from odeadjoint.engines.fused.instructions import RowProgram
from odeadjoint.engines.tracing.field_trace import CannotReplay, FieldTrace
from odeadjoint.engines.tracing.obstacles import MOVES_A_TENSOR
from odeadjoint.sensitivity.adjoints import Direct


class Forecast(NamedTuple):
    engine: str | None = None
    engine_reason: str | None = None
    fuses: bool | None = None
    not_fused_reason: str | None = None


def forecast_engine(problem: Problem, target: str, downloads: bool) -> Forecast:
    """`downloads` says whether `f` moves a tensor to the host."""
    trial, name = _Trial(problem, target, downloads), problem.options.get("engine", "auto")
    unfusable = _refusal(trial.row_program)
    engine, reason = trial.choose(name)
    return Forecast(engine, reason, unfusable is None, unfusable)


def _refusal(check: Callable[[], object]) -> str | None:
    try:
        check()
    except CannotReplay as refusal:
        return str(refusal)
    return None


class _Trial:
    """Each check raises `CannotReplay` where the engine would."""

    def __init__(self, problem: Problem, target: str, downloads: bool) -> None:
        self._target, self._downloads, given = target, downloads, problem.options
        self._field, self._times, self._y0 = problem.start()
        self._layout, self._size = self._field.function.layout, sum(x.numel() for x in leaves_of(problem.y0))
        adjoint = options.read_adjoint(given.get("adjoint", "checkpoint"))
        self._obstacle = selection.NEEDS_AUTOGRAD if isinstance(adjoint, Direct) else ""
        stepping = options.read_stepping(given.get("method", "tsit5"), given.get("dt"), given.get("controller"), 1)
        timeline = make_timeline(problem.t, given.get("stops"), self._layout)
        self._job = fused_job(stepping, timeline, adjoint, given.get("event") is not None, bool(given.get("dense")))

    def choose(self, name: str) -> tuple[str, str]:
        if refusal := _refusal(lambda: selection.require_compiling_allowed(name, self._obstacle, self._size)):
            return "eager", refusal
        when, not_fused = "once the problem repeats" if name == "auto" else "at once", None
        if name == "fused" or (name == "auto" and plan.is_candidate(self._job, self._layout)):
            if (not_fused := _refusal(lambda: self._require_kernels(name == "auto"))) is None:
                return "fused", f"f fuses, so it is compiled {when}"
            if name == "fused":
                return "eager", not_fused
        refusal = _refusal(self._require_graphs)
        reason = selection.explain(refusal or f"f can be replayed, so it is compiled {when}", not_fused)
        return "eager" if refusal else "graph", reason

    def row_program(self) -> RowProgram:
        selection.require_compiling_allowed("fused", self._obstacle, self._size)
        plan.require_plain(self._job, self._field)
        return plan.plan(self._job, self._trace, self._field, self._times[1].clone())[0]

    @functools.cached_property
    def _trace(self) -> FieldTrace:
        if self._downloads and self._target != "cpu":  # which a trace on the CPU cannot show
            raise CannotReplay(f"f {MOVES_A_TENSOR}")
        return FieldTrace(self._field, self._times[0], self._y0, torch.ones_like(self._y0))

    def _require_kernels(self, is_optional: bool) -> None:
        if self._target == "cpu":
            find_target(torch.device("cpu"), self._layout.dtype)
        elif self._target != "cuda":
            raise CannotReplay(f"{NEEDS_CPU_OR_NVIDIA}, and the target is {self._target}")
        program = self.row_program()
        if is_optional:
            plan.require_worthwhile(program, self._job, self._target)

    def _require_graphs(self) -> None:
        if self._target != "cuda":
            raise CannotReplay(f"{selection.NEEDS_NVIDIA}, and the target is {self._target}")
        self._trace.verified_program(self._times[1].clone())
