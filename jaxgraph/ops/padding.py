"""Padding. It only ever adds elements: cropping is a `slice`."""

from __future__ import annotations

import numpy as np
from jax import lax

from jaxgraph.ops.elementwise import require_one_type
from jaxgraph.ops.registry import Array, Namespace, portable_op


@portable_op()
def pad(
    xp: Namespace,
    x: Array,
    fill: Array | None = None,
    *,
    pads: tuple[tuple[int, int], ...],
    mode: str,
) -> Array:
    """One (before, after) an axis. The modes are NumPy's constant, edge, reflect and wrap.

    `fill` is a scalar, for the constant mode only, and zero if absent.
    """
    if any(amount < 0 for amounts in pads for amount in amounts):
        raise ValueError("a pad is negative")
    if mode != "constant":
        return xp.pad(x, pads, mode)
    fill = np.zeros((), x.dtype) if fill is None else fill
    require_one_type(x, fill)
    if xp is np:
        return np.pad(x, pads, constant_values=fill)
    return lax.pad(x, fill, [(before, after, 0) for before, after in pads])
