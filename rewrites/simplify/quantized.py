"""Integer kernels for the dots and convolutions of a model in quantize-dequantize form."""

from __future__ import annotations

import math

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.integer_products import centered_conv, centered_matmul
from jaxgraph.rewrites.engine.helpers import made_by, rearranged
from jaxgraph.rewrites.engine.pattern import AnyOf, Op
from jaxgraph.rewrites.engine.rules import Declined, Outcome, RuleContext, rule

_DEEPEST_SUM = np.iinfo(np.int32).max // 255**2
_FEWEST_CHANNELS = 24

_LEFT = Op("dequantize", name="left")
_RIGHT = Op("dequantize", name="right")
_MOVED = Op(("reshape", "transpose"), _LEFT, name="move")


@rule(Op("matmul", _LEFT, AnyOf(_RIGHT, Op("transpose", _RIGHT, name="turn"))), exact=False)
def integer_dot(
    b: Builder, root: Node, left: Node, right: Node, turn: Node | None = None
) -> Outcome:
    """dequantize(x) @ dequantize(w) -> an 8-bit dot with an int32 sum, and then the scales."""
    if min(value.rank for value in root.inputs) < 2 or any(root.attrs.values()):
        return None
    if reason := _obstacle(left, right, depth=left.output.shape[-1]):
        return Declined(reason)
    x, x_scale, x_zero = left.inputs
    w, w_scale, w_zero = right.inputs
    if turn is not None:
        w, w_scale, w_zero = (_turned(b, each, turn.attrs["perm"]) for each in right.inputs)
    varying = [each.shape[-1:] for each in (x_scale, x_zero)]
    varying += [each.shape[-2:-1] for each in (w_scale, w_zero)]
    if any(math.prod(extent) != 1 for extent in varying):
        return Declined("a scale or a zero point varies along the summed axis")
    return _scaled(b, centered_matmul(b, x, x_zero, w, w_zero), x_scale, w_scale)


@rule(Op("matmul", "x", _RIGHT), exact=False)
def float8_dot(b: Builder, root: Node, x: Value, right: Node, context: RuleContext) -> Outcome:
    """x @ dequantize(w) -> a product with the float8 codes of w, and on a GPU with those of x."""
    w, scale, _ = right.inputs
    if not _is_float8(right) or w.rank != 2 or w.constant is None or root.attrs:
        return None
    if math.prod(scale.shape[-2:-1]) != 1:
        return Declined("a scale varies along the summed axis")
    left = made_by(x, "dequantize")
    if context.platform == "gpu" and left and _is_float8(left) and not left.inputs[1].rank:
        turned = rearranged(b, "transpose", w, perm=(1, 0))
        return _scaled(b, b.float8_matmul(left.inputs[0], turned), left.inputs[1], scale)
    return b.mul(b.matmul(x, b.widen_weight(w)), scale)


def _is_float8(dequantize: Node) -> bool:
    x, scale, zero = dequantize.inputs
    is_float32 = scale.dtype == dequantize.output.dtype == np.float32
    is_centered = zero.literal is not None and not zero.literal.any()
    return x.dtype.name == "float8_e4m3fn" and is_float32 and is_centered


