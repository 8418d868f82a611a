"""Reshapes, transposes, slices and concatenations that merge, and pads that a window absorbs."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.types import compose, invert
from jaxgraph.ops.axes import lowest
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.helpers import made_by
from jaxgraph.rewrites.engine.pattern import Op, Uncrowded, is_crowded
from jaxgraph.rewrites.engine.rules import Declined, Outcome, rule

_MOST_PARTS = 64


def keeps_order(shape: Sequence[int], perm: Sequence[int]) -> bool:
    """Whether the transpose moves only axes of extent one, and so no element."""
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)


def run_ending_at(last: Node) -> list[Node]:
    """The nodes of one op that feed each other, first to last.

    Empty if it goes on, or is one node. Merged a pair at a time, a run of n nodes would hand its
    symbols on n times.
    """
    uses = last.output.uses
    if len(uses) == 1 and (user := next(iter(uses))[0]).op == last.op and user.is_used:
        return []
    run = [last]
    while (node := run[-1].inputs[0].producer) is not None and node.op == last.op:
        is_shared = len(node.output.uses) > 1
        # One with other users gives its symbols only if the pattern matched it.
        if is_crowded(node) or (is_shared and len(run) > 1):
            break
        run.append(node)
        if is_shared:
            break
    return run[::-1] if len(run) > 1 else []


@rule(Op("reshape", Op("reshape")))
def merge_reshapes(b: Builder, root: Node) -> Outcome:
    """reshape(reshape(x)) -> reshape(x), or x."""
    if not (run := run_ending_at(root)):
        return None
    x = run[0].inputs[0]
    return x if x.type == root.output.type else b.reshape(x, shape=root.output.shape)


@rule(Op("transpose", Op("transpose")))
def merge_transposes(b: Builder, root: Node) -> Outcome:
    """transpose(transpose(x)) -> transpose(x), or x."""
    if not (run := run_ending_at(root)):
        return None
    x, perm = run[0].inputs[0], functools.reduce(compose, [node.attrs["perm"] for node in run])
    return x if list(perm) == sorted(perm) else b.transpose(x, perm=perm)


@rule(Op("transpose"))
def transpose_as_reshape(b: Builder, root: Node) -> Outcome:
    """A transpose that moves no element is a reshape."""
    (x,) = root.inputs
    is_reshape = keeps_order(x.shape, root.attrs["perm"])
    return b.reshape(x, shape=root.output.shape) if is_reshape else None


@rule(Uncrowded("transpose", Op("reshape", Op("transpose", "x", name="first"), name="split")))
def transposes_around_split(b: Builder, root: Node, split: Node, first: Node, x: Value) -> Outcome:
    """transpose(reshape(transpose(x))) -> transpose(reshape(x)), if the reshape splits axes."""
    sizes = split.output.shape
    if (groups := _split_axes(first.output.shape, sizes)) is None:
        return None
    if len(first.output.uses) > 1 or len(split.output.uses) > 1:
        return Declined("a step has another user")
    order = [axis for source in invert(first.attrs["perm"]) for axis in groups[source]]
    parts = b.reshape(x, shape=[sizes[axis] for axis in order])
    return b.transpose(parts, perm=compose(invert(order), root.attrs["perm"]))


def _split_axes(old: Sequence[int], new: Sequence[int]) -> list[range] | None:
    """For each old axis, the new ones that it is cut into."""
    ends = [0]
    for size in old:
        stops = range(ends[-1], len(new) + 1)
        ends.append(next((i for i in stops if math.prod(new[ends[-1] : i]) == size), -1))
        if ends[-1] < 0:
            return None
    if not old or math.prod(new[ends[-1] :]) != 1:
        return None
    return list(map(range, ends[:-1], [*ends[1:-1], len(new)]))


def _bounds(indices: range) -> tuple[int, int, int]:
    if not indices:
        return 0, 0, 1
    return indices[0], indices[-1] + 1, indices.step if len(indices) > 1 else 1


@rule(Op("slice", Op("slice")))
def merge_slices(b: Builder, root: Node) -> Outcome:
    """slice(slice(x)) -> slice(x)."""
    if not (run := run_ending_at(root)):
        return None
    x = run[0].inputs[0]
    kept = list(map(range, x.shape))
    for node in run:
        kept = [each[slice(*then)] for each, then in zip(kept, node.attrs["ranges"], strict=True)]
    return b.slice(x, ranges=list(map(_bounds, kept)))


@rule(Uncrowded("slice", Op("concat", name="concat")))
def slice_of_concat(b: Builder, root: Node, concat: Node, memo: dict[Node, list[int]]) -> Outcome:
    """A slice that lies within one part of a concatenation is a slice of that part."""
    axis, ranges = concat.attrs["axis"], list(root.attrs["ranges"])
    start, stop, step = _bounds(range(*ranges[axis]))
    if start == stop:
        return None
    if concat not in memo:
        memo[concat] = [0, *itertools.accumulate(part.shape[axis] for part in concat.inputs)]
    offsets = memo[concat]
    index = bisect.bisect_right(offsets, start) - 1
    if stop > offsets[index + 1]:
        return Declined("the slice spans several parts")
    part = concat.inputs[index]
    if len(concat.output.uses) == 1:
        for other in concat.producers:
            if other is not part.producer:
                b.discard(other)
    elif len(concat.inputs) > _MOST_PARTS or made_by(part, "concat", "slice"):
        # Each of its slices would go through all of its parts, or down a whole chain of them.
        return Declined("the concatenation is computed anyway, and is wide or nested")
    ranges[axis] = start - offsets[index], stop - offsets[index], step
    return part if part.type == root.output.type else b.slice(part, ranges=ranges)


@rule(Op("concat"))
def concat_of_split(b: Builder, root: Node) -> Outcome:
    """concat(*split(x)) -> x."""
    if (split := made_by(root.inputs[0], "split")) is None:
        return None
    if len(root.inputs) != len(split.outputs) or tuple(root.inputs) != split.outputs:
        return Declined("these are not all of the split's parts, in order")
    if root.attrs["axis"] != split.attrs["axis"]:
        return Declined("the parts are joined along another axis")
    return split.inputs[0]


@rule(Op("split", Op("concat", name="concat")))
def split_of_concat(b: Builder, root: Node, concat: Node) -> Outcome:
    """split(concat(*parts)) -> parts."""
    axis = root.attrs["axis"]
    if axis != concat.attrs["axis"] or len(root.outputs) != len(concat.inputs):
        return None
    if root.attrs["sizes"] != tuple(part.shape[axis] for part in concat.inputs):
        return Declined("the split does not cut where the parts meet")
    for part, result in zip(concat.inputs, root.outputs, strict=True):
        if not result.uses and part.producer is not None:
            b.discard(part.producer)
    return concat.inputs


@rule(Op("concat"))
def drop_empty_parts(b: Builder, root: Node) -> Outcome:
    """Leave out the parts of a concatenation that have no elements, such as an empty cache."""
    parts = [part for part in root.inputs if part.shape[root.attrs["axis"]]]
    if len(parts) in (0, len(root.inputs)):
        return None
    for part in root.inputs:
        if not part.shape[root.attrs["axis"]] and part.producer is not None:
            b.discard(part.producer)
    return parts[0] if len(parts) == 1 else b.concat(*parts, **root.attrs)


@rule(Op(("conv", "max_pool", "average_pool", "sum_pool")), exact=False)
def pad_into_window(b: Builder, root: Node) -> Outcome:
    """conv(pad(x)) -> conv(x) with wider pads, and so for a pool, if their fills agree."""
    pad = made_by(root.inputs[0], "pad")
    if pad is None or is_crowded(root) or not pad.inputs[0].type.size:
        return None
    x, added = pad.inputs[0], list(pad.attrs["pads"])
    channel, batch = added.pop(-1 if root.attrs["channels_last"] else 1), added.pop(0)
    if any((*batch, *channel)):
        return Declined("the batch or the channels are padded")
    if pad.attrs["mode"] != "constant" or not _has_same_effect(root, x, _fill(pad)):
        return Declined(f"{root.op} pads with another value")
    attrs = {**root.attrs, "pads": np.add(root.attrs["pads"], added)}
    if root.op != "conv" and (attrs["pads"].max(1) >= attrs["window"]).any():
        return Declined("a window would hold nothing but padding")
    if root.op == "max_pool" and set(attrs["dilations"]) != {1}:
        return Declined("a window with gaps could hold nothing but padding")
    if root.op == "average_pool":
        if root.attrs["counted_pads"] != root.attrs["pads"]:
            return Declined("the pool does not count its own padding")
        attrs["counted_pads"] = attrs["pads"]
    return b.emit(root.op, x, *root.inputs[1:], **attrs)


def _fill(pad: Node) -> np.ndarray | None:
    return pad.inputs[1].literal if len(pad.inputs) > 1 else np.zeros((), pad.output.dtype)


def _has_same_effect(windowed: Node, x: Value, fill: np.ndarray | None) -> bool:
    if fill is None:
        return False
    if windowed.op != "max_pool":
        return bool(fill == 0)
    # A zero never wins against a relu's result.
    return bool(fill == lowest(x.dtype) or (fill == 0 and made_by(x, "relu") is not None))
