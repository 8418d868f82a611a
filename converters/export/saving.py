"""Gives a model its weights, inside it or in a second file, and writes it atomically.

The second file is named after its content. So it never overwrites data that the model being
replaced needs, or that is memory-mapped, and one rename switches from the old pair to the new.
"""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxgraph.converters.export.writer import utf8
from jaxgraph.converters.reading.formats import form_named_by
from jaxgraph.errors import Error
from jaxgraph.ops.cast import bit_width
from jaxgraph.util import atomic

LARGEST_FILE = onnx.checker.MAXIMUM_PROTOBUF  # bytes
_ALIGNMENT = 4096  # lets a runtime map each tensor
_FRAMING = 16  # bytes that protobuf may add around one tensor and its data


def finish(
    model: onnx.ModelProto,
    weights: Mapping[str, np.ndarray],
    path: Path | None,
    source: atomic.ModelFiles,
) -> None:
    contents = []
    for name, array in weights.items():
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = model.graph.initializer.add(name=name, data_type=element_type, dims=array.shape)
        contents.append((tensor, raw_bytes(array)))
    if path is None or model.ByteSize() + stored_size(contents) <= LARGEST_FILE:
        while contents:
            tensor, raw = contents.pop()
            tensor.raw_data = raw.tobytes()
    if path is not None:
        save(model, contents, path, source)


def stored_size(contents: list[tuple[onnx.TensorProto, np.ndarray]]) -> int:
    return sum(raw.size + _FRAMING for _, raw in contents)


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The bytes that ONNX stores, without a copy where the array has them."""
    if bit_width(array.dtype) < 8:
        return np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checked_path(path: atomic.PathLike, source: atomic.ModelFiles) -> Path:
    """A place for a binary model. It may be that of `source` itself, but not of its data."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected a path to write to, not {type(path).__name__}")
    path = atomic.as_path(path)
    for suffix in path.suffix, Path(os.path.realpath(path)).suffix:
        if form_named_by(suffix):
            raise Error(
                f"cannot write {path}: {suffix} names a text form, and models are exported in the "
                "binary format, as .onnx"
            )
    source.spare(path, may_be_model=True)
    return path


def save(
    model: onnx.ModelProto,
    external: list[tuple[onnx.TensorProto, np.ndarray]],
    path: Path,
    source: atomic.ModelFiles,
) -> None:
    earlier = _data_files_of(path)
    if not source.is_model(path):  # it may be a copy of the model there, and share its data
        earlier = [each for each in earlier if not source.holds_data(each)]
    data = _lay_out(external, path) if external else None
    with contextlib.ExitStack() as undo:
        with atomic.replacing(path) as file:
            file.write(model.SerializeToString())
            if data is not None:
                if not data.exists():
                    undo.callback(_remove, data)
                with atomic.replacing(data) as data_file:
                    for _, raw in external:
                        data_file.write(bytes(-data_file.tell() % _ALIGNMENT))
                        data_file.write(raw.data)
        undo.pop_all()
    for stale in earlier:
        if stale != data:
            _remove(stale)


def _lay_out(external: list[tuple[onnx.TensorProto, np.ndarray]], path: Path) -> Path:
    """Points each tensor at its place in the data file, and returns that file's path."""
    digest = hashlib.sha256()
    for _, raw in external:
        digest.update(raw.size.to_bytes(8))
        digest.update(raw.data)
    location, offset = f"{utf8(path.name)}.{digest.hexdigest()[:16]}.data", 0
    for tensor, raw in external:
        offset += -offset % _ALIGNMENT
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", raw.size)):
            tensor.external_data.add(key=key, value=str(value))
        offset += raw.size
    return path.parent / location


def _data_files_of(path: Path) -> list[Path]:
    """Those that an earlier export to `path` wrote, and that the model now there names."""
    pattern = re.compile(re.escape(utf8(path.name)) + r"\.[0-9a-f]{16}\.data")
    try:
        files = [each for each in path.parent.iterdir() if pattern.fullmatch(each.name)]
        if not files or not path.is_file():
            return []
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as old:
            return [each for each in files if old.find(each.name.encode()) >= 0]
    except (OSError, ValueError):  # it is unreadable, or empty
        return []


def _remove(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
