"""Padding rules of the ops that make or move elements. They work at run-time offsets."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxgraph.ir.dims import is_open, same
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.axes import Shape
from jaxgraph.ops.builder import Operand
from jaxgraph.rewrites.padding.padder import Padder, pads
from jaxgraph.rewrites.padding.reshaping import regroup


@pads("broadcast", "iota", "nonzero", "random_normal", "random_uniform", "resample")
def at_capacity(p: Padder, node: Node) -> Value:
    """These ops' first elements do not depend on how many there are, or are random anyway."""
    return p.again(node, *p.operands(node))


@pads("sizes")
def sizes(p: Padder, node: Node) -> Value:
    values, shape = node.attrs["values"], node.attrs["shape"]
    items = [p.reshape(p.size(each, np.int64), shape=[1]) for each in values]
    return p.cast(p.reshape(p.concat(*items, axis=0), shape=shape), to=node.output.dtype)


@pads("table")
def table(p: Padder, node: Node) -> Value | None:
    if p.is_body:
        return None
    p.bucket.tables.append(node)
    return p.graph.add_input(p.type_of(node.output), "table")


@pads("reshape")
def reshape(p: Padder, node: Node) -> Value:
    y, factors = regroup(p, *p.unmerged(node.inputs[0]), node.output.shape, may_merge=True)
    p.leave_merged(node.output, y, factors)
    return y


@pads("concat")
def concat(p: Padder, node: Node) -> Value:
    """Each part that follows padding is written again, where the true elements end."""
    parts, axis = p.operands(node), node.attrs["axis"]
    has_room = parts[0].shape[axis] == p.capacity(node.output.shape[axis])
    if len(parts) == 2 and parts[0] in p.zeroed and has_room:
        length = p.size(node.inputs[0].shape[axis])
        p.zeroed.add(y := p.write_at(parts[0], _zeroed(p, node.inputs[1]), length, axis=axis))
        return y
    y = p.concat(*parts, axis=axis)
    starts = itertools.accumulate((value.shape[axis] for value in node.inputs), initial=0)
    for part, start in zip(parts, starts, strict=False):
        if is_open(start):
            y = p.fit_axis(y, axis, max(y.shape[axis], p.capacity(start) + part.shape[axis]))
            y = p.dynamic_update(y, part, p.size(start), axis=axis)
    return y


@pads("append_to_cache")
def append_to_cache(p: Padder, node: Node) -> Value:
    cache, _, lengths = p.operands(node)
    cache = p.fit(cache, node.output.shape)
    y = p.again(node, cache, _zeroed(p, node.inputs[1]), lengths)
    if cache in p.zeroed:
        p.zeroed.add(y)
    return y


def _zeroed(p: Padder, value: Value) -> Value:
    return p.masked(p[value], dict(enumerate(value.shape)), np.zeros((), value.dtype))


