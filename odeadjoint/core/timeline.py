"""The host's view of time: output times, stops, and the segments between them.

The solver's clock counts *local* time, `direction * (t - origin)`, which always increases. The
origin is subtracted here, before any cast, so a late start costs no precision.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.host import Array, numpy_dtype, read_grid
from odeadjoint.core.layout import Layout
from odeadjoint.core.torch_private import transforms_suspended

_LARGEST_CACHED_GRID = 2**14
_LARGEST_TIME = 1e38


class Segment(NamedTuple):
    """A stretch of local time in which `f` does not jump. Each entry has one value per row."""

    origin: Array
    direction: Array
    start: Array
    end: Array
    earliest: Array  # with `latest`, the range of absolute times at which `f` may be called
    latest: Array


class Segments:
    """A table of shape (segments, entries, rows), read one segment at a time."""

    def __init__(self, table: Array) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Segment:
        return Segment(*self._table[index])

    def __iter__(self) -> Iterator[Segment]:
        return (Segment(*entries) for entries in self._table)


class TimeTables(NamedTuple):
    """A timeline on the device. Each table has one column, or one for each row of the state."""

    segments: Tensor  # (segments, entries of a `Segment`, columns)
    outputs: Tensor  # (times, 2, columns): local times as sums of two floats
    spans: Tensor  # (columns,)


class OutputMarks(NamedTuple):
    """Where output times of shape (count, rows) lie. The states at the two ends are known without interpolation."""

    rounded: Array
    at_end: Array
    between: Array
    has_interior: bool
    first: list[tuple[int, Array | None]]  # each time at which any row is at its start, with a mask unless all are
    last: list[tuple[int, Array | None]]


class Rows(NamedTuple):
    """As much of a `Layout` as times depend on."""

    rows: int
    per_sample: bool
    dtype: torch.dtype


class Timeline:
    """Times and stops, each of shape (count, rows), for a clock of `dtype`. It never changes.

    `stop_eps` is the precision with which `f` can tell on which side of a stop it is.
    """

    is_right_continuous = False  # whether an output between two steps belongs to the later one

    def __init__(self, times: Array, stops: Array, dtype: torch.dtype, stop_eps: float) -> None:
        self._real, self._stop_eps = numpy_dtype(dtype), stop_eps
        self._single: Timeline | None = None
        self._on_devices: dict[tuple[str, torch.device], list[Tensor]] = {}
        self.direction = _direction(times)
        self._first, self._last, self._reached = times[0], times[-1], times[-1]
        self.span = self.whole_span = np.abs(self._last - self._first).astype(np.float64)
        self._origin = local_frame(self._first, self._last)[0]
        self.outputs = self._to_local(times)
        self._divide(stops)
        self.end = self.segments[-1].end  # where each row's last step ends
        start, end = self.outputs[0], self.outputs[-1]
        self._probes = self.field_times(np.array([start, 0.6 * start + 0.4 * end]))

    def probe_times(self, like: Tensor) -> Tensor:
        """The start and a time further on, as `f` sees them, of shape (2, rows, 1)."""
        (probes,) = self.columns._uploaded("probes", lambda: [self.columns._probes[:, :, None]], like)
        return probes.expand(2, len(self.span), 1).clone(memory_format=torch.contiguous_format)

    def tables(self, like: Tensor) -> TimeTables:
        """The times for kernels. Never write to them."""
        return TimeTables(*self.columns._uploaded("tables", self.table_arrays, like))

    def table_arrays(self) -> list[Array]:
        """The entries of `TimeTables`, on the host."""
        own = self.columns
        return [own._table, own.two_floats(own.outputs), own.span]

    def two_floats(self, local: Array) -> Array:
        """Times of shape (count, rows) as sums of two of the clock's floats, of shape (count, 2, rows)."""
        return np.stack([self.rounded(local), local - self.rounded(local)], axis=1)

    def _uploaded(self, name: str, arrays: Callable[[], list[Array]], like: Tensor) -> list[Tensor]:
        """Training solves on one timeline again and again. The copy is waited for, so any stream may use it."""
        if (name, like.device) not in self._on_devices:
            with transforms_suspended():  # or a transform's wrappers would be kept
                tensors = [torch.from_numpy(self.rounded(x).copy()).to(like.device) for x in arrays()]
            self._on_devices[name, like.device] = tensors
        return self._on_devices[name, like.device]

    @property
    def columns(self) -> "Timeline":
        """The same with a single row, if all rows were given the same times."""
        return self._single or self

    @property
    def longest_span(self) -> float:
        return float(self.columns.span.max(initial=0))

    @property
    def segment_counts(self) -> Array:
        """For each row, how many of its segments are not empty."""
        return (self._table[:, 3] > self._table[:, 2]).sum(axis=0)

    def repeated(self, rows: int) -> "Timeline":
        """This timeline of one row for many, at a cost that does not grow with them."""
        wide = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(wide, name, np.broadcast_to(value, (*value.shape[:-1], rows)))
        wide.segments, wide._single = Segments(wide._table), self
        return wide

    @functools.cached_property
    def right_continuous(self) -> "Timeline":
        """This timeline for a state that jumps. An output at the time of a jump, even at the start, comes after it."""
        twin = self._copy()
        twin.is_right_continuous = True
        return twin

    def _copy(self) -> "Timeline":
        twin = copy.copy(self)
        for cached in ("marks", "right_continuous"):
            vars(twin).pop(cached, None)
        return twin

    def until(self, event: Array, end: Array) -> "Timeline":
        """This timeline for rows that stop at the local times `event`, within last steps that end at `end`.

        Later outputs move back to the event, which is also a new last output.
        """
        shorter = self._copy()
        shorter._single, shorter._on_devices = None, {}
        shorter.outputs = np.concatenate([np.minimum(self.outputs, event), event[None]])
        shorter.end = self.rounded(end)
        shorter.span = np.minimum(self.span, end - self.segments[0].start.astype(np.float64))
        shorter._reached = self.absolute(event)
        return shorter

    def cut(self, end: Array) -> "Timeline":
        """This timeline with no steps beyond the local times `end`."""
        shorter = self._copy()
        shorter._single, shorter._on_devices, shorter._table = None, {}, self._table.copy()
        shorter._table[:, 2:4] = np.minimum(self._table[:, 2:4], end)
        shorter.segments, shorter.end = Segments(shorter._table), self.rounded(end)
        return shorter

    def step_times(self, times: Array) -> Array:
        """`times` as rising local times, for rows that share their interval."""
        return np.sort(self.rounded(self._to_local(times[:, None])[:, :1].ravel()))

    def locate(self, times: Array) -> Array:
        """The local times of `times`, which must lie in the interval."""
        local, first, last = self._to_local(times), self.outputs[0], self._to_local(self._last)
        slack = np.finfo(np.float32).eps * (last - first)  # the ends may have been through a cast
        outside = (local < first - slack) | (local > last + slack)
        if outside.any():
            index, row = np.argwhere(outside)[0]
            raise ValueError(
                f"time {times[index, row]} is outside the solved interval [{self._first[row]}, {self._last[row]}]"
            )
        return np.clip(local, first, last)

    def absolute(self, local: Array) -> Array:
        return self._origin + self.direction * local.astype(np.float64)

    def is_at_start(self, times: Array) -> Array:
        """For local times."""
        return self.rounded(times) <= self.segments[0].start

    @functools.cached_property
    def marks(self) -> OutputMarks:
        return self.mark(self.outputs)

    def mark(self, times: Array) -> OutputMarks:
        rounded, at_start = self.rounded(times), self.is_at_start(times) & (not self.is_right_continuous)
        at_end = (rounded >= self.segments[-1].end) & ~at_start
        between = ~(at_start | at_end)
        first, last = (
            [(i, None if edge[i].all() else edge[i]) for i in np.flatnonzero(edge.any(axis=1)).tolist()]
            for edge in (at_start, at_end)
        )
        return OutputMarks(rounded, at_end, between, bool(between.any()), first, last)

    def rounded(self, local: Array) -> Array:
        """`local` as the device's clock holds it."""
        return local.astype(self._real)

    def segment_before(self, local: Array) -> Segment:
        """For each row, the segment that contains the moment just before `local`."""
        local = self.rounded(local)
        index = ((self._table[:, 3] < local) | (self._table[:, 3] <= self._table[0, 2])).sum(axis=0)
        return Segment(*self._table[np.minimum(index, len(self._table) - 1), :, np.arange(len(local))].T)

    def field_times(self, local: Array) -> Array:
        """The times to pass to `f` for `local`, of shape (count, rows). A stop counts as not yet passed."""
        if len(self._table) == 1:
            return np.minimum(np.maximum(self.absolute(local), self._table[0, 4]), self._table[0, 5])
        segments = [self.segment_before(row) for row in local]
        return np.clip(
            self.absolute(local), [segment.earliest for segment in segments], [segment.latest for segment in segments]
        )

    def coarseness(self, eps: float, unit: float | None) -> float:
        """The rounding error of absolute times with precision `eps`, relative to the interval, or `unit` if less."""
        scale = np.where(self.span > 0, np.minimum(self.span, unit or np.inf), np.inf)
        largest = np.maximum(np.abs(self._first), np.abs(self._reached))
        return float((eps / 2 * largest / scale).max(initial=0))

    def _to_local(self, times: Array) -> Array:
        return self.direction * (times - self._origin)

    def _divide(self, stops: Array) -> None:
        """Cut the interval into segments at `stops`."""
        if not len(stops):
            entries = self._origin, self.direction, self.outputs[0], self.outputs[-1], *self._representable_interval()
            self._table = np.array([entries], dtype=self._real)
            self.segments = Segments(self._table)
            return
        stops = np.take_along_axis(stops, np.argsort(self._to_local(stops), axis=0), axis=0)
        edges = np.concatenate([self._first[None], stops, self._last[None]])
        step_times = self.rounded(np.concatenate([self.outputs[:1], self._to_local(stops), self.outputs[-1:]]))
        jumps = (step_times >= step_times[0]) & (step_times <= step_times[-1])
        jumps[0] = jumps[-1] = False
        step_times = np.clip(step_times, step_times[0], step_times[-1])
        # One representable time away from a stop, `f` is on the right side whichever way it compares.
        edges = edges.astype(self._real)
        gaps = jumps * self.direction * gap_at(edges, self._stop_eps)
        opening, closing = (edges + gaps)[:-1], (edges - gaps)[1:]
        forward = self.direction > 0
        lowest, highest = self._representable_interval()
        earliest = np.clip(np.where(forward, opening, closing), lowest, highest)
        latest = np.clip(np.where(forward, closing, opening), earliest, highest)
        columns = np.broadcast_arrays(self._origin, self.direction, step_times[:-1], step_times[1:], earliest, latest)
        table = np.stack(columns, axis=1).astype(self._real)
        used = (step_times[1:] > step_times[:-1]).any(axis=1)
        self._table = table[used] if used.any() else table[:1]
        self.segments = Segments(self._table)

    def _representable_interval(self) -> tuple[Array, Array]:
        """The interval's ends, rounded inwards so that `f` is never called outside it."""
        low, high = np.minimum(self._first, self._last), np.maximum(self._first, self._last)
        lowest, highest = low.astype(self._real), high.astype(self._real)
        lowest = np.where(lowest < low, np.nextafter(lowest, self._real(np.inf)), lowest)
        highest = np.where(highest > high, np.nextafter(highest, self._real(-np.inf)), highest)
        return np.minimum(lowest, highest), highest


