"""Attention on a GPU. A rule chooses cuDNN's kernel, since without cuDNN it cannot be traced.

What is done to the result of a library call is a kernel of its own. With a mask of one row the same
can be done to the operands instead, in the kernel that computes them, or else after the next dot.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.attention import factor_for_queries
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.engine.helpers import is_costly_to_copy, made_by, number
from jaxgraph.rewrites.engine.pattern import AnyOf, Const, Op, Scalar
from jaxgraph.rewrites.engine.rules import HALF_TYPES, Declined, Outcome, RuleContext, rule
from jaxgraph.rewrites.targets import masks
from jaxgraph.rewrites.targets.state import is_cache

_LARGEST_HEAD = 128  # on every GPU that has the kernel
# In float32, a bias of this size rounds away any score below 32.
_ABSORBING = 2.0**29

# The kernel's bias, the rows whose scores are lost, and those that are to be zeros.
_Mask = tuple[Value, Value | None, Value | None]


@rule(Op("attention"), exact=False)
def attention_to_cudnn(
    b: Builder, root: Node, memo: dict[Any, Any], context: RuleContext
) -> Outcome:
    """Run half-precision attention in cuDNN's fused kernel, which never stores the scores.

    What is provably causal, or a length, is passed as such, so that the kernel skips the hidden
    keys. Any other mask it only adds, which would not hide a NaN that the model overwrites.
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
    known = masks.Structure(is_complete=True)
    if bias:
        key: Any = (_unguarded(root), q.shape[2], k.shape[2])
        known = memo[key] = memo.get(key) or masks.structure(*key)
    if known.lengths and context.weight_split:  # JAX would not split the lengths
        known = masks.Structure(known.is_causal)
    # Not every version of cuDNN takes these, and a refusal would fail the whole compilation.
    if k.shape[2] == 1 or (not known.is_complete and k.shape[2] % 2):
        return Declined("there is one key, or a bias and an odd number of keys")
    visible = next(iter(root.inputs[4:]), None)
    if visible is not None and masks.hides_all(known, visible, q.shape[2], k.shape[2]):
        visible = None
    if visible is not None and set(visible.shape[-3:-1]) - {1}:
        return Declined("the model overwrites scores by query or head, and the kernel only adds")
    if (reason := context.why_no_cudnn()) is not None:
        return Declined(reason)
    if visible is not None:
        column = (*visible.shape[:-2], *visible.shape[-1:], 1)
        is_seen = b.reshape(visible, shape=column, like=visible.producer or root)
        k = b.where(is_seen, k, 0, like=root)
    zeroes, operands = root.attrs.get("zero_masked_rows", False), []
    masked, empty, fill = None, None, 0 if zeroes else np.nan
    if not known.is_complete:
        key = (bias[0], q.dtype, q.shape[2], k.shape[2], zeroes)
        if key not in memo or not memo[key][0].uses:
            memo[key] = _mask(b, root, *key)
        distances, lost, masked = memo[key]
        operands.append(distances)
        if lost is not None:  # a row that a finite mask covers whole is uniform in the model
            q = b.where(lost, 0, q, like=root)
        if masked is not None and masked.shape[1:3] == (1, 1) and not is_cache(v):
            v, masked = b.where(masked, 0, v, like=root), None  # fuses into what computes v
    if known.lengths:
        key = ("lengths", known.lengths, q.shape[0], k.shape[2], known.is_complete)
        if key not in memo or not memo[key][0].uses:
            memo[key] = _lengths(b, bias[0].producer or root, *key[1:])
        lengths, empty = memo[key]
        operands.append(lengths)
        if empty is not None and not is_cache(v):
            v, empty = _filled(b, root, empty, fill), None
    scale = root.attrs["scale"]
    if (early := factor_for_queries(root.attrs.get("query_scale", 1), q.dtype)) != 1:
        q, scale = b.mul(q, early, like=root), scale / early
    causal = {"is_causal": True} if known.is_causal else {}
    y = b.cudnn_attention(q, k, v, *operands, scale=scale, like=root, **causal)
    # This is a kernel for each layer, which a half `precision` does not spend on NaN scores.
    if root.attrs.get("zero_nan_rows") and context.precision not in HALF_TYPES:
        y = b.where(b.is_nan(y, like=root), 0, y, like=root)
    y = y if empty is None else b.where(empty, fill, y, like=root)
    return y if masked is None else b.where(masked, 0, y, like=root)


def _unguarded(attention: Node) -> Value:
    """The bias before whole rows of it were replaced, if the results of those are zeroed."""
    v, bias = attention.inputs[2:4]
    if (guard := made_by(bias, "where")) is None:
        return bias
    rows, _, unguarded = guard.inputs
    are_results_zeroed = all(_zeroes(user, rows) for user in attention.output.users)
    is_zeroed = _zeroes_examples(v, guard) or (are_results_zeroed and rows.shape[-1:] in ((), (1,)))
    return unguarded if is_zeroed else bias


def _zeroes(node: Node, condition: Value) -> bool:
    return node.op == "where" and node.inputs[0] is condition and number(node.inputs[1]) == 0


def _zeroes_examples(v: Value, guard: Node) -> bool:
    """Whether the guard replaces the bias of whole examples, and their values are zeros."""
    rows = guard.inputs[0]
    return v.producer is not None and _zeroes(v.producer, rows) and not set(rows.shape[-3:]) - {1}


def _filled(b: Builder, attention: Node, empty: Value, fill: float) -> Value:
    """The values, with `fill` in the examples that have no key, unless a guard zeroes those."""
    v, bias = attention.inputs[2:4]
    filled = b.where(empty, fill, v, like=attention)
    if (guard := made_by(bias, "where")) and _zeroes_examples(v, guard):
        return b.where(guard.inputs[0], 0, filled, like=attention)
    return filled


