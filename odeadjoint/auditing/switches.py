"""The switches that a solve of the problem meets."""

from contextlib import suppress

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.run import Run
from odeadjoint.api.solve import make_request
from odeadjoint.auditing.problem import AuditedProblem
from odeadjoint.auditing.report import Switch


def list_switches(problem: AuditedProblem) -> list[Switch]:
    """It takes a whole solve to meet those in later branches of `f`."""
    options = {**problem.options, "args": problem.args, "engine": "eager", "adjoint": "checkpoint"}
    request = make_request(problem.f, problem.y0, problem.t, **options)
    field = request.new_field(inputs := AutogradInputs(request))
    with suppress(Exception):  # the watched pass has reported any
        Run(request, inputs, field).result()
    if (table := field.watch.table) is None:
        return []
    held, reasons = table.held(), table.refusals
    found = [
        Switch(x.code.co_filename, x.line, x in held, reasons.get(x, ""))
        for x in table.found
        if x in held or x in reasons
    ]
    return sorted(set(found), key=lambda x: (x.file, x.line))
