"""A LayerNorm with the sum that it normalizes: of a residual, or of embeddings."""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Declined, Outcome, rule
from jaxgraph.rewrites.spelling import made_by

# Words, positions and token types, and the few more that layout models add.
_MOST_TERMS = 8


@rule(Op("layer_norm", Op("add", name="total"), "scale", "bias"))
def recognize_embed_layer_norm(
    b: Builder, root: Node, total: Node, scale: Value, bias: Value
) -> Outcome:
    """layer_norm(words[ids] + positions + ...) -> embed_layer_norm."""
    terms = list(total.inputs)
    while len(terms) < _MOST_TERMS and (add := made_by(terms[0], "add")) is not None:
        if len(add.output.uses) > 1:
            return None
        terms[:1] = add.inputs
    computed = [term for term in terms if term.constant is None]
    if not computed or not all(map(_is_lookup, computed)):
        return None
    if len(total.output.uses) > 1:
        return Declined("the sum has another user")
    return b.embed_layer_norm(scale, bias, *terms, **root.attrs)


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


def _is_lookup(value: Value) -> bool:
    gather = made_by(value, "gather")
    return (
        gather is not None and gather.attrs["axis"] == 0 and gather.inputs[0].constant is not None
    )