@rule(Op("conv", _LEFT, _RIGHT), Op("conv", _LEFT, _RIGHT, "bias"), exact=False)
def integer_conv(
    b: Builder, root: Node, left: Node, right: Node, bias: Value | None = None
) -> Outcome:
    """conv(dequantize(x), dequantize(w)) -> an 8-bit dot over patches, and then the scales."""
    attrs = dict(root.attrs)
    if attrs.pop("channels_last") or attrs.keys() != {"strides", "pads", "dilations", "groups"}:
        return None
    if reason := _obstacle(left, right, depth=math.prod(right.output.shape[1:])):
        return Declined(reason)
    x, x_scale, x_zero = left.inputs
    kernel, *parameters = right.inputs
    per_filter = (kernel.shape[0], *(1,) * (kernel.rank - 1))
    if x_scale.rank or x_zero.rank or any(p.shape not in ((), per_filter) for p in parameters):
        return Declined("a scale or a zero point varies along a summed axis")
    if attrs["groups"] > 1 and kernel.shape[1] == 1:
        return Declined("a depthwise convolution is too thin for a dot")
    scale, zero = (b.reshape(p, shape=p.shape[:1]) if p.rank else p for p in parameters)
    x = b.transpose(x, perm=(0, *range(2, x.rank), 1))
    y = _scaled(b, centered_conv(b, x, x_zero, kernel, zero, **attrs), x_scale, scale)
    y = y if bias is None else b.add(y, bias)
    return b.transpose(y, perm=(0, y.rank - 1, *range(1, y.rank - 1)))


@rule(*integer_conv.patterns, exact=False)
def integer_pointwise_conv(
    b: Builder, root: Node, left: Node, right: Node, bias: Value | None = None
) -> Outcome:
    """`integer_conv` for a window of one element, which has no patches to gather."""
    filters, channels, *window = right.output.shape
    if math.prod(window) > 1 or root.attrs["groups"] > 1:
        return None
    if min(filters, channels) < _FEWEST_CHANNELS:
        return Declined("it is too thin for an integer dot to gain")
    return integer_conv.function(b, root, left, right, bias)


@rule(Op("dequantize", Op("quantize", name="inner"), "scale", "zero"), exact=False)
def round_in_float(b: Builder, root: Node, inner: Node) -> Outcome:
    """dequantize(quantize(x)) -> x rounded to the grid, without the casts to 8 bits and back."""
    x, scale, zero = inner.inputs
    if not _is_8_bit(root) or x.dtype != np.float32 or len(inner.output.uses) > 1:
        return None
    if [v.constant or v for v in root.inputs[1:]] != [v.constant or v for v in (scale, zero)]:
        return None
    return b.fake_quantize(x, scale, zero)


@rule(Op("quantize", AnyOf(_LEFT, _MOVED), "new_scale", "new_zero"))
def cancel_quantization(b: Builder, root: Node, left: Node, move: Node | None = None) -> Outcome:
    """quantize(dequantize(x)) -> x, for one scale and zero point, also across a reshape."""
    x, scale, zero = left.inputs
    if not _is_8_bit(left) or scale.literal is None or scale.rank or zero.rank:
        return None
    ours, theirs = ([v.constant or v for v in node.inputs[1:]] for node in (root, left))
    if ours != theirs:
        return Declined("the scales or the zero points differ")
    limits = np.finfo(np.float32)
    if not limits.smallest_normal <= abs(scale.literal) <= limits.max / 256:
        return Declined("float32 does not hold every multiple of the scale")
    return x if move is None else b.emit(move.op, x, like=move, **move.attrs)


def _is_8_bit(dequantize: Node) -> bool:
    x, scale, _ = dequantize.inputs
    is_float32 = scale.dtype == dequantize.output.dtype == np.float32
    return x.dtype in (np.int8, np.uint8) and is_float32 and x.shape == dequantize.output.shape


def _obstacle(left: Node, right: Node, depth: int) -> str | None:
    if not (_is_8_bit(left) and _is_8_bit(right)):
        return "the operands are not 8-bit integers that stand for float32"
    if not (left.output.type.size and right.output.type.size):
        return "an operand is empty"
    return f"a sum of {depth:,} products may overflow int32" if depth > _DEEPEST_SUM else None


def _turned(b: Builder, value: Value, perm: tuple[int, ...]) -> Value:
    if not value.rank:
        return value
    padded = b.reshape(value, shape=(*(1,) * (len(perm) - value.rank), *value.shape))
    return b.transpose(padded, perm=perm)


def _scaled(b: Builder, total: Value, x_scale: Value, w_scale: Value) -> Value:
    return b.mul(b.cast(total, to=np.float32), b.mul(x_scale, w_scale))
