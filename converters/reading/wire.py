"""Lifts large initializers out of a serialized model before protobuf parses it.

Parsed whole, a model holds its weights three times: as the file's bytes, as the message, and as
arrays. Here each is read once, into memory that XLA's CPU runtime can use without a copy.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx

from jaxgraph.util.memory import aligned_bytes

# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_PATH_TO_WEIGHTS = (7, 5, 9)
_LARGE = 4096
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class MalformedError(Exception):
    pass


class _Field(NamedTuple):
    number: int | None  # None unless it is length-delimited
    start: int
    payload: int
    end: int


def split_weights(file: BinaryIO) -> tuple[bytes, dict[int, np.ndarray]]:
    """The model without large `raw_data`, and that data by the initializer's position."""
    weights: dict[int, np.ndarray] = {}
    initializers_seen = 0

    def without_weights(start: int, end: int, depth: int) -> bytes:
        nonlocal initializers_seen
        kept = []
        for field in _fields(file, start, end):
            is_on_path = field.number == _PATH_TO_WEIGHTS[depth]
            is_large = field.end - field.payload >= _LARGE
            if is_on_path and (depth == 0 or (depth == 1 and is_large)):
                inner = without_weights(field.payload, field.end, depth + 1)
                kept += [_varint(_PATH_TO_WEIGHTS[depth] << 3 | _DELIMITED), _varint(len(inner))]
                kept.append(inner)
            elif is_on_path and is_large:
                weights[initializers_seen] = data = aligned_bytes(field.end - field.payload)
                file.seek(field.payload)
                if file.readinto(data) != data.size:  # type: ignore[attr-defined]
                    raise MalformedError("it shrank while being read")
            else:
                file.seek(field.start)
                kept.append(file.read(field.end - field.start))
            initializers_seen += is_on_path and depth == 1
        return b"".join(kept)

    return without_weights(0, file.seek(0, io.SEEK_END), 0), weights


def with_weights(
    model: onnx.ModelProto, weights: Iterable[tuple[onnx.TensorProto, np.ndarray]]
) -> list[bytes | memoryview]:
    """The pieces of a model's file, with these tensors and their bytes added to its graph."""
    graph_field, initializer_field, data_field = _PATH_TO_WEIGHTS

    def delimited(number: int, pieces: list[bytes | memoryview]) -> list[bytes | memoryview]:
        return [_varint(number * 8 + _DELIMITED) + _varint(sum(map(len, pieces))), *pieces]

    whole = model.SerializeToString()
    graph = next(x for x in _fields(io.BytesIO(whole), 0, len(whole)) if x.number == graph_field)
    inner: list[bytes | memoryview] = [whole[graph.payload : graph.end]]
    for tensor, raw in weights:
        data = delimited(data_field, [raw.data])
        inner += delimited(initializer_field, [tensor.SerializeToString(), *data])
    return [whole[: graph.start], *delimited(graph_field, inner), whole[graph.end :]]


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        file.seek(position)
        number, kind = divmod(_read_varint(file), 8)
        if not number:  # such as the zeros that an unfinished download ends in
            raise MalformedError("it is damaged, or is not in protobuf's format")
        if kind in _FIXED_WIDTHS:
            length = _FIXED_WIDTHS[kind]
        elif kind in (_VARINT, _DELIMITED):
            length = _read_varint(file) * (kind == _DELIMITED)
        else:
            raise MalformedError("it is not in protobuf's format")
        payload = file.tell()
        if payload + length > end:
            raise MalformedError("it is cut off, or is not in protobuf's format")
        yield _Field(number if kind == _DELIMITED else None, position, payload, payload + length)
        position = payload + length


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            raise MalformedError("it is cut off")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise MalformedError("it is not in protobuf's format")


def _varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
