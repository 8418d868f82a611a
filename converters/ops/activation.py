"""Activations."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.elementwise import require_broadcast, widened
from jaxgraph.errors import Error
from jaxgraph.ir.graph import Value

_WITHOUT_ATTRIBUTES = {
    "HardSwish": "hard_swish",
    "Mish": "mish",
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Softplus": "softplus",
}


@converts(*_WITHOUT_ATTRIBUTES)
def plain_activation(c: Context, x: Value) -> Value:
    return c.emit(_WITHOUT_ATTRIBUTES[c.source.op_type], x)


@converts("LeakyRelu")
def leaky_relu(c: Context, x: Value, *, alpha: float) -> Value:
    return c.leaky_relu(x, alpha=alpha)


@converts("PRelu")
def prelu(c: Context, x: Value, slope: Value) -> Value:
    if c.opset < 7 and slope.rank == 1:  # one for each channel
        slope = c.reshaped(slope, slope.shape + (1,) * (x.rank - 2))
    require_broadcast(c, slope, x)
    return c.where(c.less(x, 0), c.mul(x, slope), x)


@converts("ThresholdedRelu")
def thresholded_relu(c: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return c.where(c.greater(x, alpha), x, 0)


@converts("Elu", "Selu")
def elu(c: Context, x: Value, *, alpha: float, gamma: float = 1.0) -> Value:
    return c.elu(x, alpha=alpha, input_scale=1.0, output_scale=gamma)


@converts("Celu")
def celu(c: Context, x: Value, *, alpha: float) -> Value:
    c.require(alpha != 0, "alpha is zero")
    return c.elu(x, alpha=alpha, input_scale=1 / alpha, output_scale=1.0)


@converts("HardSigmoid")
def hard_sigmoid(c: Context, x: Value, *, alpha: float, beta: float) -> Value:
    return c.hard_sigmoid(x, alpha=alpha, beta=beta)


@converts("Softsign")
def softsign(c: Context, x: Value) -> Value:
    wide = widened(c, x)
    return c.as_type(c.div(wide, c.add(c.abs(wide), 1)), x.dtype)


@converts("Shrink")
def shrink(c: Context, x: Value, *, bias: float, lambd: float) -> Value:
    real = c.cast(x, to=np.float64) if x.type.is_integer else widened(c, x)
    above = c.where(c.greater(real, lambd), c.sub(real, bias), 0)
    return c.as_type(c.where(c.less(real, -lambd), c.add(real, bias), above), x.dtype)


@converts("Swish")
def swish(c: Context, x: Value, *, alpha: float) -> Value:
    if alpha == 1:
        return c.silu(x)
    wide = widened(c, x)
    return c.as_type(c.mul(wide, c.sigmoid(c.mul(wide, alpha))), x.dtype)


@converts("Gelu")
def gelu(c: Context, x: Value, *, approximate: str = "none") -> Value:
    c.require(approximate in ("none", "tanh"), f"approximate={approximate!r} is not supported")
    return c.gelu(x, approximate=approximate == "tanh")


@converts("SwiGLU", "GeGLU")
def gated(
    c: Context, gate: Value, x: Value, *, alpha: float = 1.0, approximate: str = "none"
) -> Value:
    c.require(gate.type == x.type, f"the gate is {gate.type}, but the value is {x.type}")
    if c.source.op_type == "SwiGLU":
        return c.mul(swish(c, gate, alpha=alpha), x)
    activated = gelu(c, widened(c, gate), approximate=approximate)
    return c.as_type(c.mul(activated, widened(c, x)), x.dtype)


def fused_activation(c: Context, x: Value, name: str, parameters: Sequence[float | None]) -> Value:
    """What ONNX Runtime has folded into a convolution or a matrix product."""
    match name, *parameters:
        case ("Relu" | "Sigmoid" | "Softplus" | "Tanh", *_):
            return c.emit(name.lower(), x)
        case ("Softsign", *_):
            return softsign(c, x)
        case ("LeakyRelu", float(slope), *_):
            return leaky_relu(c, x, alpha=slope)
        case ("ThresholdedRelu", float(threshold), *_):
            return thresholded_relu(c, x, alpha=threshold)
        case ("Elu", float(depth), *_):
            return elu(c, x, alpha=depth)
        case ("Selu", float(depth), float(gain)):
            return elu(c, x, alpha=depth, gamma=gain)
        case ("HardSigmoid", float(slope), float(offset)):
            return hard_sigmoid(c, x, alpha=slope, beta=offset)
        case ("Clip", float(low), float(high)):
            return c.min(c.max(x, low), high)
    raise Error(f"the activation {name!r} is not supported, or lacks a parameter")


@converts("Softmax", "LogSoftmax")
def softmax(c: Context, x: Value, *, axis: int) -> Value:
    axis = c.axis(axis, x.rank)
    axes = [axis] if c.opset >= 13 else range(axis, x.rank)
    return c.emit("softmax" if c.source.op_type == "Softmax" else "log_softmax", x, axes=axes)


@converts("Hardmax")
def hardmax(c: Context, x: Value, *, axis: int) -> Value:
    axis = c.axis(axis, x.rank)
    if c.opset >= 13:
        return c.hardmax(x, axis=axis)
    rows = c.reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return c.reshaped(c.hardmax(rows, axis=axis), x.shape)
