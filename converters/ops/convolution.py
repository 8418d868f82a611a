"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxgraph.converters.context import Context
from jaxgraph.converters.registry import converts
from jaxgraph.ir.graph import Value

Ints = Sequence[int] | None


def window_attributes(
    c: Context,
    spatial: Sequence[int],
    window: Sequence[int],
    auto_pad: str,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
    ceil_mode: int = 0,
) -> dict[str, Any]:
    """`strides`, `dilations` and explicit `pads`, into which `auto_pad` and `ceil_mode` go."""
    count = len(spatial)
    strides, dilations = strides or (1,) * count, dilations or (1,) * count
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * count
    modes = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    c.require(auto_pad in modes, f"auto_pad={auto_pad!r} is not supported")
    fits = count > 0 and len(window) == len(strides) == len(dilations) == count == len(pads) / 2
    c.require(fits, f"the kernel, strides, dilations and pads must fit {count} spatial axes")
    c.require(min(*window, *strides, *dilations) > 0, "a window's steps must be positive")

    explicit = []
    for axis, (size, stride) in enumerate(zip(spatial, strides, strict=True)):
        span = (window[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[axis + count]
        if auto_pad.startswith("SAME"):
            total = max((-(-size // stride) - 1) * stride + span - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        elif ceil_mode:
            last_start = -(-(size + before + after - span) // stride) * stride
            if last_start >= size + before:  # a window may not start in the padding at the end
                last_start -= stride
            after = max(after, last_start + span - size - before)
        c.require(size + before + after >= span, f"a window of {span} does not fit in {size}")
        explicit.append((before, after))
    return {"strides": strides, "pads": explicit, "dilations": dilations}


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
    window = kernel.shape[2:]
    c.require(kernel_shape in (None, window), f"kernel_shape differs from the kernel's {window}")
    c.require(bias is None or bias.shape == kernel.shape[:1], "needs one bias for each filter")
    attrs = window_attributes(c, x.shape[2:], window, auto_pad, pads, strides, dilations)
    return c.conv(x, kernel, bias, **attrs, groups=group, channels_last=False)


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
