"""Matrix products and determinants."""

from __future__ import annotations

import re

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.index_checks import require_in_range
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.elementwise import require_broadcast, require_same_type
from jaxgraph.ir.graph import Value

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")


def transposed(c: Context, x: Value) -> Value:
    """With its last two axes swapped."""
    return c.transpose(x, perm=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


@converts("MatMul")
def matmul(c: Context, a: Value, b: Value) -> Value:
    return c.matmul(a, b)


@converts("Gemm")
def gemm(
    c: Context,
    a: Value,
    b: Value,
    addend: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 0,  # before opset 7 it had to be allowed
) -> Value:
    fits = b.rank == 2 and (a.rank >= 1 if c.opset >= 29 else a.rank == 2)
    c.require(fits, f"needs two matrices, not {a.type} and {b.type}")
    a = transposed(c, a) if transA and a.rank > 1 else a
    b = transposed(c, b) if transB else b
    y = _scaled(c, c.matmul(a, b), alpha)
    if addend is None or beta == 0:
        return c.as_type(y, a.dtype)
    require_same_type(c, a, addend)
    require_broadcast(c, addend, y)
    addend = _scaled(c, addend, beta)
    if y.dtype != addend.dtype and a.type.is_integer:
        y, addend = c.as_type(y, np.float64), c.as_type(addend, np.float64)
    return c.as_type(c.add(y, addend), a.dtype)


def _scaled(c: Context, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    is_exact = x.type.is_float or factor.is_integer()
    return c.mul(x if is_exact else c.cast(x, to=np.float64), factor)


@converts("GroupedMatMul")
def grouped_matmul(
    c: Context, x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int
) -> Value:
    complaint = f"cannot multiply {x.type} by {weights.type} in the groups {groups.type}"
    c.require((x.rank, weights.rank, groups.rank) == (2, 3, 2), complaint)
    weights = transposed(c, weights) if transB else weights
    c.require(x.shape == (groups.shape[0], weights.shape[1]), complaint)
    require_in_range(c, groups, weights.shape[0])
    y = c.grouped_matmul(x, weights, groups)
    if bias is None:
        return y
    c.require(bias.shape == weights.shape[::2], "needs one bias for each group and column")
    return c.add(y, c.gather(bias, groups, axis=0))


@converts("Einsum")
def einsum(c: Context, first: Value, *rest: Value, equation: str) -> Value:
    equation = equation.replace(" ", "")
    c.require(bool(_EQUATION.fullmatch(equation)), f"the equation {equation!r} is malformed")
    return c.einsum(first, *rest, equation=equation)


@converts("Det")
def det(c: Context, x: Value) -> Value:
    return c.det(x)
