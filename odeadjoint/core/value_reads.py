"""Calling `f` so that Python reads no tensor: `u[k]` becomes a gather, and each way through its branches is taken.

A trace of such a call holds for every time. The results of all ways are merged by `where`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeadjoint.core.host import select

MOST_PATHS = 12
_INTEGERS = (torch.int64, torch.int32)
_INDEXING = frozenset(("__getitem__", "gather", "index_select", "take", "take_along_dim", "embedding"))

# From a context for `f` alone, the time and the state's leaves to the results. It may call `f` more than once.
Call = Callable[[Callable[[], TorchFunctionMode], Tensor, list[Tensor]], list[Tensor]]


class TooManyPaths(BaseException):
    """`f` has more than `MOST_PATHS` ways through its branches. No `except Exception` in `f` may hide this."""


class Path(NamedTuple):
    """One way through the branches of `f`."""

    inputs: list[Tensor]  # its own copies of the time and the state
    is_taken: Tensor


def on_every_path(call: Call, t: Tensor, leaves: list[Tensor], shows_reads: bool) -> tuple[list[Tensor], list[Path]]:
    """Return the results of `call` on the path that the values choose, and all paths if there are several.

    With `shows_reads` each condition is still read, so that a search for switches sees what it decides.
    """
    merged, paths, decisions = list[Tensor](), list[Path](), list[bool]()
    for _ in range(MOST_PATHS):
        inputs, mode = [x.clone() for x in (t, *leaves)], _Unread(decisions, shows_reads)
        results = call(mode.restarted, inputs[0], inputs[1:])
        if mode.in_range is not None:  # eagerly, this would be an IndexError
            results[: len(leaves)] = [
                x * select(mode.in_range, x.new_ones(()), torch.nan) for x in results[: len(leaves)]
            ]
        if mode.is_taken is None:
            return results, []
        paths.append(Path(inputs, mode.is_taken))
        merged = [select(mode.is_taken, a, b) for a, b in zip(results, merged, strict=True)] if merged else results
        if True not in decisions:
            return merged, paths
        decisions[len(decisions) - 1 - decisions[::-1].index(True) :] = [False]
    raise TooManyPaths


class _Unread(TorchFunctionMode):
    """One call of `f`, whose branches follow `decisions`. Any further branch is taken, and added to them."""

    def __init__(self, decisions: list[bool], shows_reads: bool) -> None:
        super().__init__()
        self._decisions, self._shows_reads = decisions, shows_reads

    def restarted(self) -> "_Unread":
        self._made = 0
        self.is_taken: Tensor | None = None  # whether the values agree with the decisions so far
        self.in_range: Tensor | None = None  # whether every 0-dim index was
        return self

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__bool__" and args[0].numel() == 1:
            if self._shows_reads:
                func(*args)
            return self._decide(args[0].detach().reshape(()).bool())
        if name == "__getitem__":
            args = self._looked_up(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        if name in _INDEXING and self.is_taken is not None:
            first = name != "embedding"  # whose indices come before its table
            args, kwargs = (*args[:first], *self._harmless(args[first:])), {**kwargs, **self._harmless_index(kwargs)}
        return func(*args, **kwargs)

    def _decide(self, condition: Tensor) -> bool:
        if self._made == MOST_PATHS:
            raise TooManyPaths
        if self._made == len(self._decisions):
            self._decisions.append(True)
        decision, self._made = self._decisions[self._made], self._made + 1
        self.is_taken = _both(self.is_taken, condition if decision else ~condition)
        return decision

    def _looked_up(self, x: Tensor, index: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
        """Return the arguments of `x[index]`, after gathering along each dimension that a 0-dim tensor indexes."""
        for place, k in enumerate(index):
            if isinstance(k, Tensor) and k.ndim == 0 and k.dtype in _INTEGERS and k.device == x.device:
                is_late = any(item is ... for item in index[:place])
                dim = x.ndim - _dims_of(index[place:]) if is_late else _dims_of(index[:place])
                inside = k.clamp(-x.shape[dim], x.shape[dim] - 1)
                self.in_range = _both(self.in_range, inside == k)
                found = torch.ops.aten.index.Tensor(x, [*[None] * dim, inside])
                return self._looked_up(found, index[:place] + index[place + 1 :])
        return x, index

    def _harmless(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """On a path that is not taken an index may be out of range, which a GPU would not survive."""
        return tuple(
            self._harmless(x) if isinstance(x, tuple) else x * self.is_taken if _holds_indices(x) else x for x in values
        )

    def _harmless_index(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: self._harmless([x])[0] for name, x in kwargs.items() if name in ("index", "indices")}


def _holds_indices(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in _INTEGERS


def _dims_of(index: tuple[Any, ...]) -> int:
    """Return how many dimensions these parts of an index use up."""
    is_mask = [isinstance(x, Tensor) and x.dtype == torch.bool for x in index]
    return sum(
        x.ndim if mask else x is not None and not isinstance(x, bool) for x, mask in zip(index, is_mask, strict=True)
    )


def _both(a: Tensor | None, b: Tensor) -> Tensor:
    return b if a is None else a & b
