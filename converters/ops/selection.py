"""Ops that find positions by looking at values. Some end a stage, to learn how many they found."""

from __future__ import annotations

import math

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.shape import crop
from jaxgraph.ir.dims import minimum
from jaxgraph.ir.graph import Value


def count_true(c: Context, mask: Value) -> int:
    """Ends the stage, unless the mask is known or empty."""
    if not mask.type.size:
        return 0
    return c.dim(c.reduce_sum(c.as_type(mask, np.int64), axes=range(mask.rank), keepdims=False))


@converts("ArgMax", "ArgMin")
def arg_extreme(
    c: Context, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Value:
    axis, op = c.axis(axis, x.rank), "arg_max" if c.source.op_type == "ArgMax" else "arg_min"
    c.require(x.shape[axis] > 0, f"the axis {axis} of {x.type} is empty")
    if select_last_index:
        y = c.sub(x.shape[axis] - 1, c.emit(op, c.flip(x, axes=[axis]), axis=axis))
    else:
        y = c.emit(op, x, axis=axis)
    return c.reshape(y, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :])) if keepdims else y


@converts("TopK")
def top_k(
    c: Context, x: Value, k: Value | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    """Without `sorted` any order is right, so the results are always sorted."""
    axis, count = c.axis(axis, x.rank), c.dim(k)
    c.require(0 <= count <= x.shape[axis], f"cannot take {count} of {x.shape[axis]} elements")
    return c.top_k(x, k=count, axis=axis, largest=bool(largest))


@converts("NonZero")
def nonzero(c: Context, x: Value) -> Value:
    mask = c.as_type(x, np.bool_)
    return c.nonzero(mask, count=count_true(c, mask))


def _flattened_without_axis(c: Context, x: Value, axis: int | None) -> tuple[Value, int]:
    return (c.reshaped(x, [x.type.size]), 0) if axis is None else (x, c.axis(axis, x.rank))


@converts("Compress")
def compress(c: Context, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    is_mask = condition.rank == 1 and condition.dtype == np.bool_
    c.require(is_mask, f"the condition must be a vector of booleans, not {condition.type}")
    x, axis = _flattened_without_axis(c, x, axis)
    mask = crop(c, condition, {0: (0, minimum(condition.shape[0], x.shape[axis]))})
    count = count_true(c, mask)
    return c.gather(x, c.reshape(c.nonzero(mask, count=count), shape=[count]), axis=axis)


@converts("Unique")
def unique(c: Context, x: Value, *, sorted: int, axis: int | None = None) -> tuple[Value, ...]:
    x, axis = _flattened_without_axis(c, x, axis)
    others = [each for each in range(x.rank) if each != axis]
    slices = c.transpose(x, perm=(axis, *others)) if axis else x
    order, starts = c.group_rows(c.reshaped(slices, (x.shape[axis], math.prod(slices.shape[1:]))))
    count = count_true(c, starts)
    firsts, groups, sizes = c.unique(order, starts, count=count, by_value=bool(sorted))
    return c.gather(x, firsts, axis=axis), firsts, groups, sizes
