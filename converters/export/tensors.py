"""Exporters of arithmetic, reductions, and the ops that move elements."""

from __future__ import annotations

import math

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from jaxgraph.converters.export.registry import Emitter, Ints, Pads, exports
from jaxgraph.ir.dims import is_open, same
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import TensorType

# The ONNX op has the same name in camel case, the same operands, and no attribute.
_ONE_TO_ONE = (
    *("abs", "ceil", "floor", "neg", "reciprocal", "round", "sign", "sqrt"),
    *("cos", "erf", "exp", "log", "sin", "tanh"),
    *("add", "div", "max", "min", "mul", "pow", "sub"),
    *("equal", "greater", "less"),
    *("hard_swish", "mish", "relu", "sigmoid", "softplus"),
)
_RENAMED = {"greater_equal": "GreaterOrEqual", "less_equal": "LessOrEqual", "is_nan": "IsNaN"}
_PLAIN_REDUCTIONS = ("reduce_max", "reduce_mean", "reduce_min", "reduce_prod", "reduce_sum")
_NO_END = 2**63 - 1


def op_type(e: Emitter) -> str:
    return _RENAMED.get(e.root.op) or e.root.op.title().replace("_", "")


def begins_then_ends(pads: Pads) -> list[int]:
    return [pair[side] for side in (0, 1) for pair in pads]


@exports(*_ONE_TO_ONE, *_RENAMED)
def one_to_one(e: Emitter, *operands: Value) -> Value:
    e.require(operands[0].dtype != np.bool_ or e.root.op == "equal", "of booleans")
    e.require(operands[0].type.is_float or e.root.op != "erf", "of integers")
    return _as_gemm(e, *operands) if e.root.op == "add" else e.onnx(op_type(e), *operands)


def _as_gemm(e: Emitter, a: Value, b: Value) -> Value:
    for product, bias in (a, b), (b, a):
        if (node := e.absorbed(product, "matmul")) and not node.attrs and product.type.is_float:
            is_bias = bias.constant and bias.shape == product.shape[1:]
            if is_bias and all(each.rank == 2 for each in node.inputs):
                return e.onnx("Gemm", *node.inputs, bias)
    return e.onnx("Add", a, b)


@exports("and", "not", "or", "xor")
def logic(e: Emitter, *operands: Value) -> Value:
    return e.onnx(("" if operands[0].dtype == np.bool_ else "Bitwise") + op_type(e), *operands)


@exports("where")
def where(e: Emitter, condition: Value, a: Value, b: Value) -> Value:
    if a.dtype == np.bool_:  # ONNX Runtime has no kernel for it
        return e.or_(e.and_(condition, a), e.and_(e.not_(condition), b))
    return e.onnx("Where", condition, a, b)


@exports("cast")
def cast(e: Emitter, x: Value, *, to: np.dtype) -> Value:
    saturate = 0 if to.name.startswith("float8") else None
    return e.onnx("Cast", x, to=np_dtype_to_tensor_dtype(to), saturate=saturate)


@exports(*_PLAIN_REDUCTIONS, "reduce_l1", "reduce_l2", "reduce_sum_square")
def reduce(e: Emitter, x: Value, *, axes: Ints, keepdims: bool) -> Value:
    if not axes:
        e.require(e.root.op in _PLAIN_REDUCTIONS, "over no axis")
        return x
    # Runtimes know a spelled-out norm by its axis -1.
    is_trailing = sorted(axes) == list(range(x.rank - len(axes), x.rank))
    axes = [axis - x.rank for axis in axes] if is_trailing and e.opset >= 11 else axes
    return e.onnx(op_type(e), x, axes, keepdims=int(keepdims))


@exports("transpose")
def transpose(e: Emitter, x: Value, *, perm: Ints) -> Value:
    return e.onnx("Transpose", x, perm=[axis % x.rank for axis in perm]) if perm else x


