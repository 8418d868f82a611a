"""Result types where sizes are open, from the axes that an op declares."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jaxgraph.ir import dims
from jaxgraph.ir.facts import Facts, Undecided
from jaxgraph.ir.graph import Node
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.axes import Axes, Shape, labelled
from jaxgraph.ops.inference import result_types
from jaxgraph.ops.registry import OPS

_STAND_IN = 256  # for an open size, where only an element type or a fixed size is sought


def has_dims(node: Node) -> bool:
    for value in (*node.inputs, *node.outputs):
        if dims.Dim in map(type, value.type.shape):
            return True
    return not node.is_constant and any(True for _ in dims.dims_in(node.attrs.values()))


def axes_of(op: str, attrs: Mapping[str, Any], shapes: Sequence[Shape]) -> Axes:
    rule = OPS[op].axes
    return rule(*shapes, **attrs) if rule else Axes([], [])


def label_sizes(axes: Axes, shapes: Sequence[Shape]) -> dict[Hashable, int]:
    """It guards that axes with one label agree, and pins those that have none."""
    sizes = {label: dims.as_extent(size) for label, size in axes.sizes.items()}
    for shape, labels in zip(shapes, labelled(shapes, axes.operands), strict=True):
        for size, label in zip(shape, labels, strict=True):
            if label is None:
                int(size)
            else:
                sizes[label] = dims.broadcast_extent(sizes.get(label, 1), size)
    return sizes


def open_result_types(
    op: str, attrs: Mapping[str, Any], operands: Sequence[TensorType]
) -> tuple[TensorType, ...]:
    """The op itself checks the sizes at hand, and gives those that no label decides."""
    shapes = [operand.shape for operand in operands]
    if (size := next(dims.dims_in([*shapes, *attrs.values()]), None)) is None:
        return result_types(op, attrs, operands)
    if isinstance(size.dimensions, Facts):
        return _types_at_every_size(op, attrs, operands)
    types = result_types(
        op,
        {name: dims.map_sizes(dims.value_of, value) for name, value in attrs.items()},
        [TensorType(each.dtype, map(dims.value_of, each.shape)) for each in operands],
    )
    axes = axes_of(op, attrs, shapes)
    sizes = label_sizes(axes, shapes)
    results = []
    for type, labels in zip(types, labelled([t.shape for t in types], axes.results), strict=True):
        shape = [sizes.get(label, size) for size, label in zip(type.shape, labels, strict=True)]
        assert tuple(map(dims.value_of, shape)) == type.shape, f"{op} misdeclares its axes"
        results.append(TensorType(type.dtype, shape))
    return tuple(results)


def _types_at_every_size(
    op: str, attrs: Mapping[str, Any], operands: Sequence[TensorType]
) -> tuple[TensorType, ...]:
    shapes = [operand.shape for operand in operands]
    if op == "sizes":
        return (TensorType(attrs["dtype"], attrs["shape"]),)
    axes = axes_of(op, attrs, shapes)
    sizes = label_sizes(axes, shapes)
    if any(dims.is_open(each) for each in dims.dims_in(attrs.values())) or "shape" in attrs:
        # These ops only move or count elements, and label all axes of their results.
        if not axes.results or not all(label in sizes for each in axes.results for label in each):
            raise Undecided(f"the shape of {op}")
        dtype = attrs.get("dtype") or operands[0].dtype
        return tuple(TensorType(dtype, map(sizes.__getitem__, each)) for each in axes.results)

    def fixed(size: int, label: Hashable) -> int:
        size = sizes[label] if dims.is_open(size) else size
        return _STAND_IN if dims.is_open(size) else size

    pairs = zip(operands, labelled(shapes, axes.operands), strict=True)
    types = result_types(
        op,
        {name: dims.map_sizes(int, value) for name, value in attrs.items()},
        [TensorType(each.dtype, map(fixed, each.shape, labels)) for each, labels in pairs],
    )
    return tuple(
        TensorType(type.dtype, map(sizes.get, labels, type.shape))
        for type, labels in zip(
            types, labelled([t.shape for t in types], axes.results), strict=True
        )
    )
