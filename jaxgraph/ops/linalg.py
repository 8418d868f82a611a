"""Matrix products and determinants."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.types import is_float
from jaxgraph.ops.elementwise import require_one_type, widen
from jaxgraph.ops.registry import Array, op


@op()
def matmul(a: Array, b: Array) -> Array:
    require_one_type(a, b)
    return jnp.matmul(a, b)


@op()
def grouped_matmul(x: Array, weights: Array, groups: Array) -> Array:
    """`y[m, s] = x[m] @ weights[groups[m, s]]`."""
    require_one_type(x, weights)
    if groups.size <= len(weights):  # as in decoding: read only the chosen matrices
        return jnp.einsum("mk,mskn->msn", x, jnp.take(weights, groups, 0))
    # One product with every group costs less than a copy of a matrix for each choice.
    return jnp.take_along_axis(jnp.einsum("mk,gkn->mgn", x, weights), groups[..., None], 1)


@op()
def einsum(*operands: Array, equation: str) -> Array:
    require_one_type(*operands)
    dtype = operands[0].dtype
    accumulator = np.float32 if is_float(dtype) and dtype.itemsize < 4 else dtype
    return jnp.einsum(equation, *operands, preferred_element_type=accumulator).astype(dtype)


@op()
def det(x: Array) -> Array:
    return jnp.linalg.det(widen(x)).astype(x.dtype)
