"""Dots, attention and passes over memory, in the forms that XLA's CPU backend runs fastest.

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
from jaxgraph.rewrites.engine.helpers import rearranged
from jaxgraph.rewrites.engine.pattern import Const, Op
from jaxgraph.rewrites.engine.rules import Declined, Outcome, RuleContext, rule

_LARGE_WEIGHT = 1 << 17  # elements


@rule(Op("matmul", "x", Const("weight")), exact=False)
def stream_weight(
    b: Builder,
    x: Value,
    weight: Value,
    context: RuleContext,
    memo: dict[Graph, tuple[set[Constant], int]],
) -> Outcome:
    """Store a large float32 weight by outputs, so that a product with few rows streams it.

    The result comes out transposed, and from 128 rows on turning it back costs what the product
    gains.
    """
    if weight.rank != 2 or weight.type.size < _LARGE_WEIGHT or x.dtype != np.float32:
        return None
    if b.graph not in memo:
        matrices = {node.inputs[1] for node in b.graph if node.op == "matmul"}
        total = sum(each.type.nbytes for each in matrices if each.constant)
        memo[b.graph] = set(_read_as_they_are(b.graph)), total
    shared, total = memo[b.graph]
    if total < context.processor.least_streamed:
        return Declined("this CPU packs so few weights faster than it streams them")
    if weight.constant in shared:
        return Declined("another node reads the weight as it is, so there would be two copies")
    vector = context.processor.vector_for(math.prod(x.shape[:-1]))
    if (original := before_swap(weight.constant)) is not None:
        return b.streamed_matmul(x, b.constant(original), vector=vector)
    return b.streamed_matmul(x, rearranged(b, "transpose", weight, perm=(1, 0)), vector=vector)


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


FEWEST_ELEMENTS = 1 << 14  # fewer stay in the cache


@rule(Op(ops_with("elementwise")))
def store_residual(b: Builder, root: Node) -> Outcome:
    """Let an add read a result that is stored anyway for a product, rather than recompute it.

    XLA fuses a cheap op into each of its users. Along a chain of residual blocks, each block's
    kernel would then read the results of all blocks before it.
    """
    y = root.output
    if len(y.uses) < 2 or y.type.size < FEWEST_ELEMENTS:
        return None
    users = {user.op for user in y.users}
    feeds_product = any(op in OPS and OPS[op].product for op in users)
    return b.stored(y, like=root) if "add" in users and feeds_product else None


_NORMS = ("layer_norm", "skip_layer_norm", "embed_layer_norm", "rms_norm")


@rule(
    Op((*_NORMS, "where", "gelu", "bias_activation")),
    Op("bitcast", Op("xor", Op("quantize"), "flip")),
)
def store_costly_result(b: Builder, root: Node) -> Outcome:
    """Store what several nodes read of a norm, and activations before and after their quantization.

    XLA would store the quotient or the erf within, and repeat the rest for each reader: more
    passes over memory, and more kernels to compile.
    """
    users = [user.op for user in root.output.users]
    has_tail = root.op == "bitcast" or (root.op in _NORMS and len(root.inputs) > 1)
    if len(users) > 1 and (has_tail or "uint8_parameters" in users):
        return b.stored(root.output, like=root)
    return None
