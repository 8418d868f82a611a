"""Reductions."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgraph.converters.context import Context
from jaxgraph.converters.registry import converts
from jaxgraph.ir.graph import Value

_REDUCTIONS = {
    "ReduceMax": "reduce_max",
    "ReduceMean": "reduce_mean",
    "ReduceMin": "reduce_min",
    "ReduceProd": "reduce_prod",
    "ReduceSum": "reduce_sum",
}


@converts(*_REDUCTIONS)
def reduce(
    c: Context,
    x: Value,
    axes: Value | Sequence[int] | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Value:
    chosen = sorted({c.axis(axis, x.rank) for axis in c.ints([] if axes is None else axes)})
    if not chosen and noop_with_empty_axes:
        return x
    op = _REDUCTIONS[c.source.op_type]
    return c.emit(op, x, axes=chosen or range(x.rank), keepdims=bool(keepdims))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(c: Context, x: Value) -> Value:
    op = "reduce_mean" if c.source.op_type == "GlobalAveragePool" else "reduce_max"
    return c.emit(op, x, axes=range(2, x.rank), keepdims=True)
