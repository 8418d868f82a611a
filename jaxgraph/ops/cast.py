"""Conversions between element types."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ir.types import is_float, is_integer
from jaxgraph.ops.elementwise import BYTES, widen
from jaxgraph.ops.registry import Array, Namespace, portable_op

_E8M0_BIAS = 127  # also the largest exponent
_E8M0_NAN = 255


def bit_width(dtype: np.dtype) -> int:
    if is_float(dtype):
        return jnp.finfo(dtype).bits
    return jnp.iinfo(dtype).bits if is_integer(dtype) else 8 * dtype.itemsize


def _is_small(dtype: np.dtype) -> bool:
    """Floats of up to 8 bits, and integers of fewer."""
    return bit_width(dtype) <= (8 if is_float(dtype) else 4)


@portable_op(elementwise=True)
def cast(xp: Namespace, x: Array, *, to: np.dtype) -> Array:
    """Integers wrap around, and a float8 does not saturate."""
    # NumPy lacks many direct conversions between small types, and XLA's differ from its own.
    if _is_small(x.dtype):
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if _is_small(to) and is_integer(to):
        limits = jnp.iinfo(to)
        # ONNX leaves a float out of range undefined; its reference makes it 0.
        if is_float(x.dtype):
            x = xp.where((x > limits.min - 1) & (x < limits.max + 1), x, xp.zeros_like(x))
        x = x.astype(np.int32)
    elif to in BYTES and x.dtype != to and (is_float(x.dtype) or x.dtype in BYTES):
        # XLA's direct conversion saturates, and in a YNNPACK fusion it also rounds.
        x = x.astype(np.int32)
    return x.astype(to)


@portable_op(elementwise=True)
def saturating_cast(xp: Namespace, x: Array, *, to: np.dtype) -> Array:
    """To a small float. What lies beyond its range becomes its largest finite value."""
    real = widen(x) if is_float(x.dtype) else cast(xp, x, to=np.dtype(np.float32))
    largest = float(jnp.finfo(to).max)
    return xp.clip(real, -largest, largest).astype(to)


@portable_op(elementwise=True)
def cast_to_e8m0(xp: Namespace, x: Array, *, rounding: str, saturate: bool) -> Array:
    """The magnitude as a power of two, rounded `up`, `down` or to the `nearest`."""
    magnitude = xp.abs(widen(x) if is_float(x.dtype) else cast(xp, x, to=np.dtype(np.float64)))
    fraction, exponent = xp.frexp(magnitude)  # the fraction is in [0.5, 1)
    carry = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[rounding]
    code = exponent - 1 + _E8M0_BIAS + carry
    too_small = (magnitude == 0) | (magnitude < 2.0**-_E8M0_BIAS)  # the CPU flushes that bound to 0
    code = xp.where(too_small, 0 if saturate else _E8M0_NAN, code)
    code = xp.where(magnitude > 2.0**_E8M0_BIAS, _E8M0_NAN - 1 if saturate else _E8M0_NAN, code)
    code = xp.where(xp.isnan(magnitude), _E8M0_NAN, code)
    return bitcast(xp, code.astype(np.uint8), to=np.dtype(jnp.float8_e8m0fnu))


@portable_op(elementwise=True)
def bitcast(xp: Namespace, x: Array, *, to: np.dtype) -> Array:
    """The same bits as another type of the same width."""
    if bit_width(x.dtype) != bit_width(to):
        raise TypeError(f"{to} has {bit_width(to)} bits, not {bit_width(x.dtype)}")
    if to == np.bool_:
        return bitcast(xp, x, to=np.dtype(np.uint8)) != 0
    if x.dtype == np.bool_:
        x = x.astype(np.uint8)
    if xp is np:
        return x.view(to)
    if "c" in (x.dtype.kind, to.kind):  # XLA cannot bitcast these, but jax.numpy takes them apart
        return x.reshape(-1).view(to).reshape(x.shape)
    return lax.bitcast_convert_type(x, to)


# The casts that half precision adds. Unlike a `cast`, which the model asked for, they may move.
@portable_op(elementwise=True)
def to_half(xp: Namespace, x: Array, *, to: np.dtype) -> Array:
    return x.astype(to)


@portable_op(elementwise=True)
def from_half(xp: Namespace, x: Array) -> Array:
    return x.astype(np.float32)
