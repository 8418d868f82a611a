"""From a path, bytes or a message to a `SourceModel`."""

from __future__ import annotations

import dataclasses
import io
import os
import stat
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from jaxgraph.converters.reading import formats
from jaxgraph.converters.reading.parse import parse_model
from jaxgraph.converters.reading.source import SourceGraph, SourceModel
from jaxgraph.converters.reading.tensors import TensorReader
from jaxgraph.converters.reading.wire import MalformedError, split_weights
from jaxgraph.errors import Error
from jaxgraph.limits import DEFAULT_LIMITS, Limits, exhaustion_as_error

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


class _Content(NamedTuple):
    proto: onnx.ModelProto
    weights: dict[int, np.ndarray]  # lifted out of the message
    is_binary: bool = False


class Overrides(NamedTuple):
    """What takes the place of what a model says."""

    data_folder: Path | None = None
    initializers: Mapping[str, np.ndarray] = {}
    sizes: Mapping[tuple[str, int], int] = {}  # by an input's name and axis


OverridesOf = Callable[[onnx.ModelProto], Overrides]


@exhaustion_as_error
def read_model(
    source: Source,
    opaque: Container[tuple[str, str]] = (),
    limits: Limits = DEFAULT_LIMITS,
    overrides: OverridesOf | None = None,
) -> SourceModel:
    """Local functions are inlined, but for the (domain, name) pairs in `opaque`."""
    path: Path | None = None
    if isinstance(source, onnx.ModelProto):
        content = _Content(source, {})
    elif isinstance(source, bytes | bytearray | memoryview):
        content = _read(io.BytesIO(source), "the data", "")
    elif isinstance(source, str | os.PathLike):
        given = Path(os.fsdecode(source))
        path, content = given.absolute(), _read_file(given)
    else:
        raise Error(f"expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not content.proto.HasField("graph"):
        raise Error(f"{path or 'the data'} is not an ONNX model, or is cut off: it has no graph")
    folder, initializers, sizes = overrides(content.proto) if overrides else Overrides()
    reader = TensorReader(path, limits, folder, initializers)
    model = parse_model(content.proto, reader, content.weights, opaque, limits)
    binary = path if content.is_binary else None
    graph = _with_sizes(model.graph, sizes)
    return dataclasses.replace(model, graph=graph, path=binary, files=reader.files())


def _with_sizes(graph: SourceGraph, sizes: Mapping[tuple[str, int], int]) -> SourceGraph:
    inputs = dict(graph.inputs)
    for name in {name for name, _ in sizes}:
        shape = (sizes.get((name, i), dim) for i, dim in enumerate(inputs[name].shape or ()))
        inputs[name] = dataclasses.replace(inputs[name], shape=tuple(shape))
    return dataclasses.replace(graph, inputs=inputs)


def _read_file(path: Path) -> _Content:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise Error(f"cannot read {path}: it is a folder{_models_in(path)}")
        if not stat.S_ISREG(mode):  # opening a pipe could wait for ever
            raise Error(f"cannot read {path}: it is a pipe or a device, not a regular file")
        file = path.open("rb")
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path!s:.500}: {getattr(error, 'strerror', error)}") from None
    try:
        with file:
            return _read(file, str(path), path.suffix)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def _models_in(folder: Path) -> str:
    found = sorted(str(each) for pattern in ("*.onnx", "*/*.onnx") for each in folder.glob(pattern))
    return f". Did you mean {' or '.join(found[:3])}?" if found else ""


def _read(file: BinaryIO, subject: str, suffix: str) -> _Content:
    head = file.read(formats.HEAD)
    if not head:
        raise Error(f"{subject} is not an ONNX model: it is empty")
    if what := formats.instead_of_model(head):
        raise Error(f"{subject} is not an ONNX model. It looks like {what}")
    if form := formats.form_of(head, suffix):
        if file.seek(0, io.SEEK_END) > onnx.checker.MAXIMUM_PROTOBUF:
            raise Error(f"{subject} is text, and too large for a model in that form")
        file.seek(0)
        return _Content(formats.parse(file.read(), form, subject), {})
    try:
        message, weights = split_weights(file)
        return _Content(onnx.ModelProto.FromString(message), weights, is_binary=True)
    except (MalformedError, DecodeError) as error:
        if "MaxDepth" in str(error):
            raise Error(
                f"{subject} is nested deeper than protobuf reads, which is about 32 subgraphs. "
                "No limit of jaxgraph's changes that."
            ) from None
        raise Error(f"{subject} is not an ONNX model: {error}") from None
