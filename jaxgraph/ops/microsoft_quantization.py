"""What the com.microsoft QLinear ops need beyond the float ops."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import lax

from jaxgraph.ops.convolution import Ints, Pads, over_all_axes
from jaxgraph.ops.registry import Array, op


@op()
def window_average(
    x: Array, *, window: Ints, strides: Ints, pads: Pads, count_padding: bool, channels_last: bool
) -> Array:
    def total(values: Array) -> Array:
        return lax.reduce_window(
            values,
            0.0,
            lax.add,
            over_all_axes(window, 1, channels_last),
            over_all_axes(strides, 1, channels_last),
            over_all_axes(pads, (0, 0), channels_last),
        )

    if count_padding:
        return total(x) / math.prod(window)
    spatial = x.shape[1:-1] if channels_last else x.shape[2:]
    return total(x) / total(jnp.ones(over_all_axes(spatial, 1, channels_last), x.dtype))
