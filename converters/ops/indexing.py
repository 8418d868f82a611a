"""Reads and writes at computed positions."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.shape import along, as_scalar, crop, require_choice
from jaxgraph.ir.graph import Value
from jaxgraph.ops.indexing import SCATTER_REDUCTIONS


def look_up(c: Context, table: Value, positions: Value) -> Value:
    """Rows of a table, for ops whose indices do not count from the end."""
    require_in_range(c, positions, table.shape[0], "position")
    return c.gather(table, positions, axis=0)


def _require_columns_in_range(c: Context, indices: Value, extents: tuple[int, ...]) -> None:
    for column in range(indices.shape[-1]):
        require_in_range(c, indices, extents[column], column=column)


@converts("Gather")
def gather(c: Context, x: Value, indices: Value, *, axis: int) -> Value:
    axis = c.axis(axis, x.rank)
    require_in_range(c, indices, x.shape[axis])
    return c.gather(x, indices, axis=axis)


@converts("GatherND")
def gather_nd(c: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    fits = indices.shape[:batch_dims] == x.shape[:batch_dims] and 0 <= batch_dims < indices.rank
    fits = fits and 1 <= indices.shape[-1] <= x.rank - batch_dims
    c.require(fits, f"cannot index {x.type} with {indices.type} and batch_dims={batch_dims}")
    _require_columns_in_range(c, indices, x.shape[batch_dims:])
    return c.gather_nd(x, indices, batch_dims=batch_dims)


def _element_axis(c: Context, x: Value, indices: Value, axis: int) -> int:
    """Checks indices that address single elements along an axis, and normalizes that axis."""
    axis = c.axis(axis, x.rank)
    others = (each for each in range(x.rank) if each != axis)
    fits = indices.rank == x.rank and all(indices.shape[each] <= x.shape[each] for each in others)
    c.require(fits, f"cannot index {x.type} with {indices.type} along the axis {axis}")
    require_in_range(c, indices, x.shape[axis])
    return axis


@converts("GatherElements")
def gather_elements(c: Context, x: Value, indices: Value, *, axis: int) -> Value:
    axis = _element_axis(c, x, indices, axis)
    covered = {each: (0, dim) for each, dim in enumerate(indices.shape) if each != axis}
    return c.gather_elements(crop(c, x, covered), indices, axis=axis)


def _require_updates(c: Context, updates: Value, shape: tuple[int, ...], reduction: str) -> None:
    c.require(updates.shape == shape, f"the updates must have shape {shape}, not {updates.shape}")
    require_choice(c, "reduction", reduction, SCATTER_REDUCTIONS)
    is_number = updates.type.is_float or updates.type.is_integer
    c.require(reduction != "mean" or is_number, f"cannot take the mean of {updates.dtype}")


@converts("Scatter", "ScatterElements")
def scatter_elements(
    c: Context, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    axis = _element_axis(c, x, indices, axis)
    _require_updates(c, updates, indices.shape, reduction)
    return c.scatter_elements(x, indices, updates, axis=axis, reduction=reduction)


@converts("ScatterND")
def scatter_nd(
    c: Context, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    fits = indices.rank > 0 and indices.shape[-1] <= x.rank
    c.require(fits, f"cannot index {x.type} with {indices.type}")
    *positions, depth = indices.shape
    _require_columns_in_range(c, indices, x.shape)
    _require_updates(c, updates, (*positions, *x.shape[depth:]), reduction)
    if depth:
        return c.scatter_nd(x, indices, updates, reduction=reduction)
    # An empty index addresses all of x.
    whole, zeros = c.reshape(x, shape=(1, *x.shape)), c.full((*positions, 1), 0, np.int64)
    return c.reshape(c.scatter_nd(whole, zeros, updates, reduction=reduction), shape=x.shape)


@converts("TensorScatter")
def tensor_scatter(
    c: Context, cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    require_choice(c, "mode", mode, ("linear", "circular"))
    axis = c.axis(axis, cache.rank)
    c.require(axis > 0, "the axis must not be the batch axis")
    batch, capacity, length = cache.shape[0], cache.shape[axis], update.shape[axis]
    fits = update.shape == (*cache.shape[:axis], length, *cache.shape[axis + 1 :])
    c.require(fits and length <= capacity, f"cannot write {update.type} into {cache.type}")
    if starts is None:
        starts = c.full([batch], 0, np.int64)
    c.require(starts.shape == (batch,), f"expected {batch} write indices, not {starts.type}")
    positions = c.add(along(c, starts, 0, 2), c.iota(size=length, dtype=starts.dtype))
    if mode == "linear":
        require_in_range(c, positions, capacity, "position")
    else:
        positions = c.mod(positions, capacity)
        if c.importer.checks_indices and length:  # a start may be as large as it likes
            require_in_range(c, c.min(starts, 0), capacity, "position")
    return c.scatter_slices(cache, positions, update, axis=axis)


@converts("ReverseSequence")
def reverse_sequence(
    c: Context, x: Value, lengths: Value, *, batch_axis: int, time_axis: int
) -> Value:
    c.require({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1")
    fits = x.rank >= 2 and lengths.shape == (x.shape[batch_axis],)
    c.require(fits, f"the lengths {lengths.type} do not fit {x.type}")
    steps = x.shape[time_axis]
    require_in_range(c, lengths, steps, "length")
    time = along(c, c.iota(size=steps, dtype=lengths.dtype), time_axis, x.rank)
    mirrored = c.sub(c.sub(along(c, lengths, batch_axis, x.rank), 1), time)
    return c.gather_elements(x, c.where(c.less(mirrored, 0), time, mirrored), axis=time_axis)


@converts("Trilu")
def trilu(c: Context, x: Value, k: Value | None = None, *, upper: int) -> Value:
    c.require(x.rank >= 2, f"expected matrices, not {x.type}")
    rows, columns = (c.iota(size=dim, dtype=np.int64) for dim in x.shape[-2:])
    diagonal = c.sub(columns, along(c, rows, 0, 2))
    comparison = "greater_equal" if upper else "less_equal"
    return c.where(c.emit(comparison, diagonal, 0 if k is None else as_scalar(c, k)), x, 0)


@converts("OneHot")
def one_hot(c: Context, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    axis, count = c.axis(axis, indices.rank + 1), c.dim(depth)
    c.require(count >= 0, f"the depth {count} is negative")
    c.require(values.shape == (2,), f"expected an off and an on value, not {values.type}")
    hot = c.reshape(
        c.as_type(indices, np.int64), shape=(*indices.shape[:axis], 1, *indices.shape[axis:])
    )
    hot = c.where(c.less(hot, 0), c.add(hot, count), hot)
    classes = along(c, c.iota(size=count, dtype=np.int64), axis, hot.rank)
    off, on = c.split(values, axis=0, sizes=(1, 1))
    return c.where(c.equal(hot, classes), on, off)
