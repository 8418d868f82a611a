"""Channels-last layout, in small steps that each leave a runnable graph.

Each convolution or pool is wrapped in two transposes. The second sinks through whatever follows
until it meets the first of the next, and the two cancel. Every moved op is rebuilt `like=` itself,
so no symbols spread.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.types import Permutation, compose, invert
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import as_tuple, ops_with
from jaxgraph.rewrites.engine.helpers import rearranged, recipe, settled
from jaxgraph.rewrites.engine.pattern import After, Const, Op, is_crowded, newest_users
from jaxgraph.rewrites.engine.rules import Declined, Outcome, rule
from jaxgraph.rewrites.simplify.shapes import keeps_order

_CUBLAS_MULTIPLE = 8  # XLA pads the axes of 16-bit matrices to this, and of 8-bit ones to half
_NARROW = 64  # up to this, the padding would be much of the weight
_TIED = "...mk,...nk->...mn"


@functools.cache
def _to_last(rank: int) -> Permutation:
    return (0, *range(2, rank), 1)


@functools.cache
def _to_first(rank: int) -> Permutation:
    return invert(_to_last(rank))


@rule(Op(("conv", "max_pool", "average_pool", "sum_pool")), exact=False)
def channels_last(b: Builder, root: Node) -> Outcome:
    """Run a convolution or a pool with its channels last."""
    if root.attrs["channels_last"]:
        return None
    x, *rest = root.inputs
    if root.op != "conv" and x.producer is None:
        return Declined("turning an input would cost more than pooling it as it is")
    if root.op == "conv":
        rest[0] = rearranged(b, "transpose", rest[0], perm=(*range(2, x.rank), 1, 0))
    # A transpose of the model's own is left for `merge_transposes`, which hands its name on.
    if x.producer is not None and _is_to_first(x) and not x.producer.symbols:
        x = x.producer.inputs[0]
    else:
        x = b.transpose(x, perm=_to_last(x.rank))
    y = b.emit(root.op, x, *rest, like=root, **{**root.attrs, "channels_last": True})
    return b.transpose(y, perm=_to_first(x.rank))


@rule(Op("conv"), exact=False)
def kernel_outputs_first(b: Builder, root: Node) -> Outcome:
    """Store a channels-last kernel as O...I, or XLA transposes it for cuDNN on every run."""
    if not root.attrs["channels_last"] or root.attrs.get("outputs_first"):
        return None
    x, kernel, *bias = root.inputs
    kernel = rearranged(b, "transpose", kernel, perm=(x.rank - 1, *range(x.rank - 1)))
    return b.conv(x, kernel, *bias, like=root, **root.attrs, outputs_first=True)


@rule(Op(("matmul", "einsum", "integer_matmul"), "x", Const()), exact=False)
def align_weight(b: Builder, root: Node, x: Value) -> Outcome:
    """Pad a 16-bit or 8-bit matrix to multiples of 8, or XLA pads it for cuBLAS on every run."""
    weight = root.inputs[1]
    if weight.constant is None or weight.rank != 2 or weight.dtype.itemsize > 2:
        return None
    if root.attrs.get("equation", _TIED) != _TIED:
        return None
    if x.shape[-1] != weight.shape[root.op == "einsum"]:  # an einsum may broadcast
        return None
    extra = [-size % _CUBLAS_MULTIPLE if size > _NARROW else 0 for size in weight.shape]
    if not any(extra):
        return None
    if depth := extra[root.op == "einsum"]:
        x = b.pad(x, pads=[(0, 0)] * (x.rank - 1) + [(0, depth)], mode="constant")
    padded = recipe("pad", weight.constant, pads=tuple((0, n) for n in extra), mode="constant")
    y = b.emit(root.op, x, b.constant(settled(padded)), like=root, **root.attrs)
    if y.shape == root.output.shape:
        return y
    return b.slice(y, ranges=[(0, size, 1) for size in root.output.shape])


@rule(Op("integer_matmul", "x", Const()))
def integer_weight_outputs_first(b: Builder, root: Node, x: Value) -> Outcome:
    """Store an 8-bit matrix transposed, or XLA transposes it for the tensor cores on every run."""
    if root.inputs[1].rank != 2:
        return None
    weight = rearranged(b, "transpose", root.inputs[1], perm=(1, 0))
    return b.transposed_integer_matmul(x, weight, like=root)


@rule(After("transpose", ops_with("elementwise")))
def sink_transpose(b: Builder, root: Node) -> Outcome:
    """op(to_first(x), ...) -> to_first(op(x, ...)) for an elementwise op."""
    shape = root.output.shape
    lead = next((v for v in root.inputs if v.shape == shape and _is_to_first(v)), None)
    if lead is None:
        return None
    if not all(_turns_freely(value, len(shape)) for value in root.inputs):
        return Declined("another operand would need a transpose of its own")
    operands = [_turned(b, value, len(shape), root) for value in root.inputs]
    y = b.emit(root.op, *operands, like=root, **root.attrs)
    return b.transpose(y, perm=_to_first(len(shape)), like=lead.producer)


@rule(After("transpose", ops_with("any_layout")), exact=False)
def sink_transpose_along_axes(b: Builder, root: Node) -> Outcome:
    """op(to_first(x)) -> to_first(op(x)) for an op with axes, which are renumbered."""
    data = [value for value in root.inputs if value.rank == root.inputs[0].rank]
    lead = next(filter(_is_to_first, data), None)
    if lead is None or root.attrs.get("channels_last"):
        return None
    if not all(_turns_freely(value, lead.rank) for value in data):
        return Declined("another operand would need a transpose of its own")
    perm = _to_first(lead.rank)
    operands = [*(_turned(b, value, lead.rank, root) for value in data), *root.inputs[len(data) :]]
    attrs = {name: _renumbered(name, value, perm) for name, value in root.attrs.items()}
    results = b.emit(root.op, *operands, like=root, **attrs)
    if not attrs.get("keepdims", True):
        kept = [axis for axis in perm if axis not in attrs["axes"]]
        perm = tuple(sorted(kept).index(axis) for axis in kept)
    return [b.transpose(y, perm=perm, like=lead.producer) for y in as_tuple(results)]


def _renumbered(name: str, value: Any, perm: Permutation) -> Any:
    if name == "axis":
        return perm[value]
    if name == "axes":
        return sorted(compose(perm, value))
    if name == "channels_last":
        return True
    return compose(value, invert(perm)) if name in ("ranges", "pads") else value


def _is_to_first(value: Value) -> bool:
    node = value.producer
    if node is None or node.op != "transpose" or value.rank < 3 or is_crowded(node):
        return False
    return node.attrs["perm"] == _to_first(value.rank)


def _padded(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _twin(value: Value, rank: int) -> Value | None:
    """The same tensor with its channels last, if the graph has it already."""
    if value.rank != rank:
        return None
    if value.producer is not None and _is_to_first(value):
        return value.producer.inputs[0]
    # At rank 3 the two transposes are one, so an op would turn back and forth for ever.
    perm = _to_last(rank)
    users = (user for user in newest_users(value) if user.op == "transpose" and rank > 3)
    return next((user.output for user in users if user.attrs["perm"] == perm), None)


def _turns_freely(value: Value, rank: int) -> bool:
    """Whether the value can have its channels last without another transpose at run time."""
    if value.constant is not None or _twin(value, rank) is not None:
        return True
    return keeps_order(_padded(value.shape, rank), _to_last(rank))


def _turned(b: Builder, value: Value, rank: int, user: Node) -> Value:
    perm, shape = _to_last(rank), _padded(value.shape, rank)
    if (twin := _twin(value, rank)) is not None:
        return twin
    if value.type.size == 1:
        return value
    if value.constant is None:
        # A padding mask has no name, and must not gather those of all its users.
        is_nameless = value.producer is not None and not value.producer.symbols
        return b.reshape(
            value, shape=compose(shape, perm), like=value.producer if is_nameless else user
        )
    # Folded here: left as a node, a transpose that is its own inverse would sink for ever.
    padded = recipe("reshape", value.constant, shape=shape)
    return b.constant(settled(recipe("transpose", padded, perm=perm)))
