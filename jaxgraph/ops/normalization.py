"""Normalizations. Statistics are taken in at least float32."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgraph.ops.axes import Axes, Shape, along, zero
from jaxgraph.ops.convolution import over_all_axes, per_channel
from jaxgraph.ops.elementwise import div, require_one_type, widen
from jaxgraph.ops.reduction import reduce_mean
from jaxgraph.ops.registry import Array, Namespace, op, portable_op


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return reduce_mean(jnp, x, axes=axes, keepdims=True)


def _over_root(x: Array, variance: Array, epsilon: float) -> Array:
    return div(jnp, x, _root(variance, epsilon).astype(x.dtype))


def _root(variance: Array, epsilon: float) -> Array:
    """sqrt(variance + epsilon), also for a subnormal epsilon, which the CPU would take for 0."""
    if not 0 < epsilon < float(jnp.finfo(variance.dtype).tiny):
        return jnp.sqrt(variance + epsilon)
    is_zero = variance == 0
    return jnp.where(
        is_zero, math.sqrt(epsilon), jnp.sqrt(jnp.where(is_zero, 1, variance + epsilon))
    )


@op(axes=along())
def layer_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axes: tuple[int, ...],
    epsilon: float,
) -> Array:
    wide = widen(x)
    centred = wide - _mean(wide, axes)
    y = _over_root(centred, _mean(centred * centred, axes), epsilon)
    if scale is not None:
        y = y * scale
    if bias is not None:
        y = y + bias
    return y.astype(x.dtype)


@op()
def skip_layer_norm(
    x: Array, skip: Array, *affine: Array, axes: tuple[int, ...], epsilon: float
) -> Array:
    """`layer_norm(x + skip, *affine)`."""
    require_one_type(x, skip)
    return layer_norm(x + skip, *affine, axes=axes, epsilon=epsilon)


@op()
def embed_layer_norm(
    scale: Array, bias: Array, *terms: Array, axes: tuple[int, ...], epsilon: float
) -> Array:
    """The `layer_norm` of a sum of embeddings. Their lookups are kernels, and ops, of their own."""
    require_one_type(*terms)
    return layer_norm(functools.reduce(jnp.add, terms), scale, bias, axes=axes, epsilon=epsilon)


def _batch_norm_axes(x: Shape, *vectors: Shape, axis: int, epsilon: float) -> Axes:
    return Axes([range(len(x)), *[[axis]] * len(vectors)], [range(len(x))])


@op(axes=_batch_norm_axes, any_layout=True)
def batch_norm(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, *, axis: int, epsilon: float
) -> Array:
    """With given statistics: four vectors along `axis`."""
    shape = (-1, *(1,) * (x.ndim - axis - 1))
    scale, bias, mean, variance = (widen(v).reshape(shape) for v in (scale, bias, mean, variance))
    return (_over_root(widen(x) - mean, variance, epsilon) * scale + bias).astype(x.dtype)


@portable_op()
def normalized_kernel(
    xp: Namespace, kernel: Array, scale: Array, variance: Array, *, epsilon: float
) -> Array:
    """The kernel, filters first, of a convolution that has absorbed a `batch_norm`."""
    gain = scale / xp.sqrt(variance + epsilon)
    return kernel * gain.reshape(gain.shape + (1,) * (kernel.ndim - 1))


@portable_op()
def normalized_bias(
    xp: Namespace,
    scale: Array,
    shift: Array,
    mean: Array,
    variance: Array,
    bias: Array | None = None,
    *,
    epsilon: float,
) -> Array:
    """The bias that goes with a `normalized_kernel`."""
    offset = -mean if bias is None else bias - mean
    return offset * (scale / xp.sqrt(variance + epsilon)) + shift


@op(axes=along())
def rms_norm(
    x: Array, scale: Array | None = None, *, axes: tuple[int, ...], epsilon: float
) -> Array:
    wide = widen(x)
    y = _over_root(wide, _mean(wide * wide, axes), epsilon)
    return (y if scale is None else y * scale).astype(x.dtype)


def _group_norm_axes(x: Shape, *_: Shape, channels_last: bool, **attrs: Any) -> Axes:
    labels = over_all_axes(range(len(x) - 2), None, channels_last)
    return Axes(
        [["batch", *labels[1:]]], [["batch", *labels[1:]]], dict.fromkeys(range(len(x) - 2))
    )


@op(axes=_group_norm_axes, any_layout=True)
def group_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    groups: int,
    epsilon: float,
    channels_last: bool,
) -> Array:
    """Statistics for each example and group of channels; `scale` and `bias` for each channel."""
    axis = x.ndim - 1 if channels_last else 1
    spatial = tuple(i for i in range(1, x.ndim) if i != axis)
    width = x.shape[axis] // groups
    count = width * math.prod(x.shape[i] for i in spatial)

    def group_mean(values: Array) -> Array:
        # By channel first, so that only small vectors are regrouped, in either layout.
        by_channel = values.sum(spatial, keepdims=True)
        by_group = div(jnp, by_channel.reshape(len(x), groups, width).sum(2), count)
        return by_group.repeat(width, 1).reshape(by_channel.shape)

    wide = widen(x)
    centred = wide - group_mean(wide)
    y = _over_root(centred, group_mean(centred * centred), epsilon)
    if scale is not None:
        y = y * per_channel(scale, x.ndim, channels_last)
    if bias is not None:
        y = y + per_channel(bias, x.ndim, channels_last)
    return y.astype(x.dtype)


@op(axes=along(zero), any_layout=True)
def lp_normalize(x: Array, *, axis: int, p: int) -> Array:
    """Divides by the 1-norm or the 2-norm. A vector of zeros stays."""
    wide = widen(x)
    # Scaled first, since the norm can overflow where the result does not. A power of two is exact.
    largest = lax.stop_gradient(abs(wide).max(axis, keepdims=True, initial=0))
    limits = jnp.finfo(wide.dtype)
    # Zeros are not scaled, or their gradient would overflow.
    largest = jnp.where(largest == 0, 1, largest.clip(limits.tiny, 1 / limits.tiny))
    scaled = div(jnp, wide, lax.reduce_precision(largest, limits.nexp, mantissa_bits=0))
    total = (abs(scaled) ** p).sum(axis, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return div(jnp, scaled, total if p == 1 else jnp.sqrt(total)).astype(x.dtype)


@op(axes=along(zero), any_layout=True)
def local_response_norm(
    x: Array, *, axis: int, size: int, alpha: float, beta: float, bias: float
) -> Array:
    wide = widen(x)
    window, pads = [1] * x.ndim, [(0, 0)] * x.ndim
    window[axis], pads[axis] = size, ((size - 1) // 2, size // 2)
    squares = lax.reduce_window(wide * wide, 0.0, lax.add, window, (1,) * x.ndim, pads)
    return div(jnp, wide, (bias + alpha / size * squares) ** beta).astype(x.dtype)
