"""Writes tensors to an .npz file as they come, under keys that are safe as file names."""

from __future__ import annotations

import contextlib
import hashlib
import urllib.parse
import zipfile
from collections.abc import Callable, Iterator

import numpy as np

from jaxgraph import atomic
from jaxgraph.debug.wiring import Key

_LONGEST_KEY = 200


def safe_key(key: Key) -> str:
    """`/a/b` in iteration 2 is `%2Fa%2Fb@2`. Different tensors get different keys."""
    name, iteration = key
    text = urllib.parse.quote(name, safe="", errors="surrogateescape")
    text = "%2E" + text[1:] if text.startswith(".") else text
    text += "".join(f"@{i}" for i in iteration)
    if len(text) <= _LONGEST_KEY:
        return text
    return f"{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}+{text[-_LONGEST_KEY:]}"


@contextlib.contextmanager
def writing(path: atomic.PathLike) -> Iterator[Callable[[str, np.ndarray], None]]:
    with atomic.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def write(key: str, array: np.ndarray) -> None:
            # The format knows neither Python strings nor types such as bfloat16.
            if array.dtype == np.object_:
                array = array.astype(str)
            elif array.dtype.isbuiltin == 2:
                array = array.astype(np.float32)
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)

        yield write
