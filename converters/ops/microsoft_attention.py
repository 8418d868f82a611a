"""ONNX Runtime's multi-head attention ops. ONNX has no schemas for them: the defaults are here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops import attention_parts as parts
from jaxgraph.ir.graph import Value

_FILTER_VALUE = -10000.0
_LOWEST = np.finfo(np.float32).min


@converts("Attention", domain="com.microsoft")
def attention(
    c: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,  # only for a shared buffer
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER_VALUE,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,  # only for do_rotary
) -> tuple[Value, ...]:
    c.refuse(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    c.require(x.rank == 3 and weights.rank == 2, f"cannot project {x.type} by {weights.type}")
    q, k, v = _unpack(c, _biased(c, c.matmul(x, weights), bias), num_heads, qkv_hidden_sizes)
    k, v = _with_stacked_past(c, k, v, past)
    total_bias = _bias(c, q, k, attention_bias, mask, mask_filter_value, unidirectional)
    return _attend(c, q, k, v, total_bias, scale), *_stacked_present(c, k, v)


@converts("QAttention", domain="com.microsoft")
def quantized_attention(
    c: Context,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER_VALUE,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> tuple[Value, ...]:
    c.refuse(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    c.require(x.rank == 3 and weights.rank == 2, f"cannot project {x.type} by {weights.type}")
    product = c.matmul(centred(c, x, x_zero), centred(c, weights, weight_zero))
    factor = c.mul(c.as_type(x_scale, np.float32), c.as_type(weight_scale, np.float32))
    projected = c.add(c.as_type(c.mul(product, factor), bias.dtype), bias)
    q, k, v = _unpack(c, projected, num_heads, ())
    k, v = _with_stacked_past(c, k, v, past)
    total_bias = _bias(c, q, k, None, mask, mask_filter_value, unidirectional)
    return _attend(c, q, k, v, total_bias, scale), *_stacked_present(c, k, v)


def centred(c: Context, x: Value, zero: Value | None) -> Value:
    """Quantized integers less their zero point, in float32."""
    x = c.cast(x, to=np.float32)
    return x if zero is None else c.sub(x, c.cast(zero, to=np.float32))


@converts("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(
    c: Context,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER_VALUE,
) -> tuple[Value, ...]:
    if key is None:
        q, k, v = _unstack_heads(c, query, 3)
    else:
        q = parts.split_heads(c, query, num_heads)
        pair = _unstack_heads(c, key, 2) if value is None else [key, value]
        k, v = (x if x.rank == 4 else parts.split_heads(c, x, num_heads) for x in pair)
    parts.require_heads_fit(c, q, k, v)
    c.require(q.shape[1] == k.shape[1] == num_heads, f"its inputs do not have {num_heads} heads")
    if bias is not None:
        sizes = [num_heads * each.shape[3] for each in (q, k, v)]
        biases = _unpack(c, c.reshape(bias, shape=(1, 1, bias.type.size)), num_heads, sizes)
        q = c.add(q, biases[0])
        if key is None or key.rank != 4:  # else they are a cache, and have their bias already
            k, v = c.add(k, biases[1]), c.add(v, biases[2])
    # ONNX Runtime has no one way to align such a mask: its CPU kernel frees the last query only.
    is_aligned = not unidirectional or q.shape[2] in (1, k.shape[2])
    c.require(is_aligned, "unidirectional needs as many new keys as queries, or a single query")
    if past_sequence_length is not None and past_key is not None and past_value is not None:
        c.require(not c.wants(3), "the scores are not supported with past_sequence_length")
        filled = parts.per_batch(c, past_sequence_length, 1)
        room = past_key.shape[2] - k.shape[2] + 1
        require_in_range(c, past_sequence_length, room, "position")
        total_bias = _buffer_bias(
            c,
            q,
            k,
            past_key.shape[2],
            filled,
            attention_bias,
            mask,
            mask_filter_value,
            unidirectional,
        )
        lengths = c.broadcast(c.reshape(filled, shape=[1]), shape=q.shape[:1])
        pairs = (past_key, k), (past_value, v)
        k, v = (c.append_to_cache(*x, lengths, capacity=past_key.shape[2]) for x in pairs)
        keys, values = (_of_beams(c, x, cache_indirection, filled) for x in (k, v))
        return _attend(c, q, keys, values, total_bias, scale), k, v
    # Without a past, as in cross attention, ONNX Runtime ignores the length and the beams.
    c.require(
        cache_indirection is None or past_key is None,
        "cache_indirection needs past_sequence_length",
    )
    k, v = parts.with_past(c, k, v, past_key, past_value)
    total_bias = _bias(c, q, k, attention_bias, mask, mask_filter_value, unidirectional)
    y = _attend(c, q, k, v, total_bias, scale)
    if not c.wants(3):
        return y, k, v
    scores = c.mul(parts.query_key_products(c, q, k), scale or q.shape[3] ** -0.5)
    if total_bias is not None:
        scores = c.add(scores, c.as_type(total_bias, q.dtype))
    return y, k, v, scores


def _buffer_bias(
    c: Context,
    q: Value,
    new: Value,
    capacity: int,
    filled: Value,
    attention_bias: Value | None,
    mask: Value | None,
    filter_value: float,
    is_causal: int,
) -> Value | None:
    """For a cache that holds `filled` keys and then the `new` ones. A mask may end with those."""
    attention_bias = attention_bias and parts.for_all_keys(c, attention_bias, capacity)
    keys, filtered, is_past = parts.key_positions(c, capacity), None, None
    if mask is not None:
        allowed = _allowed(
            c, mask, q.shape[0], q.shape[2], mask.shape[-1] if mask.rank > 1 else capacity
        )
        if allowed.rank:
            filtered = c.where(allowed, np.float32(0), np.float32(filter_value))
            filtered = parts.for_all_keys(c, filtered, capacity)
    if is_causal and q.shape[2] > 1:
        is_past = c.less_equal(keys, parts.query_positions(c, q.shape[2], filled))
    bias = _joined(c, attention_bias, filtered, filter_value, is_past)
    is_filled = c.less(keys, c.add(filled, new.shape[2]))
    return parts.masked(c, bias, [is_filled], np.dtype(np.float32))


def _of_beams(c: Context, cache: Value, indirection: Value | None, filled: Value) -> Value:
    """Each earlier row from the beam that `indirection`, [batch, beams, rows], names for it."""
    if indirection is None:
        return cache
    entries, _, rows, _ = cache.shape
    fits = indirection.rank == 3 and indirection.shape[2] == rows
    fits = fits and indirection.shape[0] * indirection.shape[1] == entries
    c.require(fits, f"the beams {indirection.type} do not fit the cache {cache.type}")
    if (beams := indirection.shape[1]) == 1:
        return cache
    own = c.reshape(c.iota(size=entries, dtype=np.int32), shape=(entries, 1, 1, 1))
    named = c.reshape(c.as_type(indirection, np.int32), shape=(entries, 1, rows, 1))
    is_earlier = c.less(c.reshape(parts.key_positions(c, rows), shape=(rows, 1)), filled)
    beam = c.where(is_earlier, named, c.mod(own, beams))
    require_in_range(c, beam, beams, "position")
    sources = c.add(c.sub(own, c.mod(own, beams)), beam)
    return c.gather_elements(cache, c.broadcast(sources, shape=cache.shape), axis=0)


def _biased(c: Context, x: Value, bias: Value | None) -> Value:
    return x if bias is None else c.add(x, bias)


def _unpack(c: Context, x: Value, heads: int, sizes: Sequence[int]) -> list[Value]:
    """Queries, keys and values that lie side by side in the last axis."""
    sizes = sizes or [x.shape[2] // 3] * 3
    fits = len(sizes) == 3 and min(sizes) > 0 and sum(sizes) == x.shape[2]
    c.require(fits, f"cannot split {x.type} into queries, keys and values of sizes {list(sizes)}")
    return [parts.split_heads(c, each, heads) for each in c.split(x, axis=2, sizes=sizes)]


def _unstack_heads(c: Context, x: Value, count: int) -> list[Value]:
    """From [batch, sequence, heads, count, size]."""
    fits = x.rank == 5 and x.shape[3] == count
    c.require(fits, f"an input is missing, and {x.type} does not pack {count} tensors")
    return _unstack(c, c.transpose(x, perm=(3, 0, 2, 1, 4)))


def _unstack(c: Context, x: Value) -> list[Value]:
    pieces = c.split(x, axis=0, sizes=[1] * x.shape[0])
    return [c.reshape(piece, shape=x.shape[1:]) for piece in pieces]


def _with_stacked_past(c: Context, k: Value, v: Value, past: Value | None) -> tuple[Value, Value]:
    if past is None:
        return k, v
    c.require(past.rank == 5 and past.shape[0] == 2, f"{past.type} is not past keys and values")
    return parts.with_past(c, k, v, *_unstack(c, past))


def _stacked_present(c: Context, k: Value, v: Value) -> list[Value]:
    if not c.wants(1):
        return []
    return [c.concat(*(c.reshape(each, shape=(1, *each.shape)) for each in (k, v)), axis=0)]


def _attend(c: Context, q: Value, k: Value, v: Value, bias: Value | None, scale: float) -> Value:
    parts.require_heads_fit(c, q, k, v)
    scale = scale or q.shape[3] ** -0.5
    y = c.attention(q, k, v, bias, scale=scale, softcap=0.0, zero_masked_rows=False)
    return parts.merge_heads(c, y)


def _bias(
    c: Context,
    q: Value,
    k: Value,
    attention_bias: Value | None,
    mask: Value | None,
    filter_value: float,
    is_causal: int,
) -> Value | None:
    """In float32, which holds any filter value."""
    allowed = mask and _allowed(c, mask, q.shape[0], q.shape[2], k.shape[2])
    filtered = allowed and c.where(allowed, np.float32(0), np.float32(filter_value))
    is_past = None
    if is_causal and q.shape[2] != 1:
        queries = parts.query_positions(c, q.shape[2], k.shape[2] - q.shape[2])
        is_past = c.less_equal(parts.key_positions(c, k.shape[2]), queries)
    return _joined(c, attention_bias, filtered, filter_value, is_past)


def _joined(
    c: Context,
    attention_bias: Value | None,
    filtered: Value | None,
    filter_value: float,
    is_past: Value | None,
) -> Value | None:
    """ONNX Runtime gives later keys the lowest float, and then adds the attention bias.

    So a query whose own keys are masked as low, as left padding may be, attends to later ones.
    Where that cannot be, -inf does the same, and lets a GPU's kernel skip those keys.
    """
    if is_past is not None:
        can_tie = attention_bias is not None or (filtered is not None and filter_value <= _LOWEST)
        later = _LOWEST if can_tie else np.float32(-np.inf)
        filtered = c.where(is_past, filtered or np.float32(0), later)
    bias = attention_bias and c.as_type(attention_bias, np.float32)
    return _biased(c, filtered, bias) if filtered else bias


def _allowed(c: Context, mask: Value, batch: int, queries: int, keys: int) -> Value:
    """Which keys a mask lets through, in any of its forms."""
    if mask.shape in ((batch,), (2 * batch,), (3 * batch + 2,)):
        # Ends, then either starts, or offsets that only packed GPU kernels read.
        positions = parts.key_positions(c, keys)
        allowed = c.less(positions, parts.per_batch(c, parts.part(c, mask, 0, 0, batch), batch))
        if mask.shape != (2 * batch,):
            return allowed
        starts = parts.per_batch(c, parts.part(c, mask, 0, batch, 2 * batch), batch)
        return c.and_(allowed, c.greater_equal(positions, starts))
    if mask.shape in ((batch, 1), (1, 1)) and keys != 1:  # the same for all keys: no mask
        return c.literal(True)
    if mask.shape == (batch, keys):
        mask = c.reshape(mask, shape=(batch, 1, 1, keys))
    elif mask.shape == (batch, queries, keys):
        mask = c.reshape(mask, shape=(batch, 1, queries, keys))
    else:  # a square for the longest sequence
        fits = mask.rank == 4 and mask.shape[:2] == (batch, 1) and min(mask.shape[2:]) >= keys
        c.require(fits, f"the mask {mask.type} does not fit {queries} queries and {keys} keys")
        mask = parts.part(c, parts.part(c, mask, 2, keys - queries, keys), 3, 0, keys)
    return c.greater(mask, 0)
