"""A loaded model's ONNX nodes, one a line, in the manner of the IR's listing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxgraph.converters.reading.source import SourceGraph, SourceNode
from jaxgraph.ir.printer import printable
from jaxgraph.ir.types import TensorType

# The text, and the node that follows it on the line. A node's text is its indentation.
Line = tuple[str, SourceNode | None]


def listing(graph: SourceGraph) -> str:
    return "\n".join(
        f"{text}{joined(node.outputs)} = {call(node, _attribute)} # {printable(node.id)}"
        if node
        else text
        for text, node in outline(graph, {})
    )


def outline(graph: SourceGraph, calls: Mapping[str, SourceNode]) -> Iterator[Line]:
    """The graph's lines. Each of `calls` stands before the nodes that were inlined for it."""
    return _outline(graph, "graph", "", dict(calls), calls)


def call(node: SourceNode, spell: Callable[[Any], str]) -> str:
    """The op with its attributes and inputs. `spell` spells out an attribute."""
    attrs = joined(
        f"{name}={spell(value)}"
        for name, value in node.attrs.items()
        if not isinstance(value, SourceGraph)
    )
    return f"{printable(node.op_type)}{f'[{attrs}]' if attrs else ''}({joined(node.inputs)})"


def joined(items: Iterable[str]) -> str:
    return ", ".join(map(printable, items))


def _outline(
    graph: SourceGraph,
    title: str,
    indent: str,
    unlisted: dict[str, SourceNode],
    calls: Mapping[str, SourceNode],
) -> Iterator[Line]:
    inputs = (
        f"{name}: {type}" for name, type in graph.inputs.items() if name not in graph.constants
    )
    yield f"{indent}{title}({joined(inputs)}):", None
    for node in graph.nodes:
        margin = indent + "  "
        for caller in _callers(node, calls):
            if unlisted.pop(caller.id, None):
                yield margin, caller
            margin += "  "
        yield margin, node
        for name, body in node.attrs.items():
            if isinstance(body, SourceGraph):
                yield from _outline(body, printable(name), margin + "  ", unlisted, calls)
    yield f"{indent}  return {joined(graph.outputs)}", None


def _callers(node: SourceNode, calls: Mapping[str, SourceNode]) -> list[SourceNode]:
    """The calls that a node was inlined from, outermost first."""
    caller = calls.get(node.parent or "")
    return [*_callers(caller, calls), caller] if caller else []


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist() if value.size <= 8 else TensorType.of(value))
    return f"{len(value)} values" if isinstance(value, tuple) and len(value) > 16 else str(value)
