"""The keys that random ops draw from."""

from __future__ import annotations

import itertools
import secrets

import numpy as np


class Entropy:
    """A fresh pair of keys for each call of an executable; with a seed, always the same series."""

    def __init__(self, seed: int | None) -> None:
        self._seed = secrets.randbits(32) if seed is None else hash(seed) % 2**32
        self._calls = itertools.count()

    def next_keys(self) -> np.ndarray:
        """The second key leaves the seed out: it serves the ops that have a seed of their own."""
        call = next(self._calls) % 2**32
        return np.array([[self._seed, call], [0, call]], np.uint32)
