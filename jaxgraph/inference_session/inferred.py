"""The types of a model's outputs by ONNX's shape inference, which ONNX Runtime reports too."""

from __future__ import annotations

import dataclasses
from collections.abc import Container

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from jaxgraph.converters.reading.source import Declared, SourceGraph, SourceNode, walk
from jaxgraph.converters.reading.tensors import LARGEST_LITERAL, declared_type
from jaxgraph.ir.constants import Constant
from jaxgraph.ops.folding import evaluate


def output_types(graph: SourceGraph) -> list[Declared]:
    opsets = {"": onnx.defs.onnx_opset_version()}
    opsets |= {node.domain: node.opset for node in walk(graph.nodes)}
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    try:
        weights: list[onnx.ValueInfoProto] = []
        proto = _without_weights(graph, weights)
        proto.input.extend(weights)
        for output in proto.output:  # ONNX would keep a declaration that is wrong
            output.ClearField("type")
        model = helper.make_model(proto, opset_imports=imports)
        found = shape_inference.infer_shapes(model, data_prop=True).graph.output
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return list(graph.output_types)
    names = {dim for each in graph.inputs.values() for dim in _tensor(each).shape or ()}
    inferred = (declared_type(each.type) for each in found)
    return [_merged(*each, names) for each in zip(graph.output_types, inferred, strict=True)]


def _tensor(declared: Declared) -> Declared:
    return _tensor(declared.element) if declared.element else declared


def _merged(declared: Declared, inferred: Declared, names: Container[object]) -> Declared:
    """A size comes before a name. `names` are the model's own: the inference makes up others."""
    if declared.kind != "tensor":
        return declared
    if inferred.kind != "tensor" or inferred.shape is None:
        return declared if declared.dtype else inferred
    shape = tuple(dim if isinstance(dim, int) or dim in names else None for dim in inferred.shape)
    if declared.shape is not None and len(declared.shape) != len(shape):
        return dataclasses.replace(declared, shape=None)
    pairs = list(zip(declared.shape or shape, shape, strict=True))
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        shape = tuple(a if a == b else None for a, b in pairs)
    else:
        shape = tuple(b if a is None or isinstance(b, int) else a for a, b in pairs)
    return Declared("tensor", declared.dtype or inferred.dtype, shape)


def _without_weights(graph: SourceGraph, weights: list[onnx.ValueInfoProto]) -> onnx.GraphProto:
    """`weights` gains them, also those of subgraphs, to be inputs of the outermost graph."""
    proto = onnx.GraphProto(name="graph")
    proto.input.extend(helper.make_value_info(k, _type(x)) for k, x in graph.inputs.items())
    constants = {k: x for k, x in graph.constants.items() if k not in graph.inputs}
    for node in graph.nodes:
        if node.op_type == "Constant" and isinstance(node.attrs.get("value"), np.ndarray):
            constants[node.outputs[0]] = node.attrs["value"]
        else:
            proto.node.append(_node(node, weights))
    for name, constant in constants.items():
        type = constant.type if isinstance(constant, Constant) else constant
        if type.size <= LARGEST_LITERAL and type.dtype != np.object_:
            array = constant if isinstance(constant, np.ndarray) else evaluate(constant)
            proto.initializer.append(numpy_helper.from_array(array, name))
        else:
            declared = Declared("tensor", type.dtype, type.shape)
            weights.append(helper.make_value_info(name, _type(declared)))
    computed = {name for node in proto.node for name in node.output}
    for name, declared in zip(graph.outputs, graph.output_types, strict=True):
        if name not in computed:  # ONNX infers only what a node computes
            proto.node.append(helper.make_node("Identity", [name], [name := f"{name} as output"]))
        proto.output.append(helper.make_value_info(name, _type(declared)))
    return proto


def _node(node: SourceNode, weights: list[onnx.ValueInfoProto]) -> onnx.NodeProto:
    proto = node.to_proto()
    for name, value in node.attrs.items():
        if isinstance(value, SourceGraph):
            proto.attribute.append(helper.make_attribute(name, _without_weights(value, weights)))
        elif node.op_type == "Constant" and name != "sparse_value" and value != ():
            proto.attribute.append(helper.make_attribute(name, value))
    return proto


def _type(declared: Declared) -> onnx.TypeProto:
    if declared.element is None:
        if declared.dtype is None:
            return onnx.TypeProto()
        element = helper.np_dtype_to_tensor_dtype(declared.dtype)
        return helper.make_tensor_type_proto(element, declared.shape)
    if declared.kind == "map":
        return helper.make_map_type_proto(declared.key, _type(declared.element))
    is_sequence = declared.kind == "sequence"
    make = helper.make_sequence_type_proto if is_sequence else helper.make_optional_type_proto
    return make(_type(declared.element))
