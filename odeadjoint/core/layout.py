"""The mapping between a user's state and the matrix that the solver works on.

The solver sees one real matrix of shape (rows, width). Each row has its own clock, so a solve
with shared steps has a single row and a per-sample solve has one for each sample.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.errors import a_type
from odeadjoint.core.limits import check_depth


class Leaf(NamedTuple):
    """One tensor of the state."""

    path: str
    shape: torch.Size
    dtype: torch.dtype
    width: int


class Layout:
    """Flattens and rebuilds a tensor, or nested tuples, lists and dicts of tensors."""

    def __init__(self, y0: Any, per_sample: bool) -> None:
        named = list(_named_leaves(y0, y0, "", "y0"))
        _check_initial_state(named, per_sample)
        tensors = [tensor for _, tensor in named]
        self.per_sample = per_sample
        self.rows = len(tensors[0]) if per_sample else 1
        self.device = tensors[0].device
        # Half precision is too coarse for times and sums, so it is worked in float32.
        reals = {x.dtype.to_real() for x in tensors}
        self.dtype = torch.float64 if torch.float64 in reals else torch.float32
        self.time_dtype = reals.pop() if len(reals) == 1 else self.dtype  # as `f` sees it
        self.leaves = [
            Leaf(path, x.shape, x.dtype, math.prod(x.shape[per_sample:]) * (2 if x.is_complex() else 1))
            for path, x in named
        ]
        self.width = sum(leaf.width for leaf in self.leaves)
        # The usual state has a shortcut, because each evaluation converts it four times.
        self._is_plain = len(tensors) == 1 and tensors[0].dtype == self.dtype and tensors[0].ndim > 0
        self._structure = _rebuild(y0, iter([None] * len(named)))

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for states that are alike in all but their values."""
        return self.device, tuple(self.leaves), repr(self._structure)

    def time_of(self, t: Tensor) -> Tensor:
        """Times of shape (rows, 1) as the user's functions get them. A wider row, from a `Drive`, stays as it is."""
        if t.ndim == 2 and t.shape[1] > 1:
            return t
        time = t.reshape(self.rows) if self.per_sample else t.reshape(()) if t.ndim else t
        return time if time.dtype == self.time_dtype else time.to(self.time_dtype)

    def by_row(self, column: Tensor, leaf: Tensor) -> Tensor:
        """A column of shape (rows, 1), in a shape that broadcasts to a `leaf` of the state."""
        return column.reshape((self.rows, *[1] * (leaf.ndim - 1)) if self.per_sample else ())

    def split(self, tree: Any, name: str) -> list[Any]:
        """The leaves of `tree`, which must be nested as the state is."""
        if self._structure is None:
            return [tree]
        return [leaf for _, leaf in _named_leaves(self._structure, tree, "", name)]

    def assemble(self, leaves: Sequence[Any]) -> Any:
        """The inverse of `split`."""
        return leaves[0] if self._structure is None else _rebuild(self._structure, iter(leaves))

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """The leaves as one contiguous (rows, width) matrix."""
        if self._is_plain and tensors[0].dtype == self.dtype:
            return _reshaped(tensors[0], (self.rows, self.leaves[0].width))
        blocks = []
        for leaf, tensor in zip(self.leaves, tensors, strict=True):
            if leaf.dtype.is_complex:
                tensor = tensor.to(leaf.dtype).resolve_conj()
                # The derivative of a view fails on a gradient that starts at an odd place in the matrix.
                tensor = (
                    torch.view_as_real(tensor) if len(tensors) == 1 else torch.stack([tensor.real, tensor.imag], -1)
                )
            block = tensor.reshape(self.rows, leaf.width)
            blocks.append(block if block.dtype == self.dtype else block.to(self.dtype))
        return blocks[0].contiguous() if len(blocks) == 1 else torch.cat(blocks, dim=1)

    def unflatten(self, matrix: Tensor) -> Any:
        """The state held in `matrix`, of shape (..., rows, width). Leading dimensions are kept."""
        return self.assemble(self.leaves_of(matrix))

    def leaves_of(self, matrix: Tensor) -> list[Tensor]:
        """The inverse of `flatten`."""
        leading = matrix.shape[:-2]
        if self._is_plain and matrix.dtype == self.dtype:
            return [_reshaped(matrix, leading + self.leaves[0].shape)]
        blocks = [matrix] if len(self.leaves) == 1 else matrix.split([leaf.width for leaf in self.leaves], dim=-1)
        tensors = []
        for leaf, block in zip(self.leaves, blocks, strict=True):
            if leaf.dtype.is_complex:
                block = torch.complex(block[..., 0::2], block[..., 1::2])
            tensor = block.reshape((*leading, *leaf.shape))
            # The tensor is contiguous so that `f` may call `view` on it.
            tensors.append((tensor if tensor.dtype == leaf.dtype else tensor.to(leaf.dtype)).contiguous())
        return tensors


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return (x if x.shape == shape else x.reshape(*shape)).contiguous()


def _named_leaves(structure: Any, tree: Any, path: str, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    check_depth(depth, name)
    if isinstance(structure, Mapping):
        if not isinstance(tree, Mapping) or set(tree) != set(structure):
            raise TypeError(f"{name}{path} is {_describe(tree)}, but y0{path} is {_describe(structure)}")
        for key in structure:
            yield from _named_leaves(structure[key], tree[key], f"{path}[{key!r}]", name, depth + 1)
    elif isinstance(structure, tuple | list):
        if not isinstance(tree, tuple | list) or len(tree) != len(structure):
            raise TypeError(f"{name}{path} is {_describe(tree)}, but y0{path} is {_describe(structure)}")
        for index, part in enumerate(structure):
            yield from _named_leaves(part, tree[index], f"{path}[{index}]", name, depth + 1)
    else:
        yield path, tree


def _describe(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return f"a dict with keys {list(tree)}"
    if isinstance(tree, tuple | list):
        return f"{a_type(tree)} of {len(tree)}"
    return "None" if tree is None else a_type(tree)


def _rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, dict):
        mapping = structure.copy()
        mapping.update({key: _rebuild(part, leaves) for key, part in structure.items()})
        return mapping
    if isinstance(structure, Mapping):
        return _rebuild(dict(structure), leaves)
    if isinstance(structure, tuple | list):
        parts = [_rebuild(part, leaves) for part in structure]
        return type(structure)(*parts) if hasattr(structure, "_fields") else type(structure)(parts)
    return next(leaves)


def _check_initial_state(named: list[tuple[str, Any]], per_sample: bool) -> None:
    if not named:
        raise ValueError("y0 holds no tensor")
    first_path, first = named[0]
    for path, leaf in named:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"y0{path} must be a tensor, not {_describe(leaf)}. Use torch.as_tensor.")
        if not (leaf.is_floating_point() or leaf.is_complex()):
            raise TypeError(f"y0{path} must be floating point or complex, not {leaf.dtype}. Use .float().")
        if leaf.layout != torch.strided:
            raise TypeError(f"y0{path} must be a dense tensor, not {leaf.layout}. Use .to_dense().")
        if leaf.device != first.device:
            raise ValueError(f"y0{path} is on {leaf.device}, but y0{first_path} is on {first.device}")
        if per_sample and (leaf.ndim == 0 or len(leaf) != len(first)):
            raise ValueError(
                "per_sample=True needs the same batch dimension 0 in every tensor of y0, "
                f"but the shapes are {[tuple(x.shape) for _, x in named if isinstance(x, Tensor)]}"
            )
