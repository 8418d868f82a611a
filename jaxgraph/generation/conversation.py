"""A conversation is its ids, on the host. The KV cache only saves feeding them again.

The cache is right for as many ids as both it and the transcript have. Beyond that it may hold
anything: a step that ran ahead, a row that had ended, a turn that was refused. So whatever cuts a
turn short, the next one finds a state that matches the ids that were given.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.errors import Error
from jaxgraph.generation.beam_search import searched_steps
from jaxgraph.generation.columns import UNKNOWN, Columns
from jaxgraph.generation.decoder import Decoder, Logits
from jaxgraph.generation.kv_cache import MARGIN, KVCache, rows_of
from jaxgraph.generation.prefill import prefill
from jaxgraph.generation.request import Request
from jaxgraph.generation.roles import Padding
from jaxgraph.generation.sampling import sampled_steps
from jaxgraph.serving import rearranging
from jaxgraph.serving.held import Held
from jaxgraph.serving.runner import Runner

Rows = Sequence[np.ndarray]


class Transcript(NamedTuple):
    rows: Rows = ()
    # How many ids of each row `state` shows. One that was generated last is fed with the next turn.
    shown: np.ndarray = np.zeros(0, int)
    inputs: Mapping[str, Any] = {}


class Conversation:
    def __init__(self, decoder: Decoder, runner: Runner) -> None:
        self.decoder, self.runner = decoder, runner
        self.transcript = Transcript()
        self._cache: KVCache | None = None

    def take_over(self, held: Held, columns: Columns) -> None:
        """Goes on from the steps of `run`."""
        rows, inputs = columns.rows, {k: np.array(x) for k, x in columns.inputs.items()}
        self.transcript = Transcript(rows, _lengths(rows), inputs)
        if columns.is_laid_out_for(self.decoder.roles.padding):
            self._cache = KVCache(self.decoder, self.runner, held, _lengths(rows), inputs)

    def snapshot(self) -> tuple[Held, Columns] | None:
        """A copy of the state as steps of `run` would have left it, or None if that is empty."""
        twin, (rows, shown, inputs) = self.copy(), self.transcript
        if not (shown := self._level(shown)).any():
            return None
        cache = twin._rewound(shown, inputs, margin=0)
        if (cache.lengths < shown).any():
            prefill(cache, rows, shown)
        fed = [row[:length] for row, length in zip(rows, shown, strict=True)]
        return cache.held, Columns.of(fed, self.decoder.roles.padding, inputs)

    def copy(self) -> Conversation:
        twin = Conversation(self.decoder, self.runner.copy())
        twin.transcript = self.transcript
        if self._cache and not self._cache.is_lost:
            twin._cache = self._cache.copy(twin.runner)
        return twin

    def select(self, chosen: Any) -> None:
        rows, shown, inputs = self.transcript
        chosen, cache = rearranging.checked_rows(chosen, len(rows)), self._cache
        cache = cache.selected(chosen) if cache and not cache.is_lost else None
        inputs = rows_of(inputs, chosen, len(rows))
        transcript = Transcript([rows[i] for i in chosen], shown[chosen], inputs)
        self.transcript, self._cache = transcript, cache

    def rewind(self, length: Any) -> None:
        rows, shown, inputs = self.transcript
        length = rearranging.checked_length(length, max(map(len, rows), default=0))
        rows = [row[:length] for row in rows]
        self.transcript = Transcript(rows, np.minimum(shown, length), inputs)

    def turn(self, request: Request) -> Iterator[list[int | None]]:
        """Refuses a bad request now. Nothing changes until the first ids are asked for."""
        earlier, prompts = self.transcript.rows, request.prompts
        if earlier and len(earlier) != len(prompts):
            raise Error(
                f"the conversation has {len(earlier)} rows, but input_ids has {len(prompts)}: "
                "call select(rows) to go on with some, or reset() to begin anew"
            )
        if isinstance(fixed := self.decoder.ids_shape[0], int) and (
            fixed != len(prompts) or request.num_beams > 1
        ):
            raise Error(f"the model has a fixed batch of {fixed}: give so many rows, and no beams")
        rows = list(map(np.append, earlier, prompts)) if earlier else prompts
        longest, limit = max(map(len, rows)), self.decoder.bounds.context
        if limit and longest + request.max_new_tokens - 1 > limit:  # the last id is not fed
            raise Error(
                f"{longest} ids and max_new_tokens={request.max_new_tokens} go past the model's "
                f"limit of {limit} positions: ask for fewer, or call rewind(length) or reset()"
            )
        return self._steps(
            rows, self.decoder.accept(request.inputs, self.transcript.inputs), request
        )

    def _steps(
        self, rows: Rows, inputs: Mapping[str, Any], request: Request
    ) -> Iterator[list[int | None]]:
        cache, logits = self._prefill(rows, inputs, request.max_new_tokens)
        steps = searched_steps if request.num_beams > 1 else sampled_steps
        for ids in steps(cache, logits, rows, request):
            pairs = zip(rows, ids, strict=True)
            rows = [row if id is None else np.append(row, id) for row, id in pairs]
            self.transcript = Transcript(rows, _lengths(rows) - 1, inputs)
            yield ids

    def _prefill(self, rows: Rows, inputs: Mapping[str, Any], more: int) -> tuple[KVCache, Logits]:
        ends, limit = self._level(_lengths(rows)), self.decoder.bounds.context
        # A model with a limit may have a causal mask of that size, which counts padding too.
        has_room = not limit or max(map(len, rows)) + more + MARGIN <= limit
        margin = MARGIN if has_room and self.decoder.takes_margin else 0
        cache = self._rewound(ends, inputs, margin)
        return cache, prefill(cache, rows, ends)

    def _rewound(self, ends: np.ndarray, inputs: Mapping[str, Any], margin: int) -> KVCache:
        """The cache with only what is right in it, and all rows equally far from their ends."""
        cache, rows = self._cache, self.transcript.rows
        if not (cache and rows and not cache.is_lost and _agree(cache.inputs, inputs)):
            cache = None
        right = np.clip(cache.lengths, 0, _lengths(rows)) if cache else 0
        lengths = ends - max((ends - right).max(), 0)
        if any(UNKNOWN in row[max(n, 0) :] for row, n in zip(rows, lengths, strict=False)):
            raise Error(
                "this would feed ids again of which run was given only the keys and values: "
                "give prompts of one length, or call reset()"
            )
        if cache and lengths.max() > 0:
            cache.cut(lengths, margin)
        else:
            self._cache = cache = KVCache.empty(self.decoder, self.runner, lengths, inputs, margin)
        return cache

    def _level(self, lengths: np.ndarray) -> np.ndarray:
        """Rows in lockstep get only as far as the shortest."""
        is_level = self.decoder.roles.padding is Padding.NONE and lengths.size
        return np.full_like(lengths, lengths.min()) if is_level else lengths


def _lengths(rows: Rows) -> np.ndarray:
    return np.fromiter(map(len, rows), np.int64)


def _agree(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return old.keys() == new.keys() and all(np.array_equal(x, new[name]) for name, x in old.items())
