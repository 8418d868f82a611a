"""Ops that find positions by looking at values. Positions are int64.

Where the number of results depends on data, it is the attribute `count`, which an earlier stage
has computed.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ir.types import is_float
from jaxgraph.ops import loops
from jaxgraph.ops.axes import Axes, Shape, highest, lowest, reduces, resizes, zero
from jaxgraph.ops.registry import Array, Namespace, op, portable_op


@portable_op(axes=reduces(lowest))
def arg_max(xp: Namespace, x: Array, *, axis: int) -> Array:
    """The first of equal maxima."""
    return np.argmax(x, axis) if xp is np else lax.argmax(x, axis, np.int32).astype(np.int64)


@portable_op(axes=reduces(highest))
def arg_min(xp: Namespace, x: Array, *, axis: int) -> Array:
    """The first of equal minima."""
    return np.argmin(x, axis) if xp is np else lax.argmin(x, axis, np.int32).astype(np.int64)


def _last_ascending(dtype: np.dtype) -> np.ndarray:
    return np.array(np.nan, dtype) if is_float(dtype) else highest(dtype)


def _top_k_axes(x: Shape, *, k: int, axis: int, largest: bool) -> Axes:
    axes = resizes(x, {axis: k}, lowest if largest else _last_ascending)
    return axes._replace(results=[*axes.results] * 2)


@op(axes=_top_k_axes)
def top_k(x: Array, *, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    """The values in order, and their positions. Of equal values the earlier comes first.

    A NaN is larger than any number.
    """
    keys = rows = jnp.moveaxis(x, axis, -1)
    if not largest:
        keys = -keys if is_float(x.dtype) else ~keys
    if is_float(x.dtype):
        # XLA ranks by the bits, and so by the sign of a zero or a NaN.
        nan = np.array(np.nan if largest else -np.nan, x.dtype)
        keys = jnp.where(jnp.isnan(keys), nan, jnp.where(keys == 0, 0, keys))
    positions = lax.top_k(keys, k)[1]
    values = jnp.take_along_axis(rows, positions, -1)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(positions, -1, axis).astype(np.int64)


def _nonzero_axes(mask: Shape, *, count: int) -> Axes:
    labels = range(len(mask))
    return Axes([labels], [[None, "count"]], dict.fromkeys(labels, zero), {"count": count})


@portable_op(axes=_nonzero_axes)
def nonzero(xp: Namespace, mask: Array, *, count: int) -> Array:
    """The coordinates of the true elements, as (rank, count)."""
    if not count or not mask.ndim:
        return xp.zeros((mask.ndim, count), np.int64)
    if xp is np:
        return np.stack(np.nonzero(mask))
    # One running sum and one scatter. `jnp.nonzero` takes two sums, and longer to compile.
    flat, dtype = mask.ravel(), np.int32 if mask.size < 2**31 else np.int64
    slots = jnp.where(flat, jnp.cumsum(flat, dtype=dtype) - 1, count)
    found = jnp.zeros(count, dtype).at[slots].set(jnp.arange(mask.size, dtype=dtype), mode="drop")
    extents: Array = np.array(mask.shape, dtype)[:, None]
    strides = mask.size // np.cumprod(extents, 0, dtype)
    return lax.rem(lax.div(found[None], strides), extents).astype(np.int64)


@op()
def group_rows(rows: Array) -> tuple[Array, Array]:
    """A matrix's stable lexicographic order, and which places in it start a run of equal rows.

    As in NumPy, NaNs are equal to each other here, and come last.
    """

    def sort_by(order: Array, column: Array) -> tuple[Array, None]:
        return lax.sort_key_val(column[order], order, is_stable=True)[1], None

    places = jnp.arange(len(rows), dtype=np.int64)
    if not rows.size:
        return places, places == 0
    order, _ = loops.scan(sort_by, places, rows.T, reverse=True)
    this = rows[order]
    previous = jnp.roll(this, 1, 0)
    same = (this == previous) | (jnp.isnan(this) & jnp.isnan(previous))
    return order, (places == 0) | ~same.all(1)


@op()
def unique(order: Array, starts: Array, *, count: int, by_value: bool) -> tuple[Array, ...]:
    """From `group_rows`: each group's first row, each row's group, and each group's size.

    Groups are numbered by value, or else by first appearance.
    """
    (begins,) = nonzero(jnp, starts, count=count)
    firsts, sizes = order[begins], jnp.diff(begins, append=len(order))
    groups = jnp.zeros_like(order).at[order].set(jnp.cumsum(starts, dtype=np.int64) - 1)
    if by_value or not count:
        return firsts, groups, sizes
    by_appearance = jnp.argsort(firsts)
    return firsts[by_appearance], jnp.argsort(by_appearance)[groups], sizes[by_appearance]
