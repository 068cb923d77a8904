"""The audited problem in float64 on the CPU, at tight tolerances, and with inputs that can be shifted."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.options import read_event
from odeadjoint.auditing.libraries import Library, Odeadjoint
from odeadjoint.auditing.problem import AuditedProblem, leaves_of
from odeadjoint.auditing.recorder import describe
from odeadjoint.auditing.sde_library import SdeLibrary
from odeadjoint.auditing.trial import TrialRun, as_vector, real_size, timed
from odeadjoint.auditing.widening import double_precision, in_double
from odeadjoint.core.host import Array
from odeadjoint.core.jumps import Jumps
from odeadjoint.core.tolerances import PRECISION
from odeadjoint.core.trees import map_tensors
from odeadjoint.solvers.methods import STIFF_METHOD

_MARGIN, _STIFF_MARGIN = 1e-3, 1e-2  # the reference's tolerances, as fractions of the problem's
_SMALLEST_RTOL, _SMALLEST_STIFF_RTOL = 1e-13, 1e-11
_MOST_STEPS = 20_000


class TightGradient(NamedTuple):
    """The loss and flat gradient of a tight solve.

    `shiftable` says for each input whether shifting it changes everything that its gradient accounts for.
    """

    loss: float
    vector: Array
    shiftable: list[bool]
    f_evals: int


class TightSolve:
    """The problem's loss and gradient as functions of `inputs`, solved in float64 at tight tolerances.

    `inputs` are float64 copies of the tensors of `y0` and then of the parameters, which `f` uses in their place.
    A `refinement` multiplies the tolerances.
    """

    def __init__(self, library: Library, problem: AuditedProblem, parameters: list[Tensor]) -> None:
        self._is_sde, self._given = isinstance(library, SdeLibrary), problem
        self._problem = library.for_reference(problem) if isinstance(library, SdeLibrary) else problem
        self._library, self._adjoint = (library, "sdeint") if self._is_sde else (Odeadjoint(), "checkpoint")
        # If the audited solve leaves switches to autograd, so does this one, and finite differences then name them.
        is_adaptive = library.name == "odeadjoint" and problem.options.get("dt") is None
        self._switches = is_adaptive and bool(problem.options.get("switches", True))
        self._parameters, self._states = parameters, len(leaves_of(problem.y0))
        self.inputs = [in_double(x, copy=True) for x in (*leaves_of(problem.y0), *parameters)]

    def gradient(self, refinement: float = 1.0) -> TightGradient | str:
        """Return autograd's gradient for the inputs, or a message that says what went wrong."""
        trial, count = self._differentiate(refinement), len(self._parameters)
        if trial.error is not None or trial.warning or trial.loss is None or trial.stats is None:
            return describe(trial.error) if trial.error else trial.warning
        totals, of_copies = trial.gradients[:count], trial.gradients[count:]
        alone = list(map(_is_used_only_as_its_copy, self._parameters, totals, of_copies))
        # A parameter's own gradient is rounded to its dtype.
        best = [of_copy if same else total for total, of_copy, same in zip(totals, of_copies, alone, strict=True)]
        vector = as_vector([*trial.y0_gradients, *best], self.inputs)
        return TightGradient(float(trial.loss), vector, [True] * self._states + alone, trial.stats.f_evals)

    def loss(self, shift: Array, refinement: float) -> float:
        """The loss with a flat vector added to the inputs, or NaN if the solve fails."""
        shifts = np.split(shift, np.cumsum([real_size(x) for x in self.inputs])[:-1])
        try:
            problem = self._at(list(map(_shifted, self.inputs, shifts)), refinement)
            return float(problem.loss(self._library.solve(problem, problem.y0, self._adjoint, []).ys))
        except Exception:
            return math.nan

    def _differentiate(self, refinement: float) -> TrialRun:
        """Run a trial whose `gradients` hold the parameters' gradients, followed by their copies'."""
        try:
            problem = self._at(self.inputs, refinement)
            if not self._is_sde:
                _require_same_slope(self._given, problem)
            wanted = [*self._parameters, *self.inputs[self._states :]]
            return timed(self._library, problem, self._adjoint, wanted, repeats=False)
        except Exception as error:
            return TrialRun(error=error)

    def _at(self, inputs: list[Tensor], refinement: float) -> AuditedProblem:
        """Return the float64 problem with `inputs` in place of `y0` and the parameters."""
        states = iter(inputs)
        context = partial(double_precision, dict(zip(map(id, self._parameters), inputs[self._states :], strict=True)))
        problem = self._problem if self._is_sde else _tightened(self._problem, refinement, self._switches)
        if event := read_event(problem.options.get("event")):
            event = replace(event, function=context()(event.function), reset=event.reset and context()(event.reset))
            problem = replace(problem, options={**problem.options, "event": event})
        if jumps := problem.options.get("jumps"):
            times, add = map_tensors(context()(torch.clone), (jumps.times, jumps.add))
            jumps = Jumps(times, add=add, update=jumps.update and context()(jumps.update))
            problem = replace(problem, options={**problem.options, "jumps": jumps})
        if (mass := problem.options.get("mass")) is not None:
            problem = replace(problem, options={**problem.options, "mass": map_tensors(context()(torch.clone), mass)})
        return replace(problem.under(context), y0=map_tensors(lambda _: next(states), problem.y0))


