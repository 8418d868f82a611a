"""What can be proved of an attention's mask from the ops that make it."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.export.registry import kept
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.folding import evaluate

_HIDING = -1e30  # ONNX Runtime takes a row of numbers near the lowest for one that is masked whole


def hides_with_infinity(bias: Value) -> bool:
    """Whether it is a choice between constants, of which only -inf hides a key."""
    choice = _choice(bias)
    arrays = [x.literal for x in (choice.inputs[1:] if choice else [_unmoved(bias)])]
    return all(x is not None and ((x > _HIDING) | (x == -np.inf)).all() for x in arrays)


def is_causal(bias: Value, past: int, keys: int) -> bool:
    """Whether it is -inf for each key after the query. `past` keys come before the first query."""
    if (choice := _choice(bias)) is None or not hides_with_infinity(bias):
        return False
    condition, _, otherwise = choice.inputs
    is_hiding = otherwise.literal is not None and bool(np.isneginf(otherwise.literal).all())
    return is_hiding and _implies_order(condition, past, keys)


def before_slice(mask: Value) -> Value:
    """The mask that this one is the first columns of, if both have as many."""
    node = kept(mask, "Slice")
    return (
        node.inputs[0] if node and _is_prefix(node) and node.inputs[0].type == mask.type else mask
    )


def before_expansion(mask: Value) -> Value:
    while (node := mask.producer) and (node.op == "broadcast" or kept(mask, "Expand")):
        mask = node.inputs[0]
    return mask


def _choice(bias: Value) -> Node | None:
    node = _unmoved(bias).producer
    return node if node is not None and node.op == "where" else None


def _unmoved(mask: Value) -> Value:
    """Before the ops that leave each element at its query and its key."""
    while (node := mask.producer) is not None:
        source = node.inputs[0] if node.inputs else mask
        is_regrouped = node.op == "reshape" and source.shape[-2:] == mask.shape[-2:]
        is_cut = kept(mask, "Slice") and _is_prefix(node)
        if not (is_regrouped or is_cut or node.op == "broadcast" or kept(mask, "Expand")):
            break
        mask = source
    return mask


def _is_prefix(slice: Node) -> bool:
    if len(slice.inputs) < 3:  # its bounds are attributes
        return False
    starts, steps = slice.inputs[1], slice.inputs[4:] or ()
    has_all_inputs = all(slice.attrs["call"].proto.input)
    return has_all_inputs and _is_all(starts, 0) and all(_is_all(each, 1) for each in steps)


def _is_all(value: Value, number: int) -> bool:
    return value.constant is not None and bool((evaluate(value.constant) == number).all())


def _implies_order(condition: Value, past: int, keys: int) -> bool:
    node = _unmoved(condition).producer
    if node is not None and node.op == "and":
        return any(_implies_order(each, past, keys) for each in node.inputs)
    if node is None or node.op not in ("less_equal", "greater_equal"):
        return False
    key, query = node.inputs[:: 1 if node.op == "less_equal" else -1]
    is_laid_out = key.type.size == keys == key.shape[-1] and query.shape[-2:] == (
        query.type.size,
        1,
    )
    return is_laid_out and _first_of(key) == 0 and _first_of(query) == past


def _first_of(positions: Value) -> int | None:
    """Where they start, if they count up by one."""
    while (node := positions.producer) is not None and node.op == "reshape":
        positions = node.inputs[0]
    if node is None:
        return None
    if node.op == "iota":
        return 0
    if kept(positions, "Range"):
        return _size(node.inputs[0]) if _is_all(node.inputs[2], 1) else None
    for counted, offset in (node.inputs, node.inputs[::-1]) if node.op == "add" else ():
        if (shift := _size(offset)) is not None and (first := _first_of(counted)) is not None:
            return first + shift
    return None


def _size(value: Value) -> int | None:
    if value.type.size != 1 or not value.type.is_integer or value.producer is None:
        return None
    if value.producer.op == "sizes":
        return value.producer.attrs["values"][0]
    return None if value.literal is None else int(value.literal.item())
