"""GroupNorm, which exporters write as another norm between two reshapes."""

from __future__ import annotations

import math

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.helpers import made_by, reshaped
from jaxgraph.rewrites.engine.pattern import Const, Op, Uncrowded
from jaxgraph.rewrites.engine.rules import Declined, Outcome, rule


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
    """The same where each group is normalized by its moments, with channels first or last."""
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
