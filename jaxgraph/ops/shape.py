"""Ops that move elements without reading them."""

from __future__ import annotations

import itertools

import numpy as np
from jax import lax

from jaxgraph.ops.elementwise import require_one_type
from jaxgraph.ops.registry import Array, Namespace, op, portable_op


@portable_op()
def reshape(xp: Namespace, x: Array, *, shape: tuple[int, ...]) -> Array:
    return xp.reshape(x, shape)


@portable_op()
def transpose(xp: Namespace, x: Array, *, perm: tuple[int, ...]) -> Array:
    return xp.transpose(x, perm)


@portable_op()
def broadcast(xp: Namespace, x: Array, *, shape: tuple[int, ...]) -> Array:
    return xp.broadcast_to(x, shape)


@portable_op()
def concat(xp: Namespace, *parts: Array, axis: int) -> Array:
    require_one_type(*parts)
    return xp.concatenate(parts, axis)


@portable_op()
def split(xp: Namespace, x: Array, *, axis: int, sizes: tuple[int, ...]) -> list[Array]:
    return list(xp.split(x, list(itertools.accumulate(sizes[:-1])), axis))


@portable_op()
def slice_(xp: Namespace, x: Array, *, ranges: tuple[tuple[int, int, int], ...]) -> Array:
    """One (start, stop, step) an axis, within bounds and with a positive step."""
    if xp is np:
        return x[tuple(slice(*bounds) for bounds in ranges)]
    return lax.slice(x, *(tuple(bounds[i] for bounds in ranges) for i in range(3)))


@portable_op()
def flip(xp: Namespace, x: Array, *, axes: tuple[int, ...]) -> Array:
    return xp.flip(x, axes)


@portable_op()
def iota(xp: Namespace, *, size: int, dtype: np.dtype) -> Array:
    return xp.arange(size, dtype=dtype)


@portable_op()
def tile(xp: Namespace, x: Array, *, repeats: tuple[int, ...]) -> Array:
    return xp.tile(x, repeats)


@portable_op()
def repeat(xp: Namespace, x: Array, *, axis: int, count: int) -> Array:
    """Each element `count` times in a row."""
    return xp.repeat(x, count, axis)


@op()
def stored(x: Array) -> Array:
    """`x`, which XLA must keep in memory instead of fusing its making into each user."""
    return lax.optimization_barrier(x)
