"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.convolution import Ints, window_attributes, window_steps
from jaxgraph.converters.ops.normalization import widened
from jaxgraph.ir.graph import Value
from jaxgraph.ops.convolution import window_counts


@converts("MaxPool")
def max_pool(
    c: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Value | tuple[Value, Value]:
    attrs = window_attributes(
        c, x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode
    )
    y = c.max_pool(x, window=kernel_shape, **attrs, channels_last=False)
    if not c.wants(1):
        return y
    return y, c.max_pool_indices(x, window=kernel_shape, **attrs, column_major=bool(storage_order))


@converts("AveragePool")
def average_pool(
    c: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    geometry = x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations
    attrs = window_attributes(c, *geometry, ceil_mode)
    window = tuple(kernel_shape)
    for table in zip(window_counts(x.shape[2:], window, **attrs), window, strict=True):
        c.require_room("a table of its taps", table, "int64")  # the lowering counts them in NumPy
    if not count_include_pad:
        counted = [(0, 0)] * len(kernel_shape)
    elif auto_pad.startswith("SAME") or (c.opset < 19 and not ceil_mode):  # with any overhang
        counted = attrs["pads"]
    else:  # as in ONNX Runtime and PyTorch, what ceil_mode adds does not count
        _, _, counted = window_steps(c, *geometry)
    return c.average_pool(x, window=window, **attrs, counted_pads=counted, channels_last=False)


@converts("LpPool")
def lp_pool(
    c: Context,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str,
    p: float,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    ceil_mode: int = 0,
) -> Value:
    attrs = window_attributes(
        c, x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode
    )
    total = c.sum_pool(_powers(c, x, p), window=kernel_shape, **attrs, channels_last=False)
    return c.as_type(c.pow(total, 1 / p), x.dtype)


@converts("GlobalLpPool")
def global_lp_pool(c: Context, x: Value, *, p: float) -> Value:
    total = c.reduce_sum(_powers(c, x, p), axes=range(2, x.rank), keepdims=True)
    return c.as_type(c.pow(total, 1 / p), x.dtype)


def _powers(c: Context, x: Value, p: float) -> Value:
    c.require(p > 0, f"p must be positive, not {p}")
    return c.pow(c.abs(widened(c, x)), p)


@converts("MaxUnpool")
def max_unpool(
    c: Context,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    c.require(indices.shape == x.shape, f"needs an index for each element of {x.type}")
    strides, _, given = window_steps(c, x.shape[2:], kernel_shape, "NOTSET", pads, strides, None)
    if output_shape is None:
        axes = zip(x.shape[2:], strides, kernel_shape, given, strict=True)
        shape = [*x.shape[:2], *((n - 1) * step + span - sum(pad) for n, step, span, pad in axes)]
    else:
        shape = c.ints(output_shape)
    c.require(len(shape) == x.rank and min(shape) >= 0, f"cannot unpool {x.type} to {shape}")
    require_in_range(c, indices, math.prod(shape), "position")
    return c.max_unpool(x, indices, shape=shape)
