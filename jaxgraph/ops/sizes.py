"""Ops about sizes that are known only at run time.

The first two exist only while a graph has `Dim`s. The others work at a run-time offset.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.axes import Axes, Shape, makes, resizes
from jaxgraph.ops.registry import Array, Namespace, op, portable_op


@portable_op(axes=lambda **_: Axes([], []))
def sizes(xp: Namespace, *, values: Shape, shape: Shape, dtype: np.dtype) -> Array:
    """Sizes as data, such as the result of ONNX's Shape."""
    return xp.asarray(np.array(values, np.int64).reshape(shape).astype(dtype))


@portable_op(axes=makes)
def table(
    xp: Namespace, *, function: Callable[..., np.ndarray], arguments: Shape, shape: Shape
) -> Array:
    """`function(*arguments)`, which the host computes from sizes, such as the taps of a Resize."""
    return xp.asarray(function(*arguments))


@op(axes=lambda x, _, *, axis, size: resizes(x, {axis: size}))
def dynamic_slice(x: Array, start: Array, *, axis: int, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


@op()
def dynamic_update(x: Array, update: Array, start: Array, *, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(x, update, start, axis, allow_negative_indices=False)


@op()
def write_at(x: Array, update: Array, start: Array, *, axis: int) -> Array:
    """Like `dynamic_update`, but what overhangs is dropped, and each example may have a `start`."""
    # Without the barrier XLA fuses the write into each reader, and copies `x` for each.
    return lax.optimization_barrier(_written(x, update, start, axis))


def _written(x: Array, update: Array, start: Array, axis: int) -> Array:
    # JAX 0.10 drops the barrier before it fuses, but it never repeats a scatter.
    if start.size == update.shape[axis] == 1 and jax.__version_info__ >= (0, 12):
        return dynamic_update(x, update, start.reshape(()), axis=axis)
    # With an index for each outer axis, XLA need not transpose `x` to scatter into it.
    *outer, rows = jnp.indices(update.shape[: axis + 1], start.dtype, sparse=True)
    rows = rows + start.reshape(-1, *(1,) * axis)
    return x.at[(*outer, rows)].set(update, mode="drop", unique_indices=True)
