"""ONNX Runtime's layer normalizations, fused with the sum before them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.attention_parts import part
from jaxgraph.converters.ops.indexing import look_up
from jaxgraph.converters.ops.microsoft_attention import centred
from jaxgraph.converters.ops.normalization import moments
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Value

_EPSILON = 1e-12


@converts("SkipLayerNormalization", domain="com.microsoft")
def skip_layer_normalization(
    c: Context,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[Value | None, ...]:
    total = _sum(c, [x, skip, bias], x.shape)
    axes = [c.axis(-1, x.rank)]
    y = c.layer_norm(total, gamma, beta, axes=axes, epsilon=epsilon)
    mean = inverse = None
    if c.wants(1) or c.wants(2):
        mean, variance = moments(c, total, axes, keepdims=True)
        mean, inverse = c.as_type(mean, np.float32), _inverse_root(c, variance, epsilon)
    return c.as_type(y, x.dtype), mean, inverse, c.as_type(total, x.dtype)


@converts("SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_simplified_layer_normalization(
    c: Context,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[Value | None, ...]:
    total = _sum(c, [x, skip, bias], x.shape)
    axes = [c.axis(-1, x.rank)]
    y = c.rms_norm(total, c.as_type(gamma, total.dtype), axes=axes, epsilon=epsilon)
    mean = inverse = None
    if c.wants(1) or c.wants(2):
        squares = c.reduce_mean(c.mul(total, total), axes=axes, keepdims=True)
        mean, inverse = c.full(squares.shape, 0, np.float32), _inverse_root(c, squares, epsilon)
    return c.as_type(y, x.dtype), mean, inverse, c.as_type(total, x.dtype)


@converts("EmbedLayerNormalization", domain="com.microsoft")
def embed_layer_normalization(
    c: Context,
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,  # only for shape inference
) -> tuple[Value, ...]:
    c.require(gamma is not None and beta is not None, "needs gamma and beta")
    rows = _look_up(c, (words, positions, segments), ids, position_ids, segment_ids)
    total, dtype = _sum(c, rows, rows[0].shape), rows[0].dtype
    y = c.layer_norm(total, gamma, beta, axes=[2], epsilon=epsilon)
    return c.as_type(y, dtype), _mask_index(c, ids, mask), c.as_type(total, dtype)


@converts("QEmbedLayerNormalization", domain="com.microsoft")
def quantized_embed_layer_normalization(
    c: Context, ids: Value, *inputs: Value | None, epsilon: float = _EPSILON
) -> tuple[Value, Value]:
    c.require(len(inputs) == 17, f"needs 18 inputs, not {len(inputs) + 1}")
    # Five tensors (words, positions, segments, gamma, beta), and a scale and zero point for each.
    segment_ids, tensors, mask = inputs[0], inputs[1:6], inputs[6]
    scales, zeros = inputs[7:12], inputs[12:]

    def dequantized(x: Value | None, index: int) -> Value:
        if x is None or (scale := scales[index]) is None:
            raise Error("a quantized tensor or its scale is missing")
        return c.mul(centred(c, x, zeros[index]), scale)

    rows = _look_up(c, tensors[:3], ids, None, segment_ids)
    total = _sum(c, [dequantized(each, i) for i, each in enumerate(rows)], rows[0].shape)
    gamma, beta = (dequantized(tensors[i], i) for i in (3, 4))
    return c.layer_norm(total, gamma, beta, axes=[2], epsilon=epsilon), _mask_index(c, ids, mask)


def _sum(c: Context, terms: Sequence[Value | None], shape: tuple[int, ...]) -> Value:
    """In at least float32."""
    wide = [c.as_type(x, np.float32) if x.dtype.itemsize < 4 else x for x in terms if x is not None]
    total = functools.reduce(c.add, wide)
    c.require(total.shape == shape, f"its terms do not broadcast to {list(shape)}")
    return total


def _inverse_root(c: Context, x: Value, epsilon: float) -> Value:
    return c.as_type(c.reciprocal(c.sqrt(c.add(x, epsilon))), np.float32)


def _look_up(
    c: Context,
    tables: Sequence[Value | None],
    ids: Value,
    position_ids: Value | None,
    segment_ids: Value | None,
) -> list[Value]:
    """The embeddings of the words, the positions and, if there are any, the segments."""
    words, positions, segments = tables
    if words is None or positions is None or (segments is None) != (segment_ids is None):
        raise Error("needs tables of words and positions, and one of segments for segment ids")
    c.require(ids.rank == 2, f"its ids must be [batch, sequence], not {ids.type}")
    rows = [look_up(c, words, ids)]
    if position_ids is None:
        count = ids.shape[1]
        c.require(count <= positions.shape[0], f"{positions.type} has fewer than {count} positions")
        rows.append(part(c, positions, 0, 0, count))
    else:
        rows.append(look_up(c, positions, position_ids))
    return [*rows, look_up(c, segments, segment_ids)] if segments and segment_ids else rows


def _mask_index(c: Context, ids: Value, mask: Value | None) -> Value:
    """The number of tokens in each sequence."""
    if mask is None:
        return c.full(ids.shape[:1], 0, np.int32)
    return c.reduce_sum(c.cast(c.equal(mask, 1), to=np.int32), axes=[1], keepdims=False)
