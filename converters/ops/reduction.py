"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.shape import pad_or_crop
from jaxgraph.ir.graph import Value

# Over no axes, these return their operand.
_PLAIN_REDUCTIONS = {
    "ReduceLogSumExp": "reduce_log_sum_exp",
    "ReduceMax": "reduce_max",
    "ReduceMean": "reduce_mean",
    "ReduceMin": "reduce_min",
    "ReduceProd": "reduce_prod",
    "ReduceSum": "reduce_sum",
}
_REDUCTIONS = _PLAIN_REDUCTIONS | {
    "ReduceL1": "reduce_l1",
    "ReduceL2": "reduce_l2",
    "ReduceLogSum": "reduce_log_sum",
    "ReduceSumSquare": "reduce_sum_square",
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
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.rank))
    if not chosen and c.source.op_type in _PLAIN_REDUCTIONS:
        return x
    return c.emit(_REDUCTIONS[c.source.op_type], x, axes=chosen, keepdims=bool(keepdims))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(c: Context, x: Value) -> Value:
    op = "reduce_mean" if c.source.op_type == "GlobalAveragePool" else "reduce_max"
    return c.emit(op, x, axes=range(2, x.rank), keepdims=True)


@converts("CumSum", "CumProd")
def cumulative(c: Context, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    along = c.axis(c.scalar(axis), x.rank)
    op, identity = ("cumulative_sum", 0) if c.source.op_type == "CumSum" else ("cumulative_prod", 1)
    if reverse:
        x = c.flip(x, axes=[along])
    if exclusive:
        x = pad_or_crop(c, x, {along: (1, -1)}, identity)
    y = c.emit(op, x, axis=along)
    return c.flip(y, axes=[along]) if reverse else y


@converts("LogCumSumExp")
def log_cum_sum_exp(c: Context, x: Value, *, axis: int) -> Value:
    return c.cumulative_log_sum_exp(x, axis=c.axis(axis, x.rank))
