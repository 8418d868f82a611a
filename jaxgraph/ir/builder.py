"""Adds nodes to a graph and remembers them, so that `replace` never searches for what is new."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxgraph.ir.constants import Constant, Literal
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import TensorType


class NodeBuilder:
    """The part of `jaxgraph.Builder` that needs no type inference.

    Each node that it makes carries `symbols`, or, when built `like=` another, that node's.
    """

    def __init__(self, graph: Graph, symbols: Iterable[str] = ()) -> None:
        self.graph = graph
        self.symbols = tuple(symbols)
        self.fresh: dict[Node, Node | None] = {}  # each new node, and the node that it is like
        self.discarded: list[Node] = []

    def node(
        self,
        op: str,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        types: Iterable[TensorType],
        *,
        bodies: Sequence[Graph] = (),
        like: Node | None = None,
    ) -> Node:
        symbols = self.symbols if like is None else like.symbols
        node = self.graph._attach(Node(self.graph, op, inputs, attrs, types, bodies, symbols))
        self.fresh[node] = like
        return node

    def constant(self, constant: Constant) -> Value:
        op = "literal" if isinstance(constant, Literal) else "weight"
        return self.node(op, (), {"value": constant}, [constant.type]).output

    def literal(self, content: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        return self.constant(Literal(np.array(content, dtype)))

    def discard(self, node: Node) -> None:
        """Have `replace` treat `node`, and what dies behind it, as dead instead of as donors."""
        self.discarded.append(node)

    def abandon(self) -> None:
        """Take back every node built so far."""
        for node in reversed(self.fresh):
            self.graph._detach(node)
        self.fresh.clear()