def _window(p: Padder, x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    """`count` elements from `start` on. XLA would move a window that overhangs, so none does."""
    span, first = max((p.capacity(count) - 1) * step + 1, 0), p.capacity(start)
    x = p.fit_axis(x, axis, max(x.shape[axis], first + span))
    if is_open(start):
        x, first = p.dynamic_slice(x, p.size(start), axis=axis, size=span), 0
    ranges = [
        (first, first + span, step) if i == axis else (0, n, 1) for i, n in enumerate(x.shape)
    ]
    return p.slice(x, ranges=ranges)


@pads("slice")
def slice_(p: Padder, node: Node) -> Value:
    x, sizes = p[node.inputs[0]], node.inputs[0].shape
    for axis, (start, stop, step) in enumerate(node.attrs["ranges"]):
        if not same((start, stop, step), (0, sizes[axis], 1)):
            x = _window(p, x, axis, start, node.output.shape[axis], int(step))
    return x


@pads("dynamic_slice")
def dynamic_slice(p: Padder, node: Node) -> Value:
    """The true window lies inside, but its padding may overhang, and XLA would then move it."""
    (x, start), axis, size = p.operands(node), node.attrs["axis"], node.attrs["size"]
    if is_open(size):
        x = p.fit_axis(x, axis, x.shape[axis] + p.capacity(size))
    return p.again(node, x, start)


@pads("split")
def split(p: Padder, node: Node) -> Sequence[Value] | None:
    axis, sizes = node.attrs["axis"], node.attrs["sizes"]
    if not any(map(is_open, (*sizes, node.inputs[0].shape[axis]))):
        return None
    starts, x = itertools.accumulate(sizes, initial=0), p[node.inputs[0]]
    return [_window(p, x, axis, *part) for part in zip(starts, sizes, strict=False)]


@pads("flip")
def flip(p: Padder, node: Node) -> Value:
    x, b = p[node.inputs[0]], p.shared
    for axis in node.attrs["axes"]:
        if is_open(size := node.output.shape[axis]):
            x = p.gather(x, b.sub(p.size(size - 1), p.positions(size)), axis=axis)
        else:
            x = p.flip(x, axes=[axis])
    return x


@pads("tile")
def tile(p: Padder, node: Node) -> Value:
    x, repeats = p[node.inputs[0]], list(node.attrs["repeats"])
    for axis, (old, new) in enumerate(zip(node.inputs[0].shape, node.output.shape, strict=True)):
        if is_open(old) and not same(repeats[axis], 1):
            x, repeats[axis] = (
                p.gather(x, p.shared.mod(p.positions(new), p.size(old)), axis=axis),
                1,
            )
    return p.tile(x, repeats=p.bucket.shape(repeats))


@pads("repeat")
def repeat(p: Padder, node: Node) -> Value:
    return p.again(node, p[node.inputs[0]], count=int(node.attrs["count"]))


def shifted(p: Padder, x: Value, amounts: Mapping[int, int], fill: Operand) -> Value:
    """`x` with a number of `fill`s before some axes that is known only at run time."""
    for axis, amount in amounts.items():
        most = p.capacity(amount)
        pads = [(most, most) if i == axis else (0, 0) for i in range(x.rank)]
        start, size = p.shared.sub(most, p.size(amount)), x.shape[axis] + most
        x = p.dynamic_slice(p.pad(x, fill, pads=pads, mode="constant"), start, axis=axis, size=size)
    return x


@pads("pad")
def pad(p: Padder, node: Node) -> Value:
    x, *given = p.operands(node)
    sizes, mode = node.inputs[0].shape, node.attrs["mode"]
    amounts = {i: each for i, each in enumerate(node.attrs["pads"]) if not same(each, (0, 0))}
    if mode != "constant":
        for axis, (before, _) in amounts.items():
            offsets = p.shared.sub(p.positions(node.output.shape[axis]), p.size(before))
            x = p.gather(x, _folded_back(p, offsets, sizes[axis], mode), axis=axis)
        return x
    fill = given[0] if given else np.zeros((), x.dtype)
    x = p.masked(x, {i: sizes[i] for i, (_, after) in amounts.items() if not same(after, 0)}, fill)
    x = shifted(p, x, {i: before for i, (before, _) in amounts.items() if is_open(before)}, fill)
    return p.again(node, x, *given, pads=fixed_pads(p, node.attrs["pads"]))


def fixed_pads(p: Padder, pads: Sequence[Shape]) -> list[tuple[int, int]]:
    """What is left to pad once the open amounts before have been `shifted` in."""
    return [(0 if is_open(before) else int(before), p.capacity(after)) for before, after in pads]


def _folded_back(p: Padder, offsets: Value, size: int, mode: str) -> Value:
    b = p.shared
    if mode == "wrap":
        return b.mod(offsets, p.size(size))
    if mode == "edge" or same(size, 1):
        return b.min(b.max(offsets, 0), p.size(size - 1))
    period = p.size(2 * size - 2)
    phase = b.mod(offsets, period)
    return b.min(phase, b.sub(period, phase))


def _resolved(p: Padder, indices: Value, sizes: Shape) -> Value:
    """Indices that count from the true end, and that miss the padding too if they miss the tensor.

    `sizes` has the one axis's, or that for each column.
    """
    if not any(map(is_open, sizes)):
        return indices
    dtype = np.int32 if indices.dtype == np.int32 else np.int64
    extents = [p.shared.reshape(p.size(size, dtype), shape=[1]) for size in sizes]
    shape = [len(sizes)] if len(sizes) > 1 else []
    extent = p.shared.reshape(p.shared.concat(*extents, axis=0), shape=shape)
    indices = p.cast(indices, to=dtype)
    indices = p.where(p.less(indices, 0), p.add(indices, extent), indices)
    is_inside = p.and_(p.greater_equal(indices, 0), p.less(indices, extent))
    return p.where(is_inside, indices, _outside(p, sizes, dtype))


def _outside(p: Padder, sizes: Shape, dtype: np.typing.DTypeLike) -> np.ndarray:
    return np.array(max(p.bucket.shape(sizes)), dtype)


def _indexed_sizes(node: Node) -> Shape:
    x, indices = (value.shape for value in node.inputs[:2])
    if "axis" in node.attrs:
        return (x[node.attrs["axis"]],)
    return x[node.attrs.get("batch_dims", 0) :][: indices[-1]]


@pads("gather", "gather_elements", "gather_nd")
def gather(p: Padder, node: Node) -> Value | None:
    if not any(map(is_open, sizes := _indexed_sizes(node))):
        if node.inputs[1] not in p.sized or not any(map(is_open, node.inputs[1].shape)):
            return None
        # Positions may count past a table's end in the padding, which NumPy would not fold.
        x, indices = p.operands(node)
        extents = np.array(sizes if len(sizes) > 1 else sizes[0], np.int64)
        return p.again(node, x, p.mod(p.cast(indices, to=np.int64), extents))
    x, indices = p.operands(node)
    known = indices.literal
    if known is None or known.min(initial=0) < 0:  # the importer has guarded the known ones
        indices = _resolved(p, indices, sizes)
    return p.again(node, x, indices)


@pads("scatter_elements", "scatter_nd")
def scatter(p: Padder, node: Node) -> Value:
    """The padding's updates go out of range, where they are dropped."""
    (x, indices, updates), sizes = p.operands(node), _indexed_sizes(node)
    indices = _resolved(
        p, indices if indices.dtype == np.int32 else p.cast(indices, to=np.int64), sizes
    )
    true_sizes = dict(enumerate(node.inputs[1].shape))
    return p.again(
        node, x, p.masked(indices, true_sizes, _outside(p, sizes, indices.dtype)), updates
    )
