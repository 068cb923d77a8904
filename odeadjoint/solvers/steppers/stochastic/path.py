"""A Brownian path on a grid, drawn ahead in blocks. Each step's times and increment are one row of a block."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import FieldChanged
from odeadjoint.core.host import Array, upload
from odeadjoint.solvers.steppers.stochastic.steppers import Interval

TIME_COLUMNS = 4  # columns before the increment. The last is padding, which keeps that aligned.
_LONGEST_BLOCK, _BLOCK_BYTES = 64, 2**23
_SAMPLE = 4  # columns by which to know a block again


class Path:
    """A `Drive`. It holds on to about `room` steps' increments, and asks again for the others.

    Args:
        increment: That of the Brownian motion between two times of `grid`, of this `shape`.
        shown: The same times as the SDE's functions are to get them.
        like: Has the solver's dtype and device.
    """

    def __init__(
        self,
        increment: Callable[[float, float], Tensor],
        grid: Array,
        shown: Array,
        shape: tuple[int, int],
        like: Tensor,
        room: int,
    ) -> None:
        self._increment, self._grid, self._shown, self._like = increment, grid, shown, like
        fitting = _BLOCK_BYTES // max(1, shape[0] * shape[1] * like.element_size())
        self.block_length = max(1, min(_LONGEST_BLOCK, fitting, room // 2))
        self._samples: dict[int, Tensor] = {}
        self._held: dict[int, Tensor] = {}  # the most recently used come last
        self._whole: Tensor | None = None
        self._most_held = max(2, -(-room // self.block_length))

    def block(self, number: int) -> Tensor:
        block = self._held.pop(number) if number in self._held else self._draw(number)
        self._held[number] = block
        if len(self._held) > self._most_held:
            del self._held[next(iter(self._held))]
        return block

    def whole(self) -> Tensor:
        """From here on, every block is held as a part of it."""
        if self._whole is None:
            blocks = [self.block(number) for number in range(-((len(self._grid) - 1) // -self.block_length))]
            self._whole = torch.cat([*blocks, blocks[-1][-1:]])
            self._held, self._most_held = dict(enumerate(self._whole[:-1].split(self.block_length))), len(blocks)
        return self._whole

    def _draw(self, number: int) -> Tensor:
        """A short last block is padded, so that an engine sees one shape."""
        edges, shown = (x[number * self.block_length :][: self.block_length + 1] for x in (self._grid, self._shown))
        times = np.stack([shown[:-1], shown[1:], np.diff(edges), 0 * edges[1:]], axis=1)
        increments = [self._increment(*pair) for pair in pairwise(edges.tolist())]
        rows = torch.cat([upload(times, self._like), torch.stack(increments).flatten(1).to(self._like)], dim=1)
        self._require_same(number, rows[:, TIME_COLUMNS:][:, -_SAMPLE:].detach().clone())
        return (
            torch.cat([rows, rows[-1:].expand(self.block_length - len(rows), -1)])
            if len(rows) < self.block_length
            else rows
        )

    def _require_same(self, number: int, sample: Tensor) -> None:
        first = self._samples.setdefault(number, sample)
        if first is not sample and sample.numel() and (sample - first).abs().max() > 0.01 * first.abs().max():
            raise FieldChanged(
                "bm gave other increments when it was asked for the same intervals again, so the gradient would "
                "belong to another path. Use one that repeats itself, such as torchsde.BrownianInterval."
            )


def read_row(row: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Interval:
    """From a block's row, of shape (1, width). The increment gets the state's `dtype`."""
    times, increments = row.split([TIME_COLUMNS, row.shape[1] - TIME_COLUMNS], dim=1)
    return Interval(times[0, 0], times[0, 1], times[0, 2], increments.view(shape).to(dtype))
