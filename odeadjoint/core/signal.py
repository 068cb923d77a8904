"""`Signal`: samples as a function of time, for use inside `f`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from odeadjoint.core import interpolation
from odeadjoint.core.errors import unknown_name, warn_accuracy
from odeadjoint.core.host import Array, numpy_dtype, read_numbers, requires_grad, select, upload, widened
from odeadjoint.core.switches.knots import piece_of
from odeadjoint.core.torch_private import (
    base_of,
    dispatch_modes_suspended,
    function_modes_suspended,
    is_exporting,
    transforms_suspended,
    unwrapped,
    version,
)

_index = torch.ops.aten.index.Tensor  # `x[k]` would read a 0-dim `k` on the host
_MOST_ROUNDING = 0.01  # of the distance between two times


class _Table(NamedTuple):
    """A piecewise polynomial with N + 1 pieces, as `interpolation` lays them out."""

    knots: Tensor  # (N,) or (B, N)
    starts: Tensor  # (N + 1,) or (N + 1, B)
    coefficients: dict[int, Tensor]  # by the derivative's order: (N + 1, *values.shape[1:], powers)


class Signal:
    """The function of time through `values` at `times`. It holds its end values before and after them.

    `times` has shape (N,), or (N, B) if each row has its own, and `values` starts with those dimensions. NaN in
    `values` is a gap in that row and channel, and NaN in `times` is no sample. Both may require grad. `kind` is
    "linear", "previous" (the latest value at or before `t`) or "cubic" (the natural spline).

    Dimension 1 of `values` is the batch if `times` has two dimensions or `values` has three or more, and `t` then
    broadcasts against the batch. All other dimensions after the first are channels.
    """

    def __init__(self, times: Any, values: Any, kind: str = "linear") -> None:
        if kind not in interpolation.DEGREES:
            raise unknown_name("kind", str(kind), interpolation.DEGREES)
        if is_exporting():
            raise NotImplementedError(
                "a Signal checks the values of its samples, so it cannot be made while torch.export runs the model. "
                "Make it beforehand, or interpolate with tensor operations."
            )
        self._kind, self._degree = kind, interpolation.DEGREES[kind]
        self._values = _as_values(values, times)
        self._times = times if isinstance(times, Tensor) else _as_array(times, "times")
        _check_shapes(tuple(self._times.shape), tuple(self._values.shape))
        like = _time_like(self._values)
        numbers = _checked_times(self._times, like, self._degree)
        self._is_ragged = bool(np.isnan(numbers).any())
        self._has_gaps = _checked_gaps(self._values, numbers)
        self._rounded_times = _cast(self._times, like) if isinstance(self._times, Tensor) else upload(numbers, like)
        self._versions = {name: version(x) for name, x in self._tensors().items()}
        self._trained = {name for name, x in self._tensors().items() if _is_trained(x)}

        self._shape = tuple(self._values.shape[1:])
        self._is_batched = numbers.ndim == 2 or len(self._shape) > 1
        self._has_own_times = numbers.ndim == 2 and numbers.shape[1] > 1
        self._rows = torch.arange(self._shape[0], device=like.device) if self._is_batched else None
        self._table = None if self._trained else self._tabulate((0, 1))

    @property
    def times(self) -> Tensor:
        return self._times if isinstance(self._times, Tensor) else self._rounded_times

    @property
    def values(self) -> Tensor:
        return self._values

    @property
    def kind(self) -> str:
        return self._kind

    def __call__(self, t: Any) -> Tensor:
        """Return the value at `t`. For a single time, it has shape `values.shape[1:]`."""
        return self._evaluate(t, 0)

    def derivative(self, t: Any) -> Tensor:
        """Return the derivative in time at `t`, from the right at a knot."""
        return self._evaluate(t, 1)

    def __repr__(self) -> str:
        return f"Signal(times of shape {tuple(self._times.shape)}, values {tuple(self._values.shape)}, {self._kind!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"times": self._times, "values": self._values, "kind": self._kind}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Signal.__init__(self, **state)

    def _evaluate(self, t: Any, order: int) -> Tensor:
        with function_modes_suspended():
            is_current = self._is_table_current()
        table = self._table if self._table is not None and is_current else self._tabulate((order,))
        if not isinstance(t, Tensor):
            t = _as_time(t, table.knots)
        with function_modes_suspended():
            self._check_time_shape(t.shape)
            is_scalar, is_alike = t.ndim == 0, (t.dtype, t.device) == (table.knots.dtype, table.knots.device)
            dtype, is_widened = self._values.dtype, self._values.dtype != table.coefficients[order].dtype
        is_shared = is_scalar and not self._has_own_times
        piece = piece_of(table.knots, t)
        index = [piece] if is_shared or self._rows is None else [piece, self._rows]
        *lower, result = _index(table.coefficients[order], index).unbind(-1)
        if lower:
            start = _index(table.starts, index if self._has_own_times else [piece])
            elapsed = (t if is_alike else _cast(t, table.knots)) - start
            if not is_shared and (channels := len(self._shape) - self._is_batched):
                elapsed = elapsed[(..., *[None] * channels)]
            for coefficient in reversed(lower):
                result = torch.addcmul(coefficient, result, elapsed)
        return result.to(dtype) if is_widened else result

    def _check_time_shape(self, shape: torch.Size) -> None:
        if not shape or not self._shape or self._shape[0] == 1:
            return
        size = self._shape[0]
        if self._is_batched and shape[-1] not in (1, size):
            raise ValueError(
                f"t has shape {tuple(shape)}, but this Signal has a batch of {size} rows in dimension 1 of its values. "
                f"Pass one time, one for each row, or t[:, None] for many times in every row. If that dimension "
                f"holds channels, make the Signal of values[:, None]."
            )
        if not self._is_batched and shape == (size,):
            raise ValueError(
                f"t has {size} entries, and the values of this Signal have {size} columns, so it is not clear whether "
                f"each time belongs to one column. If the columns are rows of a batch, make the Signal with "
                f"times[:, None]. If they are channels, make it of values[:, None]."
            )

    def _tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in (("times", self._times), ("values", self._values)) if isinstance(x, Tensor)}

    def _is_table_current(self) -> bool:
        """Return whether the constructor's table may be used. Raise if data have been written to since."""
        is_current = True
        for name, x in self._tensors().items():
            is_trained = self._is_trained(name, x)
            is_current &= not is_trained
            if version(x) == self._versions[name]:
                continue
            if not is_trained:
                raise RuntimeError(f"the {name} of this Signal were changed in place. Make a new Signal of them.")
            if name == "times":
                with dispatch_modes_suspended():
                    _check_order(read_numbers(x, name))
            self._versions[name] = version(x)
        return is_current

    def _is_trained(self, name: str, x: Tensor) -> bool:
        if name not in self._trained and _is_trained(x):
            self._trained.add(name)
        return name in self._trained

    def _tabulate(self, orders: tuple[int, ...]) -> _Table:
        """Return the table for these derivatives. It reads no value on the host, so `f` can be traced through it."""
        values, moves = widened(self._values), "times" in self._trained
        times = _cast(self.times if moves else self._rounded_times, _time_like(values))
        if not self._has_own_times:
            times = times.flatten()
        knots, times, values = _without_missing_times(times, values) if self._is_ragged else (times, times, values)
        fit = interpolation.coefficients_with_gaps if self._has_gaps or self._is_ragged else interpolation.coefficients
        powers = fit(_against(times, values), values, self._degree)
        if moves:  # a prepared plan runs no check of ours
            powers = [_nan_if_unsorted(knots, x) for x in powers]
        tables = {order: torch.stack(_differentiated(powers) if order else powers, dim=-1) for order in orders}
        return _Table(knots.movedim(0, -1).contiguous(), interpolation.piece_starts(times), tables)


