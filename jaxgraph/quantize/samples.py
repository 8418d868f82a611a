"""Calibration data, checked once and then read as often as is needed, one sample at a time."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxgraph.compiler.inputs import Interface
from jaxgraph.debug import archive
from jaxgraph.errors import Error
from jaxgraph.ir.types import is_float, is_integer
from jaxgraph.util.atomic import PathLike

Feed = Mapping[str, Any]
Calibration = Iterable[Feed] | Feed | PathLike

_HELD_OUT = 4  # every fourth sample


class Samples:
    """They wait in `spool`, an unnamed file, since an iterator gives them only once."""

    def __init__(self, spool: IO[bytes], places: list[tuple[str, int]], most_tokens: int) -> None:
        self._spool, self._places = spool, places
        self.most_tokens = most_tokens  # the most elements of an integer input

    @classmethod
    def of(cls, calibration: Calibration, interface: Interface, spool: IO[bytes]) -> Samples:
        places, most_tokens = [], 0
        for label, sample in _labelled(calibration):
            feed = _checked(label, sample, interface)
            places.append((label, spool.tell()))
            pickle.dump(feed, spool, pickle.HIGHEST_PROTOCOL)
            ids = (x for x in feed.values() if isinstance(x, np.ndarray) and is_integer(x.dtype))
            most_tokens = max([most_tokens, *(each.size for each in ids)])
        if not places:
            raise Error("the calibration data has no sample")
        return cls(spool, places, most_tokens)

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[tuple[str, Feed]]:
        """Each with the words by which an error names it."""
        for label, offset in self._places:
            self._spool.seek(offset)
            yield label, pickle.load(self._spool)

    def split(self) -> tuple[Samples, Samples]:
        """Those to calibrate with, and those to measure an error on."""
        if len(self) < 2:
            raise Error("max_error needs two samples or more: some are kept to measure the error")
        unseen = self._places[1::_HELD_OUT]
        seen = [each for i, each in enumerate(self._places) if i % _HELD_OUT != 1]
        return (
            Samples(self._spool, seen, self.most_tokens),
            Samples(self._spool, unseen, self.most_tokens),
        )


def _labelled(calibration: Calibration) -> Iterator[tuple[str, Any]]:
    if isinstance(calibration, str | os.PathLike):
        path = Path(calibration)
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        # A name with a dot first is a system's own file, such as macOS's `._a.npz`.
        files = [x for x in files if x is path or (x.suffix.lower() == ".npz" and x.name[0] != ".")]
        if not files:
            raise Error(f"the calibration folder {path} has no .npz file")
        yield from ((f"the calibration sample {file}", archive.read(file)) for file in files)
    elif isinstance(calibration, Mapping):
        yield "the calibration sample", calibration
    elif isinstance(calibration, Iterable) and getattr(calibration, "shape", None) != ():
        yield from ((f"calibration sample {i}", each) for i, each in enumerate(calibration))
    else:
        raise Error(
            f"calibration must be an iterable of inputs or a folder, not {calibration!r:.80}"
        )


def _checked(label: str, sample: Any, interface: Interface) -> dict[str, Any]:
    if not isinstance(sample, Mapping):
        raise Error(
            f"{label} is no mapping from input names to arrays, but {type(sample).__name__}"
        )
    try:
        feed = interface.accept(sample)
    except Error as error:
        raise Error(f"{label}: {error}") from None
    feed = {name: np.asarray(x) if hasattr(x, "dtype") else x for name, x in feed.items()}
    arrays = {name: x for name, x in feed.items() if isinstance(x, np.ndarray)}
    for name, array in arrays.items():
        if is_float(array.dtype) and np.isnan(array).any():
            raise Error(f"{label}: the input {name!r} holds a NaN")
    if arrays and not any(array.size for array in arrays.values()):
        raise Error(f"{label} is empty")
    return feed
