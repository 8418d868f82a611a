"""The loops that users write around a decoder, for any runtime and with given tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], Mapping[str, np.ndarray]]

STATE = {"past_key_values.*": "present.*"}
_HEAD_SIZE = 64  # of every decoder here. The model builder's files do not say it.


class Conversation:
    """Makes each step's inputs, but for the cache. `inputs` are `Model.inputs`."""

    def __init__(self, run: Run, inputs: Iterable[Any], context: Feed | None = None) -> None:
        self.run, self.inputs, self.length = run, {each.name: each for each in inputs}, 0
        self._context = context or {}

    def feed(self, tokens: np.ndarray) -> Feed:
        batch, count = tokens.shape
        feed = {
            "input_ids": tokens,
            "attention_mask": np.ones((batch, self.length + count), np.int64),
            "position_ids": np.tile(np.arange(self.length, self.length + count), (batch, 1)),
            "use_cache_branch": np.array([self.length > 0]),
        }
        return {name: x for name, x in feed.items() if name in self.inputs} | self._context

    def step(self, tokens: np.ndarray) -> np.ndarray:
        logits = self._run(self.feed(tokens))["logits"]
        self.length += tokens.shape[1]
        return logits

    def _run(self, feed: Feed) -> Mapping[str, np.ndarray]:
        return self.run(feed)


class FeedingBack(Conversation):
    """The caller's own loop, which hands the cache back in with each step."""

    def _run(self, feed: Feed) -> Mapping[str, np.ndarray]:
        if not self.length:
            self._cache = {
                name: np.zeros((len(feed["input_ids"]), x.shape[1], 0, _HEAD_SIZE), x.dtype)
                for name, x in self.inputs.items()
                if name.startswith("past_key_values")
            }
        outputs = self.run(feed | self._cache)
        for name in self._cache:
            if (present := outputs[name.replace("past_key_values", "present")]).size:
                self._cache[name] = present
        return outputs


def by_name(session: Any) -> Run:
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))
