"""SSA values, nodes and graphs.

A graph stores no schedule, so an edit never has to find a place for a node or repair an order;
iteration derives one. A body (a branch, a loop's step) is a closed graph: what it captures from
outside is an operand of its owner and an input of its own, so captures are ordinary uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxgraph.ir import printer
from jaxgraph.ir.constants import Constant, Literal
from jaxgraph.ir.dims import Dimensions
from jaxgraph.ir.ledger import Ledger
from jaxgraph.ir.symbols import Symbols
from jaxgraph.ir.types import Permutation, TensorType
from jaxgraph.util import display
from jaxgraph.util.display import Displayed


class Value:
    """A node's result, or a graph input (then `producer` is None).

    `tensors` maps each ONNX tensor that this value is to the permutation that turns the value
    into that tensor, or to None when their layouts are the same.
    """

    __slots__ = ("graph", "producer", "tensors", "type", "uses")

    def __init__(self, type: TensorType, graph: Graph, producer: Node | None) -> None:
        self.type, self.graph, self.producer = type, graph, producer
        self.uses: dict[tuple[Node, int], None] = {}  # a dict, for its order
        self.tensors: dict[str, Permutation | None] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def users(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    @property
    def constant(self) -> Constant | None:
        node = self.producer
        return node.attrs["value"] if node is not None and node.is_constant else None

    @property
    def literal(self) -> np.ndarray | None:
        """The value's content, unless it is a weight or is computed at run time."""
        constant = self.constant
        return constant.array if isinstance(constant, Literal) else None

    def __repr__(self) -> str:
        return f"<{self.producer.op if self.producer else 'input'} {self.type}>"


class Node:
    __slots__ = ("attrs", "bodies", "graph", "inputs", "is_constant", "op", "outputs", "symbols")

    def __init__(
        self,
        graph: Graph,
        op: str,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        types: Iterable[TensorType],
        bodies: Sequence[Graph] = (),
        symbols: Iterable[str] = (),
    ) -> None:
        self.graph, self.op, self.attrs = graph, op, attrs
        self.is_constant = op == "literal" or op == "weight"
        self.inputs = list(inputs)
        self.outputs = tuple([Value(type, graph, self) for type in types])
        self.bodies = tuple(bodies)
        self.symbols = Symbols(symbols)
        for position, value in enumerate(self.inputs):
            value.uses[self, position] = None

    @property
    def output(self) -> Value:
        (value,) = self.outputs
        return value

    @property
    def is_used(self) -> bool:
        outputs = self.outputs
        return bool(outputs[0].uses) if len(outputs) == 1 else any(v.uses for v in outputs)

    @property
    def is_live(self) -> bool:
        return self in self.graph._nodes

    @property
    def producers(self) -> list[Node]:
        return [value.producer for value in self.inputs if value.producer is not None]

    def _unlink(self) -> None:
        for position, value in enumerate(self.inputs):
            del value.uses[self, position]

    def __repr__(self) -> str:
        return f"<{self.op} {list(self.symbols)}>"


class Graph(Displayed):
    def __init__(self, ledger: Ledger | None = None) -> None:
        self.ledger = ledger or Ledger()
        self.inputs: list[Value] = []
        self._nodes: dict[Node, None] = {}
        self._order: list[Node] | None = None  # until the next edit
        # The outputs are this node's operands, which makes them uses like any other.
        self._return = Node(self, "return", (), {}, ())
        self._dimensions: Dimensions | None = None  # if shapes and attributes may hold a `Dim`
        self._source_map: Callable[[], Any] | None = None  # set by the program that compiled it

    def add_input(self, type: TensorType, name: str | None = None) -> Value:
        value = Value(type, self, None)
        if name is not None:
            value.tensors[name] = None
        self.inputs.append(value)
        return value

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(self._return.inputs)

    @outputs.setter
    def outputs(self, values: Sequence[Value]) -> None:
        self._return._unlink()
        self._return = Node(self, "return", values, {}, ())

    def _attach(self, node: Node) -> Node:
        self._nodes[node] = self._order = None
        return node

    def _detach(self, node: Node) -> None:
        node._unlink()
        del self._nodes[node]
        self._order = None

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[Node]:
        """Producers before users, else oldest first, with constants just before their first use."""
        self._order = order = self._order or self._ordered()
        return iter(order)

    def _ordered(self) -> list[Node]:
        placed: dict[Node, None] = {}
        entered: set[Node] = set()  # so that a cycle, which `verify` reports, ends the search
        stack = [node for node in reversed(self._nodes) if not node.is_constant]
        while stack:
            node = stack[-1]
            if node in entered:
                placed[stack.pop()] = None
                continue
            entered.add(node)
            for value in reversed(node.inputs):
                if value.producer is not None and value.producer not in entered:
                    stack.append(value.producer)
        return [*(placed | self._nodes)]

    def walk(self) -> Iterator[Node]:
        """Every node, those in bodies too."""
        for node in self:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def copy(self) -> Graph:
        """An independent graph with the same symbols, tensor names and ledger."""
        return self._copy(self.ledger.copy())

    def _copy(self, ledger: Ledger) -> Graph:
        graph = Graph(ledger)
        twins = {value: graph.add_input(value.type) for value in self.inputs}
        for node in self:
            inputs = [twins[value] for value in node.inputs]
            types = [value.type for value in node.outputs]
            bodies = [body._copy(ledger) for body in node.bodies]
            twin = Node(graph, node.op, inputs, node.attrs, types, bodies, node.symbols)
            twins.update(zip(node.outputs, graph._attach(twin).outputs, strict=True))
        for value, twin_value in twins.items():
            twin_value.tensors.update(value.tensors)
        graph.outputs = [twins[value] for value in self.outputs]
        return graph

    def draw(self, around: str | None = None, *, radius: int = 2) -> Any:
        """A `graphviz.Digraph` of the nodes within `radius` steps of an ONNX node, or of all.

        In a program's graph, the nodes of one kernel are one cluster.
        """
        return display.viewer().draw(self, around, radius, self._source_map and self._source_map())

    def __str__(self) -> str:
        return printer.listing(self)

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} nodes>"
