"""Activations."""

from __future__ import annotations

from jaxgraph.converters.context import Context
from jaxgraph.converters.registry import converts
from jaxgraph.ir.graph import Value


@converts("Gelu")
def gelu(c: Context, x: Value, *, approximate: str = "none") -> Value:
    c.require(approximate in ("none", "tanh"), f"approximate={approximate!r} is not supported")
    return c.gelu(x, approximate=approximate == "tanh")


@converts("Softmax", "LogSoftmax")
def softmax(c: Context, x: Value, *, axis: int) -> Value:
    axis = c.axis(axis, x.rank)
    axes = [axis] if c.opset >= 13 else range(axis, x.rank)
    return c.emit("softmax" if c.source.op_type == "Softmax" else "log_softmax", x, axes=axes)
