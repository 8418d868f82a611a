"""The hooks by which a notebook shows our objects, and wording that their `repr`s share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, SupportsIndex, TypeVar, overload

_Row = TypeVar("_Row")


class Viewer(Protocol):
    """What the objects of the lower layers ask of `views`, which they do not import."""

    def to_html(self, subject: object) -> str: ...
    def to_pandas(self, subject: object) -> Any: ...
    def draw(self, graph: Any, around: str | None, radius: int, source_map: Any) -> Any: ...
    def plot(self, profile: Any, by: str, top: int, ax: Any) -> Any: ...
    def plot_errors(self, comparison: Any, ax: Any) -> Any: ...
    def report_errors(self, comparison: Any, path: Any) -> Any: ...
    def report_quantization(self, quantization: Any, path: Any) -> Any: ...


def _no_viewer() -> Viewer:
    raise NotImplementedError


viewer: Callable[[], Viewer] = _no_viewer  # the package's `__init__` supplies one


class Displayed:
    __slots__ = ()

    def _repr_html_(self) -> str:
        return viewer().to_html(self)


class Tabular(Displayed):
    __slots__ = ()

    def to_pandas(self) -> Any:
        """The whole table as a `pandas.DataFrame`, with names as they are and nothing rounded."""
        return viewer().to_pandas(self)


class Rows(Tabular, list[_Row]):
    """A list that is also a table, as is a slice of it. Only its `repr` is short."""

    __slots__ = ()

    @overload
    def __getitem__(self, index: SupportsIndex) -> _Row: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return type(self)(found) if isinstance(index, slice) else found

    def __str__(self) -> str:
        return list.__repr__(self)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def tally(noun: str, kinds: Sequence[str], most: int = 7) -> str:
    """Such as "3 kernels: 2 dot, 1 reduce", from each one's kind."""
    counts = Counter(kinds).most_common()
    parts = [f"{count:,} {ascii(shortened(kind, 40))[1:-1]}" for kind, count in counts[:most]]
    listed = ", ".join([*parts, "…"] if len(counts) > most else parts)
    return counted(len(kinds), noun) + (f": {listed}" if listed else "")


def shortened(text: str, length: int = 120) -> str:
    """Cut in the middle, since it is the end of a path that tells it from its neighbours."""
    head = length // 3
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"
