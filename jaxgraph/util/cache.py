"""A bounded cache that makes each entry once, however many threads ask for it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class _Entry(Generic[_T]):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: _T | None = None


class Cache(Generic[_T]):
    """Drops the entry that was used longest ago. Making one entry does not block the others."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, _Entry[_T]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        with self._lock:
            entry = self._entries.get(key) or self._entries.setdefault(key, _Entry())
            self._entries.move_to_end(key)
        with entry.lock:
            if entry.value is None:
                try:
                    entry.value = make()
                finally:
                    self._settle(key, entry)
            return entry.value

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def values(self) -> list[_T]:
        with self._lock:
            return [entry.value for entry in self._entries.values() if entry.value is not None]

    def _settle(self, key: Hashable, entry: _Entry[_T]) -> None:
        # Only now, so that a failure evicts nothing, and old entries can share with the new one.
        with self._lock:
            if entry.value is None:
                self._entries.pop(key, None)
            while len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
