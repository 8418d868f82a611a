"""Moves a slice ahead of the product whose other rows it would throw away."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import Outcome, rule

_PRODUCTS = ("matmul", "integer_matmul")
_DEEPEST_LOOK = 8  # elementwise ops, such as a bias, a cast and a soft cap


@rule(Op(("slice", "dynamic_slice")), exact=False)
def slice_before_product(b: Builder, root: Node) -> Outcome:
    """(x @ w)[:, i] -> x[:, i] @ w, so that a prefill computes only the last position's logits."""
    x, *start = root.inputs
    cut = [axis for axis in range(x.rank) if x.shape[axis] != root.output.shape[axis]]
    if len(cut) != 1 or (axis := cut[0] - x.rank) == -1 or root.output.shape[axis] != 1:
        return None
    if not _leads_to_product(x, _DEEPEST_LOOK) or (node := x.producer) is None:
        return None

    def sliced(operand: Value) -> Value:
        if operand.rank < -axis or operand.shape[axis] == 1:  # it broadcasts
            return operand
        if root.op == "dynamic_slice":
            return b.dynamic_slice(operand, *start, axis=operand.rank + axis, size=1, like=root)
        ranges = [(0, size, 1) for size in operand.shape]
        ranges[axis] = root.attrs["ranges"][axis]
        return b.slice(operand, ranges=ranges, like=root)

    count = 1 if node.op in _PRODUCTS else len(node.inputs)
    operands = *map(sliced, node.inputs[:count]), *node.inputs[count:]
    return b.emit(node.op, *operands, like=node, **node.attrs)


def _leads_to_product(value: Value, depth: int) -> bool:
    """Whether it is a product with a matrix, or elementwise ops on one, that nothing else reads."""
    node = value.producer
    if node is None or len(value.uses) > 1 or not depth:
        return False
    if node.op in _PRODUCTS:
        return node.inputs[1].rank == 2
    is_elementwise = node.op in OPS and OPS[node.op].elementwise and not OPS[node.op].random
    whole = (each for each in node.inputs if each.shape == value.shape)
    return is_elementwise and any(_leads_to_product(each, depth - 1) for each in whole)
