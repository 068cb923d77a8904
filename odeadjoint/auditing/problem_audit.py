"""The audit of one problem: an instrumented pass for the findings, and plain passes for the table of adjoints."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeadjoint.api.options import read_args
from odeadjoint.auditing import advice, inspections
from odeadjoint.auditing.cuts import find_cuts
from odeadjoint.auditing.engine_forecast import Forecast, forecast_engine
from odeadjoint.auditing.findings import Findings
from odeadjoint.auditing.libraries import Library, find_library
from odeadjoint.auditing.named_devices import OnTheCpu
from odeadjoint.auditing.problem import AuditedProblem, arbitrary_loss, leaves_of
from odeadjoint.auditing.python_effects import PythonEffects
from odeadjoint.auditing.recorder import AuditRecorder, describe
from odeadjoint.auditing.reference import Reference, find_reference, reference_from
from odeadjoint.auditing.report import AdjointResult, Report
from odeadjoint.auditing.sites import Place, Site
from odeadjoint.auditing.switches import list_switches
from odeadjoint.auditing.trial import TrialRun, attempt, timed
from odeadjoint.auditing.untouched import state_kept
from odeadjoint.compat.sde_checks import is_sde, read_equation
from odeadjoint.core.layout import Layout
from odeadjoint.core.timeline import make_timeline

_DOUBTFUL_ERROR = 1e-2
_REPEATABLE = 1e-4  # on a GPU the order of summation varies
_BLAMED_NAMES = {"tolerance": ("rtol", "adjoint", "options"), "time": ("t",), "accuracy": ("f",)}


def audit(
    f: Any,
    y0: Any,
    t: Any,
    *,
    target: str = "mps",
    solver: str = "odeadjoint",
    loss: Callable[[Any], Tensor] | None = None,
    **options: Any,
) -> Report:
    """Find what a solve and its gradient would run into on `target`, which this machine need not have.

    It leaves `.grad`, the buffers of modules and the random generators as they were.

    Args:
        f, y0, t, options: As for `solve`. Or an SDE in place of `f`, with the options of `sdeint_adjoint`.
        target: "mps", "cuda" or "cpu".
        solver: "odeadjoint", "torchdiffeq" or "torchsde".
        loss: From `ys` to a scalar. The default is a weighted sum of all outputs.

    Raises:
        ValueError, TypeError: An argument is invalid. An exception from the solve itself becomes a finding.
    """
    caller = sys._getframe(1)
    source = Place(caller.f_code.co_filename, caller.f_lineno)
    problem = AuditedProblem(f, y0, t, loss=arbitrary_loss if loss is None else loss, options=options, source=source)
    library = find_library(solver, problem)
    return ProblemAudit(checked(problem, library), library, AuditRecorder(target)).report()


def checked(problem: AuditedProblem, library: Library) -> AuditedProblem:
    """Validate `problem`, and return it with any `args` option moved into its `args`."""
    options = dict(problem.options)
    problem = replace(problem, args=read_args(options.pop("args", problem.args)), options=options)
    if is_sde(problem.f):
        if problem.args:
            raise ValueError("an SDE takes no args")
        problem = replace(problem, args=tuple(read_equation(problem.f, options.get("names")).functions.values()))
    for name, function in (("f", problem.f), ("loss", problem.loss)):
        if not (callable(function) or is_sde(function)):
            raise TypeError(f"{name} must be callable, not {type(function).__name__}")
    library.check(problem)
    make_timeline(problem.t, options.get("stops"), Layout(problem.y0, bool(options.get("per_sample"))))
    return problem


class ProblemAudit:
    """The passes of one problem's audit, and the findings that they collect."""

    def __init__(self, problem: AuditedProblem, library: Library, recorder: AuditRecorder) -> None:
        self._given = self._problem = problem
        self._library, self._recorder, self._target = library, recorder, recorder.rules.target
        self._chosen, self._trainable = library.chosen(problem), problem.trainable()
        self._parameters = list(self._trainable.values())
        self._findings = Findings()
        self._blocked: dict[str, bool] = {}  # for each watched adjoint, whether it has errors
        recorder.blame = lambda kind: problem.line_of(*_BLAMED_NAMES[kind])

    def report(self) -> Report:
        with state_kept(self._given), torch.inference_mode(False), torch.enable_grad():
            self._inspect_inputs()
            others = [] if self._library.adjoints_run_alike else self._library.adjoints
            watched = {name: self._watch(name) for name in dict.fromkeys([self._chosen, *others])}
            if self._recorder.placement.stands_in:
                self._problem = self._problem.under(OnTheCpu)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the watched pass has shown them
                return self._conclude(watched[self._chosen])

    def _inspect_inputs(self) -> None:
        inspections.place_inputs(self._given, self._recorder.placement)
        inspections.check_input_dtypes(self._given, self._recorder.rules)
        self._findings.merge(self._recorder.take_findings())

    def _watch(self, adjoint: str) -> TrialRun:
        """Run one instrumented forward and backward pass under `adjoint`, and collect its findings."""
        recorder, called = self._recorder, set()
        reuses = recorder.rules.double_precision.reuses
        with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
            trial = recorder.run(lambda: attempt(self._library, self._problem, adjoint, self._parameters))
        if trial.error is not None and self._problem is self._given and "f returned torch." in str(trial.error):
            return self._watch_with_cast(adjoint, trial.error)
        if trial.error is not None:
            recorder.note_failure(trial.error, trial.phase, self._given.line_of("f"))
        found = recorder.take_findings()
        self._findings.merge(found)
        # A float64 tensor that outlives a pass, as a Brownian motion's do, is reported only in the first.
        self._blocked[adjoint] = found.has_errors() or recorder.rules.double_precision.reuses > reuses
        if trial.error is None:
            lacking = {
                k: x for (k, x), grad in zip(self._trainable.items(), trial.gradients, strict=True) if grad is None
            }
            fields = called.intersection(self._given.modules())
            fix = "If f does not detach it, list it in adjoint_params." if adjoint.endswith("_adjoint") else ""
            self._findings.merge(inspections.check_gradients(self._given, lacking, fields, recorder.placement, fix))
        return trial

    def _watch_with_cast(self, adjoint: str, error: Exception) -> TrialRun:
        """Repeat `_watch` with the result of `f` cast to the state's dtype, so that one audit shows everything."""
        first_call = self._recorder.take_findings()
        if not first_call.has("float64"):
            cause, _, remedy = describe(error).partition(". ")
            first_call.add("failure", Site(self._given.line_of("f"), "forward"), f"{cause}.", remedy)
        self._problem = self._given.with_slopes_cast()
        trial = self._watch(adjoint)
        self._findings.merge(first_call)
        self._blocked[adjoint] = True
        return trial

    def _conclude(self, watched: TrialRun) -> Report:
        """Run the plain passes, and assemble the report."""
        ours, solves = self._library.name == "odeadjoint", watched.phase == "backward"
        self._inspect_after(ours)
        reference = self._reference() if solves else ""
        # A forward pass that fails does so under every adjoint, and may take long to.
        rows = [self._row(name, None if solves else watched, reference) for name in self._library.adjoints]
        forecast = self._engine(ours) if solves else Forecast()
        findings = self._findings.listed()
        parts = [advice.about_findings(findings, self._target), advice.about_adjoints(rows, self._chosen, reference)]
        if self._given.uses_torchscript():
            parts.append("TorchScript hides its lines and devices from the audit, so audit the original too.")
        device = leaves_of(self._given.y0)[0].device.type
        switches = list_switches(self._problem) if ours and not is_sde(self._given.f) else []
        advised = " ".join(filter(None, parts))
        return Report(self._target, self._library.name, findings, advised, rows, device, *forecast, switches)

    def _inspect_after(self, ours: bool) -> None:
        inspections.check_times(self._given, self._findings, has_exact_clock=ours and not is_sde(self._given.f))
        if self._library.name == "torchdiffeq":
            inspections.check_foreign_tolerance(self._given, self._findings)

        def solve() -> None:
            with suppress(Exception), torch.no_grad():  # the watched pass has reported any
                self._library.solve(self._problem, self._problem.y0, self._chosen, self._parameters)

        PythonEffects(self._given, self._recorder.locator).find(solve, self._findings)

    def _reference(self) -> Reference | str:
        """Return the reference gradient in float64, or the reason why there is none."""
        if not self._is_repeatable():
            if not (self._findings.has("random") or self._findings.has("side_effect")):
                message = "Two identical runs give different gradients, so f or the loss is random or keeps state."
                self._findings.add("random", Site(self._given.line_of("f"), "forward"), message)
            return "they differ from run to run"
        return find_reference(self._library, self._problem, self._trainable)

    def _is_repeatable(self) -> bool:
        if self._findings.count("random") > 1:  # once may be noise that f keeps
            return False
        runs = [attempt(self._library, self._problem, self._chosen, self._parameters) for _ in range(2)]
        if any(run.error for run in runs):
            return True
        first = reference_from(runs[0], self._given, self._parameters)
        return not (first.error_of(runs[1].vector(self._given, self._parameters)) or 0) > _REPEATABLE

    def _row(self, adjoint: str, trial: TrialRun | None, reference: Reference | str) -> AdjointResult:
        """Return the table row of `adjoint`, from `trial` or else from a new timed run."""
        trial = trial or timed(self._library, self._problem, adjoint, self._parameters)
        if trial.error is not None or trial.stats is None:
            return AdjointResult(adjoint, works=False, note=describe(trial.error) if trial.error else "")
        found, stats = trial.vector(self._given, self._parameters), trial.stats
        finite = bool(np.isfinite(found).all())
        error = reference.error_of(found) if finite and isinstance(reference, Reference) else None
        if adjoint == self._chosen:
            self._check_gradient(finite, error, reference)
        blocked = self._blocked.get(adjoint, self._blocked[self._chosen]) or self._findings.has_errors("setup")
        note = trial.warning or stats.gradient_note if finite else "the gradient is not finite"
        return AdjointResult(adjoint, not blocked, stats.f_evals, stats.backward_f_evals, trial.seconds, error, note)

    def _check_gradient(self, finite: bool, error: float | None, reference: Reference | str) -> None:
        eps = max(torch.finfo(x.dtype).eps for x in leaves_of(self._given.y0))
        if not finite:
            message, fix = "The gradient is not finite.", "Look for a point where f or the loss has no derivative."
            self._findings.add("accuracy", Site(self._given.line_of("f"), "backward"), message, fix)
        elif isinstance(reference, Reference) and reference.autograd_error > _DOUBTFUL_ERROR:
            cuts = find_cuts(self._library, self._problem, self._parameters, self._recorder.locator)
            inspections.note_wrong_gradient(self._given, reference, cuts, self._findings)
        elif error is not None and error > max(_DOUBTFUL_ERROR, 10 * eps):
            site = Site(self._given.line_of("dt", "rtol", "options", "f"), "backward")
            message = f"With {self._chosen}, the gradient is {error:.0%} off that of a tight float64 solve."
            self._findings.add("accuracy", site, message, "Follow the recommendation.")

    def _engine(self, ours: bool) -> Forecast:
        if not ours:
            return Forecast("eager", f"{self._library.name} has no other")
        forecast = forecast_engine(self._library, self._problem, self._target, self._recorder.rules.downloads)
        if (wanted := self._given.engine) not in ("auto", forecast.engine):
            site = Site(self._given.line_of("engine", "options"))
            message = f'engine="{wanted}" cannot run: {forecast.engine_reason}.'
            self._findings.add("failure", site, message, 'Use engine="auto".')
        return forecast
