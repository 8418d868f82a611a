"""Exporters of attention and rotary embeddings: ONNX's own ops where they mean the same."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.export.layers import swapped
from jaxgraph.converters.export.registry import FUSED_OPSET, Emitter, exports
from jaxgraph.ir.graph import Value
from jaxgraph.ops.attention import factor_for_queries


def _has_fused_op(e: Emitter, x: Value) -> bool:
    return e.opset >= FUSED_OPSET and x.dtype in (np.float32, np.float16) and x.type.size > 0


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
    masks_alike = bias is None or (zero_masked_rows and bias.dtype == q.dtype)
    masks_alike &= visible is None and not zero_nan_rows
    if _has_fused_op(e, q) and masks_alike and scale > 0 and softcap >= 0 and k.type.size:
        mask = bias and e.expanded(bias, (*bias.shape[:-2], q.shape[2], k.shape[2]))
        cap = float(softcap) or None
        return e.onnx("Attention", q, k, v, mask, scale=float(scale), softcap=cap)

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


@exports("rotary")
def rotary(e: Emitter, x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    *leading, size = x.shape
    pairs, last = cos.shape[-1], x.rank - 1
    is_same_for_heads = cos.shape == sin.shape and cos.shape[-3:-2] in ((), (1,))
    if _has_fused_op(e, x) and x.rank == 4 and is_same_for_heads and pairs and size % 2 == 0:
        batch, _, length = leading
        shape = (*(cos.shape[:-3] or (1,)), *(cos.shape[-2:-1] or (1,)), pairs)
        tables = (e.expanded(e.reshaped(v, shape), (batch, length, pairs)) for v in (cos, sin))
        return e.onnx(
            "RotaryEmbedding",
            x,
            *tables,
            interleaved=int(interleaved),
            rotary_embedding_dim=2 * pairs,
        )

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
