"""The tolerances of an exported solve, which follow the sizes and the scale of each state that it is given."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.exporting.field import ExportedField
from odeadjoint.api.exporting.shapes import dynamic_sizes
from odeadjoint.api.exporting.times import Times
from odeadjoint.api.request import Request
from odeadjoint.core.host import fixed_noise
from odeadjoint.core.layout import Layout, Leaf
from odeadjoint.core.tolerances import Tolerances, default_atol, make_tolerances
from odeadjoint.core.torch_private import export_suspended
from odeadjoint.solvers.segment import SegmentBounds

_SMALL = 1e-2  # the size of a component below which the default `atol` shrinks with it
_UNCONTROLLED = 1e-4  # the size, in its unit, below which the default `atol` hardly controls a component


class ExportedTolerances:
    """Tolerances like the state matrix `y0`. *Units* are factors on the default `atol`, as in `api/scale.py`.

    Attributes:
        has_units: Whether the tolerances follow the scale of the state.
    """

    def __init__(self, request: Request, field: ExportedField, static: Layout, y0: Tensor, times: Times) -> None:
        layout, function = field.function.layout, copy.copy(field.function)
        function.layout = static
        with export_suspended():
            like = torch.empty(0, dtype=y0.dtype, device=y0.device)
            given, tightest = make_tolerances(request.rtol, request.atol, function, like, np.ones(1))
        self._rtol, self._atol = (_spread(x, static, layout, y0) for x in given)
        self._field, self._y0, self._times, self._default = field, y0, times, default_atol(function, tightest)
        self.has_units = request.atol is None and not request.forward.is_fixed

    def in_units(self, units: Tensor | float = 1.0) -> Tolerances:
        smallest = self._times.spans.clamp(min=1.0) * torch.finfo(self._y0.dtype).tiny  # as `smallest_atol`
        return Tolerances(self._rtol, torch.maximum(self._atol * units, smallest))

    def first_units(self) -> Tensor:
        """Return the units that the first state and slope suggest."""
        first = SegmentBounds(*self._times.segments[0].unbind())
        slope, floors = self._slope_and_floors(first, first.start, self._y0)
        sizes = torch.maximum(self._y0.abs(), slope.abs() * self._times.spans)
        units = torch.maximum(sizes, floors)
        return units.where((sizes > 0) & (units < _SMALL), 1.0)

    def smaller_units(self, units: Tensor, values: Tensor) -> Tensor:
        """Return `units`, but smaller for the components that a solve with these outputs has left uncontrolled."""
        last, sizes = SegmentBounds(*self._times.segments[-1].unbind()), values.abs().amax(dim=0)
        wanted = torch.maximum(sizes, self._slope_and_floors(last, last.end, values[-1])[1])
        return wanted.where((sizes > 0) & (wanted < _UNCONTROLLED * units), units)

    def _slope_and_floors(self, segment: SegmentBounds, local: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """No step resolves a component below its floor, which is what rounding in `f` adds up to."""
        field, spans = self._field, self._times.spans
        t = segment.field_time(local, torch.zeros_like(spans))
        slope, nudged = field(t, y), field(t, y * (1 + 4 * field.function.eps * fixed_noise(y)))
        return slope, (nudged - slope).abs() * spans / (10 * self._default)


def _spread(tolerance: Tensor, static: Layout, layout: Layout, y0: Tensor) -> Tensor:
    """A tolerance for the `static` layout, repeated along the dynamic sizes and weighted for them."""

    def spread(block: Tensor, small: Leaf, leaf: Leaf) -> Tensor:
        parts = 2 if leaf.dtype.is_complex else 1
        copies = y0.new_ones(math.prod(dynamic_sizes(leaf.shape[layout.per_sample :]))).sum()
        repeated = block.reshape(*small.shape, parts).expand(*leaf.shape, parts)
        return (repeated * copies.sqrt()).reshape(layout.rows, leaf.width)

    blocks = tolerance.expand(static.rows, static.width).split([x.width for x in static.leaves], dim=1)
    return torch.cat(list(map(spread, blocks, static.leaves, layout.leaves)), dim=1)
