"""Drop-in versions of torchsde's two functions. docs/sde.md lists the differences, and what torchsde still runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from odeadjoint.api.execution import execute
from odeadjoint.api.exporting.refusals import refuse
from odeadjoint.compat import legacy, sde_checks
from odeadjoint.compat.sde_translation import SdeintCall, Translation, motion_for_torchsde
from odeadjoint.compat.unused import zero_from_unused
from odeadjoint.core.api_boundary import uncompiled
from odeadjoint.core.errors import unknown_name, warn_caller
from odeadjoint.core.torch_private import is_exporting, transform_is_active
from odeadjoint.solvers.steppers.stochastic.equation import ITO
from odeadjoint.solvers.steppers.stochastic.steppers import METHODS, Reversible

Options = Mapping[str, Any] | None

_THEIR_METHODS = ("srk", "log_ode")


@uncompiled
def sdeint(
    sde: Any,
    y0: Tensor,
    ts: Any,
    bm: Any = None,
    method: str | None = None,
    dt: Any = 1e-3,
    adaptive: bool = False,
    rtol: Any = 1e-5,
    atol: Any = 1e-4,
    dt_min: Any = 1e-5,
    options: Options = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: Sequence[Tensor] | None = None,
    **unused: Any,
) -> Any:
    """Solve `dy = f(t, y) dt + g(t, y) dW`, and return the states at `ts`, of shape (len(ts), batch, size).

    `sde` has `sde_type`, `noise_type`, `f` and `g`, as for torchsde. With `logqp`, the result is followed by the
    KL divergence's share of each interval, and with `extra` by the method's state. `options={"engine": ...}`
    chooses the engine, and `"switches": False` accepts autograd's view of a comparison. The gradient is exact for the
    sampled path.
    """
    return _solve("sdeint", locals())


@uncompiled
def sdeint_adjoint(
    sde: Any,
    y0: Tensor,
    ts: Any,
    bm: Any = None,
    method: str | None = None,
    adjoint_method: str | None = None,
    dt: Any = 1e-3,
    adaptive: bool = False,
    adjoint_adaptive: bool = False,
    rtol: Any = 1e-5,
    adjoint_rtol: Any = 1e-5,
    atol: Any = 1e-4,
    adjoint_atol: Any = 1e-4,
    dt_min: Any = 1e-5,
    options: Options = None,
    adjoint_options: Options = None,
    adjoint_params: Iterable[Tensor] | None = None,
    names: Mapping[str, str] | None = None,
    logqp: bool = False,
    extra: bool = False,
    extra_solver_state: Sequence[Tensor] | None = None,
    **unused: Any,
) -> Any:
    """`sdeint` with the same gradient, in memory that does not grow with the steps.

    `adjoint_options={"checkpoints": n}` sets how many states to store. Every tensor that `sde` uses gets its
    gradient, and `adjoint_params` only says which get zeros if they are unused.
    """
    return _solve("sdeint_adjoint", locals())


def _solve(function: str, given: dict[str, Any]) -> Any:
    refuse({"an SDE takes its Brownian motion from Python": is_exporting()})
    if unused := given.pop("unused"):
        warn_caller(UserWarning(f"Unexpected arguments {unused} are ignored by {function}"))
    call = read_call(given, is_adjoint=function == "sdeint_adjoint")
    if reason := why_handed_over(call, given):
        if call.bm is None and not given["adaptive"]:
            given["bm"] = motion_for_torchsde(call, call.y0.detach())
        return _hand_over(function, given, reason)
    translation = Translation(call)
    if not translation.has_steps:
        start = translation.start
        return _result(Reversible(*(x[None] for x in start)) if isinstance(start, Reversible) else start[None], given)
    request = translation.request()
    if request.drive and request.drive.block(0).requires_grad:
        return _hand_over(function, given, "torchsde runs a Brownian motion that requires grad")
    solution = execute(request)
    zero = zero_from_unused(_listed_parameters(given), solution, call.y0.device) if call.is_adjoint else None
    return _result(solution.ys, given, zero)


def read_call(given: Mapping[str, Any], is_adjoint: bool) -> SdeintCall:
    """Validate the arguments of `sdeint` or `sdeint_adjoint`, given by name, and choose the default method."""
    sde, method = given["sde"], given["method"]
    sde_checks.read_equation(sde, given["names"])
    sde_checks.check_state(given["y0"])
    if method is None:
        method = "midpoint" if sde.sde_type != ITO else "euler" if sde.noise_type == "general" else "srk"
    if method not in (*METHODS, *_THEIR_METHODS):
        raise unknown_name("method", str(method), (*METHODS, *_THEIR_METHODS))
    return SdeintCall(
        **{name: given[name] for name in ("sde", "y0", "ts", "bm", "dt", "names")},
        method=method,
        options=given["options"] or {},
        logqp=bool(given["logqp"]),
        solver_state=given["extra_solver_state"],
        is_adjoint=is_adjoint,
        checkpoints=(given.get("adjoint_options") or {}).get("checkpoints"),
    )


def why_handed_over(call: SdeintCall, given: Mapping[str, Any]) -> str:
    """Return the reason why torchsde must do the solve, or "" if there is none."""
    reasons = {
        f"method {call.method!r}": call.method in _THEIR_METHODS,
        "adaptive steps": given["adaptive"] or given.get("adjoint_adaptive"),
        "a complex state": call.y0.is_complex(),
        "torch.func and forward mode": transform_is_active(),
    }
    return next((f"torchsde runs {what}" for what, applies in reasons.items() if applies), "")


def _hand_over(function: str, given: dict[str, Any], reason: str) -> Any:
    if (engine := (given["options"] or {}).get("engine", "auto")) not in ("auto", "eager"):
        raise ValueError(f'engine="{engine}" cannot run this solve: {reason}. Use engine="auto".')
    return legacy.call_torchsde(function, given)


def _listed_parameters(given: Mapping[str, Any]) -> Iterable[Tensor]:
    if given["adjoint_params"] is not None:
        return given["adjoint_params"]
    return given["sde"].parameters() if isinstance(given["sde"], nn.Module) else ()


def _result(states: Tensor | Reversible, given: Mapping[str, Any], zero: Tensor | None = None) -> Any:
    """Return `ys` as torchsde does, followed by the `logqp` increments and the solver state if they were asked for."""
    ys, *rest = states if isinstance(states, Reversible) else [states]
    ys = ys if zero is None else ys + zero.to(ys.dtype)
    parts: list[Any] = [ys[:, :, :-1], ys[1:, :, -1] - ys[:-1, :, -1]] if given["logqp"] else [ys]
    parts += [tuple(x[-1].clone() for x in rest)] if given["extra"] else []
    return tuple(parts) if len(parts) > 1 else ys
