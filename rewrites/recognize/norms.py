"""LayerNorm, RMSNorm and GroupNorm as exporters spell them out, and a norm with its sum."""

from __future__ import annotations

import math

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.helpers import (
    inverse_root,
    made_by,
    narrowed_from,
    number,
    over_root,
    reshaped,
    square,
    widened_from,
)
from jaxgraph.rewrites.engine.pattern import AnyOf, Const, Op, Pattern, Uncrowded
from jaxgraph.rewrites.engine.rules import Declined, Outcome, RuleContext, rule

_MEAN = Op("reduce_mean", "x", name="mean")
_CENTRED = Op("sub", "x", _MEAN)
_VARIANCE = AnyOf(
    Op("reduce_mean", square(_CENTRED), name="variance"),
    Op("sub", Op("reduce_mean", square("x"), name="variance"), square(_MEAN), name="difference"),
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
    context: RuleContext,
    scale: Value | None = None,
    bias: Value | None = None,
    difference: Node | None = None,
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
    if context.is_faithful and (difference is not None or root.op == "add"):
        return Declined('"highest" keeps the multiplied-out form, in which a large mean cancels')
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
    return b.emit(norm.op, *norm.inputs, operand, **norm.attrs)


@rule(Op("cast", Op(("layer_norm", "rms_norm"), name="norm")))
def norm_without_casts(b: Builder, root: Node, norm: Node) -> Outcome:
    """Drop the casts to float32 and back around a norm, which works in float32 anyway."""
    x = widened_from(norm.inputs[0])
    if x is None or narrowed_from(root.output) is None or x.type != root.output.type:
        return None
    if len(norm.output.uses) > 1:
        return Declined("the normalized value has another user")
    return b.emit(norm.op, x, *norm.inputs[1:], **norm.attrs)


_MEAN_SQUARE = Op("add", Op("reduce_mean", square("x"), name="mean"), Const("epsilon"))


@rule(*over_root("x", _MEAN_SQUARE), exact=False)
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


# Words, positions and token types, and the few more that layout models add.
_MOST_TERMS = 8


@rule(Op("layer_norm", Op("add", name="total"), "scale", "bias"))
def recognize_embed_layer_norm(
    b: Builder, root: Node, total: Node, scale: Value, bias: Value
) -> Outcome:
    """layer_norm(words[ids] + positions + ...) -> embed_layer_norm."""
    terms = list(total.inputs)
    while len(terms) < _MOST_TERMS and (add := made_by(terms[0], "add")) is not None:
        if len(add.output.uses) > 1:
            return None
        terms[:1] = add.inputs
    computed = [term for term in terms if term.constant is None]
    if not computed or not all(map(_is_lookup, computed)):
        return None
    if len(total.output.uses) > 1:
        return Declined("the sum has another user")
    return b.embed_layer_norm(scale, bias, *terms, **root.attrs)


@rule(Op("layer_norm"))
def recognize_skip_layer_norm(b: Builder, root: Node) -> Outcome:
    """layer_norm(x + skip) -> skip_layer_norm(x, skip)."""
    total, *affine = root.inputs
    if (add := made_by(total, "add")) is None:
        return None
    if any(term.type != total.type for term in add.inputs):
        return Declined("a term of the sum is broadcast")
    if len(total.uses) > 1:
        return Declined("the sum has another user")
    return b.skip_layer_norm(*add.inputs, *affine, **root.attrs)


def _is_lookup(value: Value) -> bool:
    gather = made_by(value, "gather")
    return (
        gather is not None and gather.attrs["axis"] == 0 and gather.inputs[0].constant is not None
    )


@rule(Op("reshape", Op("group_norm", name="norm")), exact=False)
def group_norm_from_instance_norm(b: Builder, root: Node, norm: Node) -> Outcome:
    """reshape(instance_norm(reshape(x))) -> group_norm(x)."""
    grouped, *affine = norm.inputs
    shape = root.output.shape
    if made_by(grouped, "reshape") is None or norm.attrs["channels_last"] or not grouped.type.size:
        return None
    if len(shape) < 2 or shape[0] != grouped.shape[0] or shape[1] % grouped.shape[1]:
        return Declined("the groups are not whole channels of one example")
    if len(norm.output.uses) > 1:
        return Declined("the normalized value has another user")
    if any(vector.constant is None for vector in affine):
        return Declined("the scale or the bias is computed at run time")
    width = shape[1] // grouped.shape[1]
    affine = [b.repeat(vector, axis=0, count=width, like=vector.producer) for vector in affine]
    return b.group_norm(reshaped(b, grouped, shape), *affine, **norm.attrs)


@rule(Op("reshape", Op("layer_norm", name="norm")), exact=False)
def group_norm_from_layer_norm(b: Builder, root: Node, norm: Node) -> Outcome:
    """A layer_norm of each group between two reshapes -> group_norm, channels first or last."""
    grouped, *affine = norm.inputs
    split = made_by(grouped, "reshape")
    if split is None or (x := split.inputs[0]).type != root.output.type or not x.type.size:
        return None
    kept = [axis for axis in range(grouped.rank) if axis not in norm.attrs["axes"]]
    if len(kept) != 2 or kept[0] != 0 or x.rank < 2 or grouped.shape[0] != x.shape[0]:
        return None
    axis, groups = kept[1], grouped.shape[kept[1]]
    channels = x.shape[1 if axis == 1 else -1]
    is_last = axis > 1 and math.prod(grouped.shape[axis:]) == channels
    if channels % groups or not (axis == 1 or is_last):
        return Declined("the groups are not whole channels of one example")
    if len(norm.output.uses) > 1:
        return Declined("the normalized value has another user")
    per_channel = (groups, channels // groups)
    if affine and grouped.shape[axis : axis + 2] != per_channel:
        return Declined("the scale is not one number for each channel")
    if not all(_lies_along(vector, grouped, axis, per_channel) for vector in affine):
        return Declined("the scale or the bias is not one number for each channel")
    affine = [reshaped(b, vector, [channels]) for vector in affine]
    epsilon = norm.attrs["epsilon"]
    return b.group_norm(x, *affine, groups=groups, epsilon=epsilon, channels_last=is_last)


@rule(Uncrowded(("mul", "add"), Op("group_norm", name="norm"), Const("operand")), exact=False)
def group_norm_affine(b: Builder, root: Node, norm: Node, operand: Value) -> Outcome:
    """Take a scale or a bias for each channel into a group_norm."""
    x, *affine = norm.inputs
    axis = x.rank - 1 if norm.attrs["channels_last"] else 1
    if len(norm.output.uses) > 1:
        return Declined("the normalized value has another user")
    if not _lies_along(operand, x, axis, (x.shape[axis],)):
        return Declined("the constant is not one number for each channel")
    if any(vector.constant is None for vector in affine):
        return Declined("the norm's own scale or bias is computed at run time")
    vector, like = reshaped(b, operand, [x.shape[axis]]), operand.producer
    # In half precision, a product or a sum of the vectors could overflow where no result does.
    wide = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    vector, *affine = (
        each if each.dtype == wide else b.cast(each, to=wide, like=like)
        for each in (vector, *affine)
    )
    if root.op == "mul":
        affine = [b.mul(each, vector, like=like) for each in affine] or [vector]
    else:
        scale = affine[0] if affine else b.literal(np.ones(vector.shape), wide)
        affine = [scale, b.add(affine[1], vector, like=like) if affine[1:] else vector]
    return b.group_norm(x, *affine, **norm.attrs)


def _lies_along(vector: Value, x: Value, axis: int, extents: tuple[int, ...]) -> bool:
    """Whether, broadcast against `x`, it has these extents from `axis` on, and 1 elsewhere."""
    wanted = (1,) * axis + extents + (1,) * (x.rank - axis - len(extents))
    return (1,) * (x.rank - vector.rank) + vector.shape == wanted
