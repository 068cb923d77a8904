"""The times of an exported solve. Numbers are worked out during the export, and tensors in each run."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.request import Request
from odeadjoint.core.device_times import stop_table, time_tables
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.host import read_numbers, upload
from odeadjoint.core.layout import Layout
from odeadjoint.core.timeline import Segment, TimeTables, check_shape, make_timeline, read_stops


class Times(NamedTuple):
    """A timeline with one column for each row of the state."""

    given: Tensor  # as `Solution.ts`
    segments: Tensor  # (segments, entries of `SegmentBounds`, rows, 1)
    outputs: Tensor  # (times, 2, rows, 1): local times as sums of two floats
    spans: Tensor  # (rows, 1)
    is_valid: Tensor  # (rows, 1)
    step_times: Tensor | None  # local times at which steps must end, in any order


_Tables = tuple[TimeTables, Tensor, Tensor | None]  # followed by `is_valid` and `step_times`


def exported_times(request: Request, layout: Layout, y0: Tensor) -> Times:
    """The times for the state matrix `y0`."""
    stepping, t = request.forward, _as_tensor(request.t, y0)
    has_tensors = tensors_in([request.t, request.stops, stepping.step_times])
    tables, is_valid, step_times = _in_each_run(request, t, layout, y0) if has_tensors else _now(request, layout, y0)
    segments, outputs, spans, is_valid = (x.expand(*x.shape[:-1], layout.rows)[..., None] for x in (*tables, is_valid))
    whole = spans.where(spans > 0, 1.0) * (2 if stepping.is_fixed else 1)  # as in `Stepping.limits`
    longest = whole.clamp(max=min(stepping.longest_step, torch.finfo(y0.dtype).max))
    segments = torch.cat([segments, longest.expand_as(segments[:, :1])], dim=1)
    return Times(t, segments, outputs, spans, is_valid, step_times)


def _now(request: Request, layout: Layout, y0: Tensor) -> _Tables:
    columns, step_times = copy.copy(layout), request.forward.step_times
    columns.rows = int(layout.rows) if 2 in (np.ndim(request.t), np.ndim(request.stops)) else 1
    timeline = make_timeline(request.t, request.stops, columns)
    tables = TimeTables(*(upload(x.astype(float), y0) for x in timeline.table_arrays()))
    local = None if step_times is None else upload(timeline.step_times(step_times), y0)
    return tables, y0.new_ones(1, dtype=torch.bool), local


def _in_each_run(request: Request, t: Tensor, layout: Layout, y0: Tensor) -> _Tables:
    check_shape(t.shape, "t", layout, may_be_empty=False)
    t = t.detach().to(y0.device)
    segments, outputs, spans, is_valid = time_tables(None, t, _stop_table(request.stops, layout, y0))
    if (step_times := request.forward.step_times) is None:
        return TimeTables(segments, outputs, spans), is_valid, None
    first: Any = Segment(*segments[0].unbind())  # type: ignore[arg-type]
    elapsed = _as_tensor(step_times, y0).detach().to(y0.device) - t[:1].where(first.origin != 0, 0)
    return TimeTables(segments, outputs, spans), is_valid, first.direction * elapsed.to(y0.dtype)


def _as_tensor(times: Any, like: Tensor) -> Tensor:
    if isinstance(times, Tensor):
        return times
    if tensors_in([times]):
        return torch.stack([_as_tensor(x, like).to(like) for x in times])
    numbers = read_numbers(times, "t").astype(float)
    return upload(numbers, like).reshape(numbers.shape)


def _stop_table(stops: Any, layout: Layout, like: Tensor) -> Tensor:
    """As `stop_table`, also for stops whose values are not known yet."""
    if not tensors_in([stops]):
        numbers, stop_eps = read_stops(stops, layout)
        check_shape(numbers.shape, "stops", layout)
        # An empty constant cannot be saved.
        return stop_table(numbers, like, stop_eps) if numbers.size else like.new_zeros(4, 0, 1)
    stops = torch.atleast_1d(_as_tensor(stops, like)).detach().to(like.device)
    check_shape(stops.shape, "stops", layout)
    dtypes = [layout.time_dtype, *[stops.dtype] * stops.is_floating_point()]
    stops = (stops if stops.ndim == 2 else stops[:, None]).sort(dim=0).values
    rounded = stops.to(like.dtype)
    gaps = (rounded.abs() * max(torch.finfo(x).eps for x in dtypes)).clamp(min=torch.finfo(like.dtype).tiny)
    return torch.stack([rounded, (stops - rounded).to(like.dtype), rounded - gaps, rounded + gaps])
