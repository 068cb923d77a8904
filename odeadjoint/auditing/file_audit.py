"""The audits that start from a file: of the problem that it defines, or of the whole of it as a script."""

from odeadjoint.auditing import advice
from odeadjoint.auditing.libraries import find_library
from odeadjoint.auditing.problem_audit import ProblemAudit, checked
from odeadjoint.auditing.problem_file import load_problem, locate
from odeadjoint.auditing.python_file import CannotAudit, as_python_runs, execute, existing_file, parse
from odeadjoint.auditing.recorder import Recorder, describe
from odeadjoint.auditing.report import Report


def audit_problem_file(spec: str, target: str, solver: str) -> Report:
    path, name = locate(spec)
    recorder = Recorder(target, [str(path)])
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
    tree, recorder = parse(path), Recorder(target, [str(path)])
    try:
        with as_python_runs(path, args):
            recorder.run(lambda: execute(path, tree, "__main__"))
    except (ImportError, SyntaxError) as error:
        raise CannotAudit(f"{path.name} cannot be imported: {describe(error)}") from error
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code not in (0, None):
            recorder.note_failure(error, recorder.locator.phase_of(error))
    found = recorder.take_findings()
    if not recorder.placement.placed:
        found.merge(recorder.rules.if_model_moves, counting=True)
        if not recorder.rules.saw_solver:
            found.merge(recorder.rules.if_all_moves, counting=True)
    findings = found.listed()
    return Report(target, None, findings, advice.about_findings(findings, target))
