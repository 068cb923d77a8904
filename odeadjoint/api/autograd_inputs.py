"""The inputs of a solve as the caller's autograd sees them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from odeadjoint.api.mass import NormalForm, mass_tensors
from odeadjoint.core.event_function import EventFunction
from odeadjoint.core.host import requires_grad
from odeadjoint.core.jumps import jump_table
from odeadjoint.core.layout import Layout
from odeadjoint.core.torch_private import tree_flatten

if TYPE_CHECKING:
    from odeadjoint.api.request import Request


class AutogradInputs:
    """The initial state as a matrix, the times, the jumps and the event function, each with its autograd history."""

    def __init__(self, request: "Request") -> None:
        self.layout = layout = Layout(request.y0, request.per_sample)
        # A copy, because the caller may change `y0` before the backward pass.
        self.y0 = layout.flatten(layout.split(request.y0, "y0")).clone(memory_format=torch.contiguous_format)
        self.t = request.t
        self.event = EventFunction(request.event, request.args, layout) if request.event else None
        self.jumps = jump_table(request.jumps, request.t, layout) if request.jumps else None
        self._mass = (request.f.mass, mass_tensors(request)) if isinstance(request.f, NormalForm) else None

    def as_given(self, parameters: list[Tensor]) -> tuple[Tensor, ...]:
        """The field's parameters, with the caller's mass matrices in place of those that were made of them."""
        if self._mass is None:
            return tuple(parameters)
        given = [x for x in tree_flatten(self._mass[0])[0] if requires_grad(x)]
        replaced = {*map(id, self._mass[1] + given)}
        return (*(x for x in parameters if id(x) not in replaced), *given)

    def shifts(self, times: Any) -> Tensor | None:
        """Zeros of shape (count, rows, 1) whose gradient goes to `times`, or None if no time needs one."""
        if not requires_grad(times):
            return None
        zeros = _zeros_of(times, self.y0)
        zeros = (zeros if zeros.ndim == 2 else zeros.reshape(-1, 1)).expand(-1, len(self.y0))[:, :, None]
        return zeros if requires_grad(zeros) else None


def _zeros_of(times: Any, like: Tensor) -> Tensor:
    if isinstance(times, list | tuple):
        return torch.stack([_zeros_of(item, like) for item in times])
    if not requires_grad(times):
        return torch.zeros(getattr(times, "shape", ()), dtype=like.dtype, device=like.device)
    cast = times.to(like.dtype).to(like.device)
    return cast - cast.detach()
