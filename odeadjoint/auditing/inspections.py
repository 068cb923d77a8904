"""Findings about the problem as a whole, rather than about one of its operators."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeadjoint.auditing.findings import Findings
from odeadjoint.auditing.finite_differences import Mismatch
from odeadjoint.auditing.operation import dtype_name
from odeadjoint.auditing.placement import Placement, Where
from odeadjoint.auditing.problem import AuditedProblem, leaves_of
from odeadjoint.auditing.reference import Reference
from odeadjoint.auditing.rules import Rules
from odeadjoint.auditing.sites import Place, Site
from odeadjoint.core.host import read_numbers
from odeadjoint.core.tolerances import PRECISION

_COARSEST_TIME = 1e-4  # the rounding error of a time, relative to the interval
_TORCHDIFFEQ_RTOL = 1e-7
_SPLITTING_FIX = (
    "Write a jump with comparisons of tensors, for an adaptive odeadjoint.solve. Do not detach what matters."
)


def place_inputs(problem: AuditedProblem, placement: Placement) -> None:
    """Mark the inputs as moved to the target, as a user would move them, unless the code chooses devices itself."""
    for x in leaves_of(problem.y0)[:1]:
        placement.note_state(x)
    if placement.placed:
        return
    modules = problem.modules()
    registered = [x for module in modules for x in (*module.parameters(), *module.buffers())]
    for x in (*leaves_of((problem.y0, problem.args)), *registered):
        if (tag := placement.tag(x)).where is Where.UNPLACED:
            tag.where = Where.DEVICE
    for module in modules:
        for tag in (placement.tag(x) for x in vars(module).values() if isinstance(x, Tensor)):
            # `Module.to` leaves a plain attribute where the constructor made it.
            if tag.where is Where.UNPLACED and tag.origin and _is_in_constructor(tag.origin.place, module):
                tag.where = Where.HOST


def _is_in_constructor(place: Place | None, module: nn.Module) -> bool:
    codes = [getattr(vars(kind).get("__init__"), "__code__", None) for kind in type(module).__mro__]
    return any(place == (code.co_filename, line) for code in codes if code for _, _, line in code.co_lines())


def check_input_dtypes(problem: AuditedProblem, rules: Rules) -> None:
    for x in leaves_of(problem.y0):
        tag = rules.placement.tag(x)
        if not rules.placement.is_on_host(tag):
            place = tag.origin.place if tag.origin else None
            rules.note_wide(x, Site(place or problem.line_of("y0")), "y0")


def check_times(problem: AuditedProblem, findings: Findings, has_exact_clock: bool) -> None:
    """Warn of times too coarse for the interval. No solver undoes the rounding of `t`, and most clocks add more."""
    times, dtypes = read_numbers(problem.t, "t"), [] if has_exact_clock else _state_dtypes(problem)
    given: Any = torch.from_numpy(np.zeros(0, problem.t.dtype)) if isinstance(problem.t, np.ndarray) else problem.t
    if isinstance(given, Tensor) and given.is_floating_point():
        dtypes.append(given.dtype)
    if not dtypes or len(times) < 2:
        return
    dtype = max(dtypes, key=lambda x: torch.finfo(x).eps)
    eps, largest, span = torch.finfo(dtype).eps, np.abs(times).max(), np.abs(times[-1] - times[0]).max()
    if eps / 2 * largest > max(_COARSEST_TIME, 4 * eps) * span and not findings.has("time"):
        message = f"Near t={largest:g}, {dtype_name(dtype)} rounds times by up to {eps / 2 * largest:.1g}"
        findings.add("time", Site(problem.line_of("t")), f"{message}, in an interval of {span:g}.")


def check_foreign_tolerance(problem: AuditedProblem, findings: Findings) -> None:
    """Warn if torchdiffeq's `rtol` is below what the state's dtype can reach."""
    rtol = problem.options.get("rtol") or _TORCHDIFFEQ_RTOL
    for dtype in _state_dtypes(problem):
        if isinstance(rtol, float) and rtol < 0.99 * (smallest := PRECISION[dtype].smallest_rtol):
            message = f"rtol={rtol:g} is beyond {dtype_name(dtype)}, which gains nothing below {smallest:g}."
            findings.add("tolerance", Site(problem.line_of("rtol", "options")), message)


def _state_dtypes(problem: AuditedProblem) -> list[torch.dtype]:
    return list({x.dtype.to_real() for x in leaves_of(problem.y0)})


def check_gradients(
    problem: AuditedProblem, lacking: dict[str, Tensor], called: Iterable[nn.Module], placement: Placement, fix: str
) -> Findings:
    """Report the tensors without a gradient that `f` reads, is given, or has in a module that it calls."""
    expected = {id(x) for module in called for x in module.parameters()} | set(map(id, leaves_of(problem.args)))
    by_line, findings = defaultdict(list), Findings()
    for name, x in lacking.items():
        tag = placement.tag(x)
        if tag.first_read or id(x) in expected:
            site = tag.first_read or tag.origin
            by_line[(site and site.place) or problem.line_of("f")].append(name)
    for place, names in by_line.items():
        message = f"No gradient reaches {_listed([f'`{name}`' for name in names])}."
        findings.add("no_gradient", Site(place, "backward"), message, fix, count=len(names))
    return findings


def note_wrong_gradient(
    problem: AuditedProblem, reference: Reference, cuts: dict[Place, str], findings: Findings
) -> None:
    """Report that finite differences contradict autograd, at the first line that may be the cause."""
    details = dict.fromkeys(detail for x in reference.mismatches for detail in _details(reference, x))
    message = f"The gradient is wrong, even in float64. Finite differences contradict it for {_listed(list(details))}."
    if cuts:
        causes = [f"{kind} at {Path(place.file).name}:{place.line}" for place, kind in cuts.items()]
        message += f" Autograd cannot see through {_listed(causes)}."
    findings.add("accuracy", Site(next(iter(cuts), problem.line_of("f")), "backward"), message, _SPLITTING_FIX)


def _details(reference: Reference, mismatch: Mismatch) -> list[str]:
    """Return the names of a mismatch's tensors. A lone tensor of one entry also gets both derivatives."""
    names, (entries, direction, derivative) = reference.names_in(mismatch), mismatch
    if sum(len(x) for name, x in reference.inputs if name in names) > 1:
        return [f"`{name}`" for name in names]
    return [f"`{names[0]}` ({derivative / direction[0] or 0:.3g}, not {reference.gradient[entries[0]]:.3g})"]


def _listed(items: list[str]) -> str:
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")
