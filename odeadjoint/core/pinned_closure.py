"""The Python variables that a prepared `f` can see, held at the values that they had then."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from odeadjoint.core.closure import ClosureSnapshot, Variable, join_path, value_of


class PinnedClosure(ClosureSnapshot):
    """The variables as a prepared solve read them, which all of its calls share."""

    def __init__(self, f: Any, unpinned: list[Any], others: dict[str, Any] | None = None) -> None:
        self._lock, self._unpinned = threading.RLock(), {*map(id, unpinned)}
        super().__init__(f, (), others)

    def changes(self, of_lengths: bool) -> list[str]:
        """The names of the variables that have changed, and if asked, of the containers whose length has."""
        with self._lock:
            names = [path for x, path, old in self._variables if (new := value_of(x)) is not old and _differs(new, old)]
            names += [path for array, path, copy in self._arrays if array.tobytes() != copy.tobytes()]
            return names + [path for x, path, length in self._lengths if of_lengths and len(x) != length]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """One thread at a time, since the variables are not its own."""
        with self._lock, super().restored():
            yield

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """`restored`, for calls of `f`. Whatever `f` changes is its own, and is no longer pinned."""
        with self.restored():
            try:
                yield
            finally:
                self._variables = [x for x in self._variables if value_of(x[0]) is x[2]]
                self._arrays = [x for x in self._arrays if x[0].tobytes() == x[2].tobytes()]

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if id(value) not in self._unpinned:
            super()._visit(value, path, depth)

    def _visit_module(self, module: nn.Module, path: str, depth: int) -> None:
        super()._visit_module(module, path, depth)
        for table, name in (("_modules", "layers"), ("_forward_hooks", "hooks"), ("_forward_pre_hooks", "hooks")):
            self._lengths.append((vars(module)[table], join_path(path, name), len(vars(module)[table])))

    def _is_own(self, variable: Variable) -> bool:
        return False

    def settle(self) -> None:
        """A compiled call changes nothing, and the caller's changes are not to be taken up."""


def _differs(new: Any, old: Any) -> bool:
    """Neither an equal number nor a plan that a model stores in itself counts."""
    is_equal = type(new) is type(old) and type(new) in (int, float, str) and new == old
    return not (is_equal or type(new).__name__ == "PreparedSolve")
