"""Reads and writes at computed positions. A negative index counts from the end.

A compiled program cannot raise, so an index out of range reads NaN (for integers, an extreme
value) rather than a plausible neighbour.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np

from jaxgraph.ops.registry import Array, Namespace, portable_op


@portable_op()
def gather(xp: Namespace, x: Array, indices: Array, *, axis: int) -> Array:
    return xp.take(x, indices, axis)


@portable_op()
def gather_nd(xp: Namespace, x: Array, indices: Array, *, batch_dims: int) -> Array:
    batch_shape, positions = indices.shape[:batch_dims], indices.shape[:-1]
    rows = x.reshape(math.prod(x.shape[:batch_dims]), *x.shape[batch_dims:])
    row = xp.arange(rows.shape[0]).reshape(batch_shape + (1,) * (len(positions) - batch_dims))
    columns = tuple(indices[..., i] for i in range(indices.shape[-1]))
    key = (row, *columns) if batch_dims else columns
    source = rows if batch_dims else x
    return source[key] if xp is np else jnp.asarray(source).at[key].get(mode="fill")
