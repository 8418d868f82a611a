"""Expands an op that has no converter into the function body that its ONNX schema ships."""

from __future__ import annotations

from typing import Any

import onnx

from jaxgraph.converters.importing.context import Context, Inline, Item, NeedsHost
from jaxgraph.converters.importing.registry import find_schema
from jaxgraph.converters.reading.parse import inline_function
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.ir.dims import is_open
from jaxgraph.ir.graph import Value


def has_function_body(node: SourceNode) -> bool:
    schema: Any = find_schema(node.domain, node.op_type, node.opset)
    has_body = schema and (schema.has_function or schema.has_context_dependent_function)
    return bool(has_body) and not node.subgraphs


def expand_schema_function(c: Context, /, *inputs: Item, **attrs: Any) -> Inline:
    node = c.source
    schema = find_schema(node.domain, node.op_type, node.opset)
    assert schema is not None
    body = _body(schema, node, inputs)
    if not body:
        raise NeedsHost("its schema has no function body for these inputs and attributes")
    function = onnx.FunctionProto.FromString(body)
    for attribute in schema.attributes.values():
        if attribute.default_value.type:
            function.attribute_proto.append(attribute.default_value)
    return Inline(inline_function(node, function, c.limits))


def _body(schema: Any, node: SourceNode, inputs: tuple[Item, ...]) -> bytes:
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, node.opset)
        return schema.get_function_with_opset_version(version)
    version = _nearest(schema.context_dependent_function_opset_versions, node.opset)
    types = [_type_proto(item).SerializeToString() for item in inputs]
    proto = node.to_proto().SerializeToString()
    return schema.get_context_dependent_function_with_opset_version(version, proto, types)


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_proto(item: Item) -> onnx.TypeProto:
    if not isinstance(item, Value):
        return onnx.TypeProto()
    element_type = onnx.helper.np_dtype_to_tensor_dtype(item.dtype)
    return onnx.helper.make_tensor_type_proto(
        element_type, [None if is_open(size) else int(size) for size in item.shape]
    )
