"""Convolutions, Col2Im, and the geometry of any sliding window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.activation import fused_activation
from jaxgraph.converters.ops.normalization import widened
from jaxgraph.ir.graph import Value
from jaxgraph.ops.convolution import window_counts

Ints = Sequence[int] | None


def window_steps(
    c: Context,
    spatial: Sequence[int],
    window: Sequence[int],
    auto_pad: str,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
) -> tuple[Sequence[int], Sequence[int], list[tuple[int, int]]]:
    """The strides, the dilations and each axis's pads as the node gives them, or their defaults."""
    count = len(spatial)
    strides, dilations = strides or (1,) * count, dilations or (1,) * count
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * count
    modes = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    c.require(auto_pad in modes, f"auto_pad={auto_pad!r} is not supported")
    fits = count > 0 and len(window) == len(strides) == len(dilations) == count == len(pads) / 2
    c.require(fits, f"the kernel, strides, dilations and pads must fit {count} spatial axes")
    c.require(min(*window, *strides, *dilations) > 0, "a window's steps must be positive")
    c.require(min(pads) >= 0, "the pads must not be negative")
    return strides, dilations, list(zip(pads[:count], pads[count:], strict=True))


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Before and after. The odd one goes before, except with SAME_UPPER."""
    less, more = max(total, 0) // 2, (max(total, 0) + 1) // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def window_attributes(
    c: Context,
    spatial: Sequence[int],
    window: Sequence[int],
    auto_pad: str,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
    ceil_mode: int | None = None,
) -> dict[str, Any]:
    """`strides`, `dilations` and explicit `pads`, into which `auto_pad` and `ceil_mode` go.

    Only pools have a `ceil_mode`, and only their window may be larger than the padded input.
    ONNX Runtime rounds their count of steps towards zero, which leaves one window or none.
    """
    strides, dilations, given = window_steps(c, spatial, window, auto_pad, pads, strides, dilations)
    explicit = []
    for axis, (size, stride) in enumerate(zip(spatial, strides, strict=True)):
        span = (window[axis] - 1) * dilations[axis] + 1
        before, after = given[axis]
        least = span if ceil_mode is None else span - stride  # a pool may have no window at all
        if auto_pad.startswith("SAME"):
            total = (-(-size // stride) - 1) * stride + span - size
            before, after = split_padding(total, auto_pad)
        elif ceil_mode or (ceil_mode is not None and size + before + after < span):
            last_start = -(-(size + before + after - span) // stride) * stride
            if last_start >= size + before:  # a window may not start in the padding at the end
                last_start -= stride
            c.require(last_start >= -stride, f"a window of {span} does not fit in {size}")
            after = max(last_start + span - size - before, after)
        c.require(size + before + after >= least, f"a window of {span} does not fit in {size}")
        explicit.append((before, after))
    padded = [size + sum(pad) for size, pad in zip(spatial, explicit, strict=True)]
    c.require_room("the map of its padded input", padded, bool)
    return {"strides": strides, "pads": explicit, "dilations": dilations}


def kernel_window(
    c: Context, x: Value, kernel: Value, bias: Value | None, kernel_shape: Ints, filters: int
) -> tuple[int, ...]:
    """The kernel's spatial extents, once the operands are seen to go together."""
    window = kernel.shape[2:]
    c.require(kernel_shape in (None, window), f"kernel_shape differs from the kernel's {window}")
    c.require(bias is None or bias.shape == (filters,), "needs one bias for each filter")
    same = x.dtype == kernel.dtype == (bias or x).dtype
    c.require(same, "the data, kernel and bias must have the same element type")
    return window


@converts("Conv")
def conv(
    c: Context,
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Value:
    window = kernel_window(c, x, kernel, bias, kernel_shape, kernel.shape[0])
    attrs = window_attributes(c, x.shape[2:], window, auto_pad, pads, strides, dilations)
    return c.conv(x, kernel, bias, **attrs, groups=group, channels_last=False)


@converts("FusedConv", domain="com.microsoft")
def fused_conv(
    c: Context,
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Value:
    steps = {"pads": pads, "strides": strides, "dilations": dilations}
    y = conv(c, x, kernel, bias, auto_pad=auto_pad, group=group, kernel_shape=kernel_shape, **steps)
    if residual is not None:
        c.require(residual.shape == y.shape, f"cannot add {residual.type} to {y.type}")
        y = c.add(y, residual)
    return fused_activation(c, y, activation, activation_params) if activation else y


@converts("CausalConvWithState")
def causal_conv_with_state(
    c: Context,
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> tuple[Value, Value]:
    known = activation in ("none", "silu", "swish")
    c.require(known, f"the activation {activation!r} is not supported")
    fits = x.rank == kernel.rank == 3 and kernel.shape[:2] == (x.shape[1], 1)
    c.require(fits, f"{kernel.type} is not a depthwise kernel for {x.type}")
    batch, channels, length = x.shape
    [taps] = kernel_window(c, x, kernel, bias, None, channels)
    c.require(min(taps, dilation) > 0, "the kernel's size and dilation must be positive")
    state = (batch, channels, (taps - 1) * dilation)
    past = c.full(state, 0, x.dtype) if past is None else past
    c.require(past.shape == state, f"the past state must be {list(state)}, not {past.type}")

    samples = c.concat(past, x, axis=2)
    present = c.slice(
        samples, ranges=[(0, batch, 1), (0, channels, 1), (length, samples.shape[2], 1)]
    )
    steps: dict[str, Any] = {"strides": [1], "pads": [(0, 0)], "dilations": [dilation]}
    y = c.conv(samples, kernel, bias, **steps, groups=channels, channels_last=False)
    if activation != "none":
        y = widened(c, y)
        y = c.mul(y, c.sigmoid(y))
    return c.as_type(y, x.dtype), present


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
