"""A decode step on a GPU: its products have a row or a few, and it is bound by reading the weights.

XLA makes a multiplication and a sum of a dot with one row, and often stores the products, a tensor
of the weight's size. Each product here is one kernel that does nothing else: `stored` keeps out
the making of the row, which would be repeated for each column.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.helpers import made_by, number, rearranged
from jaxgraph.rewrites.engine.pattern import Const, Op
from jaxgraph.rewrites.engine.rules import Outcome, rule
from jaxgraph.rewrites.targets.state import is_cache

_BY_OUTPUTS = "...mk,...nk->...mn"
_LARGE_WEIGHT = 1 << 12  # elements
_FEW_ROWS = 8
_CASTS = ("cast", "to_half")


@rule(Op("matmul", "x", Const("weight")))
def weight_outputs_first(b: Builder, root: Node, x: Value, weight: Value) -> Outcome:
    """Store a decoder's matrix transposed, so that a token's sums run along its rows.

    The prompt reads the same array, and so does an embedding that is tied to the head.
    """
    if not _is_large_matrix(weight) or x.rank < 2:
        return None
    turned = rearranged(b, "transpose", weight, perm=(1, 0))
    return b.einsum(x, turned, equation=_BY_OUTPUTS, like=root, **root.attrs)


@rule(Op(("matmul", "einsum"), "x", Const("weight")), exact=False)
def row_product(b: Builder, root: Node, x: Value, weight: Value, memo: dict[Any, Any]) -> Outcome:
    """Multiply a decode step's one row by a matrix in one reduction, which stores no products.

    Elsewhere such a product is a lone head, whose bias XLA's own form absorbs.
    """
    axis = int(root.op == "einsum")
    if root.attrs.get("equation", _BY_OUTPUTS) != _BY_OUTPUTS or not _is_large_matrix(weight):
        return None
    if _rows(x) != 1 or x.shape[-1] != weight.shape[axis]:
        return None
    if (graph := root.graph) not in memo:
        memo[graph] = any(map(is_cache, graph.outputs)) or any(x.op == "as_held" for x in graph)
    return _product(b, root, memo, "row_matmul", weight, axis=axis) if memo[graph] else None


@rule(Op("matmul", "x", Op("unpack_words", name="unpack")), exact=False)
def codes_in_row_product(
    b: Builder, root: Node, x: Value, unpack: Node, memo: dict[Any, Any]
) -> Outcome:
    """Multiply a few rows by a quantized weight's codes, without dequantizing it in memory."""
    if _rows(x) > _FEW_ROWS:
        return None
    layout = {name: unpack.attrs[name] for name in ("bits", "blocks")}
    b.symbols = tuple(unpack.symbols)
    return _product(b, root, memo, "packed_row_matmul", *unpack.inputs, **layout, by_word=True)


@rule(Op("packed_row_matmul"), exact=False)
def one_code_for_each_thread(b: Builder, root: Node) -> Outcome:
    """Sum a quantized product code by code, which XLA makes one kernel of at every size.

    A word for each thread needs fewer loads, but for some shapes XLA stores the words' sums.
    """
    if not root.attrs["by_word"]:
        return None
    return b.emit(root.op, *root.inputs, like=root, **{**root.attrs, "by_word": False})


def _product(
    b: Builder, root: Node, memo: dict[Any, Any], op: str, *weight: Value, **attrs: Any
) -> Value:
    """One row's RMS norm is two kernels. With its divisor applied after the product, it is one."""
    x, selects = _before_selects(b, root.inputs[0])
    if x not in memo or not memo[x][0].uses:  # products of one row share its kernel
        if norm := _norm_behind(x):
            memo[x] = _unnormalized(b, norm)
        else:
            memo[x] = b.stored(x, like=x.producer or root), None
    x, factor = memo[x]
    y = b.emit(op, x, *weight, like=root, **attrs)
    y = y if factor is None else b.mul(y, factor, like=root)
    for select in selects:
        is_chosen = b.reshape(select.inputs[0], shape=(), like=select.inputs[0].producer)
        y = b.where(is_chosen, number(select.inputs[1]) or 0.0, y, like=select)
    return y if y.dtype == root.output.dtype else b.cast(y, to=root.output.dtype, like=root)


def _norm_behind(x: Value) -> Node | None:
    cast = made_by(x, *_CASTS)
    norm = made_by(cast.inputs[0] if cast else x, "rms_norm")
    is_plain = norm and norm.attrs["axes"] == (x.rank - 1,) and norm.output.dtype.itemsize < 8
    return norm if is_plain and _rows(x) == 1 and norm and norm.inputs[0].shape == x.shape else None


def _unnormalized(b: Builder, norm: Node) -> tuple[Value, Value]:
    """The norm's input times its scale, and the factor that is missing, both in float32."""

    def emit(op: str, *operands: Any, **attrs: Any) -> Value:
        return b.emit(op, *operands, like=norm, **attrs)

    x, *scale = (
        x if x.dtype == np.float32 else emit("cast", x, to=np.float32) for x in norm.inputs
    )
    squares = emit("reduce_sum", emit("mul", x, x), axes=norm.attrs["axes"], keepdims=True)
    mean = emit("div", emit("stored", squares), x.shape[-1])
    factor = emit("reciprocal", emit("sqrt", emit("add", mean, norm.attrs["epsilon"])))
    return emit("stored", emit("mul", x, *scale) if scale else x), factor


def _before_selects(b: Builder, x: Value) -> tuple[Value, list[Node]]:
    """Attention without a key makes all of its result 0 or NaN, and so all of a product with it."""
    reshape, selects = made_by(x, "reshape"), list[Node]()
    y = reshape.inputs[0] if reshape else x
    while select := made_by(y, "where"):
        is_chosen, fill, other = select.inputs
        is_whole = is_chosen.type.size == 1 and other.type == y.type
        if not is_whole or (value := number(fill)) is None or (value and not math.isnan(value)):
            break
        selects.insert(0, select)
        y = other
    return (b.reshape(y, shape=x.shape, like=reshape or selects[0]) if selects else x), selects


@rule(Op("add"))
def store_residual_stream(b: Builder, root: Node) -> Outcome:
    """Store the sum that a norm reads, or each layer's kernels would add up all layers before."""
    users = root.output.users
    later = [user for user in users if user.op in ("add", *_CASTS)]
    if not later or not any(user.op in ("rms_norm", "layer_norm") for user in users):
        return None
    if len(later) > 1 or any(each.op == "stored" for each in later[0].output.users):
        return None
    if (reader := later[0]).op != "add":
        return {reader.output: b.stored(reader.output, like=reader)}
    kept = b.stored(root.output, like=root)
    operands = [kept if x is root.output else x for x in reader.inputs]
    return {reader.output: b.add(*operands, like=reader)}


def _is_large_matrix(weight: Value) -> bool:
    is_float = weight.type.is_float and 1 < weight.dtype.itemsize < 8
    return is_float and weight.rank == 2 and weight.type.size >= _LARGE_WEIGHT


def _rows(x: Value) -> int:
    return math.prod(x.shape[:-1])
