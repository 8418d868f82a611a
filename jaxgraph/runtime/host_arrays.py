"""Results as writable NumPy arrays, without a copy where one would take time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxgraph.runtime.sharded import readable

_WORTH_TAKING = 1 << 16  # bytes


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    return function(value) if hasattr(value, "dtype") else value


def copied(tensor: Any) -> np.ndarray:
    return np.array(readable(tensor))


class ZeroCopyReader:
    """Takes over the memory of one XLA call's results, which nothing else may use afterwards.

    XLA gives each result a buffer of its own, even one that equals an argument or another result.
    """

    def __init__(self, spared: Iterable[int] = ()) -> None:
        self._taken = set(spared)  # by id. Two ONNX outputs may be one result.

    def __call__(self, tensor: Any) -> np.ndarray:
        is_large = isinstance(tensor, jax.Array) and tensor.nbytes >= _WORTH_TAKING
        if not is_large or len(tensor.devices()) > 1 or id(tensor) in self._taken:
            return copied(tensor)
        self._taken.add(id(tensor))
        return np.asarray(_Unlocked(np.asarray(tensor))).view(tensor.dtype)


class _Unlocked:
    """A writable alias of one of JAX's read-only views, whose flag NumPy will not lift."""

    def __init__(self, view: np.ndarray) -> None:
        self._view = view  # keeps the buffer alive
        self.__array_interface__ = {
            "version": 3,
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.itemsize}",
            "data": (view.ctypes.data, False),
        }
