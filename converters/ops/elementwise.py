"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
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
    "Round": "round",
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
_SHIFTS = {"LEFT": "shift_left", "RIGHT": "shift_right"}


def widened(c: Context, x: Value) -> Value:
    """At least float32, if it is a float."""
    return c.cast(x, to=np.float32) if x.type.is_float and x.dtype.itemsize < 4 else x


def require_same_type(c: Context, *values: Value) -> None:
    types = ", ".join(str(value.type) for value in values)
    c.require(len({value.dtype for value in values}) == 1, f"the element types differ: {types}")


def broadcasts_to(x: Value, shape: tuple[int, ...]) -> bool:
    """Broadcasting in one direction only."""
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    return x.rank <= len(shape) and all(dim in (1, target) for dim, target in pairs)


def require_broadcast(c: Context, x: Value, to: Value) -> None:
    c.require(broadcasts_to(x, to.shape), f"cannot broadcast {x.type} to {to.type}")


@converts(*_UNARY)
def unary(c: Context, x: Value) -> Value:
    return c.emit(_UNARY[c.source.op_type], x)


@converts(*_BINARY)
def binary(c: Context, a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    if broadcast and axis is not None:  # before opset 7, b lines up with a from this axis on
        b = c.reshaped(b, b.shape + (1,) * (a.rank - c.axis(axis, a.rank) - b.rank))
    return c.emit(_BINARY[c.source.op_type], a, b)


@converts("Max", "Min")
def extreme(c: Context, first: Value, *rest: Value) -> Value:
    return functools.reduce(c.max if c.source.op_type == "Max" else c.min, rest, first)


@converts("Sum", "Mean")
def sum_(c: Context, first: Value, *rest: Value) -> Value:
    is_mean = c.source.op_type == "Mean"
    if len(rest) < (1 if is_mean else 2):  # rounds once at most
        return functools.reduce(c.add, rest, first)
    require_same_type(c, first, *rest)
    total = functools.reduce(c.add, [widened(c, x) for x in (first, *rest)])
    return c.as_type(c.div(total, 1 + len(rest)) if is_mean else total, first.dtype)


@converts("Mod")
def mod(c: Context, a: Value, b: Value, *, fmod: int) -> Value:
    c.require(fmod in (0, 1), f"fmod={fmod} is not supported")
    return c.fmod(a, b) if fmod else c.mod(a, b)


@converts("BitShift")
def bit_shift(c: Context, x: Value, amount: Value, *, direction: str) -> Value:
    c.require(direction in _SHIFTS, f"direction={direction!r} is not supported")
    return c.emit(_SHIFTS[direction], x, amount)


@converts("IsInf")
def is_inf(c: Context, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    return c.is_inf(x, negative=bool(detect_negative), positive=bool(detect_positive))


@converts("Clip")
def clip(
    c: Context, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    for op, bound in (("max", min), ("min", max)):
        if isinstance(bound, Value):
            c.require(bound.type.size == 1, f"a bound must be a scalar, not {bound.type}")
            x = c.emit(op, x, c.reshaped(bound, ()))
        elif bound is not None:
            with np.errstate(over="ignore"):  # the default bounds are float32's, whatever the type
                x = c.emit(op, x, bound)
    return x


@converts("Where")
def where(c: Context, condition: Value, a: Value, b: Value) -> Value:
    return c.where(condition, a, b)
