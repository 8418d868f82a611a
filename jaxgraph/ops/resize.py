"""Resizing, one axis at a time.

A *coordinate* is a position in the input, in pixels, with the first pixel's centre at 0. Its *taps*
are the pixels that contribute to it. Tables of taps are (tap, coordinate).
"""

from __future__ import annotations

import math

import numpy as np

from jaxgraph.ops.axes import Axes, Shape, aligned, resizes
from jaxgraph.ops.elementwise import div
from jaxgraph.ops.registry import Array, Namespace, op, portable_op

_TIE = 1e-6  # as in ONNX Runtime, a fraction this close to a half is one, but for rounding
ROUNDINGS = {
    "round_prefer_floor": lambda xp, x: xp.floor(x) + (x - xp.floor(x) > 0.5 + _TIE),
    "round_prefer_ceil": lambda xp, x: xp.floor(x) + (x - xp.floor(x) >= 0.5 - _TIE),
    "floor": lambda xp, x: xp.floor(x),
    "ceil": lambda xp, x: xp.ceil(x),
}
_MOST_UNROLLED_TAPS = 4


def filter_taps(
    xp: Namespace, coordinates: Array, cubic: float | None, stretch: float = 1
) -> tuple[Array, Array]:
    """The taps' positions, as floats and without regard to bounds, and their weights.

    The filter is Keys' cubic with the coefficient `cubic`, or linear if that is None.
    """
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    offsets = np.arange(1 - reach, reach + 1, dtype=coordinates.dtype)[:, None]
    whole = xp.floor(coordinates)
    # No `abs` or `maximum`, whose slopes at a tie would spoil the gradient on a pixel's centre.
    sides = np.where(offsets > 0, 1, -1).astype(offsets.dtype)
    distance = sides * (offsets - (coordinates - whole))
    if stretch != 1:
        distance = div(xp, distance, stretch)
    if cubic is None:
        return whole + offsets, xp.where(distance > 1, 0, 1 - distance)
    near = ((cubic + 2) * distance - (cubic + 3)) * distance * distance + 1
    far = cubic * (distance - 1) * (distance - 2) ** 2
    return whole + offsets, xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))


@portable_op(axes=aligned)
def nearest_taps(xp: Namespace, coordinates: Array, *, extent: int, rounding: str) -> Array:
    return xp.clip(ROUNDINGS[rounding](xp, coordinates), 0, extent - 1).astype(np.int32)


@portable_op()
def weighted_taps(
    xp: Namespace,
    coordinates: Array,
    *,
    extent: int,
    cubic: float | None,
    stretch: float,
    exclude_outside: bool,
) -> tuple[Array, Array]:
    """The tables for `resample`. A tap outside the input reads the edge, unless it is excluded."""
    positions, weights = filter_taps(xp, coordinates, cubic, stretch)
    inside = xp.clip(positions, 0, extent - 1)
    if exclude_outside:
        weights = xp.where(inside == positions, weights, 0)
    total = weights.sum(0)
    return inside.astype(np.int32), div(xp, weights, xp.where(total == 0, 1, total))


def _resample_axes(x: Shape, indices: Shape, weights: Shape, *, axis: int) -> Axes:
    axes = resizes(x, {axis: indices[1]})
    return axes._replace(operands=[*axes.operands, *[[None, axes.results[0][axis]]] * 2])


@op(axes=_resample_axes, any_layout=True)
def resample(x: Array, indices: Array, weights: Array, *, axis: int) -> Array:
    """Weighted sums of slices along `axis`. The indices are within bounds."""

    def read(taps: Array) -> Array:
        key = (slice(None),) * axis + (taps,)
        return x.at[key].get(mode="promise_in_bounds", wrap_negative_indices=False)

    weights = weights.astype(x.dtype).reshape(weights.shape + (1,) * (x.ndim - axis - 1))
    if len(indices) > _MOST_UNROLLED_TAPS:
        return (read(indices) * weights).sum(axis)
    # Unrolled, the sum is one elementwise kernel with no intermediate tensor.
    first, *rest = (read(taps) * weight for taps, weight in zip(indices, weights, strict=True))
    return sum(rest, first)
