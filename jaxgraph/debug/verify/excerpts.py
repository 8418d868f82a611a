"""Some of a model's nodes as a model of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxgraph.converters.reading.source import Declared, SourceGraph, SourceNode, walk
from jaxgraph.ir.constants import Constant
from jaxgraph.ops.folding import evaluate


def free_names(nodes: Sequence[SourceNode]) -> list[str]:
    made = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(name for node in nodes for name in node.reads if name not in made))


def excerpt(
    nodes: Sequence[SourceNode],
    outputs: Sequence[str],
    feed: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> SourceGraph:
    """A graph of these nodes. What they read from outside is in `feed`, or else in `constants`."""
    used = {name: constants[name] for name in free_names(nodes) if name not in feed}
    inputs = {name: declared(data) for name, data in feed.items()}
    return SourceGraph(inputs, tuple(outputs), (Declared(),) * len(outputs), tuple(nodes), used, ())


def declared(data: Any) -> Declared:
    if isinstance(data, list):
        return Declared("sequence", element=Declared(dtype=data[0].dtype if data else None))
    return Declared("tensor", data.dtype, data.shape) if hasattr(data, "dtype") else Declared()


def content(constant: Constant | np.ndarray) -> np.ndarray:
    return constant if isinstance(constant, np.ndarray) else evaluate(constant)


def to_model(graph: SourceGraph) -> onnx.ModelProto:
    opsets: dict[str, int] = {}
    for node in walk(graph.nodes):
        for domain, version in node.opsets.items():
            opsets[domain] = min(version, opsets.get(domain, version))
    imports = [helper.make_opsetid(*pair) for pair in (opsets or {"": 17}).items()]
    version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 10)
    return helper.make_model(_graph(graph), opset_imports=imports, ir_version=version)


def _graph(graph: SourceGraph) -> onnx.GraphProto:
    nodes, ids = [], set()
    for node in graph.nodes:
        proto = node.to_proto()
        proto.name = "" if node.id in ids else node.id
        ids.add(node.id)
        for name, value in node.attrs.items():
            if isinstance(value, SourceGraph):
                proto.attribute.append(helper.make_attribute(name, _graph(value)))
            elif node.op_type == "Constant" and isinstance(value, np.ndarray):
                tensor = numpy_helper.from_array(value)
                proto.attribute.append(helper.make_attribute("value", tensor))
            elif node.op_type == "Constant":
                proto.attribute.append(helper.make_attribute(name, value))
        nodes.append(proto)
    return helper.make_graph(
        nodes,
        "excerpt",
        [_value_info(*pair) for pair in graph.inputs.items()],
        [_value_info(*pair) for pair in zip(graph.outputs, graph.output_types, strict=True)],
        [numpy_helper.from_array(content(each), name) for name, each in graph.constants.items()],
    )


def _value_info(name: str, type: Declared) -> onnx.ValueInfoProto:
    proto = _type(type)
    return onnx.ValueInfoProto(name=name, type=proto)


def _type(type: Declared) -> onnx.TypeProto | None:
    if type.dtype is not None:
        return helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(type.dtype), type.shape
        )
    inner = type.element and _type(type.element)
    wrap = {
        "sequence": helper.make_sequence_type_proto,
        "optional": helper.make_optional_type_proto,
    }
    return wrap[type.kind](inner) if inner and type.kind in wrap else None
