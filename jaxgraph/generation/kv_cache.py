"""One conversation's KV cache, with how many ids of each row it holds.

A step feeds every row the same number of ids. So a row that has fewer new ones than the others
gives back the end of its cache and feeds that again, and no cache ever has a hole:

    row 0    . . . a b|c d e        a b|c d e . . .        `|` is where the step begins,
    row 1    p q r s t|u v w        p q r s t|u v w        and `.` is padding
             Padding.LEFT           Padding.RIGHT
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgraph.generation.decoder import Decoder, Logits
from jaxgraph.generation.roles import Padding
from jaxgraph.ir.dims import SMALLEST_OPEN
from jaxgraph.limits import require_bytes
from jaxgraph.ops.registry import Array
from jaxgraph.serving import rearranging
from jaxgraph.serving.held import Held, is_lost, slot_of
from jaxgraph.serving.runner import Runner

# A cache begins with this much padding. An empty one would need programs of its own.
MARGIN = SMALLEST_OPEN


class KVCache:
    """A length below zero is that of a row that is still to be fed so much padding."""

    def __init__(
        self,
        decoder: Decoder,
        runner: Runner,
        held: Held,
        lengths: np.ndarray,
        inputs: Mapping[str, Any],
    ) -> None:
        self.decoder, self.runner = decoder, runner
        self.held, self.lengths, self.inputs = held, lengths, inputs

    @classmethod
    def empty(
        cls,
        decoder: Decoder,
        runner: Runner,
        lengths: np.ndarray,
        inputs: Mapping[str, Any],
        margin: int,
    ) -> KVCache:
        slots = []
        types = decoder.cache_types(len(lengths), margin, inputs)
        for pair, type in zip(decoder.pairs, types, strict=True):
            require_bytes(runner.interface.limits, f"the state {pair.input!r}", type)
            slots.append(slot_of(inputs.get(pair.input, np.zeros(type.shape, type.dtype))))
        held = Held.of(slots)._replace(written=np.zeros(len(lengths), int))
        return cls(decoder, runner, held, lengths, inputs)

    @property
    def width(self) -> int:
        """The number of its columns, with the padding."""
        slot, axis = self.decoder.first_cache
        return self.held.types[slot].shape[axis]

    @property
    def capacity(self) -> int:
        slot, axis = self.decoder.first_cache
        return self.held.forms[slot].shape[axis]

    @property
    def is_lost(self) -> bool:
        """Whether a step was cut short after it had taken the buffers."""
        return any(map(is_lost, self.held.buffers))

    def feed(self, ids: Array) -> Logits:
        """One forward pass over `ids[rows, count]`."""
        lengths = self.lengths + ids.shape[1]
        held, logits = self.decoder.step(self.runner, self.held, ids, lengths, self.inputs)
        self.held, self.lengths = held, lengths
        return logits

    def is_compiled_for(self, count: int) -> bool:
        shape = len(self.lengths), count
        return self.decoder.is_compiled(self.runner, self.held, shape, self.inputs)

    def cut(self, lengths: np.ndarray, margin: int) -> None:
        """Keeps so many ids of each row, and no more padding than `margin` in the longest."""
        held, pairs, before = self.held, self.decoder.pairs, self.width
        width = int(lengths.max() + min(margin, before - self.lengths.max()))
        if self.decoder.roles.padding is Padding.LEFT:
            shifts = (width - lengths) - (before - self.lengths)
            if shifts[lengths > 0].any():
                held = rearranging.shifted(held, pairs, shifts)
        if width < before:
            held = rearranging.shortened(held, pairs, width)
        self.held, self.lengths = held, lengths

    def reorder_beams(self, parents: Array) -> None:
        """The beams of one row have the same length, inputs and encoder's keys."""
        held = rearranging.selected(self.held, self.decoder.pairs, parents, caches_only=True)
        self.held = held._replace(written=self.held.written)

    def selected(self, rows: np.ndarray) -> KVCache:
        """A copy of these rows."""
        twin = copy.copy(self)
        twin.held = rearranging.selected(self.held, self.decoder.pairs, rows)
        twin.lengths = self.lengths[rows]
        twin.inputs = rows_of(self.inputs, rows, len(self.lengths))
        return twin

    def copy(self, runner: Runner) -> KVCache:
        return KVCache(self.decoder, runner, self.held.copy(), self.lengths, self.inputs)


def rows_of(inputs: Mapping[str, Any], rows: np.ndarray, batch: int) -> dict[str, Any]:
    """These rows of the inputs that have one for each row of the batch."""
    return {k: x[rows] if np.ndim(x) and len(x) == batch else x for k, x in inputs.items()}
