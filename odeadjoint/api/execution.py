"""Carrying out a request, whichever function made it."""

import torch

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.exporting.solve import exported_solve
from odeadjoint.api.missing_times import with_missing_times
from odeadjoint.api.repeated import note_solve, solve_if_repeated
from odeadjoint.api.request import Request, with_suitable_adjoint
from odeadjoint.api.results import Results
from odeadjoint.api.run import Run
from odeadjoint.api.signature import blame_signature
from odeadjoint.api.solution import Solution
from odeadjoint.api.transforms import Lowering
from odeadjoint.core.api_boundary import api_boundary
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.torch_private import is_exporting, transform_is_active


def check_not_traced() -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise NotImplementedError(
            "torch.jit.trace cannot record this solve, because the host decides its steps. "
            "Use torch.export, or odeint with a fixed-step method and no callback."
        )


@api_boundary
def execute(request: Request) -> Solution:
    check_not_traced()
    if is_exporting():
        return exported_solve(request)
    return with_missing_times(_execute, with_suitable_adjoint(request))


def _execute(request: Request) -> Solution:
    inputs = AutogradInputs(request)
    if is_capturing(inputs.layout.device):
        raise RuntimeError(
            "solve waits for the device, so it cannot be captured in a CUDA graph. "
            "Before the capture, make a plan with prepare(f, y0, t, throw=False), and call that."
        )
    try:
        return _execute_transformed(request, inputs) if transform_is_active() else execute_plain(request, inputs)
    except TypeError as error:
        if request.drive is None:  # an SDE is not itself called
            blame_signature(request.f, request.args, error)
        raise


def execute_plain(request: Request, inputs: AutogradInputs) -> Solution:
    if isinstance(found := solve_if_repeated(request, inputs), Solution):
        return found
    run = Run(request, inputs, found)
    with autocast_off(inputs.layout.device):
        result = run.result()
        solution = Results(result, inputs, None).solution()
    note_solve(request, inputs, result)
    return solution


def _execute_transformed(request: Request, inputs: AutogradInputs) -> Solution:
    lowering = Lowering(request, inputs)
    with lowering.outside():
        lowered = lowering.request()
        run = Run(lowered, AutogradInputs(lowered))
        with autocast_off(inputs.layout.device):
            result = run.result()
    with autocast_off(inputs.layout.device):
        return Results(result, inputs, lowering).solution()