def _is_trained(x: Tensor) -> bool:
    """Return whether an optimiser may write to `x`. A table of such a tensor is made in each call."""
    base = base_of(x)
    return isinstance(base, nn.Parameter) or (base.is_leaf and base.requires_grad)


def _differentiated(powers: list[Tensor]) -> list[Tensor]:
    return [powers[1], *(k * x for k, x in enumerate(powers[2:], 2))] if powers[1:] else [0 * powers[0]]


def _nan_if_unsorted(knots: Tensor, x: Tensor) -> Tensor:
    return x.masked_fill((knots.diff(dim=0) <= 0).any(), torch.nan)


def _against(times: Tensor, values: Tensor) -> Tensor:
    """Return a view of `times` that broadcasts against `values`."""
    return times[(..., *[None] * (values.ndim - times.ndim))]


def _without_missing_times(times: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Move samples without a time to the end. Return times padded with inf and with zero, and values with NaN."""
    order = interpolation.missing_last(times.isnan())
    times, values = times.gather(0, order), values.gather(0, _against(order, values).expand(values.shape))
    is_missing = times.isnan()
    padded = values.masked_fill(_against(is_missing, values), torch.nan)
    return select(is_missing, torch.inf, times), select(is_missing, 0, times), padded


def _time_like(values: Tensor) -> Tensor:
    """Return a tensor with the dtype and device that times get: those of `values`, but real and at least float32."""
    return torch.empty(0, dtype=torch.promote_types(values.dtype.to_real(), torch.float32), device=values.device)


def _cast(x: Tensor, like: Tensor) -> Tensor:
    """Cast on the CPU's side of a transfer, since MPS has no float64."""
    return x.to(like.dtype).to(like.device) if x.is_cpu else x.to(like.device).to(like.dtype)


def _as_array(numbers: Any, name: str) -> Array:
    if requires_grad(numbers):
        raise TypeError(f"{name} is a sequence with tensors that require grad. Make it one tensor, with torch.stack.")
    return read_numbers(numbers, name)


def _as_time(t: Any, like: Tensor) -> Tensor:
    if isinstance(t, int | float):
        return like.new_full((), t)
    numbers = _as_array(t, "t").astype(np.float64)
    return upload(numbers, like).view(numbers.shape)


def _as_values(values: Any, times: Any) -> Tensor:
    """Return `values` as a tensor of floats. A dtype or a device that they lack comes from `times`."""
    dtype = times.dtype if isinstance(times, Tensor) and times.is_floating_point() else torch.get_default_dtype()
    if isinstance(values, Tensor):
        return values if values.is_floating_point() or values.is_complex() else values.to(torch.get_default_dtype())
    device = times.device if isinstance(times, Tensor) else None
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(values), np.nan, values.data)
    if isinstance(values, np.ndarray) and values.dtype.kind in "fc":
        return torch.tensor(values.copy(), device=device)
    return torch.tensor(_as_array(values, "values").astype(numpy_dtype(dtype)), dtype=dtype, device=device)


