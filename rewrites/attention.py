"""Attention, read backwards from its second product: probabilities, scores, queries and keys.

The products of queries and keys are taken to be finite. One that is not makes its row NaN, where
a `where` on the scores or on the probabilities might have hidden it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.types import compose
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule
from jaxgraph.rewrites.spelling import (
    made_by,
    number,
    reshaped,
    scaling,
    widened_from,
)

# A score that is added to this is lost in the rounding, just as if it had been overwritten.
_ABSORBING = -1e30
# Exporters put a handful of ops between the first product and the softmax.
_LONGEST_PATH = 10


@dataclass
class _Scores:
    """The way from the first product to the softmax."""

    product: Node
    scale: float = 1.0
    softcap: float = 0.0
    masks: list[tuple[Node, int]] = field(default_factory=list)  # and where each takes the scores


@rule(Op("matmul", "probabilities", "v"), exact=False)
def recognize_attention(b: Builder, root: Node, probabilities: Value, v: Value) -> Outcome:
    """softmax(q kᵀ * scale + mask) v -> attention(q, k, v, mask)."""
    softmax, guard, is_shared = _read_probabilities(probabilities)
    if softmax is None or (scores := _read_scores(softmax.inputs[0], _LONGEST_PATH)) is None:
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

    q, q_scale = _unscaled(q)
    turned, turned_scale = _unscaled(turned)
    k, k_scale = _unscaled(_keys(b, turned))
    bias = _bias(b, scores.masks)
    masked = None
    if guard is not None and bias is not None and not _is_finite(bias):
        bias, masked = _without_masked_rows(b, bias, like=guard.inputs[0].producer)
    y = b.attention(
        reshaped(b, q, (batch, heads, *q.shape[-2:])),
        reshaped(b, k, (batch, heads // share, *k.shape[-2:])),
        reshaped(b, v, (batch, heads // share, *v.shape[-2:])),
        bias,
        scale=scores.scale * q_scale * turned_scale * k_scale,
        softcap=scores.softcap,
        zero_masked_rows=False,
    )
    if masked is not None:
        y = b.where(masked, 0, y, like=guard)
    return reshaped(b, y, root.output.shape)


@rule(Op("attention"))
def group_attention_heads(b: Builder, root: Node) -> Outcome:
    """Give attention the keys and values as they were before each head was repeated."""
    q, k, v, *bias = root.inputs
    few_k, few_v = _unrepeated(k), _unrepeated(v)
    if few_k is None or few_v is None:
        return None
    if few_k.shape[1] != few_v.shape[1]:
        return Declined("the keys and the values are grouped differently")
    k, v = (reshaped(b, x, (*x.shape[:2], *x.shape[-2:])) for x in (few_k, few_v))
    return b.attention(q, k, v, *bias, **root.attrs)


def _read_probabilities(value: Value) -> tuple[Node | None, Node | None, bool]:
    """The softmax, the `where` that makes its NaNs zeros, and whether anything else reads it."""
    guard, is_shared = None, len(value.uses) > 1
    # A cast through any other type is a rounding that the model asked for.
    types = (value.dtype, np.float32) if value.dtype.itemsize == 2 else (value.dtype,)
    for _ in range(_LONGEST_PATH):
        if (node := made_by(value, "cast", "reshape", "where")) is None:
            break
        source = node.inputs[-1]
        if node.op == "where" and _is_nan_guard(node):
            guard = node
            is_shared |= len(source.uses) > 2 or len(node.inputs[0].uses) > 1
        elif _regroups(node) or (node.op == "cast" and source.dtype in types):
            is_shared |= len(source.uses) > 1
        else:
            break
        value = source
    return made_by(value, "softmax"), guard, is_shared


def _is_nan_guard(where: Node) -> bool:
    condition, zero, x = where.inputs
    test = made_by(condition, "is_nan")
    fits = number(zero) == 0 and where.output.type == x.type
    return fits and test is not None and test.inputs[0] is x


def _regroups(node: Node) -> bool:
    """Whether this is a reshape of the batch and head axes alone."""
    return node.op == "reshape" and node.inputs[0].shape[-2:] == node.output.shape[-2:]


def _read_scores(value: Value, steps: int) -> _Scores | Declined | None:
    node = value.producer
    if node is None or not steps:
        return None
    scores = _Scores(node) if node.op == "matmul" else _read_step(node, steps - 1)
    if isinstance(scores, _Scores) and len(value.uses) > 1:
        return Declined("the scores have another user")
    return scores


def _read_step(node: Node, steps: int) -> _Scores | Declined | None:
    if _regroups(node) or widened_from(node.outputs[0]) is not None:
        return _read_scores(node.inputs[0], steps)
    if node.op in ("add", "where"):
        return _read_mask(node, steps)
    x, factor = scaling(node.outputs[0]) or (node.inputs[0] if node.op == "tanh" else None, None)
    scores = None if x is None else _read_scores(x, steps)
    if not isinstance(scores, _Scores):
        return scores
    if scores.masks or (scores.softcap and factor is None):
        return Declined("the scores are scaled or capped after a mask, or capped twice")
    # c * tanh(s / c) times a factor is the same with c and s both times that factor.
    scores.scale *= factor or 1
    scores.softcap = 1.0 if factor is None else scores.softcap * factor
    return scores


def _read_mask(node: Node, steps: int) -> _Scores | Declined | None:
    first, second = len(node.inputs) - 2, len(node.inputs) - 1
    declined = None
    for position, other in (first, second), (second, first):
        scores = _read_scores(node.inputs[position], steps)
        if not isinstance(scores, _Scores):
            declined = declined or scores
        elif node.inputs[position].type != node.output.type:
            declined = Declined("the mask broadcasts the scores")
        elif node.op == "where" and not (number(node.inputs[other]) or 0) <= _ABSORBING:
            declined = Declined("masked scores get a value that a bias cannot stand for")
        else:
            scores.masks.append((node, position))
            return scores
    return declined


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


def _is_finite(bias: Value) -> bool:
    """Whether the bias is known to be, which saves a search for rows that are masked whole."""
    choices = where.inputs[1:] if (where := made_by(bias, "where")) else [bias]
    return all(x.literal is not None and np.isfinite(x.literal).all() for x in choices)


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
    return math.prod(left) // math.prod(right)


def _unscaled(value: Value) -> tuple[Value, float]:
    return (scaling(value) if len(value.uses) <= 1 else None) or (value, 1.0)


def _keys(b: Builder, turned: Value) -> Value:
    """The keys as rows, though perhaps with their batch and head axes grouped otherwise."""
    if (reshape := turned.producer) is not None and _regroups(reshape):
        turned = reshape.inputs[0]
    *batch, size, keys = range(turned.rank)
    swap = (*batch, keys, size)
    if (transpose := made_by(turned, "transpose")) is None:
        if 1 in turned.shape[-2:]:
            return reshaped(b, turned, compose(turned.shape, swap))
        return b.transpose(turned, perm=swap, like=made_by(turned, "literal", "weight"))
    x, perm = transpose.inputs[0], compose(transpose.attrs["perm"], swap)
    return x if list(perm) == sorted(perm) else b.transpose(x, perm=perm, like=transpose)


def _unrepeated(value: Value) -> Value | None:
    """The [batch, groups, 1, keys, size] whose copies along the middle axis make these heads."""
    reshape = made_by(value, "reshape")
    copies = made_by(reshape.inputs[0], "broadcast", "tile") if reshape else None
    if copies is None or copies.output.rank != 5:
        return None
    batch, groups, count, keys, size = copies.output.shape
    fits = copies.inputs[0].shape == (batch, groups, 1, keys, size) and count > 0
    return copies.inputs[0] if fits and value.shape == (batch, groups * count, keys, size) else None
