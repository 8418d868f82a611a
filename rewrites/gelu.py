"""Gelu and its approximations, as exporters spell them out."""

from __future__ import annotations

import math

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import AnyOf, Const, Op, Pattern, Scalar
from jaxgraph.rewrites.rules import Declined, Outcome, rule
from jaxgraph.rewrites.spelling import number, square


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
