"""A LayerNorm with the sum that it normalizes: of a residual, or of embeddings."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule
from jaxgraph.rewrites.spelling import made_by

# Words, positions and token types, and the few more that layout models add.
_MOST_TERMS = 8


@rule(Op("layer_norm", Op("add", name="total"), "scale", "bias"), exact=False)
def recognize_embed_layer_norm(
    b: Builder, root: Node, total: Node, scale: Value, bias: Value
) -> Outcome:
    """layer_norm(words[ids] + positions + ...) -> embed_layer_norm."""
    terms = list(total.inputs)
    while len(terms) < _MOST_TERMS and (add := _private(terms[0], "add")) is not None:
        terms[:1] = add.inputs
    lookups = [lookup for lookup in map(_lookup, terms) if lookup is not None]
    others = [term for term in terms if _lookup(term) is None]
    if not lookups or any(term.constant is None for term in others):
        return None
    if len(total.output.uses) > 1:
        return Declined("the sum has another user")
    pairs = [operand for lookup in lookups for operand in lookup.inputs]
    return b.embed_layer_norm(scale, bias, *pairs, *others, lookups=len(lookups), **root.attrs)


@rule(Op("layer_norm"))
def recognize_skip_layer_norm(b: Builder, root: Node) -> Outcome:
    """layer_norm(x + skip) -> skip_layer_norm(x, skip)."""
    total, *affine = root.inputs
    if (add := made_by(total, "add")) is None:
        return None
    if any(term.type != total.type for term in add.inputs):
        return Declined("a term of the sum is broadcast")
    if len(total.uses) > 1:
        return Declined("the sum has another user")
    return b.skip_layer_norm(*add.inputs, *affine, **root.attrs)


def _private(value: Value, op: str) -> Node | None:
    return made_by(value, op) if len(value.uses) == 1 else None


def _lookup(value: Value) -> Node | None:
    node = _private(value, "gather")
    if node is None or node.attrs["axis"] != 0:
        return None
    table = node.inputs[0]
    return node if table.constant is not None and table.rank == 2 else None
