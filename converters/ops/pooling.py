"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgraph.converters.context import Context
from jaxgraph.converters.ops.convolution import Ints, window_attributes, window_steps
from jaxgraph.converters.registry import converts
from jaxgraph.ir.graph import Value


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
    if not count_include_pad:
        counted = [(0, 0)] * len(kernel_shape)
    elif auto_pad.startswith("SAME"):
        counted = attrs["pads"]
    else:  # without what ceil_mode adds
        _, _, counted = window_steps(c, *geometry)
    return c.average_pool(
        x, window=kernel_shape, **attrs, counted_pads=counted, channels_last=False
    )
