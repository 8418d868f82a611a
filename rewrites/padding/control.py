"""Padding rules of control flow. Bodies are padded too, and capture the true sizes."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgraph.ir import dims
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.axes import Shape
from jaxgraph.rewrites.padding.padder import Padder, pads


def _rebuilt(
    p: Padder, node: Node, op: str, operands: list[Value], results: Sequence[Shape]
) -> Sequence[Value]:
    """`results` are the shapes that the op expects of its bodies."""
    bodies = [p.body(body, results) for body in node.bodies]
    attrs = {name: dims.map_sizes(p.capacity, value) for name, value in node.attrs.items()}
    attrs["captures"] += 1
    types = map(p.type_of, node.outputs)
    return p.node(op, [*operands, p.sizes_input], attrs, types, bodies=bodies).outputs


@pads("call", "if", "while")
def branch_or_loop(p: Padder, node: Node) -> Sequence[Value]:
    condition: list[Shape] = [()] if node.op == "while" else []
    results = [*condition, *(value.shape for value in node.outputs)]
    return _rebuilt(p, node, node.op, [p[value] for value in node.inputs], results)


@pads("scan")
def scan(p: Padder, node: Node) -> Sequence[Value]:
    length, carried = node.attrs["length"], node.attrs["carried"]
    operands = [p[value] for value in node.inputs]
    for i in range(carried, len(operands) - node.attrs["captures"]):
        operands[i] = p.fit_axis(operands[i], 0, length)
    state = [value.shape for value in node.outputs[:carried]]
    if dims.is_open(length):
        return _rebuilt(p, node, "partial_scan", [p.size(length), *operands], state)
    return _rebuilt(p, node, "scan", operands, state)
