"""What calibration keeps of a tensor. Its size does not depend on the number of samples."""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

_ROWS_KEPT, _ROWS_FROM_EACH = 256, 64
_ELEMENTS_FROM_EACH = 1 << 16
_LARGEST_TRACE = 1e30  # which leaves room for smoothing
# A bin is the upper bits of a float32, so the histogram needs no range beforehand.
_BIN_SHIFT = 17
_BIN_MIDDLES = (np.arange(1 << 32 - _BIN_SHIFT, dtype=np.uint32) * 2 + 1 << _BIN_SHIFT - 1).view(
    np.float32
)
_SHARES_TRIED = np.geomspace(1, 0.2, 48)  # of a range
# A large activation matters more than its square says, and unseen data has larger ones.
_CLIPPING_PENALTY = 4.0


class Channels:
    """Of a matrix product's input, by its last axis."""

    def __init__(self, width: int, wants_hessian: bool) -> None:
        self.peaks = jnp.zeros(width, np.float32)
        self.hessian = jnp.zeros((width, width), np.float32) if wants_hessian else None  # XᵀX
        self.rows = np.empty((0, width), np.float32)  # a few of the latest, to measure errors on

    def add(self, x: np.ndarray) -> None:
        rows = x.reshape(-1, x.shape[-1]).astype(np.float32, copy=False)
        # Rows of zeros change nothing, and a power of two keeps the compilations few.
        padded = np.zeros((1 << (len(rows) - 1).bit_length(), rows.shape[1]), np.float32)
        padded[: len(rows)] = rows
        self.peaks, self.hessian = _accumulated(self.peaks, self.hessian, padded)
        chosen = rows[:: -(-len(rows) // _ROWS_FROM_EACH)]
        self.rows = np.concatenate([self.rows, chosen])[-_ROWS_KEPT:].copy()
        self.peaks.block_until_ready()  # or samples would pile up in the queue

    @property
    def has_usable_hessian(self) -> bool:
        """Not if the input was dead, or so large that its squares overflowed."""
        return self.hessian is not None and 0 < float(jnp.trace(self.hessian)) < _LARGEST_TRACE


@functools.partial(jax.jit, donate_argnums=1)
def _accumulated(
    peaks: jax.Array, hessian: jax.Array | None, rows: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    peaks = jnp.maximum(peaks, jnp.abs(rows).max(0))
    return peaks, None if hessian is None else hessian + jnp.dot(rows.T, rows, precision="highest")


class Distribution:
    """Of a tensor that gets one scale for all of its elements."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._counts = np.zeros(len(_BIN_MIDDLES), np.float32)
        self._totals: np.ndarray | float = 0.0
        self._samples = 0

    def add(self, x: np.ndarray) -> None:
        flat = x.reshape(-1).astype(np.float32, copy=False)
        self.low, self.high = min(self.low, float(flat.min())), max(self.high, float(flat.max()))
        # A random choice, since a stride could meet only some channels or columns.
        if flat.size > _ELEMENTS_FROM_EACH:
            flat = flat[
                np.random.default_rng(self._samples).integers(flat.size, size=_ELEMENTS_FROM_EACH)
            ]
        flat = flat[flat != 0]  # which every scale holds exactly
        self._counts += np.bincount(flat.view(np.uint32) >> _BIN_SHIFT, minlength=len(self._counts))
        if x.ndim > 2:
            self._totals = self._totals + x.mean((0, *range(2, x.ndim)), np.float32)
        self._samples += 1

    @property
    def channel_means(self) -> np.ndarray | float:
        return self._totals / max(self._samples, 1)

    def uint8_grid(self) -> tuple[np.float32, np.uint8, float]:
        """The scale and the zero point with the least squared error, and that as a relative one."""
        if self.low == self.high:
            return np.float32(1), np.uint8(0), 0.0
        (used,) = self._counts.nonzero()
        values, counts = _BIN_MIDDLES[used].astype(np.float64), self._counts[used]
        shares = _SHARES_TRIED[:, None]
        clipped = values - np.clip(values, self.low * shares, self.high * shares)
        steps = (self.high - self.low) * _SHARES_TRIED / 255
        errors = _CLIPPING_PENALTY * np.square(clipped) @ counts + steps**2 / 12 * counts.sum()
        best = int(errors.argmin())
        scale = np.float32(max(float(steps[best]), float(np.finfo(np.float32).smallest_normal)))
        zero = np.uint8(round(-self.low / (self.high - self.low) * 255))
        return scale, zero, math.sqrt(errors[best] / (np.square(values) @ counts or 1))
