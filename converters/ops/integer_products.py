"""Matrix products and convolutions of quantized tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.convolution import Ints, window_attributes
from jaxgraph.converters.ops.elementwise import require_broadcast
from jaxgraph.converters.ops.linalg import transposed
from jaxgraph.converters.ops.quantization import dynamic_quantize_linear, per_tensor, zero_point_of
from jaxgraph.ir.graph import Value
from jaxgraph.ops.integer_products import centered_conv, centered_matmul

_ROWS, _COLUMNS = -2, -1


class _Product:
    """The factors of a matrix product, with a vector made a matrix as `numpy.matmul` does it."""

    def __init__(self, c: Context, a: Value, b: Value) -> None:
        c.require(a.rank > 0 and b.rank > 0, f"cannot multiply {a.type} by {b.type}")
        self._c = c
        self.a = a if a.rank > 1 else c.reshape(a, shape=(1, *a.shape))
        self.b = b if b.rank > 1 else c.reshape(b, shape=(*b.shape, 1))
        self._kept = (*a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))

    def per_row(self, parameter: Value) -> Value:
        return self._along(_ROWS, self.a, parameter)

    def per_column(self, parameter: Value) -> Value:
        return self._along(_COLUMNS, self.b, parameter)

    def total(self, a_zero: Value | None, b_zero: Value | None) -> Value:
        """The product of the factors less their zero points, in int32."""
        a_zero = self.per_row(zero_point_of(self._c, self.a, a_zero))
        b_zero = self.per_column(zero_point_of(self._c, self.b, b_zero))
        return centered_matmul(self._c, self.a, a_zero, self.b, b_zero)

    def scale(self, a_scale: Value, b_scale: Value) -> Value:
        """What one step of the total is worth, in float32."""
        scales = self.per_row(a_scale), self.per_column(b_scale)
        return self._c.mul(*(self._c.as_type(scale, np.float32) for scale in scales))

    def result(self, y: Value) -> Value:
        """Without the axes that vectors were given."""
        return self._c.reshaped(y, (*y.shape[:-2], *self._kept))

    def _along(self, axis: int, matrix: Value, parameter: Value) -> Value:
        c = self._c
        if parameter.type.size == 1:
            return per_tensor(c, parameter)
        if parameter.rank == 1:
            (size,) = parameter.shape
            parameter = c.reshape(parameter, shape=(size, 1) if axis == _ROWS else (1, size))
        require_broadcast(c, parameter, matrix)
        contracted = _COLUMNS if axis == _ROWS else _ROWS
        c.require(
            parameter.shape[contracted] == 1, f"{parameter.type} varies along the summed axis"
        )
        return parameter


def _requantized(c: Context, total: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    multiplier = c.div(scale, c.as_type(per_tensor(c, y_scale), np.float32))
    return c.requantize(total, multiplier, per_tensor(c, y_zero))


@converts("MatMulInteger")
def matmul_integer(
    c: Context, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    product = _Product(c, a, b)
    return product.result(product.total(a_zero, b_zero))


@converts("QLinearMatMul")
def qlinear_matmul(
    c: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    product = _Product(c, a, b)
    if a.type.is_integer and b.type.is_integer:
        total = product.total(a_zero, b_zero)
    else:  # float8
        one = np.float32(1)
        total = c.matmul(
            c.dequantize(product.a, one, product.per_row(a_zero), to=np.float32),
            c.dequantize(product.b, one, product.per_column(b_zero), to=np.float32),
        )
    return product.result(_requantized(c, total, product.scale(a_scale, b_scale), y_scale, y_zero))


@converts("MatMulIntegerToFloat", domain="com.microsoft")
def matmul_integer_to_float(
    c: Context,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    product = _Product(c, a, b)
    y = c.mul(c.cast(product.total(a_zero, b_zero), to=np.float32), product.scale(a_scale, b_scale))
    if bias is not None:
        y = c.add(y, c.as_type(product.per_column(bias), np.float32))
    return product.result(c.as_type(y, a_scale.dtype))


@converts("DynamicQuantizeMatMul", domain="com.microsoft")
def dynamic_quantize_matmul(
    c: Context,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, a_scale, a_zero = dynamic_quantize_linear(c, a)
    return matmul_integer_to_float(c, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("QGemm", domain="com.microsoft")
def qgemm(
    c: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    addend: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    c.require(a.rank == b.rank == 2, f"needs two matrices, not {a.type} and {b.type}")
    c.require((y_scale is None) == (y_zero is None), "needs y_scale and y_zero_point, or neither")
    product = _Product(c, transposed(c, a) if transA else a, transposed(c, b) if transB else b)
    total = product.total(a_zero, b_zero)
    if addend is not None:
        require_broadcast(c, addend, total)
        total = c.add(total, addend)
    scale = product.scale(c.mul(a_scale, alpha), b_scale)
    if y_scale is None or y_zero is None:
        return c.mul(c.cast(total, to=np.float32), scale)
    return _requantized(c, total, scale, y_scale, y_zero)


@converts("ConvInteger")
def conv_integer(
    c: Context,
    x: Value,
    kernel: Value,
    x_zero: Value | None = None,
    kernel_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Value:
    steps = auto_pad, pads, strides, dilations
    y = _convolved(c, _to_last(c, x), x_zero, kernel, kernel_zero, group, kernel_shape, steps)
    return _to_first(c, y)


@converts("QLinearConv")
@converts("QLinearConv", domain="com.microsoft")
def qlinear_conv(
    c: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    kernel: Value,
    kernel_scale: Value,
    kernel_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    channels_last: int = 0,
) -> Value:
    x = x if channels_last else _to_last(c, x)
    steps = auto_pad, pads, strides, dilations
    total = _convolved(c, x, x_zero, kernel, kernel_zero, group, kernel_shape, steps)
    if bias is not None:
        c.require(bias.shape == kernel.shape[:1], "needs one bias for each filter")
        total = c.add(total, bias)
    scale = c.mul(per_tensor(c, x_scale), _per_filter(c, kernel, kernel_scale))
    y = _requantized(c, total, scale, y_scale, y_zero)
    return y if channels_last else _to_first(c, y)


def _convolved(
    c: Context,
    x: Value,
    x_zero: Value | None,
    kernel: Value,
    kernel_zero: Value | None,
    groups: int,
    kernel_shape: Ints,
    steps: tuple[Any, ...],
) -> Value:
    """The int32 convolution, with the channels of `x` and of the result last."""
    window = kernel.shape[2:]
    c.require(kernel_shape in (None, window), f"kernel_shape differs from the kernel's {window}")
    attrs = window_attributes(c, x.shape[1:-1], window, *steps)
    fits = groups > 0 and x.shape[-1] == kernel.shape[1] * groups and not kernel.shape[0] % groups
    c.require(fits, f"{kernel.type} does not fit {x.shape[-1]} channels in {groups} groups")
    x_zero = per_tensor(c, zero_point_of(c, x, x_zero))
    kernel_zero = _per_filter(c, kernel, zero_point_of(c, kernel, kernel_zero))
    return centered_conv(c, x, x_zero, kernel, kernel_zero, groups=groups, **attrs)


def _per_filter(c: Context, kernel: Value, parameter: Value) -> Value:
    return parameter if parameter.shape == kernel.shape[:1] else per_tensor(c, parameter)


def _to_last(c: Context, x: Value) -> Value:
    c.require(x.rank > 2, f"{x.type} has no spatial axes")
    return c.transpose(x, perm=(0, *range(2, x.rank), 1))


def _to_first(c: Context, x: Value) -> Value:
    return c.transpose(x, perm=(0, x.rank - 1, *range(1, x.rank - 1)))
