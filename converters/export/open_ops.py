"""Converters for the ops whose ordinary ones would ask what an open size is.

They also record what the op requires of its operands' sizes. One that returns a `Kept` leaves the
ONNX node as it is, and tells only the shape of its result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.converters.importing.context import Context, NeedsValue
from jaxgraph.converters.importing.registry import CONVERTERS, Converter
from jaxgraph.converters.ops import convolution, elementwise, linalg, shape
from jaxgraph.ir.dims import broadcast_shapes, is_open, same, variables_in
from jaxgraph.ir.facts import Facts, Undecided
from jaxgraph.ir.graph import Value

Ints = Value | Sequence[int]

OPEN_CONVERTERS: dict[str, Converter] = {}


class Kept(NamedTuple):
    dtype: np.dtype
    shape: Sequence[int | None]  # None for a size that only the run can tell


def _converts(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPEN_CONVERTERS[op_type] = Converter(function)
        return function

    return register


def facts_of(c: Context) -> Facts:
    facts = c.graph._dimensions
    assert isinstance(facts, Facts)
    return facts


def _are_known(c: Context, *operands: Any) -> bool:
    """Then the ordinary converter serves, and its result can be folded."""
    return all(each in c.importer.known for each in operands if isinstance(each, Value))


@_converts("Reshape")
def reshape(c: Context, x: Value, shape: Ints, *, allowzero: int = 0) -> Value | Kept:
    facts, target = facts_of(c), c.dims(shape)
    rest = [axis for axis, size in enumerate(target) if same(size, -1)]
    sizes: list[Any] = []
    copying = []  # the axes whose size may turn out to be a 0 that copies another
    for axis, size in enumerate(target):
        if axis not in rest and facts.bounds(size)[0] < 0:
            return Kept(x.dtype, [None if is_open(n) or n < 1 else n for n in target])
        if not allowzero and axis >= x.rank and axis not in rest:
            facts.assume_at_least(size, 1)
        elif not allowzero and same(size, 0):
            size = x.shape[axis]
        elif not allowzero and is_open(size) and not facts.vanishes_with(size, x.shape[axis]):
            copying.append(axis)
        sizes.append(size)
    if len(copying) == 1 and not rest and same(math.prod(sizes), x.type.size):
        copied = [x.shape[i] if i in copying else size for i, size in enumerate(sizes)]
        if facts.is_positive(math.prod(copied)):  # an empty tensor would not fill that shape
            facts.assume_at_least(sizes[copying.pop()], 1)
    c.require(len(rest) < 2, "its shape has several -1")
    if rest and not copying:
        others = [size for axis, size in enumerate(sizes) if axis not in rest]
        if (missing := _missing_size(c, x, others, bool(allowzero))) is None:
            return Kept(x.dtype, [None if i in rest else n for i, n in enumerate(sizes)])
        sizes[rest[0]] = missing
    if not copying:
        facts.assume_equal(math.prod(sizes), x.type.size)
        with facts.structurally():  # the op would ask again whether the sizes agree
            return c.reshape(x, shape=sizes)
    # If the sizes multiply to the tensor's, a 0 that copies is refused unless a second size is 0.
    shares = (variables_in(a) & variables_in(b) for a, b in itertools.combinations(sizes, 2))
    if not rest and same(math.prod(sizes), x.type.size) and not any(shares):
        return Kept(x.dtype, sizes)
    return Kept(x.dtype, [None if i in (*copying, *rest) else n for i, n in enumerate(sizes)])


def _missing_size(c: Context, x: Value, others: list[int], allows_zero: bool) -> int | None:
    """What a -1 stands for. With `allowzero`, ONNX Runtime leaves the zeros out of both sides."""
    facts, product = facts_of(c), math.prod(others)
    c.require(not same(product, 0), "the -1 has no value")
    if not allows_zero or facts.is_positive(product):
        return facts.quotient(x.type.size, product)
    if sorted(map(repr, filter(is_open, others))) != sorted(map(repr, filter(is_open, x.shape))):
        return None
    fixed, given = (math.prod(n for n in each if not is_open(n)) for each in (x.shape, others))
    return fixed // given


@_converts("Expand")
def expand(c: Context, x: Value, shape: Value) -> Value | Kept:
    target = c.dims(shape)
    for size in target:
        facts_of(c).assume_at_least(size, 0)
    if any(facts_of(c).bounds(size)[0] < 0 for size in target):
        raise Undecided("whether a size is negative")
    result = broadcast_shapes(x.shape, target)
    pairs = zip(x.shape[::-1], result[::-1], strict=False)
    if all(same(old, 1) or same(old, new) for old, new in pairs):
        return c.broadcast(x, shape=result)
    return Kept(x.dtype, result)


@_converts("ConstantOfShape")
def constant_of_shape(c: Context, shape: Value, *, value: np.ndarray | None = None) -> Value:
    for size in c.dims(shape):
        facts_of(c).assume_at_least(size, 0)
    return CONVERTERS["", "ConstantOfShape"].function(c, shape, value=value)


@_converts("Slice")
def slice_(
    c: Context,
    x: Value,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Value | None = None,
) -> Value | Kept:
    count = starts.type.size if isinstance(starts, Value) else len(starts)
    chosen = c.axes(range(count) if axes is None else axes, x.rank)
    sizes: list[int | None] = [None if i in chosen else n for i, n in enumerate(x.shape)]
    try:
        strides = [1] * count if steps is None else c.ints(steps)
        for axis, *bounds in zip(chosen, c.dims(starts), c.dims(ends), strides, strict=True):
            sizes[axis] = _length(facts_of(c), x.shape[axis], *bounds)
        cut = (axis for axis, step in zip(chosen, strides, strict=True) if step > 0)
        if (
            sum(sizes[axis] is not None and same(sizes[axis], x.shape[axis]) for axis in cut)
            == count
        ):
            return c.slice(x, ranges=[(0, size, 1) for size in x.shape])
        return shape.slice_(c, x, starts, ends, axes, steps)
    except (NeedsValue, Undecided):
        return Kept(x.dtype, sizes)


def _length(facts: Facts, extent: int, start: int, end: int, step: int) -> int | None:
    """Of a slice, if an expression gives it."""

    def position(index: int) -> int:
        if index >= 0:
            return facts.minimum(index, extent)
        return extent - facts.minimum(-index, extent)

    try:
        if step < 0:
            return extent if step == -1 and same(start, -1) and end < -extent else None
        first, last = position(start), position(end)
        is_ordered = same(first, 0) or same(last, extent) or last >= first
    except Undecided:
        return None
    return (last - first + step - 1) // step if is_ordered else 0


@_converts("Range")
def range_(c: Context, start: Value, limit: Value, delta: Value, **attrs: Any) -> Value | Kept:
    if _are_known(c, start, limit, delta):
        return CONVERTERS["", "Range"].function(c, start, limit, delta, **attrs)
    c.require(start.type.is_integer, "its length is rounded")
    first, last, step = map(c.dim, (start, limit, delta))
    c.require(step > 0 and last >= first, "it counts down")
    if same((first, step), (0, 1)) and start.dtype == np.int64:
        return c.iota(size=last, dtype=start.dtype)
    return Kept(start.dtype, [(last - first + step - 1) // step])


@_converts("Pad")
def pad(c: Context, x: Value, pads: Ints, *rest: Value | None, **attrs: Any) -> Value | Kept:
    if _are_known(c, x, pads, *rest):
        return CONVERTERS["", "Pad"].function(c, x, pads, *rest, **attrs)
    flat, axes = c.dims(pads), (*rest, None, None)[1]
    if all(same(amount, 0) for amount in flat):
        return x
    chosen = range(x.rank) if axes is None else c.axes(axes, x.rank)
    sizes = list(x.shape)
    for i, axis in enumerate(chosen):
        sizes[axis] += flat[i] + flat[len(chosen) + i]
        facts_of(c).assume_at_least(sizes[axis], 0)
    if attrs["mode"] != "constant" or any(is_open(n) or n < 0 for n in flat):
        return Kept(x.dtype, sizes)
    fill = rest[0] if rest else attrs.get("value") or None
    fill = shape.as_scalar(c, fill) if isinstance(fill, Value) else fill
    amounts = {axis: (flat[i], flat[len(chosen) + i]) for i, axis in enumerate(chosen)}
    return c.pad(x, fill, pads=[amounts.get(i, (0, 0)) for i in range(x.rank)], mode="constant")


@_converts("Tile")
def tile(c: Context, x: Value, repeats: Value) -> Value:
    for count in c.dims(repeats):
        facts_of(c).assume_at_least(count, 0)
    return shape.tile(c, x, repeats)


@_converts("Div")
def div(c: Context, a: Value, b: Value, **attrs: Any) -> Value:
    divisors = c.importer.known.sizes(b)
    for size in () if divisors is None or not a.type.is_integer else divisors.flat:
        if facts_of(c).bounds(size)[0] == 0 and facts_of(c).is_positive(a.type.size):
            facts_of(c).assume_at_least(size, 1)
    return elementwise.binary(c, a, b, **attrs)


@_converts("Gather")
def gather(c: Context, x: Value, indices: Value, *, axis: int) -> Value:
    return c.gather(x, indices, axis=c.axis(axis, x.rank))


@_converts("Concat")
def concat(c: Context, first: Value, *rest: Value, axis: int = 1) -> Value:
    axis = c.axis(axis, first.rank)
    for part in rest:
        for i, sizes in enumerate(zip(first.shape, part.shape, strict=True)):
            if i != axis:
                facts_of(c).assume_equal(*sizes)
    return c.concat(first, *rest, axis=axis)


@_converts("Squeeze")
def squeeze(c: Context, x: Value, axes: Ints | None = None) -> Value:
    for axis in c.ints([] if axes is None else axes):
        facts_of(c).assume_equal(x.shape[c.axis(axis, x.rank)], 1)
    return shape.squeeze(c, x, axes)


@_converts("MatMul")
def matmul(c: Context, a: Value, b: Value) -> Value:
    facts_of(c).assume_equal(a.shape[-1], b.shape[-min(b.rank, 2)])
    return linalg.matmul(c, a, b)


@_converts("Gemm")
def gemm(c: Context, a: Value, b: Value, *bias: Value | None, **attrs: Any) -> Value | Kept:
    if _are_known(c, a, b, *bias):
        return CONVERTERS["", "Gemm"].function(c, a, b, *bias, **attrs)
    c.require(a.rank == b.rank == 2, "needs two matrices")
    rows, inner = a.shape[:: -1 if attrs["transA"] else 1]
    other, columns = b.shape[:: -1 if attrs["transB"] else 1]
    facts_of(c).assume_equal(inner, other)
    return Kept(a.dtype, (rows, columns))


@_converts("Conv")
def conv(c: Context, x: Value, kernel: Value, bias: Value | None = None, **attrs: Any) -> Value:
    facts, count = facts_of(c), x.rank - 2
    facts.assume_equal(x.shape[1], kernel.shape[1] * attrs["group"])
    pads, gaps = attrs.get("pads") or [0] * 2 * count, attrs.get("dilations") or [1] * count
    for i in range(count) if attrs["auto_pad"] in ("NOTSET", "VALID") else ():
        span = (kernel.shape[2 + i] - 1) * gaps[i] + 1
        facts.assume_at_least(x.shape[2 + i] + pads[i] + pads[count + i] - span, 0)
    return convolution.conv(c, x, kernel, bias, **attrs)
