"""Reductions and running totals. They keep the element type, and sum narrow floats in float32."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ir.types import is_integer
from jaxgraph.ops.axes import Shape, along, highest, lowest, one, reduces, zero
from jaxgraph.ops.elementwise import div, widen
from jaxgraph.ops.registry import Array, Namespace, op, portable_op


@portable_op(axes=reduces(zero), any_layout=True)
def reduce_sum(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    return xp.sum(widen(x), axes, keepdims=keepdims).astype(x.dtype)


@portable_op(axes=reduces(one), any_layout=True)
def reduce_prod(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    return xp.prod(widen(x), axes, keepdims=keepdims).astype(x.dtype)


@portable_op(axes=reduces(), any_layout=True)
def reduce_mean(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    total = xp.sum(widen(x), axes, keepdims=keepdims)
    return div(xp, total, math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)


@portable_op(axes=reduces(lowest), any_layout=True)
def reduce_max(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    return xp.max(x, axes, keepdims=keepdims, initial=None if x.size else lowest(x.dtype))


@portable_op(axes=reduces(highest), any_layout=True)
def reduce_min(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    return xp.min(x, axes, keepdims=keepdims, initial=None if x.size else highest(x.dtype))


def as_real(x: Array) -> Array:
    """In a float type that is wide enough to compute with."""
    return x.astype(np.float64) if is_integer(x.dtype) else widen(x)


@portable_op(axes=reduces(zero), any_layout=True)
def reduce_l1(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    return reduce_sum(xp, xp.abs(x), axes=axes, keepdims=keepdims)


@portable_op(axes=reduces(zero), any_layout=True)
def reduce_l2(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    total = xp.sum(xp.square(as_real(x)), axes, keepdims=keepdims)
    return (np.sqrt(total) if xp is np else _root(total)).astype(x.dtype)


@jax.custom_jvp
def _root(total: Array) -> Array:
    return jnp.sqrt(total)


# The norm of zeros has the gradient 0, where the chain rule would give 0 times infinity.
_root.defjvps(lambda tangent, root, _: tangent / jnp.where(root == 0, jnp.inf, 2 * root))


@portable_op(axes=reduces(zero), any_layout=True)
def reduce_sum_square(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    return xp.sum(xp.square(widen(x)), axes, keepdims=keepdims).astype(x.dtype)


@portable_op(axes=reduces(zero), any_layout=True)
def reduce_log_sum(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    return xp.log(xp.sum(as_real(x), axes, keepdims=keepdims)).astype(x.dtype)


@portable_op(axes=reduces(lowest), any_layout=True)
def reduce_log_sum_exp(xp: Namespace, x: Array, *, axes: Shape, keepdims: bool) -> Array:
    real = as_real(x)
    peak = reduce_max(xp, real, axes=axes, keepdims=True)
    shift = xp.where(xp.isfinite(peak), peak, 0)
    y = xp.log(xp.sum(xp.exp(real - shift), axes, keepdims=True)) + shift
    return (y if keepdims else xp.squeeze(y, axes)).astype(x.dtype)


@portable_op(axes=along(zero), any_layout=True)
def cumulative_sum(xp: Namespace, x: Array, *, axis: int) -> Array:
    return xp.cumsum(widen(x), axis).astype(x.dtype)


@portable_op(axes=along(one), any_layout=True)
def cumulative_prod(xp: Namespace, x: Array, *, axis: int) -> Array:
    return xp.cumprod(widen(x), axis).astype(x.dtype)


@op(axes=along(lowest))
def cumulative_log_sum_exp(x: Array, *, axis: int) -> Array:
    return lax.cumlogsumexp(widen(x), axis).astype(x.dtype)
