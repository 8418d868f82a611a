"""Padding rules of the ops that no identity can mask: those that count, and those with windows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jaxgraph.ir.dims import is_open, same
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.axes import Shape, lowest, zero
from jaxgraph.rewrites.engine.helpers import made_by
from jaxgraph.rewrites.padding.moves import fixed_pads, shifted
from jaxgraph.rewrites.padding.padder import Padder, pads


def _widened(p: Padder, x: Value) -> Value:
    """In the type that the ops sum it in."""
    if x.type.is_integer:
        return p.cast(x, to=np.uint64 if x.dtype.kind == "u" else np.int64)
    return p.cast(x, to=np.float32) if x.dtype.itemsize < 4 else x


def _mean(p: Padder, x: Value, shape: Shape, axes: Sequence[int], keepdims: bool = True) -> Value:
    sizes = {axis: shape[axis] for axis in axes}
    total = p.reduce_sum(p.masked(x, sizes, 0), axes=axes, keepdims=keepdims)
    return p.div(total, p.size(math.prod(sizes.values()), x.dtype))


def _is_over_open_axes(node: Node, axes: Sequence[int]) -> bool:
    return any(is_open(node.inputs[0].shape[axis]) for axis in axes)


def _spatial_axes(node: Node) -> range:
    rank = node.inputs[0].rank
    return range(1, rank - 1) if node.attrs.get("channels_last", True) else range(2, rank)


@pads("reduce_mean")
def reduce_mean(p: Padder, node: Node) -> Value | None:
    if not _is_over_open_axes(node, node.attrs["axes"]):
        return None
    (x,) = node.inputs
    return p.cast(_mean(p, _widened(p, p[x]), x.shape, **node.attrs), to=x.dtype)


def _normalized(p: Padder, x: Value, variance: Value, epsilon: float) -> Value:
    return p.mul(x, p.reciprocal(p.sqrt(p.add(variance, epsilon))))


def _with_affine(p: Padder, y: Value, affine: Sequence[Value], dtype: np.dtype) -> Value:
    for op, operand in zip(("mul", "add"), affine, strict=False):
        y = p.emit(op, y, p.cast(operand, to=y.dtype))
    return p.cast(y, to=dtype)


@pads("layer_norm", "rms_norm")
def norm(p: Padder, node: Node) -> Value | None:
    if not _is_over_open_axes(node, axes := node.attrs["axes"]):
        return None
    (x, *affine), shape = p.operands(node), node.output.shape
    y = _widened(p, x)
    if node.op == "layer_norm":
        y = p.sub(y, _mean(p, y, shape, axes))
    y = _normalized(p, y, _mean(p, p.mul(y, y), shape, axes), node.attrs["epsilon"])
    return _with_affine(p, y, affine, x.dtype)


@pads("group_norm")
def group_norm(p: Padder, node: Node) -> Value | None:
    if not _is_over_open_axes(node, spatial := _spatial_axes(node)):
        return None
    (x, *affine), groups = p.operands(node), node.attrs["groups"]
    axis = x.rank - 1 if node.attrs["channels_last"] else 1
    batch, channels = x.shape[0], x.shape[axis]

    def group_mean(values: Value) -> Value:
        by_channel = _mean(p, values, node.output.shape, spatial)
        rows = p.reshape(by_channel, shape=(batch, groups, channels // groups))
        means = p.broadcast(p.reduce_mean(rows, axes=[2], keepdims=True), shape=rows.shape)
        return p.reshape(means, shape=by_channel.shape)

    y = _widened(p, x)
    y = p.sub(y, group_mean(y))
    y = _normalized(p, y, group_mean(p.mul(y, y)), node.attrs["epsilon"])
    vectors = [p.reshape(each, shape=(channels, *(1,) * (x.rank - axis - 1))) for each in affine]
    return _with_affine(p, y, vectors, x.dtype)


def _window_input(p: Padder, node: Node, x: Value, fill: Value | np.ndarray) -> Value:
    """`x` with `fill` wherever a true window can look beyond it, and its open pads before."""
    window = node.attrs.get("window") or node.inputs[1].shape[2:]
    sizes, befores = {}, {}
    for axis, (before, after) in zip(_spatial_axes(node), node.attrs["pads"], strict=True):
        # Winograd's tiles and cuDNN's FFTs read more than a window, on any of the spatial axes.
        if max(window) > 1 or not same(after, 0):
            sizes[axis] = node.inputs[0].shape[axis]
        if is_open(before):
            befores[axis] = before
    return shifted(p, p.masked(x, sizes, fill), befores, fill)


@pads("conv", "image_patches", "max_pool", "sum_pool")
def windowed(p: Padder, node: Node) -> Value:
    x, *rest = p.operands(node, masked=False)
    identity = lowest if node.op == "max_pool" else zero
    x = _window_input(p, node, x, rest[0] if node.op == "image_patches" else identity(x.dtype))
    return p.again(node, x, *rest, pads=fixed_pads(p, node.attrs["pads"]))


@pads("average_pool")
def average_pool(p: Padder, node: Node) -> Value:
    b, attrs, (x,) = p.shared, dict(node.attrs), node.inputs
    counted, pads, wide = attrs.pop("counted_pads"), attrs.pop("pads"), _widened(p, p[x])
    wide = _window_input(p, node, wide, zero(wide.dtype))
    total = p.fit(
        p.sum_pool(wide, pads=fixed_pads(p, pads), **attrs),
        node.output.shape,
    )
    divisor = b.literal(1, np.int32)
    for i, (axis, (before, after)) in enumerate(zip(_spatial_axes(node), counted, strict=True)):
        # Each window's taps, as offsets from where the counted elements begin.
        starts = b.mul(p.positions(node.output.shape[axis]), attrs["strides"][i])
        starts = b.add(b.reshape(starts, shape=(*starts.shape, 1)), p.size(before - pads[i][0]))
        taps = b.add(starts, np.arange(attrs["window"][i], dtype=np.int32) * attrs["dilations"][i])
        is_counted = b.and_(
            b.greater_equal(taps, 0), b.less(taps, p.size(before + x.shape[axis] + after))
        )
        counts = b.max(b.reduce_sum(b.cast(is_counted, to=np.int32), axes=[1], keepdims=False), 1)
        counts = b.reshape(counts, shape=(*counts.shape, *(1,) * (x.rank - axis - 1)))
        divisor = b.mul(divisor, counts)
    return p.cast(p.div(total, b.cast(divisor, to=total.dtype)), to=x.dtype)


@pads("grid_sample")
def grid_sample(p: Padder, node: Node) -> Value | None:
    if not any(map(is_open, image := node.inputs[0].shape[2:])):
        return None
    return p.again(node, *p.operands(node), *map(p.size, image))


@pads("attention")
def attention(p: Padder, node: Node) -> Value:
    """A kernel may only add its mask, so the padding's keys are zeros as well as masked."""
    (q, k, v, *masks), keys = p.operands(node), node.inputs[1].shape[2]
    if is_open(keys):
        k, v = (p.masked(each, {2: keys}, 0) for each in (k, v))
        masks = [p.fit_axis(x, x.rank - 1, keys) if x.shape[-1:] > (1,) else x for x in masks]
        # Layers share the bias, and this must not bring each one's names to the others' kernels.
        b, is_key = p.shared, p.is_true(keys)
        if guard := _guard_of_masked_rows(node):  # stays on top, where the GPU's rules look for it
            is_masked, row, bias = p.operands(guard)
            bias = b.where(
                is_masked,
                row,
                b.where(is_key, p.fit_axis(bias, bias.rank - 1, keys), -np.inf),
                like=guard,
            )
            masks[0] = p.fit(bias, masks[0].shape)
        else:
            masks[:1] = [b.where(is_key, masks[0] if masks else b.literal(0, np.float32), -np.inf)]
    return p.again(node, q, k, v, *masks)


