"""Convolution over any number of spatial axes, and the ops that address each tap of its windows.

Data is NC... and kernels are OI..., as in ONNX. With `channels_last` they are N...C and ...IO.
With `outputs_first` as well, kernels are O...I, which is what cuDNN reads.
`pads` has one (before, after) for each spatial axis.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.axes import Axes, AxesRule, Identity, Shape, resizes, zero
from jaxgraph.ops.elementwise import widen
from jaxgraph.ops.linalg import streamed_matmul
from jaxgraph.ops.registry import WIDE_VECTORS, Array, op

Ints = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]

_FEW_ROWS = 128


def per_channel(vector: Array, rank: int, channels_last: bool) -> Array:
    """Shapes a vector to broadcast along the channel axis."""
    return vector if channels_last else vector.reshape(-1, *(1,) * (rank - 2))


def over_all_axes(spatial: Sequence[Any], other: Any, channels_last: bool) -> tuple[Any, ...]:
    """Extends a value for each spatial axis with `other` for the batch and channel axes."""
    return (other, *spatial, other) if channels_last else (other, other, *spatial)


def windows(identity: Identity | None) -> AxesRule:
    """Of an op that slides a window over the spatial axes: a kernel's, or the attribute's."""

    def rule(
        x: Shape, *rest: Shape, strides: Ints, pads: Pads, dilations: Ints, **attrs: Any
    ) -> Axes:
        first = 1 if attrs.get("channels_last", True) else 2
        window = attrs.get("window") or rest[0][2:]
        steps = enumerate(zip(window, strides, pads, dilations, strict=True), first)
        sizes = {
            i: (x[i] + sum(pad) - (n - 1) * gap - 1) // step + 1 for i, (n, step, pad, gap) in steps
        }
        return resizes(x, sizes, identity)

    return rule


def _conv_axes(x: Shape, kernel: Shape, *_: Shape, channels_last: bool, **attrs: Any) -> Axes:
    if channels_last:
        return Axes([], [])
    axes = windows(zero)(x, kernel, channels_last=False, **attrs)
    data, result = ([0, None, *each[0][2:]] for each in (axes.operands, axes.results))
    return axes._replace(operands=[data], results=[result])


@op(axes=_conv_axes, product=True, factors=slice(2))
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
    outputs_first: bool = False,
    float32_result: bool = False,
) -> Array:
    if float32_result:  # JAX cannot transpose a convolution whose result is wider than its operands
        x, kernel = x.astype(np.float32), kernel.astype(np.float32)
    rank = x.ndim
    data = (0, rank - 1, *range(1, rank - 1)) if channels_last else tuple(range(rank))
    weights = (
        (rank - 1, rank - 2, *range(rank - 2)) if channels_last and not outputs_first else data
    )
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


@op(product=True)
def streamed_conv(
    x: Array,
    filters: Array,
    bias: Array | None = None,
    *,
    window: Ints,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
    vector: int,
) -> Array:
    """Channels last, as a product of patches with `filters`, which is [out, tap... * in]."""
    padded = jnp.pad(x, over_all_axes(pads, (0, 0), True))
    patches = jnp.concatenate(_taps(padded, window, strides, dilations), -1)
    y = streamed_matmul(patches, filters, vector=vector, few_rows=_FEW_ROWS)
    return y if bias is None else y + bias


@op(product=True, cpu_options=WIDE_VECTORS)
def conv_by_taps(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
) -> Array:
    """Channels last, as a sum of shifted slices: one for each tap and each input of a group."""
    *window, inputs, filters = kernel.shape
    groups = x.shape[-1] // inputs
    # Without the barrier, each tap would compute and pad the input again.
    padded = lax.optimization_barrier(jnp.pad(widen(x), over_all_axes(pads, (0, 0), True)))
    taps, weights = _taps(padded, window, strides, dilations), widen(kernel).reshape(-1, filters)
    if not groups == x.shape[-1] == filters:  # each input is broadcast over its group's filters
        by_group = (tap.reshape(*tap.shape[:-1], groups, inputs) for tap in taps)
        taps = [lax.slice_in_dim(tap, i, i + 1, axis=-1) for tap in by_group for i in range(inputs)]
        weights = weights.reshape(len(taps), groups, -1)
    y = functools.reduce(jnp.add, (tap * row for tap, row in zip(taps, weights, strict=True)))
    if 1 < groups < filters:  # a loop over all channels at once would not be vectorized
        y = lax.optimization_barrier(y)
    y = y.reshape(*y.shape[: x.ndim - 1], filters)
    return (y if bias is None else y + bias).astype(kernel.dtype)


def _taps(padded: Array, window: Sequence[int], strides: Ints, dilations: Ints) -> list[Array]:
    """For each position in the window, what it sees of channels-last data."""

    def tap(position: Ints) -> Array:
        steps = zip(position, window, padded.shape[1:], dilations, strict=False)
        starts, stops = zip(
            *((i * gap, size - (n - 1 - i) * gap) for i, n, size, gap in steps), strict=True
        )
        return lax.slice(
            padded, (0, *starts, 0), (len(padded), *stops, padded.shape[-1]), (1, *strides, 1)
        )

    return [tap(position) for position in np.ndindex(*window)]


def _patches_axes(*shapes: Shape, **attrs: Any) -> Axes:
    axes = windows(None)(*shapes, **attrs)
    *positions, channels = axes.results[0]
    return axes._replace(results=[[*positions, *[None] * len(attrs["window"]), channels]])


@op(axes=_patches_axes)
def image_patches(
    x: Array, fill: Array, *, window: Ints, strides: Ints, pads: Pads, dilations: Ints
) -> Array:
    """What each window sees of channels-last `x`: (batch, *positions, *window, channels)."""
    count = len(window)
    x = lax.pad(x, fill, [(0, 0, 0), *((*pad, 0) for pad in pads), (0, 0, 0)])
    for axis in reversed(range(count)):  # each becomes (position, tap)
        extent, stride, dilation = window[axis], strides[axis], dilations[axis]
        if extent == 1:
            x = jnp.expand_dims(lax.slice_in_dim(x, 0, None, stride, axis + 1), axis + 2)
        else:
            positions = (x.shape[axis + 1] - (extent - 1) * dilation - 1) // stride + 1
            starts, taps = (jnp.arange(size, dtype=np.int32) for size in (positions, extent))
            x = jnp.take(x, starts[:, None] * stride + taps * dilation, axis + 1, mode="clip")
    return x.transpose(0, *range(1, 2 * count, 2), *range(2, 2 * count + 1, 2), 2 * count + 1)


def window_counts(spatial: Ints, window: Ints, strides: Ints, pads: Pads, dilations: Ints) -> Ints:
    """How many windows fit along each axis."""
    axes = zip(spatial, window, strides, pads, dilations, strict=True)
    return tuple(
        (size + sum(pad) - (extent - 1) * dilation - 1) // stride + 1
        for size, extent, stride, pad, dilation in axes
    )


def _tap_coordinates(
    spatial: Ints, window: Ints, strides: Ints, pads: Pads, dilations: Ints
) -> list[Array]:
    """For each axis, a (tap, window) matrix of coordinates in the unpadded image."""
    taps = jnp.indices(window)
    corners = jnp.indices(window_counts(spatial, window, strides, pads, dilations))
    return [
        tap.reshape(-1, 1) * dilation + corner.ravel() * stride - before
        for tap, corner, stride, (before, _), dilation in zip(
            taps, corners, strides, pads, dilations, strict=True
        )
    ]


def flat_index(coordinates: list[Array], spatial: Ints) -> Array:
    """Past the end for a point outside the image."""
    index, inside = jnp.array(0), jnp.array(True)
    for coordinate, size in zip(coordinates, spatial, strict=True):
        index = index * size + coordinate
        inside &= (coordinate >= 0) & (coordinate < size)
    return jnp.where(inside, index, math.prod(spatial))


@op()
def col2im(
    columns: Array, *, spatial: Ints, window: Ints, strides: Ints, pads: Pads, dilations: Ints
) -> Array:
    """Sums (batch, channel * tap, window) into an image."""
    index = flat_index(_tap_coordinates(spatial, window, strides, pads, dilations), spatial)
    planes = len(columns), columns.shape[1] // len(index)
    values = widen(columns).reshape(*planes, *index.shape)
    image = jnp.zeros((*planes, math.prod(spatial)), values.dtype).at[:, :, index]
    combine = image.max if values.dtype == bool else image.add
    return combine(values, mode="drop").reshape(*planes, *spatial).astype(columns.dtype)


@op(product=True)
def deform_conv(
    x: Array,
    kernel: Array,
    offsets: Array,
    mask: Array,
    bias: Array | None = None,
    *,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
    groups: int,
    offset_groups: int,
) -> Array:
    """A convolution whose taps are moved by `offsets`, interpolated and scaled by `mask`."""
    (batch, channels), spatial = x.shape[:2], x.shape[2:]
    grid = _tap_coordinates(spatial, kernel.shape[2:], strides, pads, dilations)
    taps, windows = grid[0].shape
    moves = widen(offsets).reshape(batch, offset_groups, taps, len(spatial), windows)
    points = [start.astype(moves.dtype) + moves[:, :, :, i] for i, start in enumerate(grid)]
    images = widen(x).reshape(batch, offset_groups, channels // offset_groups, math.prod(spatial))
    samples = _interpolate(images.mT, points, spatial)
    samples *= mask.reshape(batch, offset_groups, taps, windows, 1)

    columns = jnp.moveaxis(samples, -1, 2).reshape(
        batch, groups, channels // groups * taps, windows
    )
    filters = widen(kernel).reshape(groups, len(kernel) // groups, columns.shape[2])
    y = (filters @ columns).reshape(batch, len(kernel), *offsets.shape[2:])
    return (y if bias is None else y + per_channel(bias, x.ndim, False)).astype(x.dtype)


def _interpolate(images: Array, points: list[Array], spatial: Ints) -> Array:
    """Reads (batch, group, pixel, channel) linearly at the points, with zeros outside."""
    batch, group = jnp.indices(points[0].shape, sparse=True)[:2]
    total = jnp.zeros((), images.dtype)
    for sides in itertools.product((0, 1), repeat=len(spatial)):
        corner, weight = [], jnp.ones((), images.dtype)
        for point, side in zip(points, sides, strict=True):
            below = jnp.floor(point)
            corner.append(below.astype(int) + side)
            weight *= point - below if side else 1 - (point - below)
        pixels = images.at[batch, group, flat_index(corner, spatial)]
        total += pixels.get(mode="fill", fill_value=0) * weight[..., None]
    return total
