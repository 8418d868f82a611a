"""ONNX Runtime's activations, and its matrix products with their neighbours fused in."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.ops.activation import fused_activation
from jaxgraph.converters.ops.linalg import gemm
from jaxgraph.ir.graph import Value


@converts("Gelu", domain="com.microsoft")
def gelu(c: Context, x: Value) -> Value:
    return c.gelu(x, approximate=False)


@converts("BiasGelu", domain="com.microsoft")
def bias_gelu(c: Context, x: Value, bias: Value) -> Value:
    return c.gelu(_biased(c, x, bias), approximate=False)


@converts("FastGelu", domain="com.microsoft")
def fast_gelu(c: Context, x: Value, bias: Value | None = None) -> Value:
    return c.gelu(x if bias is None else _biased(c, x, bias), approximate=True)


@converts("QuickGelu", domain="com.microsoft")
def quick_gelu(c: Context, x: Value, *, alpha: float = 1.702) -> Value:
    return c.mul(x, c.sigmoid(x if alpha == 1 else c.mul(x, alpha)))


def _biased(c: Context, x: Value, bias: Value) -> Value:
    c.require(bias.shape == x.shape[-1:], f"the bias {bias.type} does not fit {x.type}")
    return c.add(x, bias)


@converts("FusedMatMul", domain="com.microsoft")
def fused_matmul(
    c: Context,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    if transBatchA or transBatchB:
        c.require(a.rank == b.rank >= 3, f"{a.type} and {b.type} need the same batch axes")
    a, b = _transposed(c, a, transA, transBatchA), _transposed(c, b, transB, transBatchB)
    if alpha == 1:
        return c.matmul(a, b)
    # Attention scores can overflow float16 before they are scaled.
    return c.matmul(c.mul(a, alpha), b) if a.dtype == np.float16 else c.mul(c.matmul(a, b), alpha)


def _transposed(c: Context, x: Value, matrix: int, batch: int) -> Value:
    """`batch`: the rows come before the batch axes. `matrix`: rows and columns are swapped."""
    if x.rank < 2 or not (matrix or batch):
        return x
    *leading, rows, columns = [*range(1, x.rank - 1), 0, x.rank - 1] if batch else range(x.rank)
    return c.transpose(x, perm=[*leading, *((columns, rows) if matrix else (rows, columns))])


@converts("FusedGemm", domain="com.microsoft")
def fused_gemm(
    c: Context,
    a: Value,
    b: Value,
    addend: Value | None = None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = gemm(c, a, b, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return fused_activation(c, y, activation, [activation_alpha, second])
