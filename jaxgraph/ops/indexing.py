"""Reads and writes at computed positions. A negative index counts from the end.

A compiled program cannot raise, so an index out of range reads NaN (for integers, an extreme
value) rather than a plausible neighbour, and writes nothing. The importer adds the checks that
`run` raises by.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.types import is_integer
from jaxgraph.ops.axes import Axes, Shape
from jaxgraph.ops.elementwise import div, require_one_type, widen
from jaxgraph.ops.registry import Array, Namespace, onnx_semantics, op, portable_op

Key = tuple[Array, ...]  # one array of indices for each leading axis

# reduction -> the method of JAX's `x.at[key]`, and NumPy's function
_COMBINERS = {
    "add": ("add", np.add),
    "max": ("max", np.maximum),
    "min": ("min", np.minimum),
    "mul": ("multiply", np.multiply),
}
SCATTER_REDUCTIONS = ("none", "mean", *_COMBINERS)


def saturated(indices: Array, extent: int) -> Array:
    """Indices that stay out of range when JAX narrows them to 32 bits, before it checks them."""
    if indices.dtype.itemsize < 8 or isinstance(indices, np.ndarray | np.generic):
        return indices
    return jnp.clip(indices, -extent - 1 if indices.dtype.kind == "i" else 0, extent)


def _gather_axes(x: Shape, indices: Shape, *, axis: int) -> Axes:
    own = [("index", i) for i in range(len(indices))]
    return Axes(
        [range(len(x)), own], [[*range(axis), *own, *range(axis + 1, len(x))]], {axis: None}
    )


@portable_op(axes=_gather_axes)
def gather(xp: Namespace, x: Array, indices: Array, *, axis: int) -> Array:
    return xp.take(x, saturated(indices, x.shape[axis]), axis)


def _gather_nd_axes(x: Shape, indices: Shape, *_: Shape, batch_dims: int = 0) -> Axes:
    end = batch_dims + indices[-1]
    own = [*range(batch_dims), *(("index", i) for i in range(batch_dims, len(indices) - 1))]
    result = [*own, *range(end, len(x))]
    return Axes([range(len(x)), own], [result], dict.fromkeys(range(batch_dims, end)))


@portable_op(axes=_gather_nd_axes)
def gather_nd(xp: Namespace, x: Array, indices: Array, *, batch_dims: int) -> Array:
    batch_shape, positions = indices.shape[:batch_dims], indices.shape[:-1]
    rows = x.reshape(math.prod(x.shape[:batch_dims]), *x.shape[batch_dims:])
    row = xp.arange(rows.shape[0]).reshape(batch_shape + (1,) * (len(positions) - batch_dims))
    columns = tuple(indices[..., i] for i in range(indices.shape[-1]))
    key = (row, *columns) if batch_dims else columns
    source = rows if batch_dims else x
    return _read(xp, source, key)


def _gather_elements_axes(x: Shape, indices: Shape, *, axis: int) -> Axes:
    own = ["index" if i == axis else i for i in range(len(x))]
    return Axes([range(len(x)), own], [own], {axis: None})


@portable_op(axes=_gather_elements_axes)
def gather_elements(xp: Namespace, x: Array, indices: Array, *, axis: int) -> Array:
    """On the other axes, `indices` broadcasts against `x`."""
    return xp.take_along_axis(x, saturated(indices, x.shape[axis]), axis)


def _scatter_elements_axes(x: Shape, *_: Shape, **attrs: Any) -> Axes:
    data, own = range(len(x)), [("index", i) for i in range(len(x))]
    return Axes([data, own, own], [data], dict.fromkeys([*data, *own]))


@portable_op(axes=_scatter_elements_axes)
def scatter_elements(
    xp: Namespace, x: Array, indices: Array, updates: Array, *, axis: int, reduction: str
) -> Array:
    key = list(xp.indices(indices.shape, indices.dtype, sparse=True))
    key[axis] = indices
    return _scatter(xp, x, tuple(key), updates, reduction)


def _scatter_nd_axes(x: Shape, indices: Shape, *_: Shape, **attrs: Any) -> Axes:
    (data, own), (updates,), coupled, _sizes = _gather_nd_axes(x, indices)
    return Axes([data, own, updates], [data], {**coupled, **dict.fromkeys(own)})


@portable_op(axes=_scatter_nd_axes)
def scatter_nd(xp: Namespace, x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    key = tuple(indices[..., i] for i in range(indices.shape[-1]))
    return _scatter(xp, x, key, updates, reduction)


@op()
def scatter_slices(x: Array, indices: Array, updates: Array, *, axis: int) -> Array:
    """Overwrites whole slices along `axis`. `indices` has a row for each entry of axis 0."""
    require_one_type(x, updates)

    def write(sample: Array, positions: Array, slices: Array) -> Array:
        return sample.at[(slice(None),) * (axis - 1) + (positions,)].set(slices, mode="drop")

    return jax.vmap(write)(x, saturated(indices, x.shape[axis]), updates)


def _read(xp: Namespace, x: Array, key: Key) -> Array:
    key = tuple(map(saturated, key, x.shape))
    return x[key] if xp is np else jnp.asarray(x).at[key].get(mode="fill")


def _scatter(xp: Namespace, x: Array, key: Key, updates: Array, reduction: str) -> Array:
    require_one_type(x, updates)
    if not updates.size:
        return x
    key = tuple(map(saturated, key, x.shape))
    if reduction == "mean":
        return _scatter_mean(xp, x, key, updates).astype(x.dtype)
    if x.dtype == np.bool_:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if reduction in ("add", "mul"):
        return _write(xp, widen(x), key, widen(updates), reduction).astype(x.dtype)
    return _write(xp, x, key, updates, reduction)


def _scatter_mean(xp: Namespace, x: Array, key: Key, updates: Array) -> Array:
    """The original element counts as one of the values. Integers round down."""
    wide = np.dtype(f"{x.dtype.kind}8") if is_integer(x.dtype) else widen(x).dtype
    x, updates = x.astype(wide), updates.astype(wide)
    counts = _write(xp, xp.ones_like(x), key, xp.ones_like(updates), "add")
    if not is_integer(wide):
        return div(xp, _write(xp, x, key, updates, "add"), counts)
    # Quotients and remainders are summed apart, because the plain sum could overflow.
    parts = zip(xp.divmod(x, counts), xp.divmod(updates, _read(xp, counts, key)), strict=True)
    quotients, remainders = (_write(xp, old, key, new, "add") for old, new in parts)
    return quotients + remainders // counts


def _write(xp: Namespace, x: Array, key: Key, updates: Array, reduction: str) -> Array:
    if xp is not np and reduction == "mul":
        return _multiply_at(x, key, updates)
    if xp is not np:
        method = "set" if reduction == "none" else _COMBINERS[reduction][0]
        return getattr(x.at[key], method)(updates, mode="drop")
    y = x.copy()
    if reduction == "none":
        y[key] = updates
    else:
        _COMBINERS[reduction][1].at(y, key, updates)
    return y


@jax.custom_jvp
def _multiply_at(x: Array, key: Key, factors: Array) -> Array:
    """JAX differentiates this only where no index repeats."""
    return x.at[key].multiply(factors, mode="drop")


@_multiply_at.defjvp
@onnx_semantics()  # it may run after our trace has ended
def _multiply_at_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Array:
    (x, key, factors), (x_tangent, _, factors_tangent) = primals, tangents
    is_zero = (factors == 0).astype(x.dtype)
    zeros = _write(jnp, jnp.zeros_like(x), key, is_zero, "add")
    nonzero = factors + is_zero
    # For each factor, the product of all else that meets at its place.
    others = _read(jnp, _multiply_at(x, key, nonzero), key) / nonzero
    others = jnp.where(_read(jnp, zeros, key) == is_zero, others, 0)
    tangent = x_tangent * _multiply_at(jnp.ones_like(x), key, factors)
    return _multiply_at(x, key, factors), _write(jnp, tangent, key, others * factors_tangent, "add")
