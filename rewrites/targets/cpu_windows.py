"""Convolutions and pools, in the forms that XLA's CPU backend runs fastest.

XLA gives YNNPACK only the convolutions over two axes that have more than 16 channels, and YNNPACK
is slow for small groups. Eigen, which takes the others, is several times slower still.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import ops_with
from jaxgraph.ops.winograd import TILE
from jaxgraph.rewrites.engine.helpers import rearranged, recipe
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import Declined, Outcome, RuleContext, rule
from jaxgraph.rewrites.targets.cpu import FEWEST_ELEMENTS

# Measured on the layers of ResNet-50, ResNeXt-50 and YOLOv8n.
_FEWEST_CHANNELS = 64
_FEWEST_TILES = 32
_FEW_POSITIONS = 64
_LARGE_KERNEL = 1 << 19
_MOST_TERMS = 128  # in a sum of slices
_FEW_INPUTS, _FEW_TERMS = 4, 48  # up to these the sum wins, however many filters there are
_NARROW = 16  # channels
_SMALL_IMAGE = 1 << 15  # elements, whose time would not pay for compiling a longer form
_DEEPEST_WINDOW = 7
_WIDEST_WINDOW = 16
# These forms mix a kernel's axes, so XLA would move it between the devices in every run.
_SPLIT = Declined("its kernel is split over devices")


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
def small_conv_as_dot(b: Builder, root: Node, context: RuleContext) -> Outcome:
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
    if context.split_of(kernel.constant):
        return _SPLIT
    rows = b.transpose(b.reshape(kernel, shape=(kernel.type.size // filters, filters)), perm=(1, 0))
    vector = context.processor.vectors[-1]
    return b.streamed_conv(x, rows, *bias, window=window, vector=vector, **_geometry(root))


@rule(Op("conv"), exact=False)
def depthwise_conv_by_taps(b: Builder, root: Node, context: RuleContext) -> Outcome:
    """A depthwise convolution is a sum of shifted slices, which XLA vectorizes."""
    x, kernel, *_ = root.inputs
    if (
        not _is_laid_out(root)
        or not 1 < root.attrs["groups"] == x.shape[-1]
        or not root.output.type.size
    ):
        return None
    if math.prod(kernel.shape[:-2]) > _MOST_TERMS or not x.type.is_float:
        return Declined("it has a large window, or integers")
    if context.split_of(kernel.constant):
        return _SPLIT
    return b.conv_by_taps(*root.inputs, **_geometry(root))


@rule(Op("conv"), exact=False)
def narrow_conv_by_taps(b: Builder, root: Node, context: RuleContext) -> Outcome:
    """A convolution of an image's few channels, or in small groups, is a sum of shifted slices."""
    _, kernel, *_ = root.inputs
    *window, inputs, filters = kernel.shape
    if not _is_large(root):
        return None
    terms, groups = math.prod(window) * inputs, root.attrs["groups"]
    is_shallow = terms <= (_FEW_TERMS if inputs <= _FEW_INPUTS else _NARROW)
    is_product = terms == inputs and groups == 1
    if not is_shallow and (is_product or filters > _NARROW * groups):
        return None
    if terms > _MOST_TERMS:
        return Declined("the sum would have too many terms")
    if context.split_of(kernel.constant):
        return _SPLIT
    return b.conv_by_taps(*root.inputs, **_geometry(root))


@rule(Op("conv"), exact=False)
def patch_conv_as_dot(b: Builder, root: Node) -> Outcome:
    """A convolution of few channels whose stride is its window's size is one matrix product."""
    x, kernel, *bias = root.inputs
    *window, inputs, filters = kernel.shape
    attrs, (batch, *counts, _) = root.attrs, root.output.shape
    if not _is_large(root) or list(attrs["strides"]) != window or inputs > _NARROW:
        return None
    if {*attrs["dilations"], attrs["groups"]} != {1} or any(map(any, attrs["pads"])):
        return Declined("it has groups, dilations or padding")
    axes, depth = list(zip(counts, window, strict=True)), kernel.type.size // filters
    x = b.slice(x, ranges=[(0, size, 1) for size in (batch, *map(math.prod, axes), inputs)])
    x = b.reshape(x, shape=(batch, *(size for axis in axes for size in axis), inputs))
    last = x.rank - 1
    x = b.transpose(x, perm=(0, *range(1, last, 2), *range(2, last, 2), last))
    patches = b.reshape(x, shape=(batch, *counts, depth))
    y = b.matmul(patches, rearranged(b, "reshape", kernel, shape=(depth, filters)))
    return b.add(y, *bias) if bias else y


