"""Grouped-query attention, whose keys and values exporters repeat for each head."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule
from jaxgraph.rewrites.spelling import made_by, reshaped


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
