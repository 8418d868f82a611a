"""Products with a weight, in the form that XLA's CPU backend runs fastest.

No choice here depends on the number of rows, so all signatures share one copy of each weight.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jaxgraph.ir.constants import Constant, before_swap
from jaxgraph.ir.graph import Graph, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Const, Op
from jaxgraph.rewrites.recipes import rearranged
from jaxgraph.rewrites.rules import Declined, Outcome, rule

_LARGE_WEIGHT = 1 << 17  # elements


@rule(Op("matmul", "x", Const("weight")), exact=False)
def stream_weight(b: Builder, x: Value, weight: Value, memo: dict[Graph, set[Constant]]) -> Outcome:
    """Store a large float32 weight by outputs, so that a product with few rows streams it."""
    if weight.rank != 2 or weight.type.size < _LARGE_WEIGHT or x.dtype != np.float32:
        return None
    if b.graph not in memo:
        memo[b.graph] = set(_read_as_they_are(b.graph))
    if weight.constant in memo[b.graph]:
        return Declined("another node reads the weight as it is, so there would be two copies")
    if (original := before_swap(weight.constant)) is not None:
        return b.streamed_matmul(x, b.constant(original))
    return b.streamed_matmul(x, rearranged(b, "transpose", weight, perm=(1, 0)))


def _read_as_they_are(graph: Graph) -> Iterator[Constant]:
    for node in graph:
        for position, value in enumerate(node.inputs):
            is_streamed = node.op == "matmul" and position == 1
            if kept := before_swap(value.constant) if is_streamed else value.constant:
                yield kept
