"""Gelu, as exporters spell it out before opset 20."""

from __future__ import annotations

import math

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import AnyOf, Op, Scalar
from jaxgraph.rewrites.rules import Declined, Outcome, rule

_OVER_ROOT_TWO = AnyOf(Op("div", "x", Scalar(math.sqrt(2))), Op("mul", "x", Scalar(math.sqrt(0.5))))
_CUBE = AnyOf(Op("pow", "x", Scalar(3)), Op("mul", "x", Op("mul", "x", "x")))
_CUBIC = Op(
    "mul", Scalar(math.sqrt(2 / math.pi)), Op("add", "x", Op("mul", Scalar(0.044715), _CUBE))
)
_CURVE = AnyOf(Op("erf", _OVER_ROOT_TWO, name="curve"), Op("tanh", _CUBIC, name="curve"))
_GATE = Op("add", _CURVE, Scalar(1))
_HALF = Scalar(0.5)


@rule(
    Op("mul", Op("mul", "x", _GATE), _HALF),
    Op("mul", Op("mul", "x", _HALF), _GATE),
    Op("mul", Op("mul", _GATE, _HALF), "x"),
    exact=False,
)
def recognize_gelu(b: Builder, root: Node, x: Value, curve: Node) -> Outcome:
    """x / 2 * (1 + erf(x / sqrt(2))), or its tanh approximation, in any order -> gelu(x)."""
    if root.output.type != x.type:
        return Declined("a constant broadcasts the input")
    return b.gelu(x, approximate=curve.op == "tanh")
