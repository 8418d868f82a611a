"""Counts the nodes that a model has once its functions are inlined, without inlining them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import onnx
from onnx import AttributeProto

from jaxgraph.converters.reading.tensors import FunctionKey, callee, text
from jaxgraph.errors import Error
from jaxgraph.limits import Limits, exceeded


def require_within_limits(
    graph: onnx.GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto], limits: Limits
) -> None:
    """Also refuses a recursive function, which has no size."""
    _NodeCounter(functions, limits).count(graph.node, _Frame(), 0)


def require_depth(limits: Limits, id: str, depth: int) -> None:
    if depth > limits.nesting:
        raise exceeded(limits, "nesting", f"what node {id!r} holds is nested {depth:,} deep")


@dataclass(frozen=True)
class _Frame:
    """One call. Each use of a subgraph that it was given makes a copy of that subgraph."""

    prefix: str = ""
    callers: tuple[FunctionKey, ...] = ()
    sizes: dict[str, int] = field(default_factory=dict)  # of the subgraphs, by parameter
    defaults: Mapping[str, AttributeProto] = field(default_factory=dict)


class _NodeCounter:
    """Visits a function once for each set of argument sizes, and stops at the limit."""

    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto], limits: Limits) -> None:
        self._functions, self._limits = functions, limits
        self._bodies: dict[Hashable, int] = {}

    def count(self, nodes: Iterable[onnx.NodeProto], frame: _Frame, depth: int) -> int:
        total = 0
        for position, node in enumerate(nodes):
            total += 1
            if node.attribute or self._functions:
                total += self._inside(node, _id(node, position, frame), frame, depth + 1)
            if total > self._limits.nodes:
                subject = f"node {_id(node, position, frame)!r} ({text(node.op_type)})"
                fact = f"with {subject}, the model has at least {total:,} nodes after inlining"
                raise exceeded(self._limits, "nodes", fact)
        return total

    def _inside(self, node: onnx.NodeProto, id: str, frame: _Frame, depth: int) -> int:
        """The nodes in its subgraphs, and in the function that it calls."""
        found = [(each.name, self._size(each, id, frame, depth)) for each in node.attribute]
        total = sum([size for _, size in found if size])
        if not self._functions or (key := callee(node)) not in self._functions:
            return total
        function = self._functions[key]
        if key in frame.callers:
            raise Error(f"node {id!r}: the function {function.name!r} is recursive")
        require_depth(self._limits, id, depth)
        sizes = {name: size for name, size in found if size is not None}
        if (call := (key, frozenset(sizes.items()))) not in self._bodies:
            defaults = {each.name: each for each in function.attribute_proto}
            inner = _Frame(f"{id}/", (*frame.callers, key), sizes, defaults)
            self._bodies[call] = self.count(function.node, inner, depth)
        return total + self._bodies[call]

    def _size(self, attribute: AttributeProto, id: str, frame: _Frame, depth: int) -> int | None:
        """None for a reference to a parameter that has no value."""
        if not (name := attribute.ref_attr_name):
            return self._subgraph(attribute, id, frame, depth)
        if name not in frame.sizes and name in frame.defaults:
            frame.sizes[name] = self._subgraph(frame.defaults[name], id, frame, depth)
        return frame.sizes.get(name)

    def _subgraph(self, attribute: AttributeProto, id: str, frame: _Frame, depth: int) -> int:
        if attribute.type != AttributeProto.GRAPH:
            return 0
        require_depth(self._limits, id, depth)
        return max(self.count(attribute.g.node, frame, depth), 1)


def _id(node: onnx.NodeProto, position: int, frame: _Frame) -> str:
    return frame.prefix + (text(node.name) or f"{text(node.op_type)}#{position}")
