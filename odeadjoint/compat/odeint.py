"""Drop-in versions of torchdiffeq's four functions. docs/migration.md lists the differences."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from odeadjoint.api.execution import execute
from odeadjoint.api.exporting import refusals
from odeadjoint.compat import exported, legacy, plain_steps, traced_steps, trainable_grid
from odeadjoint.compat.grids import as_tensor
from odeadjoint.compat.open_interval import TrackedEvent, until_event
from odeadjoint.compat.translation import Choice, OdeintCall
from odeadjoint.core.api_boundary import uncompiled
from odeadjoint.core.host import requires_grad
from odeadjoint.core.torch_private import is_exporting

Options = dict[str, Any] | None


@uncompiled
def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
    event_fn: Callable[..., Tensor] | None = None,
) -> Any:
    """Solve `dy/dt = func(t, y)`, and return the states at `t`, or a tuple of them if `y0` is a tuple.

    With `event_fn`, solve from `t[0]` in the direction of `t[1]` until `event_fn(t, y)` reaches zero. The
    result is then that time, and the first and last state. `options={"engine": "auto"}` allows compiling.
    """
    if legacy.is_needed(method):
        return legacy.call("odeint", **locals())
    return _solve(OdeintCall(func, y0, Choice(method, options, rtol, atol)), t, event_fn)


@uncompiled
def odeint_adjoint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
    event_fn: Callable[..., Tensor] | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: Options = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> Any:
    """`odeint` in bounded memory, by `Backsolve`. The `adjoint_` arguments default to the forward ones.

    Every tensor that `func` uses gets its gradient. `adjoint_params` only says which of them an adjoint norm
    or callback is shown, and which get zeros if they are unused.
    """
    if legacy.is_needed(method, adjoint_method):
        return legacy.call("odeint_adjoint", **locals())
    forward = Choice(method, options, rtol, atol)
    backward = forward.for_backward(adjoint_method, adjoint_options, adjoint_rtol, adjoint_atol)
    if adjoint_params is None:
        adjoint_params = func.parameters() if isinstance(func, nn.Module) else ()
    shown = [x for x in adjoint_params if x.requires_grad]
    return _solve(OdeintCall(func, y0, forward, backward if torch.is_grad_enabled() else None, shown), t, event_fn)


@uncompiled
def odeint_event(
    func: Callable[..., Any],
    y0: Any,
    t0: Any,
    *,
    event_fn: Callable[..., Tensor],
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **kwargs: Any,
) -> Any:
    """Solve from `t0` until `event_fn(t, y)` reaches zero. Returns that time, and the first and last state.

    All are differentiable. `odeint_interface` is `odeint` or `odeint_adjoint`, and `kwargs` go to it.
    """
    if not legacy.is_needed(kwargs.get("method"), kwargs.get("adjoint_method")):
        start, event = (t0 if isinstance(t0, Tensor) else torch.tensor(float(t0))).reshape(()), TrackedEvent(event_fn)
        onward = start.detach() + (1 + start.detach().abs()) * (-1 if reverse_time else 1)
        result = odeint_interface(func, y0, torch.stack([start, onward]), event_fn=event, **kwargs)
        if event.was_ours:
            return result
    # torchdiffeq has done the solve, so it must also add the event's gradient.
    given = {"event_fn": event_fn, "reverse_time": reverse_time, "odeint_interface": odeint_interface}
    return legacy.call("odeint_event", func, y0, t0, **given, **kwargs)


@uncompiled
def odeint_dense(
    func: Callable[..., Any],
    y0: Any,
    t0: Any,
    t1: Any,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: Options = None,
) -> Callable[[Any], Any]:
    """Solve from `t0` to `t1`, and return a differentiable function from a time, or many, to the state."""
    if legacy.is_needed(method):
        raise ValueError(f"method {method!r} has no dense output. Use another, such as 'dopri5'.")
    refusals.refuse({refusals.DENSE: is_exporting()})
    ends = [x.reshape(()) if isinstance(x, Tensor) else x for x in (t0, t1)]
    request = OdeintCall(func, y0, Choice(method, options, rtol, atol)).request(y0, ends)
    return execute(replace(request, dense=True)).__call__  # the rest of a `Solution` is no part of this interface


def _solve(call: OdeintCall, t: Any, event_fn: Callable[..., Tensor] | None) -> Any:
    t = as_tensor(t) if requires_grad(t) else t
    if event_fn is not None:
        refusals.refuse({refusals.EVENTS: is_exporting()})
        return until_event(call, t, event_fn)
    if is_exporting():
        return exported.solve(call, t)
    if torch.jit.is_tracing() and call.forward.is_fixed and not hasattr(call.func, "callback_step"):  # type: ignore[attr-defined]
        with traced_steps.own_reads_allowed():
            return traced_steps.solve(call, t)
    grid = call.grid(t)
    can_count = call.layout.time_dtype.itemsize > 2  # half precision cannot hold the index of a step
    if requires_grad(grid) and len(grid) > 1 and can_count and not call.backward:
        return trainable_grid.solve_on(as_tensor(grid), call, t)
    request = call.request(call.y0, t, grid)
    if times := plain_steps.plain_times(request, call.layout):
        return plain_steps.solve(request, call.layout, *times)
    return call.solve(request).ys
