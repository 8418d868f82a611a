"""Codes packed into words, and weights packed into GGUF blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context, NeedsHost
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.reading.tensors import numpy_dtype
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import invert, is_float
from jaxgraph.ops.gguf import FORMATS
from jaxgraph.ops.packing import packed_length

_WORDS = (np.uint8, np.uint32)
_CODEBOOK_FORMATS = ("iq1_m", "iq1_s", "iq2_s", "iq2_xs", "iq2_xxs", "iq3_s", "iq3_xxs")


@converts("Pack")
def pack(
    c: Context,
    x: Value,
    *,
    axis: int,
    output_type: int,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Value:
    radix, group = _radix_and_group(c, bits, radix, group_size)
    word = numpy_dtype(output_type)
    c.require(x.dtype == np.uint8 and word in _WORDS, f"cannot pack {x.type} into {word}")
    return _along(c, x, axis, lambda codes: c.pack(codes, radix=radix, group=group, word=word))


@converts("Unpack")
def unpack(
    c: Context,
    x: Value,
    count: Value,
    *,
    axis: int,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Value:
    radix, group = _radix_and_group(c, bits, radix, group_size)
    length, words = c.scalar(count), x.shape[c.axis(axis, x.rank)]
    fits = x.dtype in _WORDS and length >= 0
    fits = fits and words == packed_length(length, radix, group, x.dtype)
    c.require(fits, f"{x.type} does not hold {length} codes along the axis {axis}")
    return _along(c, x, axis, lambda rows: c.unpack(rows, radix=radix, group=group, count=length))


def _radix_and_group(
    c: Context, bits: int | None, radix: int | None, group: int | None
) -> tuple[int, int]:
    if bits is not None:
        c.require(radix is None and group is None, "bits excludes radix and group_size")
        c.require(1 <= bits <= 8, f"bits={bits} is not between 1 and 8")
        return 2**bits, 1
    c.require(None not in (radix, group), "needs bits, or both radix and group_size")
    assert radix is not None and group is not None
    fits = 2 <= radix <= 256 and 1 <= group < 63 and radix**group < 2**63
    c.require(fits, f"radix={radix} with group_size={group} is out of range")
    return radix, group


def _along(c: Context, x: Value, axis: int, on_last_axis: Callable[[Value], Value]) -> Value:
    axis = c.axis(axis, x.rank)
    if axis == x.rank - 1:
        return on_last_axis(x)
    perm = (*range(axis), *range(axis + 1, x.rank), axis)
    return c.transpose(on_last_axis(c.transpose(x, perm=perm)), perm=invert(perm))


@converts("DequantizePacked")
def dequantize_packed(
    c: Context, x: Value, *, format: str, shape: Sequence[int], output_dtype: int
) -> Value:
    name = format.removeprefix("gguf:") if format.startswith("gguf:") else ""
    if name in _CODEBOOK_FORMATS:
        raise NeedsHost(f"only onnx.reference has the codebook of {format}")
    c.require(name in FORMATS, f"format={format!r} is not supported")
    elements, size, _ = FORMATS[name]
    is_whole = len(shape) > 0 and min(shape) >= 0 and shape[-1] % elements == 0
    c.require(is_whole, f"the rows of {list(shape)} are not whole blocks of {elements}")
    length = math.prod(shape) // elements * size
    c.require(x.dtype == np.uint8 and x.shape == (length,), f"needs {length} bytes, not {x.type}")
    dtype = numpy_dtype(output_dtype)
    c.require(is_float(dtype) and dtype.itemsize > 1, f"cannot dequantize to {dtype}")
    return c.as_type(c.reshaped(c.decode_gguf(x, format=name), shape), dtype)
