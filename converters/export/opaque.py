"""Import for export: an ONNX node whose IR could not be written back stays one opaque IR node."""

from __future__ import annotations

import functools
from typing import Any

from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.export.opsets import NEWEST_RUNNABLE_OPSET
from jaxgraph.converters.export.registry import ONNX, RANDOM_ONNX, Call, Target, spelling
from jaxgraph.converters.importing.context import Context, Inline
from jaxgraph.converters.importing.registry import Converter, find_schema, present
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.ir.builder import NodeBuilder
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.registry import is_random

_LONGEST_SPELLING = 4  # ops
# Runtimes have kernels for few ops on any other type.
COMMON_TYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "bool")


class OpaqueDialect:
    """Converts as `dialect` does, and then takes back what is better left as it was."""

    def __init__(self, dialect: Dialect) -> None:
        self._inner, self.limits = dialect, dialect.limits
        self._with_opaque_nodes = functools.cache(_with_opaque_nodes)

    def converter(self, node: SourceNode) -> Converter:
        return self._with_opaque_nodes(self._inner.converter(node))


def _with_opaque_nodes(converter: Converter) -> Converter:
    @functools.wraps(converter.function)
    def convert(c: Context, /, *inputs: Any, **attrs: Any) -> Any:
        results = converter.function(c, *inputs, **attrs)
        if isinstance(results, Inline) or c.source.subgraphs:
            return results
        given = _named(c.source.inputs, inputs)
        made = _named(c.source.outputs, results if isinstance(results, tuple) else (results,))
        nodes = [node for node in c.fresh if not node.is_constant]
        if not nodes or not all(isinstance(item, Value) for item in (*given, *made)):
            return results
        if not _is_better_whole(c, nodes) and all(spelling(x, Target()) is not None for x in nodes):
            return results
        kept = iter(_keep(c, nodes, given, made))
        return tuple(next(kept) if name else None for name in present(c.source.outputs))

    return Converter(convert, converter.structural)


def _named(names: tuple[str, ...], items: tuple[Any, ...]) -> list[Any]:
    return [item for name, item in zip(names, items, strict=False) if name]


def _is_better_whole(c: Context, nodes: list[Node]) -> bool:
    """Whether a runtime would do worse with the parts of this standard op than with the op."""
    if c.source.domain == "ai.onnx.ml":
        return True
    schema = find_schema(c.source.domain, c.source.op_type, c.opset)
    if schema is None or c.source.domain or schema.since_version > NEWEST_RUNNABLE_OPSET:
        return False
    values = [value for node in nodes for value in (*node.inputs, *node.outputs)]
    if any(value.dtype.name not in COMMON_TYPES for value in values):
        return True
    return sum(node.outputs[0] not in c.importer.known for node in nodes) > _LONGEST_SPELLING


def _keep(c: Context, nodes: list[Node], given: list[Value], made: list[Value]) -> list[Value]:
    # Shapes may depend on a small constant. A dequantization tells a runtime what to fuse.
    is_foldable = all(node.op != "dequantize" for node in nodes)
    constants = [c.importer.known.portable(value) for value in made] if is_foldable else [None]
    op = RANDOM_ONNX if any(map(is_random, nodes)) else ONNX
    c.abandon()
    if all(constants):
        return [c.constant(constant) for constant in constants if constant]
    attrs = {"call": Call.of(c.source.to_proto(), c.opset)}
    # Past the context's own method, since the importer must not try to evaluate this op.
    node = NodeBuilder.node(c, op, given, attrs, [value.type for value in made])
    node.symbols.merge(c.source.symbols, riding=True)
    return list(node.outputs)
