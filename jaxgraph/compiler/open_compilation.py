"""A model compiled for many sizes of some dimensions, each bucket when a call first needs it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from jaxgraph.compiler.buckets import Buckets, Served, Tie
from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.inputs import Accepted, Interface
from jaxgraph.compiler.ladders import Ladder
from jaxgraph.compiler.stages import Stages
from jaxgraph.converters.importing.frontier import Data, DataType, types_of
from jaxgraph.converters.reading.source import SourceModel
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType


class OpenCompilation(Compilation):
    """It takes any sizes, and is what `Model.run` uses. `first` is the stage that ran last."""

    buckets: Buckets

    def __init__(
        self,
        source: SourceModel,
        interface: Interface,
        types: dict[str, DataType],
        buckets: Buckets,
    ) -> None:
        self.buckets = buckets
        super().__init__(source, interface, types, buckets.stages)

    def _compile(self) -> None:
        pass

    def _values(self, inputs: Mapping[str, Any]) -> dict[str, Data]:
        if isinstance(inputs, Accepted):
            return dict(inputs)
        return self.interface.accept(inputs, sizes_change=True)

    def _serve(self, values: Mapping[str, Data]) -> Served:
        return self.serve_types(types_of(values))

    def serve_types(self, types: Mapping[str, DataType]) -> Served:
        served = self.buckets.serve(self.start, types, {})
        served = served or Served(self.stages.get(self.start, types, {}))
        self.first = served.stage
        return served

    def _takes(self, name: str, given: DataType | str) -> bool:
        return True

    def exact(self, inputs: Mapping[str, Any] | None = None) -> Compilation:
        if inputs is None:
            raise Error(
                "this takes a program for fixed sizes: compile it without ranges or buckets"
            )
        own = self.stages
        stages = Stages(own.dialect, own.options, own.store, own.keys, is_lazy=True)
        return Compilation(self.source, self.interface, types_of(self._accept(inputs)), stages)


class RangedCompilation(OpenCompilation):
    """It takes the sizes of its ladders on their dimensions, and those of `types` on the others."""

    def _compile(self) -> None:
        for name, type in self.types.items():
            if not self._takes(name, type):
                raise Error(
                    f"input {name!r} is {type}, which is not within {self.signature()[name]}"
                )
        try:
            self.serve_types(self.types)
        except Error:  # the model may take only the lower part of a range
            if (types := next(filter(self._tries, self._bucket_ends({}, 2)), None)) is None:
                raise
            self.types = types

    def warm_up(self) -> None:
        for types in self._bucket_ends(self.buckets.ties(self.start, self.types)):
            self._tries(types)

    def _tries(self, types: Mapping[str, DataType]) -> bool:
        """Whether the model takes these sizes. It need not take every combination."""
        try:
            self.serve_types(types)
        except Error:
            return False
        return True

    def _bucket_ends(
        self, ties: Mapping[str, Tie], least: int = 0
    ) -> Iterator[dict[str, DataType]]:
        """Signatures that meet every bucket, on both sides of a guard on its size or parity."""

        def ends(ladder: Ladder) -> list[int]:
            sizes = range(1, ladder.capacities[-1] + 1) if ladder.sizes is None else ladder.sizes
            parts = ladder._replace(sizes=sizes).buckets()
            return sorted(
                {size for part in parts for size in (*part[:2], part[-1]) if size >= least}
            )

        ladders = {name: x for name, x in self.buckets.ladders.items() if name not in ties}
        for chosen in itertools.product(*map(ends, ladders.values())):
            sizes = dict(zip(ladders, chosen, strict=True))
            sizes |= {name: tie(sizes) for name, tie in ties.items()}
            types = {name: self._resized(name, sizes) for name in self.types}
            if all(map(self._takes, types, types.values())):
                yield types

    def _resized(self, name: str, sizes: Mapping[Any, Any]) -> DataType:
        type, declared = self.types[name], self.interface.declared[name].shape
        if not (isinstance(type, TensorType) and declared):
            return type
        return TensorType(type.dtype, map(sizes.get, declared, type.shape))

    def _takes(self, name: str, given: DataType | str) -> bool:
        if not (isinstance(given, TensorType) and name in self.types):
            return given == self.types.get(name, "its default")
        expected, ladders = self.types[name], self.buckets.ladders
        declared = self.interface.declared[name].shape
        if not (isinstance(expected, TensorType) and declared and given.dtype == expected.dtype):
            return given == expected
        return all(
            ladders[dim].takes(size) if dim in ladders else size == fixed  # type: ignore[index]
            for dim, size, fixed in zip(declared, given.shape, expected.shape, strict=True)
        )

    def signature(self) -> dict[str, str]:
        def spelled(name: str, type: DataType) -> str:
            declared, ladders = self.interface.declared[name].shape, self.buckets.ladders
            if not (isinstance(type, TensorType) and declared):
                return str(type)
            pairs = zip(declared, type.shape, strict=True)
            sizes = [f"{dim} in {ladders[dim]}" if dim in ladders else str(n) for dim, n in pairs]  # type: ignore[index]
            return f"{str(type).partition('[')[0]}[{','.join(sizes)}]"

        return {name: spelled(name, type) for name, type in self.types.items()}
