"""Attention as one call of cuDNN's fused kernel."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxgraph.ops.elementwise import widen
from jaxgraph.ops.registry import Array, op

# In float32, a bias of this size rounds away any score below 32.
_ABSORBING = 2.0**29
# This far below the row's top a key has no weight, and the kernel's exponents are still accurate.
_FLOOR = -(2.0**24)


@op()
def cudnn_attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    *,
    scale: float,
    zero_masked_rows: bool,
) -> Array:
    """`attention` without a softcap, for half operands.

    The kernel takes its bias in half precision too, where the usual masks would overflow. It gets
    each row's distances from that row's largest entry, which give the same softmax.
    """
    masked = None
    if bias is not None:
        bias = widen(bias).reshape((1,) * (4 - bias.ndim) + bias.shape)
        top = bias.max(-1, keepdims=True)
        # A row that a finite mask covers whole is uniform in the model: its scores are lost.
        q = jnp.where(abs(top) >= _ABSORBING, 0, q)
        bias = jnp.maximum(bias - top, max(_FLOOR, float(jnp.finfo(q.dtype).min)))
        if zero_masked_rows:  # otherwise such a row is NaN by now, as it should be
            masked = jnp.isneginf(top)
            bias = jnp.where(masked, 0, bias)
            if masked.shape[1:3] == (1, 1):  # this fuses into what computes v, and saves a kernel
                v, masked = jnp.where(masked, 0, v), None
        bias = jnp.broadcast_to(bias.astype(q.dtype), (*bias.shape[:2], q.shape[2], k.shape[2]))
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    y = jax.nn.dot_product_attention(q, k, v, bias, scale=scale, implementation="cudnn")
    y = y.swapaxes(1, 2)
    return y if masked is None else jnp.where(masked, 0, y)
