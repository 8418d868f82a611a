"""Padding masks, which exporters repeat for each query, kept as one row.

What is done to the result of a library call is a kernel of its own. With a one-row mask the same
can be done to the operands instead, in the kernel that computes them.
"""

from __future__ import annotations

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.pattern import AnyOf, Op, Scalar
from jaxgraph.rewrites.precision import HALF_TYPES
from jaxgraph.rewrites.rules import Declined, Outcome, rule

_DEEPEST_MASK = 6  # ops between the repetition and the attention


def _with_bias(bias: Op | str) -> list[Op]:
    operands = ("q", "k", "v", bias)
    return [Op("attention", *operands, *more, name="attention") for more in ((), ("visible",))]


@rule(*_with_bias("mask"), Op("where", "mask", Scalar(0), Op("attention")))
def one_row_mask(b: Builder, root: Node, mask: Value) -> Outcome:
    """Compute an attention mask for one query only, if it is the same for all."""
    row = _one_row(b, mask, _DEEPEST_MASK)
    if row is None or row is mask:
        return None
    operands = list(root.inputs)
    operands[3 if root.op == "attention" else 0] = row
    y = b.emit(root.op, *operands, like=root, **root.attrs)
    return y if y.type == root.output.type else Declined("the mask broadcasts the result")


def _one_row(b: Builder, value: Value, depth: int) -> Value | None:
    """The value with its last axis but one cut to one row, if all of its rows are equal."""
    if value.rank < 2 or value.shape[-2] == 1:
        return value
    if (literal := value.literal) is not None:
        row = literal[..., :1, :]
        return b.literal(row) if literal.size and (literal == row).all() else None
    node = value.producer
    if node is None or node.is_constant or not depth or not _works_row_by_row(node):
        return None
    rows = [_one_row(b, operand, depth - 1) for operand in node.inputs]
    if None in rows:
        return None
    shape = {"shape": (*value.shape[:-2], 1, value.shape[-1])} if node.op == "broadcast" else {}
    return b.emit(node.op, *rows, like=node, **{**node.attrs, **shape})


def _works_row_by_row(node: Node) -> bool:
    if node.op == "reduce_max":
        return node.attrs["keepdims"] and node.attrs["axes"] == (node.output.rank - 1,)
    return node.op == "broadcast" or (OPS[node.op].elementwise and not OPS[node.op].random)


_GUARDED = AnyOf(*_with_bias(Op("where", "empty", Scalar(0), "bias")))


@rule(Op("where", "empty", Scalar(0), _GUARDED))
def zero_attention_operands(b: Builder, root: Node, attention: Node, empty: Value) -> Outcome:
    """Where a whole example's attention is set to zero, zero its operands instead."""
    if attention.output.dtype not in HALF_TYPES.values():
        return None  # XLA fuses the `where` into its own product
    if set(empty.shape[-3:]) - {1} or root.output.type != attention.output.type:
        return Declined("the mask differs between heads or queries")
    if len(attention.output.uses) > 1:
        return Declined("the attention has another user")
    # Queries and keys too, so that no NaN in them gets through.
    operands = [b.where(empty, 0, x, like=root) for x in attention.inputs[:3]]
    return b.attention(*operands, *attention.inputs[3:], like=attention, **attention.attrs)
