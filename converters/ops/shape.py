"""Ops that move elements without reading them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxgraph.converters.importing.context import Context, Item
from jaxgraph.converters.importing.importer import require_in_xla
from jaxgraph.converters.importing.registry import converts
from jaxgraph.ir.dims import maximum, minimum, same
from jaxgraph.ir.graph import Value

Ints = Value | Sequence[int]  # an input in later opsets, an attribute in earlier ones

# To ONNX Runtime, a slice that ends at one of these goes all the way, in either direction.
_NO_END = (2**31 - 1, 2**63 - 1)


def require_choice(c: Context, attribute: str, value: str, choices: Collection[str]) -> None:
    c.require(value in choices, f"{attribute} must be one of {', '.join(choices)}, not {value!r}")


def as_scalar(c: Context, value: Value) -> Value:
    """Exporters write a scalar with rank 0 or 1. Unlike `c.scalar`, this leaves it an operand."""
    c.require(value.type.size == 1, f"expected one element, not {value.type}")
    return c.reshaped(value, ())


def along(c: Context, vector: Value, axis: int, rank: int) -> Value:
    """Shapes a vector to broadcast along one axis."""
    return c.reshaped(vector, [vector.type.size if each == axis else 1 for each in range(rank)])


def crop(c: Context, x: Value, bounds: Mapping[int, tuple[int, int]]) -> Value:
    """`slice` to a (start, stop) on some axes, unless that is all of `x`."""
    whole = [(0, dim, 1) for dim in x.shape]
    ranges = [(*bounds.get(axis, (0, dim)), 1) for axis, dim in enumerate(x.shape)]
    return x if same(ranges, whole) else c.slice(x, ranges=ranges)


@converts("Identity", structural=True)
def identity(c: Context, x: Item) -> Item:
    require_in_xla(x)
    return x


@converts("Reshape")
def reshape(c: Context, x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    target = c.dims(shape)
    copies_nothing = not allowzero and 0 in target[x.rank :]
    c.require(not copies_nothing, f"cannot reshape {x.type} to {target}: a 0 has no axis to copy")
    dims = [x.shape[i] if dim == 0 and not allowzero else dim for i, dim in enumerate(target)]
    if dims.count(-1) == 1 and (others := -math.prod(dims)):
        dims[dims.index(-1)] = x.type.size // others
    fits = all(dim >= 0 for dim in dims) and math.prod(dims) == x.type.size
    c.require(fits, f"cannot reshape {x.type} to {target}")
    return c.reshape(x, shape=dims)


@converts("Flatten")
def flatten(c: Context, x: Value, *, axis: int) -> Value:
    c.require(-x.rank <= axis <= x.rank, f"the axis {axis} is out of range for rank {x.rank}")
    return c.reshape(x, shape=(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(c: Context, x: Value, axes: Ints | None = None) -> Value:
    chosen = {c.axis(axis, x.rank) for axis in c.ints([] if axes is None else axes)}
    chosen = chosen or {axis for axis, dim in enumerate(x.shape) if dim == 1}
    c.require(all(x.shape[axis] == 1 for axis in chosen), f"cannot squeeze {chosen} of {x.type}")
    return c.reshape(x, shape=[dim for axis, dim in enumerate(x.shape) if axis not in chosen])


@converts("Unsqueeze")
def unsqueeze(c: Context, x: Value, axes: Ints) -> Value:
    dims, added = list(x.shape), c.ints(axes)
    for axis in sorted(c.axes(added, x.rank + len(added))):
        dims.insert(axis, 1)
    return c.reshape(x, shape=dims)


@converts("Transpose")
def transpose(c: Context, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return c.transpose(x, perm=range(x.rank)[::-1] if perm is None else c.axes(perm, x.rank))


@converts("Expand")
def expand(c: Context, x: Value, shape: Value) -> Value:
    sizes = c.dims(shape)
    pairs = list(itertools.zip_longest(x.shape[::-1], sizes[::-1], fillvalue=1))[::-1]
    fits = all(new >= 0 and (1 in (old, new) or old == new) for old, new in pairs)
    c.require(fits, f"cannot broadcast {x.type} with {sizes}")
    return c.broadcast(x, shape=[new if old == 1 else old for old, new in pairs])


@converts("Concat")
def concat(c: Context, first: Value, *rest: Value, axis: int = 1) -> Value:
    axis = c.axis(axis, first.rank)
    return c.concat(first, *rest, axis=axis)


@converts("Split")
def split(
    c: Context,
    x: Value,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> Value | tuple[Value, ...]:
    axis, count = c.axis(axis, x.rank), len(c.source.outputs)
    extent = x.shape[axis]
    sizes = [] if split is None else c.dims(split)
    if not sizes:
        c.require(num_outputs in (None, count), f"num_outputs is {num_outputs}, not {count}")
        chunk = -(-extent // count) if c.opset >= 18 else extent // count
        sizes = [minimum(chunk, maximum(extent - i * chunk, 0)) for i in range(count)]
    fits = len(sizes) == count and sum(sizes) == extent and all(size >= 0 for size in sizes)
    c.require(fits, f"cannot split an extent of {extent} into {count} outputs of sizes {sizes}")
    return c.split(x, axis=axis, sizes=sizes)


@converts("Slice")
def slice_(
    c: Context,
    x: Value,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Value | None = None,
) -> Value:
    length, *others = (b.type.size if isinstance(b, Value) else len(b) for b in (starts, ends))
    chosen = c.axes(range(length) if axes is None else axes, x.rank)
    strides = [1] * length if steps is None else c.ints(steps)
    fits = {*others, len(chosen), len(strides)} == {length}
    c.require(fits, "starts, ends, axes and steps must have one length")
    c.require(0 not in strides, "a step is zero")
    if isinstance(starts, Value) and isinstance(ends, Value) and c.depends_on_data(starts):
        x = _spans(c, x, starts, ends, chosen, strides)
        starts, ends = [0 if step > 0 else -1 for step in strides], [_NO_END[-1]] * length
    firsts, lasts = c.dims(starts), c.dims(ends)
    ranges, flipped = [(0, dim, 1) for dim in x.shape], []
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        first, count = _picked(x.shape[axis], start, end, step)
        stride = abs(step) if count > 1 else 1
        if step < 0 and count > 1:
            first -= (count - 1) * stride
            flipped.append(axis)
        ranges[axis] = (first, first + (count - 1) * stride + 1, stride) if count else (0, 0, 1)
    y = c.slice(x, ranges=ranges)
    return c.flip(y, axes=sorted(flipped)) if flipped else y


def _spans(
    c: Context, x: Value, starts: Value, ends: Value, axes: Sequence[int], steps: Sequence[int]
) -> Value:
    """What lies between a start that is data and its end, clamped as `_picked` clamps them.

    Only its length is a deciding value, so one program serves a window at every offset.
    """
    extents = c.literal([x.shape[axis] for axis in axes], np.int64)
    is_backward = c.literal([step < 0 for step in steps], np.bool_)
    back = c.cast(is_backward, to=np.int64)

    def position(bound: Value) -> Value:
        return c.add(bound, c.where(c.less(bound, 0), extents, 0))

    starts, ends = (c.reshaped(c.as_type(each, np.int64), [len(axes)]) for each in (starts, ends))
    is_endless = c.and_(is_backward, c.or_(*(c.equal(ends, each) for each in _NO_END)))
    last = c.sub(extents, back)
    starts = c.min(c.max(position(starts), 0), last)
    ends = c.min(c.max(c.where(is_endless, -1, position(ends)), c.neg(back)), last)
    lows = c.add(c.where(is_backward, ends, starts), back)
    highs = c.add(c.where(is_backward, starts, ends), back)
    for i, (axis, size) in enumerate(zip(axes, c.dims(c.max(c.sub(highs, lows), 0)), strict=True)):
        x = c.dynamic_slice(x, as_scalar(c, crop(c, lows, {0: (i, i + 1)})), axis=axis, size=size)
    return x


def _picked(extent: int, start: int, end: int, step: int) -> tuple[int, int]:
    """The first position of a slice, and how many it has."""
    if step < 0 and any(same(end, each) for each in _NO_END):
        end = -extent - 1
    start, end = (each + extent if each < 0 else each for each in (start, end))
    # Unlike Python, ONNX clamps a start before the beginning to 0 when stepping backwards.
    last = extent if step > 0 else extent - 1
    start, end = minimum(maximum(start, 0), last), minimum(maximum(end, last - extent), last)
    return start, maximum(-((start - end) // step), 0)


@converts("Tile")
def tile(c: Context, x: Value, repeats: Value) -> Value:
    counts = c.dims(repeats)
    fits = len(counts) == x.rank and all(count >= 0 for count in counts)
    c.require(fits, f"cannot repeat {x.type} {counts} times")
    return c.tile(x, repeats=counts)


@converts("DepthToSpace")
def depth_to_space(c: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require_choice(c, "mode", mode, ("DCR", "CRD"))
    fits = x.rank == 4 and blocksize > 0 and x.shape[1] % blocksize**2 == 0
    c.require(fits, f"cannot move the channels of {x.type} into blocks of {blocksize}")
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    parts = (*block, channels) if mode == "DCR" else (channels, *block)
    perm = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    y = c.transpose(c.reshape(x, shape=(batch, *parts, height, width)), perm=perm)
    return c.reshape(y, shape=(batch, channels, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(c: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require_choice(c, "mode", mode, ("DCR", "CRD"))
    fits = x.rank == 4 and blocksize > 0 and all(dim % blocksize == 0 for dim in x.shape[2:])
    c.require(fits, f"cannot cut {x.type} into blocks of {blocksize}")
    batch, channels = x.shape[:2]
    height, width = (dim // blocksize for dim in x.shape[2:])
    blocks = c.reshape(x, shape=(batch, channels, height, blocksize, width, blocksize))
    y = c.transpose(blocks, perm=(0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return c.reshape(y, shape=(batch, channels * blocksize**2, height, width))


def pad_or_crop(
    c: Context,
    x: Value,
    amounts: Mapping[int, tuple[int, int]],
    fill: Value | float | None = None,
    mode: str = "constant",
) -> Value:
    """Adds a (before, after) to some axes. Negative amounts crop, before anything is added."""
    bounds, pads = {}, [(0, 0)] * x.rank
    for axis, (before, after) in amounts.items():
        extent = x.shape[axis] + before + after
        c.require(extent >= 0, f"cannot pad the axis {axis} of {x.type} by {before, after}")
        added = maximum(before, 0), maximum(after, 0)
        start, stop = added[0] - before, x.shape[axis] - (added[1] - after)
        if start < stop:
            bounds[axis], pads[axis] = (start, stop), added
        else:
            bounds[axis], pads[axis] = (0, 0), (extent, 0)
    kept = crop(c, x, bounds)
    if mode == "reflect":  # JAX traces each reflection
        growth = list(zip(kept.shape, map(sum, pads), strict=True))
        c.require_room("the result", map(sum, growth), x.dtype)
        c.require_nodes(sum(added // (extent - 1) for extent, added in growth if extent > 1))
    return kept if same(pads, [(0, 0)] * x.rank) else c.pad(kept, fill, pads=pads, mode=mode)


@converts("Pad")
def pad(
    c: Context,
    x: Value,
    pads: Ints,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str,
    value: float = 0,
) -> Value:
    require_choice(c, "mode", mode, ("constant", "edge", "reflect", "wrap"))
    flat, chosen = c.dims(pads), range(x.rank) if axes is None else c.axes(axes, x.rank)
    c.require(len(flat) == 2 * len(chosen), f"{len(chosen)} axes do not fit the pads {flat}")
    amounts = {axis: (flat[i], flat[len(chosen) + i]) for i, axis in enumerate(chosen)}
    if mode != "constant":
        return pad_or_crop(c, x, amounts, mode=mode)
    fill = (value or None) if constant_value is None else as_scalar(c, constant_value)
    return pad_or_crop(c, x, amounts, fill)


@converts("CenterCropPad")
def center_crop_pad(
    c: Context, x: Value, shape: Value, *, axes: Sequence[int] | None = None
) -> Value:
    extents, chosen = c.dims(shape), range(x.rank) if axes is None else c.axes(axes, x.rank)
    c.require(len(extents) == len(chosen), f"{len(chosen)} axes do not fit the shape {extents}")
    amounts = {}
    for axis, extent in zip(chosen, extents, strict=True):
        change = extent - x.shape[axis]
        before = change // 2 if change >= 0 else -(-change // 2)  # the odd element is at the end
        amounts[axis] = before, change - before
    return pad_or_crop(c, x, amounts)
