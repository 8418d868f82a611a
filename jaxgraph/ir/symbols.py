"""The ONNX node ids that an IR node carries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSet


class Symbols(MutableSet[str]):
    """A set of ids, in the order in which they arrived.

    An id is *working* when the node does some of that ONNX node's work. Otherwise it only rides
    along, as the name of a removed no-op does on the node before it.
    """

    __slots__ = ("_works",)
    _works: dict[str, bool]

    def __init__(self, ids: Iterable[str] = ()) -> None:
        self._works = ids._works.copy() if type(ids) is Symbols else dict.fromkeys(ids, True)

    def __contains__(self, id: object) -> bool:
        return id in self._works

    def __iter__(self) -> Iterator[str]:
        return iter(self._works)

    def __len__(self) -> int:
        return len(self._works)

    def __repr__(self) -> str:
        return f"Symbols({list(self)})"

    def add(self, value: str) -> None:
        self._works[value] = True

    def discard(self, value: str) -> None:
        self._works.pop(value, None)

    def merge(self, other: Symbols, *, riding: bool = False) -> None:
        for id, works in other._works.items():
            self._works[id] = self._works.get(id, False) or (works and not riding)

    @property
    def working(self) -> list[str]:
        return [id for id, works in self._works.items() if works]
