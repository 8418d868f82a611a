"""Evaluates one node with `onnx.reference`, for what XLA cannot express."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from jaxgraph.converters.fallback import host_sequences
from jaxgraph.converters.importing.registry import find_schema
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.converters.reading.tensors import LARGEST_LITERAL, declared_type
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import Limits, exhaustion, require_bytes

# An evaluator may hold a whole forest of trees, so it goes with its model.
_evaluators: weakref.WeakKeyDictionary[SourceNode, Any] = weakref.WeakKeyDictionary()


def can_evaluate(node: SourceNode) -> bool:
    if node.subgraphs or find_schema(node.domain, node.op_type, node.opset) is None:
        return False
    try:
        _evaluator(node)
    except Exception as error:  # any other is about the node's attributes, and `evaluate` says so
        return not isinstance(error, NotImplementedError)
    return True


def evaluate(node: SourceNode, inputs: Sequence[Any]) -> list[Any]:
    """The values of the node's named outputs, given those of its named inputs."""
    if host_sequences.handles(node, inputs):
        return host_sequences.evaluate(node, inputs)
    feed = dict(zip(filter(None, node.inputs), map(_on_host, inputs), strict=True))
    try:
        results = _evaluator(node).run(None, feed)
    except Exception as error:
        raise Error(f"{node} failed on the host: {exhaustion(error) or error}") from error
    return [_normalized(result) for result in results]


def require_room(node: SourceNode, inputs: Sequence[Any], limits: Limits) -> None:
    """Refuses the results that ONNX's shape inference can tell to be too large."""
    if host_sequences.handles(node, inputs):
        return host_sequences.require_room(node, inputs[0], limits)
    for inferred in map(declared_type, _inferred_types(node, inputs)):
        if inferred.dtype is not None and inferred.shape:
            shape = [dim if isinstance(dim, int) else 1 for dim in inferred.shape]
            require_bytes(limits, f"{node}: a result", TensorType(inferred.dtype, shape))


def _inferred_types(node: SourceNode, inputs: Sequence[Any]) -> list[onnx.TypeProto]:
    schema = find_schema(node.domain, node.op_type, node.opset)
    if schema is None or not all(hasattr(each, "dtype") for each in inputs):
        return []
    types, data = {}, {}
    try:
        for name, array in zip(filter(None, node.inputs), inputs, strict=True):
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            types[name] = helper.make_tensor_type_proto(element, array.shape)
            if array.dtype != np.object_ and array.ndim < 2 and array.size <= LARGEST_LITERAL:
                data[name] = numpy_helper.from_array(np.asarray(array))
        opsets = [helper.make_opsetid(node.domain, node.opset)]
        found = shape_inference.infer_node_outputs(
            schema, node.to_proto(), types, data, None, opsets
        )
    except Exception:  # its errors have no common base, and `evaluate` says what is wrong
        return []
    return list(found.values())


def _evaluator(node: SourceNode) -> Any:
    return _evaluators.get(node) or _evaluators.setdefault(node, _new_evaluator(node))


def _new_evaluator(node: SourceNode) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import, and rarely needed

    from jaxgraph.converters.fallback.host_ops import OWN_OPS

    def untyped(names: tuple[str, ...]) -> list[onnx.ValueInfoProto]:
        return [helper.make_empty_tensor_value_info(name) for name in names if name]

    inputs = untyped(tuple(dict.fromkeys(node.inputs)))
    graph = helper.make_graph([node.to_proto()], "host", inputs, untyped(node.outputs))
    return ReferenceEvaluator(graph, opsets=dict(node.opsets), new_ops=OWN_OPS)


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_host(item) for item in value]
    return np.asarray(value) if isinstance(value, jax.Array) else value


def _normalized(value: Any) -> Any:
    if isinstance(value, list):
        return [_normalized(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, object if value.dtype.kind in "US" else None)
    return value
