"""Converts ONNX nodes to IR, one at a time, for concrete input types."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxgraph.converters.importing.byte_limit import ByteLimit
from jaxgraph.converters.importing.context import (
    HOST_SEQUENCE,
    ON_HOST,
    Context,
    Inline,
    Item,
    NeedsHost,
    NeedsHostSequence,
    NeedsValue,
    Question,
)
from jaxgraph.converters.importing.index_checks import Report, Request
from jaxgraph.converters.importing.known import KnownValues
from jaxgraph.converters.importing.registry import ConverterTable, present
from jaxgraph.converters.importing.schemas import check_operands
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.dims import Pin
from jaxgraph.ir.edit import sweep
from jaxgraph.ir.graph import Graph, Value
from jaxgraph.ir.ledger import Reason
from jaxgraph.limits import exhaustion
from jaxgraph.ops.builder import Builder


class NodeError(Error):
    """An error that already names its node."""


class ConverterError(NodeError):
    """A stray exception in a converter: its own bug, or a check of the node that it lacks."""


class Importer:
    """Fills one graph. It gives up on a node that needs data or the host; subclasses do not."""

    def __init__(
        self,
        graph: Graph,
        dialect: ConverterTable,
        constants: Mapping[str, Constant | np.ndarray],
        answers: Mapping[Question, np.ndarray] | None = None,
    ) -> None:
        self.graph, self.dialect, self.answers = graph, dialect, answers or {}
        self.constants = dict(constants)  # each becomes a node when it is first read
        self.items: dict[str, Item] = {}
        self.known, self.byte_limit = KnownValues(), ByteLimit(dialect.limits)
        self._reader = Builder(graph)  # makes the constants, which are no ONNX node's work
        self.copies = 1  # more in a body that its owner unrolls
        self.checks_indices = False  # only `run` can read a check's result
        self.checks: list[tuple[Request | Report, list[Value]]] = []  # with their node's results

    def read(self, name: str) -> Item:
        if name and name not in self.items:
            self.bind(name, self._first_read(name))
        return self.items[name] if name else None

    def bind(self, name: str, item: Item) -> None:
        self.items[name] = item
        if isinstance(item, Value):
            item.tensors[name] = None

    def as_constant(self, name: str) -> Constant | np.ndarray | None:
        """What a body or a later stage can use in place of receiving this tensor."""
        if name in self.constants:
            return self.constants[name]
        item = self.items.get(name)
        return self.known.portable(item) if isinstance(item, Value) else None

    def convert_all(self, nodes: Iterable[SourceNode]) -> None:
        queue = deque(nodes)
        while queue:
            node = queue.popleft()
            queue.extendleft(reversed(self.convert(node)))

    def convert(self, node: SourceNode) -> list[SourceNode]:
        """Returns the nodes, if any, that are to be converted in this one's place."""
        context = Context(self, node)
        if self.graph._dimensions:
            self.graph._dimensions.cause = Pin(
                node.id, f"{node.op_type} needs it as a fixed number"
            )
        try:
            results = self._call(context, node)
        except NeedsHost:
            context.abandon()
            raise
        except NeedsValue as need:
            need.carried = context.carried
            raise
        except NodeError:
            raise
        except Error as error:
            raise NodeError(f"{node}: {error}") from error
        except (MemoryError, RuntimeError) as error:
            # A RecursionError goes on to where there is room to report it.
            if isinstance(error, RecursionError) or not (reason := exhaustion(error)):
                raise
            raise NodeError(f"{node}: {reason}") from error
        self.account_for(node)
        if isinstance(results, Inline):
            context.abandon()
            self.depart(node, "inlined")
            self.constants.update(results.constants)
            return [_heir(each, node) for each in results.nodes]
        self._bind_results(context, results if isinstance(results, tuple) else (results,))
        return []

    def account_for(self, node: SourceNode) -> None:
        for id, origin in node.origins.items():
            self.graph.ledger.origins.setdefault(id, origin)

    def depart(self, node: SourceNode, reason: Reason) -> None:
        self.graph.ledger.depart(node.ids, reason, "import")

    def finish(self, outputs: list[Value]) -> Graph:
        """Close the graph, and drop the shape arithmetic that became attributes."""
        self.byte_limit.require_stored(outputs)
        self.graph.outputs = outputs
        sweep(self.known.unused(), "folded", "import")
        return self.graph

    def _first_read(self, name: str) -> Item:
        constant = self.constants[name]
        if isinstance(constant, np.ndarray):
            return ON_HOST
        value = self._reader.constant(constant)
        self.known.learn_constant(value, constant)
        return value

    def _sizes(self, elements: np.ndarray, dtype: np.dtype) -> Value:
        """Shape arithmetic that was done outside this graph."""
        value = self._reader.literal(elements, dtype)
        self.known.learn(value.producer)  # type: ignore[arg-type]
        return value

    def _call(self, context: Context, node: SourceNode) -> Any:
        converter = self.dialect.converter(node)
        inputs = [self.read(name) for name in present(node.inputs)]
        if not converter.is_custom:
            check_operands(node, inputs)
        if not converter.structural and set(map(type, inputs)) != {Value}:
            if any(is_on_host(item) for item in inputs):
                raise NeedsHost("it reads strings or a map")
            for name, item in zip(node.inputs, inputs, strict=False):
                if name and not isinstance(item, Value):
                    raise Error(f"its input {name!r} is not a tensor")
        try:
            return converter.function(context, *inputs, **converter.arguments(node))
        except (Error, NeedsHost, NeedsValue):
            raise
        except Exception as error:
            if converter.is_custom or exhaustion(error):
                raise
            types = ", ".join(str(getattr(item, "type", "-")) for item in inputs)
            raise ConverterError(
                f"{node}: its converter failed on ({types}) with {type(error).__name__}: {error}. "
                "This may be a bug in jaxgraph, and not a fault of the model."
            ) from error

    def _bind_results(self, context: Context, results: tuple[Item, ...]) -> None:
        node = context.source
        if len(present(node.outputs)) > len(results):
            raise NodeError(f"{node}: has {len(node.outputs)} outputs, at most {len(results)} fit")
        for name, item in zip(node.outputs, results, strict=False):
            if name:
                self.bind(name, item)
        for check in context.checks:
            self.checks.append((check, [item for item in results if isinstance(item, Value)]))
        if not context.fresh:
            self.depart(node, "removed")
            # As after a rewrite, a no-op's name rides on the node before it.
            first = results[0]
            if isinstance(first, Value) and first.producer and not first.producer.is_constant:
                first.producer.symbols.merge(node.symbols, riding=True)


def _heir(node: SourceNode, replaced: SourceNode) -> SourceNode:
    """What takes the place of an exported node stands for the same originals."""
    if node.lineage or not replaced.lineage:
        return node
    return dataclasses.replace(node, lineage=replaced.lineage)


def is_on_host(item: Item) -> bool:
    return item is ON_HOST or (isinstance(item, list) and any(map(is_on_host, item)))


def require_in_xla(*items: Item) -> None:
    if any(item is HOST_SEQUENCE for item in items):
        raise NeedsHostSequence("the length of its sequence is decided in the run")
    if any(map(is_on_host, items)):
        raise NeedsHost("it reads strings or a map")
