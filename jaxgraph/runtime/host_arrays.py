"""The host's part in a call: it pads inputs, crops results, and hands those over as NumPy arrays.

A slice or a pad on the device would compile for each new size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxlib.xla_client import ArrayImpl

from jaxgraph.ops.axes import Shape
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.sharded import readable
from jaxgraph.util.memory import aligned_empty

ARRAY_TYPES = (np.ndarray, ArrayImpl)  # `isinstance(x, jax.Array)` is a call into Python
_WORTH_TAKING = 1 << 16  # bytes


def padded(array: Array, shape: Shape, with_zeros: bool = False) -> Array:
    if (true := array.shape) == shape:
        return array
    if with_zeros:
        whole = aligned_empty(shape, array.dtype)
        whole[...] = 0
    else:
        whole = blank(shape, array.dtype)
    whole[tuple(map(slice, true))] = np.asarray(array)
    return whole


def blank(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """What fills the padding. No result may depend on it, and the tests put NaN here."""
    return np.zeros(shape, dtype)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    return function(value) if hasattr(value, "dtype") else value


def copied(tensor: Any) -> np.ndarray:
    return np.array(readable(tensor), order="C")


def to_numpy(outputs: Mapping[str, Any], may_take: bool) -> dict[str, Any]:
    """Writable arrays. With `may_take` they are the results of one call on one device.

    XLA gives each result a buffer of its own, even one that equals an argument or another result.
    So a large one's memory is taken over, but only once: two ONNX outputs may be one result.
    """
    taken, arrays = set[int](), {}
    for name, value in outputs.items():
        if type(value) is np.ndarray:
            arrays[name] = value.copy()
        elif type(value) is not ArrayImpl or not may_take or id(value) in taken:
            arrays[name] = map_tensors(copied, value)
        elif (view := np.asarray(value)).nbytes < _WORTH_TAKING:
            arrays[name] = view.copy()
        else:
            taken.add(id(value))
            arrays[name] = np.asarray(_Unlocked(view)).view(view.dtype)
    return arrays


class _Unlocked:
    """A writable alias of one of JAX's read-only views, whose flag NumPy will not lift."""

    def __init__(self, view: np.ndarray) -> None:
        self._view = view  # keeps the buffer alive
        self.__array_interface__ = {
            "version": 3,
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.itemsize}",
            "data": (view.__array_interface__["data"][0], False),
        }
