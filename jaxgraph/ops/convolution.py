"""Convolution and pooling over any number of spatial axes.

Data is NC... and kernels are OI..., as in ONNX. With `channels_last` they are N...C and ...IO.
`pads` has one (before, after) for each spatial axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.reduction import lowest
from jaxgraph.ops.registry import Array, op

Ints = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]


def per_channel(vector: Array, rank: int, channels_last: bool) -> Array:
    """Shapes a vector to broadcast along the channel axis."""
    return vector if channels_last else vector.reshape(-1, *(1,) * (rank - 2))


def over_all_axes(spatial: Sequence[Any], other: Any, channels_last: bool) -> tuple[Any, ...]:
    """Extends a value for each spatial axis with `other` for the batch and channel axes."""
    return (other, *spatial, other) if channels_last else (other, other, *spatial)


@op()
def conv(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
    groups: int,
    channels_last: bool,
) -> Array:
    rank = x.ndim
    data = (0, rank - 1, *range(1, rank - 1)) if channels_last else tuple(range(rank))
    weights = (rank - 1, rank - 2, *range(rank - 2)) if channels_last else data
    y = lax.conv_general_dilated(
        x,
        kernel,
        strides,
        pads,
        rhs_dilation=dilations,
        dimension_numbers=lax.ConvDimensionNumbers(data, weights, data),
        feature_group_count=groups,
    )
    return y if bias is None else y + per_channel(bias, rank, channels_last)


@op()
def max_pool(
    x: Array, *, window: Ints, strides: Ints, pads: Pads, dilations: Ints, channels_last: bool
) -> Array:
    return lax.reduce_window(
        x,
        lowest(x.dtype),
        lax.max,
        over_all_axes(window, 1, channels_last),
        over_all_axes(strides, 1, channels_last),
        over_all_axes(pads, (0, 0), channels_last),
        window_dilation=over_all_axes(dilations, 1, channels_last),
    )


@op()
def max_pool_indices(
    x: Array, *, window: Ints, strides: Ints, pads: Pads, dilations: Ints, column_major: bool
) -> Array:
    """Where in the flattened, channels-first `x` each window has its first maximum."""
    spatial = x.shape[2:]
    counts = [
        (size + sum(pad) - (extent - 1) * dilation - 1) // stride + 1
        for size, pad, extent, dilation, stride in zip(
            spatial, pads, window, dilations, strides, strict=True
        )
    ]
    # For each window, the coordinates of its taps: (axis, window, tap).
    corners = np.indices(counts).reshape(len(spatial), -1, 1)
    taps = np.indices(window).reshape(len(spatial), 1, -1)
    step, gap, before = (
        np.reshape(each, (-1, 1, 1)) for each in (strides, dilations, [pad[0] for pad in pads])
    )
    coordinates = corners * step + taps * gap - before
    inside = ((coordinates >= 0) & (coordinates < np.reshape(spatial, (-1, 1, 1)))).all(0)
    read = np.ravel_multi_index(tuple(coordinates), spatial, mode="clip")
    reported = np.ravel_multi_index(
        tuple(coordinates), spatial, mode="clip", order="F" if column_major else "C"
    )

    planes = x.reshape(-1, math.prod(spatial))
    values = jnp.where(inside, planes[:, read], lowest(x.dtype))
    best = jnp.argmax(inside & (values == values.max(-1, keepdims=True)), -1)
    within_plane = jnp.asarray(reported)[np.arange(len(reported)), best]
    offsets = np.arange(len(planes))[:, None] * math.prod(spatial)
    return (within_plane + offsets).reshape(*x.shape[:2], *counts)
