"""`steady_state`: its arguments and its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.default_engine import UNNAMED
from odeadjoint.api.execution import check_not_traced
from odeadjoint.api.request import Request
from odeadjoint.api.signature import blame_signature
from odeadjoint.api.solution import Stats
from odeadjoint.api.solve import make_request
from odeadjoint.api.steady.implicit import differentiable_states
from odeadjoint.api.steady.leaks import warn_of_leaks
from odeadjoint.api.steady.linearization import HostField
from odeadjoint.api.steady.search import Search
from odeadjoint.core.api_boundary import api_boundary
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.host import upload
from odeadjoint.core.layout import Layout
from odeadjoint.core.torch_private import is_exporting, saved_tensor_hooks_suspended, transform_is_active
from odeadjoint.solvers.methods import STIFF_METHOD, named_method
from odeadjoint.solvers.tableau import Tableau

_WIDEST = 1024  # numbers in a row, whose dense Jacobian needs a few eigenvalue decompositions
_DOUBLE_RTOL = 1e-6  # the integration has only to find the basin


@dataclass(frozen=True, eq=False)
class SteadyState:
    """The result of `steady_state`.

    Attributes:
        y: The equilibrium, nested as `y0` is. With `throw=False`, NaN where none was found.
        success: Whether one was found. With `per_sample=True`, a tensor with one entry per row.
        stats: The steps of the whole integration, and all evaluations of `f`, those of Newton's method included.
    """

    y: Any
    success: bool | Tensor
    stats: Stats


@api_boundary
def steady_state(
    f: Callable[..., Any],
    y0: Any,
    *,
    args: Sequence[Any] = (),
    method: str | Tableau = STIFF_METHOD,
    rtol: Any = None,
    atol: Any = None,
    per_sample: bool = False,
    max_steps: int = 10_000,
    engine: str = UNNAMED,
    throw: bool = True,
) -> SteadyState:
    """Find the stable equilibrium that the solution of `dy/dt = f(t, y, *args)` from `y0` approaches.

    It integrates until an equilibrium is near, and finishes with Newton's method. Gradients come from the implicit
    function theorem. They depend on `y0` only through any totals that `f` conserves.

    Args:
        f, y0, args, per_sample, engine: As in `solve`. `f` must not read `t`.
        method: An adaptive method for the integration.
        rtol, atol: The tolerances of the integration. Newton's method goes on to the precision of the dtype.
        max_steps: The attempts after which the search gives up.
        throw: If False, a row without an equilibrium gives NaN instead of an exception.

    Raises:
        NoSteadyState: The solution does not settle, or the Jacobian at its equilibrium is singular.
    """
    _check_context(method)
    options = {"args": args, "method": method, "rtol": rtol, "atol": atol, "per_sample": per_sample}
    request = make_request(f, y0, None, **options, max_steps=max_steps, engine=engine, throw=throw)
    layout = Layout(y0, request.per_sample)
    _check_state(layout)
    if rtol is None and all(leaf.dtype.to_real() == torch.float64 for leaf in layout.leaves):
        request = replace(request, rtol=_DOUBLE_RTOL)
    try:
        # An outer `checkpoint` would run the whole search again for every Jacobian.
        with saved_tensor_hooks_suspended(), np.errstate(all="ignore"):
            return _solve(request, layout)
    except TypeError as error:
        blame_signature(request.f, request.args, error)
        raise


def _solve(request: Request, layout: Layout) -> SteadyState:
    y0 = layout.flatten(layout.split(request.y0, "y0")).clone()
    search = Search(request, field := HostField(request, layout, y0))
    equilibria = search.run()
    field.check(equilibria.system.point.y)
    warn_of_leaks(field, equilibria)
    y, found = differentiable_states(field, equilibria, y0), equilibria.found
    success = upload(found, y0) if layout.per_sample else bool(found[0])
    return SteadyState(layout.unflatten(y), success, search.flow.stats())


def _check_context(method: Any) -> None:
    check_not_traced()
    if transform_is_active() or is_exporting():
        raise NotImplementedError(
            "steady_state does not work under torch.func, forward mode or torch.export. "
            "Use per_sample=True for a batch, and torch.autograd for derivatives."
        )
    tableau = named_method(method) if isinstance(method, str) else method
    if isinstance(tableau, Tableau) and not tableau._estimates:
        raise ValueError(f"steady_state needs an adaptive method, but {method!r} has no error estimate")


def _check_state(layout: Layout) -> None:
    if is_capturing(layout.device):
        raise RuntimeError("steady_state waits for the device, so it cannot be captured in a CUDA graph")
    if not layout.rows * layout.width:
        raise ValueError("y0 has no entries")
    if layout.width > _WIDEST:
        remedy = "" if layout.per_sample else "If y0 is a batch of independent systems, pass per_sample=True. "
        raise NotImplementedError(
            f"steady_state needs a dense Jacobian, so a system may have at most {_WIDEST} numbers, not {layout.width}. "
            f"{remedy}For a larger one, use solve over a long interval."
        )
