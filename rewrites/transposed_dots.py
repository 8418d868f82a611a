"""Matrix products that read a transposed operand in place."""

from __future__ import annotations

from jaxgraph.ir.constants import Constant, before_swap
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import swaps_last_axes
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule
from jaxgraph.rewrites.spelling import made_by


@rule(Op("matmul"), exact=False)
def transpose_into_dot(b: Builder, root: Node, memo: dict[Graph, set[Constant]]) -> Outcome:
    """x @ transpose(y) -> einsum(x, y), where y is a run-time value or a weight kept anyway."""
    left, right = (_before_transpose(b, value, memo) for value in root.inputs)
    if left is None and right is None:
        return None
    x, y = root.inputs
    if min(x.rank, y.rank) < 2:
        return Declined("the other operand is a vector")
    equation = f"...{'km' if left else 'mk'},...{'nk' if right else 'kn'}->...mn"
    return b.einsum(left or x, right or y, equation=equation, **root.attrs)


def _before_transpose(b: Builder, value: Value, memo: dict[Graph, set[Constant]]) -> Value | None:
    if (original := tied_weight(value, memo)) is not None:
        return b.constant(original)
    node = made_by(value, "transpose")
    if node is None or not swaps_last_axes(node.attrs["perm"]):
        return None
    return node.inputs[0]


def tied_weight(value: Value, memo: dict[Graph, set[Constant]]) -> Constant | None:
    """The weight that `value` is the transpose of, if its graph reads that one too."""
    if (original := before_swap(value.constant)) is None:
        return None
    if value.graph not in memo:
        memo[value.graph] = {node.attrs["value"] for node in value.graph if node.op == "weight"}
    return original if original in memo[value.graph] else None
