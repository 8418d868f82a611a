"""Convolutions in the forms that XLA's CPU backend runs fastest."""

from __future__ import annotations

from jaxgraph.ir.graph import Node
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule


@rule(Op("conv"), exact=False)
def pointwise_conv_as_dot(b: Builder, root: Node) -> Outcome:
    """A channels-last 1x1 convolution is a matrix product, after a slice if it has strides."""
    x, kernel, *bias = root.inputs
    if not root.attrs["channels_last"] or set(kernel.shape[:-2]) != {1}:
        return None
    if root.attrs["groups"] != 1 or any(map(any, root.attrs["pads"])):
        return Declined("it has groups or padding")
    if set(root.attrs["strides"]) != {1}:
        steps = (1, *root.attrs["strides"], 1)
        x = b.slice(x, ranges=[(0, dim, step) for dim, step in zip(x.shape, steps, strict=True)])
    y = b.matmul(x, b.reshape(kernel, shape=kernel.shape[-2:]))
    return b.add(y, *bias) if bias else y
