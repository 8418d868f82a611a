"""Lowers a long graph as a series of calls that XLA may not inline.

XLA's CPU compiler takes more than linear time in the kernels of one computation, most of it to
find which of them can run side by side.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.lowering import Lowering

LONGEST_WHOLE = 3000  # IR nodes. Nothing fuses across a cut, so shorter graphs have none.
SECTION = 1000


class SectionedLowering(Lowering):
    def _run(self, nodes: Sequence[Node], values: dict[Value, Array], keys: Array | None) -> None:
        if len(nodes) <= LONGEST_WHOLE:
            return super()._run(nodes, values, keys)
        for start in range(0, len(nodes), SECTION):
            section = nodes[start : start + SECTION]
            leaving = _leaving(section)
            call = jax.jit(functools.partial(self._section, section, leaving, values, keys))
            values.update(zip(leaving, set_xla_metadata(call(), inlineable="false"), strict=True))

    def _section(
        self,
        nodes: Sequence[Node],
        leaving: list[Value],
        values: dict[Value, Array],
        keys: Array | None,
    ) -> list[Array]:
        super()._run(nodes, values, keys)
        return [values[value] for value in leaving]


def _leaving(nodes: Sequence[Node]) -> list[Value]:
    """The results that are read elsewhere. A constant is the same array inside and outside."""
    inside = set(nodes)
    results = (value for node in nodes if not node.is_constant for value in node.outputs)
    return [value for value in results if not inside.issuperset(value.users)]
