"""Lowering for a caller whose 64-bit mode is off.

JAX transposes and batches after our trace has ended, and so in the caller's mode. Its rules cope
with int64 there, but not with float64. So whatever a gradient can flow through is float32, and
float64 is left only to arithmetic on integers and constants.
"""

from __future__ import annotations

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ops.registry import OPS, Array
from jaxgraph.runtime.embedding import EmbeddedLowering

_FLOAT32 = np.dtype(np.float32)


def has_float64(graph: Graph) -> bool:
    values = (value for node in graph.walk() if not node.is_constant for value in node.outputs)
    return any(value.dtype == np.float64 for value in (*graph.inputs, *values))


def without_float64(x: Array) -> Array:
    return x.astype(_FLOAT32) if x.dtype == np.float64 else x


class NarrowLowering(EmbeddedLowering):
    """A float64 value of the graph may be held as float32, and its inputs must be."""

    def _lower(self, node: Node, operands: list[Array], keys: Array | None) -> Any:
        if node.is_constant:
            return super()._lower(node, operands, keys)
        if node.op == "bitcast":
            return super()._lower(node, [jnp.asarray(operands[0], node.inputs[0].dtype)], keys)
        is_narrow = any(x.dtype.name in ("float32", "float16", "bfloat16") for x in operands)
        if not (is_narrow or node.bodies or OPS[node.op].random):
            return super()._lower(node, operands, keys)
        narrow = copy.copy(node)
        narrow.attrs = {
            name: _FLOAT32 if isinstance(value, np.dtype) and value == np.float64 else value
            for name, value in node.attrs.items()
        }
        return super()._lower(narrow, list(map(without_float64, operands)), keys)

    def _call(self, body: Graph, *arguments: Any, **keywords: Any) -> tuple[Array, ...]:
        return jax.tree.map(without_float64, super()._call(body, *arguments, **keywords))
