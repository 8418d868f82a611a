"""Compiles what `generate` will run, by rehearsing it on a cache of its own."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxgraph.generation.conversation import Conversation
from jaxgraph.generation.decoder import CHUNK_LENGTHS, Decoder
from jaxgraph.generation.kv_cache import MARGIN, KVCache
from jaxgraph.generation.request import Request
from jaxgraph.generation.roles import Padding
from jaxgraph.serving import rearranging
from jaxgraph.serving.runner import Runner

_SAMPLERS = {"temperature": 1, "top_k": 2, "top_p": 0.5, "repetition_penalty": 2}


def warm_up(
    decoder: Decoder, runner: Runner, batch: int, max_length: int, inputs: Mapping[str, Any]
) -> None:
    """Each chunk and a decode step at each capacity, the moves between those, and the samplers."""
    inputs = decoder.accept(inputs)
    written, read = ([set[Any]() for _ in decoder.pairs] for _ in range(2))
    for cache in _rehearsal(decoder, runner, batch, max_length, inputs):
        if batch > 1 and decoder.roles.padding is Padding.LEFT:  # as a ragged later turn does
            rearranging.shifted(cache.held, decoder.pairs, np.zeros(batch, np.int64))
        holding = runner.first.holding
        for forms, form in zip(written, cache.held.forms, strict=True):
            forms.add(form)
        for slot, _, form in (each for each in holding.reads if each.slot < len(read)):
            read[slot].add((form, bool(holding.offsets and slot in holding.offsets.slots)))
    for olds, news in zip(written, read, strict=True):
        for old, new in itertools.product(olds, news):
            runner.compilation.stages.mover(old, *new)
    for count in range(len(_SAMPLERS) + 1):
        for settings in map(dict, itertools.combinations(_SAMPLERS.items(), count)):
            # Three steps, since caches of 0 ids and of 1 may have programs of their own.
            request = Request.of(None, [[0]] * batch, max_new_tokens=3, inputs=inputs, **settings)
            collections.deque(Conversation(decoder, runner).turn(request), maxlen=0)


def _rehearsal(
    decoder: Decoder, runner: Runner, batch: int, max_length: int, inputs: Mapping[str, Any]
) -> Iterator[KVCache]:
    """Fills a cache once with each length of chunk, and yields it after each step."""
    max_length = min(max_length, decoder.bounds.context or max_length)
    lengths = (1,) if decoder.ids_shape[1] == 1 else CHUNK_LENGTHS
    for length in (length for length in lengths if length // 2 < max_length):
        margin = MARGIN * decoder.takes_margin
        cache = KVCache.empty(decoder, runner, np.zeros(batch, np.int64), inputs, margin)
        chunk = length // 2 + 1
        later = [1] if decoder.appends_one_id else [1, chunk]
        for count in itertools.chain([chunk], itertools.cycle(later)):
            if cache.lengths[0] >= max_length:
                break
            count = min(count, max_length - int(cache.lengths[0]))
            cache.feed(np.zeros((batch, count), np.int32)).values.block_until_ready()
            yield cache
