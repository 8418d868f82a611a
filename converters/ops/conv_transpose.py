"""A transposed convolution as an ordinary one.

With stride s, output position q * s + r sees only the taps r, r + s, r + 2s, ... of the kernel. So
each *phase* r is a convolution of stride 1 with those taps. All phases run as one convolution with
s times the filters, and their results are interleaved. The textbook lowering, which spreads the
input with zeros, does s times the arithmetic along each axis.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.convolution import Ints, kernel_window, split_padding, window_steps
from jaxgraph.ir.graph import Value


@converts("ConvTranspose")
def conv_transpose(
    c: Context,
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Value:
    spatial = x.shape[2:]
    fits = group > 0 and x.shape[1] == kernel.shape[0] and x.shape[1] % group == 0
    c.require(fits, f"the kernel {kernel.type} in {group} groups does not fit {x.type}")
    window = kernel_window(c, x, kernel, bias, kernel_shape, kernel.shape[1] * group)
    strides, dilations, given = window_steps(c, spatial, window, auto_pad, pads, strides, dilations)
    extra = output_padding or (0,) * len(spatial)
    c.require(len(extra) == len(spatial) and min(extra) >= 0, "output_padding does not fit")
    if output_shape and len(output_shape) == x.rank:  # some exporters include N and C
        output_shape = output_shape[2:]
    c.require(not output_shape or len(output_shape) == len(spatial), "output_shape does not fit")

    kept = []  # of the result without any padding
    for axis, (size, stride) in enumerate(zip(spatial, strides, strict=True)):
        whole = (size - 1) * stride + (window[axis] - 1) * dilations[axis] + 1 + extra[axis]
        before, after = given[axis]
        if output_shape:
            before, _ = split_padding(whole - output_shape[axis], auto_pad)
            after = whole - before - output_shape[axis]
        elif auto_pad.startswith("SAME"):
            before, after = split_padding(whole - size * stride, auto_pad)
        c.require(before + after < whole, f"nothing is left of an output of {whole}")
        kept.append((before, whole - after))

    y = _by_phases(c, x, kernel, strides, dilations, group, kept)
    y = y if bias is None else c.add(y, bias)
    return c.transpose(y, perm=(0, x.rank - 1, *range(1, x.rank - 1)))


def _by_phases(
    c: Context,
    x: Value,
    kernel: Value,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    kept: Sequence[tuple[int, int]],
) -> Value:
    """The output positions from each `kept` start to its stop, with the channels last."""
    gaps, pads, crops = [], [], []
    for axis, (stride, dilation, (start, stop)) in enumerate(
        zip(strides, dilations, kept, strict=True), 2
    ):
        if stride > 1:
            kernel, dilation = _with_zero_taps(c, kernel, axis, stride, dilation), 1
        reach = (kernel.shape[axis] // stride - 1) * dilation
        first, last = min(start // stride, reach), (stop - 1) // stride
        gaps.append(dilation)
        pads.append((reach - first, max(last + 1 - x.shape[axis], 0)))
        crops.append((start - first * stride, stop - first * stride, 1))
    phases = c.conv(
        x,
        _phase_kernel(c, kernel, strides, groups),
        strides=(1,) * len(strides),
        pads=pads,
        dilations=gaps,
        groups=groups,
        channels_last=False,
    )
    y = _interleaved(c, phases, strides, groups)
    return c.slice(y, ranges=[(0, y.shape[0], 1), *crops, (0, y.shape[-1], 1)])


def _with_zero_taps(c: Context, kernel: Value, axis: int, stride: int, dilation: int) -> Value:
    """The kernel with its dilation written out, and as many taps for each phase."""
    taps = kernel.shape[axis]
    length = math.ceil(((taps - 1) * dilation + 1) / stride) * stride
    if length == taps:
        return kernel
    spread = *kernel.shape[:axis], length, *kernel.shape[axis + 1 :]
    c.require_room("its dilated kernel", spread, kernel.dtype)
    c.require_room("a table of its taps", [length], np.int64)
    c.require_nodes(math.ceil(length / taps))
    tap, offset = np.divmod(np.arange(length), dilation)
    is_real = ((offset == 0) & (tap < taps)).reshape(-1, *(1,) * (kernel.rank - axis - 1))
    # Repeated and masked, not padded: only an op that is no larger than its operands is folded.
    repeated = c.concat(*[kernel] * math.ceil(length / taps), axis=axis)
    return c.where(is_real, c.gather(repeated, tap, axis=axis), 0)


def _phase_kernel(c: Context, kernel: Value, strides: Sequence[int], groups: int) -> Value:
    """(group * in, out, tap * phase...) -> (group * phase... * out, in, reversed tap...)."""
    inputs, outputs, *window = kernel.shape
    taps = [extent // stride for extent, stride in zip(window, strides, strict=True)]
    pairs = [dim for pair in zip(taps, strides, strict=True) for dim in pair]
    kernel = c.reshape(kernel, shape=(groups, inputs // groups, outputs, *pairs))
    tap_axes, phase_axes = range(3, kernel.rank, 2), range(4, kernel.rank, 2)
    kernel = c.transpose(c.flip(kernel, axes=tap_axes), perm=(0, *phase_axes, 2, 1, *tap_axes))
    return c.reshape(kernel, shape=(groups * math.prod(strides) * outputs, inputs // groups, *taps))


def _interleaved(c: Context, y: Value, strides: Sequence[int], groups: int) -> Value:
    """(batch, group * phase... * out, position...) -> (batch, position * phase..., group * out).

    It starts with the transpose that cancels that of a channels-last convolution.
    """
    batch, filters, *positions = y.shape
    count, channels = len(strides), filters // math.prod(strides)
    y = c.transpose(y, perm=(0, *range(2, y.rank), 1))
    y = c.reshape(y, shape=(batch, *positions, groups, *strides, channels // groups))
    pairs = [axis for i in range(1, count + 1) for axis in (i, count + 1 + i)]
    y = c.transpose(y, perm=(0, *pairs, count + 1, y.rank - 1))
    return c.reshape(y, shape=(batch, *map(operator.mul, positions, strides), channels))
