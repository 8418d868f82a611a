"""Constants made from constants at once. As nodes, each step would cost a rewrite to fold."""

from __future__ import annotations

from typing import Any

from jaxgraph.ir.constants import Constant, Literal, Recipe, weight_name
from jaxgraph.ir.graph import Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import evaluate
from jaxgraph.ops.registry import result_types


def recipe(op: str, *operands: Constant, **attrs: Any) -> Constant:
    (type,) = result_types(op, attrs, [operand.type for operand in operands])
    return Recipe(op, attrs, operands, type)


def settled(constant: Constant) -> Constant:
    """A literal, unless a weight is behind it."""
    return constant if weight_name(constant) else Literal(evaluate(constant))


def rearranged(b: Builder, op: str, x: Value, **attrs: Any) -> Value:
    """A reshape or transpose, which for a weight is a recipe."""
    if x.constant is None or not weight_name(x.constant):
        return b.emit(op, x, **attrs)
    return b.constant(recipe(op, x.constant, **attrs))
