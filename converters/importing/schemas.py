"""Checks nodes against ONNX's schemas. All that is read from a schema is memoized."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.defs import OpSchema

from jaxgraph.converters.importing.context import ON_HOST, Item
from jaxgraph.converters.importing.registry import find_schema, present, require_attribute_type
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.converters.reading.tensors import numpy_dtype
from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.graph import Value

Kind = np.dtype | str  # a tensor's element type, or one of these:
_SEQUENCE, _EMPTY, _STRINGS = "a sequence", "an empty optional", "strings or a map"
_OPTION = OpSchema.FormalParameterOption


def check_node(node: SourceNode) -> None:
    """What can be told before any type is known: attributes, and which inputs there are."""
    if _schema(node.domain, node.op_type, node.opset) is not None:
        attributes = tuple(node.attribute_types.items())
        inputs = tuple(map(bool, present(node.inputs)))
        _check_node(node.domain, node.op_type, node.opset, attributes, inputs)


def check_operands(node: SourceNode, operands: Sequence[Item]) -> None:
    kinds = tuple(
        _kind(item) if name else None for name, item in zip(node.inputs, operands, strict=False)
    )
    _check_operands(node.domain, node.op_type, node.opset, kinds)


def _kind(item: Item) -> Kind:
    if isinstance(item, Value):
        return item.dtype
    return _EMPTY if item is None else _STRINGS if item is ON_HOST else _SEQUENCE


@functools.cache
def _schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    """ONNX Runtime has some ops, such as LayerNormalization, in opsets before their first."""
    if (domain, op_type) == ("", "MeanVarianceNormalization") and opset < 9:
        return None  # it had other attributes then
    return find_schema(domain, op_type, opset) or next(iter(_versions(domain, op_type)), None)


@functools.cache
def _versions(domain: str, op_type: str) -> list[OpSchema]:
    """The oldest first."""
    newest = onnx.defs.C.schema_version_map().get(domain, (0, 0))[1]
    versions: list[OpSchema] = []
    while schema := find_schema(domain, op_type, newest):
        versions.insert(0, schema)
        newest = schema.since_version - 1
    return versions


@functools.lru_cache(maxsize=1 << 12)
def _check_node(
    domain: str,
    op_type: str,
    opset: int,
    attributes: tuple[tuple[str, int], ...],
    inputs: tuple[bool, ...],
) -> None:
    schema = _schema(domain, op_type, opset)
    assert schema is not None
    _check_attributes(schema, dict(attributes))
    if len(inputs) > schema.max_input:
        raise Error(f"it has {len(inputs)} inputs, but the op takes at most {schema.max_input}")
    for position in range(max(len(inputs), schema.min_input)):
        formal = _formal(schema, position)
        is_given = position < len(inputs) and inputs[position]
        if not is_given and formal.option != _OPTION.Optional:
            raise Error(f"its input {formal.name!r} is missing")


def _check_attributes(schema: OpSchema, types: Mapping[str, int]) -> None:
    expected: Mapping[str, Any] = schema.attributes
    for name, type in types.items():
        if name not in expected:
            elsewhere = any(
                name in each.attributes for each in _versions(schema.domain, schema.name)
            )
            hint = " in this opset" if elsewhere else ""
            near = did_you_mean(name, expected)
            raise Error(f"the attribute {name!r} is not supported{hint}{near and '.'}{near}")
        require_attribute_type(name, type, expected[name].type.value)
    for name, attribute in expected.items():
        if attribute.required and name not in types:
            raise Error(f"the attribute {name!r} is missing")


@functools.lru_cache(maxsize=1 << 12)
def _check_operands(domain: str, op_type: str, opset: int, kinds: tuple[Kind | None, ...]) -> None:
    schema = _schema(domain, op_type, opset)
    given = {position: kind for position, kind in enumerate(kinds) if kind is not None}
    if schema is None:
        for position, kind in given.items():
            _require_among(f"number {position}", kind, element_types(op_type, position))
        return
    alike: dict[Hashable, dict[Kind, str]] = defaultdict(dict)
    for position, kind in given.items():
        formal = _formal(schema, position)
        _require_among(repr(formal.name), kind, _allowed(schema, formal.name))
        # ONNX Runtime's early forms of an op may mix types.
        if formal.is_homogeneous and kind != _EMPTY and schema.since_version <= opset:
            alike[_type_variable(schema, formal)].setdefault(kind, formal.name)
    for found in alike.values():
        if len(found) > 1:
            listed = ", ".join(f"{name!r} is {kind}" for kind, name in found.items())
            raise Error(f"the types differ, where the op needs the same element type: {listed}")


def _require_among(input: str, kind: Kind, allowed: Iterable[Kind]) -> None:
    names = sorted(map(str, allowed))
    if str(kind) not in names:
        choices = f"one of {', '.join(names)}" if len(names) > 1 else "".join(names) or "absent"
        raise Error(f"its input {input} is {kind}, but must be {choices}")


def _formal(schema: OpSchema, position: int) -> OpSchema.FormalParameter:
    """The last one may be variadic."""
    return schema.inputs[min(position, len(schema.inputs) - 1)]


def _type_variable(schema: OpSchema, formal: OpSchema.FormalParameter) -> Hashable:
    """In this version and in the newest, which may have split one variable into two."""
    newest = _versions(schema.domain, schema.name)[-1]
    return formal.type_str, *(each.type_str for each in newest.inputs if each.name == formal.name)


def _allowed(schema: OpSchema, name: str) -> set[Kind]:
    """Also what a later version allows: exporters write bfloat16 into opsets that lack it."""
    return {
        kind
        for version in _versions(schema.domain, schema.name)
        if version.since_version >= schema.since_version
        for formal in version.inputs
        if formal.name == name
        for type in formal.types
        for kind in _kinds_of_type(type)
    }


def _kinds_of_type(type: str) -> list[Kind]:
    """An optional that has a value is that value."""
    if type.startswith("optional("):
        return [_EMPTY, *_kinds_of_type(type.removeprefix("optional(")[:-1])]
    if type.startswith("tensor(") and type != "tensor(string)":
        return [numpy_dtype(TensorProto.DataType.Value(type.removeprefix("tensor(")[:-1].upper()))]
    return [_SEQUENCE if type.startswith("seq(") else _STRINGS]


_FLOATS = ("bfloat16", "float16", "float32", "float64")
_BYTES = ("int8", "uint8")
_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")

_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

_TYPES = {
    "a": (*_FLOATS, *_INTEGERS, "bool", "complex64", "complex128", "object"),
    "b": ("bool",),
    "f": _FLOATS,
    "i": ("int32", "int64"),
    "q": _BYTES,
    "Q": (*_BYTES, *_FLOAT8, "float4_e2m1fn", "int4", "uint4", "int16", "uint16", "int32"),
    "c": (*_FLOATS, *_BYTES, *_FLOAT8),  # may or may not be quantized
    "s": (*_FLOATS, *_FLOAT8, "float8_e8m0fnu"),  # a scale
    "n": (*_FLOATS, "int32", "int64", "uint32", "uint64"),
}

# A letter of the table above for each input. Only QLinearConcat has more, in threes.
_INPUTS = {
    "Affine": "f",
    "Attention": "fffiffi",
    "BiasGelu": "ff",
    "CausalConvWithState": "ffff",
    "Crop": "f",
    "DequantizeLinear": "QfQ",
    "DynamicQuantizeLSTM": "fqqfiffffqfq",
    "DynamicQuantizeMatMul": "fqfqf",
    "DynamicSlice": "aiii",
    "EmbedLayerNormalization": "iifffffii",
    "FastGelu": "ff",
    "FusedConv": "ffff",
    "FusedGemm": "nnn",
    "FusedMatMul": "ff",
    "GatherBlockQuantized": "QifQ",
    "Gelu": "f",
    "GroupQueryAttention": "fffcciiffiffffffi",
    "ImageScaler": "f",
    "MatMulBnb4": "fqf",
    "MatMulIntegerToFloat": "qqffqqf",
    "MatMulNBits": "fqfcif",
    "MeanVarianceNormalization": "f",
    "MultiHeadAttention": "ffffifffii",
    "ParametricSoftplus": "f",
    "LinearAttention": "ffffff",
    "MoE": "ffffffff",
    "QMoE": "ffQsfQsfQsfQQQfffffss",
    "QAttention": "qqfffiqqf",
    "QEmbedLayerNormalization": "iiqqqqqifffffqqqqq",
    "QGemm": "qfqqfqifq",
    "QLinearAdd": "qfqqfqfq",
    "QLinearAveragePool": "qfqfq",
    "QLinearConcat": "fqqfq",
    "QLinearConv": "qfqqfqfqi",
    "QLinearGlobalAveragePool": "qfqfq",
    "QLinearLeakyRelu": "qfqfq",
    "QLinearMul": "qfqqfqfq",
    "QLinearSigmoid": "qfqfq",
    "QLinearSoftmax": "qfqfq",
    "QLinearWhere": "bqfqqfqfq",
    "QuantizeLinear": "ffQ",
    "QuickGelu": "f",
    "RotaryEmbedding": "fiff",
    "Scale": "f",
    "ScaledTanh": "f",
    "SimplifiedLayerNormalization": "ff",
    "SkipLayerNormalization": "fffff",
    "SkipSimplifiedLayerNormalization": "ffff",
}


def element_types(op_type: str, position: int) -> tuple[str, ...]:
    """The names of the types that an input may have. Empty if the op has no such input."""
    letters = _INPUTS[op_type]
    if op_type == "QLinearConcat":
        letters += letters[2:] * (position // 3)
    return _TYPES[letters[position]] if position < len(letters) else ()
