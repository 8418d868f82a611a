"""The main graph, with the inputs and outputs that the model has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from jaxgraph.converters.export.opsets import value_info
from jaxgraph.converters.export.writer import Writer
from jaxgraph.converters.importing.frontier import DataType, ImportedStage
from jaxgraph.converters.reading.source import Declared, SourceModel
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType


def write_main_graph(
    writer: Writer,
    source: SourceModel,
    stage: ImportedStage,
    types: Mapping[str, DataType],
    into: onnx.GraphProto,
) -> None:
    inputs, graph = source.graph.inputs, stage.graph
    for name, type in types.items():
        into.input.add(name=name, type=_type_proto(name, inputs[name], type))
    for value, (name, path) in zip(graph.inputs, stage.inputs, strict=True):
        writer.names[value] = _unpacked(writer, name, inputs[name], path, into)

    declared = dict(zip(source.graph.outputs, source.graph.output_types, strict=True))
    for name, result in stage.results.items():
        if isinstance(result, int) and declared[name].kind == "tensor":
            value = graph.outputs[result]
            if value.producer is not None and not value.producer.is_constant:
                writer.names.setdefault(value, name)
    writer.write(graph, into)

    producers = source.producers()

    def pack(name: str, kind: Declared, result: Any, symbols: list[str]) -> None:
        def element(item: Any) -> str:
            if isinstance(item, int):
                return writer.names[graph.outputs[item]]
            inner = writer.tensors.claim((), name)
            pack(inner, kind.element or Declared(), item, symbols)
            return inner

        if kind.kind == "optional" and result is None:
            empty = _type_proto(name, kind, None).optional_type.elem_type
            writer.add(into, "Optional", [], [name], symbols, type=empty)
        elif kind.kind == "optional":
            writer.add(into, "Optional", [element(result)], [name], symbols)
        elif result == []:
            dtype = _type_proto(name, kind, ()).sequence_type.elem_type.tensor_type.elem_type
            writer.add(into, "SequenceEmpty", [], [name], symbols, dtype=dtype)
        elif isinstance(result, list):
            writer.add(into, "SequenceConstruct", list(map(element, result)), [name], symbols)
        elif element(result) != name:
            writer.add(into, "Identity", [element(result)], [name], symbols)

    def type_of(result: Any) -> DataType:
        if isinstance(result, list):
            return tuple(map(type_of, result))
        return None if result is None else graph.outputs[result].type

    known = dict(types) | {name: TensorType.of(text) for name, text in stage.strings.items()}
    for name, result in stage.results.items():
        if name not in known:
            known[name] = type_of(result)
            pack(name, declared[name], result, [producers[name]] if name in producers else [])
    for name in source.graph.outputs:
        into.output.add(name=name, type=_type_proto(name, declared[name], known[name]))


def _unpacked(
    writer: Writer, name: str, declared: Declared, path: tuple[int, ...], into: onnx.GraphProto
) -> str:
    """The tensor at `path` in an input that may be a sequence or an optional."""
    if declared.element is None:
        return name
    inner = writer.tensors.claim((), name)
    if declared.kind == "optional":
        writer.add(into, "OptionalGetElement", [name], [inner])
        return _unpacked(writer, inner, declared.element, path, into)
    writer.add(into, "SequenceAt", [name, writer.index(path[0])], [inner])
    return _unpacked(writer, inner, declared.element, path[1:], into)


def _type_proto(name: str, declared: Declared, actual: DataType) -> onnx.TypeProto:
    """The declared type, with the compiled shapes where there are any."""
    element = declared.element or Declared()
    if declared.kind == "optional":
        return helper.make_optional_type_proto(_type_proto(name, element, actual))
    if isinstance(actual, TensorType):
        return value_info(name, actual).type
    if isinstance(actual, tuple) or declared.kind == "sequence":
        items = (
            {x for x in actual if isinstance(x, TensorType)} if isinstance(actual, tuple) else set()
        )
        if len(items) > 1:
            element = Declared(dtype=items.pop().dtype)
            items.clear()
        return helper.make_sequence_type_proto(_type_proto(name, element, next(iter(items), None)))
    if declared.kind != "tensor" or declared.dtype is None:
        raise Error(f"cannot export {name!r}, which is a {declared}")
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(declared.dtype))
    return helper.make_tensor_type_proto(element_type, declared.shape)
