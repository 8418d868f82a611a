"""ONNX tensors and types as NumPy's. External data is memory-mapped."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from jaxgraph.converters.source import Declared
from jaxgraph.errors import Error
from jaxgraph.ir.constants import Constant, Initializer, Literal
from jaxgraph.ir.types import is_float, is_integer

LARGEST_LITERAL = 1024  # elements
_XLA_ALIGNMENT = 64
_PACKED = ("int2", "int4", "float4", "float6")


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
        return Declared(kind, element=declared_type(proto.map_type.value_type))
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
    return Initializer(name, array) if is_learnt or array.size > LARGEST_LITERAL else Literal(array)


def aligned_bytes(count: int) -> np.ndarray:
    """Uninitialized memory that `jax.device_put` on the CPU adopts instead of copying."""
    block = np.empty(count + _XLA_ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _XLA_ALIGNMENT
    return block[start : start + count]


class TensorReader:
    """Reads the tensors of one model, whose file, if it has one, is at `path`."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._mapped: dict[str, np.ndarray] = {}

    def read(self, tensor: TensorProto, raw: np.ndarray | None = None) -> np.ndarray:
        """`raw` is the tensor's `raw_data`, if that was lifted out of the message."""
        dtype = numpy_dtype(tensor.data_type)
        try:
            if any(dim < 0 for dim in tensor.dims):
                raise ValueError("a dimension is negative")
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = self._external(tensor, dtype)
            if raw is None:
                return numpy_helper.to_array(tensor)
            if any(name in dtype.name for name in _PACKED):
                packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims)
                packed.raw_data = raw.tobytes()
                return numpy_helper.to_array(packed)
            return raw.view(dtype).reshape(tuple(tensor.dims))
        except (ValueError, TypeError) as error:
            shape = list(tensor.dims)
            raise Error(f"the data of tensor {tensor.name!r} is not {shape}: {error}") from None

    def read_sparse(self, tensor: onnx.SparseTensorProto) -> np.ndarray:
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        try:
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (ValueError, IndexError) as error:
            raise Error(f"the sparse tensor {tensor.values.name!r} is invalid: {error}") from None
        return dense

    def _external(self, tensor: TensorProto, dtype: np.dtype) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self._mapped:
            self._mapped[location] = self._map(tensor.name, location)
        file = self._mapped[location]
        bits = next((int(name[-1]) for name in _PACKED if name in dtype.name), dtype.itemsize * 8)
        start = int(entries.get("offset", 0))
        end = start + int(entries.get("length", -(-math.prod(tensor.dims) * bits // 8)))
        if not 0 <= start <= end <= file.size:
            raise Error(
                f"the external data file {location!r} is too short: it has {file.size} bytes, "
                f"and tensor {tensor.name!r} lies at {start} to {end}"
            )
        return file[start:end]

    def _map(self, name: str, location: str) -> np.ndarray:
        if self._path is None:
            raise Error(f"tensor {name!r} has external data: load the model by its path")
        subject = f"the external data of tensor {name!r}, {location!r},"
        if not _is_beside(self._path, location):
            raise Error(f"{subject} lies outside the model's folder")
        file = self._path.parent / location
        try:
            if not file.is_file():
                raise Error(f"{subject} is missing from {self._path.parent}")
            if not file.stat().st_size:
                return np.empty(0, np.uint8)
            return np.asarray(np.memmap(file, np.uint8, mode="r"))
        except OSError as error:
            raise Error(f"{subject} cannot be read: {error.strerror}") from None


def _is_beside(model: Path, location: str) -> bool:
    """A model that is itself a link, as in the Hugging Face cache, has two folders."""
    if os.path.isabs(location) or ".." in Path(location).parts or "\0" in location:
        return False
    real = (model.parent / location).resolve()
    return real.is_relative_to(model.parent.resolve()) or real.parent == model.resolve().parent
