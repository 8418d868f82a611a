"""Gelu, SiLU and Softmax as exporters spell them out, and an activation with its bias."""

from __future__ import annotations

import math

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.helpers import number, square
from jaxgraph.rewrites.engine.pattern import AnyOf, Const, Op, Pattern, Scalar
from jaxgraph.rewrites.engine.rules import Declined, Outcome, rule


def _over_root_two(x: Pattern | str, sign: int = 1) -> Pattern:
    root = sign * math.sqrt(2)
    return AnyOf(Op("div", x, Scalar(root)), Op("mul", x, Scalar(1 / root)))


def _product(a: Pattern | str, b: Pattern | str, c: Pattern | str) -> tuple[Op, ...]:
    return tuple(Op("mul", Op("mul", p, q), r) for p, q, r in [(a, b, c), (a, c, b), (b, c, a)])


_SLOPE, _BEND = Scalar(math.sqrt(2 / math.pi)), Scalar(0.044715)
_CUBE = AnyOf(Op("pow", "x", Scalar(3)), Op("mul", "x", square("x")))
_CUBIC = AnyOf(
    Op("mul", _SLOPE, Op("add", "x", Op("mul", _BEND, _CUBE))),
    *_product(_SLOPE, "x", Op("add", Scalar(1), AnyOf(*_product(_BEND, "x", "x")))),
)
_CURVE = AnyOf(Op("erf", _over_root_two("x"), name="curve"), Op("tanh", _CUBIC, name="curve"))
_MIRRORED = AnyOf(
    _over_root_two(Op("neg", "x")), _over_root_two("x", -1), Op("neg", _over_root_two("x"))
)
# TensorFlow has erfc(-x / sqrt(2)), and ONNX has no erfc.
_GATE = AnyOf(
    Op("add", _CURVE, Scalar(1)), Op("sub", Scalar(1), Op("erf", _MIRRORED, name="curve"))
)


@rule(*_product("x", _GATE, Scalar(0.5)), exact=False)
def recognize_gelu(b: Builder, root: Node, x: Value, curve: Node) -> Outcome:
    """x / 2 * (1 + erf(x / sqrt(2))), or its tanh approximation, in any order -> gelu(x)."""
    if root.output.type != x.type:
        return Declined("a constant broadcasts the input")
    return b.gelu(x, approximate=curve.op == "tanh")


@rule(Op("mul", "x", Op("sigmoid", Op("mul", "x", Const("alpha")))), exact=False)
def recognize_quick_gelu(b: Builder, root: Node, x: Value, alpha: Value) -> Outcome:
    """x * sigmoid(alpha * x) -> quick_gelu(x)."""
    if (slope := number(alpha)) is None:
        return Declined("the slope is not a scalar")
    if root.output.type != x.type:
        return Declined("a constant broadcasts the input")
    return b.quick_gelu(x, alpha=slope)


@rule(Op("mul", "x", Op("sigmoid", "x")), exact=False)
def recognize_silu(b: Builder, x: Value) -> Outcome:
    """x * sigmoid(x) -> silu(x)."""
    return b.silu(x)


_SHIFTED = Op("sub", "x", Op("reduce_max", "x", name="peak"))
_EXPONENTIALS = Op("exp", _SHIFTED)
_TOTAL = Op("reduce_sum", _EXPONENTIALS, name="total")


@rule(
    Op("div", _EXPONENTIALS, _TOTAL),
    Op("mul", _EXPONENTIALS, Op("reciprocal", _TOTAL)),
    exact=False,
)
def recognize_softmax(b: Builder, x: Value, peak: Node, total: Node) -> Outcome:
    """exp(x - max) / sum(exp(x - max)) -> softmax(x)."""
    return _mismatch(peak, total) or b.softmax(x, axes=peak.attrs["axes"])


@rule(Op("sub", _SHIFTED, Op("log", _TOTAL)), exact=False)
def recognize_log_softmax(b: Builder, x: Value, peak: Node, total: Node) -> Outcome:
    """x - max - log(sum(exp(x - max))) -> log_softmax(x)."""
    return _mismatch(peak, total) or b.log_softmax(x, axes=peak.attrs["axes"])


def _mismatch(peak: Node, total: Node) -> Declined | None:
    if peak.attrs != total.attrs or not peak.attrs["keepdims"]:
        return Declined("the maximum and the sum do not both keep the same axes")
    axes, rank = peak.attrs["axes"], peak.output.rank
    if len(axes) > 1 and min(axes) < rank - len(axes):
        return Declined("ONNX has no softmax over several inner axes to export it as")
    return None


@rule(Op(("relu", "gelu", "quick_gelu", "silu"), Op("add", "x", Const("bias"), name="add")))
def recognize_bias_activation(b: Builder, root: Node, add: Node, x: Value, bias: Value) -> Outcome:
    """activation(x + bias) -> bias_activation(x, bias)."""
    if add.output.type != x.type:
        return Declined("the bias broadcasts the input")
    if len(add.output.uses) > 1:
        return Declined("the sum has another user")
    return b.bias_activation(x, bias, activation=root.op, **root.attrs)
