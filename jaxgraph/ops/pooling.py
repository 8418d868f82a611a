"""Pooling. Layouts and `pads` are those of convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.axes import highest, lowest, zero
from jaxgraph.ops.convolution import Ints, Pads, over_all_axes, windows
from jaxgraph.ops.elementwise import div, widen
from jaxgraph.ops.indexing import saturated
from jaxgraph.ops.registry import Array, op

_TAPS_AT_ONCE = 9


def _pool(
    x: Array,
    identity: Array,
    combine: Callable[[Array, Array], Array],
    window: Ints,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
    channels_last: bool = False,
) -> Array:
    return lax.reduce_window(
        x,
        identity,
        combine,
        over_all_axes(window, 1, channels_last),
        over_all_axes(strides, 1, channels_last),
        over_all_axes(pads, (0, 0), channels_last),
        window_dilation=over_all_axes(dilations, 1, channels_last),
    )


@op(axes=windows(lowest), selects=True)
def max_pool(
    x: Array, *, window: Ints, strides: Ints, pads: Pads, dilations: Ints, channels_last: bool
) -> Array:
    def pool(x: Array) -> Array:
        return _pool(x, lowest(x.dtype), lax.max, window, strides, pads, dilations, channels_last)

    if max(dilations, default=1) == 1:
        return pool(x)
    # JAX has no gradient of its own for a dilated window.
    return _Taps(window, strides, pads, dilations, channels_last).with_gradient(pool)(x)


@op()
def max_of_taps(
    x: Array, *, window: Ints, strides: Ints, pads: Pads, dilations: Ints, channels_last: bool
) -> Array:
    """`max_pool`, from one slice for each position in the window."""
    taps = _Taps(window, strides, pads, dilations, channels_last)
    return taps.with_gradient(lambda x: taps.reduce(lax.max, x, lowest(x.dtype)))(x)


class _Taps(NamedTuple):
    window: Ints
    strides: Ints
    pads: Pads
    dilations: Ints
    channels_last: bool

    def of(self, x: Array, fill: Array) -> list[Array]:
        """For each position in the window, what all windows have there."""
        spread = functools.partial(over_all_axes, channels_last=self.channels_last)
        x = lax.pad(x, fill, [(low, high, 0) for low, high in spread(self.pads, (0, 0))])
        x = lax.optimization_barrier(x)  # or XLA computes x again for each tap
        reach = np.multiply(np.subtract(self.window, 1), self.dilations)
        slices = []
        for tap in np.ndindex(self.window):
            starts = np.multiply(tap, self.dilations)
            stops = np.subtract(x.shape, spread((reach - starts).tolist(), 0)).tolist()
            slices.append(lax.slice(x, spread(starts.tolist(), 0), stops, spread(self.strides, 1)))
        return slices

    def reduce(self, combine: Callable[[Array, Array], Array], x: Array, identity: Array) -> Array:
        """A large window takes one axis after another."""
        if math.prod(self.window) <= _TAPS_AT_ONCE:
            return functools.reduce(combine, self.of(x, identity))
        for axis in range(len(self.window)):
            geometry = zip(self[:4], (1, 1, (0, 0), 1), strict=True)
            own: Any = (
                tuple(x if i == axis else unit for i, x in enumerate(each))
                for each, unit in geometry
            )
            x = functools.reduce(combine, _Taps._make([*own, self.channels_last]).of(x, identity))
        return x

    def with_gradient(self, pool: Callable[[Array], Array]) -> Callable[[Array], Array]:
        def at_first_maximum(tangent: Array, maximum: Array, x: Array) -> Array:
            taps = self.of(x, lowest(x.dtype)), self.of(tangent, np.zeros((), tangent.dtype))
            result = jnp.zeros_like(maximum)
            for value, change in reversed(list(zip(*taps, strict=True))):
                result = lax.select(value == maximum, change, result)
            return result

        differentiable = jax.custom_jvp(pool)
        differentiable.defjvps(at_first_maximum)
        return differentiable


@op(axes=windows(zero))
def sum_pool(
    x: Array, *, window: Ints, strides: Ints, pads: Pads, dilations: Ints, channels_last: bool
) -> Array:
    wide = widen(x)
    zero = np.zeros((), wide.dtype)
    total = _pool(wide, zero, lax.add, window, strides, pads, dilations, channels_last)
    return total.astype(x.dtype)


@op(axes=windows(None))
def average_pool(
    x: Array,
    *,
    window: Ints,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
    counted_pads: Pads,
    channels_last: bool,
    by_taps: bool = False,
) -> Array:
    """`counted_pads` is the part of `pads` whose zeros count as elements of a window."""
    taps, wide = _Taps(window, strides, pads, dilations, channels_last), widen(x)
    total = (
        taps.reduce(lax.add, wide, zero(wide.dtype))
        if by_taps
        else sum_pool(wide, **taps._asdict())
    )
    divisor = jnp.ones((), total.dtype)
    for i, (before, after) in enumerate(counted_pads):
        axis = i + (1 if channels_last else 2)
        starts = np.arange(total.shape[axis]) * strides[i] - pads[i][0]
        taps = starts[:, None] + np.arange(window[i]) * dilations[i]
        counts = ((taps >= -before) & (taps < x.shape[axis] + after)).sum(1)
        counts = counts[:1] if len(set(counts)) == 1 else counts
        divisor *= counts.clip(1).astype(total.dtype).reshape(-1, *(1,) * (x.ndim - axis - 1))
    return div(jnp, total, divisor).astype(x.dtype)


@op()
def max_pool_indices(
    x: Array, *, window: Ints, strides: Ints, pads: Pads, dilations: Ints, column_major: bool
) -> Array:
    """Where in the flattened, channels-first `x` each window has its first maximum."""

    def first_maximum(a: Array, b: Array) -> Array:
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1])) | jnp.isnan(a[0])
        return lax.select(wins, a[0], b[0]), lax.select(wins, a[1], b[1])

    operands = lax.stop_gradient(x), lax.iota(np.int64, x.size).reshape(x.shape)
    identity = lowest(x.dtype), highest(np.dtype(np.int64))
    _, indices = _pool(operands, identity, first_maximum, window, strides, pads, dilations)
    if not column_major:
        return indices
    spatial = x.shape[2:]
    within = indices % math.prod(spatial)
    coordinates = jnp.unravel_index(within, spatial)
    return indices - within + jnp.ravel_multi_index(coordinates, spatial, "clip", "F")


@op()
def max_unpool(x: Array, indices: Array, *, shape: Ints) -> Array:
    """Zeros, with `x` at the flat `indices`. An index out of range writes nothing."""
    size = math.prod(shape)
    flat = jnp.zeros(size, x.dtype).at[saturated(indices.ravel(), size)]
    return flat.set(x.ravel(), mode="drop", wrap_negative_indices=False).reshape(shape)
