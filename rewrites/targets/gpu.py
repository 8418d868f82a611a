"""Attention on a GPU. A rule chooses cuDNN's kernel, since without cuDNN it cannot be traced.

What is done to the result of a library call is a kernel of its own. With a mask of one row the same
can be done to the operands instead, in the kernel that computes them.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.engine.pattern import AnyOf, Op, Scalar
from jaxgraph.rewrites.engine.rules import HALF_TYPES, Declined, Outcome, RuleContext, rule

_LARGEST_HEAD = 128  # on every GPU that has the kernel
# In float32, a bias of this size rounds away any score below 32.
_ABSORBING = 2.0**29
# This far below the row's top a key has no weight, and the kernel's exponents are still accurate.
_FLOOR = -(2.0**24)

# The kernel's bias, the rows whose scores are lost, and those that are to be zeros.
_Mask = tuple[Value, Value, Value | None]


@rule(Op("attention"), exact=False)
def attention_to_cudnn(
    b: Builder, root: Node, memo: dict[Any, _Mask], context: RuleContext
) -> Outcome:
    """Run half-precision attention in cuDNN's fused kernel, which never stores the scores.

    The kernel only adds a mask, so a score that is NaN or infinite then makes its row NaN, even
    where the model overwrote it.
    """
    q, k, v, *bias = root.inputs[:4]
    if q.dtype not in HALF_TYPES.values():
        return Declined(f"cuDNN's kernel takes bfloat16 or float16, not {q.dtype}")
    if root.attrs.get("softcap"):
        return Declined("cuDNN's kernel does not cap the scores")
    if root.attrs["scale"] <= 0:
        return Declined("the scale is not positive")
    if not (q.type.size and k.type.size):
        return Declined("an operand is empty")
    size = q.shape[3]
    if size % 8 or size > _LARGEST_HEAD or v.shape[3] != size:
        return Declined(f"the heads are not of one size, a multiple of 8 up to {_LARGEST_HEAD}")
    # Not every version of cuDNN takes these, and a refusal would fail the whole compilation.
    if k.shape[2] == 1 or (bias and k.shape[2] % 2):
        return Declined("there is one key, or a bias and an odd number of keys")
    if (reason := context.why_no_cudnn()) is not None:
        return Declined(reason)
    scale = root.attrs["scale"]
    if not bias:
        return b.cudnn_attention(q, k, v, scale=scale, like=root)
    key = (bias[0], q.dtype, q.shape[2], k.shape[2], root.attrs.get("zero_masked_rows", False))
    if key not in memo or not memo[key][0].uses:
        memo[key] = _mask(b, root, *key)
    distances, lost, masked = memo[key]
    # A row that a finite mask covers whole is uniform in the model.
    q = b.where(lost, 0, q, like=root)
    if masked is not None and masked.shape[1:3] == (1, 1):
        v, masked = b.where(masked, 0, v, like=root), None  # fuses into what computes v
    y = b.cudnn_attention(q, k, v, distances, scale=scale, like=root)
    return y if masked is None else b.where(masked, 0, y, like=root)


def _mask(
    b: Builder, root: Node, bias: Value, half: np.dtype, queries: int, keys: int, zeroes: bool
) -> _Mask:
    """The usual masks overflow in half precision. Distances from each row's top act the same.

    Layers share this work. Inside the op, it would bring every layer's names to each one's kernels.
    """
    emit = functools.partial(b.emit, like=bias.producer or root)
    if bias.dtype.itemsize < 4:
        bias = emit("cast", bias, to=np.float32)
    if bias.rank < 4:
        bias = emit("reshape", bias, shape=(1,) * (4 - bias.rank) + bias.shape)
    top = emit("reduce_max", bias, axes=[3], keepdims=True)
    lost = emit("greater_equal", emit("abs", top), _ABSORBING)
    distances = emit("max", emit("sub", bias, top), max(_FLOOR, float(jnp.finfo(half).min)))
    masked = None
    if zeroes:  # otherwise such a row is NaN by now, as it should be
        masked = emit("equal", top, -np.inf)
        distances = emit("where", masked, 0, distances)
    distances = emit("cast", distances, to=half)
    return emit("broadcast", distances, shape=(*bias.shape[:2], queries, keys)), lost, masked


_DEEPEST_MASK = 7  # ops between the repetition and the attention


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