def _guard_of_masked_rows(attention: Node) -> Node | None:
    """The `where` that replaces whole rows of the bias, if those of the result are replaced too."""
    guard = made_by(attention.inputs[3], "where") if len(attention.inputs) > 3 else None
    if guard is None or not same(guard.inputs[0].shape[-1:], (1,)):
        return None
    is_masked, _, bias = guard.inputs
    is_replaced = all(
        user.op == "where" and position == 2 and user.inputs[0] is is_masked
        for user, position in attention.output.uses
    )
    return (
        guard
        if is_replaced and same(bias.shape, guard.output.shape) and is_open(bias.shape[-1])
        else None
    )


@pads("top_k")
def top_k(p: Padder, node: Node) -> Sequence[Value]:
    """Of equal values the earlier comes first, so padding that ties with the last loses."""
    (x,), axis = p.operands(node), node.attrs["axis"]
    return p.again(node, x, k=min(p.capacity(node.attrs["k"]), x.shape[axis]))


@pads("rnn", "gru", "lstm")
def recurrent(p: Padder, node: Node) -> Sequence[Value] | None:
    """The true number of steps is one more limit on each sequence's length."""
    if not is_open(steps := node.inputs[0].shape[0]):
        return None
    operands, position = p.operands(node), 3 if node.op == "rnn" else 4
    if len(operands) > position:
        lengths = p.min(operands[position], p.size(steps, operands[position].dtype))
    else:
        lengths = p.broadcast(p.size(steps), shape=operands[0].shape[1:2])
    return p.again(node, *operands[:position], lengths, *operands[position + 1 :])


@pads("uint8_parameters")
def uint8_parameters(p: Padder, node: Node) -> Sequence[Value]:
    (masked,) = p.operands(node)
    p.mask_for_all(node.inputs[0], masked)
    return p.again(node, masked)
