"""Converters: functions from an ONNX node's inputs and attributes to IR values.

    @converts("Flatten")
    def flatten(c: Context, x: Value, *, axis: int) -> Value: ...

Inputs come by position, None where absent, and attributes by keyword, with the defaults of the
node's opset filled in. So one parameter serves an attribute that a later opset made an input. The
signature says what is implemented: a node with any other attribute is refused. An input may be
absent if its parameter has a default, or is annotated `| None`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.converters.reading.tensors import attribute_value
from jaxgraph.errors import Error
from jaxgraph.limits import Limits

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ATTRIBUTE_TYPES: Mapping[str, int] = {
    "int": AttributeProto.INT,
    "float": AttributeProto.FLOAT,
    "str": AttributeProto.STRING,
    "Ints": AttributeProto.INTS,
    "Sequence[int]": AttributeProto.INTS,
    "Sequence[float]": AttributeProto.FLOATS,
    "Sequence[str]": AttributeProto.STRINGS,
}


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    structural: bool = False  # also takes sequences, empty optionals and values on the host
    is_custom: bool = False  # the user's own, which no schema binds

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def _takes_any(self) -> bool:
        return any(each.kind is each.VAR_KEYWORD for each in self._signature.parameters.values())

    def arguments(self, node: SourceNode) -> dict[str, Any]:
        """The keywords to call the function with. Raises if the node does not fit it."""
        parameters = self._signature.parameters
        defaults = _defaults(node.domain, node.op_type, node.opset)
        keywords = {}
        for name, value in {**defaults, **node.attrs}.items():
            if self._takes_any or name in parameters:
                keywords[name] = value
            elif name not in defaults or value != defaults[name]:
                raise Error(f"the attribute {name!r} is not supported")
        return keywords

    def check(self, node: SourceNode) -> None:
        try:
            bound = self._signature.bind(None, *present(node.inputs), **self.arguments(node))
        except TypeError as error:
            raise Error(f"its inputs and attributes do not fit the op: {error}") from None
        for name, value in bound.arguments.items():
            parameter = self._signature.parameters[name]
            is_input = isinstance(value, str) and name not in node.attrs
            is_optional = str(parameter.annotation).endswith("| None")
            if is_input and not value and parameter.default is parameter.empty and not is_optional:
                raise Error(f"its input {name!r} is missing")
        if find_schema(node.domain, node.op_type, node.opset) is None:
            self._check_attribute_types(node)

    def _check_attribute_types(self, node: SourceNode) -> None:
        """ONNX has no schema for ONNX Runtime's own ops, so the annotations stand in."""
        for name, type in node.attribute_types.items():
            annotation = getattr(self._signature.parameters.get(name), "annotation", "")
            wanted = _ATTRIBUTE_TYPES.get(annotation.removesuffix(" | None"), type)
            require_attribute_type(name, type, wanted)


def require_attribute_type(name: str, type: int, wanted: int) -> None:
    if type != wanted:
        right, wrong = (AttributeProto.AttributeType.Name(each) for each in (wanted, type))
        raise Error(f"the attribute {name!r} must be of type {right}, not {wrong}")


class ConverterTable(Protocol):
    """What an importer needs of a `Dialect`."""

    limits: Limits

    def converter(self, node: SourceNode) -> Converter: ...


CONVERTERS: dict[tuple[str, str], Converter] = {}


def converts(
    *op_types: str, domain: str = "", structural: bool = False
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for op_type in op_types:
            if (domain, op_type) in CONVERTERS:
                raise ValueError(f"{op_type} has two converters")
            CONVERTERS[domain, op_type] = Converter(function, structural)
        return function

    return register


def present(names: tuple[str, ...]) -> tuple[str, ...]:
    """Without the absent ones at the end."""
    while names and not names[-1]:
        names = names[:-1]
    return names


@functools.cache
def find_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset, domain) if _has(domain, op_type, opset) else None


def _has(domain: str, op_type: str, opset: int) -> bool:
    fits_cpp = op_type.isascii() and domain.isascii() and 0 < opset < 2**31
    return fits_cpp and onnx.defs.has(op_type, opset, domain)


@functools.cache
def _defaults(domain: str, op_type: str, opset: int) -> Mapping[str, Any]:
    schema = find_schema(domain, op_type, opset)
    return {
        name: attribute_value(attribute.default_value)
        for name, attribute in (schema.attributes.items() if schema else ())
        if attribute.default_value.type
    }