@rule(Op("conv"), exact=False)
def volume_conv_by_planes(b: Builder, root: Node) -> Outcome:
    """A 3-D convolution is a 2-D one of each plane, with its neighbours as further channels."""
    x, kernel, *bias = root.inputs
    if x.rank != 5 or not _is_large(root):
        return None
    (depth, *window, inputs, filters), (batch, planes, *_) = kernel.shape, root.output.shape
    if root.attrs["groups"] != 1 or depth > _DEEPEST_WINDOW:
        return Declined("it has groups, or a deep window")
    stride, pad, dilation = (each[0] for each in _geometry(root).values())
    x = b.pad(x, pads=[(0, 0), pad, *[(0, 0)] * 3], mode="constant")
    whole, reach = [(0, size, 1) for size in x.shape], (planes - 1) * stride + 1
    neighbours = (
        b.slice(x, ranges=[whole[0], (start, start + reach, stride), *whole[2:]])
        for start in range(0, depth * dilation, dilation)
    )
    x = b.reshape(
        b.concat(*neighbours, axis=4), shape=(batch * planes, *x.shape[2:4], depth * inputs)
    )
    kernel = rearranged(b, "transpose", kernel, perm=(1, 2, 0, 3, 4))
    kernel = rearranged(b, "reshape", kernel, shape=(*window, depth * inputs, filters))
    in_plane = {name: each[1:] for name, each in _geometry(root).items()}
    y = b.conv(x, kernel, *bias, **{**root.attrs, **in_plane})
    return b.reshape(y, shape=root.output.shape)


@rule(Op("conv"), exact=False)
def winograd(b: Builder, root: Node, context: RuleContext) -> Outcome:
    """A 3x3 convolution with enough channels and tiles takes Winograd's fewer multiplications.

    Its tiles are 2x2, whose results read only their own windows. Those of 4x4 would save more, but
    would let a no-data pixel spoil results outside its windows.
    """
    x, kernel, *bias = root.inputs
    attrs = root.attrs
    if not _is_laid_out(root) or kernel.shape[:-2] != (3, 3) or not x.type.size:
        return None
    if {*attrs["strides"], *attrs["dilations"], attrs["groups"]} != {1}:
        return Declined("it has strides, dilations or groups")
    if kernel.constant is None or x.dtype != np.float32:
        return Declined("its kernel is not a float32 constant")
    if context.split_of(kernel.constant):
        return _SPLIT
    _, height, width, _ = root.output.shape
    tiles = math.ceil(height / TILE) * math.ceil(width / TILE)
    if (
        tiles < _FEWEST_TILES
        or min(height, width) < TILE
        or min(kernel.shape[2:]) < _FEWEST_CHANNELS
    ):
        return Declined("it has too few channels or positions to pay for the transforms")
    # The kernel grows, so `fold_constants` would leave its transform to every run.
    transformed = b.constant(recipe("winograd_kernel", kernel.constant))
    return b.winograd_conv(x, transformed, *bias, pads=attrs["pads"])


def _is_laid_out(conv: Node) -> bool:
    return conv.attrs["channels_last"] and not conv.attrs.get("outputs_first")


def _is_large(conv: Node) -> bool:
    x, y = conv.inputs[0], conv.output
    is_plain = _is_laid_out(conv) and x.dtype == np.float32 and x.type.size > 0
    return is_plain and math.prod(y.shape[1:]) >= _SMALL_IMAGE


def _geometry(conv: Node) -> dict[str, Any]:
    return {name: conv.attrs[name] for name in ("strides", "pads", "dilations")}


@rule(Op("max_pool", "x"))
def max_pool_by_taps(b: Builder, root: Node, x: Value) -> Outcome:
    """A max pool with a small window is a maximum of slices, which XLA vectorizes."""
    return b.max_of_taps(x, like=root, **root.attrs) if _suits_taps(root) else None


@rule(Op("average_pool", "x"), exact=False)
def average_pool_by_taps(b: Builder, root: Node, x: Value) -> Outcome:
    """An average pool with a small window adds slices, which XLA vectorizes."""
    if root.attrs.get("by_taps") or not _suits_taps(root):
        return None
    return b.average_pool(x, like=root, **root.attrs, by_taps=True)


def _suits_taps(pool: Node) -> bool:
    y, attrs = pool.output, pool.attrs
    is_large = y.type.size >= FEWEST_ELEMENTS and y.dtype == np.float32
    is_vectorized = attrs["channels_last"] or y.shape[-1] >= _NARROW
    return is_vectorized and is_large and max(attrs["window"]) <= _WIDEST_WINDOW


_ELEMENTWISE = frozenset(ops_with("elementwise"))
_LONGEST_ACTIVATION = 4  # nodes


@rule(Op(("conv_by_taps", "max_of_taps", "average_pool", *ops_with("elementwise"))))
def store_taps(b: Builder, root: Node) -> Outcome:
    """Store a sum of slices, with its activation, before a transpose or a reshape reads it.

    Fused with those, its loop would run in their order, in which it is not vectorized.
    """
    y = root.output
    is_moved = any(user.op in ("transpose", "reshape") for user in y.users)
    if is_moved and y.type.size >= FEWEST_ELEMENTS and _ends_taps(root, _LONGEST_ACTIVATION):
        return b.stored(y, like=root)
    return None


def _ends_taps(node: Node, depth: int) -> bool:
    if node.op not in _ELEMENTWISE:
        return node.op in ("conv_by_taps", "max_of_taps") or bool(node.attrs.get("by_taps"))
    sources = (value.producer for value in node.inputs if value.producer)
    return depth > 0 and any(_ends_taps(source, depth - 1) for source in sources)
