"""An activation with the bias before it. The product that they follow stays outside."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Const, Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule


@rule(Op(("relu", "gelu", "quick_gelu", "silu"), Op("add", "x", Const("bias"), name="add")))
def recognize_bias_activation(b: Builder, root: Node, add: Node, x: Value, bias: Value) -> Outcome:
    """activation(x + bias) -> bias_activation(x, bias)."""
    if add.output.type != x.type:
        return Declined("the bias broadcasts the input")
    if len(add.output.uses) > 1:
        return Declined("the sum has another user")
    return b.bias_activation(x, bias, activation=root.op, **root.attrs)
