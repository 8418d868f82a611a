"""Convolutions, dots and passes over memory, in the forms that XLA's CPU backend runs fastest.

No weight's form depends on the batch size or the number of rows, so all signatures share one copy.
Dots stay with YNNPACK: XLA has one switch for all of them, and Eigen's win only with few rows.
One float32 row stays with XLA's dot too, which no other form beats.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from jaxgraph.ir.constants import Constant, before_swap
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS, ops_with
from jaxgraph.ops.winograd import TILE
from jaxgraph.rewrites.engine.helpers import rearranged, recipe
from jaxgraph.rewrites.engine.pattern import Const, Op
from jaxgraph.rewrites.engine.rules import Declined, Outcome, RuleContext, rule

# Measured on ResNet-50's layers.
_FEWEST_CHANNELS = 32
_FEWEST_TILES = 32
_FEW_POSITIONS = 64
_LARGE_KERNEL = 1 << 19
_MOST_DEPTHWISE_TAPS = 128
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
    geometry = {name: root.attrs[name] for name in ("strides", "pads", "dilations")}
    return b.streamed_conv(x, rows, *bias, window=window, **geometry)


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
    if math.prod(kernel.shape[:-2]) > _MOST_DEPTHWISE_TAPS or not x.type.is_float:
        return Declined("it has a large window, or integers")
    if context.split_of(kernel.constant):
        return _SPLIT
    geometry = {name: root.attrs[name] for name in ("strides", "pads", "dilations")}
    return b.depthwise_conv(*root.inputs, **geometry)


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


_LARGE_WEIGHT = 1 << 17  # elements


@rule(Op("matmul", "x", Const("weight")), exact=False)
def stream_weight(b: Builder, x: Value, weight: Value, memo: dict[Graph, set[Constant]]) -> Outcome:
    """Store a large float32 weight by outputs, so that a product with few rows streams it.

    The result comes out transposed, and from 128 rows on turning it back costs what the product
    gains. A Zen 5 runs small models faster without this rule, which the tuner finds.
    """
    if weight.rank != 2 or weight.type.size < _LARGE_WEIGHT or x.dtype != np.float32:
        return None
    if b.graph not in memo:
        memo[b.graph] = set(_read_as_they_are(b.graph))
    if weight.constant in memo[b.graph]:
        return Declined("another node reads the weight as it is, so there would be two copies")
    if (original := before_swap(weight.constant)) is not None:
        return b.streamed_matmul(x, b.constant(original))
    return b.streamed_matmul(x, rearranged(b, "transpose", weight, perm=(1, 0)))


def _read_as_they_are(graph: Graph) -> Iterator[Constant]:
    for node in graph:
        for position, value in enumerate(node.inputs):
            is_streamed = node.op == "matmul" and position == 1
            if kept := before_swap(value.constant) if is_streamed else value.constant:
                yield kept


_FEW_QUERIES = 8  # for each group of heads
_MANY_KEYS = 512


@rule(Op("attention"))
def store_few_scores(b: Builder, root: Node) -> Outcome:
    """Keep a decoding step's scores out of XLA's fused attention, which is slow for few queries."""
    (_, heads, queries, _), (_, groups, keys, _) = (x.shape for x in root.inputs[:2])
    if root.attrs.get("stores_scores") or keys < _MANY_KEYS:
        return None
    if not groups < heads * queries <= groups * _FEW_QUERIES:  # XLA fuses no product with one row
        return None
    return b.attention(*root.inputs, like=root, **{**root.attrs, "stores_scores": True})


_MANY_SCORES = 1 << 13  # for each head


@rule(Op("attention"))
def stack_grouped_queries(b: Builder, root: Node) -> Outcome:
    """Make one head of a group's queries, and tile the mask, so that XLA fuses a whole prefill.

    Otherwise the scores are reshaped for the mask, which parts the two products.
    """
    q, k, v, *masks = root.inputs
    (batch, heads, queries, size), (_, groups, keys, _) = q.shape, k.shape
    if heads == groups or queries == 1 or queries * keys < _MANY_SCORES or not masks:
        return None
    if any(
        mask.rank < 2 or mask.shape[-2] != queries or math.prod(mask.shape[-3:-2]) > 1
        for mask in masks
    ):
        return Declined("its mask differs between heads, or not between queries")
    copies = heads // groups
    stacked = b.reshape(q, shape=(batch, groups, copies * queries, size), like=root)
    tiled = (b.concat(*[mask] * copies, axis=mask.rank - 2, like=root) for mask in masks)
    y = b.attention(stacked, k, v, *tiled, like=root, **root.attrs)
    return b.reshape(y, shape=root.output.shape, like=root)


@rule(Op("attention"))
def guard_attention_result(b: Builder, root: Node) -> Outcome:
    """Zero the NaNs of attention's result, since a guard on the softmax cuts XLA's kernel up."""
    q, _, v = root.inputs[:3]
    (_, heads, queries, _), groups = q.shape, v.shape[1]
    if not root.attrs.get("zero_nan_rows") or heads * queries <= groups * _FEW_QUERIES:
        return None  # a decoding step has fewer scores than values
    y = b.attention(*root.inputs, **{**root.attrs, "zero_nan_rows": False})
    return b.zero_nan_rows(y, v)


_EXACT_BYTES = 2**24 // 255  # so many add up without rounding in float32


@rule(Op("reduce_sum", Op("cast", "x")))
def sum_bytes_as_floats(b: Builder, root: Node, x: Value) -> Outcome:
    """Add up 8-bit integers in float32, for which XLA has a faster sum than for integers."""
    if x.dtype not in (np.int8, np.uint8) or root.output.dtype != np.int32:
        return None
    if math.prod(x.shape[axis] for axis in root.attrs["axes"]) > _EXACT_BYTES:
        return Declined("float32 could round the sum")
    return b.cast(b.reduce_sum(b.cast(x, to=np.float32), **root.attrs), to=np.int32)


_FEWEST_ELEMENTS = 1 << 14  # fewer stay in the cache
_WIDEST_WINDOW = 16


@rule(Op(ops_with("elementwise")))
def store_residual(b: Builder, root: Node) -> Outcome:
    """Let an add read a result that is stored anyway for a product, rather than recompute it.

    XLA fuses a cheap op into each of its users. Along a chain of residual blocks, each block's
    kernel would then read the results of all blocks before it.
    """
    y = root.output
    if len(y.uses) < 2 or y.type.size < _FEWEST_ELEMENTS:
        return None
    users = {user.op for user in y.users}
    feeds_product = any(op in OPS and OPS[op].product for op in users)
    return b.stored(y, like=root) if "add" in users and feeds_product else None


@rule(Op("max_pool", "x"))
def max_pool_by_taps(b: Builder, root: Node, x: Value) -> Outcome:
    """A channels-last max pool with a small window is a maximum of slices, which XLA vectorizes."""
    return b.max_of_taps(x, like=root, **root.attrs) if _suits_taps(root) else None


@rule(Op("average_pool", "x"), exact=False)
def average_pool_by_taps(b: Builder, root: Node, x: Value) -> Outcome:
    """A channels-last average pool with a small window adds slices, which XLA vectorizes."""
    if root.attrs.get("by_taps") or not _suits_taps(root):
        return None
    return b.average_pool(x, like=root, **root.attrs, by_taps=True)


def _suits_taps(pool: Node) -> bool:
    y, attrs = pool.output, pool.attrs
    is_large = y.type.size >= _FEWEST_ELEMENTS and y.dtype == np.float32
    return attrs["channels_last"] and is_large and max(attrs["window"]) <= _WIDEST_WINDOW
