"""Ops whose result shapes and attributes alone decide."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxgraph.converters.context import Context, Inline
from jaxgraph.converters.registry import converts
from jaxgraph.converters.tensors import as_constant, numpy_dtype
from jaxgraph.ir.graph import Value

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
    fill = np.float32(0) if value is None else value.reshape(())
    return c.full(c.ints(shape), fill, fill.dtype)


@converts("Shape")
def shape(c: Context, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return c.literal(x.shape[start:end], np.int64)


@converts("Size")
def size(c: Context, x: Value) -> Value:
    return c.literal(x.type.size, np.int64)


@converts("Range")
def range_(c: Context, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = c.scalar(start), c.scalar(limit), c.scalar(delta)
    c.require(step != 0, "delta is zero")
    count = -((first - last) // step) if start.type.is_integer else math.ceil((last - first) / step)
    is_narrow = start.type.is_float and start.dtype.itemsize < 4
    steps = c.iota(size=max(count, 0), dtype=numpy_dtype(stash_type) if is_narrow else start.dtype)
    if step != 1:
        steps = c.mul(steps, step)
    return c.as_type(c.add(steps, first) if first else steps, start.dtype)
