"""The forms in which a state's tensors lie on the device, and the small programs between them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxgraph.ir.graph import Graph, Value
from jaxgraph.ir.types import Permutation, TensorType, compose, invert
from jaxgraph.ops.axes import Shape
from jaxgraph.ops.builder import Builder

CACHE_AXIS = 2  # of a KV cache that is written at offsets, in ONNX's layout


class Form(NamedTuple):
    """The buffer is the tensor, padded to `shape`, transposed by `perm` and cast to `dtype`."""

    dtype: np.dtype
    shape: Shape
    perm: Permutation
    is_zeroed: bool = False  # whether the padding is, or must be, all zeros

    @classmethod
    def plain(cls, type: TensorType) -> Form:
        return cls(type.dtype, type.shape, tuple(range(type.rank)), True)


def move(old: Form, new: Form, has_offsets: bool) -> Graph:
    """From a buffer and its true shape to one in the new form, with zeros for padding.

    With offsets, one for each example, a cache also becomes zeros from those rows on.
    """
    b = Builder(graph := Graph())
    x = graph.add_input(TensorType(old.dtype, compose(old.shape, old.perm)), "buffer")
    sizes = graph.add_input(TensorType(np.int64, [len(old.shape)]), "sizes")
    x = b.cast(b.transpose(x, perm=invert(old.perm)), to=new.dtype)
    x = b.slice(x, ranges=[(0, size, 1) for size in map(min, old.shape, new.shape)])
    x = b.pad(
        x, pads=[(0, n - m) for m, n in zip(x.shape, new.shape, strict=True)], mode="constant"
    )

    def cleared(x: Value, axis: int, limit: Value) -> Value:
        positions = b.iota(size=x.shape[axis], dtype=np.int64)
        positions = b.reshape(positions, shape=(x.shape[axis], *(1,) * (x.rank - axis - 1)))
        return b.where(b.less(positions, limit), x, np.zeros((), x.dtype))

    for axis in range(x.rank):
        x = cleared(x, axis, b.slice(sizes, ranges=[(axis, axis + 1, 1)]))
    if has_offsets:
        offsets = graph.add_input(TensorType(np.int64, new.shape[:1]), "offsets")
        x = cleared(x, CACHE_AXIS, b.reshape(offsets, shape=(new.shape[0], 1, 1, 1)))
    graph.outputs = [b.transpose(x, perm=new.perm)]
    return graph
