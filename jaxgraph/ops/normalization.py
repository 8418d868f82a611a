"""Normalizations. Statistics are taken in at least float32."""

from __future__ import annotations

from jax import lax

from jaxgraph.ops.elementwise import widen
from jaxgraph.ops.registry import Array, op


@op()
def layer_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axes: tuple[int, ...],
    epsilon: float,
) -> Array:
    wide = widen(x)
    centred = wide - wide.mean(axes, keepdims=True)
    y = centred * lax.rsqrt((centred * centred).mean(axes, keepdims=True) + epsilon)
    if scale is not None:
        y = y * scale
    if bias is not None:
        y = y + bias
    return y.astype(x.dtype)


@op()
def batch_norm(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, *, axis: int, epsilon: float
) -> Array:
    """With given statistics: four vectors along `axis`."""
    shape = (-1, *(1,) * (x.ndim - axis - 1))
    scale, bias, mean, variance = (widen(v).reshape(shape) for v in (scale, bias, mean, variance))
    return ((widen(x) - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias).astype(x.dtype)
