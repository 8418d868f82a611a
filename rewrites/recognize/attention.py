"""Attention, as exporters spell it out.

A guard that makes zeros of the softmax's NaNs becomes `zero_nan_rows`. The rows that are masked
whole, which it is there for, are also zeroed apart, so that they put no NaN in a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.types import compose
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.helpers import is_moderate, made_by, reshaped, scaling
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import HALF_TYPES, Declined, Outcome, RuleContext, rule
from jaxgraph.rewrites.recognize.attention_path import read_probabilities, read_scores, regroups

# In float32, adding a mask below this rounds a score by at most 2**-14.
_SMALL_MASK = 2.0**11


@rule(Op("matmul", "probabilities", "v"), exact=False)
def recognize_attention(
    b: Builder, root: Node, probabilities: Value, v: Value, context: RuleContext
) -> Outcome:
    """softmax(q kᵀ * scale + mask) v -> attention(q, k, v, mask)."""
    softmax, guard, is_shared = read_probabilities(probabilities)
    if softmax is None or (scores := read_scores(softmax.inputs[0])) is None:
        return None
    if isinstance(scores, Declined):
        return scores
    if is_shared:
        return Declined("the probabilities have another user")
    if softmax.attrs["axes"] != (softmax.output.rank - 1,):
        return Declined("the softmax is not over the keys")
    q, turned = scores.product.inputs
    if q.dtype != v.dtype or not q.type.is_float:
        return Declined("the queries and the values are not of one float type")
    if not (q.type.size and turned.type.size and v.type.size):
        return Declined("an operand is empty")
    layouts = {node.output.shape for node, _ in scores.masks} or {q.shape}
    if len(layouts) > 1 or not all(len(shape) in (3, 4) for shape in (*layouts, q.shape)):
        return Declined("the scores are not laid out by batch and head")
    batch, heads = (1, *layouts.pop())[-4:-2]
    shares = {_heads_per_group(scores.product), _heads_per_group(root)}
    if len(shares) > 1 or not (share := shares.pop()) or heads % share:
        return Declined("the operands broadcast in another way than grouped heads do")
    if context.is_faithful and guard is not None:
        return Declined('"highest" keeps the guard that makes zeros of all NaNs')
    added = [node.inputs[1 - position] for node, position in scores.masks if node.op == "add"]
    if context.is_faithful and len(added) > 1:
        return Declined('"highest" adds the masks to the scores one by one')
    if context.precision not in HALF_TYPES and _may_cancel(added):
        return Declined("its masks may cancel, so they are added to the scores one by one")

    q, q_scale = _unscaled(q, context)
    turned, turned_scale = _unscaled(turned, context)
    k, k_scale = _unscaled(_keys(b, turned), context)
    early = q_scale * turned_scale * k_scale
    extras: dict[str, Any] = {"query_scale": early} if early < 1 else {}
    if guard is not None:
        extras["zero_nan_rows"] = True
    bias = _bias(b, scores.masks)
    masked = None
    has_gradient = context.purpose != "to_onnx"
    if has_gradient and guard is not None and bias is not None and not _always(bias, np.isfinite):
        bias, masked = _without_masked_rows(b, bias, like=guard.inputs[0].producer)
    b.symbols = tuple(id for n, _ in scores.masks if n.op == "where" for id in n.symbols.working)
    y = b.attention(
        reshaped(b, q, (batch, heads, *q.shape[-2:])),
        reshaped(b, k, (batch, heads // share, *k.shape[-2:])),
        reshaped(b, v, (batch, heads // share, *v.shape[-2:])),
        bias,
        _visible(b, scores.masks),
        scale=scores.scale * early,
        softcap=scores.softcap,
        zero_masked_rows=False,
        **extras,
    )
    if masked is not None:
        y = b.where(masked, 0, y, like=guard)
    return reshaped(b, y, root.output.shape)


def _bias(b: Builder, masks: list[tuple[Node, int]]) -> Value | None:
    """What the masks make of scores that are all zero."""
    bias = None
    for node, position in masks:
        operands = list(node.inputs)
        if bias is None and node.op == "add":
            bias = operands[1 - position]
            continue
        dtype = node.output.dtype
        if bias is not None and bias.dtype != dtype:
            bias = b.cast(bias, to=dtype, like=node)
        operands[position] = bias or b.literal(0, dtype)
        bias = b.emit(node.op, *operands, like=node)
    return bias


def _visible(b: Builder, masks: list[tuple[Node, int]]) -> Value | None:
    """The scores that no `where` overwrites. A bias would let a NaN or an infinity through."""
    visible = None
    for node, position in masks:
        if node.op == "where":
            kept = node.inputs[0] if position == 1 else b.not_(node.inputs[0], like=node)
            visible = kept if visible is None else b.and_(visible, kept, like=node)
    return visible


def _may_cancel(masks: list[Value]) -> bool:
    """Whether one may round a score away, and another then take the sum back to near 0."""
    high = [x for x in masks if not _always(x, lambda c: c < _SMALL_MASK)]
    low = [x for x in masks if not _always(x, lambda c: (c > -_SMALL_MASK) | (c == -np.inf))]
    return bool(high and low) and len({*high, *low}) > 1


def _always(mask: Value, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether the mask is made of literals, and all their elements pass the test."""
    while move := made_by(mask, "broadcast", "reshape", "slice"):
        mask = move.inputs[0]
    choices = where.inputs[1:] if (where := made_by(mask, "where")) else [mask]
    return all(x.literal is not None and test(x.literal).all() for x in choices)


