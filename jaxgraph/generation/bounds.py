"""A decoder's vocabulary and context limit, read from the tables that ids and positions index.

They let a bad request be refused before it runs. What they miss, a step's bounds checks catch.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxgraph.converters.reading.source import SourceGraph, SourceNode, walk, with_subgraphs
from jaxgraph.generation.roles import Roles

_KEEPS_VALUES = ("Cast", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Unsqueeze")
_LOOKUPS = ("Gather", "GatherBlockQuantized")
# By domain and op, the operand that has a cosine for each position.
_ROTARY_TABLES = {
    ("com.microsoft", "GroupQueryAttention"): 7,
    ("com.microsoft", "RotaryEmbedding"): 2,
    ("", "RotaryEmbedding"): 1,
}


class Bounds(NamedTuple):
    """None where the model sets none, as one that computes its rotary angles does."""

    vocabulary: int | None
    context: int | None


def bounds_of(graph: SourceGraph, roles: Roles) -> Bounds:
    tables = _Tables(graph)
    logits = graph.output_types[graph.outputs.index(roles.logits)].shape or ()
    words = [size for size in logits[-1:] if isinstance(size, int)]
    positions = list(tables.rotary_rows())
    for origin, rows in tables.lookups():
        if origin == roles.input_ids:
            words.append(rows)
        elif origin in (roles.position_ids, roles.cache_position) or tables.counts(origin):
            positions.append(rows)
    return Bounds(min(words, default=None), min(positions, default=None))


class _Tables:
    def __init__(self, graph: SourceGraph) -> None:
        self._nodes = list(walk(graph.nodes))
        self._producers = {name: node for node in self._nodes for name in node.outputs}
        self._constants = {k: x for g in with_subgraphs(graph) for k, x in g.constants.items()}

    def lookups(self) -> Iterator[tuple[str, int]]:
        """For each lookup in a constant matrix: where its indices come from, and their limit."""
        for node in self._nodes:
            if node.op_type in _LOOKUPS and not node.attrs.get(
                "axis", node.attrs.get("gather_axis")
            ):
                rows, (origin, offset) = self._rows(node.inputs[0]), self._origin(node.inputs[1])
                yield from [(origin, rows - offset)] if rows else []

    def rotary_rows(self) -> Iterator[int]:
        for node in self._nodes:
            if (operand := _ROTARY_TABLES.get((node.domain, node.op_type))) is not None:
                yield from filter(None, map(self._rows, node.inputs[operand : operand + 1]))

    def counts(self, name: str) -> bool:
        """Whether it is a Range up to a length, as the positions of a model that takes none are."""
        node = self._producers.get(name)
        return bool(node and node.op_type == "Range" and self._constant(node.inputs[1]) is None)

    def _origin(self, name: str) -> tuple[str, int]:
        """The tensor whose values these are, and the constant that has been added to them."""
        offset = 0
        while node := self._producers.get(name):
            if node.op_type not in _KEEPS_VALUES:
                if (addend := self._addend(node)) is None:
                    break
                offset += addend
            name = node.inputs[0]
        return name, offset

    def _addend(self, node: SourceNode) -> int | None:
        addend = self._constant(node.inputs[1]) if node.op_type == "Add" else None
        return None if addend is None or addend.size != 1 else int(addend.item())

    def _rows(self, name: str) -> int | None:
        table = self._constant(name)
        return len(table) if table is not None and table.ndim == 2 else None

    def _constant(self, name: str) -> np.ndarray | None:
        node = self._producers.get(name)
        is_inline = node and node.op_type == "Constant"
        constant = node.attrs.get("value") if node and is_inline else self._constants.get(name)
        array = getattr(constant, "array", constant)
        return array if isinstance(array, np.ndarray) else None
