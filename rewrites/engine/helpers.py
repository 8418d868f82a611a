"""What the rules share: small patterns, readers of a value's surroundings, and recipes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.constants import Constant, Literal, Recipe, weight_name
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import evaluate
from jaxgraph.ops.inference import result_types
from jaxgraph.rewrites.engine.pattern import AnyOf, Op, Pattern, Scalar

_HALVES = (np.dtype(np.float16), np.dtype(jnp.bfloat16))
_LARGEST_FACTOR = 2.0**12


def square(x: Pattern | str) -> Pattern:
    return AnyOf(Op("pow", x, Scalar(2)), Op("mul", x, x))


def inverse_root(x: Pattern) -> Pattern:
    root = Op("sqrt", x)
    return AnyOf(Op("reciprocal", root), Op("div", Scalar(1), root), Op("pow", x, Scalar(-0.5)))


def over_root(x: Pattern | str, y: Pattern) -> tuple[Op, Op]:
    """x / sqrt(y)."""
    return Op("div", x, Op("sqrt", y)), Op("mul", x, inverse_root(y))


def made_by(value: Value, *ops: str) -> Node | None:
    node = value.producer
    return node if node is not None and node.op in ops else None


def number(value: Value) -> float | None:
    """The content of a float literal of one element."""
    if value.literal is None or value.type.size != 1 or not value.type.is_float:
        return None
    return float(value.literal.item())


def scaling(value: Value) -> tuple[Value, float] | None:
    """`x` and `c`, where the value is `x * c` or `x / (1 / c)` for a positive, finite literal."""
    node = made_by(value, "mul", "div")
    if node is None:
        return None
    for x, constant in [node.inputs, node.inputs[::-1]] if node.op == "mul" else [node.inputs]:
        factor = number(constant)
        if factor is not None and 0 < factor < math.inf and x.type == value.type:
            return x, factor if node.op == "mul" else 1 / factor
    return None


def is_moderate(factor: np.ndarray | float) -> bool:
    """Whether it can move across a product without taking that out of float32's range."""
    magnitude = np.abs(factor)
    return bool(np.all((magnitude >= 1 / _LARGEST_FACTOR) & (magnitude <= _LARGEST_FACTOR)))


def is_costly_to_copy(value: Value) -> bool:
    """Whether copying three of these takes a GPU longer than launching two more kernels."""
    return value.type.size >= 2**20


def widened_from(value: Value) -> Value | None:
    """The 16-bit float that was cast to this float32. The whole ops do that cast themselves."""
    cast = made_by(value, "cast")
    if cast is None or value.dtype != np.float32:
        return None
    return cast.inputs[0] if cast.inputs[0].dtype in _HALVES else None


def narrowed_from(value: Value) -> Value | None:
    """The float32 that was cast to this 16-bit float."""
    cast = made_by(value, "cast")
    if cast is None or value.dtype not in _HALVES:
        return None
    return cast.inputs[0] if cast.inputs[0].dtype == np.float32 else None


def reshaped(b: Builder, value: Value, shape: Sequence[int]) -> Value:
    """Redoes the value's own reshape if it has one, so that the new node has a tight name."""
    if value.shape == tuple(shape):
        return value
    node = made_by(value, "reshape", "literal", "weight")
    if node is not None and node.op == "reshape":
        value = node.inputs[0]
    return value if value.shape == tuple(shape) else b.reshape(value, shape=shape, like=node)


def recipe(op: str, *operands: Constant, **attrs: Any) -> Constant:
    """A constant made from constants at once. As a node, it would cost a rewrite to fold."""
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
