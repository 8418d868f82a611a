"""Matrix products."""

from __future__ import annotations

import jax.numpy as jnp

from jaxgraph.ops.elementwise import require_one_type
from jaxgraph.ops.registry import Array, op


@op()
def matmul(a: Array, b: Array) -> Array:
    require_one_type(a, b)
    return jnp.matmul(a, b)
