"""Lookups in tables, and the checks on their indices."""

from __future__ import annotations

import functools

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.helpers import made_by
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


@rule(Op("embed_layer_norm"))
def store_embedding_sum(b: Builder, root: Node) -> Outcome:
    """Look up and add all embeddings in one kernel, where the norm's would leave one for each."""
    scale, bias, *terms = root.inputs
    if sum(term.constant is None for term in terms) < 2:
        return None
    return b.embed_layer_norm(scale, bias, b.stored(functools.reduce(b.add, terms)), **root.attrs)


@rule(Op("concat"))
def merge_maxima(b: Builder, root: Node) -> Outcome:
    """concat(max(x), c, max(y), ...) -> one reduction, so that all index checks are one kernel."""
    if root.output.rank != 1:
        return None
    parts = [part for value in root.inputs for part in _parts(value)]
    reduced = [_reduced_whole(part) for part in parts]
    sizes = [x.type.size for x in reduced if x]
    are_scalars = all(
        x or (p.constant and p.shape == (1,)) for x, p in zip(reduced, parts, strict=True)
    )
    if len(sizes) < 2 or len(set(sizes)) > 1 or 0 in sizes or not are_scalars:
        return None
    row = (1, sizes[0])
    rows = [
        b.reshape(x, shape=row) if x else b.broadcast(part, shape=row)
        for x, part in zip(reduced, parts, strict=True)
    ]
    return b.reduce_max(b.concat(*rows, axis=0), axes=[1], keepdims=False)


def _parts(vector: Value) -> list[Value]:
    concat = made_by(vector, "concat")
    return concat.inputs if concat else [vector]


def _reduced_whole(value: Value) -> Value | None:
    """The tensor whose maximum is this vector's only element."""
    reshape = made_by(value, "reshape")
    maximum = reshape and made_by(reshape.inputs[0], "reduce_max")
    return maximum.inputs[0] if maximum and value.shape == (1,) else None
