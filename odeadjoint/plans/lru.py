"""A bounded dictionary."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class LRU(Generic[V]):
    """Holds the `capacity` most recently used entries."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> V | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def put(self, key: Hashable, value: V) -> Hashable | None:
        """Returns the key that was dropped to make room, if one was."""
        self._entries.pop(key, None)
        self._entries[key] = value
        return self._entries.popitem(last=False)[0] if len(self._entries) > self._capacity else None

    def drop(self, is_useless: Callable[[V], bool]) -> None:
        for key, value in list(self._entries.items()):
            if is_useless(value):
                self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries.clear()
