"""A stage with open sizes, and the host's part in running it: padding inputs, cropping results.

Both are NumPy's work, since a slice or a pad on the device would compile for each new size.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxgraph.converters.importing.context import Question
from jaxgraph.converters.importing.frontier import SIZES, ImportedStage, Result, Slot
from jaxgraph.ir import dims
from jaxgraph.ops.axes import Shape
from jaxgraph.ops.registry import Array
from jaxgraph.rewrites.padding import Bucket
from jaxgraph.rewrites.padding.caches import cache_lengths
from jaxgraph.util.memory import aligned_empty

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
    lock: threading.Lock = field(default_factory=threading.Lock)  # padding adds to `dimensions`

    @functools.cached_property
    def cache_lengths(self) -> set[int]:
        return cache_lengths(self.imported.graph)

    @property
    def cache_places(self) -> list[Place]:
        """Those that grow with a cache, as its mask does."""
        pairs = zip(self.places, map(dims.variables_in, self.dimensions.variables), strict=True)
        return [place for place, variables in pairs if self.cache_lengths.intersection(variables)]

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


class Padding(NamedTuple):
    """How the calls of one signature use a bucket's executable."""

    shapes: list[Shape]  # of the stage's inputs, at their capacities
    feed: list[np.ndarray]  # the further inputs, which say how much of those is true
    true_shapes: list[Shape]  # of the results
    sizes: dict[str, np.ndarray]  # the results that are only shape arithmetic
    opens: Opens
    zeroed_inputs: Container[int]
    zeroed_outputs: Container[int]

    @classmethod
    def of(cls, stage: OpenStage, bucket: Bucket, size_of: dims.SizeOf) -> Padding:
        graph = stage.imported.graph
        sizes, *tables = bucket.feed(size_of)
        capacities = (bucket.shape(node.output.shape) for node in bucket.tables)
        return cls(
            bucket.input_shapes,
            [sizes, *map(padded, tables, capacities)],
            [tuple(map(size_of, value.shape)) for value in graph.outputs],
            {
                name: np.array(list(map(size_of, elements.flat)), dtype).reshape(elements.shape)
                for name, (elements, dtype) in stage.imported.sizes.items()
            },
            stage.opens,
            bucket.zeroed_inputs,
            bucket.zeroed_outputs,
        )

    def pad(self, arrays: Sequence[Array]) -> list[Array]:
        pairs = enumerate(zip(arrays, self.shapes, strict=True))
        return [*(padded(x, shape, i in self.zeroed_inputs) for i, (x, shape) in pairs), *self.feed]


def cropped(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else np.asarray(array)[tuple(map(slice, shape))]


def padded(array: Array, shape: Shape, with_zeros: bool = False) -> Array:
    if array.shape == shape:
        return array
    whole = (aligned_zeros if with_zeros else blank)(shape, array.dtype)
    whole[tuple(map(slice, array.shape))] = np.asarray(array)
    return whole


def aligned_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    zeros = aligned_empty(shape, dtype)
    zeros[...] = 0
    return zeros


def blank(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """What fills the padding. No result may depend on it, and the tests put NaN here."""
    return np.zeros(shape, dtype)
