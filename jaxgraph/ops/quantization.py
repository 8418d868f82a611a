"""Linear quantization. A scale and a zero point broadcast against the data, as in NumPy."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.types import is_float
from jaxgraph.ops.axes import Axes, Shape, zero
from jaxgraph.ops.cast import cast, saturating_cast
from jaxgraph.ops.elementwise import div, require_one_type, widen
from jaxgraph.ops.registry import WIDE_VECTORS, Array, Namespace, op, portable_op

_FLOAT32 = np.dtype(np.float32)


@portable_op(elementwise=True)
def quantize(xp: Namespace, x: Array, scale: Array, zero_point: Array, *, saturate: bool) -> Array:
    """`x / scale + zero_point`, in the zero point's type. Integers saturate regardless."""
    return _to_grid(xp, widen(div(xp, x, scale)), zero_point, saturate)


@portable_op(elementwise=True)
def dequantize(xp: Namespace, x: Array, scale: Array, zero_point: Array, *, to: np.dtype) -> Array:
    """`(x - zero_point) * scale`, computed in float32."""
    require_one_type(x, zero_point)
    exact = _FLOAT32 if is_float(x.dtype) else np.dtype(np.int32)
    steps = cast(xp, x, to=exact) - cast(xp, zero_point, to=exact)
    return (steps.astype(np.float32) * scale.astype(np.float32)).astype(to)


@op(elementwise=True, cpu_options=WIDE_VECTORS)
def fake_quantize(x: Array, scale: Array, zero_point: Array) -> Array:
    """`dequantize(quantize(x))` in float32, for integer codes. As there, a NaN gets the code 0."""
    limits, offset = jnp.iinfo(zero_point.dtype), zero_point.astype(np.float32)
    codes = jnp.rint(div(jnp, x, scale)) + offset
    # One comparison and a select each, where a maximum would also look for NaN.
    codes = jnp.where(codes > limits.max, limits.max, codes)
    low = jnp.where(jnp.isnan(codes), 0, limits.min) if limits.min else 0
    return (jnp.where(codes >= limits.min, codes, low) - offset) * scale


@portable_op(elementwise=True)
def requantize(xp: Namespace, total: Array, multiplier: Array, zero_point: Array) -> Array:
    """`total * multiplier + zero_point`: brings an integer product to the zero point's type."""
    return _to_grid(xp, total.astype(multiplier.dtype) * multiplier, zero_point, saturate=True)


def _whole(x: Shape) -> Axes:
    return Axes([range(len(x))], [], dict.fromkeys(range(len(x)), zero))


@portable_op(axes=_whole)
def uint8_parameters(xp: Namespace, x: Array) -> tuple[Array, Array]:
    """The scale and zero point with which uint8 spans the values of `x`, and zero."""
    low, high = xp.min(x, initial=0), xp.max(x, initial=0)
    scale = xp.where(high == low, 1, div(xp, high - low, 255))
    return scale, xp.clip(xp.rint(div(xp, -low, scale)), 0, 255).astype(np.uint8)


def _to_grid(xp: Namespace, steps: Array, zero_point: Array, saturate: bool) -> Array:
    dtype, offset = zero_point.dtype, cast(xp, zero_point, to=steps.dtype)
    if is_float(dtype):
        shifted = xp.where(offset == 0, steps, steps + offset)  # keeps the sign of a zero
        return (saturating_cast if saturate else cast)(xp, shifted, to=dtype)
    limits = jnp.iinfo(dtype)
    return xp.clip(xp.rint(steps) + offset, limits.min, limits.max).astype(dtype)
