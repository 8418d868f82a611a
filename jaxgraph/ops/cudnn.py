"""Attention as one call of cuDNN's fused kernel."""

from __future__ import annotations

import jax

from jaxgraph.ops.registry import Array, op


@op()
def cudnn_attention(
    q: Array, k: Array, v: Array, bias: Array | None = None, *, scale: float
) -> Array:
    """`attention` for half operands. `bias` has their type, four axes, and a row for each query."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    y = jax.nn.dot_product_attention(q, k, v, bias, scale=scale, implementation="cudnn")
    return y.swapaxes(1, 2)
