"""Feeds prompts to the KV cache in chunks, so that a new prompt needs no new program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from jaxgraph.generation.decoder import CHUNK_LENGTHS, Logits
from jaxgraph.generation.kv_cache import KVCache
from jaxgraph.generation.roles import Padding


def prefill(cache: KVCache, rows: Sequence[np.ndarray], ends: np.ndarray) -> Logits:
    """Brings each row of the cache to its end. All must be equally far from theirs."""
    padding, reports = cache.decoder.roles.padding, []
    # The logits are the last column's, which must be no row's padding.
    last = max(ends.min(), 1) if padding is Padding.RIGHT else ends.max()
    for count in _chunks(cache, int(ends[0] - cache.lengths[0]), int(last)):
        windows = zip(rows, cache.lengths, strict=True)
        logits = cache.feed(np.stack([_window(*each, count, padding) for each in windows]))
        reports += logits.reports
    return logits._replace(reports=reports)


def _chunks(cache: KVCache, count: int, longest_last: int) -> Iterator[int]:
    """Long chunks first. The last is short, which leaves a program that serves any later turn."""
    if cache.decoder.appends_one_id:
        first = 1 if cache.width or cache.decoder.ids_shape[1] == 1 else min(count, longest_last)
        yield from (first, *[1] * (count - first))
        return
    short, *longer = CHUNK_LENGTHS
    last = min(count, short, longest_last)
    has_room = cache.width + count + short <= cache.capacity  # then nothing should be compiled
    count -= last
    while count:
        fitting = (min(n, count) for n in reversed(longer) if count > n // 2)
        usable = (n for n in fitting if not has_room or cache.is_compiled_for(n))
        yield (chunk := next(usable, min(short, count)))
        count -= chunk
    yield last


def _window(row: np.ndarray, start: int, count: int, padding: Padding) -> np.ndarray:
    ids = row[max(start, 0) : max(start + count, 0)].astype(np.int32)
    missing = count - len(ids)
    return np.pad(ids, (0, missing) if padding is Padding.RIGHT else (missing, 0))
