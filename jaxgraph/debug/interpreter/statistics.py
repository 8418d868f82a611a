"""A tensor's range and mean, computed where the tensor lies. Only six numbers reach the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ir.types import is_float
from jaxgraph.ops.registry import Array, onnx_semantics


@dataclass(frozen=True, slots=True)
class Statistics:
    """`min`, `max` and `mean` are over the finite elements, and None if there are none."""

    dtype: np.dtype
    shape: tuple[int, ...]
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nans: int = 0
    infs: int = 0
    negative_infs: int = 0


def measure(data: Any) -> Statistics | None:
    """None for what is not a tensor. A complex tensor is measured by its magnitudes."""
    if not hasattr(data, "dtype"):
        return None
    if data.dtype == np.object_ or not data.size:
        return Statistics(data.dtype, data.shape)
    with onnx_semantics():
        figures = jax.block_until_ready(_reduce(data))
    low, high, mean, nans, above, below = (np.asarray(figure).item() for figure in figures)
    finite = data.size - nans - above - below
    low, high, mean = (low, high, mean * (data.size / finite)) if finite else (None, None, None)
    return Statistics(data.dtype, data.shape, low, high, mean, nans, above + below, below)


@jax.jit
def _reduce(x: Array) -> Any:
    """In one pass, without a temporary of the tensor's size."""
    x = (abs(x) if x.dtype.kind == "c" else x).reshape(-1)
    lowest: Any
    highest: Any
    if is_float(x.dtype):
        x, lowest, highest = x.astype(np.float64), -np.inf, np.inf
    else:
        x = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
        lowest, highest = jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max
    lowest, highest = (np.array(each, x.dtype) for each in (lowest, highest))
    finite = jnp.isfinite(x)
    counted = (jnp.isnan(x), ~finite & (x > 0), ~finite & (x < 0))
    operands = (
        jnp.where(finite, x, highest),
        jnp.where(finite, x, lowest),
        jnp.where(finite, x, 0).astype(np.float64) / x.size,
        *(each.astype(np.int64) for each in counted),
    )

    def combine(a: Any, b: Any) -> Any:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1]), *map(lax.add, a[2:], b[2:])

    return lax.reduce(operands, (highest, lowest, np.float64(0), *[np.int64(0)] * 3), combine, [0])