def _lengths(
    b: Builder, like: Node, limits: tuple[Value, ...], batch: int, keys: int, is_only_mask: bool
) -> tuple[Value, Value | None]:
    """Each example's number of keys, which cuDNN needs to be positive, and where it was not."""
    emit = functools.partial(b.emit, like=like)
    within = [emit("cast", emit("min", emit("max", x, 0), keys), to=np.int32) for x in limits]
    length = functools.reduce(functools.partial(emit, "min"), within)
    lengths = emit("max", length, 1)
    lengths = emit("broadcast", emit("reshape", lengths, shape=[length.type.size]), shape=[batch])
    return lengths, emit("less", length, 1) if is_only_mask else None


def _mask(
    b: Builder, root: Node, bias: Value, half: np.dtype, queries: int, keys: int, zeroes: bool
) -> _Mask:
    """The usual masks overflow in half precision. Distances from each row's top act the same.

    Layers share this work. Inside the op, it would bring every layer's names to each one's kernels.
    """
    emit = functools.partial(b.emit, like=bias.producer or root)
    can_absorb = masks.may_reach(bias, _ABSORBING)
    if bias.dtype.itemsize < 4:
        bias = emit("cast", bias, to=np.float32)
    if bias.rank < 4:
        bias = emit("reshape", bias, shape=(1,) * (4 - bias.rank) + bias.shape)
    top = emit("reduce_max", bias, axes=[3], keepdims=True)
    lost = emit("greater_equal", emit("abs", top), _ABSORBING) if can_absorb else None
    distances = emit("max", emit("sub", bias, top), max(masks.FLOOR, float(jnp.finfo(half).min)))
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
    if is_cache(attention.inputs[2]):
        return Declined("the values are a KV cache, which that would copy")
    if is_costly_to_copy(attention.inputs[0]):
        return Declined("the operands are large, and may come straight from their dots")
    # Queries and keys too, so that no NaN in them gets through.
    operands = [b.where(empty, 0, x, like=root) for x in attention.inputs[:3]]
    return b.attention(*operands, *attention.inputs[3:], like=attention, **attention.attrs)


_ZEROED = Op("where", "empty", Scalar(0), Op("cudnn_attention", name="attention"), name="choice")
_MERGED_HEADS = Op("reshape", Op("transpose", _ZEROED, name="turn"), name="merge")


@rule(Op("matmul", _MERGED_HEADS, Const()))
def zero_after_projection(
    b: Builder, root: Node, merge: Node, turn: Node, choice: Node, attention: Node, empty: Value
) -> Outcome:
    """Zero the rows of a fused attention after its projection, where that costs no kernel."""
    batch, heads, queries, size = attention.output.shape
    examples, by_head, rows, columns = (1, 1, 1, 1, *empty.shape)[-4:]
    if turn.attrs["perm"] != (0, 2, 1, 3) or merge.output.shape[-1:] != (heads * size,):
        return None
    if by_head * columns != 1 or choice.output.type != attention.output.type:
        return Declined("the mask is not one of whole rows")
    if root.inputs[1].rank != 2 or any(len(x.output.uses) > 1 for x in (merge, turn, choice)):
        return Declined("the zeroed attention has another user than one matrix")
    x = b.transpose(attention.output, like=turn, **turn.attrs)
    y = b.matmul(b.reshape(x, like=merge, **merge.attrs), root.inputs[1], like=root, **root.attrs)
    empty = b.reshape(empty, shape=(examples, rows, 1), like=choice)
    if y.shape[:-1] != (batch, queries):
        empty = b.broadcast(empty, shape=(batch, queries, 1), like=choice)
        empty = b.reshape(empty, shape=(*y.shape[:-1], 1), like=choice)
    return b.where(empty, 0, y, like=choice)


_HEADS = Op("transpose", Op("reshape", "y", name="split"), name="turn")


@rule(Op("where", "chosen", "other", _HEADS), Op("where", "chosen", _HEADS, "other"))
def select_in_projection(
    b: Builder,
    root: Node,
    chosen: Value,
    other: Value,
    y: Value,
    split: Node,
    turn: Node,
    memo: dict[Any, Value],
) -> Outcome:
    """Mask large queries, keys or values as the matrix that their dot writes, which saves a pass.

    XLA's dot absorbs a select only on that matrix, and by a condition for each of its rows.
    """
    if not is_costly_to_copy(y) or turn.attrs["perm"] != (0, 2, 1, 3) or other.rank:
        return None
    batch, _, length, _ = turn.output.shape
    examples, heads, rows, columns = (1, 1, 1, 1, *chosen.shape)[-4:]
    if (
        heads * columns > 1
        or y.shape[:-1] != (batch, length)
        or root.output.type != turn.output.type
    ):
        return None
    if y.dtype not in HALF_TYPES.values() or any(len(x.output.uses) > 1 for x in (split, turn)):
        return None
    if (key := (chosen, batch, length)) not in memo or not memo[key].uses:
        emit = functools.partial(b.emit, like=chosen.producer or root)
        by_row = emit(
            "broadcast", emit("reshape", chosen, shape=(examples, rows)), shape=(batch, length)
        )
        memo[key] = emit("stored", emit("reshape", by_row, shape=(batch * length, 1)))
    matrix = b.reshape(y, shape=(batch * length, y.shape[-1]), like=split)
    choices = (matrix if x is turn.output else x for x in root.inputs[1:])
    selected = b.reshape(b.where(memo[key], *choices, like=root), like=split, **split.attrs)
    return b.transpose(selected, like=turn, **turn.attrs)