def plain_tables(t: Array, dtype: torch.dtype) -> tuple[Array, float] | None:
    """The entries of `TimeTables` for sorted times without stops, flattened and joined, and the span. Or else None.

    It takes a tenth of the time of a `Timeline`, which matters where each of many short solves has times of its own.
    """
    if t.ndim != 1 or len(t) < 2 or t.dtype != np.float64:
        return None
    real, first, last = numpy_dtype(dtype), t.item(0), t.item(-1)
    (low, high), direction = sorted([first, last]), -1.0 if last < first else 1.0
    origin = first if min(abs(first), abs(last)) > high - low else 0.0
    local = (t - origin) * direction
    if not (-_LARGEST_TIME <= low <= high <= _LARGEST_TIME and (local[1:] >= local[:-1]).all()):
        return None
    table = np.empty(len(Segment._fields) + 1 + 2 * len(t), dtype=real)
    table[:7] = origin, direction, local[0], local[-1], low, high, high - low
    table[7::2] = local
    table[8::2] = local - table[7::2]
    return (
        (table, high - low) if (table.item(4), table.item(5)) == (low, high) else None
    )  # or ends need rounding inwards


def gap_at(stops: Array, stop_eps: float) -> Array:
    """How far from a stop `f` must be called, if it holds times with the precision `stop_eps`."""
    limits = np.finfo(stops.dtype)
    return np.maximum(np.spacing(np.abs(stops)) * (stop_eps / limits.eps), limits.tiny)


