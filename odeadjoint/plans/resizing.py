"""Guards for batch sizes that have never been traced, from those of two that have.

The fused engine's kernels take any number of rows. So once two batch sizes have led to the same kernels, another needs
no trace: only a call trace whose sizes lie on the line through theirs.
"""

from typing import Any, NamedTuple

import torch

from odeadjoint.core.layout import Layout
from odeadjoint.plans.guard import Guard


class _Example(NamedTuple):
    rows: int
    kind: Any
    guard: Guard


class Resizer:
    """Learns from the guards of one call site."""

    def __init__(self) -> None:
        self._latest: _Example | None = None
        self._slopes: dict[int, Any] | None = None  # of the entries of a call trace that grow with the batch
        self._fixed_sizes: set[int] = set()  # a function such as `cross` may take a batch of that size for them

    def learn(self, layout: Layout, guard: Guard) -> None:
        """Take in the `guard` of a field that has just been compiled for this `layout`."""
        rows, kind = _split(layout)
        if rows < 2 or (self._slopes and rows in self._fixed_sizes):  # a batch of one broadcasts, and is squeezed
            return
        before, self._latest, self._slopes = self._latest, _Example(rows, kind, guard), None
        if before and before.rows != rows and before.kind == kind and guard.differs_only_in_rows(before.guard):
            self._slopes = _slopes(before.guard.entries or [], guard.entries or [], rows - before.rows)
            self._fixed_sizes = _fixed_sizes(guard.entries or [], self._slopes or {})

    def guard_for(self, layout: Layout) -> Guard | None:
        latest, slopes = self._latest, self._slopes
        if latest is None or slopes is None:
            return None
        rows, kind = _split(layout)
        if rows < 2 or kind != latest.kind or rows in self._fixed_sizes:
            return None
        entries, extra = list(latest.guard.entries or []), rows - latest.rows
        for place, slope in slopes.items():
            x = entries[place]
            is_number = type(x) is int
            entries[place] = (
                x + extra * slope[0] if is_number else torch.Size(n + extra * k for n, k in zip(x, slope, strict=True))
            )
        return latest.guard.resized(rows, entries)


def _split(layout: Layout) -> tuple[int, Any]:
    """Return the batch size, or zero if the state has none, and the rest of its layout."""
    sizes = {leaf.shape[0] if leaf.shape else 0 for leaf in layout.leaves}
    return sizes.pop() if len(sizes) == 1 else 0, [(leaf.path, leaf.shape[1:], leaf.dtype) for leaf in layout.leaves]


def _fixed_sizes(entries: list[Any], slopes: dict[int, Any]) -> set[int]:
    shapes = [(x, slopes.get(place, [0] * len(x))) for place, x in enumerate(entries) if type(x) is torch.Size]
    return {n for shape, slope in shapes for n, growth in zip(shape, slope, strict=True) if not growth}


def _slopes(first: list[Any], second: list[Any], rows: int) -> dict[int, Any] | None:
    """Return how the entries that differ grow with each of so many further `rows`, if they are all sizes."""
    if not first or len(first) != len(second):
        return None
    slopes = {}
    for place, (a, b) in enumerate(zip(first, second, strict=True)):
        if a is b or (type(a) is type(b) and a == b):
            continue
        a, b = ([a], [b]) if type(a) is type(b) is int else (a, b) if type(a) is type(b) is torch.Size else ([], [])
        if not a or len(a) != len(b) or any((y - x) % rows for x, y in zip(a, b, strict=True)):
            return None
        slopes[place] = [(y - x) // rows for x, y in zip(a, b, strict=True)]
    return slopes
