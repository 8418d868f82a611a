"""Between ONNX's types and the IR's, for a graph in which anything may be unknown."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from jaxgraph.converters.reading.source import Declared
from jaxgraph.converters.reading.tensors import numpy_dtype
from jaxgraph.ir.dims import is_open
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import TensorType


@dataclass(frozen=True)
class OtherType:
    """Of a sequence, a map, an optional, or a tensor of unknown rank. Only kept nodes touch it."""

    message: bytes = b""  # a TypeProto

    dtype = np.dtype(object)
    shape = ()
    size = 1
    is_float = is_integer = False


def is_numeric(value: Value) -> bool:
    """Whether it is a tensor of a known rank, and not of strings."""
    return value.dtype != np.object_


def type_proto(type: TensorType | OtherType) -> onnx.TypeProto:
    """An open size is named by its expression."""
    if isinstance(type, OtherType):
        return onnx.TypeProto.FromString(type.message)
    shape = [repr(size) if is_open(size) else int(size) for size in type.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type.dtype), shape)


def declared_proto(declared: Declared) -> onnx.TypeProto:
    element = declared_proto(declared.element) if declared.element else None
    if element is not None and declared.kind == "map":
        return helper.make_map_type_proto(declared.key, element)
    if element is not None:
        return getattr(helper, f"make_{declared.kind}_type_proto")(element)
    if declared.dtype is None:
        return onnx.TypeProto()
    element_type = helper.np_dtype_to_tensor_dtype(declared.dtype)
    return helper.make_tensor_type_proto(element_type, declared.shape)


def from_proto(proto: onnx.TypeProto, size_of: Callable[[int, str], int]) -> Any:
    """`size_of` gets the axis and the name of each dimension that has no value."""
    tensor = proto.tensor_type
    if not (tensor.elem_type and tensor.HasField("shape")):
        return OtherType(_unnamed(proto).SerializeToString())
    shape = (
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else size_of(i, dim.dim_param)
        for i, dim in enumerate(tensor.shape.dim)
    )
    return TensorType(numpy_dtype(tensor.elem_type), shape)


def _unnamed(proto: onnx.TypeProto) -> onnx.TypeProto:
    """Without the shapes of its elements, which nothing holds a sequence to."""
    bare = onnx.TypeProto()
    inner = bare
    bare.CopyFrom(proto)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return bare


def tensor_proto(dtype: np.dtype, shape: Iterable[int | None]) -> onnx.TypeProto:
    """With only the fixed ones of these sizes."""
    fixed = [None if size is None or is_open(size) else int(size) for size in shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), fixed)
