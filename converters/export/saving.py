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
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxgraph.converters.export.writer import utf8
from jaxgraph.converters.reading.formats import form_named_by
from jaxgraph.converters.reading.tensors import LARGEST_LITERAL
from jaxgraph.converters.reading.wire import with_weights
from jaxgraph.errors import Error
from jaxgraph.ops.cast import bit_width
from jaxgraph.util import atomic

LARGEST_FILE = onnx.checker.MAXIMUM_PROTOBUF  # bytes
_ALIGNMENT = 4096  # lets a runtime map each tensor
_FRAMING = 16  # bytes that protobuf may add around one tensor and its data


Contents = list[tuple[onnx.TensorProto, np.ndarray]]  # tensors without data, and their bytes


class WrittenModel:
    """A model whose large initializers are still arrays, which protobuf would copy twice."""

    def __init__(self, model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> None:
        self.model, self.weights = model, weights

    @classmethod
    def of(cls, model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> WrittenModel:
        """The small arrays become initializers at once."""
        large = {
            k: x for k, x in arrays.items() if x.size > LARGEST_LITERAL and x.dtype != np.object_
        }
        small = (
            numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in large
        )
        model.graph.initializer.extend(small)
        return cls(model, large)

    @property
    def nbytes(self) -> int:
        sizes = (x.size * bit_width(x.dtype) // 8 for x in self.weights.values())
        return self.model.ByteSize() + sum(sizes)

    def without_data(self) -> onnx.ModelProto:
        """A copy with an empty initializer for each of `weights`."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        model.graph.initializer.extend(onnx.TensorProto(name=name) for name in self.weights)
        return model

    def finish(self, path: Path | None, source: atomic.ModelFiles) -> onnx.ModelProto:
        """The whole message, which is also saved if there is a path."""
        if path is not None and (split := self.save(path, source)) is not None:
            return split
        for tensor, raw in self._contents():
            self.model.graph.initializer.append(tensor)
            self.model.graph.initializer[-1].raw_data = raw.tobytes()
        return self.model

    def save(self, path: Path, source: atomic.ModelFiles) -> onnx.ModelProto | None:
        """Returns the message if its weights went into a second file."""
        model, contents = onnx.ModelProto(), self._contents()
        model.CopyFrom(self.model)
        headings = sum(tensor.ByteSize() for tensor, _ in contents)
        if model.ByteSize() + headings + stored_size(contents) <= LARGEST_FILE:
            save(model, [], path, source, inside=contents)
            return None
        tensors = model.graph.initializer
        tensors.extend(tensor for tensor, _ in contents)
        own = tensors[len(tensors) - len(contents) :]
        save(model, [(x, raw) for x, (_, raw) in zip(own, contents, strict=True)], path, source)
        return model

    def _contents(self) -> Contents:
        return [
            (
                onnx.TensorProto(
                    name=name, data_type=helper.np_dtype_to_tensor_dtype(x.dtype), dims=x.shape
                ),
                raw_bytes(x),
            )
            for name, x in self.weights.items()
        ]


def stored_size(contents: Contents) -> int:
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
    external: Contents,
    path: Path,
    source: atomic.ModelFiles,
    inside: Iterable[tuple[onnx.TensorProto, np.ndarray]] = (),
) -> None:
    """`inside` are further initializers, for the model's own file."""
    earlier = _data_files_of(path)
    if not source.is_model(path):  # it may be a copy of the model there, and share its data
        earlier = [each for each in earlier if not source.holds_data(each)]
    data = _lay_out(external, path) if external else None
    with contextlib.ExitStack() as undo:
        with atomic.replacing(path) as file:
            for piece in with_weights(model, inside):
                file.write(piece)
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


def size_on_disk(path: Path) -> int:
    """Of a model that `save` wrote, with its data."""
    return sum(each.stat().st_size for each in (path, *_data_files_of(path)))


def _lay_out(external: Contents, path: Path) -> Path:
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
