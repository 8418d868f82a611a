"""Winograd's 3x3 convolution, after Lavin and Gray, "Fast Algorithms for Convolutional Neural
Networks".

A 2x2 tile of the output is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for the kernel g and the 4x4 patch d of the
input under the tile. Summed over channels, the 16 products are matrix products, and they take 2.25
times fewer multiplications than the convolution.

Along each axis, the first result sums the first three products, which read d₀ to d₂, and the second
sums the last three, which read d₁ to d₃. So a pixel outside a result's window never enters its sum,
as long as the transforms skip their zeros. In a larger tile it would enter, and have to cancel.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.convolution import Pads
from jaxgraph.ops.registry import Array, Namespace, op, portable_op

TILE = 2
_AT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
_BT = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
_G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
# Moved from the input to the kernel, so that four pixels of the lowest float do not overflow.
_HEADROOM = 4


@portable_op()
def winograd_kernel(xp: Namespace, kernel: Array) -> Array:
    """[3, 3, in, out] -> [16, in, out]."""
    both = (np.kron(_G, _G) * _HEADROOM).astype(kernel.dtype)
    return xp.matmul(both, kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


@op(product=True)
def winograd_conv(x: Array, kernel: Array, bias: Array | None = None, *, pads: Pads) -> Array:
    """Channels last, with a stride of 1, and a kernel from `winograd_kernel`."""
    batch, *spatial, channels = x.shape
    sizes = [size + sum(pad) - 2 for size, pad in zip(spatial, pads, strict=True)]
    counts = [-(-size // TILE) for size in sizes]
    whole = [(p[0], p[1] + n * TILE - size) for p, n, size in zip(pads, counts, sizes, strict=True)]

    def transformed(y: Array, axis: int, count: int) -> Array:
        """Bᵀ along one axis, with the new axis in front."""
        reach = (count - 1) * TILE + 1
        taps = [lax.slice_in_dim(y, i, i + reach, TILE, axis) for i in range(TILE + 2)]
        return jnp.stack([_weighted_sum(row, taps) for row in _BT])

    # The barrier keeps XLA from fusing the passes, and so repeating the first for each tap.
    padded = jnp.pad(x * (1 / _HEADROOM), [(0, 0), *whole, (0, 0)])
    columns = lax.optimization_barrier(transformed(padded, 2, counts[1]))
    patches = transformed(columns, 2, counts[0]).reshape(len(kernel), -1, channels)
    products = list(jnp.matmul(patches, kernel))
    tiles = lax.optimization_barrier(
        jnp.stack([_weighted_sum(row, products) for row in np.kron(_AT, _AT)])
    )
    y = tiles.reshape(TILE, TILE, batch, *counts, -1).transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(batch, counts[0] * TILE, counts[1] * TILE, -1)[:, : sizes[0], : sizes[1]]
    return y if bias is None else y + bias


def _weighted_sum(weights: np.ndarray, terms: Sequence[Array]) -> Array:
    pairs = zip(weights.tolist(), terms, strict=True)
    return functools.reduce(operator.add, (term * weight for weight, term in pairs if weight))
