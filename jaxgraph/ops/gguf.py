"""GGUF's block formats. A decoder takes bytes as (blocks, bytes) and gives float32 a block."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph.ops.registry import Array, op

_Decoder = Callable[[Array], Array]

_IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int32
)
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int32)


class Format(NamedTuple):
    elements: int
    bytes: int
    decode: _Decoder


FORMATS: dict[str, Format] = {}


@op()
def decode_gguf(data: Array, *, format: str) -> Array:
    """The elements of consecutive blocks, as (blocks, elements)."""
    elements, size, decode = FORMATS[format]
    if not data.size:
        return jnp.zeros((0, elements), np.float32)
    return decode(data.reshape(-1, size))


def _format(elements: int, size: int) -> Callable[[_Decoder], _Decoder]:
    def register(decode: _Decoder) -> _Decoder:
        FORMATS[decode.__name__.lstrip("_")] = Format(elements, size, decode)
        return decode

    return register


def _half(blocks: Array, at: int) -> Array:
    return lax.bitcast_convert_type(blocks[:, None, at : at + 2], np.float16).astype(np.float32)


def _signed(data: Array) -> Array:
    return lax.bitcast_convert_type(data, np.int8)


def _fields(data: Array, bits: int, run: int = 1) -> Array:
    """Bit fields, as int32. Each `run` of bytes gives all its lowest fields, then the next."""
    runs = data.astype(np.int32).reshape(len(data), -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.int32)[:, None]
    return ((runs >> shifts) & (2**bits - 1)).reshape(len(data), -1)


def _scaled(codes: Array, scales: Array, offsets: Array | None = None) -> Array:
    """`codes * scales + offsets`, where each scale serves an equal share of its block."""
    shares = codes.astype(np.float32).reshape(*scales.shape, -1) * scales[..., None]
    return (shares if offsets is None else shares + offsets[..., None]).reshape(codes.shape)


def _look_up(levels: np.ndarray, codes: Array) -> Array:
    return jnp.take(levels, codes, mode="clip")


@_format(128, 18)
def _q1_0(b: Array) -> Array:
    return _scaled(2 * _fields(b[:, 2:], 1) - 1, _half(b, 0))


@_format(64, 18)
def _q2_0(b: Array) -> Array:
    return _scaled(_fields(b[:, 2:], 2) - 1, _half(b, 0))


@_format(32, 18)
def _q4_0(b: Array) -> Array:
    return _scaled(_fields(b[:, 2:], 4, 16) - 8, _half(b, 0))


@_format(32, 20)
def _q4_1(b: Array) -> Array:
    return _scaled(_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))


@_format(32, 22)
def _q5_0(b: Array) -> Array:
    return _scaled(_fields(b[:, 6:], 4, 16) + 16 * _fields(b[:, 2:6], 1) - 16, _half(b, 0))


@_format(32, 24)
def _q5_1(b: Array) -> Array:
    codes = _fields(b[:, 8:], 4, 16) + 16 * _fields(b[:, 4:8], 1)
    return _scaled(codes, _half(b, 0), _half(b, 2))


@_format(32, 34)
def _q8_0(b: Array) -> Array:
    return _scaled(_signed(b[:, 2:]), _half(b, 0))


@_format(32, 36)
def _q8_1(b: Array) -> Array:
    return _scaled(_signed(b[:, 4:]), _half(b, 0))


@_format(256, 84)
def _q2_k(b: Array) -> Array:
    scales, minima = _scaled(b[:, :16] & 15, _half(b, 80)), _scaled(b[:, :16] >> 4, _half(b, 82))
    return _scaled(_fields(b[:, 16:80], 2, 32), scales, -minima)


@_format(256, 110)
def _q3_k(b: Array) -> Array:
    codes = _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4
    scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
    return _scaled(codes, _scaled(scales, _half(b, 108)))


@_format(256, 144)
def _q4_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))


@_format(256, 176)
def _q5_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32))


def _with_six_bit_scales(b: Array, codes: Array) -> Array:
    def eight(own: Array, nibbles: Array) -> Array:
        # Four values fill the low bits of their own bytes, whose top bits complete four nibbles.
        return jnp.concatenate([own & 63, nibbles + 16 * (own >> 6)], 1)

    scales = _scaled(eight(b[:, 4:8], b[:, 12:16] & 15), _half(b, 0))
    minima = _scaled(eight(b[:, 8:12], b[:, 12:16] >> 4), _half(b, 2))
    return _scaled(codes, scales, -minima)


@_format(256, 210)
def _q6_k(b: Array) -> Array:
    codes = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
    return _scaled(codes, _scaled(_signed(b[:, 192:208]), _half(b, 208)))


@_format(256, 292)
def _q8_k(b: Array) -> Array:
    return _scaled(_signed(b[:, 4:260]), lax.bitcast_convert_type(b[:, None, :4], np.float32))


@_format(32, 18)
def _iq4_nl(b: Array) -> Array:
    return _scaled(_look_up(_IQ4_LEVELS, _fields(b[:, 2:], 4, 16)), _half(b, 0))


@_format(256, 136)
def _iq4_xs(b: Array) -> Array:
    scales = _scaled(_fields(b[:, 4:8], 4) + 16 * _fields(b[:, 2:4], 2) - 32, _half(b, 0))
    return _scaled(_look_up(_IQ4_LEVELS, _fields(b[:, 8:], 4, 16)), scales)


@_format(256, 54)
def _tq1_0(b: Array) -> Array:
    def trits(data: Array, count: int) -> Array:
        # A byte is a base-3 fraction of 256, so multiplying by 3 brings the next digit to the top.
        fractions = data.astype(np.int32)[:, None] * 3 ** np.arange(count, dtype=np.int32)[:, None]
        return ((fractions & 255) * 3 >> 8).reshape(len(data), -1)

    codes = jnp.concatenate([trits(b[:, :32], 5), trits(b[:, 32:48], 5), trits(b[:, 48:52], 4)], 1)
    return _scaled(codes - 1, _half(b, 52))


@_format(256, 66)
def _tq2_0(b: Array) -> Array:
    return _scaled(_fields(b[:, :64], 2, 32) - 1, _half(b, 64))


@_format(32, 17)
def _mxfp4(b: Array) -> Array:
    halved_scales = np.ldexp(1.0, np.arange(256) - 128).astype(np.float32)
    codes = _look_up(_DOUBLED_FLOAT4, _fields(b[:, 1:], 4, 16))
    return _scaled(codes, _look_up(halved_scales, b[:, :1]))


@_format(64, 36)
def _nvfp4(b: Array) -> Array:
    # Scales are float8e4m3 without a sign, and without NaN: the code 127 is 0, and 255 is 480.
    scales = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
    halved_scales = np.array([*scales, 0, *scales, 480], np.float32) / 2
    codes = _look_up(_DOUBLED_FLOAT4, _fields(b[:, 4:], 4, 8))
    return _scaled(codes, _look_up(halved_scales, b[:, :4]))
