"""Exact comparison of numbers, and the search for them in a table."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxgraph.ops import loops
from jaxgraph.ops.axes import Axes, aligned
from jaxgraph.ops.cast import bitcast
from jaxgraph.ops.registry import Array, Namespace, op, portable_op


@portable_op(axes=aligned)
def order_key(xp: Namespace, x: Array) -> Array:
    """Integers that compare as the numbers do, even subnormals, which the CPU takes for 0.

    Both zeros have the key 0, neighbouring floats have neighbouring keys, and every NaN has the
    lowest key.
    """
    if x.dtype.kind != "f":
        return x
    dtype = np.dtype(f"i{x.dtype.itemsize}")
    bits, limits = bitcast(xp, x, to=dtype), np.iinfo(dtype)
    magnitude = bits & limits.max
    is_nan = magnitude > np.array(np.inf, x.dtype).view(dtype)
    return xp.where(is_nan, dtype.type(limits.min), xp.where(bits < 0, -magnitude, magnitude))


@op(axes=lambda x, table: Axes([range(len(x))], [range(len(x))]))
def find_sorted(x: Array, table: Array) -> Array:
    """Each element's position in an ascending table, or the table's length if it is not there."""
    count = len(table)

    def halve(i: Array, position: Array) -> Array:
        later = jnp.minimum(position + (1 << (steps - 1 - i)).astype(np.int32), count - 1)
        return jnp.where(table[later] <= x, later, position)

    steps = max(count - 1, 1).bit_length()
    position = loops.fori_loop(0, steps, halve, jnp.zeros(x.shape, np.int32))
    return jnp.where(table[position] == x, position, count)
