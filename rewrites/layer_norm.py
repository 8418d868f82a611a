"""LayerNorm, as exporters spell it out before opset 17."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import AnyOf, Const, Op, Scalar
from jaxgraph.rewrites.rules import Declined, Outcome, rule

_CENTRED = Op("sub", "x", Op("reduce_mean", "x", name="mean"))
_SQUARED = AnyOf(Op("pow", _CENTRED, Scalar(2)), Op("mul", _CENTRED, _CENTRED))
_DEVIATION = Op("sqrt", Op("add", Op("reduce_mean", _SQUARED, name="variance"), Const("epsilon")))


@rule(
    Op("div", _CENTRED, _DEVIATION), Op("mul", _CENTRED, Op("reciprocal", _DEVIATION)), exact=False
)
def recognize_layer_norm(
    b: Builder, root: Node, x: Value, mean: Node, variance: Node, epsilon: Value
) -> Outcome:
    """(x - mean) / sqrt(variance + epsilon) -> layer_norm(x)."""
    if not x.type.is_float:
        return Declined("integer division truncates")
    if mean.attrs != variance.attrs or not mean.attrs["keepdims"]:
        return Declined("the mean and the variance do not both keep the same axes")
    if epsilon.literal is None or epsilon.type.size != 1:
        return Declined("epsilon is not a scalar")
    if root.output.type != x.type or variance.inputs[0].type != x.type:
        return Declined("a constant broadcasts the input")
    return b.layer_norm(x, axes=mean.attrs["axes"], epsilon=float(epsilon.literal.item()))


@rule(
    Op("mul", Op("layer_norm", "x", name="norm"), Const("operand")),
    Op("add", Op("layer_norm", "x", "scale", name="norm"), Const("operand")),
    exact=False,
)
def layer_norm_affine(b: Builder, root: Node, norm: Node, operand: Value) -> Outcome:
    """Take the scale, and then the bias, into a layer_norm."""
    if len(norm.output.uses) > 1:
        return Declined("the normalized value has another user")
    if root.output.type != norm.output.type:
        return Declined("the constant broadcasts the normalized value")
    return b.layer_norm(*norm.inputs, operand, **norm.attrs)
