"""Ops that address each tap of each sliding window. Their data is channels-first."""

from __future__ import annotations

import itertools
import math

import jax.numpy as jnp

from jaxgraph.ops.convolution import Ints, Pads, per_channel
from jaxgraph.ops.elementwise import widen
from jaxgraph.ops.registry import Array, op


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


def _flat_index(coordinates: list[Array], spatial: Ints) -> Array:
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
    index = _flat_index(_tap_coordinates(spatial, window, strides, pads, dilations), spatial)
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
        pixels = images.at[batch, group, _flat_index(corner, spatial)]
        total += pixels.get(mode="fill", fill_value=0) * weight[..., None]
    return total