@exports("broadcast")
def broadcast(e: Emitter, x: Value, *, shape: Ints) -> Value:
    own = (1,) * (len(shape) - x.rank) + x.shape
    wanted = [1 if same(old, new) else new for old, new in zip(own, shape, strict=True)]
    return e.onnx("Expand", x, wanted)


@exports("concat")
def concat(e: Emitter, *parts: Value, axis: int) -> Value:
    return e.onnx("Concat", *parts, axis=axis)


@exports("split")
def split(e: Emitter, x: Value, *, axis: int, sizes: Ints) -> tuple[Value, ...]:
    return e.onnx("Split", x, sizes, axis=axis)


@exports("slice")
def slice_(e: Emitter, x: Value, *, ranges: tuple[tuple[int, int, int], ...]) -> Value:
    axes = [axis for axis, bounds in enumerate(ranges) if bounds != (0, x.shape[axis], 1)]
    if not axes:
        return x
    starts, stops, steps = map(list, zip(*(ranges[axis] for axis in axes), strict=True))
    for i, extent in enumerate(x.shape[axis] for axis in axes):
        starts[i], stops[i] = _position(starts[i], extent), _position(stops[i], extent)
    return e.onnx("Slice", x, starts, stops, axes, None if set(steps) == {1} else steps)


def _position(index: int, extent: int) -> int:
    """Counted from the end, if that makes a constant of it."""
    return (index - extent or _NO_END) if is_open(index) and not is_open(index - extent) else index


@exports("flip")
def flip(e: Emitter, x: Value, *, axes: Ints) -> Value:
    if not axes or not x.type.size:
        return x
    backwards = [-1] * len(axes)
    return e.onnx("Slice", x, backwards, [-_NO_END] * len(axes), axes, backwards)


@exports("iota")
def iota(e: Emitter, *, size: int, dtype: np.dtype) -> Value:
    bounds = (e.literal(number, np.int64) for number in (0, size, 1))
    return e.as_type(e.onnx("Range", *bounds, result=TensorType(np.int64, [size])), dtype)


@exports("tile")
def tile(e: Emitter, x: Value, *, repeats: Ints) -> Value:
    e.require(len(repeats) == x.rank, "that changes the rank")
    return e.onnx("Tile", x, repeats) if repeats else x


@exports("repeat")
def repeat(e: Emitter, x: Value, *, axis: int, count: int) -> Value:
    return e.gather(x, np.arange(x.shape[axis], dtype=np.int64).repeat(count), axis=axis)


@exports("gather")
def gather(e: Emitter, x: Value, indices: Value, *, axis: int) -> Value:
    wide = indices if indices.dtype == np.int32 else e.as_type(indices, np.int64)
    return e.onnx("Gather", x, wide, axis=axis)


@exports("pad")
def pad(e: Emitter, x: Value, fill: Value | None = None, *, pads: Pads, mode: str) -> Value:
    return e.onnx("Pad", x, begins_then_ends(pads), fill, mode=mode) if pads else x


@exports("softmax", "log_softmax")
def softmax(e: Emitter, x: Value, *, axes: Ints) -> Value:
    if len(axes) == 1:
        e.require(e.opset >= 13 or axes[0] == x.rank - 1, "over an inner axis before opset 13")
        return e.onnx(op_type(e), x, axis=axes[0])
    first = x.rank - len(axes)
    e.require(sorted(axes) == list(range(first, x.rank)), "over several inner axes")
    rows = e.reshaped(x, (*x.shape[:first], math.prod(x.shape[first:])))
    return e.reshaped(e.emit(e.root.op, rows, axes=[first]), x.shape)


@exports("hardmax")
def hardmax(e: Emitter, x: Value, *, axis: int) -> Value:
    e.require(e.opset >= 13 or axis == x.rank - 1, "over an inner axis before opset 13")
    return e.onnx("Hardmax", x, axis=axis)
