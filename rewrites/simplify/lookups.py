"""Lookups in quantized tables."""

from __future__ import annotations

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import Outcome, rule


@rule(Op(("dequantize", "cast")))
def poison_bad_rows(b: Builder, root: Node, memo: dict[Node, None]) -> Outcome:
    """Dequantize to NaN what an index out of range has read from a table of integers."""
    y, gather = root.output, _lookup_behind(root.inputs[0])
    holds_nan = y.type.is_float and y.dtype.itemsize > 1
    if gather is None or root in memo or not holds_nan or y.shape != gather.output.shape:
        return None
    memo[root] = None
    (table, indices), axis = gather.inputs, gather.attrs["axis"]
    extent = b.literal(table.shape[axis], indices.dtype)
    is_inside = b.and_(b.greater_equal(indices, b.neg(extent)), b.less(indices, extent))
    rows = b.reshape(is_inside, shape=indices.shape + (1,) * (table.rank - axis - 1))
    return b.where(rows, y, np.nan)


def _lookup_behind(codes: Value) -> Node | None:
    """The gather that has read them from a weight, perhaps before a zero point was taken off."""
    while codes.type.is_integer and (node := codes.producer):
        if node.op == "gather":
            table, indices = node.inputs
            return node if table.constant and not indices.constant else None
        if node.op not in ("cast", "sub"):
            break
        codes = node.inputs[0]
    return None
