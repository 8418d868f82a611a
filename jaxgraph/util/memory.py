"""Uninitialized memory that JAX's CPU backend adopts instead of copying, and freed memory."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence

import numpy as np

_XLA_ALIGNMENT = 64


def aligned_bytes(count: int) -> np.ndarray:
    block = np.empty(count + _XLA_ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _XLA_ALIGNMENT
    return block[start : start + count]


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def release_freed() -> None:
    """Returns to the system what glibc would keep for each thread that has freed it."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
