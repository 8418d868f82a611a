"""The ops of ONNX Runtime's language models: GroupQueryAttention and RotaryEmbedding."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops import attention_parts as parts
from jaxgraph.converters.ops.indexing import look_up
from jaxgraph.errors import Error
from jaxgraph.ir.dims import equal, same
from jaxgraph.ir.graph import Value


@converts("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
    c: Context,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,  # only for a quantized cache
) -> tuple[Value, ...]:
    if seqlens_k is None or total_length is None:
        raise Error("needs seqlens_k and total_sequence_length")
    is_plain = k_quant_type == v_quant_type == "NONE" and k_scale is None and v_scale is None
    c.require(is_plain, "a quantized cache is not supported")
    c.require(not sliding_window_cache, "sliding_window_cache is not supported")
    c.require(not (qk_output or c.wants(3)), "qk_output is not supported")
    c.require(local_window_size != 0, "local_window_size is 0, which leaves no key")
    c.require(bool(causal) or local_window_size < 0, "a local window needs causal=1")
    c.require((past_key is None) == (past_value is None), "needs both past keys and past values")
    q, k, v = _heads(c, query, key, value, num_heads, kv_num_heads)
    batch, _, count, size = q.shape
    is_shared = k.shape[2] == 0 and count > 0  # it reads the cache that another layer has written
    if is_shared and past_key is not None and past_value is not None:
        k, v, past_key, past_value, k_norm_weight = past_key, past_value, None, None, None
        parts.require_heads_fit(c, q, k, v)
    else:
        c.require(count == k.shape[2], f"needs a key for each query of {q.type}, not {k.type}")
    if q_norm_weight is not None:
        q = c.rms_norm(q, q_norm_weight, axes=[3], epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k = c.rms_norm(k, k_norm_weight, axes=[3], epsilon=k_norm_epsilon or qk_norm_epsilon)

    # A prompt is padded on the right, so an entry may have fewer tokens than there are queries.
    lengths = c.add(parts.per_batch(c, seqlens_k, batch), 1)
    new = count if query_seqlens is None else parts.per_batch(c, query_seqlens, batch)
    cached = c.max(c.sub(lengths, new), 0)
    queries = parts.query_positions(c, count, cached)
    total_length = c.reshaped(total_length, ())
    if do_rotary:
        if cos is None or sin is None:
            raise Error("do_rotary needs cos_cache and sin_cache")
        positions = c.reshape(queries, shape=(batch, count))
        if position_ids is not None:
            positions = _given_positions(c, position_ids, total_length, batch, count)
        # By default, the last token's position. The padding after it may lie anywhere.
        checked = seqlens_k if position_ids is None else positions
        require_in_range(c, checked, cos.shape[0], "position")
        cos, sin = (c.gather(table, positions, axis=0) for table in (cos, sin))
        q = parts.rotate(c, q, cos, sin, rotary_interleaved)
        k = k if is_shared else parts.rotate(c, k, cos, sin, rotary_interleaved)
    is_last = same(count, 1) and query_seqlens is None  # then the length hides the later keys
    if not (is_last or is_shared):
        is_padding = c.greater_equal(queries, lengths)
        k, v = (_finite_where(c, is_padding, x) for x in (k, v))

    if past_key is not None and past_value is not None:
        # The model builder names the size of a head, so an empty cache may not know it.
        past_key, past_value = (
            c.full((*x.shape[:2], 0, size), 0, x.dtype) if same(x.shape[2:], (0, 0)) else x
            for x in (past_key, past_value)
        )
        # Only a cache that grows takes its size from the data. A buffer compiles once.
        capacity = c.dim(c.max(c.max(total_length, past_key.shape[2]), count))
        for past in (past_key, past_value):  # all layers' lengths become one variable
            equal(past.shape[2] + count, capacity) or equal(past.shape[2], capacity)
        c.require(
            capacity <= past_key.shape[2] + count,
            f"the total length {capacity} is beyond {past_key.shape[2]} past and {count} new keys",
        )
        filled = c.reshape(cached, shape=[batch])
        k = c.append_to_cache(past_key, k, filled, capacity=capacity)
        v = c.append_to_cache(past_value, v, filled, capacity=capacity)
    require_in_range(c, seqlens_k, k.shape[2], "position")
    keys = parts.key_positions(c, k.shape[2])
    before = local_window_size - 1 if local_window_size > 0 else -1  # the query is in the window
    after = 0 if causal and not is_last else -1
    allowed = [c.less(keys, lengths), *parts.window(c, queries, keys, before, after)]
    bias = parts.masked(c, bias and parts.for_all_keys(c, bias, k.shape[2]), allowed, q.dtype)
    operands = k, v, bias
    if head_sink is not None or smooth_softmax == 1:
        assert bias is not None
        operands = _with_sink(c, q, k, v, bias, head_sink)
    y = c.attention(
        q, *operands, scale=scale or size**-0.5, softcap=max(softcap, 0.0), zero_masked_rows=True
    )
    return parts.merge_heads(c, y), k, v


def _heads(
    c: Context, query: Value, key: Value | None, value: Value | None, heads: int, groups: int
) -> tuple[Value, Value, Value]:
    if key is None and value is None:
        c.require(min(heads, groups) > 0, "its head counts must be positive")
        packed = parts.split_heads(c, query, heads + 2 * groups)
        q, k, v = c.split(packed, axis=1, sizes=(heads, groups, groups))
    elif key is None or value is None:
        raise Error("needs both keys and values, or neither")
    else:
        q = parts.split_heads(c, query, heads)
        k, v = (parts.split_heads(c, each, groups) for each in (key, value))
    parts.require_heads_fit(c, q, k, v)
    return q, k, v


def _finite_where(c: Context, is_padding: Value, x: Value) -> Value:
    """ONNX Runtime never reads the padding, and a mask would not hide a NaN or an Inf in it."""
    is_finite = c.less(c.abs(x), np.inf)
    return c.where(c.and_(is_padding, c.not_(is_finite)), 0, x)


def _given_positions(c: Context, ids: Value, total_length: Value, batch: int, count: int) -> Value:
    """A first prompt counts on from the first id, and ignores the others."""
    fits = ids.rank == 2 and ids.shape[0] == batch and ids.shape[1] >= count
    c.require(fits, f"needs positions for {batch} times {count} tokens, not {ids.type}")
    first = c.slice(ids, ranges=[(0, 1, 1)] * 2)
    counted = c.add(first, c.iota(size=count, dtype=ids.dtype))
    return c.where(c.equal(total_length, count), counted, parts.part(c, ids, 1, 0, count))


def _with_sink(
    c: Context, q: Value, k: Value, v: Value, bias: Value, sink: Value | None
) -> tuple[Value, Value, Value]:
    """One more key and value, of zeros, whose score is the sink: it takes weight and gives none."""
    rows = q.shape[:3]
    score = c.literal(0, q.dtype) if sink is None else c.reshape(sink, shape=(rows[1], 1, 1))
    columns = c.broadcast(bias, shape=(*rows, k.shape[2])), c.broadcast(score, shape=(*rows, 1))
    k, v = (c.concat(x, c.full((*x.shape[:2], 1, x.shape[3]), 0, x.dtype), axis=2) for x in (k, v))
    return k, v, c.concat(*columns, axis=3)


@converts("RotaryEmbedding", domain="com.microsoft")
def rotary_embedding(
    c: Context,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,  # only lets a sequence be longer than the tables
    scale: float = 1.0,
) -> Value:
    c.require(scale == 1, "a scale other than 1 is not supported")
    c.require(cos.rank == sin.rank == 2, f"the tables {cos.type} and {sin.type} must be matrices")
    c.require(num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    rotated = rotary_embedding_dim or 2 * cos.shape[1]
    c.require(rotated in range(2, 2 * cos.shape[1] + 1, 2), f"cannot rotate {rotated} elements")
    heads = x if x.rank == 4 else parts.split_heads(c, x, num_heads or x.shape[-1] // rotated)
    if positions.rank < 2:  # where every sequence starts
        steps = c.reshape(c.iota(size=heads.shape[2], dtype=np.int64), shape=(1, heads.shape[2]))
        positions = c.add(steps, c.reshaped(c.as_type(positions, np.int64), ()))
    cos, sin = (parts.part(c, look_up(c, t, positions), 2, 0, rotated // 2) for t in (cos, sin))
    y = parts.rotate(c, heads, cos, sin, interleaved)
    return y if x.rank == 4 else parts.merge_heads(c, y)
