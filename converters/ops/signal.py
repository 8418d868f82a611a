"""Fourier transforms, windows and filter banks."""

from __future__ import annotations

import math

import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.reading.tensors import numpy_dtype
from jaxgraph.ir.graph import Value


@converts("DFT")
def dft(
    c: Context,
    x: Value,
    dft_length: Value | None = None,
    axis: Value | int = -2,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    c.require(x.rank > 1 and x.shape[-1] in (1, 2), f"{x.type} is not a real or complex signal")
    chosen = c.axis(c.scalar(axis), x.rank)
    c.require(chosen < x.rank - 1, "the last axis holds the parts of a number, not a signal")
    if onesided:
        parts, kind = (2, "complex") if inverse else (1, "real")
        c.require(x.shape[-1] == parts, f"this one-sided transform needs a {kind} input")
    whole = 2 * (x.shape[chosen] - 1) if inverse and onesided else x.shape[chosen]
    length = whole if dft_length is None else c.scalar(dft_length)
    c.require(length > 0, f"the length must be positive, not {length}")
    return c.dft(x, axis=chosen, length=length, inverse=bool(inverse), onesided=bool(onesided))


@converts("STFT")
def stft(
    c: Context,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int,
) -> Value:
    if signal.rank == 2:  # PyTorch exports a real signal without its last axis
        signal = c.reshape(signal, shape=(*signal.shape, 1))
    fits = signal.rank == 3 and signal.shape[2] in (1, 2)
    c.require(fits, f"{signal.type} is not a batch of real or complex signals")
    c.require(signal.shape[2] == 1 or not onesided, "a one-sided transform needs a real input")
    samples, step = signal.shape[1], c.scalar(frame_step)
    if window is None:
        length = samples if frame_length is None else c.scalar(frame_length)
    else:
        length = window.type.size if frame_length is None else c.scalar(frame_length)
        c.require(window.shape == (length,), f"the window {window.type} is not {length} long")
    c.require(step > 0 and 0 < length <= samples, f"cannot cut frames of {length} every {step}")

    count = (samples - length) // step + 1
    starts = c.reshape(c.mul(c.iota(size=count, dtype=np.int64), step), shape=(count, 1))
    frames = c.gather(signal, c.add(starts, c.iota(size=length, dtype=np.int64)), axis=1)
    if window is not None:
        frames = c.mul(frames, c.reshape(window, shape=(length, 1)))
    return c.dft(frames, axis=2, length=length, inverse=False, onesided=bool(onesided))


@converts("HannWindow")
def hann_window(c: Context, size: Value, *, periodic: int, output_datatype: int) -> Value:
    return _cosine_window(c, size, periodic, output_datatype, 0.5, -0.5)


@converts("HammingWindow")
def hamming_window(
    c: Context,
    size: Value,
    *,
    periodic: int,
    output_datatype: int,
    alpha: float = 25 / 46,  # these two were fixed before opset 29
    beta: float = 21 / 46,
) -> Value:
    return _cosine_window(c, size, periodic, output_datatype, alpha, -beta)


@converts("BlackmanWindow")
def blackman_window(c: Context, size: Value, *, periodic: int, output_datatype: int) -> Value:
    return _cosine_window(c, size, periodic, output_datatype, 0.42, -0.5, 0.08)


def _cosine_window(
    c: Context, size: Value, periodic: int, element_type: int, mean: float, *amplitudes: float
) -> Value:
    """mean + a1 cos(t) + a2 cos(2t) + ... over one period."""
    count = c.scalar(size)
    c.require(count >= 0, f"the size must not be negative, but is {count}")
    turns = c.div(c.iota(size=count, dtype=np.float64), count if periodic else count - 1)
    y = c.literal(mean, np.float64)
    for harmonic, amplitude in enumerate(amplitudes, 1):
        y = c.add(y, c.mul(c.cos(c.mul(turns, math.tau * harmonic)), amplitude))
    return c.as_type(y, numpy_dtype(element_type))


@converts("MelWeightMatrix")
def mel_weight_matrix(
    c: Context,
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    low: Value,
    high: Value,
    *,
    output_datatype: int,
) -> Value:
    bands, length = c.scalar(num_mel_bins), c.scalar(dft_length)
    c.require(min(bands, length) >= 0, "the number of bands and the length must not be negative")
    scalars = [c.reshaped(each, ()) for each in (sample_rate, low, high)]
    return c.as_type(
        c.mel_filters(*scalars, bands=bands, dft_length=length), numpy_dtype(output_datatype)
    )
