"""Rules on the ONNX nodes of a translated graph, which so reach the nodes that were kept too."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from jaxgraph.converters.export.registry import ONNX, RANDOM_ONNX, Call, kept
from jaxgraph.ir.constants import Constant, Literal
from jaxgraph.ir.dims import is_open
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import evaluate
from jaxgraph.rewrites.engine.helpers import is_moderate, recipe
from jaxgraph.rewrites.engine.pattern import Match, Op, is_crowded
from jaxgraph.rewrites.engine.rules import Declined, Outcome, Rule, rule

_ARITHMETIC = ("Add", "Div", "Mul", "Sub")
_REDUCTIONS = tuple(
    f"Reduce{each}"
    for each in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    )
)
_Cuts = dict[int, tuple[int, ...]]  # a start, an end and a step for each axis


class _Onnx(Op):
    """A pattern's root: a standard node of one of these types. Before opset 7, none matches."""

    def __init__(self, *op_types: str) -> None:
        super().__init__((ONNX, RANDOM_ONNX), name="root")
        self._op_types = op_types

    def match_node(self, node: Node, match: Match) -> list[Match]:
        fits = node.outputs and kept(node.outputs[0], *self._op_types) and not is_crowded(node)
        return super().match_node(node, match) if fits and node.attrs["call"].opset > 6 else []


@rule(_Onnx("BatchNormalization", *_ARITHMETIC), exact=False)
def affine_into_weights(b: Builder, root: Node) -> Outcome:
    """A BatchNorm, or a factor or term for each channel, into the Conv, ConvTranspose or Gemm."""
    y, *others = root.inputs
    if _op_type(root) in ("Add", "Mul") and y.constant is not None:
        y, others = others[0], [y]
    # A Gemm's channels stay the last axis through a Reshape that keeps its size.
    reshape = _private(y, "Reshape", "Unsqueeze") if _op_type(root) in _ARITHMETIC else None
    if reshape:
        layer = _private(reshape.inputs[0], "Gemm")
    else:
        layer = _private(y, "Conv", "ConvTranspose", "Gemm")
    if layer is None or len(root.outputs) > 1 or root.output.type != y.type:
        return None
    if not all(x.constant and x.dtype == y.dtype for x in (*layer.inputs[1:], *others)):
        return Declined("a weight is computed at run time")
    if y.dtype not in (np.float32, np.float64):
        return Declined(f"{y.dtype} may not hold the scaled weight")
    channels, axis = layer.output.shape[1], -1 if reshape else 1 - y.rank
    if is_open(channels) or y.shape[axis:][:1] != (channels,):
        return None
    if (affine := _affine(root, others, channels, axis)) is None:
        return Declined("it is not one moderate number for each channel")
    (factor, term), (x, weight, *bias) = affine, layer.inputs
    if bias:
        term = _content(bias[0]) * _attribute(layer, "beta", 1.0) * factor + term
    operands = [x, weight if (factor == 1).all() else b.constant(_scaled(layer, factor))]
    operands += [b.literal(term, y.dtype)] if bias or term.any() else []
    result = _like(b, layer, operands, layer.output, beta=None)
    return _like(b, reshape, [result, *reshape.inputs[1:]], y) if reshape else result


