"""The element type and the rank of a tensor, as the nodes that read it require them.

Nothing infers the result of an unknown op, and many files do not declare it. Without a type for it,
no rule could work on what follows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from jaxgraph.converters.export.value_types import tensor_proto
from jaxgraph.converters.importing.registry import find_schema
from jaxgraph.converters.reading.source import Declared, SourceGraph, SourceNode
from jaxgraph.converters.reading.tensors import declared_type

_KEEP_RANK = {
    *("BatchNormalization", "Cast", "Concat", "Conv", "Identity", "LayerNormalization", "Pad"),
    *("AveragePool", "MaxPool", "Slice", "Softmax", "Transpose"),
    *("Abs", "Clip", "Erf", "Exp", "Gelu", "LeakyRelu", "Neg", "Relu", "Sigmoid", "Sqrt", "Tanh"),
}
_BROADCAST = ("Add", "Div", "Mul", "Pow", "Sub")


def with_hints(
    graph: SourceGraph, declared: Mapping[str, onnx.TypeProto]
) -> dict[str, onnx.TypeProto]:
    """`declared`, and a type for further tensors of the graph."""
    if all(find_schema(node.domain, node.op_type, node.opset) for node in graph.nodes):
        return dict(declared)
    types = {name: declared_type(proto) for name, proto in declared.items()}
    types |= zip(graph.outputs, graph.output_types, strict=True)
    constants: dict[str, Any] = {
        name: getattr(each, "type", each) for name, each in graph.constants.items()
    }
    for node in (node for node in graph.nodes if node.op_type == "Constant"):
        if isinstance(content := node.attrs.get("value"), np.ndarray):
            constants[node.outputs[0]] = content
    types |= {name: Declared(dtype=x.dtype, shape=x.shape) for name, x in constants.items()}
    dtypes = {
        name: x.dtype for name, x in (types | dict(graph.inputs)).items() if x.dtype is not None
    }
    ranks = {name: len(x.shape) for name, x in types.items() if x.shape is not None}
    for node in reversed(graph.nodes):
        if not node.domain and (node.op_type in _KEEP_RANK or node.op_type in _BROADCAST):
            _pass_back(node, dtypes, ranks)
    hinted = {k: tensor_proto(dtypes[k], [None] * rank) for k, rank in ranks.items() if k in dtypes}
    return hinted | {
        k: x for k, x in declared.items() if x.tensor_type.HasField("shape") or k not in hinted
    }


def _pass_back(node: SourceNode, dtypes: dict[str, np.dtype], ranks: dict[str, int]) -> None:
    operands = node.inputs if node.op_type in _BROADCAST else node.inputs[:1]
    alike = [*node.inputs[: 2 if node.op_type in ("Add", "Div", "Mul", "Sub", "Conv") else 1]]
    alike += node.outputs[:1] if node.op_type != "Cast" else ()
    if (dtype := next((dtypes[name] for name in alike if name in dtypes), None)) is not None:
        dtypes.update(dict.fromkeys(alike, dtype))
    rank = ranks.get(node.inputs[1] if node.op_type == "Conv" else node.outputs[0])
    rank = len(node.attrs["perm"]) if "perm" in node.attrs else rank
    unknown = [name for name in dict.fromkeys(operands) if name not in ranks]
    known = [ranks[name] for name in operands if name in ranks]
    if rank is not None and len(unknown) == 1 and all(each < max(rank, 1) for each in known):
        ranks[unknown[0]] = rank
