"""Ops whose result shapes and attributes alone decide."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgraph.converters.importing.context import Context, Inline
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.elementwise import require_same_type
from jaxgraph.converters.reading.tensors import as_constant, numpy_dtype
from jaxgraph.ir.graph import Value

_ENDLESS = 2**62  # the length of a Range whose bounds are not finite
_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": np.object_}


@converts("Constant")
def constant(c: Context, **attrs: Any) -> Value | Inline:
    c.require(len(attrs) == 1, "needs exactly one attribute")
    ((attribute, content),) = attrs.items()
    if attribute not in ("value", "sparse_value"):
        kind = attribute.removeprefix("value_").removesuffix("s")
        c.require(kind in _CONSTANT_TYPES, f"the attribute {attribute!r} is not supported")
        content = np.array(content, _CONSTANT_TYPES[kind])
    c.require(isinstance(content, np.ndarray), f"the attribute {attribute!r} must be a tensor")
    name = c.source.outputs[0]
    result = as_constant(name, content, is_initializer=False)
    return Inline([], {name: result}) if isinstance(result, np.ndarray) else c.constant(result)


@converts("ConstantOfShape")
def constant_of_shape(c: Context, shape: Value, *, value: np.ndarray | None = None) -> Value:
    fill = np.zeros(1, np.float32) if value is None else value
    c.require(fill.size == 1 and fill.dtype != np.object_, "the value must be one number")
    dims = c.dims(shape)
    c.require(all(dim >= 0 for dim in dims), f"the shape {dims} has a negative dimension")
    return c.full(dims, fill.reshape(()), fill.dtype)


@converts("Shape")
def shape(c: Context, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return c.literal(x.shape[start:end], np.int64)


@converts("Size")
def size(c: Context, x: Value) -> Value:
    return c.literal(x.type.size, np.int64)


@converts("EyeLike")
def eye_like(c: Context, x: Value, *, k: int, dtype: int | None = None) -> Value:
    c.require(x.rank == 2, f"needs a matrix, not {x.type}")
    rows, columns = (c.iota(size=dim, dtype=np.int64) for dim in x.shape)
    on_diagonal = c.equal(c.reshape(rows, shape=(x.shape[0], 1)), c.sub(columns, k))
    return c.as_type(on_diagonal, x.dtype if dtype is None else numpy_dtype(dtype))


@converts("Range")
def range_(c: Context, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    require_same_type(c, start, limit, delta)
    c.require(start.type.size == limit.type.size == delta.type.size == 1, "needs three scalars")
    count = _range_length(c, start, limit, delta)
    c.require(count < _ENDLESS, "its length is infinity or NaN")
    c.require(count >= 0, "delta is zero")
    is_narrow = start.type.is_float and start.dtype.itemsize < 4
    steps = c.iota(size=count, dtype=numpy_dtype(stash_type) if is_narrow else start.dtype)
    for op, operand, neutral in (("mul", delta, 1), ("add", start, 0)):
        if c.known(operand) != neutral:
            steps = c.emit(op, steps, c.as_type(c.reshaped(operand, ()), steps.dtype))
    return c.as_type(steps, start.dtype)


def _range_length(c: Context, start: Value, limit: Value, delta: Value) -> int:
    """-1 if `delta` is zero. A stage depends on the length alone, not on where the range starts."""
    is_integer = start.type.is_integer
    if all(c.known(value) is not None for value in (start, limit, delta)):
        span, step = c.scalar(limit) - c.scalar(start), c.scalar(delta)
        count = max(-(-span // step) if is_integer else np.ceil(span / step), 0) if step else -1
        return int(count) if count < _ENDLESS else _ENDLESS
    wide = np.int64 if is_integer else np.float64
    start, limit, delta = (c.as_type(value, wide) for value in (start, limit, delta))
    span = c.sub(limit, start)
    if is_integer:  # rounded up to a whole number of steps
        count = c.div(c.add(span, c.mod(c.neg(span), delta)), delta)
    else:
        count = c.ceil(c.div(span, delta))
        count = c.cast(c.where(c.less(count, _ENDLESS), c.max(count, 0), _ENDLESS), to=np.int64)
    return c.dim(c.where(c.equal(delta, 0), -1, c.max(count, 0)))