def _is_used_only_as_its_copy(x: Tensor, total: Tensor | None, of_copy: Tensor | None) -> bool:
    """Whether shifting the copy of `x` amounts to shifting `x`. A tensor computed from `x` earlier would not follow."""
    if x.layout != torch.strided:
        return False
    if total is None or of_copy is None:
        return total is None
    return torch.equal(total.cpu(), of_copy.to(total.dtype))


def _shifted(x: Tensor, shift: Array) -> Tensor:
    if not shift.any():
        return x
    values = torch.from_numpy(shift.view(np.complex128) if x.is_complex() else shift)
    return x + values.view(x.shape)


def _tightened(problem: AuditedProblem, refinement: float, switches: bool) -> AuditedProblem:
    """Return `problem` at tight tolerances, with only the options that define it and none that say how to solve it."""
    defining = ("stops", "per_sample", "throw", "event", "jumps", "mass")
    options = {name: x for name, x in problem.options.items() if name in defining}
    defaults = PRECISION[max((x.dtype.to_real() for x in leaves_of(problem.y0)), key=lambda x: x.itemsize)]
    given = {name: x for name, x in problem.options.items() if isinstance(x, float) and x > 0}
    rtol = max(given.get("rtol", defaults.rtol), defaults.smallest_rtol)
    options["rtol"] = max(min(rtol * _MARGIN, 1e-8) * refinement, _SMALLEST_RTOL)
    options["atol"] = min(given.get("atol", defaults.atol) * _MARGIN, 1e-10) * refinement
    options |= {"max_steps": _MOST_STEPS, "switches": switches}
    if problem.options.get("method") == STIFF_METHOD:  # no explicit method can stand in for it
        options |= {"method": STIFF_METHOD, "rtol": max(rtol * _STIFF_MARGIN * refinement, _SMALLEST_STIFF_RTOL)}
    return replace(problem, options=options)


def _require_same_slope(problem: AuditedProblem, exact: AuditedProblem) -> None:
    """Raise if widening to float64 has changed the initial slope by much more than rounding."""
    slopes = []
    for version in (problem, exact):
        field, times, y0 = version.start()
        slopes.append(field(times[0], y0).numpy(force=True))
    if np.linalg.norm(slopes[0] - slopes[1]) > 0.05 * (np.linalg.norm(slopes[1]) + float(y0.norm())):
        raise ValueError("widened to float64, f returns something else")
