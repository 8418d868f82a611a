"""Evaluates one node with `onnx.reference`, for what XLA cannot express."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx

from jaxgraph.converters.registry import find_schema
from jaxgraph.converters.source import SourceNode
from jaxgraph.errors import Error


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
    feed = dict(zip(filter(None, node.inputs), map(_on_host, inputs), strict=True))
    try:
        results = _evaluator(node).run(None, feed)
    except Exception as error:
        raise Error(f"{node} failed on the host: {error}") from error
    return [_normalized(result) for result in results]


@functools.lru_cache(maxsize=1024)
def _evaluator(node: SourceNode) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import, and rarely needed

    from jaxgraph.converters.host_ops import OWN_OPS

    def untyped(names: tuple[str, ...]) -> list[onnx.ValueInfoProto]:
        return [onnx.helper.make_empty_tensor_value_info(name) for name in names if name]

    inputs = untyped(tuple(dict.fromkeys(node.inputs)))
    graph = onnx.helper.make_graph([node.to_proto()], "host", inputs, untyped(node.outputs))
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
