"""Ops that move elements without reading them."""

from __future__ import annotations

import itertools
import math

import numpy as np
from jax import lax

from jaxgraph.ir.dims import equal, same
from jaxgraph.ops.axes import Axes, Shape, aligned, along, makes, resizes
from jaxgraph.ops.elementwise import require_one_type
from jaxgraph.ops.registry import Array, Namespace, op, portable_op


def _reshape_axes(x: Shape, *, shape: Shape) -> Axes:
    equal(math.prod(x), math.prod(shape))  # as a guard: the op has checked only the sizes at hand
    return makes(x, shape=shape)


@portable_op(axes=_reshape_axes, selects=True, is_view=True)
def reshape(xp: Namespace, x: Array, *, shape: tuple[int, ...]) -> Array:
    return xp.reshape(x, shape)


@portable_op(axes=lambda x, perm: Axes([range(len(x))], [perm]), selects=True, is_view=True)
def transpose(xp: Namespace, x: Array, *, perm: tuple[int, ...]) -> Array:
    return xp.transpose(x, perm)


@portable_op(
    axes=lambda x, shape: aligned(x, shape)._replace(sizes=dict(enumerate(shape))), is_view=True
)
def broadcast(xp: Namespace, x: Array, *, shape: tuple[int, ...]) -> Array:
    return xp.broadcast_to(x, shape)


def _concat_axes(*parts: Shape, axis: int) -> Axes:
    axes = resizes(parts[0], {axis: sum(part[axis] for part in parts)})
    labels = [
        [("part", n) if i == axis else i for i in axes.operands[0]] for n in range(len(parts))
    ]
    return axes._replace(operands=labels, coupled=dict.fromkeys(each[axis] for each in labels))


@portable_op(axes=_concat_axes, selects=True, any_layout=True)
def concat(xp: Namespace, *parts: Array, axis: int) -> Array:
    require_one_type(*parts)
    return xp.concatenate(parts, axis)


def _split_axes(x: Shape, *, axis: int, sizes: Shape) -> Axes:
    parts = {("part", n): size for n, size in enumerate(sizes)}
    results = [[part if i == axis else i for i in range(len(x))] for part in parts]
    return Axes([range(len(x))], results, {axis: None}, parts)


@portable_op(axes=_split_axes, selects=True, any_layout=True)
def split(xp: Namespace, x: Array, *, axis: int, sizes: tuple[int, ...]) -> list[Array]:
    return list(xp.split(x, list(itertools.accumulate(sizes[:-1])), axis))


def _slice_axes(x: Shape, *, ranges: tuple[Shape, ...]) -> Axes:
    if any(stop > size for (_, stop, _), size in zip(ranges, x, strict=True)):
        raise ValueError("a slice passes the end of its axis")
    cut = ((i, each) for i, each in enumerate(ranges) if not same(each, (0, x[i], 1)))
    return resizes(x, {i: -((start - stop) // step) for i, (start, stop, step) in cut})


@portable_op(axes=_slice_axes, selects=True, any_layout=True)
def slice_(xp: Namespace, x: Array, *, ranges: tuple[tuple[int, int, int], ...]) -> Array:
    """One (start, stop, step) an axis, within bounds and with a positive step."""
    if xp is np:
        return x[tuple(slice(*bounds) for bounds in ranges)]
    return lax.slice(x, *(tuple(bounds[i] for bounds in ranges) for i in range(3)))


@portable_op(axes=along(), involution=True, any_layout=True)
def flip(xp: Namespace, x: Array, *, axes: tuple[int, ...]) -> Array:
    return xp.flip(x, axes)


@portable_op(axes=lambda size, dtype: makes(shape=(size,)))
def iota(xp: Namespace, *, size: int, dtype: np.dtype) -> Array:
    return xp.arange(size, dtype=dtype)


@portable_op(
    axes=lambda x, repeats: resizes(
        x, {i: x[i] * n for i, n in enumerate(repeats) if not same(n, 1)}
    )
)
def tile(xp: Namespace, x: Array, *, repeats: tuple[int, ...]) -> Array:
    return xp.tile(x, repeats)


@portable_op(axes=lambda x, axis, count: resizes(x, {axis: x[axis] * count}), any_layout=True)
def repeat(xp: Namespace, x: Array, *, axis: int, count: int) -> Array:
    """Each element `count` times in a row."""
    return xp.repeat(x, count, axis)


@op(axes=aligned)
def stored(x: Array) -> Array:
    """`x`, which XLA must keep in memory instead of fusing its making into each user."""
    return lax.optimization_barrier(x)


def _pad_axes(x: Shape, *_: Shape, pads: tuple[Shape, ...], mode: str) -> Axes:
    return resizes(
        x, {i: x[i] + sum(amounts) for i, amounts in enumerate(pads) if not same(amounts, (0, 0))}
    )


@portable_op(axes=_pad_axes, any_layout=True)
def pad(
    xp: Namespace,
    x: Array,
    fill: Array | None = None,
    *,
    pads: tuple[tuple[int, int], ...],
    mode: str,
) -> Array:
    """One (before, after) an axis. The modes are NumPy's constant, edge, reflect and wrap.

    It only adds elements: cropping is a `slice`. `fill` is a scalar, for the constant mode only,
    and zero if absent.
    """
    if any(amount < 0 for amounts in pads for amount in amounts):
        raise ValueError("a pad is negative")
    if mode != "constant":
        return xp.pad(x, pads, mode)
    fill = np.zeros((), x.dtype) if fill is None else fill
    require_one_type(x, fill)
    if xp is np:
        return np.pad(x, pads, constant_values=fill)
    return lax.pad(x, fill, [(before, after, 0) for before, after in pads])
