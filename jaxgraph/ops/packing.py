"""Small codes packed into words along the last axis, least significant first.

Each `group` of codes is one number in base `radix`, and the numbers follow each other bit by bit.
"""

from __future__ import annotations

import numpy as np

from jaxgraph.ops.axes import Axes, Shape
from jaxgraph.ops.registry import Array, Namespace, portable_op


def packed_length(count: int, radix: int, group: int, word: np.dtype) -> int:
    """How many words hold `count` codes."""
    bits = -(-count // group) * _width(radix, group)
    return -(-bits // (8 * word.itemsize))


@portable_op()
def pack(xp: Namespace, codes: Array, *, radix: int, group: int, word: np.dtype) -> Array:
    numbers = _from_digits(xp, codes, radix, group, _number_type(radix, group))
    bits = _to_digits(numbers, 2, _width(radix, group))
    return _from_digits(xp, bits, 2, 8 * word.itemsize, word)


def _by_rows(words: Shape, **_: int) -> Axes:
    rows = [*range(len(words) - 1), None]
    return Axes([rows], [rows])


@portable_op(axes=_by_rows)
def unpack(xp: Namespace, words: Array, *, radix: int, group: int, count: int) -> Array:
    width, word_bits = _width(radix, group), 8 * words.dtype.itemsize
    if word_bits % width:  # numbers straddle words
        bits = _to_digits(words, 2, word_bits)
        numbers = _from_digits(xp, bits, 2, width, _number_type(radix, group))
    else:
        numbers = _to_digits(words, 2**width, word_bits // width)
    return _to_digits(numbers, radix, group)[..., :count].astype(np.uint8)


def _width(radix: int, group: int) -> int:
    return (radix**group - 1).bit_length()


def _number_type(radix: int, group: int) -> np.dtype:
    return np.min_scalar_type(radix**group - 1)


def _place_values(base: int, length: int, dtype: np.dtype) -> np.ndarray:
    return np.array([base**place for place in range(length)], dtype)


def _to_digits(numbers: Array, base: int, length: int) -> Array:
    """Replaces each number with `length` digits."""
    if length == 1:
        return numbers
    if base.bit_count() == 1:
        shifts = np.arange(length, dtype=numbers.dtype) * (base.bit_length() - 1)
        digits = (numbers[..., None] >> shifts) & (base - 1)
    else:
        digits = numbers[..., None] // _place_values(base, length, numbers.dtype) % base
    return digits.reshape(*numbers.shape[:-1], numbers.shape[-1] * length)


def _from_digits(xp: Namespace, digits: Array, base: int, length: int, dtype: np.dtype) -> Array:
    """Replaces each `length` digits with their number. Missing digits at the end are zero."""
    *outer, count = digits.shape
    padded = xp.pad(digits.astype(dtype), [*[(0, 0)] * len(outer), (0, -count % length)])
    groups = padded.reshape(*outer, -(-count // length), length)
    return xp.sum(groups * _place_values(base, length, dtype), -1, dtype)
