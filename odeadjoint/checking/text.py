"""The results as plain text, which can be pasted into a bug report."""

from odeadjoint.checking.results import CaseResult, DeviceResult, EngineResult, MachineResult


def versions(result: MachineResult) -> str:
    return "".join(f"{name:<12}{version}\n" for name, version in result.versions.items())


def device_heading(device: DeviceResult) -> str:
    return f"\n{device.name} ({device.hardware})\n" if device.hardware else f"\n{device.name}\n"


def engine_heading(engine: EngineResult) -> str:
    if engine.unavailable:
        return f"  {engine.name} engine: not available, because {engine.unavailable}\n"
    return f"  {engine.name + ' engine':<30}{'values':>8}{'gradients':>11}\n"


def case_label(name: str) -> str:
    return f"    {name:<28}"


def case_outcome(case: CaseResult) -> str:
    """The rest of the line that `case_label` starts, and a line for each failure and warning."""
    values = [error for name, error in case.errors.items() if name == "values"]
    gradients = [error for name, error in case.errors.items() if name != "values"]
    row = f"{_largest(values):>8}{_largest(gradients):>11}  {'FAILED' if case.failures else 'ok'}\n"
    return row + "".join(f"      {line}\n" for line in case.failures + case.warnings)


def summary(result: MachineResult) -> str:
    count, failed = len(result.checks), sum(bool(check.failures) for check in result.checks)
    if result.ok:
        return f"\nAll {count} checks passed.\n"
    reasons = result.errors + ([f"{failed} of {count} checks."] if failed else [])
    return "\n" + "".join(f"FAILED: {reason}\n" for reason in reasons)


def _largest(errors: list[float | None]) -> str:
    measured = [error for error in errors if error is not None]
    return f"{max(measured):.0e}" if errors and measured == errors else "-"
