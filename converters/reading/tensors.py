"""ONNX's tensors, types and attributes as NumPy and Python data. External data is memory-mapped."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

from jaxgraph.converters.reading.external import ExternalData
from jaxgraph.converters.reading.source import Declared
from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant, Initializer, Literal
from jaxgraph.ir.types import TensorType, is_float, is_integer
from jaxgraph.limits import DEFAULT_LIMITS, Limits, require_bytes
from jaxgraph.util.atomic import ModelFiles

LARGEST_LITERAL = 1024  # elements
_PACKED = re.compile(r"u?int([24])|float([46])_\w+")  # narrower than a byte

FunctionKey = tuple[str, str, str]  # domain, name, overload


def numpy_dtype(element_type: int) -> np.dtype:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise Error(f"{element_type} is not an ONNX element type") from None


def declared_type(proto: onnx.TypeProto) -> Declared:
    kind = (proto.WhichOneof("value") or "tensor_type").removesuffix("_type")
    if kind in ("sequence", "optional"):
        return Declared(kind, element=declared_type(getattr(proto, f"{kind}_type").elem_type))
    if kind == "map":
        values = declared_type(proto.map_type.value_type)
        return Declared(kind, element=values, key=proto.map_type.key_type)
    tensor = proto.tensor_type
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    dtype = numpy_dtype(tensor.elem_type) if tensor.elem_type else None
    return Declared("tensor", dtype, dims if tensor.HasField("shape") else None)


def as_constant(name: str, array: np.ndarray, *, is_initializer: bool) -> Constant | np.ndarray:
    """Decide between a weight and a literal. Strings are neither, and stay on the host."""
    if array.dtype == np.object_:
        return array
    is_quantized = is_integer(array.dtype) and array.dtype.itemsize == 1
    is_learnt = is_initializer and array.size > 1 and (is_float(array.dtype) or is_quantized)
    is_weight = array.size > LARGEST_LITERAL or (is_learnt and not _is_subnormal(array))
    return Initializer(name, array) if is_weight else Literal(array)


def _is_subnormal(array: np.ndarray) -> bool:
    """Such numbers are a floor, which a rule must be able to read."""
    if array.dtype not in (np.float32, np.float64):
        return False
    return bool(0 < np.abs(array).max() < np.finfo(array.dtype).tiny)


@functools.cache
def _bits(dtype: np.dtype) -> int:
    packed = _PACKED.fullmatch(dtype.name)
    return int(packed[1] or packed[2]) if packed else dtype.itemsize * 8


class TensorReader:
    """Reads the tensors of one model, whose file, if it has one, is at `path`."""

    def __init__(
        self,
        path: Path | None = None,
        limits: Limits = DEFAULT_LIMITS,
        data_folder: Path | None = None,
        replaced: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._path, self._external, self._limits = path, ExternalData(path, data_folder), limits
        self._replaced = replaced or {}

    def read_initializer(self, tensor: TensorProto, raw: np.ndarray | None) -> np.ndarray:
        replacement = self._replaced.get(tensor.name)
        return self.read(tensor, raw) if replacement is None else replacement

    def files(self) -> ModelFiles:
        """The model's own, and the data files of the tensors that were read."""
        return ModelFiles(self._path, tuple(self._external.files))

    def read(self, tensor: TensorProto, raw: np.ndarray | None = None) -> np.ndarray:
        """`raw` is the tensor's `raw_data`, if that was lifted out of the message."""
        try:
            dtype = numpy_dtype(tensor.data_type)
        except Error as error:
            raise Error(f"tensor {tensor.name!r}: {error}") from None
        bits, shape = _bits(dtype), tensor.dims[:]
        size = -(-math.prod(shape) * bits // 8)
        try:
            if shape and min(shape) < 0:
                raise ValueError("a dimension is negative")
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = self._external.read(tensor, size)
            if raw is None and tensor.HasField("raw_data") and dtype != np.object_:
                raw = np.frombuffer(tensor.raw_data, np.uint8)
            if raw is None:
                return numpy_helper.to_array(tensor)
            if raw.size != size:
                raise ValueError(f"it has {raw.size} bytes, where {dtype} takes {size}")
            if bits < 8:
                packed = TensorProto(data_type=tensor.data_type, dims=shape)
                packed.raw_data = raw.tobytes()
                return numpy_helper.to_array(packed)
            return raw.view(dtype).reshape(shape)
        except (ValueError, TypeError) as error:
            reason = str(error).partition(" Failed to reshape")[0]
            raise Error(f"the data of tensor {tensor.name!r} is not {shape}: {reason}") from None

    def read_sparse(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        values, shape = self.read(tensor.values), tuple(tensor.dims)
        indices = self.read(tensor.indices) if values.size else np.empty(0, np.int64)
        subject = f"the sparse tensor {tensor.values.name!r}"
        require_bytes(self._limits, subject, TensorType(values.dtype, shape))
        try:
            if values.ndim != 1 or indices.shape[:1] != values.shape or indices.ndim > 2:
                raise ValueError(f"its values are {values.shape} and its indices {indices.shape}")
            if indices.dtype.kind != "i" or indices.min(initial=0) < 0:
                raise ValueError("its indices must be integers from 0 on")
            if indices.ndim == 2:
                indices = np.ravel_multi_index(tuple(indices.T), shape)
            is_text = values.dtype == np.object_
            dense = np.full(shape, "", object) if is_text else np.zeros(shape, values.dtype)
            dense.reshape(-1)[indices] = values
        except (ValueError, IndexError) as error:
            raise Error(f"{subject} is invalid: {error}") from None
        return dense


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
