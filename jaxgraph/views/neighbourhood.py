"""The part of a graph that lies around one ONNX node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jaxgraph.ir.graph import Graph, Node, Value

Vertex = Node | Value  # a value stands for an input of the graph, or of a body


class Edge(NamedTuple):
    source: Vertex
    target: Node
    value: Value
    leaves_body: bool = False


class Neighbourhood:
    """The nearest `limit` vertices within `radius` steps of the centres, or the first of all.

    A constant is no vertex unless it is a centre, since a shared one would join distant nodes.
    """

    def __init__(self, graph: Graph, centres: Collection[Node], radius: int, limit: int) -> None:
        centres = dict.fromkeys(centres)
        nodes = [node for node in graph.walk() if not node.is_constant or node in centres]
        nodes += [graph._return] if graph.outputs else []
        edges = [
            edge
            for node in nodes
            for edge in _edges_into(node)
            if edge.value.constant is None or edge.source in centres
        ]
        in_order = [*graph.inputs, *nodes, *(edge.source for edge in edges)]
        reached = _within(radius, centres, edges) if centres else list(dict.fromkeys(in_order))
        self.vertices = dict.fromkeys(reached[:limit])
        self.left_out = len(reached) - len(self.vertices)
        self.edges = [e for e in edges if e.source in self.vertices or e.target in self.vertices]


def carriers(graph: Graph, id: str, parents: Mapping[str, str | None]) -> list[Node]:
    """The nodes with this symbol. For a call that was inlined, those with what it held."""
    nodes = list(graph.walk())

    def lies_in_it(symbol: str) -> bool:
        parent = parents.get(symbol)
        return parent is not None and (parent == id or lies_in_it(parent))

    return [node for node in nodes if id in node.symbols] or [
        node for node in nodes if any(map(lies_in_it, node.symbols))
    ]


def _edges_into(node: Node) -> Iterator[Edge]:
    for value in dict.fromkeys(node.inputs):
        yield Edge(value.producer or value, node, value)
    for value in dict.fromkeys(value for body in node.bodies for value in body.outputs):
        yield Edge(value.producer or value, node, value, leaves_body=True)


def _within(radius: int, centres: Collection[Node], edges: list[Edge]) -> list[Vertex]:
    neighbours: dict[Vertex, list[Vertex]] = defaultdict(list)
    for edge in edges:
        neighbours[edge.source].append(edge.target)
        neighbours[edge.target].append(edge.source)
    distances: dict[Vertex, int] = dict.fromkeys(centres, 0)
    queue = list(distances)
    for vertex in queue:
        for other in neighbours[vertex] if distances[vertex] < radius else ():
            if other not in distances:
                distances[other] = distances[vertex] + 1
                queue.append(other)
    return queue
