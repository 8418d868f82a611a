"""Reductions. They keep their operand's element type, and sum narrow floats in float32."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.types import is_integer
from jaxgraph.ops.elementwise import div, widen
from jaxgraph.ops.registry import Array, Namespace, portable_op

Axes = tuple[int, ...]


def lowest(dtype: np.dtype) -> np.ndarray:
    """The identity of `max`."""
    if dtype == np.bool_:
        return np.array(False)
    return np.array(jnp.iinfo(dtype).min if is_integer(dtype) else -np.inf, dtype)


def highest(dtype: np.dtype) -> np.ndarray:
    """The identity of `min`."""
    if dtype == np.bool_:
        return np.array(True)
    return np.array(jnp.iinfo(dtype).max if is_integer(dtype) else np.inf, dtype)


@portable_op()
def reduce_sum(xp: Namespace, x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return xp.sum(widen(x), axes, keepdims=keepdims).astype(x.dtype)


@portable_op()
def reduce_prod(xp: Namespace, x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return xp.prod(widen(x), axes, keepdims=keepdims).astype(x.dtype)


@portable_op()
def reduce_mean(xp: Namespace, x: Array, *, axes: Axes, keepdims: bool) -> Array:
    total = xp.sum(widen(x), axes, keepdims=keepdims)
    count = np.array(math.prod(x.shape[axis] for axis in axes), total.dtype)
    return div(xp, total, count).astype(x.dtype)


@portable_op()
def reduce_max(xp: Namespace, x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return xp.max(x, axes, keepdims=keepdims, initial=None if x.size else lowest(x.dtype))


@portable_op()
def reduce_min(xp: Namespace, x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return xp.min(x, axes, keepdims=keepdims, initial=None if x.size else highest(x.dtype))
