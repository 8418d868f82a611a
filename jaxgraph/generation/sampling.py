"""Greedy decoding and sampling, with the filters of `transformers` in their order."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.generation.decoder import Logits
from jaxgraph.generation.decoding import FREE, Choice, decode
from jaxgraph.generation.kv_cache import KVCache
from jaxgraph.generation.request import Request
from jaxgraph.ops import loops
from jaxgraph.ops.registry import Array

_FLOAT32 = np.finfo(np.float32)


class Penalty(NamedTuple):
    factor: Array
    is_seen: Array  # [rows, vocabulary]

    @classmethod
    def of(cls, factor: float | None, rows: Sequence[np.ndarray], words: int) -> Penalty | None:
        if factor is None:
            return None
        is_seen = np.zeros((len(rows), words), bool)
        for marks, ids in zip(is_seen, rows, strict=True):
            marks[ids[(ids >= 0) & (ids < words)]] = True
        return cls(_float32(factor), is_seen)

    def applied(self, scores: Array) -> Array:
        lowered = jnp.where(scores < 0, scores * self.factor, scores / self.factor)
        return jnp.where(self.is_seen, lowered, scores)

    def after(self, ids: Array) -> Penalty:
        return self._replace(is_seen=self.is_seen | (jnp.arange(self.is_seen.shape[1]) == ids))


class Sampler(NamedTuple):
    """Its numbers are operands, so only which of them are None decides the program."""

    key: Array | None  # None for greedy decoding
    temperature: Array | None
    top_k: Array | None
    top_p: Array | None
    penalty: Penalty | None

    @classmethod
    def of(cls, request: Request, rows: Sequence[np.ndarray], words: int) -> Sampler:
        penalty = Penalty.of(request.repetition_penalty, rows, words)
        if not request.temperature:
            return cls(None, None, None, None, penalty)
        key = np.array(divmod(request.seed, 2**32), np.uint32)
        numbers = request.temperature, request.top_k and min(request.top_k, words), request.top_p
        temperature, top_k, top_p = (None if x is None else _float32(x) for x in numbers)
        return cls(key, temperature, top_k, top_p, penalty)


def sampled_steps(
    cache: KVCache, logits: Logits, rows: Sequence[np.ndarray], request: Request
) -> Iterator[list[int | None]]:
    """Each row's next id, or None once it has ended."""
    sampler = on_device(Sampler.of(request, rows, logits.values.shape[1]), cache)

    def choose(values: Array, forced: np.ndarray) -> Choice:
        nonlocal sampler
        sampler, choice = sample(sampler, values, forced)
        return choice

    unfed = [row[length:] for row, length in zip(rows, cache.lengths, strict=True)]
    is_over, counts = np.zeros(len(rows), bool), np.zeros(len(rows), int)
    waiting = [collections.deque[int]() for _ in rows]  # in lockstep a short row is ahead
    for chosen, ids in decode(cache, logits, choose, unfed, request.max_new_tokens, is_over):
        counts[chosen] += 1
        for row, id in zip(chosen, ids[chosen].tolist(), strict=True):
            waiting[row].append(id)
            is_over[row] = id in request.eos or counts[row] == request.max_new_tokens
        while any(waiting) and all(x or over for x, over in zip(waiting, is_over, strict=True)):
            yield [each.popleft() if each else None for each in waiting]


@jax.jit
def sample(sampler: Sampler, logits: Array, forced: Array) -> tuple[Sampler, Choice]:
    key, temperature, top_k, top_p, penalty = sampler
    logits = logits[: len(forced)]
    scores = penalty.applied(logits) if penalty else logits
    if key is None:
        ids = lax.argmax(scores, 1, np.int32)
    else:
        weights = jnp.exp((scores - scores.max(1, keepdims=True)) / temperature)
        if top_k is not None:
            weights = _heaviest(weights, jnp.ones_like(weights), top_k)
        if top_p is not None:
            weights = _heaviest(weights, weights, top_p * weights.sum(1, keepdims=True))
        later, now = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"))
        key, ids = jax.random.key_data(later), jax.random.categorical(now, jnp.log(weights))
    ids = jnp.where(forced == FREE, ids, forced).astype(np.int32)[:, None]
    sampler = sampler._replace(key=key, penalty=penalty and penalty.after(ids))
    return sampler, Choice(ids, None, is_broken(logits), ids[:, 0])


def is_broken(logits: Array) -> Array:
    """A model may rule out some ids with -inf, but not all."""
    return ~(logits < np.inf).all(-1) | ~(logits > -np.inf).any(-1)


def on_device(carry: Array, cache: KVCache) -> Array:
    """As each later step gets it, since JAX would compile anew for NumPy's arrays."""
    return jax.device_put(carry, cache.runner.options.target.device)


def _heaviest(weights: Array, shares: Array, quota: Array) -> Array:
    """Zeroes all but the fewest of each row's largest weights whose `shares` reach the quota.

    Sorting the vocabulary would take milliseconds. Floats from 0 to 1 are ordered as their 30 bits
    are, so the threshold is found a bit at a time.
    """
    bits = lax.bitcast_convert_type(weights, np.int32)

    def refine(place: Array, threshold: Array) -> Array:
        trial = threshold | np.int32(1 << 29) >> place
        reached = jnp.where(bits >= trial, shares, 0).sum(1, keepdims=True)
        return jnp.where(reached >= quota, trial, threshold)

    threshold = loops.fori_loop(np.int32(0), np.int32(30), refine, jnp.zeros_like(bits[:, :1]))
    return jnp.where(bits >= threshold, weights, 0)


def _float32(number: float) -> np.float32:
    return np.float32(min(max(number, float(_FLOAT32.tiny)), float(_FLOAT32.max)))
