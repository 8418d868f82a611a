"""An op's result types, from tracing its function.

A trace takes a millisecond or more, so as few as possible are made for a bucket's new sizes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxgraph.ir.dims import broadcast_extent
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.axes import Shape, labelled
from jaxgraph.ops.registry import OPS, Array, as_tuple, onnx_semantics

_Attrs = tuple[tuple[str, Any], ...]
_Operand = tuple[Shape, np.dtype]

# No result's type depends on these, and they may differ from one layer to the next.
_TYPELESS = {"epsilon": 1.0, "scale": 1.0, "stream": 0}


def result_types(
    name: str, attrs: Mapping[str, Any], operands: Sequence[TensorType]
) -> tuple[TensorType, ...]:
    if not _TYPELESS.keys().isdisjoint(attrs):
        attrs = {key: _TYPELESS.get(key, value) for key, value in attrs.items()}
    # Plain tuples are hashed and compared without a call into Python.
    plain = [(operand.shape, operand.dtype) for operand in operands]
    return _result_types(name, tuple(attrs.items()), *plain)


@functools.lru_cache(maxsize=1 << 14)
def _result_types(name: str, attrs: _Attrs, *operands: _Operand) -> tuple[TensorType, ...]:
    definition, keywords = OPS[name], dict(attrs)
    # What these refuse is traced as it is, which gives the better message.
    with contextlib.suppress(ValueError, TypeError, LookupError, ArithmeticError):
        if definition.is_view and definition.fold:
            views = (np.broadcast_to(np.empty((), dtype), shape) for shape, dtype in operands)
            return (TensorType.of(definition.fold(*views, **keywords)),)
        if types := _from_small_operands(name, attrs, operands):
            return types

    def call(*arrays: Array) -> Any:
        if definition.random:
            del keywords["stream"], keywords["seeded"]
            keywords["key"] = jax.random.key(0)
        with jax.disable_jit():  # as in lowering
            return definition.lower(*arrays, **keywords)

    with onnx_semantics():
        results = jax.eval_shape(call, *(jax.ShapeDtypeStruct(*each) for each in operands))
    return tuple(map(TensorType.of, as_tuple(results)))


def _from_small_operands(
    name: str, attrs: _Attrs, operands: Sequence[_Operand]
) -> tuple[TensorType, ...] | None:
    """With 2 for each larger size that only passes through the op, one trace serves all."""
    shapes, rule = [shape for shape, _ in operands], OPS[name].axes
    if rule is None or (axes := rule(*shapes, **dict(attrs))).sizes:
        return None  # an attribute holds sizes
    sizes, small = dict[Hashable, int](), []
    for (shape, dtype), labels in zip(operands, labelled(shapes, axes.operands), strict=True):
        own = list(shape)
        for axis, label in enumerate(labels):
            if label is not None and label not in axes.coupled:
                sizes[label] = broadcast_extent(sizes.get(label, 1), shape[axis])
                own[axis] = min(shape[axis], 2)
        small.append((tuple(own), dtype))
    if small == list(operands):
        return None
    types = _result_types(name, attrs, *small)
    results = list(zip(types, labelled([x.shape for x in types], axes.results), strict=True))
    for type, labels in results:
        pairs = zip(labels, type.shape, strict=True)
        if any(label in sizes and min(sizes[label], 2) != size for label, size in pairs):
            return None
    return tuple(TensorType(x.dtype, map(sizes.get, labels, x.shape)) for x, labels in results)
