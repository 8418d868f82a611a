"""Conversions between element types."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.importing.context import Context, NeedsHost
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.reading.tensors import numpy_dtype
from jaxgraph.ir.constants import Recipe
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import TensorType


def require_xla_type(dtype: np.dtype) -> None:
    if dtype.kind == "O":
        raise NeedsHost("it makes strings")
    if dtype.name.startswith("float6_"):
        raise NeedsHost("XLA cannot compute with float6")


def readable(c: Context, x: Value) -> Value:
    """`x` in a type that XLA can read. A float6 constant is widened before it gets there."""
    if x.dtype.name.startswith("float6_") and x.constant is not None:
        wide = TensorType(np.float16, x.shape)
        return c.constant(Recipe("cast", {"to": wide.dtype}, [x.constant], wide))
    require_xla_type(x.dtype)
    return x


@converts("Cast")
def cast(c: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(c, x, numpy_dtype(to), bool(saturate), round_mode)


@converts("CastLike")
def cast_like(
    c: Context, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _convert(c, x, like.dtype, bool(saturate), round_mode)


def _convert(c: Context, x: Value, to: np.dtype, saturate: bool, round_mode: str) -> Value:
    known_mode = round_mode in ("up", "down", "nearest")
    c.require(known_mode, f"round_mode={round_mode!r} is not supported")
    c.require("c" not in (x.dtype.kind, to.kind), "complex numbers cannot be cast")
    require_xla_type(to)
    x = readable(c, x)
    if to.name == "float8_e8m0fnu" and x.dtype != to:
        return c.cast_to_e8m0(x, rounding=round_mode, saturate=saturate)
    if not (saturate and to.name.startswith("float8_")):
        return c.as_type(x, to)
    if x.dtype == to and to.name != "float8_e5m2":  # the others hold no infinity to saturate
        return x
    return c.saturating_cast(x, to=to)


@converts("BitCast")
def bitcast(c: Context, x: Value, *, to: int) -> Value:
    dtype = numpy_dtype(to)
    c.require(dtype.kind != "O", "strings have no bit pattern")
    return x if x.dtype == dtype else c.bitcast(x, to=dtype)
