"""Sampling of images on a grid of positions, normalized to [-1, 1] and listed innermost first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.axes import Axes, Shape, zero
from jaxgraph.ops.convolution import flat_index
from jaxgraph.ops.elementwise import widen
from jaxgraph.ops.reduction import as_real
from jaxgraph.ops.registry import Array, op
from jaxgraph.ops.resize import filter_taps

_CUBIC_COEFFICIENT = -0.75
_FAR_OUTSIDE = 2.0**30  # stands in for an infinite coordinate, whose weights would be NaN


@op()
def affine_grid(theta: Array, *, size: tuple[int, ...], align_corners: bool) -> Array:
    """`theta` is (N, rank, rank + 1), and the grid (N, *size, rank)."""
    rank = len(size)
    matrices = jnp.expand_dims(widen(theta), range(1, rank + 1))
    grid = matrices[..., rank]
    for axis, extent in enumerate(size):
        edge = 1 if align_corners else 1 - 1 / max(extent, 1)
        # Backwards, so that a lone point lies at the far edge, where ONNX Runtime has it.
        line = np.linspace(edge, -edge, extent, dtype=matrices.dtype)[::-1]
        grid = grid + line.reshape(extent, *(1,) * (rank - axis)) * matrices[..., rank - 1 - axis]
    return grid.astype(theta.dtype)


def _grid_sample_axes(x: Shape, grid: Shape, *_: Shape, **attrs: Any) -> Axes:
    points = range(len(grid) - 2)
    image = dict.fromkeys([("image", i) for i in points], zero)
    return Axes([["b", "c", *image], ["b", *points]], [["b", "c", *points]], image)


@op(axes=_grid_sample_axes)
def grid_sample(
    x: Array, grid: Array, *extents: Array, mode: str, padding: str, align_corners: bool
) -> Array:
    """`x` is (N, C, *spatial), `grid` (N, *size, rank), and the result (N, C, *size).

    `extents` are the true spatial sizes of an `x` that is padded with zeros.
    """
    spatial, size = extents or x.shape[2:], grid.shape[1:-1]
    pixel_count = math.prod(x.shape[2:])

    def taps(normalized: Array, extent: int) -> list[tuple[Array, Array]]:
        coordinates = _in_pixels(normalized, extent, align_corners)
        if mode == "nearest":
            positions, weights = jnp.rint(coordinates)[None], jnp.ones_like(coordinates)[None]
        else:
            cubic = _CUBIC_COEFFICIENT if mode == "cubic" else None
            positions, weights = filter_taps(jnp, coordinates, cubic)
        indices = _padded(positions.astype(np.int32), extent, padding, align_corners)
        return list(zip(indices, weights, strict=True))

    def corners(points: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Each tap's flat index, whether it lies in the image, and its weight."""
        per_axis = [taps(points[:, -1 - axis], extent) for axis, extent in enumerate(spatial)]
        for corner in itertools.product(*per_axis):
            key, weights = zip(*corner, strict=True)
            index = flat_index(list(key), x.shape[2:])
            yield index, index < pixel_count, math.prod(weights)

    def sample(image: Array, points: Array) -> Array:
        terms = []
        for index, is_inside, weight in corners(points):
            # A gather that fills is a kernel of its own, and one that clips is fused.
            pixels = image.at[index].get(mode="clip", wrap_negative_indices=False)
            pixels = jnp.where(is_inside[:, None], pixels, np.zeros((), x.dtype))
            if mode == "nearest":
                return pixels
            terms.append(as_real(pixels) * weight[:, None])
        return sum(terms[1:], terms[0]).astype(x.dtype)

    # With the channels last, each tap reads one contiguous run. The barriers keep it so.
    points = widen(grid).reshape(len(grid), math.prod(size), len(spatial))
    images = lax.optimization_barrier(x.reshape(*x.shape[:2], pixel_count).mT)
    y = lax.optimization_barrier(jax.vmap(sample)(images, points))
    return y.mT.reshape(*x.shape[:2], *size)


def _in_pixels(normalized: Array, extent: int, align_corners: bool) -> Array:
    doubled = (normalized + 1) * (extent - 1) if align_corners else (normalized + 1) * extent - 1
    return jnp.clip(doubled / 2, -_FAR_OUTSIDE, _FAR_OUTSIDE)


def _padded(indices: Array, extent: int, padding: str, align_corners: bool) -> Array:
    """The pixels that taps read. With zeros for padding, they stay out of bounds."""
    if padding == "zeros":
        return indices
    if padding == "border":
        return jnp.clip(indices, 0, extent - 1)
    # The mirror stands on the last pixel's centre, or else on its outer edge.
    period = jnp.maximum(2 * (extent - 1), 1) if align_corners else 2 * extent
    phase = indices % period
    return jnp.where(phase < extent, phase, period - phase - (0 if align_corners else 1))
