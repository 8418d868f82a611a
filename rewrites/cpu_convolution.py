"""Convolutions in the forms that XLA's CPU backend runs fastest.

No choice here depends on the batch size, so all batch sizes share one copy of each kernel.
"""

from __future__ import annotations

import math

import numpy as np

from jaxgraph.ir.graph import Node
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.recipes import rearranged, recipe
from jaxgraph.rewrites.rules import Declined, Outcome, rule

# Measured on ResNet-50's layers.
_FEWEST_CHANNELS = 32
_FEWEST_TILES = 32
_FEW_POSITIONS = 64
_LARGE_KERNEL = 1 << 19


@rule(Op("conv"), exact=False)
def pointwise_conv_as_dot(b: Builder, root: Node) -> Outcome:
    """A channels-last 1x1 convolution is a matrix product, after a slice if it has strides."""
    x, kernel, *bias = root.inputs
    if not _is_laid_out(root) or set(kernel.shape[:-2]) != {1}:
        return None
    if root.attrs["groups"] != 1 or any(map(any, root.attrs["pads"])):
        return Declined("it has groups or padding")
    if set(root.attrs["strides"]) != {1}:
        steps = (1, *root.attrs["strides"], 1)
        x = b.slice(x, ranges=[(0, dim, step) for dim, step in zip(x.shape, steps, strict=True)])
    y = b.matmul(x, rearranged(b, "reshape", kernel, shape=kernel.shape[-2:]))
    return b.add(y, *bias) if bias else y


@rule(Op("conv"), exact=False)
def small_conv_as_dot(b: Builder, root: Node) -> Outcome:
    """A large kernel over few positions is one matrix product that streams the kernel."""
    x, kernel, *bias = root.inputs
    *window, _, filters = kernel.shape
    is_small = 0 < math.prod(root.output.shape[1:-1]) <= _FEW_POSITIONS and x.type.size > 0
    if not (_is_laid_out(root) and is_small and kernel.type.size >= _LARGE_KERNEL):
        return None
    if root.attrs["groups"] != 1 or math.prod(window) > 9:
        return Declined("it has groups, or a large window")
    if kernel.constant is None or x.dtype != np.float32:
        return Declined("its kernel is not a float32 constant")
    rows = b.transpose(b.reshape(kernel, shape=(kernel.type.size // filters, filters)), perm=(1, 0))
    geometry = {name: root.attrs[name] for name in ("strides", "pads", "dilations")}
    return b.streamed_conv(x, rows, *bias, window=window, **geometry)


@rule(Op("conv"), exact=False)
def winograd(b: Builder, root: Node) -> Outcome:
    """A 3x3 convolution with enough channels and tiles takes Winograd's fewer multiplications.

    An infinite or NaN input then spoils its whole tile of the result, not only its own window.
    """
    x, kernel, *bias = root.inputs
    attrs = root.attrs
    if not _is_laid_out(root) or kernel.shape[:-2] != (3, 3) or not x.type.size:
        return None
    if {*attrs["strides"], *attrs["dilations"], attrs["groups"]} != {1}:
        return Declined("it has strides, dilations or groups")
    if kernel.constant is None or x.dtype != np.float32:
        return Declined("its kernel is not a float32 constant")
    _, height, width, _ = root.output.shape
    tile = _best_tile(height, width, channels=min(kernel.shape[2:]))
    if tile is None:
        return Declined("it has too few channels or positions to pay for the transforms")
    # The kernel grows, so `fold_constants` would leave its transform to every run.
    transformed = b.constant(recipe("winograd_kernel", kernel.constant, tile=tile))
    return b.winograd_conv(x, transformed, *bias, tile=tile, pads=attrs["pads"])


def _is_laid_out(conv: Node) -> bool:
    return conv.attrs["channels_last"] and not conv.attrs.get("outputs_first")


def _best_tile(height: int, width: int, channels: int) -> int | None:
    """A larger tile saves more, but leaves fewer rows over which to spread reading the kernel."""
    for tile in (4, 2) if channels >= _FEWEST_CHANNELS else ():
        tiles = math.ceil(height / tile) * math.ceil(width / tile)
        if tiles >= _FEWEST_TILES and min(height, width) >= tile:
            return tile
    return None
