"""Exporters of attention and rotary embeddings: ONNX's own ops where they mean the same."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgraph.converters.export.layers import swapped
from jaxgraph.converters.export.masks import hides_with_infinity
from jaxgraph.converters.export.registry import FUSED_OPSET, Emitter, exports
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.attention import factor_for_queries

_HEADS_SWAP = (0, 2, 1, 3)


def _has_fused_op(e: Emitter, x: Value) -> bool:
    return e.opset >= FUSED_OPSET and x.dtype in (np.float32, np.float16) and bool(x.type.size)


def heads_merged(e: Emitter, x: Value) -> Value:
    """[batch, heads, length, size] -> [batch, length, heads * size]."""
    batch, heads, length, size = x.shape
    return e.reshape(e.transpose(x, perm=_HEADS_SWAP), shape=(batch, length, heads * size))


def heads_split(e: Emitter, x: Value, heads: int) -> Value:
    batch, length, width = x.shape
    split = e.reshape(x, shape=(batch, length, heads, width // heads))
    return e.transpose(split, perm=_HEADS_SWAP)


def merged_type(x: Value) -> TensorType:
    batch, heads, length, size = x.shape
    return TensorType(x.dtype, (batch, length, heads * size))


def before_split(x: Value) -> Value | None:
    """The [batch, length, heads * size] that these heads were cut from."""
    if (swap := x.producer) is None or swap.op != "transpose" or swap.attrs["perm"] != _HEADS_SWAP:
        return None
    split = swap.inputs[0].producer
    is_split = (
        split is not None and split.op == "reshape" and split.inputs[0].type == merged_type(x)
    )
    return split.inputs[0] if split and is_split else None


def full_mask(e: Emitter, bias: Value, queries: int, keys: int) -> Value:
    """With four axes. A fused op broadcasts only the batch and the heads."""
    bias = e.reshaped(bias, (1,) * (4 - bias.rank) + bias.shape)
    return e.expanded(bias, (*bias.shape[:2], queries, keys))


def is_said_by_bias(e: Emitter, q: Value, visible: Value | None) -> bool:
    """Whether adding the bias is as good as overwriting the scores that are not `visible`.

    The bias is -1e30 or less there, which absorbs any ordinary score. A float16 score may well
    overflow, and a compiled program's export also keeps a hidden NaN out of the result.
    """
    return visible is None or (q.dtype == np.float32 and e.graph._dimensions is not None)


def without_nans(e: Emitter, y: Value) -> Value:
    """The guard of a softmax, moved to the result, in which a row of NaNs is a row of NaNs."""
    return e.where(e.is_nan(y), 0, y)


@exports("attention")
def attention(
    e: Emitter,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    visible: Value | None = None,
    *,
    scale: float,
    softcap: float = 0.0,
    zero_masked_rows: bool = False,
    zero_nan_rows: bool = False,
    query_scale: float = 1.0,
) -> Value:
    if (early := factor_for_queries(query_scale, q.dtype)) != 1:
        q, scale = e.mul(q, early), scale / early
    # ONNX's op turns a row that is all masked into zeros, which a plain softmax does not.
    masks_alike = bias is None or zero_masked_rows
    if e.graph._dimensions is None:  # a compiled program's export keeps every NaN too
        masks_alike &= not zero_nan_rows
    else:
        masks_alike |= bias is not None and hides_with_infinity(bias)
    masks_alike &= is_said_by_bias(e, q, visible) and (bias is None or bias.dtype == q.dtype)
    # ONNX Runtime refuses an empty operand.
    is_filled = all(map(e.is_positive, (*q.shape, *k.shape)))
    if _has_fused_op(e, q) and masks_alike and is_filled and scale > 0 and softcap >= 0:
        mask = bias and full_mask(e, bias, q.shape[2], k.shape[2])
        attrs: dict[str, Any] = {"scale": float(scale), "softcap": float(softcap) or None}
        y = e.onnx("Attention", q, k, v, mask, **attrs)
        return without_nans(e, y) if zero_nan_rows else y

    scores = _grouped_matmul(e, e.widened(q), e.widened(swapped(e, k)))
    scores = scores if scale == 1 else e.mul(scores, scale)
    if softcap:
        scores = e.mul(e.tanh(e.div(scores, softcap)), softcap)
    if visible:
        scores = e.where(visible, scores, 0)
    bias = bias and e.as_type(bias, scores.dtype)
    weights = e.softmax(e.add(scores, bias) if bias else scores, axes=[3])
    if zero_nan_rows:
        weights = e.where(e.is_nan(weights), 0, weights)
    y = _grouped_matmul(e, e.as_type(weights, v.dtype), v)
    if bias and zero_masked_rows:
        highest = e.reduce_max(bias, axes=range(bias.rank)[-1:], keepdims=True)
        y = e.where(e.equal(highest, -np.inf), 0, y)
    return y


def _grouped_matmul(e: Emitter, a: Value, b: Value) -> Value:
    """Adjacent heads of `a` share one of `b`."""
    batch, heads, rows, size = a.shape
    stacked = e.reshaped(a, (batch, b.shape[1], heads // b.shape[1] * rows, size))
    return e.reshaped(e.matmul(stacked, b), (batch, heads, rows, b.shape[3]))


def rotary_tables(e: Emitter, x: Value, cos: Value, sin: Value) -> list[Value] | None:
    """Both as [batch, length, pairs], if all heads share them."""
    is_same_for_heads = cos.shape == sin.shape and cos.shape[-3:-2] in ((), (1,))
    if not (x.rank == 4 and is_same_for_heads and cos.shape[-1] and x.shape[-1] % 2 == 0):
        return None
    batch, _, length, _ = x.shape
    shape = (*(cos.shape[:-3] or (1,)), *(cos.shape[-2:-1] or (1,)), cos.shape[-1])
    return [e.expanded(e.reshaped(v, shape), (batch, length, shape[-1])) for v in (cos, sin)]


@exports("rotary")
def rotary(e: Emitter, x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    *leading, size = x.shape
    pairs, last = cos.shape[-1], x.rank - 1
    if _has_fused_op(e, x) and (tables := rotary_tables(e, x, cos, sin)):
        attrs: dict[str, Any] = {"interleaved": int(interleaved), "rotary_embedding_dim": 2 * pairs}
        return e.onnx("RotaryEmbedding", x, *tables, result=x.type, **attrs)

    def part(start: int, stop: int, step: int = 1) -> Value:
        return e.slice(x, ranges=[*((0, dim, 1) for dim in leading), (start, stop, step)])

    if interleaved:
        a, b = part(0, 2 * pairs, 2), part(1, 2 * pairs, 2)
    else:
        a, b = part(0, pairs), part(pairs, 2 * pairs)
    a, b, cos, sin = map(e.widened, (a, b, cos, sin))
    halves = e.sub(e.mul(a, cos), e.mul(b, sin)), e.add(e.mul(a, sin), e.mul(b, cos))
    if interleaved:
        y = e.concat(*(e.reshape(half, shape=(*half.shape, 1)) for half in halves), axis=x.rank)
    else:
        y = e.concat(*halves, axis=last)
    y = e.as_type(e.reshaped(y, (*leading, 2 * pairs)), x.dtype)
    return y if 2 * pairs == size else e.concat(y, part(2 * pairs, size), axis=last)
