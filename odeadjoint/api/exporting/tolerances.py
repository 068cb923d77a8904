"""The tolerances of an exported solve, which follow the sizes and the scale of each state that it is given."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.exporting.field import ExportedField
from odeadjoint.api.exporting.shapes import dynamic_sizes
from odeadjoint.api.request import Request
from odeadjoint.core.layout import Layout, Leaf
from odeadjoint.core.tolerances import Tolerances, make_tolerances
from odeadjoint.core.torch_private import export_suspended
from odeadjoint.solvers.segment import SegmentBounds

_SMALL = 1e-2  # the size of a tensor below which the default `atol` shrinks with it


def exported_tolerances(
    request: Request, field: ExportedField, static: Layout, y0: Tensor, first: SegmentBounds, spans: Tensor
) -> Tolerances:
    """Tolerances like the state matrix `y0`. `first` is the first segment, and `spans` has shape (rows, 1)."""
    layout, function = field.function.layout, copy.copy(field.function)
    function.layout = static
    with export_suspended():
        given = make_tolerances(
            request.rtol, request.atol, function, torch.empty(0, dtype=y0.dtype, device=y0.device), np.ones(1)
        )[0]
    rtol, atol = (_spread(x, static, layout, y0) for x in given)
    if request.atol is None and not request.forward.is_fixed:
        change = field(first.field_time(first.start, torch.zeros_like(spans)), y0) * spans
        atol = atol * _units(torch.maximum(y0.abs(), change.abs()), layout)
    return Tolerances(rtol, torch.maximum(atol, spans * torch.finfo(y0.dtype).tiny))  # as `smallest_atol` does


def _spread(tolerance: Tensor, static: Layout, layout: Layout, y0: Tensor) -> Tensor:
    """A tolerance for the `static` layout, repeated along the dynamic sizes and weighted for them."""

    def spread(block: Tensor, small: Leaf, leaf: Leaf) -> Tensor:
        parts = 2 if leaf.dtype.is_complex else 1
        copies = y0.new_ones(math.prod(dynamic_sizes(leaf.shape[layout.per_sample :]))).sum()
        repeated = block.reshape(*small.shape, parts).expand(*leaf.shape, parts)
        return (repeated * copies.sqrt()).reshape(layout.rows, leaf.width)

    blocks = tolerance.expand(static.rows, static.width).split([x.width for x in static.leaves], dim=1)
    return torch.cat(list(map(spread, blocks, static.leaves, layout.leaves)), dim=1)


def _units(sizes: Tensor, layout: Layout) -> Tensor:
    """Factors on the default `atol`, from the largest of `sizes` in each tensor of the state."""
    blocks = sizes.split([leaf.width for leaf in layout.leaves], dim=1)
    largest = torch.cat([x.amax(dim=1, keepdim=True).expand_as(x) for x in blocks if x.shape[1]], dim=1)
    return largest.where((largest > 0) & (largest < _SMALL), 1.0)
