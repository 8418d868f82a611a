"""Attention and rotary embeddings of ONNX's own domains."""

from __future__ import annotations

import math

import numpy as np

from jaxgraph.converters.importing.bodies import BodyImporter, require_fit
from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops import attention_parts as parts
from jaxgraph.converters.ops.control import without_reports
from jaxgraph.converters.ops.elementwise import broadcasts_to
from jaxgraph.converters.ops.indexing import look_up
from jaxgraph.converters.reading.source import SourceGraph
from jaxgraph.converters.reading.tensors import numpy_dtype
from jaxgraph.ir.graph import Value


@converts("Attention")
def attention(
    c: Context,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Value, ...]:
    c.require(qk_matmul_output_mode in range(4), "qk_matmul_output_mode must be 0, 1, 2 or 3")
    c.require(min(left_window_size, right_window_size) >= -1, "a window size is below -1")
    c.require(lengths is None or past_key is None, "takes nonpad_kv_seqlen or a past, not both")
    if is_packed := q.rank == 3:
        q = parts.split_heads(c, q, q_num_heads)
        k, v = (parts.split_heads(c, each, kv_num_heads) for each in (k, v))
    parts.require_heads_fit(c, q, k, v)
    fits = q_num_heads in (None, q.shape[1]) and kv_num_heads in (None, k.shape[1])
    c.require(fits, f"its head counts are not those of {q.type} and {k.type}")
    k, v = parts.with_past(c, k, v, past_key, past_value)

    if lengths is not None:
        require_in_range(c, lengths, k.shape[2], "length")
    past = 0 if past_key is None else past_key.shape[2]
    reach = left_window_size, 0 if is_causal else right_window_size
    bias = _bias(c, q, k.shape[2], mask, lengths, past, reach)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    softcap = max(softcap, 0.0)
    precision = q.dtype if softmax_precision is None else numpy_dtype(softmax_precision)
    values, scores = c.as_type(v, q.dtype), []
    if c.wants(3) or precision not in (q.dtype, _wide(q)):
        steps = _score_steps(c, q, k, bias, scale, softcap, precision)
        y, scores = parts.grouped_matmul(c, steps[-1], values), [steps[qk_matmul_output_mode]]
    else:
        # With the causal mask alone, every query sees the first key.
        can_mask_row = mask is not None or lengths is not None or left_window_size >= 0
        y = c.attention(
            q, k, values, bias, scale=scale, softcap=softcap, zero_masked_rows=can_mask_row
        )
    return parts.merge_heads(c, y) if is_packed else y, k, v, *scores


def _bias(
    c: Context,
    q: Value,
    key_count: int,
    mask: Value | None,
    lengths: Value | None,
    past: int,
    reach: tuple[int, int],
) -> Value | None:
    if mask is None and lengths is None and reach == (-1, -1):
        return None
    batch, _, query_count, _ = q.shape
    keys, allowed, bias = parts.key_positions(c, key_count), [], None
    if mask is not None:
        is_boolean = mask.dtype == np.bool_
        mask = mask if is_boolean else c.as_type(mask, q.dtype)
        if mask.rank and (missing := key_count - mask.shape[-1]) > 0:
            filler = c.full((*mask.shape[:-1], missing), 0 if is_boolean else -np.inf, mask.dtype)
            mask = c.concat(mask, filler, axis=mask.rank - 1)
        scores = (*q.shape[:3], key_count)
        fits = broadcasts_to(mask, scores)
        c.require(fits, f"the mask {mask.type} does not broadcast to {list(scores)}")
        allowed, bias = ([mask], None) if is_boolean else ([], mask)
    first: Value | int = past
    if lengths is not None:
        lengths = parts.per_batch(c, lengths, batch)
        allowed.append(c.less(keys, lengths))
        first = c.sub(lengths, query_count)
    allowed += parts.window(c, parts.query_positions(c, query_count, first), keys, *reach)
    return parts.masked(c, bias, allowed, q.dtype)


def _score_steps(
    c: Context,
    q: Value,
    k: Value,
    bias: Value | None,
    scale: float,
    softcap: float,
    precision: np.dtype,
) -> list[Value]:
    """The scores when scaled, when capped, when biased, and after the softmax."""
    root = math.sqrt(abs(scale))  # half on each side, so that a narrow product does not overflow
    scaled = parts.query_key_products(c, c.mul(q, math.copysign(root, scale)), c.mul(k, root))
    capped = c.mul(c.tanh(c.div(scaled, softcap)), softcap) if softcap else scaled
    biased = capped if bias is None else c.add(capped, bias)
    weights = c.as_type(c.softmax(c.as_type(biased, precision), axes=[3]), q.dtype)
    if bias is not None:
        highest = c.reduce_max(bias, axes=range(bias.rank)[-1:], keepdims=True)
        weights = c.where(c.equal(highest, -np.inf), 0, weights)
    return [scaled, capped, biased, weights]


def _wide(x: Value) -> np.dtype:
    return np.dtype(np.float64 if x.dtype == np.float64 else np.float32)


@converts("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    c: Context,
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    softmax_precision: int | None = None,
    score_mod: SourceGraph | None = None,
    prob_mod: SourceGraph | None = None,
) -> Value:
    parts.require_heads_fit(c, q, k, v)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    precision = _wide(q) if softmax_precision is None else numpy_dtype(softmax_precision)
    if score_mod is None and prob_mod is None and precision == _wide(q) and q.type.is_float:
        return c.attention(q, k, v, scale=scale, softcap=0.0, zero_masked_rows=False)
    queries, keys, values = (c.as_type(each, precision) for each in (q, k, v))
    scores = _modified(c, c.mul(parts.query_key_products(c, queries, keys), scale), score_mod)
    weights = _modified(c, c.softmax(scores, axes=[3]), prob_mod)
    return c.as_type(parts.grouped_matmul(c, weights, values), q.dtype)


def _modified(c: Context, x: Value, modifier: SourceGraph | None) -> Value:
    if modifier is None:
        return x
    require_fit(c, modifier, 1)
    importer = BodyImporter(c, modifier)
    results = importer.call([importer.graph.add_input(x.type)])
    c.require([each.type for each in results] == [x.type], f"a modifier must return one {x.type}")
    if report := importer.report(results):
        results.append(report.value)
    captures = list(importer.captured)
    body = importer.close(results, captures)
    attrs, types = {"captures": len(captures)}, [each.type for each in results]
    node = c.node("call", [x, *captures], attrs, types, bodies=[body])
    return without_reports(c, node.outputs, [report], 1)[0]


@converts("RotaryEmbedding")
def rotary_embedding(
    c: Context,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.rank == 4 else parts.split_heads(c, x, num_heads)
    rotated = rotary_embedding_dim or heads.shape[3]
    c.require(2 * cos.shape[-1] == rotated, f"{cos.type} does not rotate {rotated} elements")
    if positions is not None:
        cos, sin = (look_up(c, table, positions) for table in (cos, sin))
    y = parts.rotate(c, heads, cos, sin, interleaved)
    return y if x.rank == 4 else parts.merge_heads(c, y)
