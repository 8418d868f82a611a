"""The ONNX graph for the page to draw: its nodes, and the tensors between them, by position."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from jaxgraph.converters.reading.source import SourceGraph, SourceNode, with_subgraphs
from jaxgraph.ir import dims
from jaxgraph.ir.printer import printable
from jaxgraph.ir.types import TensorType, compose
from jaxgraph.serving.runner import Runner
from jaxgraph.views.explorer import redaction


def graph_data(runner: Runner, link_of: Callable[[SourceNode], int]) -> dict[str, Any]:
    graph, numbers = runner.source.graph, dict[str, int]()

    def numbered(names: Iterable[str]) -> list[int]:
        return [numbers.setdefault(name, len(numbers)) for name in names if name]

    def vertex(node: SourceNode) -> dict[str, Any]:
        attributes = (x for x in node.attrs.items() if not isinstance(x[1], SourceGraph))
        return {
            "link": link_of(node),
            "op": printable(node.op_type),
            "attributes": [
                [printable(k), printable(redaction.onnx_attribute(x))] for k, x in attributes
            ],
            "inputs": numbered(node.inputs),
            # A loop or a branch is drawn after its bodies, whose results it gathers.
            "gathers": numbered(name for body in node.subgraphs for name in body.outputs),
            "outputs": numbered(node.outputs),
        }

    vertices = list(map(vertex, _bodies_first(graph)))
    feeds = [
        [numbers.setdefault(name, len(numbers)) if name else None for name in each]
        for node in _bodies_first(graph)
        for each in _feeds(node)
    ]
    inputs, outputs = numbered(runner.interface.required), numbered(graph.outputs)
    constants = {k: x for each in with_subgraphs(graph) for k, x in each.constants.items()}
    types = {name: str(x.type) for name, x in constants.items() if hasattr(x, "type")}
    types |= _types(runner)
    tensors = [[printable(name), types.get(name, ""), name in constants] for name in numbers]
    ends = {"inputs": inputs, "outputs": outputs}
    return {"vertices": vertices, "tensors": tensors, "feeds": feeds, **ends}


def _feeds(node: SourceNode) -> Iterable[tuple[str, str, str]]:
    """Each input of a loop's body, the tensor that it starts as, and the one carried back to it."""
    for body in node.subgraphs:
        names, carried = list(body.inputs), body.outputs
        if node.op_type == "Loop":
            names = names[1:]  # the iteration's number
        else:
            carried = carried[: len(names) - node.attrs.get("num_scan_inputs", len(names))]
        # A Loop's trip count and an old Scan's lengths come first.
        is_shifted = node.op_type == "Loop" or len(node.inputs) > len(names)
        starts = node.inputs[is_shifted:]
        yield from itertools.islice(
            itertools.zip_longest(names, starts, carried, fillvalue=""), len(names)
        )


def _bodies_first(graph: SourceGraph) -> Iterable[SourceNode]:
    for node in graph.nodes:
        for body in node.subgraphs:
            yield from _bodies_first(body)
        yield node


def _types(runner: Runner) -> dict[str, str]:
    """An open size is a `?`. Only the optimized graph knows the tensors of a body."""
    types = {}
    for stage in runner.stages:
        for node in stage.imported.graph.walk():
            for value in node.outputs:
                for name, perm in value.tensors.items():
                    shape = compose(value.shape, perm) if perm else value.shape
                    types[name] = str(TensorType(value.dtype, shape))
    for stage in runner.stages:
        for name, type in stage.imported.types.items():
            sizes = ("?" if dims.is_open(size) else str(dims.value_of(size)) for size in type.shape)
            types[name] = f"{str(type).partition('[')[0]}[{','.join(sizes)}]"
    return types
