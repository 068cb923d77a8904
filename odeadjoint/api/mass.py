"""The argument `mass`: its checks, the linear map that it stands for, and the request that solves with it."""

import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from odeadjoint.core.layout import Layout, Leaf
from odeadjoint.solvers.methods import STIFF_METHOD

if TYPE_CHECKING:
    from odeadjoint.api.request import Request


def read_mass(mass: Any) -> Any:
    """Return `mass` if it is None, a matrix or a number, or a tuple, list or dict of matrices and numbers."""
    if mass is not None:
        _check_kinds(mass)
    return mass


def mass_function(mass: Any, layout: Layout) -> Callable[..., Any]:
    """Return the map `(t, y, *args) -> M y` for states of this `layout`, after checking that `mass` fits them."""
    blocks = layout.split(mass, "mass")
    for leaf, block in zip(layout.leaves, blocks, strict=True):
        _check_block(block, leaf, layout)

    def times_mass(t: Tensor, y: Any, *args: Any) -> Any:
        return layout.assemble([_times(*pair) for pair in zip(blocks, layout.split(y, "y"), strict=True)])

    return times_mass


def with_mass(request: "Request") -> "Request":
    """Return the request with the stepper for `M y' = f`, or raise if it asks for something that this lacks."""
    if not request.forward.scheme.stepper.is_stiff:
        raise ValueError(f'mass needs an implicit method. Pass method="{STIFF_METHOD}".')
    raise NotImplementedError("no method takes a mass matrix yet")


def _times(block: Any, y: Tensor) -> Tensor:
    """The product avoids `matmul`, which TF32 and autocast would silently cut to three digits."""
    is_matrix = isinstance(block, Tensor) and block.ndim > 0
    return (block * y.unsqueeze(-2)).sum(dim=-1) if is_matrix else block * y


def _check_kinds(mass: Any) -> None:
    if isinstance(mass, Mapping | tuple | list):
        for part in mass.values() if isinstance(mass, Mapping) else mass:
            _check_kinds(part)
    elif not isinstance(mass, Tensor | numbers.Real):
        hint = "It is constant, so it cannot be a function." if callable(mass) else "Use torch.as_tensor."
        raise TypeError(f"mass must be a tensor, or one for each tensor of y0, not a {type(mass).__name__}. {hint}")


def _check_block(block: Any, leaf: Leaf, layout: Layout) -> None:
    name, state = f"mass{leaf.path}", f"y0{leaf.path}"
    if isinstance(block, numbers.Real):
        return
    if not isinstance(block, Tensor):
        raise TypeError(f"{name} must be a tensor, as {state} is, not a {type(block).__name__}. Use torch.as_tensor.")
    if block.dtype not in (leaf.dtype, leaf.dtype.to_real()):
        raise TypeError(f"{name} is {block.dtype}, but {state} is {leaf.dtype}. Give them the same dtype.")
    if block.device != layout.device:
        raise ValueError(f"{name} is on {block.device}, but {state} is on {layout.device}")
    if block.ndim and not _fits(tuple(block.shape), tuple(leaf.shape), layout.per_sample):
        raise ValueError(
            f"{name} has shape {tuple(block.shape)}, but {state} has shape {tuple(leaf.shape)}. It must be (n, n) for "
            "a state whose last dimension is n, or (B, n, n) for a batch (B, n). For a diagonal, use torch.diag."
        )


def _fits(matrix: tuple[int, ...], state: tuple[int, ...], per_sample: bool) -> bool:
    """Return whether the matrix acts on the state's last dimension, which must not be that of the samples."""
    if not (2 <= len(matrix) <= len(state) + 1 and len(state) > per_sample and matrix[-2:] == state[-1:] * 2):
        return False
    return all(own in (1, size) for own, size in zip(reversed(matrix[:-2]), reversed(state[:-1]), strict=False))
