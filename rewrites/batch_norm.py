"""BatchNorm into the convolution before it."""

from __future__ import annotations

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule


@rule(Op("batch_norm", Op("conv", name="conv"), "scale", "shift", "mean", "variance"), exact=False)
def batch_norm_into_conv(
    b: Builder, root: Node, conv: Node, scale: Value, shift: Value, mean: Value, variance: Value
) -> Outcome:
    """batch_norm(conv(x, w, c)) -> conv(x, w * k, (c - mean) * k + shift)."""
    x, kernel, *bias = conv.inputs
    if conv.attrs["channels_last"] or root.attrs["axis"] != 1:
        return None
    if len(conv.output.uses) > 1:
        return Declined("the convolution's result has another user")
    if any(value.constant is None for value in (kernel, *bias, scale, shift, mean, variance)):
        return Declined("a weight or statistic is computed at run time")

    def cast(value: Value, dtype: np.dtype) -> Value:
        return value if value.dtype == dtype else b.cast(value, to=dtype)

    wide = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    gain = b.div(cast(scale, wide), b.sqrt(b.add(cast(variance, wide), root.attrs["epsilon"])))
    offset = b.sub(cast(bias[0], wide), cast(mean, wide)) if bias else b.neg(cast(mean, wide))
    per_filter = b.reshape(gain, shape=(*gain.shape, *(1,) * (kernel.rank - 1)))
    new_kernel = b.mul(cast(kernel, wide), per_filter)
    new_bias = b.add(b.mul(offset, gain), cast(shift, wide))
    return b.conv(x, cast(new_kernel, x.dtype), cast(new_bias, x.dtype), **conv.attrs)
