"""Chooses the opset of an exported model, and brings the nodes that were kept whole up to it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from jaxgraph.converters.export.registry import FUSED_OPSET, OLDEST_OPSET, Call
from jaxgraph.converters.export.value_types import type_proto
from jaxgraph.converters.importing.registry import find_schema
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.folding import evaluate

NEWEST_RUNNABLE_OPSET = 28  # by ONNX Runtime 1.32

# The first opset in which the ops that exporters write accept the type.
_TYPE_SINCE = {
    "bfloat16": 22,
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    "int2": 25,
    "uint2": 25,
    "float6_e2m3fn": 28,
    "float6_e3m2fn": 28,
}


def choose_opset(graph: Graph) -> int:
    """The oldest that holds the graph, or one with the fused ops if that changes no kept node.

    Runtimes lack kernels for the newer versions of many rare ops.
    """
    nodes = list(graph.walk())
    calls = [node.attrs["call"] for node in nodes if "call" in node.attrs]
    kept = {(call.proto.op_type, call.opset) for call in calls if not call.proto.domain}
    values = [*graph.inputs, *(value for node in nodes for value in node.outputs)]
    needs = [_TYPE_SINCE.get(dtype.name, 0) for dtype in {value.dtype for value in values}]
    oldest = max([OLDEST_OPSET, *needs, *(_version(*each) for each in kept)])
    is_stable = all(_version(op, oldest) == _version(op, FUSED_OPSET) for op, _ in kept)
    return max(oldest, FUSED_OPSET) if is_stable else oldest


def _version(op_type: str, opset: int) -> int:
    schema = find_schema("", op_type, opset)
    return schema.since_version if schema else 0


def value_info(name: str, type: TensorType) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_proto(type))


def is_unchanged(op_type: str, old: int, new: int) -> bool:
    return _version(op_type, old) == _version(op_type, new)


def in_opset(node: Node, opset: int) -> Sequence[onnx.NodeProto]:
    """The ONNX nodes that do the node's work. They read in0, in1, ... and write out0, out1, ..."""
    call: Call = node.attrs["call"]
    proto = onnx.NodeProto()
    proto.CopyFrom(call.proto)
    for prefix, names in (("in", proto.input), ("out", proto.output)):
        for number, position in enumerate([i for i, name in enumerate(names) if name]):
            names[position] = f"{prefix}{number}"
    is_own = proto.domain or not _version(proto.op_type, call.opset)  # a runtime's or the user's
    if is_own or is_unchanged(proto.op_type, call.opset, opset):
        return [proto]
    if proto.op_type == "Shape" and not proto.attribute:  # ONNX's converter has no way down for it
        return [proto]
    if node.bodies:  # control flow has only gained types, but for Scan, which lost its batch axis
        if _version(proto.op_type, opset) and (
            proto.op_type != "Scan" or min(call.opset, opset) > 8
        ):
            return [proto]
        raise Error(f"opset {opset} cannot hold the {proto.op_type} at {list(node.symbols)}")
    try:
        return _converted(node, proto, call.opset, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, Error) as error:
        raise Error(
            f"cannot export the nodes {list(node.symbols)}: {proto.op_type} of opset {call.opset} "
            f"has no equal in opset {opset}: {error}"
        ) from None


def _converted(node: Node, proto: onnx.NodeProto, old: int, new: int) -> list[onnx.NodeProto]:
    inputs = [value_info(f"in{i}", value.type) for i, value in enumerate(node.inputs)]
    outputs = [value_info(f"out{i}", value.type) for i, value in enumerate(node.outputs)]
    # An older opset may want as an attribute what is an input here.
    literals = {
        f"in{i}": x.literal
        for i, x in enumerate(node.inputs)
        if new < old and x.literal is not None
    }
    tensors = [numpy_helper.from_array(array, name) for name, array in literals.items()]
    graph = helper.make_graph([proto], "kept", inputs, outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", old)])
    graph = onnx.version_converter.convert_version(model, new).graph
    made = [each for each in graph.initializer if each.name not in literals]
    nodes = [helper.make_node("Constant", [], [each.name], value=each) for each in made]
    nodes += graph.node
    if missing := [each.op_type for each in nodes if not _version(each.op_type, new)]:
        raise Error(f"it has no {missing[0]}")
    if proto.op_type in ("Resize", "Upsample") and old < 11:
        _keep_old_sampling(node, next(each for each in nodes if each.op_type == "Resize"))
    return nodes


def _keep_old_sampling(node: Node, resize: onnx.NodeProto) -> None:
    """Opset 11 changed where Resize samples by default, and ONNX's converter overlooks that."""
    attrs = {each.name: each for each in resize.attribute}
    chosen = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    is_nearest = "mode" not in attrs or attrs["mode"].s == b"nearest"
    if is_nearest and node.attrs["call"].proto.op_type == "Resize":  # it rounds up when it shrinks
        constant = node.inputs[1].constant
        scales = None if constant is None else evaluate(constant)
        if scales is None or scales.min() < 1 < scales.max():
            raise Error("its scales are not constants that all grow or all shrink")
        chosen["nearest_mode"] = "ceil" if scales.min() < 1 else "floor"
    for name, value in chosen.items():
        (attrs.get(name) or resize.attribute.add()).CopyFrom(helper.make_attribute(name, value))
