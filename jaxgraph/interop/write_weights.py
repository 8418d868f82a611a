"""Writes a model again with other values for some of its initializers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import GraphProto, TensorProto, numpy_helper

from jaxgraph.converters.export import saving
from jaxgraph.converters.reading import formats
from jaxgraph.converters.reading.files import Source, read_model
from jaxgraph.converters.reading.source import with_subgraphs
from jaxgraph.converters.reading.tensors import TensorReader, numpy_dtype
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.interop import trainable
from jaxgraph.ir.constants import Literal
from jaxgraph.ir.types import TensorType, is_float
from jaxgraph.util.atomic import ModelFiles, PathLike

_LARGE = 1024  # bytes. Runtimes want shapes and the like inside the model.
_DATA_FIELDS = (
    *("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"),
    *("external_data", "data_location"),
)

_Stored = TensorProto | onnx.SparseTensorProto


def write_weights(source: Source, weights: Mapping[str, Any], path: PathLike) -> None:
    """Write the model `source` to `path`, with `weights` in place of the initializers so named.

    Each is converted to its initializer's element type, and all else is kept. `path` may be
    `source`, even while that is loaded. Past 2 GB, the weights go into a second file beside it.
    """
    if not isinstance(weights, Mapping):
        raise Error(f"weights must be a mapping from names to arrays, not {type(weights).__name__}")
    model, reader, copies, files = _open(source)
    target = saving.checked_path(path, files)
    stored = _initializers(model)
    for name, original in copies.items():
        if name in weights or original in weights:
            stored[name] = model.graph, _store_copy(model.graph, name, stored[original][1])

    contents = []
    for name, given in weights.items():
        if name not in stored:
            raise Error(f"the model has no initializer {name!r}.{did_you_mean(str(name), stored)}")
        tensor = _dense(*stored[name])
        contents.append((tensor, saving.raw_bytes(_converted(name, given, tensor))))
        _clear(tensor)
    for tensor in _tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL or len(tensor.raw_data) >= _LARGE:
            contents.append((tensor, saving.raw_bytes(reader.read(tensor))))
            _clear(tensor)

    fits = model.ByteSize() + saving.stored_size(contents) <= saving.LARGEST_FILE
    for tensor, raw in contents:
        if fits or raw.size < _LARGE:
            tensor.raw_data = raw.tobytes()
    external = [(tensor, raw) for tensor, raw in contents if not tensor.HasField("raw_data")]
    saving.save(model, external, target, files)


def _open(source: Source) -> tuple[onnx.ModelProto, TensorReader, dict[str, str], ModelFiles]:
    """A message of our own, a reader for its external data, its `trainable.copies`, its files."""
    loaded = read_model(source)  # refuses whatever `load` does
    model, file = onnx.ModelProto(), loaded.files.model
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
    else:
        data = file.read_bytes() if file else bytes(source)  # type: ignore[arg-type]
        if form := formats.form_of(data[: formats.HEAD], file.suffix if file else ""):
            model = formats.parse(data, form, "the model")
        else:
            model.ParseFromString(data)
    return model, TensorReader(file), trainable.copies(loaded.graph), loaded.files


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def _initializers(model: onnx.ModelProto) -> dict[str, tuple[GraphProto, _Stored]]:
    """By the names that loading gives them, which tell apart those of sibling subgraphs.

    To learn these, it loads a model in which each initializer holds only its own number.
    """
    numbered = onnx.ModelProto()
    numbered.CopyFrom(model)
    for tensor in _tensors(numbered):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(np.zeros((), np.float32), tensor.name))
    places: list[tuple[GraphProto, _Stored]] = []
    for graph, twin in zip(_graphs(model.graph), _graphs(numbered.graph), strict=True):
        del twin.initializer[:], twin.sparse_initializer[:]
        stored: list[_Stored] = [*graph.initializer, *graph.sparse_initializer]
        for each in stored:
            twin.initializer.append(numpy_helper.from_array(np.array(len(places)), _name(each)))
            places.append((graph, each))
    graphs = with_subgraphs(read_model(numbered).graph)
    return {
        name: places[number.array.item()]
        for graph in graphs
        for name, number in graph.constants.items()
        if isinstance(number, Literal) and not trainable.is_local_to_function(name)
    }


def _name(stored: _Stored) -> str:
    return stored.name if isinstance(stored, TensorProto) else stored.values.name


def _store_copy(graph: GraphProto, name: str, original: _Stored) -> _Stored:
    """Gives a parameter that was only an Identity of an equal one an initializer of its own."""
    graph.node.remove(next(node for node in graph.node if name in node.output))
    is_dense = isinstance(original, TensorProto)
    copy: Any = (graph.initializer if is_dense else graph.sparse_initializer).add()
    copy.CopyFrom(original)
    (copy if is_dense else copy.values).name = name
    return copy


def _dense(graph: GraphProto, stored: _Stored) -> TensorProto:
    if isinstance(stored, TensorProto):
        return stored
    values = stored.values
    tensor = graph.initializer.add(name=values.name, data_type=values.data_type, dims=stored.dims)
    graph.sparse_initializer.remove(stored)
    return tensor


def _converted(name: str, given: Any, tensor: TensorProto) -> np.ndarray:
    wanted = TensorType(numpy_dtype(tensor.data_type), tensor.dims)
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as error:
        raise Error(f"the weight {name!r} is not an array: {error}") from None
    is_convertible = array.dtype == wanted.dtype or (is_float(array.dtype) and wanted.is_float)
    if array.shape != wanted.shape or not is_convertible or array.dtype == np.object_:
        raise Error(f"the weight {name!r} must be {wanted}, not {TensorType.of(array)}")
    with np.errstate(over="ignore"):
        result = array.astype(wanted.dtype, copy=False)
    if result is not array and (np.isfinite(result) != np.isfinite(array)).any():
        raise Error(f"the weight {name!r} has values beyond the range of {wanted.dtype}")
    return result


def _tensors(message: Message) -> Iterator[TensorProto]:
    """All of them: initializers, attributes, the parts of sparse ones, and those in functions."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if isinstance(value, Message) else value:
                yield from _tensors(each)


def _clear(tensor: TensorProto) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)  # type: ignore[arg-type]
