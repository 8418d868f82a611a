"""The com.microsoft QLinear ops. Each dequantizes, applies a float op, and quantizes again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.convolution import Ints, window_attributes
from jaxgraph.converters.ops.quantization import per_tensor, zero_point_of
from jaxgraph.ir.graph import Value

_DOMAIN = "com.microsoft"

Input = Value | None  # any zero point may be left out, even before an input that may not


def _parameters(c: Context, like: Value, scale: Input, zero: Input) -> tuple[Value, Value]:
    c.require(scale is not None, "a scale is missing")
    assert scale is not None
    return per_tensor(c, scale), per_tensor(c, zero_point_of(c, like, zero))


def _real(c: Context, x: Input, scale: Input, zero: Input) -> Value:
    c.require(x is not None, "an operand is missing")
    assert x is not None
    return c.dequantize(x, *_parameters(c, x, scale, zero), to=np.float32)


def _quantized(c: Context, y: Value, scale: Input, zero: Input, *, like: Value) -> Value:
    return c.quantize(y, *_parameters(c, like, scale, zero), saturate=True)


@converts("QLinearAdd", "QLinearMul", domain=_DOMAIN)
def qlinear_binary(
    c: Context,
    a: Value,
    a_scale: Value,
    a_zero: Input = None,
    b: Input = None,
    b_scale: Input = None,
    b_zero: Input = None,
    y_scale: Input = None,
    y_zero: Input = None,
) -> Value:
    op = c.add if c.source.op_type == "QLinearAdd" else c.mul
    y = op(_real(c, a, a_scale, a_zero), _real(c, b, b_scale, b_zero))
    return _quantized(c, y, y_scale, y_zero, like=a)


def _operand(c: Context, x: Value, parameters: Sequence[Input]) -> Value:
    """The real values of an op's one operand. `parameters` are its own and then the result's."""
    c.require(len(parameters) in (3, 4), "needs a scale and a zero point for its input and output")
    return _real(c, x, *parameters[:2])


def _result(c: Context, y: Value, x: Value, parameters: Sequence[Input]) -> Value:
    scale, zero = (*parameters, None)[2:4]
    return _quantized(c, y, scale, zero, like=x)


@converts("QLinearSigmoid", domain=_DOMAIN)
def qlinear_sigmoid(c: Context, x: Value, *parameters: Input) -> Value:
    return _result(c, c.sigmoid(_operand(c, x, parameters)), x, parameters)


@converts("QLinearLeakyRelu", domain=_DOMAIN)
def qlinear_leaky_relu(c: Context, x: Value, *parameters: Input, alpha: float = 0.01) -> Value:
    return _result(c, c.leaky_relu(_operand(c, x, parameters), alpha=alpha), x, parameters)


@converts("QLinearSoftmax", domain=_DOMAIN)
def qlinear_softmax(c: Context, x: Value, *parameters: Input, opset: int, axis: int = -1) -> Value:
    axis = c.axis(axis, x.rank)
    y = c.softmax(_operand(c, x, parameters), axes=[axis] if opset >= 13 else range(axis, x.rank))
    return _result(c, y, x, parameters)


@converts("QLinearGlobalAveragePool", domain=_DOMAIN)
def qlinear_global_average_pool(
    c: Context, x: Value, *parameters: Input, channels_last: int = 0
) -> Value:
    c.require(x.rank > 2, f"{x.type} has no spatial axes")
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    y = c.reduce_mean(_operand(c, x, parameters), axes=axes, keepdims=True)
    return _result(c, y, x, parameters)


@converts("QLinearAveragePool", domain=_DOMAIN)
def qlinear_average_pool(
    c: Context,
    x: Value,
    *parameters: Input,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Ints = None,
    strides: Ints = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Value:
    spatial = x.shape[1:-1] if channels_last else x.shape[2:]
    attrs = window_attributes(c, spatial, kernel_shape, auto_pad, pads, strides, None, ceil_mode)
    y = c.average_pool(
        _operand(c, x, parameters),
        window=kernel_shape,
        **attrs,
        counted_pads=attrs["pads"] if count_include_pad else [(0, 0)] * len(spatial),
        channels_last=bool(channels_last),
    )
    return _result(c, y, x, parameters)


@converts("QLinearConcat", domain=_DOMAIN)
def qlinear_concat(
    c: Context, y_scale: Value, y_zero: Value, first: Value, *rest: Input, axis: int
) -> Value:
    inputs = first, *rest
    c.require(len(inputs) % 3 == 0, "needs a scale and a zero point for each tensor")
    parts = [_real(c, *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    y = c.concat(*parts, axis=c.axis(axis, first.rank))
    return _quantized(c, y, y_scale, y_zero, like=first)


@converts("QLinearWhere", domain=_DOMAIN)
def qlinear_where(
    c: Context,
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = c.where(condition, _real(c, a, a_scale, a_zero), _real(c, b, b_scale, b_zero))
    return _quantized(c, y, y_scale, y_zero, like=a)
