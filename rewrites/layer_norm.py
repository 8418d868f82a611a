"""LayerNorm, as exporters spell it out."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import AnyOf, Const, Op, Pattern
from jaxgraph.rewrites.rules import Declined, Outcome, rule
from jaxgraph.rewrites.spelling import (
    inverse_root,
    narrowed_from,
    number,
    over_root,
    square,
    widened_from,
)

_MEAN = Op("reduce_mean", "x", name="mean")
_CENTRED = Op("sub", "x", _MEAN)
_VARIANCE = AnyOf(
    Op("reduce_mean", square(_CENTRED), name="variance"),
    Op("sub", Op("reduce_mean", square("x"), name="variance"), square(_MEAN)),
)
_PADDED = Op("add", _VARIANCE, Const("epsilon"))


def _as_batch_norm(gain: Pattern) -> Op:
    """TensorFlow's x * gain + (bias - mean * gain), and Keras's variants of it."""
    offset = Op("mul", _MEAN, gain)
    negated = AnyOf(Op("mul", Op("neg", _MEAN), gain), Op("neg", offset))
    shift = AnyOf(Op("sub", "bias", offset), Op("add", negated, "bias"), negated)
    return Op("add", Op("mul", "x", gain), shift)


@rule(
    *over_root(_CENTRED, _PADDED),
    Op("mul", _CENTRED, Op("mul", inverse_root(_PADDED), "scale")),
    _as_batch_norm(inverse_root(_PADDED)),
    _as_batch_norm(Op("mul", inverse_root(_PADDED), "scale")),
    exact=False,
)
def recognize_layer_norm(
    b: Builder,
    root: Node,
    x: Value,
    mean: Node,
    variance: Node,
    epsilon: Value,
    scale: Value | None = None,
    bias: Value | None = None,
) -> Outcome:
    """(x - mean) / sqrt(variance + epsilon), or the same multiplied out -> layer_norm(x)."""
    if not x.type.size:
        return Declined("the input is empty")
    if not x.type.is_float:
        return Declined("integer division truncates")
    if mean.attrs != variance.attrs or not mean.attrs["keepdims"]:
        return Declined("the mean and the variance do not both keep the same axes")
    if (padding := number(epsilon)) is None:
        return Declined("epsilon is not a scalar")
    if root.output.type != x.type or variance.inputs[0].type != x.type:
        return Declined("a constant broadcasts the input")
    affine = (1, bias) if scale is None and bias is not None else (scale, bias)
    return b.layer_norm(x, *affine, axes=mean.attrs["axes"], epsilon=padding)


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


@rule(Op("cast", Op(("layer_norm", "rms_norm"), name="norm")))
def norm_without_casts(b: Builder, root: Node, norm: Node) -> Outcome:
    """Drop the casts to float32 and back around a norm, which works in float32 anyway."""
    x = widened_from(norm.inputs[0])
    if x is None or narrowed_from(root.output) is None or x.type != root.output.type:
        return None
    if len(norm.output.uses) > 1:
        return Declined("the normalized value has another user")
    return b.emit(norm.op, x, *norm.inputs[1:], **norm.attrs)
