"""Arrays in .npy and .npz files. Nothing is ever unpickled."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxgraph import atomic
from jaxgraph.errors import Error


def read(path: Path, name: str, inputs: list[str]) -> dict[str, np.ndarray]:
    """An .npy file without a name is the model's only input, or the one that it is named after."""
    try:
        content = np.load(path, allow_pickle=False)
        if not isinstance(content, np.ndarray):
            with content:
                arrays = dict(content)
            if not name:
                return arrays
            if name not in arrays and len(arrays) != 1:
                raise Error(f"{path} has no array {name!r}, only {list(arrays)}")
            return {name: arrays.get(name, next(iter(arrays.values())))}
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise Error(f"{path} is not an .npy or .npz file of plain arrays, or is cut off") from None
    name = name or (inputs[0] if len(inputs) == 1 else path.stem if path.stem in inputs else "")
    if not name:
        raise Error(f"say which input {path} is, as NAME={path}: the model takes {inputs}")
    return {name: content}


def write(path: Path, outputs: Mapping[str, Any]) -> None:
    """As .npz. A sequence's elements are `name.0`, `name.1`, and an empty optional is left out."""
    flat: dict[str, Any] = {}
    for name, value in outputs.items():
        items = (
            enumerate(value)
            if isinstance(value, list)
            else []
            if value is None
            else [(None, value)]
        )
        flat |= {name if index is None else f"{name}.{index}": item for index, item in items}
    with atomic.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in flat.items():
            if not isinstance(array, np.ndarray):
                raise Error(f"the output {name!r} is not a tensor, so .npz cannot hold it")
            # The format knows neither Python strings nor types such as bfloat16.
            dtype = (
                str
                if array.dtype.kind == "O"
                else array.dtype
                if array.dtype.isbuiltin == 1
                else "f4"
            )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(dtype, copy=False))
