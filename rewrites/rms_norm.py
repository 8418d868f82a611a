"""RMSNorm, as exporters spell it out before opset 23."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Const, Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule
from jaxgraph.rewrites.spelling import number, over_root, square

_PADDED = Op("add", Op("reduce_mean", square("x"), name="mean"), Const("epsilon"))


@rule(*over_root("x", _PADDED), exact=False)
def recognize_rms_norm(b: Builder, root: Node, x: Value, mean: Node, epsilon: Value) -> Outcome:
    """x / sqrt(mean(x * x) + epsilon) -> rms_norm(x)."""
    if not x.type.size:
        return Declined("the input is empty")
    if not x.type.is_float:
        return Declined("integer division truncates")
    if not mean.attrs["keepdims"]:
        return Declined("the mean does not keep its axes")
    if (padding := number(epsilon)) is None:
        return Declined("epsilon is not a scalar")
    if root.output.type != x.type or mean.inputs[0].type != x.type:
        return Declined("a constant broadcasts the input")
    return b.rms_norm(x, axes=mean.attrs["axes"], epsilon=padding)


@rule(Op("mul", Op("rms_norm", "x", name="norm"), Const("scale")), exact=False)
def rms_norm_scale(b: Builder, root: Node, norm: Node, x: Value, scale: Value) -> Outcome:
    """Take the scale into an rms_norm."""
    if len(norm.output.uses) > 1:
        return Declined("the normalized value has another user")
    if root.output.type != x.type:
        return Declined("the constant broadcasts the normalized value")
    return b.rms_norm(x, scale, **norm.attrs)
