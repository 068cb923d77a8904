"""`gradient`: a solve, a loss and all of its gradients in one call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from odeadjoint.api import options as checks
from odeadjoint.api.solution import Solution
from odeadjoint.api.solve import solve
from odeadjoint.core.closure import ClosureSnapshot
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.jumps import named_parts
from odeadjoint.core.torch_private import tree_flatten, tree_unflatten
from odeadjoint.core.trees import map_tensors


@dataclass(frozen=True, eq=False)
class Gradient:
    """The result of `gradient`. What the loss does not depend on has a gradient of zeros.

    Attributes:
        loss: The value of the loss.
        y0: Its gradient, nested as `y0` is.
        params: The gradients of the other tensors that `f` uses and that require grad, by name.
        args: The gradients of `args`, nested as they are, with None for what is not a floating-point tensor.
        t: The gradient of `t`, if that is a tensor that requires grad.
        solution: The solve itself.
    """

    loss: Tensor
    y0: Any
    params: dict[str, Tensor]
    args: tuple[Any, ...]
    t: Tensor | None
    solution: Solution


def gradient(loss: Callable[[Any], Tensor], f: Callable[..., Any], y0: Any, t: Any, **options: Any) -> Gradient:
    """Differentiate `loss(solve(f, y0, t, **options).ys)`, leaving every `.grad` untouched.

    `y0` and the tensors in `args` get gradients whether or not they require grad.
    """
    with torch.inference_mode(False), torch.enable_grad():
        y0, args = as_inputs(y0), as_inputs(checks.read_args(options.pop("args", ())))
        t = as_inputs(t) if isinstance(t, Tensor) and t.requires_grad else t
        solution = solve(f, y0, t, args=args, **options)
        value = loss(solution.ys)
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
            found = (
                f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise TypeError(f"loss must return a real tensor with one element, not {found}")
        given = (y0, args, t if isinstance(t, Tensor) else None)
        others = named_parts(options.get("jumps"), checks.read_event(options.get("event")))
        parameters = _named_parameters(
            f, ClosureSnapshot(f, args, others), solution._parameters, tree_flatten(given)[0]
        )
        y0_grad, args_grad, t_grad, parameter_grads = _differentiate(value, (*given, parameters))
    return Gradient(value.detach(), y0_grad, parameter_grads, args_grad, t_grad, solution)


def as_inputs(tree: Any) -> Any:
    """`tree` with each floating-point tensor replaced by a new leaf that requires grad."""

    def as_input(x: Tensor) -> Tensor:
        if not (x.is_floating_point() or x.is_complex()):
            return x
        return (x.clone() if x.is_inference() else x.detach()).requires_grad_()

    return map_tensors(as_input, tree)


def _named_parameters(
    f: Any, closure: ClosureSnapshot, used: tuple[Tensor, ...], given: list[Any]
) -> dict[str, Tensor]:
    named: dict[str, Tensor] = (
        {k: x for k, x in f.named_parameters() if x.requires_grad} if isinstance(f, nn.Module) else {}
    )
    taken = {id(x) for x in (*tensors_in(given), *named.values())}
    names = closure.tensor_names()
    for index, tensor in enumerate(used):
        if id(tensor) not in taken:
            name = names.get(id(tensor), f"tensor{index}")
            named[f"{name}#{index}" if name in named else name] = tensor
    return named


def _differentiate(value: Tensor, tree: Any) -> Any:
    leaves, structure = tree_flatten(tree)
    wanted = [isinstance(x, Tensor) and x.requires_grad for x in leaves]
    inputs = [x for x, want in zip(leaves, wanted, strict=True) if want]
    if not value.requires_grad:
        raise ValueError("the loss does not depend on ys through autograd. Does it detach, or make a new tensor?")
    # A computed parameter's history belongs to the caller, who may still need it.
    retain = not all(x.is_leaf for x in inputs)
    grads = iter(torch.autograd.grad(value, inputs, retain_graph=retain, materialize_grads=True))
    return tree_unflatten([next(grads) if want else None for want in wanted], structure)
