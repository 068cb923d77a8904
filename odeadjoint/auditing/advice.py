"""The recommendation at the end of a report."""

from odeadjoint.auditing.reference import Reference
from odeadjoint.auditing.report import AdjointResult, Finding

_GOOD_ENOUGH = 1e-3  # a gradient error below which no other adjoint is worth a change
_BEYOND_AUTOGRAD = (
    "The gradient is wrong, and no adjoint or tolerance will correct it. The likely cause is a dependence in f or the "
    "loss that autograd cannot see: a switch that the solve does not locate, detach() or .item()."
)


def about_findings(findings: list[Finding], target: str) -> str:
    """Return a sentence that says whether the problem would run on `target`."""
    if any(finding.kind == "no_solve" for finding in findings):
        return f"The audit saw no solve, so it cannot tell whether one would run on {target}."
    errors = sum(finding.severity == "error" for finding in findings)
    if errors:
        return f"Fix the {'error' if errors == 1 else f'{errors} errors'} to run on {target}."
    return f"No errors were found for {target}."


def about_adjoints(rows: list[AdjointResult], chosen: str, reference: Reference | str) -> str:
    """Return advice on which adjoint to use. A string in place of the reference says why there is none."""
    ran = {row.adjoint: row for row in rows if row.seconds is not None}
    errors = {name: row.gradient_error for name, row in ran.items() if row.gradient_error is not None}
    if not ran:
        return ""
    if isinstance(reference, Reference) and reference.autograd_error > _GOOD_ENOUGH:
        return _BEYOND_AUTOGRAD
    if isinstance(reference, str) or not errors:
        unmeasured = reference if isinstance(reference, str) else "in float64 they are zero or not finite"
        advice = f"Keep {chosen}" if chosen in ran else f"Use {next(iter(ran))}, since {chosen} fails"
        return f"{advice}. The gradients were not checked: {unmeasured}."
    advice = _choice(errors, chosen, "is accurate" if reference.is_checked else "matches autograd's in float64")
    return advice if reference.is_checked else f"{advice} Finite differences could not confirm the reference."


def _choice(errors: dict[str, float], chosen: str, verdict: str) -> str:
    best = min(errors, key=errors.__getitem__)
    if chosen not in errors:
        return f"Use {best}, since {chosen} gives no gradient."
    if errors[chosen] > max(_GOOD_ENOUGH, 3 * errors[best]):
        return f"Use {best}: its gradient error is {errors[best]:.0e}, against {errors[chosen]:.0e} for {chosen}."
    if errors[chosen] > _GOOD_ENOUGH:
        return f"No adjoint is much more accurate than {chosen}. For a better gradient, tighten rtol and atol, or dt."
    return f"Keep {chosen}, whose gradient {verdict}."
