"""Which initializers are learnt. ONNX does not say, so how the model uses them decides."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

import numpy as np
from onnx import TensorProto

from jaxgraph.converters.reading.source import SourceGraph, SourceNode, walk, with_subgraphs
from jaxgraph.ir.constants import Constant, Initializer, Literal

_MASKED_OUT = -9984  # -10,000 in bfloat16


class _Role(enum.Enum):
    WEIGHT = enum.auto()  # whatever its size and content
    OPERAND = enum.auto()  # a weight, unless it is a single number or a mask
    SETTING = enum.auto()  # never learnt, whatever else it is used for


# By op type, the positions of the inputs that have the role.
_WEIGHTS: Mapping[str, Container[int]] = {
    "PRelu": (1,),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "BatchNormalization"), (1, 2)),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization", "LayerNormalization"), (1, 2)),
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm"), (0, 1, 2)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3, 7)),
}
_SETTINGS: Mapping[str, Container[int]] = {
    "BatchNormalization": (3, 4),
    "OneHot": (0, 1, 2),
    "RotaryEmbedding": (1, 2, 3),
    "STFT": (2,),
    **dict.fromkeys(("Resize", "Upsample"), (1, 2)),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), (2,)),
    # Scales and zero points. A rotation's tables lie among GroupQueryAttention's.
    "DynamicQuantizeLSTM": (8, 10),
    "DynamicQuantizeMatMul": (2,),
    "GroupQueryAttention": (7, 8, 12, 13),
    "MatMulBnb4": (2,),
    "QAttention": (3, 4),
    "QEmbedLayerNormalization": range(8, 13),
    "QGemm": (1, 4, 7),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (1, 2)),
    **dict.fromkeys(("MatMulIntegerToFloat", "MatMulNBits", "GatherBlockQuantized"), (2, 3)),
}
_READS_ONLY_TYPE = {"Shape": 0, "Size": 0, "CastLike": 1, "EyeLike": 0}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LEARNABLE_TYPES = (
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.FLOAT16,
    TensorProto.BFLOAT16,
)


def separate(graph: SourceGraph) -> tuple[SourceGraph, dict[str, np.ndarray]]:
    """The graph without its trainable weights, which it then reads as inputs, and those weights."""
    graph = _with_copies(graph)
    roles = _roles(graph)
    weights = {
        name: constant.array
        for name, constant in _constants(graph)
        if isinstance(constant, Initializer | Literal) and _is_learnt(constant, roles[name])
        if not is_local_to_function(name)
    }
    return _without(graph, weights), weights


def is_local_to_function(name: str) -> bool:
    """Such an initializer is part of the function's definition, and has a name for each call."""
    return "/::" in name


def copies(graph: SourceGraph) -> dict[str, str]:
    """The parameters that PyTorch's exporter did not store, each with its equal initializer.

    It leaves an Identity in the place of each. A new model's zero biases are all one initializer
    that way, and its BatchNorms' scales are their variances. Tied parameters get no such name.
    """
    return {
        node.outputs[0]: node.inputs[0]
        for node in graph.nodes
        if node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", node.id)
        if len(node.inputs) == len(node.outputs) == 1
        if node.inputs[0] in graph.constants and node.inputs[0] not in graph.inputs
        if re.fullmatch(r"(\w+\.)+[A-Za-z_]\w*", node.outputs[0])
    }


def _with_copies(graph: SourceGraph) -> SourceGraph:
    constants, originals = dict(graph.constants), copies(graph)
    for name, original in originals.items():
        constants[name] = constant = constants[original]
        if isinstance(constant, Initializer):
            constants[name] = Initializer(name, constant.array)
    nodes = tuple(node for node in graph.nodes if originals.keys().isdisjoint(node.outputs))
    return dataclasses.replace(graph, nodes=nodes, constants=constants)


def _constants(graph: SourceGraph) -> Iterator[tuple[str, Constant | np.ndarray]]:
    return (item for each in with_subgraphs(graph) for item in each.constants.items())


