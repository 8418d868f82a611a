"""The invariants of a graph."""

from __future__ import annotations

from jaxgraph.errors import Error
from jaxgraph.ir.graph import Graph, Node, Value


class InvalidGraphError(Error):
    """A graph, or an edit of one, breaks an invariant of the IR."""


def verify(graph: Graph) -> None:
    """Check the structure, and that every ONNX node is on a live IR node or in the ledger."""
    _verify_structure(graph)
    carried = {id for node in graph.walk() for id in node.symbols}
    ledger = graph.ledger
    lost = [id for id in ledger.origins if id not in carried and id not in ledger.departures]
    if lost:
        raise InvalidGraphError(f"neither on a node nor in the ledger: {lost}")


def _verify_structure(graph: Graph) -> None:
    defined: dict[Value, None] = dict.fromkeys(graph.inputs)
    for node in (*graph, graph._return):
        if node.graph is not graph or not (node.is_live or node is graph._return):
            raise InvalidGraphError(f"{node!r} is used, but is not a node of this graph")
        _verify_operands(node, defined)
        defined.update(dict.fromkeys(node.outputs))
        for body in node.bodies:
            # A stage is a whole graph with its own ledger. Any other body shares its owner's.
            (_verify_structure if body.ledger is graph.ledger else verify)(body)
    for value in defined:
        for user, position in value.uses:
            is_read = user.inputs[position : position + 1] == [value]
            if not is_read or not (user.is_live or user is graph._return):
                raise InvalidGraphError(f"{value!r} lists a stale use by {user!r}")


def _verify_operands(node: Node, defined: dict[Value, None]) -> None:
    for position, value in enumerate(node.inputs):
        if value not in defined:
            raise InvalidGraphError(f"{node!r} reads {value!r} in a cycle, or without capturing it")
        if (node, position) not in value.uses:
            raise InvalidGraphError(f"{value!r} does not list its use by {node!r}")
    captures = node.attrs.get("captures", 0)
    for body in node.bodies if captures else ():
        outside = [value.type for value in node.inputs[-captures:]]
        if outside != [value.type for value in body.inputs[-captures:]]:
            raise InvalidGraphError(f"a body of {node!r} disagrees with it on what it captures")
