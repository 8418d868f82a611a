"""Weights on a device, shared by all programs of one model."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import jax
import numpy as np

from jaxgraph.ir.constants import Constant, weight_name
from jaxgraph.ir.graph import Graph
from jaxgraph.ops.cast import bit_width
from jaxgraph.ops.folding import evaluate


def named_weights(graph: Graph) -> dict[str, Constant]:
    """The graph's weights, each under its first initializer's name, numbered where that repeats."""
    weights = dict.fromkeys(node.attrs["value"] for node in graph.walk() if node.op == "weight")
    return with_unique_names([(weight_name(weight) or "constant", weight) for weight in weights])


def with_unique_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for position, (name, item) in enumerate(pairs):
        # Argument names share op_name's limits.
        name = name[-200:].encode("ascii", "replace").decode()
        while name in named:
            name += f"#{position}"
        named[name] = item
    return named


class WeightStore:
    """Evaluates each recipe once for each device, and keeps it while a program uses it."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Any, jax.Array] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, weight: Constant, device: Any) -> jax.Array:
        with self._lock:
            array = self._arrays.get((weight.digest, device))
            if array is None:
                content = np.asarray(evaluate(weight), order="C")
                # JAX 0.10 refuses a committed array of under 8 bits an element, for its layout.
                committed_to = device if bit_width(content.dtype) >= 8 else None
                with jax.enable_x64(True), jax.default_device(device):
                    array = jax.device_put(content, committed_to)
                self._arrays[weight.digest, device] = array
            return array
