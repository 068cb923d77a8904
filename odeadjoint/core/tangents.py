"""Jacobian-vector products along the entries of chosen tensors, as transposes of vector-Jacobian products.

Reverse mode reaches the tensors that a function closes over, which forward mode does not.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeadjoint.core import torch_private as private
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.host import fixed_noise
from odeadjoint.core.isolation import isolated

Product = Callable[[Sequence[Tensor | None]], list[Tensor]]  # from the inputs' tangents to those of the outputs


def linearized(outputs: Sequence[Tensor], inputs: Sequence[Tensor], create_graph: bool = False) -> Product:
    """Return the Jacobian-vector product of `outputs`. A tangent of None stands for zeros."""
    tracked = [x for x in outputs if x.requires_grad]
    seeds = [torch.zeros_like(x).requires_grad_() for x in tracked]
    pulled = private.vector_jacobian([*zip(tracked, seeds, strict=True)], inputs, True, create_graph=True)

    def product(tangents: Sequence[Tensor | None]) -> list[Tensor]:
        pairs = zip(pulled, tangents, strict=True)
        used = [(x, v) for x, v in pairs if x is not None and v is not None and x.requires_grad]
        found = iter(private.vector_jacobian(used, seeds, True, create_graph))
        pushed = [next(found) if x.requires_grad else None for x in outputs]
        return [torch.zeros_like(x) if v is None else v for x, v in zip(outputs, pushed, strict=True)]

    return product


def has_transpose(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Return whether `linearized` is right. It misses a backward pass that autograd cannot differentiate."""
    tracked = [x for x in outputs if x.requires_grad]
    seeds, tangents = ([fixed_noise(x.real).to(x.dtype) for x in part] for part in (tracked, inputs))
    pulled = private.vector_jacobian([*zip(tracked, seeds, strict=True)], inputs, True)
    sides = zip(linearized(tracked, inputs)(tangents), seeds, strict=True), zip(pulled, tangents, strict=True)
    left, right = ([(a * b.conj()).real.flatten().cpu() for a, b in side if a is not None] for side in sides)
    terms = torch.cat([*left, *(-x for x in right), torch.zeros(1, dtype=torch.float32)]).nan_to_num(0, 0, 0)
    eps = max((torch.finfo(x.dtype).eps for x in tracked), default=0.0)
    return bool(terms.sum().abs() <= eps**0.5 * terms.norm())


class Directions:
    """One direction for each entry of the tensors `wrt`.

    Each is as long as its entry, and at least of length one, so that the state's tolerances suit its sensitivities.
    """

    def __init__(self, wrt: Sequence[Tensor], like: Tensor) -> None:
        self.wrt, self._sizes = list(wrt), [x.numel() for x in wrt]
        entries = [x.detach().flatten().to(like) for x in wrt]
        self.lengths = (torch.cat(entries) if len(entries) > 1 else entries[0]).abs().nan_to_num(0, 1).clamp(min=1)
        parts = torch.diag(self.lengths).split_with_sizes(self._sizes, dim=1)
        self._basis = [v.reshape(-1, *x.shape).to(x) for x, v in zip(wrt, parts, strict=True)]
        # One that is computed from another also moves with that, as autograd has it.
        self._known = {id(x): (x, v) for x, v in zip(wrt, self._basis, strict=True) if x.is_leaf}

    def __len__(self) -> int:
        return sum(self._sizes)

    def of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the tangents of tensors computed before the solve, each with the directions as its dimension 0."""
        if new := list({id(x): x for x in tensors if id(x) not in self._known}.values()):
            # To a trace they are data, so it holds however those tensors were computed.
            with private.modes_set_aside(), isolated([x for x in self.wrt if x.is_leaf]), torch.enable_grad():
                product = linearized(new, self.wrt)
                found = [product(direction) for direction in zip(*self._basis, strict=True)]
                stacks = [torch.stack(parts).detach() for parts in zip(*found, strict=True)]
            self._known.update({id(x): (x, stack) for x, stack in zip(new, stacks, strict=True)})
        return [self._known[id(x)][1] for x in tensors]

    def split(self, sensitivities: Tensor) -> list[Tensor]:
        """Return the derivatives for each of `wrt`, from those along the directions, which come last."""
        parts = (sensitivities / self.lengths).to(sensitivities.dtype).split_with_sizes(self._sizes, dim=-1)
        return [part.reshape((*part.shape[:-1], *x.shape)) for part, x in zip(parts, self.wrt, strict=True)]


class ComputedTensors(TorchFunctionMode):
    """Notes the tensors that PyTorch's functions are given, and whose autograd history is older than this mode."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}
        self.first_node = private.next_node_number()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        with private.function_modes_suspended():
            for x in tensors_in((*args, *kwargs.values()) if kwargs else args):
                if x.grad_fn and not self.first_node <= private.node_number(x.grad_fn) < private.next_node_number():
                    self.found[id(x)] = x
        return func(*args, **(kwargs or {}))