def _without(graph: SourceGraph, names: Container[str]) -> SourceGraph:
    def inner(node: SourceNode) -> SourceNode:
        bodies = {
            k: _without(v, names) for k, v in node.attrs.items() if isinstance(v, SourceGraph)
        }
        return dataclasses.replace(node, attrs={**node.attrs, **bodies}) if bodies else node

    constants = {name: each for name, each in graph.constants.items() if name not in names}
    return dataclasses.replace(graph, nodes=tuple(map(inner, graph.nodes)), constants=constants)


def _roles(graph: SourceGraph) -> Mapping[str, set[_Role]]:
    """What each tensor is used for, looking through the ops that only prepare a constant."""
    nodes, constants = list(walk(graph.nodes)), dict(_constants(graph))
    fixed = set(constants)  # the tensors that no input's values affect
    for node in nodes:
        is_fixed = fixed.issuperset(node.reads) and not node.subgraphs
        if is_fixed or node.op_type in ("Shape", "Size"):
            fixed.update(node.outputs)

    roles: dict[str, set[_Role]] = defaultdict(set)
    for name in (name for each in with_subgraphs(graph) for name in each.outputs):
        roles[name].add(_Role.OPERAND)
    for name in _biases(nodes, constants):
        roles[name].add(_Role.WEIGHT)
    for node in reversed(nodes):
        passed_on = {_Role.OPERAND}
        if fixed.issuperset(filter(None, node.outputs)):
            passed_on = {role for name in node.outputs for role in roles[name]}
            if sum(map(bool, node.inputs)) > 1 and _Role.WEIGHT in passed_on:  # a weight's mask
                passed_on = passed_on - {_Role.WEIGHT} | {_Role.OPERAND}
        for position, name in enumerate(node.inputs):
            if position in _SETTINGS.get(node.op_type, ()):
                roles[name].add(_Role.SETTING)
            elif position in _WEIGHTS.get(node.op_type, ()) and _Role.SETTING not in passed_on:
                roles[name].add(_Role.WEIGHT)
            elif not _blocks_gradient(node, position):
                roles[name] |= passed_on
    return roles


def _blocks_gradient(node: SourceNode, position: int) -> bool:
    if node.op_type == "Cast":
        return node.attrs.get("to") not in _LEARNABLE_TYPES
    return node.op_type in _COMPARISONS or _READS_ONLY_TYPE.get(node.op_type) == position


def _biases(
    nodes: list[SourceNode], constants: Mapping[str, Constant | np.ndarray]
) -> Iterator[str]:
    """The vectors that are added to the columns of a product with a weight."""
    shapes = {k: v.type.shape for k, v in constants.items() if isinstance(v, Constant)}
    nodes = [node for node in nodes if not node.domain and len(node.inputs) == 2]
    columns = {
        node.outputs[0]: shapes[node.inputs[1]][-1:]
        for node in nodes
        if node.op_type == "MatMul" and node.inputs[1] in shapes
    }
    for node in nodes:
        for product, term in (node.inputs, node.inputs[::-1]) if node.op_type == "Add" else ():
            if product in columns and shapes.get(term) == columns[product]:
                yield term


def _is_learnt(constant: Initializer | Literal, roles: set[_Role]) -> bool:
    type = constant.type
    is_quantized = type.dtype.itemsize == 1
    if (
        not type.is_float
        or is_quantized
        or not type.rank
        or not type.size
        or _Role.SETTING in roles
    ):
        return False
    if _Role.WEIGHT in roles:
        return True
    return bool(roles) and type.size > 1 and not _is_mask(constant.array)


def _is_mask(array: np.ndarray) -> bool:
    """Zeros and ones, or anything with an entry so low that it can only be there to hide one."""
    lowest, highest = array.min(), array.max()
    if (lowest, highest) == (0, 1):
        return bool(((array == 0) | (array == 1)).all())
    return bool(lowest <= _MASKED_OUT)
