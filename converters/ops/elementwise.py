"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools

from jaxgraph.converters.context import Context
from jaxgraph.converters.registry import converts
from jaxgraph.ir.graph import Value

_UNARY = {
    "Abs": "abs",
    "Acos": "acos",
    "Acosh": "acosh",
    "Asin": "asin",
    "Asinh": "asinh",
    "Atan": "atan",
    "Atanh": "atanh",
    "BitwiseNot": "not",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "is_nan",
    "Log": "log",
    "Log1p": "log1p",
    "Neg": "neg",
    "Not": "not",
    "Reciprocal": "reciprocal",
    "Relu": "relu",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "And": "and",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Div": "div",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "mul",
    "Or": "or",
    "Pow": "pow",
    "Sub": "sub",
    "Xor": "xor",
}
_VARIADIC = {"Max": "max", "Min": "min", "Sum": "add"}


@converts(*_UNARY)
def unary(c: Context, x: Value) -> Value:
    return c.emit(_UNARY[c.source.op_type], x)


@converts(*_BINARY)
def binary(c: Context, a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    if broadcast and axis is not None:  # before opset 7, b lines up with a from this axis on
        b = c.reshaped(b, b.shape + (1,) * (a.rank - c.axis(axis, a.rank) - b.rank))
    return c.emit(_BINARY[c.source.op_type], a, b)


@converts(*_VARIADIC)
def variadic(c: Context, first: Value, *rest: Value) -> Value:
    return functools.reduce(functools.partial(c.emit, _VARIADIC[c.source.op_type]), rest, first)


@converts("Mod")
def mod(c: Context, a: Value, b: Value, *, fmod: int) -> Value:
    return c.fmod(a, b) if fmod else c.mod(a, b)


@converts("Where")
def where(c: Context, condition: Value, a: Value, b: Value) -> Value:
    return c.where(condition, a, b)
