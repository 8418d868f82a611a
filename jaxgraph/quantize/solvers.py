"""From a float matrix, with a row for each channel, to its codes and scales. All run in JAX.

`dtype` is the type in which the scales will be stored.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxgraph.ops import loops

BLOCK = 32  # int4 elements that share a scale and a zero point
FLOAT8 = np.dtype(jnp.float8_e4m3fn)
LARGEST_FLOAT8 = 448.0

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)  # of a block's range
_DAMPING = 0.01  # of the Hessian's mean diagonal
_PANEL = 64  # columns that GPTQ rounds between two large updates
_TINY = 1e-30


@functools.partial(jax.jit, static_argnames=("dtype", "spares_pairs"))
def int8(
    matrix: Array, dtype: np.dtype, least_scale: Array | float, spares_pairs: bool
) -> tuple[Array, Array]:
    """`spares_pairs` keeps the sum of two neighbouring codes within 128.

    A CPU without VNNI adds their products with two bytes in 16 bits, and would saturate.
    """
    scales = jnp.abs(matrix).max(1) / 127
    if spares_pairs:
        pairs = _padded(matrix, 2).reshape(len(matrix), -1, 2)
        scales = jnp.maximum(scales, jnp.abs(pairs.sum(2)).max(1) / 127)
    scales = _storable(jnp.maximum(scales, least_scale), dtype)
    return jnp.rint(matrix / scales[:, None]).astype(np.int8), scales


@functools.partial(jax.jit, static_argnames="dtype")
def float8(matrix: Array, dtype: np.dtype) -> tuple[Array, Array]:
    scales = _storable(jnp.abs(matrix).max(1) / LARGEST_FLOAT8, dtype)
    steps = jnp.clip(matrix / scales[:, None], -LARGEST_FLOAT8, LARGEST_FLOAT8)
    return steps.astype(FLOAT8), scales


@functools.partial(jax.jit, static_argnames="dtype")
def int4(matrix: Array, dtype: np.dtype, hessian: Array | None) -> tuple[Array, Array, Array]:
    """Unsigned codes, and a scale and a zero point for each block. With a Hessian, by GPTQ."""
    depth = matrix.shape[1]
    importance = jnp.ones(depth) if hessian is None else _damped(hessian).diagonal()
    scales, zeros = _grids(matrix, dtype, importance)
    wide = [jnp.repeat(each, BLOCK, 1)[:, :depth] for each in (scales, zeros)]
    codes = _nearest(matrix, *wide) if hessian is None else _gptq(matrix, _damped(hessian), *wide)
    return codes.astype(np.uint8), scales, zeros.astype(np.uint8)


def _grids(matrix: Array, dtype: np.dtype, importance: Array) -> tuple[Array, Array]:
    """For each block, the range at which rounding to nearest has the least weighted error."""
    blocks = _padded(matrix, BLOCK).reshape(len(matrix), -1, BLOCK)
    weights = _padded(importance[None], BLOCK).reshape(-1, BLOCK)
    low, high = blocks.min(2, initial=0, keepdims=True), blocks.max(2, initial=0, keepdims=True)

    def tried(shrink: Array) -> tuple[Array, Array, Array]:
        scale = _storable((high - low) * shrink / 15, dtype)
        zero = jnp.clip(jnp.rint(7.5 - (high + low) / 2 / scale), 0, 15)
        error = jnp.square((_nearest(blocks, scale, zero) - zero) * scale - blocks) * weights
        return error.sum(2), scale[..., 0], zero[..., 0]

    errors, scales, zeros = loops.map(tried, jnp.array(_SHRINKS, np.float32))
    best = errors.argmin(0)[None]
    return jnp.take_along_axis(scales, best, 0)[0], jnp.take_along_axis(zeros, best, 0)[0]


def _gptq(matrix: Array, hessian: Array, scales: Array, zeros: Array) -> Array:
    """Rounds one column at a time, the most active first, and has the later ones make up for it."""
    depth = matrix.shape[1]
    order = jnp.argsort(-hessian.diagonal())
    # The upper Cholesky factor of the inverse is the inverse of the reversed matrix's lower one.
    lower = jnp.linalg.cholesky(hessian[order[::-1]][:, order[::-1]])
    upper = solve_triangular(lower, jnp.eye(depth, dtype=np.float32), lower=True)[::-1, ::-1]
    spread = upper / upper.diagonal()[:, None]  # row i: how much of its error each column takes
    spread = _padded(_padded(spread, _PANEL).T, _PANEL).T
    columns, scales, zeros = (_padded(x[:, order], _PANEL).T for x in (matrix, scales, zeros))
    scales = _nonzero(scales)

    def round_panel(columns: Array, start: Array) -> tuple[Array, Array]:
        own, scale, zero, shares = (
            jax.lax.dynamic_slice_in_dim(x, start, _PANEL) for x in (columns, scales, zeros, spread)
        )
        within = jax.lax.dynamic_slice_in_dim(shares, start, _PANEL, 1)

        def round_column(own: Array, i: Array) -> tuple[Array, tuple[Array, Array]]:
            codes = _nearest(own[i], scale[i], zero[i])
            error = own[i] - (codes - zero[i]) * scale[i]
            return own - within[i][:, None] * error, (codes, error)

        _, (codes, errors) = loops.scan(round_column, own, jnp.arange(_PANEL))
        return columns - jnp.dot(shares.T, errors, precision="highest"), codes

    _, codes = loops.scan(round_panel, columns, jnp.arange(0, len(columns), _PANEL))
    return codes.reshape(len(columns), -1)[:depth][jnp.argsort(order)].T


def smoothing(activation_peaks: Array, matrices: list[np.ndarray]) -> np.ndarray:
    """What to divide each channel of the activations by, and multiply the weights' column by.

    It leaves both with the same peak, which takes the activations' outliers in.
    """
    weight_peaks = np.max([np.abs(each).max(0) for each in matrices], 0).astype(np.float32)
    peaks = [
        np.maximum(x, max(1e-3 * x.max(), _TINY))
        for x in (np.asarray(activation_peaks), weight_peaks)
    ]
    factors = np.sqrt(peaks[0]) / np.sqrt(peaks[1])
    return factors / np.median(factors)


def _damped(hessian: Array) -> Array:
    mean = _nonzero(hessian.diagonal().mean())
    return hessian / mean + _DAMPING * jnp.eye(len(hessian), dtype=np.float32)


def _nearest(x: Array, scale: Array, zero: Array) -> Array:
    return jnp.clip(jnp.rint(x / scale) + zero, 0, 15)


def _storable(scales: Array, dtype: np.dtype) -> Array:
    """Rounded up to the type that holds them, so that the codes are made for the stored scales."""
    scales = _nonzero(scales)
    if dtype == np.float32:
        return scales
    info = jnp.finfo(dtype)
    exponent = jnp.maximum(jnp.frexp(scales)[1] - 1, info.minexp) - info.nmant
    return jnp.ldexp(jnp.ceil(jnp.ldexp(scales, -exponent)), exponent)


def _nonzero(scales: Array) -> Array:
    return jnp.where(scales > _TINY, scales, 1)


def _padded(matrix: Array, multiple: int) -> Array:
    return jnp.pad(matrix, ((0, 0), (0, -matrix.shape[1] % multiple)))
