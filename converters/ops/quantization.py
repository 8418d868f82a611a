"""QuantizeLinear and DequantizeLinear: per tensor, per axis and in blocks."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.cast import readable, require_xla_type
from jaxgraph.converters.ops.elementwise import require_same_type
from jaxgraph.converters.reading.tensors import numpy_dtype
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import is_float, is_integer


def per_tensor(c: Context, parameter: Value) -> Value:
    """A scale or a zero point as a scalar."""
    c.require(parameter.type.size == 1, f"expected one scale or zero point, not {parameter.type}")
    if parameter.rank and parameter.literal is not None:  # stays a literal, which may be read
        return c.literal(parameter.literal.reshape(()))
    return c.reshaped(parameter, ())


def zero_point_of(c: Context, x: Value, zero_point: Value | None) -> Value:
    """The quantized tensor's zero point, which is 0 unless given."""
    if zero_point is None:
        return c.literal(0, x.dtype)
    require_same_type(c, x, zero_point)
    return zero_point


def aligned(
    c: Context, x: Value, parameters: tuple[Value, ...], axis: int, block_size: int
) -> tuple[Value, ...]:
    """`x` and its scale and zero point, shaped so that they broadcast. Blocks may split an axis."""
    c.require(block_size >= 0, "block_size is negative")
    if all(each.type.size == 1 for each in parameters):
        return x, *(per_tensor(c, each) for each in parameters)
    axis = c.axis(axis, x.rank)
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = -(-extent // (block_size or 1))
    expected = (*before, blocks, *after) if block_size else (extent,)

    def align(parameter: Value) -> Value:
        if parameter.rank == 0:
            return parameter
        complaint = f"{x.type} needs scales and zero points of the shape {list(expected)}"
        c.require(parameter.shape == expected, f"{complaint}, not {parameter.type}")
        if not block_size:
            return c.reshaped(parameter, (extent, *(1,) * len(after)))
        if extent % block_size:
            block_of = c.div(c.iota(size=extent, dtype=np.int64), block_size)
            return c.gather(parameter, block_of, axis=axis)
        return c.reshape(parameter, shape=(*before, blocks, 1, *after))

    parameters = tuple(map(align, parameters))
    if block_size and not extent % block_size:
        x = c.reshape(x, shape=(*before, blocks, block_size, *after))
    return x, *parameters


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    c: Context,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    if zero_point is None:
        dtype = numpy_dtype(output_dtype) if output_dtype else np.dtype(np.uint8)
    else:
        dtype = zero_point.dtype
        agrees = not output_dtype or numpy_dtype(output_dtype) == dtype
        c.require(agrees, f"output_dtype differs from the zero point's {dtype}")
    is_small = dtype.itemsize <= (2 if is_integer(dtype) else 1 if is_float(dtype) else 0)
    c.require(is_small, f"cannot quantize to {dtype}")
    require_xla_type(dtype)
    zero_point = c.literal(0, dtype) if zero_point is None else zero_point

    division = numpy_dtype(precision) if precision else scale.dtype
    if not is_float(division) or division.itemsize == 1:  # int32 or float8e8m0
        division = np.dtype(np.float64 if is_integer(x.dtype) else np.float32)
    parameters = c.as_type(scale, division), zero_point
    operands = aligned(c, c.as_type(x, division), parameters, axis, block_size)
    return c.reshaped(c.quantize(*operands, saturate=bool(saturate)), x.shape)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    c: Context,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = numpy_dtype(output_dtype) if output_dtype else scale.dtype
    c.require(is_float(dtype) and dtype.itemsize > 1, f"cannot dequantize to {dtype}")
    x = readable(c, x)
    zero_point = zero_point_of(c, x, None if zero_point is None else readable(c, zero_point))
    operands = list(aligned(c, x, (scale, zero_point), axis, block_size))
    # No rule may read a weight, and an integer product would subtract the zeros in each run.
    if is_integer(x.dtype) and (known := c.known(zero_point)) is not None and not known.any():
        operands[-1] = c.literal(0, x.dtype)
    return c.reshaped(c.dequantize(*operands, to=dtype), x.shape)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(c: Context, x: Value) -> tuple[Value, Value, Value]:
    c.require(x.dtype == np.float32, f"needs float32, not {x.type}")
    scale, zero_point = c.uint8_parameters(x)
    return c.quantize(x, scale, zero_point, saturate=True), scale, zero_point
