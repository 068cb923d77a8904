"""What `torch.export` cannot take, and why."""

from odeadjoint.api.request import Request
from odeadjoint.core import torch_private as private
from odeadjoint.core.discovery import Watcher
from odeadjoint.core.switches.finding import Findings, _written

DENSE = "a dense solution is a Python function. Pass the times that you need as t"
EVENTS = "exported steps do not locate events. Export the solve up to a given time"


def cannot_export(cause: str) -> NotImplementedError:
    return NotImplementedError(f"this solve cannot be exported, because {cause}.")


def refuse(causes: dict[str, object]) -> None:
    """Raise for the first of `causes` that applies."""
    if cause := next((cause for cause, applies in causes.items() if applies), None):
        raise cannot_export(cause)


def check_options(request: Request) -> None:
    stepping = request.forward
    refuse(
        {
            EVENTS: request.event is not None,
            "it has jumps. Export one solve for each stretch between them": request.jumps is not None,
            DENSE: request.dense,
            "the method is implicit, and only explicit steps are exported": stepping.scheme.stepper.is_stiff,
            "func has callbacks, which are Python": stepping.observer is not None,
            "it is inside a torch.func transform or forward mode": private.transform_is_active(),
        }
    )


def check_field(watcher: Watcher, findings: Findings | None) -> None:
    """Judge one call of `f`. `findings` are its switches, if an ordinary solve would locate them."""
    outside = {private.storage_id(x) for x in watcher.captured()}
    written = [x for call in watcher.calls for x in _written(call) if private.storage_id(x) in outside]
    site = findings.switches[0].site if findings and findings.switches else None
    refuse(
        {
            "f draws random numbers, as dropout does. Call eval() on the model, or draw them before the solve": (
                watcher.draws.operators
            ),
            "f updates the statistics of a BatchNorm. Call eval() on the model": watcher.statistics,
            "f writes to a tensor that outlives its call, such as a counter. Leave that out of the export": written,
            f"f may jump at {site}, and exported steps do not locate switches. Pass switches=False, in odeint as an "
            "option, to leave the jump to step size control. Give any known times as stops": site,
        }
    )


def explain(error: Exception) -> None:
    """Raise a clearer error than this one from a call of `f`, if the export is what caused it."""
    if private.needs_values(error):
        raise cannot_export(
            "f reads the values of a tensor in Python, as `if`, float() and NumPy do. "
            "Write it with tensor operations, such as torch.where"
        ) from error
    if private.met_control_flow(error):
        raise cannot_export("f holds another solve, or a control flow operator such as torch.cond") from error
