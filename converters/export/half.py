"""Gives a translated graph half precision wherever that is safe, and keeps its interface.

Products and embedding tables become half. An op that cannot leave the type's range *follows* them
if all that it reads is half already. All else, such as a sum of squares, a mask or the angles of a
rotary embedding, stays float32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import onnx
from onnx.helper import np_dtype_to_tensor_dtype

from jaxgraph.converters.export.ort_layers import MICROSOFT
from jaxgraph.converters.export.registry import Emitter, Target, kept, sizes_as_written, takes
from jaxgraph.converters.importing.registry import find_schema
from jaxgraph.ir.constants import Constant, Recipe
from jaxgraph.ir.dims import same
from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.folding import evaluate

_PRODUCTS = {
    *("Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"),
    *("GroupQueryAttention", "MultiHeadAttention"),
}
_MOVES = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Pad", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
)
_FOLLOWERS = {
    *_MOVES,
    *("Add", "Div", "IsNaN", "Max", "Min", "Mul", "Neg", "Shape", "Sub"),
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Resize"),
    *("Clip", "Erf", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Sigmoid", "Tanh"),
    *("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "Softmax"),
    *("LayerNormalization", "RMSNormalization"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}
_MASK_INPUTS = {
    ("", "Attention"): 3,
    (MICROSOFT, "Attention"): 5,
    (MICROSOFT, "MultiHeadAttention"): 5,
    (MICROSOFT, "GroupQueryAttention"): 10,
}
_NEAREST_COUNT = 4  # nodes to look back through for positions


def to_half(graph: Graph, target: Target, dtype: np.dtype, is_kept: Callable[[Node], bool]) -> None:
    nodes = [node for node in graph.walk() if "call" in node.attrs]
    plan = _Plan(target, dtype)
    for node in nodes:
        if not is_kept(node):
            plan.consider(node)
    for node in reversed(nodes):
        if not is_kept(node):
            plan.consider_moved_weight(node)
    # A weight that a float32 node reads too is stored once, and narrowed when the model loads.
    wide = {x.constant for node in graph.walk() if node not in plan.nodes for x in node.inputs}
    narrowed: dict[Value, Value] = {}
    for node in (node for node in nodes if node in plan.nodes):
        with sizes_as_written(node.graph):
            _narrow(Emitter(node, target), plan, wide, narrowed)


class _Plan:
    def __init__(self, target: Target, dtype: np.dtype) -> None:
        self._opset, self.dtype = target.opset, dtype
        self.nodes: set[Node] = set()
        self._fits = functools.cache(self._holds)

    def consider(self, node: Node) -> None:
        op_type = node.attrs["call"].proto.op_type
        is_known = op_type in _PRODUCTS or op_type in _FOLLOWERS
        if not is_known or not (operands := self.typed(node, "input")):
            return
        weights = [weight for value in operands if (weight := _weight_behind(value))]
        computed = [value for value in operands if not _weight_behind(value)]
        if op_type in _PRODUCTS:
            is_suited = not _is_outer_product(node) and not any(map(_needs_digits, operands[:2]))
        elif op_type == "Gather" and not computed:
            is_suited = operands[0].rank == 2 and node.inputs[1].constant is None
        else:
            is_square = op_type == "Mul" and node.inputs[0] is node.inputs[1]
            is_unbounded = is_square or (op_type == "Div" and node.inputs[1].constant is None)
            is_suited = bool(computed) and not is_unbounded and all(map(self._is_half, computed))
        if is_suited and all(map(self._fits, weights)):
            self.nodes.add(node)

    def consider_moved_weight(self, node: Node) -> None:
        """Such as the Transpose of a tied table, which goes by its users."""
        is_moved = len(node.outputs) == 1 and _weight_behind(node.output)
        if is_moved and self.typed(node, "input") and self.nodes.issuperset(node.output.users):
            self.nodes.add(node)

    def typed(self, node: Node, side: str) -> list[Value]:
        """The float32 inputs or outputs that change their type with the node."""
        proto, values = node.attrs["call"].proto, getattr(node, f"{side}s")
        floats = [value for value in values if value.dtype == np.float32]
        if any(value.dtype == np.object_ for value in (*node.inputs, *node.outputs)):
            return []
        if proto.domain:  # a model's own node may have inputs that must be float32
            return floats if proto.domain == MICROSOFT and node.op == "onnx" else []
        data = int(proto.op_type == "Where")
        if not find_schema("", proto.op_type, self._opset):
            return []
        if not takes(proto.op_type, self._opset, data, self.dtype):
            return []
        schema = onnx.defs.get_schema(proto.op_type, node.attrs["call"].opset)
        formals = [each.type_str for each in getattr(schema, f"{side}s")]
        positions = [i for i, name in enumerate(getattr(proto, side)) if name]
        is_whole = proto.op_type in ("Attention", "RMSNormalization")  # of several type variables
        return [
            value
            for value, i in zip(values, positions, strict=True)
            if value in floats
            if is_whole or formals[min(i, len(formals) - 1)] == schema.inputs[data].type_str
        ]

    def _is_half(self, value: Value) -> bool:
        return value.producer in self.nodes and value in self.typed(value.producer, "output")

    def _holds(self, weight: Constant) -> bool:
        """Whether its largest finite magnitude is a normal number of the half type."""
        array, limits = evaluate(weight), jnp.finfo(self.dtype)
        where = np.isfinite(array)
        largest = max(array.max(initial=0, where=where), -array.min(initial=0, where=where))
        return not largest or float(limits.smallest_normal) <= largest <= float(limits.max)


def _weight_behind(value: Value) -> Constant | None:
    while (node := kept(value, *_MOVES)) and not any(x.constant is None for x in node.inputs[1:]):
        if any(x.type.is_float for x in node.inputs[1:]):
            break
        value = node.inputs[0]
    return value.constant


def _is_outer_product(node: Node) -> bool:
    """It sums nothing, so half precision would save nothing. Rotary angles are one."""
    op_type = node.attrs["call"].proto.op_type
    if op_type == "Einsum":
        return all(value.rank < 2 for value in node.inputs)
    return op_type == "MatMul" and same(node.inputs[0].shape[-1], 1)


def _needs_digits(value: Value) -> bool:
    """Whether it holds whole numbers, such as positions, or belongs to a quantized product."""
    for _ in range(_NEAREST_COUNT):
        if (node := kept(value, *_MOVES)) is None:
            break
        value = node.inputs[0]
    cast = kept(value, "Cast")
    is_counted = cast is not None and cast.inputs[0].dtype in (np.int32, np.int64)
    return is_counted or kept(value, "Range", "DequantizeLinear") is not None


def _narrow(
    e: Emitter, plan: _Plan, wide: set[Constant | None], narrowed: dict[Value, Value]
) -> None:
    node, proto, dtype = e.root, e.root.attrs["call"].proto, plan.dtype
    inputs, outputs = plan.typed(node, "input"), plan.typed(node, "output")
    positions = [i for i, name in enumerate(proto.input) if name]

    def cast(x: Value, to: np.dtype) -> Value:
        return e.onnx("Cast", x, to=np_dtype_to_tensor_dtype(to), result=TensorType(to, x.shape))

    def half(x: Value, position: int) -> Value:
        if x.constant is not None and not (x.constant in wide and x.literal is None):
            return e.constant(
                Recipe("cast", {"to": dtype}, [x.constant], TensorType(dtype, x.shape))
            )
        if x not in narrowed:
            is_mask = _MASK_INPUTS.get((proto.domain, proto.op_type)) == position
            narrowed[x] = cast(_within_range(e, x, dtype) if is_mask else x, dtype)
        return narrowed[x]

    operands = [
        half(x, i) if x in inputs else x for x, i in zip(node.inputs, positions, strict=True)
    ]
    types = [TensorType(dtype, x.shape) if x in outputs else x.type for x in node.outputs]
    results = e.node(node.op, operands, node.attrs, types, like=node).outputs
    replacements = {}
    for old, new in zip(node.outputs, results, strict=True):
        replacements[old] = widened = cast(new, old.dtype) if old in outputs else new
        narrowed[widened] = new
    replace(e, replacements, rule="half_precision")


def _within_range(e: Emitter, mask: Value, dtype: np.dtype) -> Value:
    """A finite mask stays finite, also once a score is added, or a masked row would be NaN."""
    floor, infinity = (e.literal(x, np.float32) for x in (jnp.finfo(dtype).min / 2, -np.inf))
    is_finite = e.onnx("Greater", mask, infinity, result=TensorType(bool, mask.shape))
    return e.onnx(
        "Where", is_finite, e.onnx("Max", mask, floor, result=mask.type), mask, result=mask.type
    )
