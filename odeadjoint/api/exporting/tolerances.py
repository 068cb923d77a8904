"""The tolerances of an exported solve, which follow the sizes and the scale of each state that it is given."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.exporting.field import ExportedField
from odeadjoint.api.exporting.shapes import dynamic_sizes
from odeadjoint.api.request import Request
from odeadjoint.core.host import fixed_noise
from odeadjoint.core.layout import Layout, Leaf
from odeadjoint.core.tolerances import Tolerances, default_atol, make_tolerances
from odeadjoint.core.torch_private import export_suspended
from odeadjoint.solvers.segment import SegmentBounds

_SMALL = 1e-2  # the size of a component below which the default `atol` shrinks with it


def exported_tolerances(
    request: Request, field: ExportedField, static: Layout, y0: Tensor, first: SegmentBounds, spans: Tensor
) -> Tolerances:
    """Tolerances like the state matrix `y0`. `first` is the first segment, and `spans` has shape (rows, 1)."""
    layout, function = field.function.layout, copy.copy(field.function)
    function.layout = static
    with export_suspended():
        like = torch.empty(0, dtype=y0.dtype, device=y0.device)
        given, tightest = make_tolerances(request.rtol, request.atol, function, like, np.ones(1))
    rtol, atol = (_spread(x, static, layout, y0) for x in given)
    if request.atol is None and not request.forward.is_fixed:
        start = first.field_time(first.start, torch.zeros_like(spans))
        atol = atol * _units(field, start, y0, spans, default_atol(function, tightest))
    return Tolerances(rtol, torch.maximum(atol, spans.clamp(min=1.0) * torch.finfo(y0.dtype).tiny))  # `smallest_atol`


def _spread(tolerance: Tensor, static: Layout, layout: Layout, y0: Tensor) -> Tensor:
    """A tolerance for the `static` layout, repeated along the dynamic sizes and weighted for them."""

    def spread(block: Tensor, small: Leaf, leaf: Leaf) -> Tensor:
        parts = 2 if leaf.dtype.is_complex else 1
        copies = y0.new_ones(math.prod(dynamic_sizes(leaf.shape[layout.per_sample :]))).sum()
        repeated = block.reshape(*small.shape, parts).expand(*leaf.shape, parts)
        return (repeated * copies.sqrt()).reshape(layout.rows, leaf.width)

    blocks = tolerance.expand(static.rows, static.width).split([x.width for x in static.leaves], dim=1)
    return torch.cat(list(map(spread, blocks, static.leaves, layout.leaves)), dim=1)


def _units(field: ExportedField, t: Tensor, y0: Tensor, spans: Tensor, atol: float) -> Tensor:
    """Factors on the default `atol`. `api/scale.py` takes them from a first solve, and this from the first slope."""
    slope, nudged = field(t, y0), field(t, y0 * (1 + 4 * field.function.eps * fixed_noise(y0)))
    sizes = torch.maximum(y0.abs(), slope.abs() * spans)
    blocks = sizes.split([leaf.width for leaf in field.function.layout.leaves], dim=1)
    largest = torch.cat([x.amax(dim=1, keepdim=True).expand_as(x) for x in blocks if x.shape[1]], dim=1)
    sizes = sizes.where(sizes > 0, largest)
    floors = (nudged - slope).abs() * spans / (10 * atol)  # no step resolves what rounding in `f` adds up to
    units = torch.maximum(sizes, floors)
    return units.where((sizes > 0) & (units < _SMALL), 1.0)
