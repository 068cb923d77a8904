"""The autograd node of a solve."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.interrupts import interrupts_deferred
from odeadjoint.core.torch_private import backward_retains_graph

# From the cotangent of the outputs, and whether this is the last call, to the gradients of the inputs.
Backward = Callable[[Tensor, bool], Sequence[Tensor]]


class AdjointFunction(torch.autograd.Function):
    """Attaches a backward sweep to states that have already been computed.

    The solve runs first, because only then is it known which tensors `f` uses.
    """

    @staticmethod
    def forward(ctx: Any, values: Callable[[], Tensor], sweep: Backward, *inputs: Tensor) -> Tensor:
        ctx.sweep = sweep
        ctx.set_materialize_grads(False)
        return values()

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (cotangent,) = cotangents
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            raise NotImplementedError(
                'this adjoint gives first derivatives only. For create_graph=True, solve with adjoint="direct".'
            )
        if ctx.sweep is None:
            raise RuntimeError(
                "Trying to backward through a solve a second time, but what it stored has been freed. "
                "Pass retain_graph=True to the first backward call."
            )
        sweep, last = ctx.sweep, not backward_retains_graph()
        if last:
            ctx.sweep = None
        with interrupts_deferred():
            return None, None, *sweep(cotangent, last)