def read_stops(stops: Any, layout: Layout) -> tuple[Array, float]:
    """The caller's stops, and the precision with which `f` can tell on which side of one it is."""

    given = stops.dtype if isinstance(stops, torch.Tensor) and stops.is_floating_point() else torch.float64
    stop_eps = max(torch.finfo(given).eps, torch.finfo(layout.time_dtype).eps)
    return np.empty(0) if stops is None else np.atleast_1d(read_grid(stops, "stops")), stop_eps


def make_timeline(t: Any, stops: Any, layout: Layout) -> Timeline:
    stops, stop_eps = read_stops(stops, layout)
    grids = read_grid(t, "t"), stops
    rows = Rows(layout.rows, layout.per_sample, layout.dtype)
    if sum(grid.size for grid in grids) * (layout.rows if grids[0].ndim != grids[1].ndim else 1) > _LARGEST_CACHED_GRID:
        return _timeline(*grids, rows, stop_eps)
    return _cached_timeline(tuple([(x.shape, x.dtype, x.tobytes()) for x in grids]), rows, stop_eps)


def _timeline(t: Array, stops: Array, layout: Rows, stop_eps: float) -> Timeline:
    columns = min(layout.rows, 1) if t.ndim == stops.ndim == 1 else layout.rows
    times, jumps = read_times(t, "t", layout)[:, :columns], read_times(stops, "stops", layout)[:, :columns]
    check_shape(t.shape, "t", layout, may_be_empty=False)
    timeline = Timeline(times, jumps, layout.dtype, stop_eps)
    return timeline if columns == layout.rows else timeline.repeated(layout.rows)


