"""A loaded model: sorted, with unique ids and tensor names, and with local functions inlined.

It is immutable, and is imported into IR once for each input signature.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from jaxgraph.converters.reading.lineage import Lineage
from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.ledger import Ledger, Origin
from jaxgraph.ir.symbols import Symbols
from jaxgraph.util.atomic import ModelFiles

Dim = int | str | None


@dataclass(frozen=True, slots=True)
class Declared:
    """The type that the model declares for an input or output. None stands for "not said"."""

    kind: str = "tensor"  # or "sequence", "optional", "map"
    dtype: np.dtype | None = None
    shape: tuple[Dim, ...] | None = None
    element: Declared | None = None
    key: int = 0  # a map's, as an ONNX element type

    def __str__(self) -> str:
        if self.kind != "tensor":
            return f"{self.kind} of {self.element}"
        dims = ["..."] if self.shape is None else ["?" if d is None else d for d in self.shape]
        dtype = "string" if self.dtype == np.object_ else self.dtype or "tensor"
        return f"{dtype}[{', '.join(map(str, dims))}]"


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class SourceNode:
    """An absent optional input or output has the empty name."""

    id: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    opsets: Mapping[str, int]
    domain: str = ""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    raw_attrs: tuple[onnx.AttributeProto, ...] = ()  # without subgraphs, or a Constant's data
    captures: tuple[str, ...] = ()  # what its subgraphs read from outside
    parent: str | None = None  # the call or control-flow node that it lies in
    module: str = ""  # the module path in its metadata
    lineage: Lineage | None = None  # only in a model that jaxgraph exported
    notes: bytes = b""  # a NodeProto with its doc string and the metadata of other tools

    @property
    def origin(self) -> Origin:
        return Origin(self.op_type, self.parent, self.module)

    @property
    def origins(self) -> Mapping[str, Origin]:
        """The nodes whose work it does: itself, or those of the model that it was exported from."""
        return self.lineage.working if self.lineage else {self.id: self.origin}

    @property
    def ids(self) -> tuple[str, ...]:
        """Those of its `origins`."""
        return tuple(self.lineage.working) if self.lineage else (self.id,)

    @property
    def symbols(self) -> Symbols:
        return self.lineage.symbols if self.lineage else Symbols([self.id])

    @property
    def opset(self) -> int:
        return self.opsets[self.domain]

    @property
    def reads(self) -> tuple[str, ...]:
        return (*filter(None, self.inputs), *self.captures)

    @property
    def subgraphs(self) -> list[SourceGraph]:
        return [value for value in self.attrs.values() if isinstance(value, SourceGraph)]

    @property
    def attribute_types(self) -> dict[str, int]:
        """Each attribute's `AttributeProto.type`."""
        graphs = (name for name, value in self.attrs.items() if isinstance(value, SourceGraph))
        types = {attribute.name: attribute.type for attribute in self.raw_attrs}
        return {**dict.fromkeys(graphs, onnx.AttributeProto.GRAPH), **types}

    def to_proto(self) -> onnx.NodeProto:
        proto = onnx.helper.make_node(self.op_type, self.inputs, self.outputs, domain=self.domain)
        proto.attribute.extend(self.raw_attrs)
        return proto

    def __str__(self) -> str:
        return f"node {self.id!r} ({self.op_type}, {self.domain or 'ai.onnx'} opset {self.opset})"


@dataclass(frozen=True, eq=False, slots=True)
class SourceGraph:
    inputs: Mapping[str, Declared]
    outputs: tuple[str, ...]
    output_types: tuple[Declared, ...]
    nodes: tuple[SourceNode, ...]
    constants: Mapping[str, Constant | np.ndarray]  # an array holds strings
    captures: tuple[str, ...]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says of itself, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True, eq=False, slots=True)
class SourceModel:
    graph: SourceGraph
    calls: Mapping[str, SourceNode]  # the calls of local functions, which the graph has inlined
    history: Ledger  # what became of the original nodes, if the model was exported
    header: onnx.ModelProto  # its message without nodes, tensors, functions and the history
    functions: tuple[onnx.FunctionProto, ...]  # its local functions, if any was not inlined
    about: ModelMetadata
    path: Path | None = None  # its file, if that is in the binary format
    files: ModelFiles = field(default_factory=ModelFiles)

    def origins(self) -> dict[str, Origin]:
        """Every node that has a fate to explain."""
        present = {id: origin for node in self._nodes() for id, origin in node.origins.items()}
        known = present.keys() | self.history.departures.keys()
        return {id: origin for id, origin in self.history.origins.items() if id in known} | present

    def producers(self) -> dict[str, str]:
        """For each tensor, the id of the node that computes it."""
        return {name: id for node in self._nodes() for id in node.origins for name in node.outputs}

    def _nodes(self) -> list[SourceNode]:
        return [*walk(self.graph.nodes), *self.calls.values()]


def walk(nodes: Iterable[SourceNode]) -> Iterator[SourceNode]:
    for node in nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from walk(subgraph.nodes)


def with_subgraphs(graph: SourceGraph) -> list[SourceGraph]:
    return [graph, *(subgraph for node in walk(graph.nodes) for subgraph in node.subgraphs)]


def pruned(graph: SourceGraph, outputs: Collection[str]) -> SourceGraph:
    """With only these of its outputs, and the nodes that they need."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            nodes.append(node)
    types = {k: x for k, x in zip(graph.outputs, graph.output_types, strict=True) if k in outputs}
    return replace(
        graph, nodes=tuple(nodes[::-1]), outputs=tuple(types), output_types=tuple(types.values())
    )


def in_order(nodes: list[SourceNode]) -> list[SourceNode]:
    """Topologically, and otherwise as the model has them."""
    made = {name for node in nodes for name in node.outputs if name}
    if _is_in_order(nodes, set(made)):
        return nodes
    readers, missing = defaultdict(list), [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in made.intersection(node.reads):
            readers[name].append(index)
            missing[index] += 1
    ready, order = [index for index, count in enumerate(missing) if not count], []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for index in (index for name in order[-1].outputs for index in readers[name]):
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, index)
    if len(order) < len(nodes):
        stuck = [node.id for node, count in zip(nodes, missing, strict=True) if count]
        raise Error(f"the graph has a cycle at or before the nodes {stuck[:5]}")
    return order


def _is_in_order(nodes: list[SourceNode], pending: set[str]) -> bool:
    for node in nodes:
        if not (pending.isdisjoint(node.inputs) and pending.isdisjoint(node.captures)):
            return False
        pending.difference_update(node.outputs)
    return True
