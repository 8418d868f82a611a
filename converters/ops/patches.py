"""Ops that address each tap of each sliding window."""

from __future__ import annotations

import math

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.convolution import Ints, kernel_window, window_attributes
from jaxgraph.ir.graph import Value
from jaxgraph.ops.patches import window_counts


@converts("Col2Im")
def col2im(
    c: Context,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Value:
    spatial, window = tuple(c.ints(image_shape)), tuple(c.ints(block_shape))
    attrs = window_attributes(c, spatial, window, "NOTSET", pads, strides, dilations)
    count = math.prod(window_counts(spatial, window, **attrs))
    fits = x.rank == 3 and x.shape[1] % math.prod(window) == 0 and x.shape[2] == count
    c.require(fits, f"{x.type} does not hold {count} blocks of {list(window)}")
    return c.col2im(x, spatial=spatial, window=window, **attrs)


@converts("DeformConv")
def deform_conv(
    c: Context,
    x: Value,
    kernel: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Value:
    (batch, channels), spatial = x.shape[:2], x.shape[2:]
    window = kernel_window(c, x, kernel, bias, kernel_shape, kernel.shape[0])
    fits = channels == kernel.shape[1] * group and kernel.shape[0] % group == 0
    c.require(fits, f"the kernel {kernel.type} in {group} groups does not fit {x.type}")
    c.require(offset_group > 0 and channels % offset_group == 0, "offset_group does not fit")
    attrs = window_attributes(c, spatial, window, "NOTSET", pads, strides, dilations)
    counts, taps = window_counts(spatial, window, **attrs), offset_group * math.prod(window)
    mask = c.full((batch, taps, *counts), 1, x.dtype) if mask is None else mask
    for name, value, depth in (("offsets", offsets, taps * len(spatial)), ("mask", mask, taps)):
        shape = (batch, depth, *counts)
        c.require(value.shape == shape, f"the {name} must be {list(shape)}, not {value.type}")
    return c.deform_conv(
        x, kernel, offsets, mask, bias, **attrs, groups=group, offset_groups=offset_group
    )
