"""Audits that start from a file: of the problem that the file defines, or of the whole file as a script."""

from pathlib import Path

from odeadjoint.api.default_engine import auto_stays_eager
from odeadjoint.auditing import advice
from odeadjoint.auditing.findings import Findings
from odeadjoint.auditing.libraries import find_library
from odeadjoint.auditing.problem_audit import ProblemAudit, checked
from odeadjoint.auditing.problem_file import load_problem, locate
from odeadjoint.auditing.python_file import CannotAudit, as_python_runs, execute, existing_file, parse
from odeadjoint.auditing.recorder import AuditRecorder, describe
from odeadjoint.auditing.report import Report
from odeadjoint.auditing.sites import Locator, Site


def audit_problem_file(spec: str, target: str, solver: str) -> Report:
    path, name = locate(spec)
    recorder = AuditRecorder(target, [str(path)])
    with as_python_runs(path, []):
        problem = load_problem(path, name, recorder)
        try:
            library = find_library(solver, problem)
            problem = checked(problem, library)
        except (ValueError, TypeError) as error:
            raise CannotAudit(f"{path.name}: {' '.join(str(error).split())}") from error
        return ProblemAudit(problem, library, recorder).report()


def audit_script(file: str, args: list[str], target: str) -> Report:
    path = existing_file(file)
    recorder = AuditRecorder(target, [str(path)])
    error = _run_script(path, args, recorder)
    if error and not (isinstance(error, SystemExit) and error.code in (0, None)):
        recorder.note_failure(error, recorder.locator.phase_of(error))
    found = _script_findings(recorder)
    if not recorder.saw_solve:
        if isinstance(error, ImportError | SyntaxError) and len(found.listed()) == 1:  # nothing else to report
            raise CannotAudit(f"{path.name} cannot be imported: {describe(error)}") from error
        _note_no_solve(found, path, error, recorder.locator)
    findings = found.listed()
    return Report(target, None, findings, advice.about_findings(findings, target))


def _run_script(path: Path, args: list[str], recorder: AuditRecorder) -> BaseException | None:
    """Run a file as `__main__`, and return the exception that ended it, if any."""
    tree = parse(path)
    try:
        with as_python_runs(path, args), auto_stays_eager():
            recorder.run(lambda: execute(path, tree, "__main__"))
    except (Exception, SystemExit) as error:
        return error
    return None


def _script_findings(recorder: AuditRecorder) -> Findings:
    """Return a script's findings.

    A script that names no device is taken to move its model to the target, or without a solve all its tensors.
    """
    found = recorder.take_findings()
    if not recorder.placement.placed:
        found.merge(recorder.rules.if_model_moves, counting=True)
        if not recorder.saw_solve:
            found.merge(recorder.rules.if_all_moves, counting=True)
    return found


def _note_no_solve(found: Findings, path: Path, error: BaseException | None, locator: Locator) -> None:
    site = Site(locator.place_of(error) if error else None)
    if found.has("failure"):
        found.add("no_solve", site, f"No solve was seen before {path.name} failed.", "Correct the failure.")
    else:
        found.add("no_solve", site, f"No solve was seen before {path.name} {'exited' if error else 'ended'}.")
