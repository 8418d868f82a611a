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
from jaxgraph.serving.runner import Runner

_SAMPLERS = {"temperature": 1, "top_k": 2, "top_p": 0.5, "repetition_penalty": 2}


def warm_up(
    decoder: Decoder, runner: Runner, batch: int, max_length: int, inputs: Mapping[str, Any]
) -> None:
    """Each chunk and a decode step at each capacity, the moves between those, and the samplers."""
    inputs, forms = decoder.accept(inputs), collections.defaultdict[int, set[Any]](set)
    for _ in _rehearsal(decoder, runner, batch, max_length, inputs):
        holding = runner.first.holding
        for slot, _, form in holding.reads:
            forms[slot].add((form, bool(holding.offsets and slot in holding.offsets.slots)))
    for slot in (slot for slot in forms if slot < len(decoder.pairs)):
        for (old, _), (new, has_offsets) in itertools.product(forms[slot], repeat=2):
            runner.compilation.stages.mover(old, new, has_offsets)
    for count in range(len(_SAMPLERS) + 1):
        for settings in map(dict, itertools.combinations(_SAMPLERS.items(), count)):
            request = Request.of(None, [[0]] * batch, max_new_tokens=2, inputs=inputs, **settings)
            collections.deque(Conversation(decoder, runner).turn(request), maxlen=0)


def _rehearsal(
    decoder: Decoder, runner: Runner, batch: int, max_length: int, inputs: Mapping[str, Any]
) -> Iterator[None]:
    """Fills a cache once with each length of chunk, and stops after each step."""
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
            yield
