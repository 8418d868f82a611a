"""With JAX's 64-bit mode off, a JAX function has 32-bit results, unless that would cut a value."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxgraph.errors import Error
from jaxgraph.ops.registry import Array


def needs_64_bits(name: str, given: Any, accepted: Any, is_traced: bool) -> bool:
    """Whether an input has a value that 32 bits cannot hold.

    In a trace, floats are rounded all the same: JAX would run their backward pass in 32 bits.
    """
    if isinstance(accepted, list):
        pairs = zip(given, accepted, strict=True)
        return any(needs_64_bits(name, *pair, is_traced) for pair in pairs)
    is_narrow = isinstance(given, jax.Array) and given.dtype == _narrow_type(given.dtype)
    if is_narrow or isinstance(accepted, jax.core.Tracer) or not hasattr(accepted, "dtype"):
        return False
    if not is_traced or accepted.dtype.kind not in "fc":
        return not _fits(accepted)
    if (np.isfinite(_cut(accepted)) != np.isfinite(np.asarray(accepted))).any():
        raise Error(f"input {name!r} overflows 32 bits: turn on JAX's 64-bit mode")
    return False


def narrowed(result: Array) -> Array:
    """In 32 bits, unless its integers are known not to fit."""
    if (dtype := _narrow_type(result.dtype)) == result.dtype:
        return result
    is_checked = dtype.kind in "iu" and not isinstance(result, jax.core.Tracer)
    return result if is_checked and not _fits(result) else result.astype(dtype)


def _narrow_type(dtype: np.dtype) -> np.dtype:
    with jax.enable_x64(False):
        return jax.dtypes.canonicalize_dtype(dtype)


def _cut(array: Array) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(array).astype(_narrow_type(array.dtype))


def _fits(array: Array) -> bool:
    is_narrow = array.dtype == _narrow_type(array.dtype)
    return is_narrow or np.array_equal(_cut(array), np.asarray(array), equal_nan=True)
