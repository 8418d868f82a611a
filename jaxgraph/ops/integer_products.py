"""Exact products of 8-bit tensors less their zero points, as int8 x int8 -> int32 dots.

They are built from several ops, so that all that depends on the weights alone is folded before the
run.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxgraph.ir.graph import Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.convolution import Ints


def centered_matmul(b: Builder, x: Value, x_zero: Value, w: Value, w_zero: Value) -> Value:
    """`(x - x_zero) @ (w - w_zero)`, for ranks of two and more.

    The zero points broadcast against their tensors, and are constant along the contracted axis.
    """
    has_x_zero, has_w_zero = not _is_centered(x_zero), not _is_centered(w_zero)
    x, w = _signed(b, x), _signed(b, w)
    y = b.integer_matmul(x, w)
    if has_x_zero:
        x_zero = b.cast(_signed(b, x_zero), to=np.int32)
        y = b.sub(y, b.mul(x_zero, _total(b, w, w.rank - 2)))
    if has_w_zero:
        rows = _total(b, x, x.rank - 1)
        if has_x_zero:
            rows = b.sub(rows, b.mul(x_zero, x.shape[-1]))
        y = b.sub(y, b.mul(rows, b.cast(_signed(b, w_zero), to=np.int32)))
    return y


def centered_conv(
    b: Builder,
    x: Value,
    x_zero: Value,
    kernel: Value,
    kernel_zero: Value,
    *,
    groups: int,
    **window_steps: Any,
) -> Value:
    """The convolution of channels-last `x` with an OI... kernel, each less its zero point.

    `x_zero` is a scalar, and `kernel_zero` a scalar or one for each filter. It is a dot over
    patches, because XLA has no fast integer convolution on the CPU and none to int32 on a GPU.
    """
    filters, channels, *window = kernel.shape
    patches = b.image_patches(x, x_zero, window=window, **window_steps)
    outer, taps = patches.shape[: x.rank - 1], math.prod(window)
    rows, depth, columns = math.prod(outer), taps * channels, filters // groups
    batch = (groups,) if groups > 1 else ()

    patches = _regrouped(b, patches, (rows, taps, groups, channels), (2, 0, 1, 3))
    matrix = _regrouped(b, kernel, (groups, columns, channels, taps), (0, 3, 2, 1))
    patches = b.reshape(patches, shape=(*batch, rows, depth))
    matrix = b.reshape(matrix, shape=(*batch, depth, columns))
    if kernel_zero.rank:
        kernel_zero = b.reshape(kernel_zero, shape=(*batch, 1, columns))
    y = centered_matmul(b, patches, x_zero, matrix, kernel_zero)
    return b.reshape(b.transpose(y, perm=(1, 0, 2)) if batch else y, shape=(*outer, filters))


def _regrouped(b: Builder, x: Value, shape: Ints, perm: Ints) -> Value:
    return b.transpose(b.reshape(x, shape=shape), perm=perm)


def _signed(b: Builder, x: Value) -> Value:
    """uint8 less 128. Done to a tensor and to its zero point, it keeps their difference."""
    return b.bitcast(b.xor(x, 128), to=np.int8) if x.dtype == np.uint8 else x


def _is_centered(zero_point: Value) -> bool:
    middle = 128 if zero_point.dtype == np.uint8 else 0
    return zero_point.literal is not None and bool((zero_point.literal == middle).all())


def _total(b: Builder, x: Value, axis: int) -> Value:
    return b.reduce_sum(b.cast(x, to=np.int32), axes=[axis], keepdims=True)
