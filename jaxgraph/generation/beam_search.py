"""Beam search, with the scores and the stopping rule that `transformers` has by default.

The device keeps the running beams. The host follows a step behind, and collects those that end.
"""

from __future__ import annotations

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
from jaxgraph.generation.sampling import Penalty, is_broken, on_device
from jaxgraph.ops.registry import Array


class Beams(NamedTuple):
    scores: Array  # [rows, beams]: the sums of the log probabilities
    eos: Array
    penalty: Penalty | None


class Candidates(NamedTuple):
    """Continuations, the best first. Each array is [rows, candidates]."""

    scores: Array
    parents: Array
    ids: Array


class _Hypotheses:
    """One row's beams on the host."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._running: list[tuple[int, ...]] = [()] * request.num_beams
        self.finished: list[tuple[float, tuple[int, ...]]] = []  # the best first

    def advance(self, best: Candidates, running: Candidates) -> bool:
        """Whether the search is over, as no running beam looks able to beat the finished ones."""
        length = len(self._running[0]) + 1
        is_last = length == self._request.max_new_tokens
        for score, parent, id in zip(*best, strict=True):
            if (is_last or id in self._request.eos) and score > -np.inf:
                self.finished.append((score / length, (*self._running[parent], int(id))))
        self.finished.sort(key=lambda each: -each[0])
        del self.finished[self._request.num_beams :]
        self._running = [(*self._running[i], int(id)) for i, id in zip(*running[1:], strict=True)]
        is_full = len(self.finished) == self._request.num_beams
        return is_last or running.scores[0] / length <= (
            self.finished[-1][0] if is_full else -np.inf
        )


def searched_steps(
    cache: KVCache, logits: Logits, rows: Sequence[np.ndarray], request: Request
) -> Iterator[list[int | None]]:
    """The steps of each row's best beam, once the search is over. `cache` stays at the prompts."""
    count, owners = (
        request.num_beams,
        np.arange(len(rows), dtype=np.int32).repeat(request.num_beams),
    )
    scores = np.full((len(rows), count), -np.inf, np.float32)
    scores[:, 0] = 0  # the others are copies of it
    words = logits.values.shape[1]
    penalty = Penalty.of(request.repetition_penalty, [rows[i] for i in owners.tolist()], words)
    beams = on_device(Beams(scores, np.array(request.eos, np.int32), penalty), cache)

    def choose(values: Array, forced: np.ndarray) -> Choice:
        nonlocal beams
        beams, choice = extend(beams, values, forced)
        return choice

    unfed = [row[length:] for row, length in zip(rows, cache.lengths, strict=True)]
    logits = logits._replace(values=_take(logits.values, owners))
    is_over, hypotheses = np.zeros(len(rows), bool), [_Hypotheses(request) for _ in rows]
    steps = decode(cache.selected(owners), logits, choose, unfed, request.max_new_tokens, is_over)
    for chosen, findings in steps:
        for row in chosen:
            best, running = (Candidates(*(x[row] for x in each)) for each in findings)
            is_over[row] = hypotheses[row].advance(best, running)
    winners = [each.finished[0][1] for each in hypotheses]
    for step in range(max(map(len, winners))):
        yield [ids[step] if step < len(ids) else None for ids in winners]


@jax.jit
def extend(beams: Beams, logits: Array, forced: Array) -> tuple[Beams, Choice]:
    (rows, count), words = beams.scores.shape, logits.shape[1]
    logits = logits[: rows * count]
    scores = jax.nn.log_softmax(logits)
    scores = (beams.penalty.applied(scores) if beams.penalty else scores).reshape(
        rows, count, words
    )
    is_free = (forced == FREE)[:, None]
    only_forced = jnp.where(jnp.arange(words) == forced[:, None, None], 0, -np.inf)
    scores = jnp.where(is_free[..., None], scores, only_forced.astype(np.float32))
    # So many leave enough that go on, even if each beam's best ones end it.
    wanted = count * min(1 + len(beams.eos), words)
    totals, indices = lax.top_k((scores + beams.scores[..., None]).reshape(rows, -1), wanted)
    parents, ids = jnp.divmod(indices, np.int32(words))
    has_ended = jnp.isin(ids, beams.eos) & is_free
    kept, order = lax.top_k(jnp.where(has_ended, -np.inf, totals), count)
    running = Candidates(kept, *(jnp.take_along_axis(x, order, 1) for x in (parents, ids)))
    best = Candidates(totals[:, :count], parents[:, :count], ids[:, :count])
    sources = (running.parents + jnp.arange(rows, dtype=np.int32)[:, None] * count).ravel()
    fed, penalty = running.ids.reshape(-1, 1), beams.penalty
    penalty = penalty and penalty._replace(is_seen=penalty.is_seen[sources]).after(fed)
    are_broken = is_broken(logits).reshape(rows, count).any(1)
    return Beams(kept, beams.eos, penalty), Choice(fed, sources, are_broken, (best, running))


@jax.jit
def _take(logits: Array, rows: Array) -> Array:
    return logits[rows]
