"""A model's inputs and outputs, as ONNX Runtime describes them."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from jaxgraph.converters.reading.source import Declared


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str  # as in "tensor(float)"
    shape: list[int | str | None]


def described(name: str, declared: Declared) -> NodeArg:
    tensor = declared.element if declared.kind == "optional" and declared.element else declared
    return NodeArg(name, _type_name(declared), list(tensor.shape or ()))


def _type_name(declared: Declared) -> str:
    if declared.element is None:
        code = onnx.helper.np_dtype_to_tensor_dtype(declared.dtype) if declared.dtype else 0
        return f"tensor({_element_name(code)})"
    key = f"{_element_name(declared.key)}," if declared.kind == "map" else ""
    kind = "seq" if declared.kind == "sequence" else declared.kind
    return f"{kind}({key}{_type_name(declared.element)})"


def _element_name(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()
