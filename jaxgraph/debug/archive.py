"""Arrays in .npy and .npz files. Nothing is ever unpickled."""

from __future__ import annotations

import contextlib
import hashlib
import urllib.parse
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxgraph.errors import Error
from jaxgraph.util import atomic

_LONGEST_KEY = 200
_PLAIN_KINDS = "biufcSU"


def safe_key(name: str, iteration: tuple[int, ...] = ()) -> str:
    """A file name: `/a/b` in iteration 2 is `%2Fa%2Fb@2`. Different tensors get different keys."""
    text = urllib.parse.quote(name, safe="", errors="surrogateescape")
    text = "%2E" + text[1:] if text.startswith(".") else text
    text += "".join(f"@{i}" for i in iteration)
    if len(text) <= _LONGEST_KEY:
        return text
    return f"{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}+{text[-_LONGEST_KEY:]}"


@contextlib.contextmanager
def writing(path: atomic.PathLike) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Gives a function that adds an array to an .npz file, so that none need be held."""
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


def read(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return _plain(content)
            return {key: _plain(array) for key, array in content.items()}
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError as error:
        raise Error(f"cannot read {path}: {error}") from None
    except Exception:  # those of zipfile, of each decompressor and of the header's parser
        raise Error(f"{path} is not an .npy or .npz file of plain arrays, or is damaged") from None


def _plain(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in _PLAIN_KINDS:
        raise TypeError(array.dtype)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write_outputs(path: atomic.PathLike, outputs: Mapping[str, Any]) -> None:
    """A sequence's elements are `name.0`, `name.1`, and an empty optional is left out."""
    with writing(path) as write:
        for name, value in outputs.items():
            items = {name: value} if value is not None else {}
            if isinstance(value, list):
                items = {f"{name}.{index}": item for index, item in enumerate(value)}
                if taken := sorted(items.keys() & outputs.keys()):
                    raise Error(f"{taken[0]!r} is an output, and also the key of part of {name!r}")
            for key, array in items.items():
                if not isinstance(array, np.ndarray):
                    raise Error(f"the output {name!r} is not a tensor, so .npz cannot hold it")
                write(key, array)


def as_outputs(arrays: Mapping[str, np.ndarray], names: Collection[str]) -> dict[str, Any]:
    """The arrays by output name: undoes `write_outputs` and `safe_key`. Other keys stay."""
    escaped = {safe_key(name): name for name in names}
    found: dict[str, Any] = {
        key if key in names else escaped.get(key, key): array for key, array in arrays.items()
    }
    for name in [name for name in names if name not in found]:
        items: list[np.ndarray] = []
        while (key := f"{name}.{len(items)}") in found and key not in names:
            items.append(found.pop(key))
        found |= {name: items} if items else {}
    return found
