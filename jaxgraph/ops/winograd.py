"""Winograd's 3x3 convolution, after Lavin and Gray, "Fast Algorithms for Convolutional Neural
Networks".

An m x m tile of the output is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for the kernel g and the (m + 2)² patch d
of the input under the tile. Summed over channels, the (m + 2)² products are matrix products,
and they take 2.25 (m = 2) or 4 (m = 4) times fewer multiplications than the convolution.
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

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}  # of interpolation, besides infinity


@functools.cache
def _transforms(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Aᵀ, G and Bᵀ by Toom-Cook: evaluation at the points, and Lagrange's interpolation."""
    points = np.array(_POINTS[tile], np.float64)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # The denominators go into G, which is applied once, so that Bᵀ has only small integers.
    numerators = [np.poly(np.delete(points, i)) for i in range(len(points))]
    denominators = [*map(np.polyval, numerators, points), 1]
    rows = [*(np.append(each[::-1], 0) for each in numerators), np.poly(points)[::-1]]
    return evaluation(tile).T, evaluation(3) / np.array(denominators)[:, None], np.array(rows)


@portable_op()
def winograd_kernel(xp: Namespace, kernel: Array, *, tile: int) -> Array:
    """[3, 3, in, out] -> [(tile + 2)², in, out]."""
    g = _transforms(tile)[1]
    both = np.kron(g, g).astype(kernel.dtype)
    return xp.matmul(both, kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


@op(product=True)
def winograd_conv(
    x: Array, kernel: Array, bias: Array | None = None, *, tile: int, pads: Pads
) -> Array:
    """Channels last, with a stride of 1, and a kernel from `winograd_kernel`."""
    a, _, b = _transforms(tile)
    batch, *spatial, channels = x.shape
    sizes = [size + sum(pad) - 2 for size, pad in zip(spatial, pads, strict=True)]
    counts = [-(-size // tile) for size in sizes]
    whole = [(p[0], p[1] + n * tile - size) for p, n, size in zip(pads, counts, sizes, strict=True)]

    def transformed(y: Array, axis: int, count: int) -> Array:
        """Bᵀ along one axis, with the new axis in front."""
        reach = (count - 1) * tile + 1
        taps = [lax.slice_in_dim(y, i, i + reach, tile, axis) for i in range(tile + 2)]
        return jnp.stack([_weighted_sum(row, taps) for row in b])

    # The barrier keeps XLA from fusing the passes, and so repeating the first for each tap.
    columns = lax.optimization_barrier(
        transformed(jnp.pad(x, [(0, 0), *whole, (0, 0)]), 2, counts[1])
    )
    patches = transformed(columns, 2, counts[0]).reshape(len(kernel), -1, channels)
    products = jnp.matmul(patches, kernel).reshape(len(kernel), -1)
    tiles = jnp.matmul(np.kron(a, a).astype(x.dtype), products)
    y = tiles.reshape(tile, tile, batch, *counts, -1).transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(batch, counts[0] * tile, counts[1] * tile, -1)[:, : sizes[0], : sizes[1]]
    return y if bias is None else y + bias


def _weighted_sum(weights: np.ndarray, terms: Sequence[Array]) -> Array:
    pairs = zip(weights.tolist(), terms, strict=True)
    return functools.reduce(operator.add, (term * weight for weight, term in pairs if weight))
