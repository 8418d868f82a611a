"""ONNX Runtime's three attention ops. Each gets the model's own mask, so it holds for any mask.

Attention             self-attention, with its three projections as one product
GroupQueryAttention   causal attention that appends to a KV cache
MultiHeadAttention    any other
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgraph.converters.export.attention import (
    before_split,
    full_mask,
    heads_merged,
    heads_split,
    is_said_by_bias,
    merged_type,
    without_nans,
)
from jaxgraph.converters.export.masks import (
    before_expansion,
    before_slice,
    hides_with_infinity,
    is_causal,
)
from jaxgraph.converters.export.ort_layers import MICROSOFT, ONNX_RUNTIME, has_kernels, without_bias
from jaxgraph.converters.export.registry import Emitter, exports, sizes_as_named
from jaxgraph.ir.constants import Constant, Literal, Recipe
from jaxgraph.ir.dims import is_open, same
from jaxgraph.ir.facts import Facts
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.attention import factor_for_queries
from jaxgraph.ops.inference import result_types

_HEAD_SIZE_STEP = 8  # GroupQueryAttention takes only its multiples
_ROUNDS_SCORES_AWAY = -(2.0**27)  # float32 has steps of 16 below it


@exports("attention", runtime=ONNX_RUNTIME)
def attention(
    e: Emitter,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    visible: Value | None = None,
    *,
    scale: float,
    softcap: float = 0.0,
    zero_masked_rows: bool = False,
    zero_nan_rows: bool = False,
    query_scale: float = 1.0,
) -> Value | None:
    is_plain = is_said_by_bias(e, q, visible) and not softcap and not zero_masked_rows and scale > 0
    fixed = (*q.shape[1::2], *k.shape[1::2], v.shape[3])
    if not is_plain or not has_kernels(q, bias) or any(map(is_open, fixed)):
        return None
    early = factor_for_queries(query_scale, q.dtype)
    scale, bias = float(scale / early), bias and _shared(e, bias)
    is_narrowed = e.target.precision == "float16" and q.dtype == np.float32
    y: Value | None
    if is_narrowed and bias and not hides_with_infinity(bias):
        rows, bias = _for_float16(e, q, bias)
        y = _multi_head(e, rows if early == 1 else e.mul(rows, early), k, v, bias, scale)
    elif (y := _with_projections(e, q, k, v, bias, scale, early)) is None:
        rows = heads_merged(e, q)
        rows = rows if early == 1 else e.mul(rows, early)
        y = _with_cache(e, rows, k, v, bias, scale) or _multi_head(e, rows, k, v, bias, scale)
    return heads_split(e, without_nans(e, y) if zero_nan_rows else y, q.shape[1])


def _shared(e: Emitter, bias: Value) -> Value:
    """Without the steps by which each layer fits the mask to its scores, as the op does that."""
    with sizes_as_named(e.graph):
        if (choice := bias.producer) is None or choice.op != "where":
            return before_slice(bias)
        condition = before_expansion(before_slice(choice.inputs[0]))
    return (
        bias
        if condition is choice.inputs[0]
        else e.where(condition, *choice.inputs[1:], like=choice)
    )


def _for_float16(e: Emitter, q: Value, bias: Value) -> tuple[Value, Value]:
    """The queries, with their heads merged, and a bias whose highest in each row is 0.

    In a row that is hidden whole, a float32 mask rounds the scores away, and the values are
    averaged. No float16 mask is large enough for that, so the query becomes zeros.
    """
    bias = e.reshaped(bias, (1,) * (4 - bias.rank) + bias.shape)
    highest = e.reduce_max(bias, axes=[3], keepdims=True)
    is_hidden = e.less(highest, _ROUNDS_SCORES_AWAY)
    batch, heads, length, _ = is_hidden.shape
    if same(heads, 1):
        rows = e.where(e.reshape(is_hidden, shape=(batch, length, 1)), 0, heads_merged(e, q))
    else:
        rows = heads_merged(e, e.where(is_hidden, 0, q))
    return rows, e.sub(bias, highest)


def _with_projections(
    e: Emitter, q: Value, k: Value, v: Value, bias: Value | None, scale: float, early: float
) -> Value | None:
    """With the three products if they are plain ones of one input, or else with their biases."""
    if not q.shape[1::2] == k.shape[1::2] == v.shape[1::2]:
        return None
    terms = [found for each in (q, k, v) if (found := _terms(e, each))]
    if len(terms) < 3:
        return None
    zeros = Literal(np.zeros(q.shape[1] * q.shape[3], q.dtype))
    biases = _joined([addend.constant if addend else zeros for _, addend in terms], early)
    attrs: dict[str, Any] = {
        "num_heads": q.shape[1],
        "scale": scale,
        "result": merged_type(e.root.output),
    }
    operands: list[Value | None]
    products = [node for rows, _ in terms if (node := _projection(e, rows))]
    if len(products) == 3 and len({product.inputs[0] for product in products}) == 1:
        weights = _joined([product.inputs[1].constant for product in products], early)
        op_type = "Attention"
        operands = [products[0].inputs[0], e.constant(weights), e.constant(biases), None, None]
    elif early == 1 and all(addend for _, addend in terms):
        op_type = "MultiHeadAttention"
        operands = [*(rows for rows, _ in terms), e.constant(biases), None]
    else:
        return None
    mask = bias and full_mask(e, bias, q.shape[2], k.shape[2])
    return e.onnx(op_type, *operands, mask, domain=MICROSOFT, **attrs)


def _terms(e: Emitter, heads: Value) -> tuple[Value, Value | None] | None:
    """The rows, and the bias, whose sum makes these heads and nothing else."""
    rows, swap = before_split(heads), e.absorbed(heads, "transpose")
    if rows is None or swap is None or len(rows.uses) > 1 or len(swap.inputs[0].uses) > 1:
        return None
    return without_bias(e, rows)


def _projection(e: Emitter, rows: Value) -> Node | None:
    """The product with a weight that makes these rows."""
    product = e.absorbed(rows, "matmul")
    if product is None or (weight := product.inputs[1]).constant is None or weight.rank != 2:
        return None
    return None if weight.constant in e.target.shared_weights else product


def _joined(parts: Sequence[Constant | None], first_factor: float) -> Constant:
    def recipe(op: str, operands: Sequence[Constant], **attrs: int) -> Constant:
        return Recipe(op, attrs, operands, result_types(op, attrs, [x.type for x in operands])[0])

    first, *rest = filter(None, parts)
    if first_factor != 1:
        first = recipe("mul", [first, Literal(np.array(first_factor, first.type.dtype))])
    return recipe("concat", [first, *rest], axis=first.type.rank - 1)


def _multi_head(
    e: Emitter, rows: Value, k: Value, v: Value, bias: Value | None, scale: float
) -> Value:
    """The op knows no groups, so the heads of a group become further queries of one head."""
    (_, groups, keys, size), (batch, length, width) = k.shape, rows.shape
    heads = width // size
    share = heads // groups
    mask = bias and full_mask(e, bias, length, keys)
    if share > 1:
        stacked = e.reshape(
            heads_split(e, rows, heads), shape=(batch, groups, share * length, size)
        )
        rows = heads_merged(e, stacked)
        if mask and same(mask.shape[1], 1):
            mask = e.tile(mask, repeats=(1, 1, share, 1))
        elif mask:
            mask = e.reshape(mask, shape=(mask.shape[0], groups, share * length, keys))
    # It takes keys and values in either layout, but as heads only if both have one size.
    if (before_split(k) and before_split(v)) or v.shape[3] != size:
        k, v = heads_merged(e, k), heads_merged(e, v)
    last = e.root.output.shape[3]
    result = TensorType(rows.dtype, (*rows.shape[:2], groups * last))
    attrs: dict[str, Any] = {"num_heads": groups, "scale": scale, "result": result}
    y = e.onnx("MultiHeadAttention", rows, k, v, None, None, mask, domain=MICROSOFT, **attrs)
    if share == 1:
        return y
    return heads_merged(e, e.reshape(heads_split(e, y, groups), shape=(batch, heads, length, last)))


def _with_cache(
    e: Emitter, rows: Value, k: Value, v: Value, bias: Value | None, scale: float
) -> Value | None:
    joins = [e.absorbed(each, "concat", is_shared=True) for each in (k, v)]
    parts = [x for join in joins if join and join.attrs["axis"] == 2 for x in join.inputs]
    facts, (batch, length, _) = e.graph._dimensions, rows.shape
    if bias is None or len(parts) != 4 or k is v or not isinstance(facts, Facts):
        return None
    if _feeds_otherwise((k, v), e.root):  # the op's own results cannot be its operands
        return None
    past_k, new_k, past_v, new_v = parts
    with sizes_as_named(e.graph):
        # One layer's length stands for all, so that the layers share what follows from it.
        past, total = (facts.size(facts.structure(x.shape[2])) for x in (past_k, k))
        fits = past_k.type == past_v.type and new_k.type == new_v.type and new_k.shape[2] == length
        fits = fits and k.shape[3] % _HEAD_SIZE_STEP == 0 and is_causal(bias, past, total)
    if not (fits and e.is_positive(batch) and e.is_positive(length)):
        return None
    mask = full_mask(e, bias, length, total)
    lengths = (
        e.broadcast(e.literal(total - 1, np.int32), shape=(batch,)),
        e.literal(total, np.int32),
    )
    operands = [
        rows,
        heads_merged(e, new_k),
        heads_merged(e, new_v),
        past_k,
        past_v,
        *lengths,
        mask,
    ]
    types = [rows.type, k.type, v.type]
    fused = functools.partial(_group_query, scale=scale, types=types)
    # ONNX Runtime's kernel refuses several new tokens for each of several rows after a past.
    tokens = (batch - 1) * (length - 1)
    if same(tokens, 0) or same(past, 0):
        y, *present = fused(e, *operands)
    else:
        is_served = e.equal(e.mul(e.literal(tokens, np.int64), e.literal(past, np.int64)), 0)
        branches = [
            _branch(e, x, operands) for x in (fused, functools.partial(_appended, scale=scale))
        ]
        attrs: dict[str, Any] = {"captures": len(operands)}
        y, *present = e.node("if", [is_served, *operands], attrs, types, bodies=branches).outputs
    e.also_replaced.update(zip((k, v), present, strict=True))
    return y


def _feeds_otherwise(caches: Sequence[Value], attention: Node) -> bool:
    """Whether the attention depends on them through another node too, as a mask of the keys may."""
    pending = [user for cache in caches for user in cache.users if user is not attention]
    seen = set(pending)
    while pending:
        later = {user for value in pending.pop().outputs for user in value.users} - seen
        seen |= later
        pending += later
    return attention in seen


def _group_query(
    e: Emitter, *operands: Value, scale: float, types: list[TensorType]
) -> Sequence[Value]:
    *tensors, mask = operands
    _, groups, _, size = types[1].shape
    attrs: dict[str, Any] = {
        "num_heads": types[0].shape[2] // size,
        "kv_num_heads": groups,
        "scale": scale,
    }
    unused = None, None, None  # the rotary tables and the positions
    return e.onnx(
        "GroupQueryAttention", *tensors, *unused, mask, result=types, domain=MICROSOFT, **attrs
    )


def _appended(e: Emitter, *operands: Value, scale: float) -> Sequence[Value]:
    rows, new_k, new_v, past_k, past_v, _, _, mask = operands
    k, v = (
        e.concat(past, heads_split(e, new, past.shape[1]), axis=2)
        for past, new in ((past_k, new_k), (past_v, new_v))
    )
    return _multi_head(e, rows, k, v, mask, scale), k, v


def _branch(e: Emitter, build: Callable[..., Sequence[Value]], captured: list[Value]) -> Graph:
    body = Graph(e.graph.ledger)
    body._dimensions = e.graph._dimensions
    inner = Emitter(e.root, e.target)
    inner.graph, inner.symbols = body, tuple(e.root.symbols.working)
    body.outputs = build(inner, *(body.add_input(value.type) for value in captured))
    return body
