"""Fourier transforms and filter banks. A last axis holds the real, or real and imaginary, parts."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.axes import Axes, Shape
from jaxgraph.ops.elementwise import div, widen
from jaxgraph.ops.registry import Array, Namespace, op, portable_op

_LONGEST_DIRECT = 32


def _dft_axes(x: Shape, *, axis: int, **_: Any) -> Axes:
    labels = [None if i == axis else i for i in range(len(x) - 1)]
    return Axes([labels], [labels])


@op(axes=_dft_axes, product=True)
def dft(x: Array, *, axis: int, length: int, inverse: bool, onesided: bool) -> Array:
    """Of `length` samples. `onesided` is from or to a real signal, with half of the spectrum."""
    wide = widen(x)
    if onesided and not inverse and x.shape[axis] == length <= _LONGEST_DIRECT:
        return _direct(wide[..., 0], axis).astype(x.dtype)
    signal = lax.complex(wide[..., 0], wide[..., 1]) if x.shape[-1] == 2 else wide[..., 0]
    if inverse and onesided:
        return jnp.fft.irfft(signal, length, axis)[..., None].astype(x.dtype)
    if inverse:
        y = jnp.fft.ifft(signal, length, axis)
    elif x.shape[-1] == 2:
        y = jnp.fft.fft(signal, length, axis)
    else:
        y = jnp.fft.rfft(signal, length, axis)
        if not onesided:  # mirrored, which halves the work and keeps the symmetry exact
            inner = lax.slice_in_dim(y, 1, (length + 1) // 2, axis=axis)
            y = jnp.concatenate([y, jnp.flip(inner, axis).conj()], axis)
    return jnp.stack([y.real, y.imag], -1).astype(x.dtype)


def _direct(signal: Array, axis: int) -> Array:
    """Half the spectrum of short frames, by the definition.

    An FFT's butterflies cancel to exactly 0 on a constant frame. Vocoders that take the phase as
    atan(imag / real) rely on the rounding noise that other runtimes leave there, or give NaN.
    """
    length = signal.shape[axis]
    angles = np.outer(np.arange(length), np.arange(length // 2 + 1)) * (-2 * np.pi / length)
    basis = np.stack([np.cos(angles), np.sin(angles)], -1).astype(signal.dtype)
    spectrum = jnp.tensordot(signal, basis, (axis, 0), precision="highest")
    return jnp.moveaxis(spectrum, -2, axis)


@portable_op()
def mel_filters(
    xp: Namespace, sample_rate: Array, low: Array, high: Array, *, bands: int, dft_length: int
) -> Array:
    """A (frequency bin, band) matrix of triangles, evenly spaced on the mel scale, in float64."""
    # The mel scale's constant factor cancels on the way back to hertz.
    first, last = (xp.log1p(div(xp, hertz.astype(np.float64), 700)) for hertz in (low, high))
    hertz = 700 * xp.expm1(first + div(xp, xp.arange(bands + 2) * (last - first), bands + 2))
    edges = xp.floor(div(xp, (dft_length + 1) * hertz, sample_rate.astype(np.float64)))
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = xp.arange(dft_length // 2 + 1)[:, None]
    slope = xp.maximum(xp.where(bins < peak, peak - left, right - peak), 1)
    return div(xp, xp.maximum(slope - abs(bins - peak), 0), slope)
