"""The decode loop. The host launches each step before it reads the one before."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgraph.converters.importing.index_checks import raise_if_failed
from jaxgraph.errors import Error
from jaxgraph.generation.decoder import Logits
from jaxgraph.generation.kv_cache import KVCache
from jaxgraph.ops.registry import onnx_semantics

FREE = -1  # in the place of a forced id


class Choice(NamedTuple):
    """What was made of one step's logits, on the device."""

    ids: jax.Array  # [rows, 1], to be fed next
    parents: jax.Array | None  # for each beam, the one that it continues
    is_broken: jax.Array  # for each prompt, whether its logits give no probabilities
    findings: Any  # for the host


def decode(
    cache: KVCache,
    logits: Logits,
    choose: Callable[[jax.Array, np.ndarray], Choice],
    unfed: Sequence[np.ndarray],
    max_new_tokens: int,
    is_over: np.ndarray,
) -> Iterator[tuple[np.ndarray, Any]]:
    """For each step, the rows that have chosen an id, and the findings. It ends once all rows are
    marked in `is_over`.

    Rows in lockstep begin at the shortest prompt's end. A longer one is first forced through the
    rest of its own, which is `unfed`.
    """
    steps = max(map(len, unfed)) + max_new_tokens
    for step in range(steps):
        forced = np.array([row[step] if step < len(row) else FREE for row in unfed], np.int32)
        with onnx_semantics():
            choice, reports = choose(logits.values, forced), logits.reports
        if step + 1 < steps:
            if choice.parents is not None:
                cache.reorder_beams(choice.parents)
            logits = cache.feed(choice.ids)
        choice.is_broken.block_until_ready()
        for checks, report in reports:
            raise_if_failed(checks, np.asarray(report))
        is_broken, findings = jax.device_get((choice.is_broken, choice.findings))
        have_chosen = (forced == FREE) & ~is_over
        for row in np.flatnonzero(is_broken & have_chosen):
            raise Error(f"the model's logits for row {row} are NaN or infinite")
        yield np.flatnonzero(have_chosen), findings
        if is_over.all():
            return
