"""Convolution over any number of spatial axes.

Data is NC... and kernels are OI..., as in ONNX. With `channels_last` they are N...C and ...IO.
With `outputs_first` as well, kernels are O...I, which is what cuDNN reads.
`pads` has one (before, after) for each spatial axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxgraph.ops.registry import Array, op

Ints = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]


def per_channel(vector: Array, rank: int, channels_last: bool) -> Array:
    """Shapes a vector to broadcast along the channel axis."""
    return vector if channels_last else vector.reshape(-1, *(1,) * (rank - 2))


def over_all_axes(spatial: Sequence[Any], other: Any, channels_last: bool) -> tuple[Any, ...]:
    """Extends a value for each spatial axis with `other` for the batch and channel axes."""
    return (other, *spatial, other) if channels_last else (other, other, *spatial)


@op()
def conv(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    strides: Ints,
    pads: Pads,
    dilations: Ints,
    groups: int,
    channels_last: bool,
    outputs_first: bool = False,
    float32_result: bool = False,
) -> Array:
    if float32_result:  # JAX cannot transpose a convolution whose result is wider than its operands
        x, kernel = x.astype(np.float32), kernel.astype(np.float32)
    rank = x.ndim
    data = (0, rank - 1, *range(1, rank - 1)) if channels_last else tuple(range(rank))
    weights = (
        (rank - 1, rank - 2, *range(rank - 2)) if channels_last and not outputs_first else data
    )
    y = lax.conv_general_dilated(
        x,
        kernel,
        strides,
        pads,
        rhs_dilation=dilations,
        dimension_numbers=lax.ConvDimensionNumbers(data, weights, data),
        feature_group_count=groups,
    )
    return y if bias is None else y + per_channel(bias, rank, channels_last)
