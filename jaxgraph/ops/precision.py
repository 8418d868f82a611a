"""The casts that half precision adds. Unlike a `cast`, which the model asked for, they may move."""

from __future__ import annotations

import numpy as np

from jaxgraph.ops.registry import Array, Namespace, portable_op


@portable_op(elementwise=True)
def to_half(xp: Namespace, x: Array, *, to: np.dtype) -> Array:
    return x.astype(to)


@portable_op(elementwise=True)
def from_half(xp: Namespace, x: Array) -> Array:
    return x.astype(np.float32)
