"""From a path, bytes or a message to a `SourceModel`."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Container
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from jaxgraph.converters.parse import parse_model
from jaxgraph.converters.source import SourceModel
from jaxgraph.converters.tensors import TensorReader
from jaxgraph.converters.wire import MalformedError, split_weights
from jaxgraph.errors import Error

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


def read_model(source: Source, opaque: Container[tuple[str, str]] = ()) -> SourceModel:
    """Local functions are inlined, but for the (domain, name) pairs in `opaque`."""
    path: Path | None = None
    weights: dict[int, np.ndarray] = {}
    if isinstance(source, onnx.ModelProto):
        proto = source
    elif isinstance(source, bytes | bytearray | memoryview):
        proto, weights = _read_binary(io.BytesIO(source), "the data")
    elif isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        proto, weights = _read_file(Path(source))
    else:
        raise Error(f"expected a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not proto.HasField("graph"):
        raise Error(f"{path or 'the data'} is not an ONNX model: it has no graph")
    model = parse_model(proto, TensorReader(path), weights, opaque)
    is_binary = path is not None and path.suffix.lower() != ".onnxtxt"
    return dataclasses.replace(model, path=path) if is_binary else model


def _read_file(path: Path) -> tuple[onnx.ModelProto, dict[int, np.ndarray]]:
    try:
        if path.suffix.lower() == ".onnxtxt":
            return onnx.parser.parse_model(path.read_text("utf-8-sig")), {}
        with path.open("rb") as file:
            return _read_binary(file, str(path))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except (onnx.parser.ParseError, UnicodeDecodeError) as error:
        raise Error(f"{path} is not in ONNX's text syntax: {error}") from None


def _read_binary(file: BinaryIO, subject: str) -> tuple[onnx.ModelProto, dict[int, np.ndarray]]:
    try:
        message, weights = split_weights(file)
        return onnx.ModelProto.FromString(message), weights
    except (MalformedError, DecodeError) as error:
        raise Error(f"{subject} is not an ONNX model: {error}") from None
