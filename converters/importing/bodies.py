"""Imports a subgraph as the body of an IR node."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context, Item, NeedsHost, NeedsValue
from jaxgraph.converters.importing.importer import Importer
from jaxgraph.converters.importing.index_checks import Report, build_reports
from jaxgraph.converters.importing.registry import present
from jaxgraph.converters.reading.source import SourceGraph
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.graph import Graph, Value


def require_fit(c: Context, graph: SourceGraph, arguments: int, own_results: int = 0) -> None:
    """The node passes `arguments` values, and keeps `own_results` for itself."""
    names, results = list(graph.inputs), len(graph.outputs) - own_results
    fits = len(names) >= arguments and all(name in graph.constants for name in names[arguments:])
    c.require(fits, f"its subgraph takes {len(names)} inputs, not {arguments}")
    wanted = len(present(c.source.outputs))
    c.require(wanted <= results, f"it has {wanted} outputs, but its subgraph gives {results}")


class BodyImporter(Importer):
    """What the body reads from outside it gets as a constant of its own, or captures."""

    def __init__(self, owner: Context, source: SourceGraph) -> None:
        self._outer, self._source = owner.importer, source
        # It has its own ledger until it is closed, so that a failed attempt leaves no trace.
        super().__init__(Graph(), self._outer.dialect, source.constants)
        self.copies, self.checks_indices = owner.copies, self._outer.checks_indices
        self.graph._dimensions = owner.graph._dimensions
        self.captured: dict[Value, Value] = {}  # outside -> inside
        self.glue = Context(self, owner.source)  # builds in the body, in the owner's name

    def call(self, arguments: Sequence[Value]) -> list[Value]:
        """The subgraph's results. Raises NeedsHost if one XLA program cannot hold it."""
        for name, argument in zip(self._source.inputs, arguments, strict=False):
            self.constants.pop(name, None)
            self.bind(name, argument)
        try:
            self.convert_all(self._source.nodes)
        except NeedsValue as need:
            raise NeedsHost(f"a shape at {need.question[0]!r} depends on data") from None
        results = [self.read(name) for name in self._source.outputs]
        tensors = [result for result in results if isinstance(result, Value)]
        if len(tensors) < len(results):
            raise NeedsHost("its subgraph returns something other than tensors")
        self.byte_limit.require_stored(tensors)
        return tensors

    def report(self, outputs: Sequence[Value]) -> Report | None:
        """The checks on the indices that `outputs` depend on, for the owner to hand outwards."""
        return next(iter(build_reports(self, outputs, reduce=True)), None)

    def close(self, outputs: list[Value], captures: Sequence[Value]) -> Graph:
        """The body, with one last input for each of `captures`, which may be more than it reads."""
        inside = [self._capture(value) for value in captures]
        captured = set(self.captured.values())
        self.graph.inputs = [*(v for v in self.graph.inputs if v not in captured), *inside]
        graph, ledger = self.finish(outputs), self._outer.graph.ledger
        ledger.adopt(graph.ledger)
        for body in (graph, *(body for node in graph.walk() for body in node.bodies)):
            body.ledger = ledger
        return graph

    def as_constant(self, name: str) -> Constant | np.ndarray | None:
        if name in self.constants or name in self.items:
            return super().as_constant(name)
        return self._outer.as_constant(name)

    def _first_read(self, name: str) -> Item:
        if (constant := self.as_constant(name)) is not None:
            self.constants[name] = constant
            return super()._first_read(name)
        item = self._outer.read(name)
        if isinstance(item, Value) and (sizes := self._outer.known.sizes(item)) is not None:
            return self._sizes(sizes, item.dtype)
        return self._capture_item(item)

    def _capture_item(self, item: Item) -> Item:
        if isinstance(item, list):
            return [self._capture_item(each) for each in item]
        return self._capture(item) if isinstance(item, Value) else item

    def _capture(self, value: Value) -> Value:
        if value not in self.captured:
            self.captured[value] = self.graph.add_input(value.type)
        return self.captured[value]