def _without_masked_rows(b: Builder, bias: Value, like: Node | None) -> tuple[Value, Value]:
    """The bias with zeros in the rows that are all -inf, and which rows those are.

    Layers share this work. Inside the op, it would bring every layer's names to each one's kernels.
    """
    peak = b.reduce_max(bias, axes=range(bias.rank)[-1:], keepdims=True, like=like)
    masked = b.equal(peak, -math.inf, like=like)
    return b.where(masked, 0, bias, like=like), masked


def _heads_per_group(product: Node) -> int:
    """How many matrices on the left share one on the right, if those are adjacent; else 0."""
    left, right = (value.shape[:-2] for value in product.inputs)
    if len(left) not in (1, 2) or right not in (left, (*left[:-1], 1)):
        return 0
    return 1 if left == right else left[-1]


def _unscaled(value: Value, context: RuleContext) -> tuple[Value, float]:
    """The operand and its factor. The keys' goes to the queries, so that no cache is copied."""
    found = scaling(value) if len(value.uses) <= 1 and not context.is_faithful else None
    return found if found is not None and is_moderate(found[1]) else (value, 1.0)


def _keys(b: Builder, turned: Value) -> Value:
    """The keys as rows, though perhaps with their batch and head axes grouped otherwise."""
    if (reshape := turned.producer) is not None and regroups(reshape):
        turned = reshape.inputs[0]
    *batch, size, keys = range(turned.rank)
    swap = (*batch, keys, size)
    if (transpose := made_by(turned, "transpose")) is None:
        if 1 in turned.shape[-2:]:
            return reshaped(b, turned, compose(turned.shape, swap))
        return b.transpose(turned, perm=swap, like=made_by(turned, "literal", "weight"))
    x, perm = transpose.inputs[0], compose(transpose.attrs["perm"], swap)
    return x if list(perm) == sorted(perm) else b.transpose(x, perm=perm, like=transpose)


@rule(Op("attention"))
def group_attention_heads(b: Builder, root: Node) -> Outcome:
    """Give attention the keys and values as they were before each head was repeated."""
    q, k, v, *masks = root.inputs
    few_k, few_v = _unrepeated(k), _unrepeated(v)
    if few_k is None or few_v is None:
        return None
    if few_k.shape[1] != few_v.shape[1]:
        return Declined("the keys and the values are grouped differently")
    k, v = (reshaped(b, x, (*x.shape[:2], *x.shape[-2:])) for x in (few_k, few_v))
    return b.attention(q, k, v, *masks, **root.attrs)


def _unrepeated(value: Value) -> Value | None:
    """The [batch, groups, 1, keys, size] whose copies along the middle axis make these heads."""
    reshape = made_by(value, "reshape")
    copies = made_by(reshape.inputs[0], "broadcast", "tile") if reshape else None
    if copies is None or copies.output.rank != 5:
        return None
    batch, groups, count, keys, size = copies.output.shape
    fits = copies.inputs[0].shape == (batch, groups, 1, keys, size) and count > 0
    return copies.inputs[0] if fits and value.shape == (batch, groups * count, keys, size) else None
