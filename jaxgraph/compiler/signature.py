"""The inputs that a program is compiled for: one signature, or ranges of sizes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxgraph.compiler.buckets import Tie
from jaxgraph.compiler.inputs import ANY_SIZE, Interface
from jaxgraph.compiler.ladders import FOR_BATCHES, Ladder
from jaxgraph.converters.importing.frontier import DataType, type_of
from jaxgraph.converters.reading.source import SourceGraph
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType
from jaxgraph.runtime.host_arrays import ARRAY_TYPES

_DEFAULT = "its default"


class Signature:
    """It takes the `ladders`' sizes on their dimensions, and those of `types` on the others."""

    def __init__(
        self, interface: Interface, types: dict[str, DataType], ladders: Mapping[str, Ladder]
    ) -> None:
        self.types, self.ladders, self._declared = types, ladders, interface.declared

        def sizes(dim: Any, size: int) -> range:
            return (ladders[dim].sizes or ANY_SIZE) if dim in ladders else range(size, size + 1)

        self._ranges = {
            name: (type.dtype, tuple(map(sizes, self._dims(name, type), type.shape)))
            for name, type in types.items()
            if isinstance(type, TensorType)
        }
        for name, type in types.items():
            if isinstance(type, TensorType) and not self._takes(name, type):
                raise Error(f"input {name!r} is {type}, which is not within {self.spelled()[name]}")

    def unchanged(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The inputs in order, if all are arrays that it takes as they are: a call's one check."""
        if type(inputs) is not dict or not len(inputs) == len(self._ranges) == len(self.types):
            return None
        values = {}
        for name, (dtype, ranges) in self._ranges.items():
            values[name] = data = inputs.get(name)
            if not (type(data) in ARRAY_TYPES and data.dtype is dtype):  # type: ignore[union-attr]
                return None
            shape = data.shape  # type: ignore[union-attr]
            if not (len(shape) == len(ranges) and all(map(operator.contains, ranges, shape))):
                return None
        return values

    def require(self, values: Mapping[str, Any]) -> None:
        for name in {**self.types, **values}:
            if name not in values or not self._takes(name, values[name]):
                given = type_of(values[name]) if name in values else _DEFAULT
                raise Error(
                    f"input {name!r} is {given}, but this program was compiled for "
                    f"{self.spelled().get(name, _DEFAULT)}. "
                    "Model.run compiles for whatever it is given."
                )

    def spelled(self) -> dict[str, str]:
        def spelled(name: str, type: DataType) -> str:
            if not isinstance(type, TensorType):
                return str(type)
            pairs, ladders = zip(self._dims(name, type), type.shape, strict=True), self.ladders
            sizes = [f"{dim} in {ladders[dim]}" if dim in ladders else str(n) for dim, n in pairs]
            return f"{str(type).partition('[')[0]}[{','.join(sizes)}]"

        return {name: spelled(name, type) for name, type in self.types.items()}

    def corners(self, ties: Mapping[str, Tie], least: int = 0) -> Iterator[dict[str, DataType]]:
        """Signatures that meet every bucket, on both sides of a guard on its size or parity.

        With `total = past + new`, each of the three follows from the ends of the others in turn.
        """
        ends = {name: _ends(ladder, least) for name, ladder in self.ladders.items()}
        ties = {name: tie for name, tie in ties.items() if name in ends}
        free, seen = [name for name in ends if name not in ties], set()
        swaps = [(name, tied) for tied in ties for name in free]
        for solved, tied in [(None, None), *swaps]:
            given = [tied if name == solved else name for name in free]
            for chosen in itertools.product(*map(ends.__getitem__, given)):  # type: ignore[arg-type]
                sizes: dict[Any, int] = dict(zip(given, chosen, strict=True))
                if solved and tied:
                    at_0, at_1 = (ties[tied](sizes | {solved: size}) for size in (0, 1))
                    if at_0 == at_1:
                        break
                    sizes[solved] = (sizes[tied] - at_0) // (at_1 - at_0)
                sizes |= {name: tie(sizes) for name, tie in ties.items()}
                point = tuple(map(sizes.get, ends))
                if point not in seen and all(self.ladders[k].takes(n) for k, n in sizes.items()):
                    seen.add(point)
                    yield {name: self._resized(name, sizes) for name in self.types}

    def _takes(self, name: str, value: Any) -> bool:
        if name not in self._ranges or (shape := getattr(value, "shape", None)) is None:
            return type_of(value) == self.types.get(name, _DEFAULT)
        dtype, ranges = self._ranges[name]
        is_alike = value.dtype == dtype and len(shape) == len(ranges)
        return is_alike and all(map(operator.contains, ranges, shape))

    def _dims(self, name: str, type: TensorType) -> tuple[Any, ...]:
        return self._declared[name].shape or (None,) * type.rank

    def _resized(self, name: str, sizes: Mapping[str, int]) -> DataType:
        if not isinstance(type := self.types[name], TensorType):
            return type
        return TensorType(type.dtype, map(sizes.get, self._dims(name, type), type.shape))


def _ends(ladder: Ladder, least: int) -> list[int]:
    sizes = range(1, ladder.capacities[-1] + 1) if ladder.sizes is None else ladder.sizes
    # A batch's default capacities include those of any other dimension.
    parts = ladder._replace(sizes=sizes, default=FOR_BATCHES).buckets()
    return sorted({size for part in parts for size in (*part[:2], part[-1]) if size >= least})


class Growth(NamedTuple):
    """The names of a decoder's lengths, for which `total = past + new`."""

    past: str
    new: str
    total: str

    @classmethod
    def of(cls, graph: SourceGraph) -> Growth | None:
        """A guess from the declared shapes, good only for choosing sizes that are worth a try."""
        inputs = dict.fromkeys(each.shape or () for each in graph.inputs.values())
        outputs = dict.fromkeys(each.shape or () for each in graph.output_types)
        names = dict.fromkeys(dim for shape in inputs for dim in shape if isinstance(dim, str))
        returned = {dim for shape in outputs for dim in shape}
        for cache, grown in itertools.product(inputs, outputs):
            changes = [(a, b) for a, b in zip(cache, grown, strict=False) if a != b]
            if len(cache) == len(grown) > 2 and len(changes) == 1:
                ((past, total),) = changes
                new = next((name for name in names if name not in (*cache, total)), None)
                if new and past in names and past not in returned and total in names:
                    return cls(str(past), new, str(total))
        return None

    def completed(self, dims: Mapping[str, int | range]) -> dict[str, int | range]:
        """With the past or the total length, if only the other is given."""
        spans = {k: x if isinstance(x, range) else range(x, x + 1) for k, x in dims.items()}
        past, new, total = map(spans.get, self)
        if new and past and self.total not in dims:
            name, sizes = self.total, range(past[0] + new[0], past[-1] + new[-1] + 1)
        elif new and total and self.past not in dims:
            name, sizes = self.past, range(max(total[0] - new[-1], 0), total[-1] - new[0] + 1)
        else:
            return dict(dims)
        return {**dims, name: sizes[0] if len(sizes) == 1 else sizes}

    def fitted(self, sizes: dict[str, int], ladders: Mapping[str, Ladder]) -> dict[str, int]:
        """The sizes, with those that have a ladder lowered until the lengths add up."""
        if not set(self) <= sizes.keys():
            return sizes
        past, new, total = map(sizes.__getitem__, self)
        if self.new in ladders:  # leaves a past that is open
            new = max(min(new, total - (2 if self.past in ladders else past)), 1)
        past = min(past, total - new) if self.past in ladders else past
        fitted = dict(zip(self, (past, new, past + new), strict=True))
        fits = (ladders[k].takes(n) if k in ladders else n == sizes[k] for k, n in fitted.items())
        return sizes | fitted if past >= 0 and all(fits) else sizes
