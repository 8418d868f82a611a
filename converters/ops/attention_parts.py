"""What the attention ops of all domains share: heads, masks, caches and rotation.

Tensors are [batch, heads, sequence, size], and masks broadcast to [batch, heads, queries, keys].
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.errors import Error
from jaxgraph.ir.dims import same
from jaxgraph.ir.graph import Value


def split_heads(c: Context, x: Value, heads: int | None) -> Value:
    """From [batch, sequence, heads * size]."""
    if not heads or heads < 0 or x.rank != 3 or x.shape[2] % heads:
        raise Error(f"cannot split {x.type} into {heads} heads")
    apart = c.reshape(x, shape=(*x.shape[:2], heads, x.shape[2] // heads))
    return c.transpose(apart, perm=(0, 2, 1, 3))


def merge_heads(c: Context, x: Value) -> Value:
    batch, heads, sequence, size = x.shape
    return c.reshape(c.transpose(x, perm=(0, 2, 1, 3)), shape=(batch, sequence, heads * size))


def require_heads_fit(c: Context, q: Value, k: Value, v: Value) -> None:
    fits = (
        q.rank == k.rank == v.rank == 4
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and k.shape[1] > 0
        and q.shape[1] % k.shape[1] == 0
    )
    c.require(fits, f"the queries {q.type}, keys {k.type} and values {v.type} do not fit together")


def grouped_matmul(c: Context, a: Value, b: Value) -> Value:
    """`matmul`, where adjacent heads of `a` share one of `b`."""
    batch, heads, rows, size = a.shape
    stacked = c.reshaped(a, (batch, b.shape[1], heads // b.shape[1] * rows, size))
    return c.reshaped(c.matmul(stacked, b), (batch, heads, rows, b.shape[3]))


def query_key_products(c: Context, q: Value, k: Value) -> Value:
    return grouped_matmul(c, q, c.transpose(k, perm=(0, 1, 3, 2)))


def with_past(
    c: Context, k: Value, v: Value, past_key: Value | None, past_value: Value | None
) -> tuple[Value, Value]:
    c.require((past_key is None) == (past_value is None), "needs both past keys and past values")
    if past_key is None or past_value is None:
        return k, v
    return c.concat(past_key, k, axis=2), c.concat(past_value, v, axis=2)


def key_positions(c: Context, count: int) -> Value:
    return c.iota(size=count, dtype=np.int32)


def query_positions(c: Context, count: int, first: Value | int) -> Value:
    return c.add(c.reshape(c.iota(size=count, dtype=np.int32), shape=(count, 1)), first)


def per_batch(c: Context, counts: Value, batch: int) -> Value:
    """One integer for each batch entry, ready to be compared with positions."""
    fits = counts.type.is_integer and counts.type.size == batch
    c.require(fits, f"needs a length for each of {batch} batch entries, not {counts.type}")
    return c.reshape(c.as_type(counts, np.int32), shape=(batch, 1, 1, 1))


def window(c: Context, queries: Value, keys: Value, before: int, after: int) -> list[Value]:
    """The conditions for a key's position to be near a query's. A bound of -1 is none."""
    ahead, largest = c.sub(keys, queries), np.iinfo(np.int32).max
    return [
        *([c.greater_equal(ahead, -min(before, largest))] if before >= 0 else []),
        *([c.less_equal(ahead, min(after, largest))] if after >= 0 else []),
    ]


def masked(
    c: Context, bias: Value | None, allowed: Iterable[Value], dtype: np.dtype
) -> Value | None:
    """`bias`, or 0, where all the conditions hold, and -inf elsewhere."""
    if not (conditions := list(allowed)):
        return bias
    kept = c.literal(0, dtype) if bias is None else bias
    return c.where(functools.reduce(c.and_, conditions), kept, -np.inf)


def for_all_keys(c: Context, bias: Value, count: int) -> Value:
    """The bias covers the tokens so far, which may be fewer than the cache has room for."""
    c.require(bias.rank == 4, f"the attention bias {bias.type} must have four axes")
    if bias.shape[3] >= count:
        return part(c, bias, 3, 0, count)
    return c.concat(bias, c.full((*bias.shape[:3], count - bias.shape[3]), 0, bias.dtype), axis=3)


def rotate(c: Context, x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """`cos` and `sin` are [batch or 1, sequence, pairs]."""
    fits = (
        cos.shape == sin.shape
        and cos.rank == 3
        and cos.shape[0] in (1, x.shape[0])
        and cos.shape[1] in (1, x.shape[2])
        and 2 * cos.shape[2] <= x.shape[3]
    )
    c.require(fits, f"cannot rotate {x.type} by the cosines {cos.type} and sines {sin.type}")
    cos, sin = (c.reshape(each, shape=(cos.shape[0], 1, *cos.shape[1:])) for each in (cos, sin))
    return c.rotary(x, cos, sin, interleaved=bool(interleaved))


def part(c: Context, x: Value, axis: int, start: int, stop: int) -> Value:
    if same((start, stop), (0, x.shape[axis])):
        return x
    ranges = [(start, stop, 1) if i == axis else (0, dim, 1) for i, dim in enumerate(x.shape)]
    return c.slice(x, ranges=ranges)
