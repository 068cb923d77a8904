"""Error tolerances, converted once on the host to the state's dtype."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.flat_function import FlatFunction
from odeadjoint.core.host import Array, constant, read_numbers, upload
from odeadjoint.core.layout import Layout, Leaf


class Precision(NamedTuple):
    rtol: float
    atol: float
    smallest_rtol: float  # below this, rounding errors dominate and more steps gain nothing


PRECISION = {
    torch.float64: Precision(1e-8, 1e-10, 2e-16),
    torch.float32: Precision(1e-5, 1e-7, 1e-7),
    torch.float16: Precision(1e-3, 1e-4, 1e-4),
    torch.bfloat16: Precision(1e-3, 1e-3, 1e-3),
}


class Tolerances(NamedTuple):
    """Tolerances that broadcast against the state matrix.

    Each is multiplied by the square root of its leaf's width. A plain sum of squared error ratios
    is then the sum of the leaves' mean squares, so a large leaf cannot hide the error of a small one.
    """

    rtol: Tensor
    atol: Tensor


def smallest_atol(dtype: torch.dtype, span: Array) -> float:
    """A floor that keeps 0 / 0 out of the error norm, and any step within `span` finite when divided by it."""
    return torch.finfo(dtype).tiny * float(span.max(initial=1.0))


def make_tolerances(
    rtol: Any, atol: Any, function: FlatFunction, like: Tensor, span: Array
) -> tuple[Tolerances, float]:
    """The tolerances for the state matrix `like`, and the tightest relative one."""
    layout, blocks, tightest, floor = function.layout, [], 1.0, smallest_atol(like.dtype, span)
    for leaf, *given in zip(
        layout.leaves, _per_leaf(rtol, layout, "rtol"), _per_leaf(atol, layout, "atol"), strict=True
    ):
        dtype = _computing_dtype(leaf, function, is_default=given[0] is None)
        resolve = _resolve_numbers if all(isinstance(x, float | None) for x in given) else _resolve
        weighted, leaf_rtol, warning = resolve(given[0], given[1], leaf, dtype, like.dtype)
        if warning:
            warn_accuracy(warning, "tolerance")
        tightest = min(tightest, leaf_rtol)
        if len(layout.leaves) == 1 and weighted.ndim == 1:
            relative, absolute = weighted.tolist()
            return Tolerances(constant(((relative,),), like), constant(((max(absolute, floor),),), like)), tightest
        blocks.append(upload(np.stack([weighted[0], np.maximum(weighted[1], floor)]), like))
    spread = [_spread(block, leaf, layout.rows) for block, leaf in zip(blocks, layout.leaves, strict=True)]
    return Tolerances(*torch.cat(spread, dim=2)), tightest


def default_atol(function: FlatFunction, rtol: float) -> float:
    """The tightest that any leaf gets."""
    precisions = [PRECISION[_computing_dtype(leaf, function, is_default=True)] for leaf in function.layout.leaves]
    return min(x.atol * min(rtol / x.rtol, 1) for x in precisions)


def _computing_dtype(leaf: Leaf, function: FlatFunction, is_default: bool) -> torch.dtype:
    """Half precision within `f` sets the default `rtol`, but overrules no other."""
    dtype = leaf.dtype.to_real()
    if function.autocast and dtype == torch.float32:
        return function.autocast
    return function.inner_dtype if is_default and function.inner_dtype and dtype.itemsize > 2 else dtype


def _per_leaf(value: Any, layout: Layout, name: str) -> list[Any]:
    structured = layout.leaves[0].path != ""
    if structured and isinstance(value, tuple | list | Mapping):
        return layout.split(value, name)
    return [value] * len(layout.leaves)


def _resolve(rtol: Any, atol: Any, leaf: Leaf, dtype: torch.dtype, working: torch.dtype) -> tuple[Array, float, str]:
    """One leaf's weighted rtol and atol, stacked, its tightest rtol, and any warning. `f` computes in `dtype`."""
    precision = PRECISION[dtype]
    relative = _read(precision.rtol if rtol is None else rtol, "rtol", leaf)
    if atol is None:
        # The default follows a tighter rtol, which it would otherwise overrule.
        tighter = np.maximum(relative, precision.smallest_rtol) / precision.rtol
        atol = precision.atol * np.where(relative > 0, np.minimum(tighter, 1), 1)
    absolute = _read(atol, "atol", leaf)
    if ((relative == 0) & (absolute == 0)).any():
        raise ValueError("rtol and atol cannot both be zero")
    warning = ""
    if ((relative > 0) & (relative < 0.99 * precision.smallest_rtol)).any():
        warning = (
            f"rtol={relative[relative > 0].min():g} is beyond {dtype}, so {precision.smallest_rtol:g} is used. "
            "Raise rtol, or solve in a wider dtype."
        )
    relative = np.maximum(relative, precision.smallest_rtol)
    shape = leaf.shape if relative.ndim or absolute.ndim else ()
    pair = np.stack([np.broadcast_to(relative, shape), np.broadcast_to(absolute, shape)])
    weighted = np.minimum(pair * max(leaf.width, 1) ** 0.5, torch.finfo(working).max)
    return weighted, float(relative.min(initial=1.0)), warning


_resolve_numbers = functools.lru_cache(maxsize=256)(_resolve)


def _read(value: Any, name: str, leaf: Leaf) -> Array:
    array = read_numbers(value, name).astype(np.float64)
    if not (array >= 0).all():
        raise ValueError(f"{name} must be zero or positive, not {array[~(array >= 0)][0]}")
    if array.size == 1:
        return array.reshape(())
    try:
        return np.broadcast_to(array, leaf.shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to y0{leaf.path}'s shape {tuple(leaf.shape)}"
        ) from None


def _spread(pair: Tensor, leaf: Leaf, rows: int) -> Tensor:
    if pair.ndim == 1:
        return pair.view(2, 1, 1).expand(2, rows, leaf.width)
    if leaf.dtype.is_complex:
        pair = torch.stack([pair, pair], dim=-1)
    return pair.reshape(2, rows, leaf.width)