def _check_shapes(times: tuple[int, ...], values: tuple[int, ...]) -> None:
    if len(times) not in (1, 2) or 0 in times:
        raise ValueError(f"times must have shape (N,) or (N, B), and not be empty, but its shape is {times}")
    is_shared = len(values) > 1 and times == (values[0], 1)
    if values[: len(times)] != times and not is_shared:
        raise ValueError(
            f"values must start with the dimensions of times, {times}, but its shape is {values}. "
            f"Time is dimension 0, so transpose data that have the batch first."
        )


def _intervals(times: Array) -> Array:
    """Return the distances between each row's successive samples, with NaN where the row has ended."""
    if np.isnan(times).any():
        times = np.take_along_axis(times, np.argsort(np.isnan(times), axis=0, kind="stable"), axis=0)
    return np.diff(times, axis=0)


def _check_order(times: Array) -> Array:
    """Raise unless each row's times are finite and increase. Return their `_intervals`."""
    if np.isinf(times).any():
        raise ValueError("the times of a Signal must be finite, or NaN where there is no sample")
    widths = _intervals(times)
    if (widths <= 0).any():
        place, *row = np.argwhere(widths <= 0)[0]
        series = times[:, row[0]] if row else times
        before, after = series[~np.isnan(series)][place : place + 2]
        fault = f"{before:g} is repeated" if before == after else f"{after:g} follows {before:g}"
        raise ValueError(f"the times of a Signal must increase, but {fault}" + (f" in row {row[0]}" if row else ""))
    return widths


def _checked_times(times: Tensor | Array, like: Tensor, degree: int) -> Array:
    """Return `times` as float64 numbers, after checking that they still serve in the dtype of `like`."""
    numbers = read_numbers(times, "times")
    widths, dtype = _check_order(numbers), numpy_dtype(like.dtype)
    remedy = "Subtract the first time from them, choose a larger unit, or make the values float64."
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = numbers.astype(dtype)
        kept = _intervals(rounded)
    if np.isinf(rounded).any() or (kept == 0).any():
        raise ValueError(f"{like.dtype}, the dtype of the values, cannot tell the times of this Signal apart. {remedy}")
    if degree and (widths > (float(np.finfo(dtype).eps) / float(np.finfo(dtype).tiny)) ** (1 / degree)).any():
        raise ValueError(f"the times of this Signal are too far apart for its coefficients in {like.dtype}. {remedy}")
    if (abs(kept - widths) > _MOST_ROUNDING * widths).any():
        warn_accuracy(f"{like.dtype} changes an interval between a Signal's times by over 1%. {remedy}")
    return numbers.astype(np.float64)


def _checked_gaps(values: Tensor, times: Array) -> bool:
    """Return whether `values` has NaN, after checking that each series has a finite sample and no infinite one."""
    with transforms_suspended():
        plain, mapped = unwrapped(values)
        plain = plain.detach()
        if plain.sum().isfinite() and not np.isnan(times).any():
            return False
        is_nan, is_inf = plain.isnan().numpy(force=True), plain.isinf().numpy(force=True)
    has_time = ~np.isnan(times).reshape(times.shape + (1,) * (values.ndim - times.ndim))
    if (is_inf & has_time).any():
        place = _subscript(np.argwhere(is_inf & has_time)[0][len(mapped) :])
        raise ValueError(f"values[{place}] of this Signal is infinite. Mark a missing value with NaN.")
    if (is_empty := (is_nan | ~has_time).all(axis=len(mapped))).any():
        place = _subscript([":", *np.argwhere(is_empty)[0][len(mapped) :]])
        raise ValueError(f"values[{place}] of this Signal has no sample that is finite. Give that series one value.")
    return bool(is_nan.any())


def _subscript(index: Any) -> str:
    return ", ".join(map(str, index))
