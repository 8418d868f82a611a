"""Matrix products and determinants.

Half operands accumulate in float32. With `float32_result` the sum is not rounded to their type.
With `full_precision` a GPU does not round float32 operands to TF32.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ir.types import is_float
from jaxgraph.ops.axes import Axes, Shape, aligned, zero
from jaxgraph.ops.elementwise import require_one_type, widen
from jaxgraph.ops.indexing import saturated
from jaxgraph.ops.registry import WIDE_VECTORS, Array, op

_MOST_UNPADDED_ROWS = 4


def _matmul_axes(a: Shape, b: Shape, **_: Any) -> Axes:
    (left, right), (batch,), *_rest = aligned(a[:-2], b[:-2])
    m, n = "m" * (len(a) > 1), "n" * (len(b) > 1)
    return Axes([[*left, *m, "k"], [*right, "k", *n]], [[*batch, *m, *n]], {"k": zero})


@op(axes=_matmul_axes, product=True, factors=slice(2))
def matmul(
    a: Array, b: Array, *, float32_result: bool = False, full_precision: bool = False
) -> Array:
    require_one_type(a, b)
    result = np.float32 if float32_result else None
    return jnp.matmul(a, b, precision=_precision(full_precision), preferred_element_type=result)


def _precision(is_full: bool) -> lax.Precision | None:
    return lax.Precision.HIGHEST if is_full else None


@op(product=True)
def streamed_matmul(x: Array, weight: Array, *, vector: int, few_rows: int = 64) -> Array:
    """`x @ weight.T`, for a large weight on the CPU. Few rows are padded to whole vectors."""
    require_one_type(x, weight)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if len(rows) > few_rows:
        y = jnp.einsum("mk,nk->mn", rows, weight)
    else:
        # XLA's dot packs its right operand on every call, so the small one goes there. The barrier
        # keeps XLA from turning the product back.
        spare = -len(rows) % vector if len(rows) > _MOST_UNPADDED_ROWS else 0
        whole = jnp.pad(rows, ((0, spare), (0, 0))) if spare else rows
        y = lax.optimization_barrier(jnp.einsum("nk,mk->nm", weight, whole)).T[: len(rows)]
    return y.reshape(*x.shape[:-1], len(weight))


@op(product=True)
def row_matmul(x: Array, weight: Array, *, axis: int) -> Array:
    """One row times a matrix whose `axis` is summed, as one reduction. The result is float32.

    Without the barrier XLA moves a slice of the result before the sum: a kernel for each part.
    """
    row = jnp.expand_dims(widen(x).reshape(-1), 1 - axis)
    return lax.optimization_barrier((widen(weight) * row).sum(axis)).reshape(*x.shape[:-1], -1)


# The wide vectors are for the quantization around it.
@op(axes=_matmul_axes, cpu_options=WIDE_VECTORS)
def integer_matmul(a: Array, b: Array) -> Array:
    if not a.dtype == b.dtype == np.int8:
        raise TypeError("the operands must be 8-bit integers")
    return jnp.matmul(a, b, preferred_element_type=np.int32)


@op(product=True)
def float8_matmul(x: Array, weight: Array) -> Array:
    """`x @ weight.T` in float32. cuBLAS has float8 products only for that layout."""
    return lax.dot_general(x, weight, (([x.ndim - 1], [1]), ([], [])), None, np.float32)


@op()
def transposed_integer_matmul(x: Array, weight: Array) -> Array:
    """`integer_matmul(x, weight.T)`."""
    return lax.dot_general(x, weight, (([x.ndim - 1], [1]), ([], [])), None, np.int32)


@op(axes=lambda *_, **attrs: Axes(["m", "", "m"], ["m"]), product=True, factors=slice(2))
def grouped_matmul(
    x: Array, weights: Array, groups: Array, *, float32_result: bool = False
) -> Array:
    """`y[m, s] = x[m] @ weights[groups[m, s]]`."""
    require_one_type(x, weights)
    dot = functools.partial(einsum, float32_result=float32_result)
    groups = saturated(groups, len(weights))
    if groups.size <= len(weights):  # as in decoding: read only the chosen matrices
        return dot(x, jnp.take(weights, groups, 0), equation="mk,mskn->msn")
    # One product with every group costs less than a copy of a matrix for each choice.
    return jnp.take_along_axis(dot(x, weights, equation="mk,gkn->mgn"), groups[..., None], 1)


def _einsum_axes(*shapes: Shape, equation: str, **_: Any) -> Axes:
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))

    def labels(term: str, rank: int) -> list[Any]:
        head, _, tail = term.partition("...")
        return [*head, *range(len(head + tail) - rank, 0), *tail]

    operands = [labels(term, len(shape)) for term, shape in zip(terms, shapes, strict=True)]
    used = {label for each in operands for label in each}
    unnamed = sum(isinstance(label, int) for label in used) if "..." in right else 0
    result = labels(right, len(right.replace("...", "")) + unnamed)
    return Axes(operands, [result], dict.fromkeys(used - set(result), zero))


@op(axes=_einsum_axes, product=True, factors=slice(None))
def einsum(
    *operands: Array, equation: str, float32_result: bool = False, full_precision: bool = False
) -> Array:
    require_one_type(*operands)
    dtype = operands[0].dtype
    accumulator = np.float32 if is_float(dtype) and dtype.itemsize < 4 else dtype
    y = jnp.einsum(
        equation,
        *operands,
        precision=_precision(full_precision),
        preferred_element_type=accumulator,
    )
    return y if float32_result else y.astype(dtype)


@op(axes=lambda x: Axes([range(len(x) - 2)], [range(len(x) - 2)]))
def det(x: Array) -> Array:
    return jnp.linalg.det(widen(x)).astype(x.dtype)
