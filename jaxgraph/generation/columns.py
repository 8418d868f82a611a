"""The ids behind a KV cache that `run` has filled, so that `generate` can go on from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.generation.kv_cache import rows_of
from jaxgraph.generation.roles import Padding, Roles
from jaxgraph.serving.held import Held

UNKNOWN = -1  # in the place of an id of which `run` was given only the keys and values
_PADDING = -2


class Columns(NamedTuple):
    ids: np.ndarray  # [rows, columns of the cache]
    inputs: Mapping[str, Any]  # the last step's others

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], padding: Padding, inputs: Mapping[str, Any]) -> Columns:
        ids = np.full((len(rows), max(map(len, rows))), _PADDING)
        for columns, row in zip(ids, rows, strict=True):
            start = len(columns) - len(row) if padding is Padding.LEFT else 0
            columns[start : start + len(row)] = row
        return cls(ids, inputs)

    @property
    def rows(self) -> tuple[np.ndarray, ...]:
        return tuple(columns[columns != _PADDING] for columns in self.ids)

    def is_laid_out_for(self, padding: Padding) -> bool:
        """Whether generation would have padded the rows like this, but for a margin."""
        is_real = self.ids != _PADDING
        if padding is Padding.NONE:
            return bool(is_real.all())
        inwards = is_real if padding is Padding.LEFT else is_real[:, ::-1]
        return bool((inwards[:, :-1] <= inwards[:, 1:]).all())

    def selected(self, rows: np.ndarray) -> Columns:
        return Columns(self.ids[rows], rows_of(self.inputs, rows, len(self.ids)))

    def shortened(self, length: int) -> Columns:
        return self._replace(ids=self.ids[:, :length])


def after_step(
    before: Columns | None,
    roles: Roles,
    values: Mapping[str, Any],
    pairs: Sequence[Pair],
    held: Held,
) -> Columns | None:
    """`values` were the step's inputs. None if it has not appended its ids to the cache."""
    new, width = np.asarray(values.get(roles.input_ids)), 0
    for pair, type in zip(pairs, held.types, strict=True):
        if pair.cache_axis is not None:
            width, before = type.shape[pair.cache_axis], None if pair.input in values else before
            break
    if new.ndim != 2 or new.shape[1] > width or new.dtype.kind != "i":
        return None
    (batch, count), ids = new.shape, np.zeros((len(new), width), np.int64) + UNKNOWN
    if before and before.ids.shape == (batch, width - count):
        ids[:, : width - count] = before.ids
    mask = np.asarray(values.get(roles.attention_mask or ""))
    is_seen = mask != 0 if mask.shape == ids.shape else np.ones(ids.shape, bool)
    starts: Any = width - count
    if roles.padding is Padding.RIGHT:  # only the mask's sum counts
        lengths = is_seen.sum(1, keepdims=True)
        starts, is_seen = np.maximum(lengths - count, 0), np.arange(width) < lengths
    ids[np.arange(batch)[:, None], starts + np.arange(count)] = new
    ids[~is_seen] = _PADDING
    given = {name: values[name] for name in roles.others if name in values}
    return Columns(ids, {**before.inputs, **given} if before else given)
