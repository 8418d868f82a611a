"""Replaces nodes in a copy of a written model. A new node has the symbols of the one it serves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from jaxgraph.converters.export.saving import WrittenModel
from jaxgraph.converters.export.writer import Names
from jaxgraph.converters.reading import lineage
from jaxgraph.interop.open_export import node_protos
from jaxgraph.ir.ledger import Ledger, Origin
from jaxgraph.ir.symbols import Symbols


class Editor:
    def __init__(self, base: WrittenModel) -> None:
        self.model, self._arrays = onnx.ModelProto(), dict(base.weights)
        self.model.CopyFrom(base.model)
        graph, nodes = self.model.graph, list(node_protos(base.model.graph))
        tensors = [name for node in nodes for name in (*node.input, *node.output)]
        tensors += [each.name for each in graph.input] + [each.name for each in graph.initializer]
        self._tensors, self._nodes = Names(tensors, ()), Names((x.name for x in nodes), ())
        self._ledger = lineage.take_ledger(self.model) or Ledger()
        self._constants: dict[Any, str] = {}
        self._into: list[onnx.NodeProto] = []
        self._served, self._parents = onnx.NodeProto(), list[onnx.NodeProto]()
        self._shared: dict[Any, str] = {}

    def rewrite(self, visit: Callable[[onnx.NodeProto], None]) -> WrittenModel:
        """`visit` gets each node, and adds what takes its place: itself, by `keep`."""
        self._rewrite(self.model.graph, visit)
        graph = self.model.graph
        read = {each.name for each in graph.input} | self._prune(graph)
        small = [each for each in graph.initializer if each.name in read]
        del graph.initializer[:]
        graph.initializer.extend(small)
        lineage.write_short_ledger(self.model, self._ledger)
        return WrittenModel.of(self.model, {k: x for k, x in self._arrays.items() if k in read})

    def _rewrite(self, graph: onnx.GraphProto, visit: Callable[[onnx.NodeProto], None]) -> None:
        nodes, shared = list[onnx.NodeProto](), dict(self._shared)  # a body sees what is outside
        for node in graph.node:
            for body in (each.g for each in node.attribute if each.HasField("g")):
                self._parents.append(node)
                self._shared = shared
                self._rewrite(body, visit)
                self._parents.pop()
            self._into, self._served, self._shared = nodes, node, shared
            visit(node)
        del graph.node[:]
        graph.node.extend(nodes)

    def _prune(self, graph: onnx.GraphProto) -> set[str]:
        """Drops the nodes that only made a float weight. Returns the names that are read."""
        read, nodes = {each.name for each in graph.output}, []
        for node in reversed(graph.node):
            if read.isdisjoint(node.output):
                self._served = node
                self._ledger.depart(self.record(), "folded", "quantize")
                continue
            nodes.append(node)
            self._parents.append(node)
            read.update(node.input, *(self._prune(x.g) for x in node.attribute if x.HasField("g")))
            self._parents.pop()
        del graph.node[:]
        graph.node.extend(nodes[::-1])
        return read

    def keep(self, node: onnx.NodeProto) -> None:
        self._into.append(node)

    def add(self, op_type: str, *inputs: str | np.ndarray, output: str = "", **attrs: Any) -> str:
        """With `name=`, it is the node that does the served one's main work."""
        served = self._served
        name = attrs.pop("name", None) or self._nodes.claim((), f"{served.name}/{op_type}")
        output = output or self.tensor(f"{name}_output")
        operands = [x if isinstance(x, str) else self._literal(x) for x in inputs]
        node = helper.make_node(op_type, operands, [output], name, **attrs)
        lineage.write_symbols(node, Symbols(self.record()))
        self._into.append(node)
        return output

    def once(self, key: Any, make: Callable[[], str]) -> str:
        """A tensor that several nodes share."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def record(self) -> list[str]:
        """The served node's ids, which the ledger then knows to be quantized."""
        parent = None
        for node in (*self._parents, self._served):
            ids = lineage.working_ids(node)
            if ids == [node.name]:
                self._ledger.origins.setdefault(node.name, Origin(node.op_type, parent))
            parent = next(iter(ids), parent)
        self._ledger.record("quantize", ids)
        return ids

    def tensor(self, stem: str) -> str:
        return self._tensors.claim((), stem)

    def constant(self, stem: str, make: Callable[[], np.ndarray], owner: Any = None) -> str:
        """Made once for each stem and owner."""
        if (stem, owner) not in self._constants:
            self._constants[stem, owner] = name = self.tensor(stem)
            self._arrays[name] = make()
        return self._constants[stem, owner]

    def _literal(self, array: np.ndarray) -> str:
        return self.constant(
            "constant", lambda: np.asarray(array), (array.dtype, array.shape, array.tobytes())
        )
