"""Tensor types. A shape has a `Dim` only between the import and the padding pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxgraph.ir.dims import Dim, simplified

Permutation = tuple[int, ...]

_ABBREVIATIONS = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


# By name, because NumPy's type hierarchy does not know bfloat16, float8 or int4. NumPy
# takes microseconds to spell a name, hence the caches.
@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


@functools.cache
def is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name


@functools.cache
def _abbreviated(dtype: np.dtype) -> str:
    name = dtype.name
    for long, short in _ABBREVIATIONS.items():
        name = name.replace(long, short)
    return name


@dataclass(frozen=True, slots=True, init=False, repr=False)
class TensorType:
    dtype: np.dtype
    shape: tuple[int, ...]

    def __init__(self, dtype: DTypeLike, shape: Iterable[int]) -> None:
        object.__setattr__(self, "dtype", np.dtype(dtype))
        object.__setattr__(
            self, "shape", tuple([simplified(n) if type(n) is Dim else int(n) for n in shape])
        )

    @classmethod
    def of(cls, array: Any) -> TensorType:
        return _shared(array.dtype, array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def is_integer(self) -> bool:
        return is_integer(self.dtype)

    def __repr__(self) -> str:
        return f"{_abbreviated(self.dtype)}[{','.join(map(str, self.shape))}]"


_shared = functools.lru_cache(maxsize=4096)(TensorType)  # a model has few types, and many tensors


def compose(first: Sequence[int], second: Sequence[int]) -> Permutation:
    """The one transpose that does `first` and then `second`."""
    return tuple(first[axis] for axis in second)


def invert(perm: Sequence[int]) -> Permutation:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def swaps_last_axes(perm: Sequence[int]) -> bool:
    rank = len(perm)
    return tuple(perm) == (*range(rank - 2), rank - 1, rank - 2)
