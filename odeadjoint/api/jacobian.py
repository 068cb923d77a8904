"""`jacobian`: the derivatives of a whole solution for a few parameters, by forward sensitivities."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.execution import execute
from odeadjoint.api.missing_times import filled_times
from odeadjoint.api.request import Request
from odeadjoint.api.solution import Solution
from odeadjoint.api.solve import check_option_names, make_request
from odeadjoint.core.api_boundary import api_boundary
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.errors import NotFinite
from odeadjoint.core.flat_function import FlatFunction
from odeadjoint.core.host import read_numbers, requires_grad
from odeadjoint.core.layout import Layout
from odeadjoint.core.sensitivity_field import SensitivityField
from odeadjoint.core.tangents import Directions
from odeadjoint.core.torch_private import is_exporting, transform_is_active


@dataclass(frozen=True, eq=False)
class Jacobian:
    """The result of `jacobian`. Nothing in it has an autograd history.

    Attributes:
        solution: The solve itself.
        jacobians: For each tensor `p` of `wrt`, the derivatives of `solution.ys`, nested as that is. Each has shape
            `(*ys.shape, *p.shape)`.
    """

    solution: Solution
    jacobians: tuple[Any, ...]


@api_boundary
def jacobian(f: Callable[..., Any], y0: Any, t: Any, *, wrt: Sequence[Tensor], **options: Any) -> Jacobian:
    """Differentiate `solve(f, y0, t, **options).ys` with respect to each tensor of `wrt`.

    The sensitivities are solved for along with the state, under the same tolerances. So the cost grows with the number
    of entries in `wrt`, and hardly with that of the outputs.
    """
    check_option_names(options)
    if transform_is_active() or is_exporting():
        raise NotImplementedError("jacobian does not work under torch.func, forward mode or torch.export")
    if not torch.is_grad_enabled():
        raise RuntimeError(
            "jacobian follows autograd's history from wrt, so call it outside no_grad and inference_mode"
        )
    request, wrt = replace(make_request(f, y0, t, **options), has_sensitivities=True), _checked(wrt)
    filled = filled_times(t)[0] if request.per_sample and request.jumps else t
    inputs = AutogradInputs(request.called_with(y0, filled, request.args))
    augmented = _augmented(request, inputs, directions := Directions(wrt, inputs.y0))
    try:
        with torch.no_grad():
            solution = execute(augmented)
    except NotFinite as error:
        raise NotFinite(
            f"{error} In this message, entry [0] is the state and [1] its sensitivities. Those are not finite where "
            "the derivative of f is not, as that of a root is at zero."
        ) from None
    parts = zip(*map(directions.split, inputs.layout.split(solution.ys[1], "ys")), strict=True)
    return Jacobian(_of_the_state(solution), tuple(map(inputs.layout.assemble, parts)))


def _checked(wrt: Any) -> list[Tensor]:
    if isinstance(wrt, Tensor):
        raise TypeError("wrt must be a list of tensors. For one, write wrt=[p].")
    tensors = list(wrt)
    for index, x in enumerate(tensors):
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise TypeError(
                f"wrt[{index}] must be a real floating-point tensor, not {getattr(x, 'dtype', type(x).__name__)}"
            )
        if not x.requires_grad:
            raise ValueError(f"wrt[{index}] must require grad, before anything is computed from it")
        if any(x is other for other in tensors[:index]):
            raise ValueError(f"wrt[{index}] is given twice")
    if not sum(x.numel() for x in tensors):
        raise ValueError("wrt has no entries")
    return tensors


def _augmented(request: Request, inputs: AutogradInputs, directions: Directions) -> Request:
    """The solve for the pair of the state and its sensitivities."""
    layout, options, event = inputs.layout, request.switch_options(inputs.layout, request.hybrid(inputs)), request.event
    if requires_grad(request.t) and any(x.any() for x in directions.of(tensors_in([request.t]))):
        raise NotImplementedError("t depends on wrt, which jacobian does not support. Rescale time within f instead.")
    function = FlatFunction(request.f, request.args, layout, None, options, request.second(layout))
    leaves = layout.split(request.y0, "y0")
    firsts = [
        directions.of([x])[0].movedim(0, -1) if x.requires_grad else x.new_zeros(*x.shape, len(directions))
        for x in leaves
    ]
    return replace(
        request,
        y0=(layout.assemble([x.detach() for x in leaves]), layout.assemble(firsts)),
        t=read_numbers(request.t, "t") if requires_grad(request.t) else request.t,
        adapt=lambda f: SensitivityField(function, f, directions),
        event=event and replace(event, function=lambda t, state, *args: event.function(t, state[0], *args)),
        jumps=None,
        outer_hybrid=options.hybrid,
        outer_stops=options.stops,
        outer_second=function.second,
        rtol=_for_both(request.rtol, layout, "rtol"),
        atol=_for_both(request.atol, layout, "atol"),
    )


def _for_both(tolerance: Any, layout: Layout, name: str) -> Any:
    if isinstance(tolerance, int | float | None):
        return tolerance
    is_nested = layout.leaves[0].path != "" and isinstance(tolerance, tuple | list | Mapping)
    own = layout.split(tolerance, name) if is_nested else [tolerance] * len(layout.leaves)
    wider = [x if x is None else np.asarray(read_numbers(x, name))[..., None] for x in own]
    return layout.assemble(own), layout.assemble(wider)


def _of_the_state(solution: Solution) -> Solution:
    interpolate, event_y = solution._interpolate, solution.event_y
    return replace(
        solution,
        ys=solution.ys[0],
        event_y=None if event_y is None else event_y[0],
        _interpolate=interpolate and (lambda times: interpolate(times)[0]),
    )
