"""Ops that return their operand."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op, Scalar
from jaxgraph.rewrites.rules import Declined, Outcome, rule


@rule(Op(("reshape", "broadcast", "cast", "slice", "concat", "split", "transpose")))
def identity_op(b: Builder, root: Node) -> Outcome:
    """Remove a reshape, slice, cast or the like that changes nothing."""
    x, perm = root.inputs[0], root.attrs.get("perm", ())
    if len(root.inputs) > 1 or len(root.outputs) > 1 or list(perm) != sorted(perm):
        return None
    return x if root.output.type == x.type else None


@rule(Op(("add", "sub"), "x", Scalar(0)), Op(("mul", "div", "pow"), "x", Scalar(1)))
def neutral_operand(b: Builder, root: Node, x: Value) -> Outcome:
    """x + 0, x - 0, x * 1, x / 1, x ** 1 -> x. Like XLA, this keeps a -0 that + 0 would clear."""
    return x if root.output.type == x.type else Declined("the constant broadcasts its operand")
