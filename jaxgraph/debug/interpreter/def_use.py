"""Which ONNX node makes and which reads each tensor, and how deep in loops it lies."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterable, Iterator

from jaxgraph.converters.reading.source import SourceGraph, SourceNode
from jaxgraph.ir.constants import Constant

Iteration = tuple[int, ...]  # for each enclosing loop, outermost first, counted from 0
Key = tuple[str, Iteration]  # one value of one tensor

LOOPS = ("Loop", "Scan", "SequenceMap")


class DefUse:
    def __init__(self, graph: SourceGraph) -> None:
        self.graph = graph
        self.producers: dict[str, SourceNode] = {}
        self.readers: dict[str, list[SourceNode]] = collections.defaultdict(list)
        self.constants: dict[str, Constant | object] = {}
        self.homes: dict[str, SourceGraph] = {}
        self.positions: dict[SourceNode, int] = {}
        self._depths: dict[SourceGraph, int] = {}
        self._add(graph, 0)
        self.ids = {node.id for node in self.positions}

    def _add(self, graph: SourceGraph, depth: int) -> None:
        self._depths[graph] = depth
        self.constants.update(graph.constants)
        self.homes.update(dict.fromkeys(graph.inputs, graph))
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                self._add(subgraph, depth + (node.op_type in LOOPS))
            self.positions[node] = len(self.positions)
            for name in node.reads:
                self.readers[name].append(node)
            for name in filter(None, node.outputs):
                self.producers[name], self.homes[name] = node, graph

    def key(self, name: str, iteration: Iteration) -> Key:
        """The key of a tensor's value. One from outside a loop is the same in each iteration."""
        return name, iteration[: self._depths[self.homes[name]]] if name in self.homes else ()

    def executed(self, seen: Iterable[Key]) -> Iterator[tuple[SourceNode, Iteration]]:
        """The nodes of a run that made these values, in order, each after those in its bodies."""
        visits: dict[tuple[SourceGraph, Iteration], set[Iteration]] = collections.defaultdict(set)
        for name, iteration in seen:
            if name in self.homes:
                for outer in (iteration, iteration[:-1]):
                    visits[self.homes[name], outer].add(iteration)

        def visit(
            graph: SourceGraph, iteration: Iteration
        ) -> Iterator[tuple[SourceNode, Iteration]]:
            for node in graph.nodes:
                depth = len(iteration) + (node.op_type in LOOPS)
                for subgraph in node.subgraphs:
                    for inner in sorted(visits[subgraph, iteration]):
                        if len(inner) == depth:
                            yield from visit(subgraph, inner)
                yield node, iteration

        return visit(self.graph, ())

    def behind(self, node: SourceNode, is_known: Callable[[str], bool]) -> list[SourceNode]:
        """The node, and those that lead to it from known tensors, in order."""
        found, stack = {node}, [node]
        while stack:
            for name in stack.pop().reads:
                producer = self.producers.get(name)
                if producer is not None and producer not in found and not is_known(name):
                    found.add(producer)
                    stack.append(producer)
        return self.in_order(found)

    def in_order(self, nodes: Iterable[SourceNode]) -> list[SourceNode]:
        return sorted(nodes, key=self.positions.__getitem__)


def known_id(id: str, ids: Container[str]) -> str:
    """The longest prefix of an id that is in `ids`, or "": `call/inner` may give `call`."""
    while id and id not in ids:
        id = id.rpartition("/")[0]
    return id


def describe(id: str, iteration: Iteration) -> str:
    return f"{id!r} in iteration {', '.join(map(str, iteration))}" if iteration else repr(id)
