"""Names and attributes as protobuf hands them over, made plain Python data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx
from onnx import AttributeProto

from jaxgraph.converters.reading.tensors import TensorReader
from jaxgraph.errors import Error

FunctionKey = tuple[str, str, str]  # domain, name, overload


def text(name: str | bytes) -> str:
    """Protobuf hands over bytes where a string field is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="surrogateescape")


def domain_name(name: str) -> str:
    return "" if not name or name == "ai.onnx" else text(name)


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def callee(node: onnx.NodeProto) -> FunctionKey:
    return domain_name(node.domain), node.op_type, node.overload


def attribute_value(attribute: AttributeProto, reader: TensorReader | None = None) -> Any:
    """As Python data: a number, a string, an array, or a tuple of those."""

    def convert(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.decode(errors="surrogateescape")
        if isinstance(item, onnx.TensorProto):
            return (reader or TensorReader()).read(item)
        if isinstance(item, onnx.SparseTensorProto):
            return (reader or TensorReader()).read_sparse(item)
        return item

    if attribute.type == AttributeProto.UNDEFINED:
        raise Error("it has no type")
    value = onnx.helper.get_attribute_value(attribute)
    return tuple(map(convert, value)) if isinstance(value, list) else convert(value)


def bound_attributes(
    proto: onnx.NodeProto, arguments: Mapping[str, AttributeProto]
) -> Iterator[AttributeProto]:
    """Copies, with a function's attribute references replaced by the caller's values."""
    for attribute in proto.attribute:
        source = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if not isinstance(attribute.name, str):
            raise Error(f"the name of the attribute {attribute.name!r} is not UTF-8")
        # ONNX leaves names that begin with two underscores to tools.
        if source is not None and not attribute.name.startswith("__"):
            bound = AttributeProto()
            bound.CopyFrom(source)
            bound.name = attribute.name
            yield bound
