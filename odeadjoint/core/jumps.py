"""Jumps of the state at given times, and their table for one solve."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.event_function import Event
from odeadjoint.core.host import Array, numpy_dtype, read_grid, read_numbers, requires_grad, upload
from odeadjoint.core.layout import Layout, Leaf
from odeadjoint.core.timeline import check_shape, local_frame, read_times
from odeadjoint.core.torch_private import transforms_suspended

_LARGEST_CACHED = 2**16  # times


@dataclass(frozen=True, eq=False)
class Jumps:
    """Changes of the state at given times. Give either `add` or `update`.

    Args:
        times: Of shape (K,), or (K, B) with `per_sample=True`, in the order of the solve. NaN means no jump.
        add: `add[k]` is added to the state at `times[k]`. It is nested as the state is, with None for no change.
        update: The state becomes `update(k, t, y, *args)`, where `k` is an integer tensor without dimensions.
    """

    times: Any
    add: Any = field(default=None, kw_only=True)
    update: Callable[..., Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if (self.add is None) == (self.update is None):
            raise TypeError("Jumps takes either add=amounts or update=function, and not both")
        if self.update is not None and not callable(self.update):
            raise TypeError(f"update must be a function of (k, t, y, *args), not {type(self.update).__name__}")


def named_parts(jumps: Jumps | None, event: Event | None) -> dict[str, Any]:
    """Return what the jumps and the event read and call, for a `ClosureSnapshot`."""
    found = {"jumps.times": jumps.times, "jumps.add": jumps.add, "update": jumps.update} if jumps else {}
    return found | ({"event": event.function, "reset": event.reset} if event else {})


class JumpTable(NamedTuple):
    """The jumps of one solve, on the state's device."""

    first: Tensor  # (rows, 2): the number and the local time of each row's first jump
    following: Tensor  # (K, rows, 2): those of the jump after each. A row with no more has K and infinity.
    times: Tensor | None  # as given, if they need a gradient
    amounts: list[Tensor | None]  # for each tensor of the state
    update: Callable[..., Any] | None

    def time_matrix(self) -> Tensor:
        """Return `times` in the shape (K, columns)."""
        assert self.times is not None
        return self.times.reshape(len(self.following), -1)

    def tensors(self) -> list[Tensor]:
        return [x for x in (self.first, self.following, self.times, *self.amounts) if x is not None]


def jump_table(jumps: Jumps, t: Any, layout: Layout) -> JumpTable | None:
    """Check `jumps` against the state and the output times. Returns None if there are none."""
    times, grid = np.atleast_1d(read_grid(jumps.times, "the times of jumps")), read_grid(t, "t")
    check_shape(times.shape, "Jumps.times", layout)
    check_shape(grid.shape, "t", layout, may_be_empty=False)
    like, amounts = torch.empty(0, dtype=layout.dtype, device=layout.device), list[Tensor | None]()
    if jumps.add is not None:
        pairs = zip(layout.split(jumps.add, "add"), layout.leaves, strict=True)
        amounts = [None if x is None else _amounts(x, leaf, times.shape, like) for x, leaf in pairs]
    if not times.size:
        return None
    read_times(grid, "t", layout)
    times_key, ends_key = ((x.shape, x.dtype, x.tobytes()) for x in (times, grid[[0, -1]]))
    make = _tables if times.size > _LARGEST_CACHED else _cached_tables
    first, following = make(times_key, ends_key, layout.rows, layout.dtype, layout.device)
    tracked = _as_tensor(jumps.times, like) if requires_grad(jumps.times) else None
    return JumpTable(first, following, tracked, amounts, jumps.update)


def _amounts(given: Any, leaf: Leaf, shape: tuple[int, ...], like: Tensor) -> Tensor:
    if isinstance(given, Tensor) and given.device != like.device:
        raise ValueError(f"add{leaf.path} is on {given.device}, but y0{leaf.path} is on {like.device}")
    if isinstance(given, Tensor) and given.is_complex() and not leaf.dtype.is_complex:
        raise TypeError(f"add{leaf.path} is complex, but y0{leaf.path} is {leaf.dtype}")
    x = (given if isinstance(given, Tensor) else _as_tensor(given, like)).to(leaf.dtype)
    if x.shape == shape and len(shape) == 2 and shape[1] > 1 and len(leaf.shape) > 1:
        raise ValueError(
            f"add{leaf.path} has shape {shape}, as the times do, but would broadcast along the last dimension of "
            f"y0{leaf.path}, of shape {tuple(leaf.shape)}. Give it a dimension for each of those."
        )
    count, sizes = shape[0], zip(x.shape[:0:-1], leaf.shape[::-1], strict=False)
    if x.shape[:1] != (count,) or x.ndim - 1 > len(leaf.shape) or any(a not in (1, b) for a, b in sizes):
        raise ValueError(
            f"add{leaf.path} has shape {tuple(x.shape)}, but must have one entry for each of the {count} jumps, "
            f"which broadcasts to the shape {tuple(leaf.shape)} of y0{leaf.path}"
        )
    return x


def _as_tensor(numbers: Any, like: Tensor) -> Tensor:
    """Return a tensor or a nested list of tensors and numbers as one tensor, with its autograd history."""
    if isinstance(numbers, Tensor):
        return numbers.to(like.dtype).to(like.device)
    if requires_grad(numbers):
        return torch.stack([_as_tensor(x, like) for x in numbers])
    array = read_numbers(numbers, "Jumps").astype(float)
    return upload(array, like).reshape(array.shape)


def _tables(
    times_key: Any, ends_key: Any, rows: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    times, ends = (np.ndarray(*key).reshape(key[0][0], -1) for key in (times_key, ends_key))
    origin, direction = local_frame(*ends)
    local, (start, end) = (direction * (x - origin) for x in (times, ends))
    _check_sorted(times, np.where(start < end, local, np.nan))
    # They are compared with the outputs as the clock holds them.
    with np.errstate(over="ignore"):
        local, start, end = (x.astype(numpy_dtype(dtype)) for x in (local, start, end))
    count, columns = local.shape
    numbers = np.where((local >= start) & (local <= end), np.arange(count)[:, None], count)
    numbers = np.minimum.accumulate(np.vstack([numbers, np.full(columns, count)])[::-1])[::-1]
    local = np.take_along_axis(np.vstack([local, np.full(columns, np.inf)]), numbers, axis=0)
    table = np.broadcast_to(np.stack([numbers, local], axis=2).astype(numpy_dtype(dtype)), (count + 1, rows, 2))
    with transforms_suspended():  # or the cache would hold a transform's wrappers
        return torch.from_numpy(table[0].copy()).to(device), torch.from_numpy(table[1:].copy()).to(device)


_cached_tables = functools.lru_cache(maxsize=16)(_tables)


def _check_sorted(times: Array, local: Array) -> None:
    if (turns := local < np.fmax.accumulate(local)).any():
        index, row = np.argwhere(turns)[0]
        column = times[:, min(row, times.shape[1] - 1)]
        place = f"{index}, {row}" if times.shape[1] > 1 else index
        raise ValueError(
            f"the times of jumps must be sorted in the direction of the solve, but times[{place}] = "
            f"{column[index]:.7g} follows {column[np.nanargmax(local[:index, row])]:.7g}"
        )
