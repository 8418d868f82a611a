"""Attention and its companions, whole, so that rules and library calls can recognize them."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ir.dims import same
from jaxgraph.ops.activation import softmax
from jaxgraph.ops.axes import Axes, Shape, aligned, zero
from jaxgraph.ops.elementwise import div, require_one_type, widen
from jaxgraph.ops.registry import Array, Namespace, op, portable_op
from jaxgraph.ops.sizes import write_at


def _attention_axes(q: Shape, k: Shape, v: Shape, *masks: Shape, **_: Any) -> Axes:
    heads = "h" if same(q[1], k[1]) else None  # grouped heads have two sizes
    rows, keys = ["b", heads, "q"], ["b", heads, "k"]
    biases = ([*rows, "k"][4 - len(mask) :] for mask in masks)
    labels = [[*rows, "d"], [*keys, "d"], [*keys, "e"], *biases]
    return Axes(labels, [[*rows, "e"]], {"k": None, "d": zero})


@op(axes=_attention_axes, product=True, factors=slice(3))
def attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    visible: Array | None = None,
    *,
    scale: float,
    softcap: float = 0.0,
    zero_masked_rows: bool = False,
    zero_nan_rows: bool = False,
    query_scale: float = 1.0,
    float32_result: bool = False,
    stores_scores: bool = False,
) -> Array:
    """softmax(cap(q kᵀ * scale) + bias) v, with the scores in at least float32.

    q is [batch, heads, queries, size], and k and v are [batch, groups, keys, size]: adjacent heads
    share a group. `bias`, of any float type, broadcasts to [batch, heads, queries, keys]. A softcap
    of 0 is none. A row of `bias` that is all -inf gives NaN, or with `zero_masked_rows` zeros.
    Where `visible`, which broadcasts too, is false, a score counts as 0 before the bias is added.
    `zero_nan_rows` makes zeros of the softmax's NaNs, whatever their cause. `query_scale` is the
    part of `scale` that the model applies before the product, which could otherwise overflow.
    """
    require_one_type(q, k, v)
    batch, heads, queries, size = q.shape
    _, groups, keys, _ = k.shape
    # The heads of a group become rows of one matrix, so that k and v are never repeated.
    rows = (batch, groups, heads // groups * queries)
    wide = jnp.promote_types(q.dtype, jnp.float32)
    if (early := factor_for_queries(query_scale, q.dtype)) != 1:
        q, scale = q * early, scale / early
    scores = jnp.einsum("bgqd,bgkd->bgqk", q.reshape(*rows, size), k, preferred_element_type=wide)
    if stores_scores:
        scores = lax.optimization_barrier(scores)
    scores = scores.reshape(batch, heads, queries, keys) * scale
    if softcap:
        scores = jnp.tanh(div(jnp, scores, softcap)) * softcap
    if visible is not None:
        # `jnp.where` would cast its 0, and that cast, equal in all layers, gets all their names.
        scores = lax.select(jnp.broadcast_to(visible, scores.shape), scores, jnp.zeros_like(scores))
    masked = None
    if bias is not None:
        if zero_masked_rows:
            masked = jnp.isneginf(jnp.atleast_1d(bias)).all(-1, keepdims=True)
            bias = jnp.where(masked, 0, bias)  # a NaN here would reach the gradient
        scores += jnp.broadcast_to(bias.astype(wide), scores.shape)
    weights = softmax(scores, axes=(3,)).astype(v.dtype).reshape(*rows, keys)
    if zero_nan_rows:
        weights = lax.select(jnp.isnan(weights), jnp.zeros_like(weights), weights)
    result = wide if float32_result else None
    y = jnp.einsum("bgqk,bgkd->bgqd", weights, v, preferred_element_type=result)
    y = y.reshape(batch, heads, queries, v.shape[3])
    return y if masked is None else jnp.where(masked, 0, y)


@op()
def zero_nan_rows(y: Array, v: Array) -> Array:
    """What `attention` gives with `zero_nan_rows`, from what it gives without, and its values.

    A row of the softmax is NaN whole or not at all. Zeros times a value that is not finite are NaN.
    """
    zeros = (lax.stop_gradient(v).astype(y.dtype) * 0).sum(2, keepdims=True)
    zeros = zeros.repeat(y.shape[1] // v.shape[1], 1)
    return lax.select(jnp.isnan(y), jnp.broadcast_to(zeros, y.shape), y)


def factor_for_queries(query_scale: float, dtype: np.dtype) -> float:
    """What keeps q kᵀ in range. Float16's always is, and a power of two does not round bfloat16."""
    if dtype == np.float16:
        return 1.0
    return 2.0 ** math.floor(math.log2(query_scale)) if dtype.itemsize == 2 else query_scale


@portable_op(axes=lambda *shapes, interleaved: aligned(*(each[:-1] for each in shapes)))
def rotary(xp: Namespace, x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    """Rotates one pair of x's last axis for each angle, and leaves any further elements alone.

    A pair is two neighbours if `interleaved`, else one element from each half of the rotated part.
    """
    require_one_type(x, cos, sin)
    pairs = cos.shape[-1]
    turned, rest = widen(x[..., : 2 * pairs]), x[..., 2 * pairs :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else xp.split(turned, 2, -1)
    cos, sin = widen(cos), widen(sin)
    y = xp.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return xp.concatenate([y.reshape(turned.shape).astype(x.dtype), rest], -1)


def _cache_axes(*_: Shape, capacity: int, **attrs: Any) -> Axes:
    return Axes(["bhpd", "bhnd", "b"], ["bhtd"], dict.fromkeys("pn"), {"t": capacity})


@op(axes=_cache_axes)
def append_to_cache(cache: Array, new: Array, lengths: Array, *, capacity: int) -> Array:
    """For each batch entry: the first `lengths` rows of `cache`, then `new`, then zeros.

    Both are [batch, heads, rows, size], and the result has `capacity` rows.
    """
    cache = jnp.pad(cache, ((0, 0), (0, 0), (0, capacity - cache.shape[2]), (0, 0)))
    cache = jnp.where(jnp.arange(capacity)[:, None] < lengths[:, None, None, None], cache, 0)
    return write_at(cache, new, lengths, axis=2)


@op()
def append_in_place(cache: Array, new: Array, lengths: Array, *, axis: int) -> Array:
    """`append_to_cache` for a held cache, which its holder keeps zeros from the `lengths` on."""
    return write_at(cache, new, lengths, axis=axis)


@op()
def as_held(x: Array, *, perm: tuple[int, ...], to: np.dtype) -> Array:
    """A cache between ONNX's form and the one in which it is held. A step leaves it in that."""
    return x.astype(to).transpose(perm)


@op()
def cudnn_attention(
    q: Array, k: Array, v: Array, *masks: Array, scale: float, is_causal: bool = False
) -> Array:
    """`attention` for half operands. With `is_causal`, query i sees no key after the i-th.

    `masks` has a bias, or lengths, or both in that order. The bias has the operands' type, four
    axes, and a row for each query. The lengths are each example's number of keys, as int32.
    """
    bias = next((x for x in masks if x.ndim == 4), None)
    lengths = next((x for x in masks if x.ndim == 1), None)
    y = jax.nn.dot_product_attention(
        q.swapaxes(1, 2),
        k.swapaxes(1, 2),
        v.swapaxes(1, 2),
        bias,
        scale=scale,
        is_causal=is_causal,
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    )
    return y.swapaxes(1, 2)
