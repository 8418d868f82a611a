"""Holds every value that the importer makes to the limit on bytes."""

from __future__ import annotations

from collections.abc import Iterable

from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.ir.graph import Node, Value
from jaxgraph.limits import Limits, require_addressable, require_bytes

_READING_A_PART = ("broadcast", "slice", "gather")


class ByteLimit:
    """A broadcast takes no memory while only its shape or a part of it is read.

    So one above the limit is *virtual*, and is refused when something needs the whole of it.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._virtual: dict[Value, SourceNode] = {}

    def admit(self, node: Node, source: SourceNode) -> bool:
        """Whether the node can also be evaluated during the import."""
        reads_virtual = bool(self._virtual) and not self._virtual.keys().isdisjoint(node.inputs)
        if reads_virtual:
            self.require_stored(node.inputs[1:] if node.op in _READING_A_PART else node.inputs)
        for value in node.outputs:
            size = value.type.nbytes
            if node.op == "broadcast" and size > self._limits.bytes:
                require_addressable("a result", value.type)
                self._virtual[value] = source
                return False
            if not 0 < size <= self._limits.bytes:
                require_bytes(self._limits, "a result", value.type)
        return not reads_virtual

    def require_stored(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self._virtual:
                require_bytes(self._limits, f"the result of {self._virtual[value]}", value.type)
