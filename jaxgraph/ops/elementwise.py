"""Arithmetic and comparisons. Operands broadcast as in NumPy, and never promote."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ir.types import is_float, is_integer
from jaxgraph.ops.division import quotient
from jaxgraph.ops.registry import Array, Namespace, OpDefinition, define, op, portable_op

# op -> the function that NumPy and jax.numpy both have under that name
_UNARY = {
    "abs": "abs",
    "acos": "arccos",
    "acosh": "arccosh",
    "asin": "arcsin",
    "asinh": "arcsinh",
    "atan": "arctan",
    "atanh": "arctanh",
    "ceil": "ceil",
    "cos": "cos",
    "cosh": "cosh",
    "exp": "exp",
    "expm1": "expm1",
    "floor": "floor",
    "is_nan": "isnan",
    "log": "log",
    "log1p": "log1p",
    "neg": "negative",
    "not": "invert",
    "round": "rint",
    "sign": "sign",
    "sin": "sin",
    "sinh": "sinh",
    "sqrt": "sqrt",
    "tan": "tan",
    "tanh": "tanh",
}
_COMMUTATIVE = {
    "add": "add",
    "and": "bitwise_and",
    "equal": "equal",
    "max": "maximum",
    "min": "minimum",
    "mul": "multiply",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_ORDERED = {
    "fmod": "fmod",  # the sign of the dividend
    "greater": "greater",
    "greater_equal": "greater_equal",
    "less": "less",
    "less_equal": "less_equal",
    "shift_left": "left_shift",
    "shift_right": "right_shift",  # arithmetic for signed types
    "sub": "subtract",
}
_ARITHMETIC = ("abs", "add", "mul", "neg", "sign", "sub")

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


def require_one_type(*arrays: Array) -> None:
    if len({array.dtype for array in arrays}) > 1:
        raise TypeError("the operands must have the same element type")


def widen(x: Array) -> Array:
    """At least float32, for sums and transcendental functions of a narrower float."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def _without_promotion(function: Callable[..., Array], *arrays: Array) -> Array:
    require_one_type(*arrays)
    return function(*arrays)


def _wrapping(function: Callable[..., Array], *arrays: Array) -> Array:
    """Computes 8-bit integers in int32, which XLA's CPU backend does not hand to YNNPACK.

    That library takes them for quantized reals, so it rounds and saturates.
    """
    require_one_type(*arrays)
    if (dtype := arrays[0].dtype) not in BYTES:
        return function(*arrays)
    wide = function(*(x.astype(np.int32) for x in arrays))
    return (wide & 0xFF).astype(dtype)  # without the mask, XLA drops the casts


_TRAITS = {
    "commutative": _COMMUTATIVE,
    "broadcasts": {*_COMMUTATIVE, *_ORDERED} - {"shift_left", "shift_right"},
    "involution": ("neg", "not"),
    "idempotent": ("abs", "ceil", "floor", "round", "sign", "and", "or", "max", "min"),
    "selects": ("max", "min"),
}
for _name, _function in (_UNARY | _COMMUTATIVE | _ORDERED).items():
    _apply = _wrapping if _name in _ARITHMETIC else _without_promotion
    _lower = functools.partial(_apply, getattr(jnp, _function))
    _traits: Any = {trait: _name in names for trait, names in _TRAITS.items()}
    define(_name, OpDefinition(_lower, getattr(np, _function), elementwise=True, **_traits))


@portable_op(elementwise=True, broadcasts=True)
def div(xp: Namespace, a: Array, b: Array | float) -> Array:
    """Integers round toward zero. Every op divides with this, since `/` is not exact in XLA."""
    by_count = isinstance(b, int)
    b = np.array(b, a.dtype) if isinstance(b, int | float) else b
    require_one_type(a, b)
    if is_integer(a.dtype):
        if xp is np:
            return (a - np.fmod(a, b)) // b
        return _wrapping(lax.div, *jnp.broadcast_arrays(a, b))
    if xp is np or not is_float(a.dtype):
        return a / b
    return quotient(widen(a), widen(b), by_count).astype(a.dtype)


@portable_op(elementwise=True)
def reciprocal(xp: Namespace, x: Array) -> Array:
    return div(xp, np.ones((), x.dtype), x)


@portable_op(elementwise=True, broadcasts=True)
def mod(xp: Namespace, a: Array, b: Array) -> Array:
    """The result has the sign of the divisor, even when it is zero."""
    require_one_type(a, b)
    remainder = xp.mod(a, b)
    return xp.copysign(remainder, b) if is_float(a.dtype) else remainder


@portable_op(elementwise=True, broadcasts=True)
def pow_(xp: Namespace, base: Array, exponent: Array) -> Array:
    """The result has the base's type, whatever the exponent's."""
    if is_integer(base.dtype) and is_integer(exponent.dtype):
        # Of a negative power only those of 1 and -1 survive truncation.
        power = _integer_power(xp, base, xp.abs(exponent).astype(np.uint64))
        return xp.where((exponent < 0) & (xp.abs(base) != 1), xp.zeros_like(power), power)
    wide = np.float64 if is_integer(base.dtype) else widen(base).dtype
    return xp.power(base.astype(wide), exponent.astype(wide)).astype(base.dtype)


def _integer_power(xp: Namespace, base: Array, exponent: Array) -> Array:
    # Any base but 0, 1 and -1 overflows by the 64th power, so past it only the parity matters.
    exponent = xp.where(exponent > 63, 62 + exponent % 2, exponent)
    return xp.power(base, exponent.astype(base.dtype))


@portable_op(elementwise=True, broadcasts=True, selects=True)
def where(xp: Namespace, condition: Array, a: Array, b: Array) -> Array:
    require_one_type(a, b)
    return xp.where(condition, a, b)


@portable_op(elementwise=True)
def is_inf(xp: Namespace, x: Array, *, negative: bool, positive: bool) -> Array:
    wide = widen(x)  # some float8 types have no infinity to compare with
    return ((wide == -np.inf) & negative) | ((wide == np.inf) & positive)


@op(elementwise=True)
def erf(x: Array) -> Array:
    return lax.erf(x if is_float(x.dtype) else x.astype(np.float32)).astype(x.dtype)
