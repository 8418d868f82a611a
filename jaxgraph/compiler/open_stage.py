"""A stage as it is imported with open sizes, from which each bucket is padded."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from jaxgraph.converters.importing.context import Question
from jaxgraph.converters.importing.frontier import SIZES, ImportedStage, Result, Slot
from jaxgraph.ir import dims
from jaxgraph.rewrites.padding import Bucket
from jaxgraph.rewrites.padding.caches import cache_lengths, grown_lengths

# Where a size comes into a stage: an input's axis, or an element of a deciding value.
Place = tuple[Slot | Question, int]

# The places of the next stage that follow from open sizes. Those with one key have one size.
Opens = Mapping[Place, Hashable]


@dataclass(frozen=True, eq=False)
class OpenStage:
    """A stage as imported with a variable for each of `places`. It serves where `guards` hold."""

    imported: ImportedStage
    dimensions: dims.Dimensions
    guards: dims.Guards
    places: tuple[Place, ...]
    # By its ranges, the padding that found the pins. The first bucket takes it over.
    trial: dict[tuple[range, ...], tuple[ImportedStage, Bucket]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)  # padding adds to `dimensions`

    @functools.cached_property
    def cache_lengths(self) -> set[int]:
        return cache_lengths(self.imported.graph)

    @property
    def cache_places(self) -> list[Place]:
        """Those that grow with a cache, as its mask does."""
        pairs = zip(self.places, map(dims.variables_in, self.dimensions.variables), strict=True)
        return [place for place, variables in pairs if self.cache_lengths.intersection(variables)]

    def serves_as(self, places: Set[Place]) -> bool:
        """Whether it is open at exactly these, with any further variables pinned."""
        unpinned = {x for i, x in enumerate(self.places) if not self.dimensions.pin_of(i)}
        return places in (unpinned, set(self.places))

    def rows_added(self, length: int, sizes: Sequence[int]) -> int:
        """By how much the grown caches exceed the variable `length`, since they get the bucket."""
        grown = (x for x in grown_lengths(self.imported.graph) if length in dims.variables_in(x))
        size_of = self.dimensions.at([0 if i == length else n for i, n in enumerate(sizes)])
        return max([0, *(size_of(each.polynomial) for each in grown)])  # type: ignore[attr-defined]

    @functools.cached_property
    def opens(self) -> Opens:
        imported, outputs = self.imported, self.imported.graph.outputs
        sizes: dict[Place, int] = dict(zip(self.places, self.dimensions.variables, strict=True))

        def add(key: Slot | Question, items: Iterable[int]) -> None:
            sizes.update({(key, i): size for i, size in enumerate(items)})

        def add_result(name: str, path: tuple[int, ...], result: Result) -> None:
            for i, each in enumerate(result if isinstance(result, list) else ()):
                add_result(name, (*path, i), each)
            if isinstance(result, int):
                add((name, path), outputs[result].shape)

        for name, result in imported.results.items():
            add_result(name, (), result)
        for name, (elements, _) in imported.sizes.items():
            add((name, SIZES), elements.flat)
        counts: Opens = {
            (q, 0): i for q, i in imported.questions.items() if dims.same(outputs[i].type.size, 1)
        }
        return {
            **{x: dims.open_polynomial(n) for x, n in sizes.items() if dims.is_open(n)},
            **counts,
        }
