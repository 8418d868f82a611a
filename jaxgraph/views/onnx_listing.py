"""A loaded model's ONNX nodes, one a line, in the manner of the IR's listing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxgraph.converters.source import SourceGraph
from jaxgraph.ir.printer import printable
from jaxgraph.ir.types import TensorType


def listing(graph: SourceGraph) -> str:
    return "\n".join(_lines(graph, "graph", ""))


def _lines(graph: SourceGraph, title: str, indent: str) -> Iterator[str]:
    inputs = (
        f"{name}: {type}" for name, type in graph.inputs.items() if name not in graph.constants
    )
    yield f"{indent}{title}({_joined(inputs)}):"
    for node in graph.nodes:
        bodies = {
            name: value for name, value in node.attrs.items() if isinstance(value, SourceGraph)
        }
        attrs = _joined(f"{k}={_attribute(v)}" for k, v in node.attrs.items() if k not in bodies)
        call = f"{printable(node.op_type)}{f'[{attrs}]' if attrs else ''}({_joined(node.inputs)})"
        yield f"{indent}  {_joined(node.outputs)} = {call} # {printable(node.id)}"
        for name, body in bodies.items():
            yield from _lines(body, printable(name), indent + "    ")
    yield f"{indent}  return {_joined(graph.outputs)}"


def _joined(items: Iterable[str]) -> str:
    return ", ".join(map(printable, items))


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist() if value.size <= 8 else TensorType.of(value))
    return f"{len(value)} values" if isinstance(value, tuple) and len(value) > 16 else str(value)
