"""Matrix products."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.context import Context
from jaxgraph.converters.registry import converts
from jaxgraph.ir.graph import Value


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
    c.require(a.rank == b.rank == 2, f"needs two matrices, not {a.type} and {b.type}")
    a = c.transpose(a, perm=(1, 0)) if transA else a
    b = c.transpose(b, perm=(1, 0)) if transB else b
    y = _scaled(c, c.matmul(a, b), alpha)
    if addend is None or beta == 0:
        return c.as_type(y, a.dtype)
    fits = np.broadcast_shapes(y.shape, addend.shape) == y.shape
    c.require(fits, f"cannot broadcast {addend.type} to {y.type}")
    addend = _scaled(c, addend, beta)
    if y.dtype != addend.dtype and a.type.is_integer:
        y, addend = c.as_type(y, np.float64), c.as_type(addend, np.float64)
    return c.as_type(c.add(y, addend), a.dtype)


def _scaled(c: Context, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    is_exact = x.type.is_float or factor.is_integer()
    return c.mul(x if is_exact else c.cast(x, to=np.float64), factor)
