"""A transposed convolution as an ordinary one.

With stride s, output position q * s + r sees only the taps r, r + s, r + 2s, ... of the kernel. So
each *phase* r is a convolution of stride 1 with those taps, and the results are interleaved. The
textbook lowering, which spreads the input with zeros, does s times the arithmetic along each axis.

Phases that read the same inputs share a convolution, so there is only one if s divides the window.
Filling the kernel up with zeros would always give one, but would carry a NaN out of its window.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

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


class _Phases(NamedTuple):
    """Neighbouring phases of one axis, whose position q reads the inputs at q - `shifts`."""

    width: int
    shifts: range = range(0)  # none if no tap reaches these phases
    taps: Sequence[range] = ()  # for each phase, the tap of each shift


def _phases(c: Context, extent: int, stride: int, dilation: int) -> list[_Phases]:
    """All phases of one axis, in order."""
    common = math.gcd(stride, dilation)
    period, gap = stride // common, dilation // common
    c.require_nodes(min(extent, period))
    c.require_room("a table of its taps", [extent], np.int64)
    first_taps = {tap * dilation % stride: tap for tap in range(min(extent, period))}
    runs: list[_Phases] = []
    for phase, following in itertools.pairwise([*sorted(first_taps), stride]):
        taps = range(first_taps[phase], extent, period)
        shifts = range(taps[0] * dilation // stride, taps[-1] * dilation // stride + 1, gap)
        alike = runs.pop().taps if runs and runs[-1].shifts == shifts else ()
        runs.append(_Phases(len(alike) + 1, shifts, [*alike, taps]))
        if following > phase + 1:
            runs.append(_Phases(following - phase - 1))
    return runs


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
    batch, _, *spatial = x.shape
    axes = [_phases(c, *each) for each in zip(kernel.shape[2:], strides, dilations, strict=True)]
    c.require_nodes(math.prod(map(len, axes)))
    spans, crops = [], []  # a span holds the positions q, and is so wide that no pad is negative
    for runs, size, stride, (start, stop) in zip(axes, spatial, strides, kept, strict=True):
        shifts = [run.shifts for run in runs if run.shifts]
        first = min(start // stride, *(each[-1] for each in shifts))
        spans.append((first, max((stop - 1) // stride + 1, size + max(each[0] for each in shifts))))
        crops.append((start - first * stride, stop - first * stride, 1))
    positions = [end - first for first, end in spans]

    def joined(*chosen: _Phases) -> Value:
        """(batch, position..., group, phase..., out), with all phases of the remaining axes."""
        if len(chosen) < len(axes):
            parts = [joined(*chosen, run) for run in axes[len(chosen)]]
            return c.concat(*parts, axis=x.rank + len(chosen)) if parts[1:] else parts[0]
        shape = batch, *positions, groups, *(run.width for run in chosen), kernel.shape[1]
        if not all(run.shifts for run in chosen):
            return c.full(shape, 0, x.dtype)
        y = c.conv(
            x,
            _phase_kernel(c, kernel, chosen, groups),
            strides=(1,) * len(axes),
            pads=[
                (run.shifts[-1] - first, end - size - run.shifts[0])
                for run, size, (first, end) in zip(chosen, spatial, spans, strict=True)
            ],
            dilations=[run.shifts.step for run in chosen],
            groups=groups,
            channels_last=False,
        )
        # This transpose cancels that of a channels-last convolution.
        return c.reshape(c.transpose(y, perm=(0, *range(2, y.rank), 1)), shape=shape)

    y = joined()
    pairs = [axis for i in range(1, x.rank - 1) for axis in (i, x.rank - 1 + i)]
    y = c.transpose(y, perm=(0, *pairs, x.rank - 1, y.rank - 1))
    channels = groups * kernel.shape[1]
    y = c.reshape(y, shape=(batch, *map(operator.mul, positions, strides), channels))
    return c.slice(y, ranges=[(0, batch, 1), *crops, (0, channels, 1)])


def _phase_kernel(c: Context, kernel: Value, runs: Sequence[_Phases], groups: int) -> Value:
    """(group * in, out, tap...) -> (group * phase... * out, in, reversed shift...)."""
    inputs, outputs = kernel.shape[0] // groups, kernel.shape[1]
    for axis, run in reversed(list(enumerate(runs, 2))):
        kernel = c.gather(kernel, np.array(run.taps).T[::-1], axis=axis)
    kernel = c.reshape(kernel, shape=(groups, inputs, *kernel.shape[1:]))
    shift_axes, phase_axes = range(3, kernel.rank, 2), range(4, kernel.rank, 2)
    kernel = c.transpose(kernel, perm=(0, *phase_axes, 2, 1, *shift_axes))
    filters = groups * math.prod(run.width for run in runs) * outputs
    return c.reshape(kernel, shape=(filters, inputs, *(len(run.shifts) for run in runs)))
