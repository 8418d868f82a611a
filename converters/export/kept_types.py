"""What is certain of the types that a kept ONNX node gives, and of those that its bodies get."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from jaxgraph.converters.export.value_types import (
    declared_proto,
    from_proto,
    is_numeric,
    tensor_proto,
    type_proto,
)
from jaxgraph.converters.importing.known import KnownValues
from jaxgraph.converters.importing.registry import find_schema
from jaxgraph.converters.importing.shape_arithmetic import LARGEST
from jaxgraph.converters.reading.source import Declared, SourceNode
from jaxgraph.ir.dims import is_open, same
from jaxgraph.ir.graph import Value

Protos = list[onnx.TypeProto]  # one for each output that has a name


def with_sizes(
    protos: Protos, operands: Iterable[Value], unknown: Callable[[int, int], int]
) -> list[Any]:
    """As IR types. `unknown` makes the size of an output's axis that is none of the operands'."""
    given = {repr(size): size for value in operands for size in value.shape if is_open(size)}

    def size_of(output: int, axis: int, name: str) -> int:
        return given[name] if name in given else unknown(output, axis)

    return [from_proto(each, functools.partial(size_of, i)) for i, each in enumerate(protos)]


def inferred(
    node: SourceNode,
    inputs: Sequence[Value | None],
    known: KnownValues,
    declared: Mapping[str, onnx.TypeProto],
) -> Protos:
    """By ONNX's inference. Only for an op without a schema is the model's own word taken."""
    outputs = list(filter(None, node.outputs))
    if (schema := find_schema(node.domain, node.op_type, node.opset)) is None:
        return [_fixed_part(declared.get(name, onnx.TypeProto())) for name in outputs]
    proto = node.to_proto()
    proto.input[:] = [f"in{i}" if value else "" for i, value in enumerate(inputs)]
    proto.output[:] = [name and f"out{i}" for i, name in enumerate(node.outputs)]
    values = {name: value for name, value in zip(proto.input, inputs, strict=True) if value}
    contents = {
        name: numpy_helper.from_array(content)
        for name, value in values.items()
        if value in known and value.type.size <= LARGEST
        if (content := known.content(value)) is not None
    }
    try:
        types = onnx.shape_inference.infer_node_outputs(
            schema,
            proto,
            {name: type_proto(value.type) for name, value in values.items()},
            contents,
            opset_imports=[helper.make_opsetid(*each) for each in node.opsets.items()],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        types = {}
    protos = [types.get(name, onnx.TypeProto()) for name in proto.output if name]
    for each in protos if has_disputed_windows(node) else ():
        for dim in each.tensor_type.shape.dim[2:]:
            dim.Clear()
    return protos


def has_disputed_windows(node: SourceNode) -> bool:
    """Whether runtimes and versions of the spec differ in how many windows a pool has."""
    is_padded = node.attrs.get("auto_pad", "").startswith("SAME") and node.op_type.endswith("Pool")
    return bool(node.attrs.get("ceil_mode")) or (
        is_padded and max(node.attrs.get("dilations", [1])) > 1
    )


def _fixed_part(proto: onnx.TypeProto) -> onnx.TypeProto:
    fixed = onnx.TypeProto()
    fixed.CopyFrom(proto)
    for dim in fixed.tensor_type.shape.dim:
        dim.ClearField("dim_param")
    return fixed


def of_body_input(declared: Declared) -> onnx.TypeProto:
    """A loop's state may outgrow the shape that it declares."""
    shape = declared.shape and (None,) * len(declared.shape)
    return declared_proto(dataclasses.replace(declared, shape=shape))


def of_control_flow(
    node: SourceNode, inputs: Sequence[Value | None], returned: Sequence[Sequence[Value]]
) -> Protos:
    """`returned` has the outputs of each of its bodies."""
    kind = None if node.domain else node.op_type
    if kind == "If":
        protos = [_either(*pair) for pair in zip(*returned, strict=True)]
    elif kind == "Loop":
        states = [
            _either(*pair, sizes_last=False)
            for pair in zip(inputs[2:], returned[0][1:], strict=False)
        ]
        protos = [*states, *map(_stacked, returned[0][1 + len(states) :])]
    elif kind == "Scan" and node.opset >= 9:
        count = len(inputs) - node.attrs["num_scan_inputs"]
        states = [_either(*pair) for pair in zip(inputs[:count], returned[0], strict=False)]
        protos = [*states, *map(_stacked, returned[0][count:])]
    else:
        protos = []
    protos += [onnx.TypeProto()] * (len(node.outputs) - len(protos))
    return [proto for proto, name in zip(protos, node.outputs, strict=False) if name]


def _either(a: Value | None, b: Value, sizes_last: bool = True) -> onnx.TypeProto:
    if a is None or not (is_numeric(a) and is_numeric(b) and a.rank == b.rank):
        return onnx.TypeProto()
    pairs = zip(a.shape, b.shape, strict=True)
    return tensor_proto(a.dtype, [x if sizes_last and same(x, y) else None for x, y in pairs])


def _stacked(row: Value) -> onnx.TypeProto:
    return tensor_proto(row.dtype, [None] * (row.rank + 1)) if is_numeric(row) else onnx.TypeProto()
