"""Checks XLA's planned allocations against the byte limit, and reports a failed allocation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax

from jaxgraph.errors import Error
from jaxgraph.ir.constants import Recipe
from jaxgraph.ir.graph import Graph, Value
from jaxgraph.limits import Limits, exceeded, require_bytes

_MOST_CPU_ELEMENTS = 2**35


def require_room_for_outputs(graph: Graph, limits: Limits) -> None:
    """Checks the outputs and folded weights, which are allocated whatever XLA fuses."""
    weights = (node.output for node in graph.walk() if node.op == "weight")
    folded = (value for value in weights if isinstance(value.constant, Recipe))
    for value in (*graph.outputs, *folded):
        if value.type.nbytes > limits.bytes:
            require_bytes(limits, _describe(value), value.type)


def require_cpu_can_index(graph: Graph) -> None:
    """Refuses huge tensors: at 2**36 elements JAX 0.12's CPU compiler divides by zero and dies."""
    stored = (node for node in graph.walk() if node.op != "broadcast")
    for value in (*(value for node in stored for value in node.outputs), *graph.outputs):
        if value.type.size >= _MOST_CPU_ELEMENTS:
            raise Error(
                f"{_describe(value)} is {value.type}, and XLA's CPU backend cannot compile a "
                "tensor of 2**35 elements or more"
            )


def plan_of(compiled: Any) -> Any:
    """XLA's memory plan, or None: a compile of cuDNN's attention without a GPU stops before it."""
    try:
        return compiled.memory_analysis()
    except jax.errors.JaxRuntimeError:
        return None


def require_room_for_plan(compiled: Any, graph: Graph, limits: Limits) -> None:
    """Checks the one buffer in which XLA puts all intermediate results."""
    memory = plan_of(compiled)
    if memory and (size := memory.temp_size_in_bytes) > limits.bytes:
        results = [v for node in graph.walk() if not node.is_constant for v in node.outputs]
        largest = max(results or graph.outputs, key=lambda value: value.type.nbytes)
        fact = f"XLA plans a buffer of {size:,} bytes for the intermediate tensors"
        raise exceeded(limits, "bytes", f"{fact}, of which {_describe(largest)} is the largest")


def wait_for(results: Iterable[Any]) -> None:
    """Waits for results, since reading an array that XLA failed to allocate aborts the process."""
    for result in results:
        if isinstance(result, list):
            wait_for(result)
        elif hasattr(result, "block_until_ready"):
            result.block_until_ready()


def _describe(value: Value) -> str:
    if value.producer is None:
        return "an input"
    ids = value.producer.symbols.working
    return f"the result of node {ids[-1]!r}" if ids else f"the result of a {value.producer.op}"
