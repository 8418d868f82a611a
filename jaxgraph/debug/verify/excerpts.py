"""Some of a model's nodes as a model of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxgraph.converters.reading.source import Declared, SourceGraph, SourceNode, walk
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.printer import printable
from jaxgraph.ops.folding import evaluate

Encoder = Callable[[np.ndarray, str], onnx.TensorProto]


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
    if isinstance(data, dict) and data:
        key, value = next(iter(data.items()))
        keys = onnx.TensorProto.STRING if isinstance(key, str) else onnx.TensorProto.INT64
        dtype = {str: object, float: np.float32}.get(type(value), type(value))
        return Declared("map", element=Declared(dtype=np.dtype(dtype)), key=keys)
    return Declared("tensor", data.dtype, data.shape) if hasattr(data, "dtype") else Declared()


def content(constant: Constant | np.ndarray) -> np.ndarray:
    return constant if isinstance(constant, np.ndarray) else evaluate(constant)


def to_model(graph: SourceGraph, encode: Encoder = numpy_helper.from_array) -> onnx.ModelProto:
    """`encode` makes each of the model's tensors from its content and its name."""
    opsets: dict[str, int] = {}
    for node in walk(graph.nodes):
        for domain, version in node.opsets.items():
            opsets[domain] = min(version, opsets.get(domain, version))
    imports = [helper.make_opsetid(*pair) for pair in (opsets or {"": 17}).items()]
    version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 10)
    return helper.make_model(_graph(graph, encode), opset_imports=imports, ir_version=version)


def _graph(graph: SourceGraph, encode: Encoder) -> onnx.GraphProto:
    nodes, ids = [], set()
    for node in graph.nodes:
        name = "" if node.id in ids else printable(node.id)
        ids.add(node.id)
        proto = helper.make_node(node.op_type, node.inputs, node.outputs, name, domain=node.domain)
        proto.attribute.extend(_attributes(node, encode))
        nodes.append(proto)
    return helper.make_graph(
        nodes,
        "excerpt",
        [_value_info(*pair) for pair in graph.inputs.items()],
        [_value_info(*pair) for pair in zip(graph.outputs, graph.output_types, strict=True)],
        [encode(content(each), name) for name, each in graph.constants.items()],
    )


def _attributes(node: SourceNode, encode: Encoder) -> Iterator[onnx.AttributeProto]:
    """The raw ones lack subgraphs and a Constant's data, and may point into the model's files."""
    raw = {each.name: each for each in node.raw_attrs}
    for name, value in node.attrs.items():
        if isinstance(value, SourceGraph):
            yield helper.make_attribute(name, _graph(value, encode))
        elif isinstance(value, np.ndarray):  # a sparse one is dense by now
            yield helper.make_attribute(name.removeprefix("sparse_"), encode(value, ""))
        elif node.op_type == "Constant":
            yield helper.make_attribute(name, value, attr_type=raw[name].type)
        else:
            yield raw[name]


def _value_info(name: str, type: Declared) -> onnx.ValueInfoProto:
    proto = _type(type)
    return onnx.ValueInfoProto(name=name, type=proto)


def _type(type: Declared) -> onnx.TypeProto | None:
    if type.dtype is not None:
        return helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(type.dtype), type.shape
        )
    inner = type.element and _type(type.element)
    wrap: dict[str, Callable[[onnx.TypeProto], onnx.TypeProto]] = {
        "sequence": helper.make_sequence_type_proto,
        "optional": helper.make_optional_type_proto,
        "map": lambda values: helper.make_map_type_proto(type.key, values),
    }
    return wrap[type.kind](inner) if inner and type.kind in wrap else None
