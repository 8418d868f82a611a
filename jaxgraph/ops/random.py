"""Random draws. The lowering hands each node a key of its own."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.ops.axes import Axes, makes
from jaxgraph.ops.elementwise import widen
from jaxgraph.ops.registry import Array, op


@op(axes=makes, random=True)
def random_uniform(*, shape: tuple[int, ...], dtype: np.dtype, key: Array) -> Array:
    """In [0, 1)."""
    return jax.random.uniform(key, shape, dtype)


@op(axes=makes, random=True)
def random_normal(*, shape: tuple[int, ...], dtype: np.dtype, key: Array) -> Array:
    # Drawn in 16 bits, the distribution would have no tails.
    wide = np.float32 if dtype.itemsize < 4 else dtype
    return jax.random.normal(key, shape, wide).astype(dtype)


@op(axes=lambda *_, **attrs: Axes(["b"], ["b"]), random=True)
def random_categorical(logits: Array, *, samples: int, dtype: np.dtype, key: Array) -> Array:
    """For each row, `samples` classes, with replacement."""
    # Inverting the distribution takes one random number a sample; Gumbel noise, one a class too.
    cumulative = jnp.cumsum(jax.nn.softmax(widen(logits)), 1)
    shares = 1 - jax.random.uniform(key, (len(logits), samples), cumulative.dtype)
    with jax.disable_jit(False):  # the search is a loop
        return jax.vmap(jnp.searchsorted)(cumulative, shares * cumulative[:, -1:]).astype(dtype)
