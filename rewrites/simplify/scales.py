"""Constant factors, terms and BatchNorms, into the weights of the product beside them."""

from __future__ import annotations

import numpy as np

from jaxgraph.ir.constants import Constant
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.helpers import is_moderate, recipe
from jaxgraph.rewrites.engine.pattern import AnyOf, Const, Op, Uncrowded
from jaxgraph.rewrites.engine.rules import Declined, Outcome, rule
from jaxgraph.rewrites.simplify.dots import tied_weight

_Memo = dict[Graph, set[Constant]]
_DOT = Op("matmul", "x", Const(), name="product")
_PRODUCT = AnyOf(_DOT, Op("conv", name="product"), Op("add", _DOT, Const("addend"), name="add"))
_SCALED = Op(("mul", "div"), "x", Const("factor"), name="scaling")


@rule(Uncrowded(("mul", "div"), _PRODUCT, Const("factor")), exact=False)
def scale_after_product(
    b: Builder,
    root: Node,
    product: Node,
    factor: Value,
    memo: _Memo,
    add: Node | None = None,
    addend: Value | None = None,
) -> Outcome:
    """(x @ w + c) * k -> x @ (w * k) + c * k, and so for a convolution, with one k a channel."""
    if any(len(node.output.uses) > 1 for node in (product, add) if node is not None):
        return Declined("the unscaled result has another user")
    if reason := _obstacle(product, root, factor, memo):
        return Declined(reason)
    if root.output.type != product.output.type or not _is_per_channel(factor, product):
        return Declined("the factor is neither a scalar nor one for each channel")
    x, weight, *bias = product.inputs
    vector = b.reshape(factor, shape=(factor.type.size,))
    is_filter_first = _channel_axis(product) != -1 or product.attrs.get("outputs_first")
    trailing = (1,) * (weight.rank - 1) if is_filter_first else ()
    weight = b.emit(root.op, weight, b.reshape(factor, shape=(*vector.shape, *trailing)))
    bias = [b.emit(root.op, each, vector) for each in bias]
    y = b.emit(product.op, x, weight, *bias, **product.attrs)
    return y if addend is None else b.add(y, b.emit(root.op, addend, factor), like=add)


@rule(
    Uncrowded(("matmul", "conv"), _SCALED, Const()),
    Uncrowded("conv", _SCALED, Const(), "bias"),
    exact=False,
)
def scale_before_product(
    b: Builder, root: Node, scaling: Node, x: Value, factor: Value, memo: _Memo
) -> Outcome:
    """(x * k) @ w -> x @ (w * k), and so for a convolution, with a scalar k."""
    if factor.type.size != 1 or scaling.output.type != x.type:
        return None
    if len(scaling.output.uses) > 1:
        return Declined("the scaled value has another user")
    if reason := _obstacle(root, scaling, factor, memo):
        return Declined(reason)
    _, weight, *bias = root.inputs
    weight = b.emit(scaling.op, weight, b.reshape(factor, shape=()))
    return b.emit(root.op, x, weight, *bias, **root.attrs)


@rule(Uncrowded(("add", "sub"), Op("conv", name="conv"), Const("term")), exact=False)
def add_into_conv_bias(b: Builder, root: Node, conv: Node, term: Value) -> Outcome:
    """conv(x, w, c) + t -> conv(x, w, c + t), with one t a channel."""
    x, kernel, *bias = conv.inputs
    if len(conv.output.uses) > 1:
        return Declined("the convolution's result has another user")
    if root.output.type != conv.output.type or not _is_per_channel(term, conv):
        return Declined("the term is neither a scalar nor one for each channel")
    if bias and bias[0].constant is None:
        return Declined("the bias is computed at run time")
    if bias and bias[0].dtype != term.dtype:
        return None
    channels = conv.output.shape[_channel_axis(conv)]
    vector = b.broadcast(b.reshape(term, shape=(term.type.size,)), shape=(channels,))
    if bias:
        vector = b.emit(root.op, bias[0], vector)
    elif root.op == "sub":
        vector = b.neg(vector)
    return b.conv(x, kernel, vector, **conv.attrs)


def _obstacle(product: Node, scaling: Node, factor: Value, memo: _Memo) -> str | None:
    """Why the product's weight cannot take the factor."""
    _, weight, *bias = product.inputs
    if any(value.constant is None for value in (weight, *bias)):
        return "a weight is computed at run time"
    if weight.rank < 2:
        return "the weight is a vector"
    if weight.dtype not in (np.float32, np.float64) or factor.dtype != weight.dtype:
        return f"{weight.dtype} may not hold the scaled weight"
    if len(weight.uses) > 1 or tied_weight(weight, memo) is not None:
        return "the weight is shared, and would be copied"
    if factor.literal is None:
        return "the divisor may hold a zero" if scaling.op == "div" else None
    return None if is_moderate(factor.literal) else "the factor could take the weight out of range"


def _channel_axis(product: Node) -> int:
    is_first = product.op == "conv" and not product.attrs["channels_last"]
    return 1 - product.output.rank if is_first else -1


def _is_per_channel(operand: Value, product: Node) -> bool:
    """Whether it is a scalar, or varies along the channels of the product's result alone."""
    axis, size = _channel_axis(product), operand.type.size
    return size == 1 or (size > 1 and operand.rank >= -axis and operand.shape[axis] == size)


@rule(
    Uncrowded("batch_norm", Op("conv", name="conv"), "scale", "shift", "mean", "variance"),
    exact=False,
)
def batch_norm_into_conv(
    b: Builder, root: Node, conv: Node, scale: Value, shift: Value, mean: Value, variance: Value
) -> Outcome:
    """batch_norm(conv(x, w, c)) -> conv(x, w * k, (c - mean) * k + shift)."""
    x, kernel, *bias = conv.inputs
    if conv.attrs["channels_last"] or root.attrs["axis"] != 1:
        return None
    if len(conv.output.uses) > 1:
        return Declined("the convolution's result has another user")
    if x.dtype == np.float16:
        return Declined("float16 may not hold the scaled kernel")
    operands = (kernel, scale, shift, mean, variance, *bias)
    wide = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    constants = [_cast(constant, wide) for value in operands if (constant := value.constant)]
    if len(constants) < len(operands):
        return Declined("a weight or statistic is computed at run time")
    folded = _folded(*constants, epsilon=root.attrs["epsilon"])
    b.symbols = (*conv.symbols.working, *root.symbols.working)
    return b.conv(x, *[b.constant(_cast(each, x.dtype)) for each in folded], **conv.attrs)


def _folded(kernel: Constant, *vectors: Constant, epsilon: float) -> tuple[Constant, Constant]:
    scale, _, _, variance, *_ = vectors
    return (
        recipe("normalized_kernel", kernel, scale, variance, epsilon=epsilon),
        recipe("normalized_bias", *vectors, epsilon=epsilon),
    )


def _cast(constant: Constant, dtype: np.dtype) -> Constant:
    return constant if constant.type.dtype == dtype else recipe("cast", constant, to=dtype)