@functools.lru_cache(maxsize=16)
def _cached_timeline(grids: tuple[Any, ...], layout: Rows, stop_eps: float) -> Timeline:
    """Training solves on one grid again and again, and a GPU would wait while it is worked out."""
    t, stops = (np.ndarray(*grid) for grid in grids)
    return _timeline(t, stops, layout, stop_eps)


def check_shape(shape: tuple[int, ...], name: str, layout: Layout | Rows, may_be_empty: bool = True) -> None:
    if not (len(shape) == 1 or (layout.per_sample and len(shape) == 2 and shape[1] == layout.rows)):
        expected = f"(T,) or (T, {layout.rows})" if layout.per_sample else "(T,), or (T, B) with per_sample=True"
        raise ValueError(f"{name} has shape {tuple(shape)}, but must have shape {expected}")
    if not (shape[0] or may_be_empty):
        raise ValueError(f"{name} is empty: give at least the start time")


def read_times(times: Array, name: str, layout: Layout | Rows) -> Array:
    """A caller's list of times, checked and shaped (count, rows)."""
    check_shape(times.shape, name, layout)
    if times.size and not np.abs(times).max() <= np.finfo(numpy_dtype(layout.dtype)).max / 2:
        if np.isfinite(times).all():
            raise ValueError(f"{name} is too large for {layout.dtype}. Rescale time.")
        place = tuple(np.argwhere(~np.isfinite(times))[0].tolist())
        raise ValueError(f"{name} must be finite, but {name}{list(place)} is {times[place]}")
    return (
        times
        if times.ndim == 2
        else times[:, None]
        if layout.rows == 1
        else np.broadcast_to(times[:, None], (len(times), layout.rows))
    )


def local_frame(first: Array, last: Array) -> tuple[Array, Array]:
    """The origin and the direction of local time, for intervals with these ends."""
    # Near zero no shift is needed, and without one `f` gets times as exact as its dtype allows.
    is_far = np.minimum(np.abs(first), np.abs(last)) > np.abs(last - first)
    return np.where(is_far, first, 0), np.where(last < first, -1.0, 1.0)


def _direction(times: Array) -> Array:
    direction = local_frame(times[0], times[-1])[1]
    turns = np.where(direction > 0, times[1:] < times[:-1], times[1:] > times[:-1])
    if turns.any():
        index, row = np.argwhere(turns)[0]
        raise ValueError(
            f"t must be sorted, increasing or decreasing, but it runs from {times[0, row]} to {times[-1, row]} "
            f"and t[{index}] = {times[index, row]} is followed by {times[index + 1, row]}"
        )
    return direction
