"""Conversions between element types."""

from __future__ import annotations

from jaxgraph.converters.context import Context, NeedsHost
from jaxgraph.converters.registry import converts
from jaxgraph.converters.tensors import numpy_dtype
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import is_float


@converts("Cast")
def cast(c: Context, x: Value, *, to: int) -> Value:
    dtype = numpy_dtype(to)
    if dtype.kind == "O":
        raise NeedsHost("it makes strings")
    c.require(not is_float(dtype) or dtype.itemsize > 1, f"a cast to {dtype} is not supported")
    return c.as_type(x, dtype)
