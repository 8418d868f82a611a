"""Softmax and LogSoftmax, as ONNX's function bodies spell them out."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule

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