def _affine(
    node: Node, operands: list[Value], channels: int, axis: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The factor and the term that the node applies to each channel."""
    if _op_type(node) == "BatchNormalization":
        if any(x.shape != (channels,) for x in operands) or _attribute(node, "training_mode", 0):
            return None
        scale, shift, mean, variance = (_content(x).astype(np.float64) for x in operands)
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + _attribute(node, "epsilon", 1e-5))
        return (factor, shift - mean * factor) if np.isfinite(factor).all() else None
    (operand,) = operands
    is_along_channels = operand.rank >= -axis and operand.shape[axis] == operand.type.size
    if not (operand.type.size == 1 or is_along_channels):
        return None
    numbers = np.broadcast_to(_content(operand).reshape(-1), channels).astype(np.float64)
    if _op_type(node) in ("Add", "Sub"):
        return np.ones(channels), numbers if _op_type(node) == "Add" else -numbers
    if not is_moderate(numbers):
        return None
    return numbers if _op_type(node) == "Mul" else 1 / numbers, np.zeros(channels)


def _scaled(layer: Node, factor: np.ndarray) -> Constant:
    weight = layer.inputs[1]
    if _op_type(layer) == "ConvTranspose":  # [inputs, outputs of a group, ...]
        groups = _attribute(layer, "group", 1)
        factor = factor.reshape(groups, -1).repeat(weight.shape[0] // groups, axis=0)
    elif _op_type(layer) == "Gemm" and not _attribute(layer, "transB", 0):
        factor = factor[None]
    factor = factor.reshape(factor.shape + (1,) * (weight.rank - factor.ndim))
    assert weight.constant is not None
    return recipe("mul", weight.constant, Literal(factor.astype(weight.dtype)))


@rule(_Onnx("Slice"))
def join_slices(b: Builder, root: Node) -> Outcome:
    """Slices along different axes -> one Slice."""
    inner = kept(root.inputs[0], "Slice")
    if inner is None or is_crowded(inner) or (first := _cuts(inner)) is None:
        return None
    users = [user for user, _ in inner.output.uses]
    if len(users) > 8 or not all((then := _cuts(x)) and not first.keys() & then for x in users):
        return Declined("the first slice is needed anyway")
    cuts = dict(sorted((first | (_cuts(root) or {})).items()))
    starts, ends, steps = zip(*cuts.values(), strict=True)
    if len(root.inputs) == 1:  # before opset 10
        return _like(b, root, inner.inputs[:1], root.output, starts=starts, ends=ends, axes=[*cuts])
    bounds = (b.literal(each, np.int64) for each in (starts, ends, [*cuts], steps))
    return _like(b, root, [inner.inputs[0], *bounds], root.output)


def _cuts(node: Node) -> _Cuts | None:
    """Of a Slice with constant bounds."""
    if not (node.outputs and kept(node.outputs[0], "Slice") and node.inputs[0].shape):
        return None
    if not all(each.constant for each in node.inputs[1:]):
        return None
    starts, ends, axes, steps = (
        _integers(node, position, name)
        for position, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    axes = [axis % node.inputs[0].rank for axis in axes or range(len(starts))]
    return dict(zip(axes, zip(starts, ends, steps or [1] * len(axes), strict=True), strict=True))


@rule(_Onnx("Concat"))
def join_concats(b: Builder, root: Node) -> Outcome:
    """Concat(Concat(a, b), c) -> Concat(a, b, c)."""
    parts, rank = list[Value](), len(root.output.shape)
    for part in root.inputs if rank else ():
        inner = _private(part, "Concat")
        is_alike = (
            inner and (_attribute(inner, "axis", 1) - _attribute(root, "axis", 1)) % rank == 0
        )
        parts += inner.inputs if inner and is_alike else [part]
    return _like(b, root, parts, root.output) if len(parts) > len(root.inputs) else None


@rule(_Onnx("Reshape", "Unsqueeze"))
def keep_reduced_axes(b: Builder, root: Node) -> Outcome:
    """A reduction whose axes are put back -> the same with `keepdims`."""
    reduction = _private(root.inputs[0], *_REDUCTIONS)
    if reduction is None or not all(each.constant for each in reduction.inputs[1:]):
        return None
    shape = reduction.inputs[0].shape
    axes = {axis % len(shape) for axis in _integers(reduction, 1, "axes") if shape}
    if not axes or root.output.shape != tuple(1 if i in axes else n for i, n in enumerate(shape)):
        return None
    return _like(b, reduction, reduction.inputs, root.output, keepdims=1)


@rule(_Onnx("Reshape"))
def infer_last_unknown_size(b: Builder, root: Node) -> Outcome:
    """Reshape(x, Concat(n, [4])) -> Reshape(x, [-1, 4])."""
    if (concat := kept(root.inputs[1], "Concat")) is None:
        return None
    unknown = [part for part in concat.inputs if part.constant is None]
    if len(unknown) != 1 or unknown[0].shape != (1,):
        return None
    known = [_content(part) for part in concat.inputs if part.constant]
    if not all((each > 0).all() for each in known):
        return Declined("a 0 or a -1 leaves the size undecided")
    target = np.concatenate([_content(x) if x.constant else [-1] for x in concat.inputs])
    operands = [root.inputs[0], b.literal(target, np.int64)]
    return _like(b, root, operands, root.output, allowzero=None)


@rule(_Onnx("Dropout"))
def inactive_dropout(b: Builder, root: Node) -> Outcome:
    """A Dropout that is not training, and whose mask nothing reads -> its operand."""
    training = _operand(root, 2)
    if training is not None and (training.constant is None or _content(training).any()):
        return None
    return None if any(x.uses for x in root.outputs[1:]) else {root.outputs[0]: root.inputs[0]}


PEEPHOLES = (
    inactive_dropout,
    affine_into_weights,
    join_slices,
    join_concats,
    keep_reduced_axes,
    infer_last_unknown_size,
)


def without_peepholes(options: Mapping[str, Any]) -> tuple[dict[str, Any], list[Rule]]:
    """The options, whose `disable` then names only the compiler's rules, and the peepholes left."""
    disable = options.get("disable")
    if not isinstance(disable, Iterable):
        return dict(options), list(PEEPHOLES)
    names = [disable] if isinstance(disable, str) else list(disable)
    others = [name for name in names if all(name != each.name for each in PEEPHOLES)]
    return {**options, "disable": others}, [x for x in PEEPHOLES if x.name not in names]


def _op_type(node: Node) -> str:
    return node.attrs["call"].proto.op_type


def _private(value: Value, *op_types: str) -> Node | None:
    """The node that makes the value, if it has one of these ops and no other user."""
    node = kept(value, *op_types) if len(value.uses) == 1 else None
    return None if node is None or is_crowded(node) else node


def _attribute(node: Node, name: str, default: Any) -> Any:
    found = (each for each in node.attrs["call"].proto.attribute if each.name == name)
    return next(map(helper.get_attribute_value, found), default)


def _operand(node: Node, position: int) -> Value | None:
    names = node.attrs["call"].proto.input
    is_given = position < len(names) and names[position]
    return node.inputs[sum(map(bool, names[:position]))] if is_given else None


def _integers(node: Node, position: int, name: str) -> list[int]:
    """A constant input, or the attribute that it was in older opsets. Empty if it is absent."""
    operand = _operand(node, position)
    return _attribute(node, name, []) if operand is None else _content(operand).ravel().tolist()


def _content(value: Value) -> np.ndarray:
    assert value.constant is not None
    return evaluate(value.constant)


def _like(b: Builder, node: Node, operands: Sequence[Value], result: Value, **attrs: Any) -> Value:
    """The node again, with other operands, the type of `result`, and these attributes changed."""
    call = node.attrs["call"]
    proto = helper.make_node(call.proto.op_type, ["_"] * len(operands), ["_"], **attrs)
    proto.attribute.extend(each for each in call.proto.attribute if each.name not in attrs)
    return b.node(ONNX, operands, {"call": Call(proto, call.opset)}, [result.type]).output
