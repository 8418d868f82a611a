"""BatchNorm into the convolution before it."""

from __future__ import annotations

import numpy as np

from jaxgraph.ir.constants import Constant
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.bounds import Uncrowded
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.recipes import recipe
from jaxgraph.rewrites.rules import Declined, Outcome, rule


@rule(
    Uncrowded("batch_norm", Op("conv", name="conv"), "scale", "shift", "mean", "variance"),
    exact=False,
)
def batch_norm_into_conv(
    b: Builder, root: Node, conv: Node, scale: Value, shift: Value, mean: Value, variance: Value
) -> Outcome:
    """batch_norm(conv(x, w, c)) -> conv(x, w * k, (c - mean) * k + shift)."""
    x, kernel, *bias = conv.inputs
    if conv.attrs["channels_last"] or root.attrs["axis"] != 1:
        return None
    if len(conv.output.uses) > 1:
        return Declined("the convolution's result has another user")
    if x.dtype == np.float16:
        return Declined("float16 may not hold the scaled kernel")
    operands = (kernel, scale, shift, mean, variance, *bias)
    wide = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    constants = [_cast(constant, wide) for value in operands if (constant := value.constant)]
    if len(constants) < len(operands):
        return Declined("a weight or statistic is computed at run time")
    folded = _folded(*constants, epsilon=root.attrs["epsilon"])
    b.symbols = (*conv.symbols.working, *root.symbols.working)
    return b.conv(x, *[b.constant(_cast(each, x.dtype)) for each in folded], **conv.attrs)


def _folded(kernel: Constant, *vectors: Constant, epsilon: float) -> tuple[Constant, Constant]:
    scale, _, _, variance, *_ = vectors
    return (
        recipe("normalized_kernel", kernel, scale, variance, epsilon=epsilon),
        recipe("normalized_bias", *vectors, epsilon=epsilon),
    )


def _cast(constant: Constant, dtype: np.dtype) -> Constant:
    return constant if constant.type.dtype == dtype else recipe("cast", constant, to=dtype)
