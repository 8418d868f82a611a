"""Finds the loops whose condition only counts, as TensorFlow's do: `i < n`, for a carried `i`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.converters.importing.bodies import BodyImporter
from jaxgraph.converters.importing.context import Context
from jaxgraph.ir import dims
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.folding import evaluate
from jaxgraph.ops.registry import OPS, as_tuple

_MOST_ITERATIONS = 1 << 14


class _Step(NamedTuple):
    """A node as it was imported. The guard outlives the rules' edits."""

    op: str
    attrs: Mapping[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def run(self, values: dict[Value, np.ndarray], size_of: dims.SizeOf) -> None:
        if self.op in OPS and (fold := OPS[self.op].fold):
            attrs = {name: dims.map_sizes(size_of, each) for name, each in self.attrs.items()}
            with np.errstate(all="ignore"):
                results = as_tuple(fold(*(values[each] for each in self.inputs), **attrs))
        else:
            results = (evaluate(self.attrs["value"]),)
        for value, result in zip(self.outputs, results, strict=True):
            values[value] = np.asarray(result, value.dtype)


def runs_to_limit(
    c: Context,
    body: BodyImporter,
    limit: Value,
    state: Sequence[Value],
    again: Value,
    results: Sequence[Value],
) -> bool:
    """Whether shapes and constants alone show that the condition holds until the last iteration.

    NumPy runs the part of the body that the condition depends on. With open sizes that is a guard.
    """
    counter, *carried = body.graph.inputs[: 1 + len(state)]
    updates = dict(zip(carried, results, strict=False))
    outer = dict(zip(carried, state, strict=True)) | {v: k for k, v in body.captured.items()}
    needed, stack = set[Value](), [again]
    while stack:
        if (value := stack.pop()) not in needed:
            needed.add(value)
            stack += value.producer.inputs if value.producer else [updates.get(value, value)]
    nodes = [node for node in body.graph if not needed.isdisjoint(node.outputs)]
    given = {value: c.importer.known.for_sizes(outer[value]) for value in needed & outer.keys()}
    last = c.importer.known.for_sizes(limit)
    is_scalar = all(dims.same(value.type.size, 1) for value in needed)
    if not (last and is_scalar and all(given.values()) and all(map(_is_exact_in_numpy, nodes))):
        return False

    steps = [_Step(node.op, node.attrs, tuple(node.inputs), node.outputs) for node in nodes]

    def holds(size_of: dims.SizeOf) -> bool:
        values = {value: evaluate(make(size_of)) for value, make in given.items() if make}
        if (count := evaluate(last(size_of)).item()) > _MOST_ITERATIONS:
            return False
        for i in range(count - 1):
            values[counter] = np.array(i, np.int64)
            for step in steps:
                step.run(values, size_of)
            if not values[again].all():
                return False
            values.update({old: values[new] for old, new in updates.items() if old in needed})
        return True

    return c.decide(holds)


def _is_exact_in_numpy(node: Node) -> bool:
    """Arithmetic on floats may round in another way in XLA. tf2onnx only compares in them."""
    is_rounded = node.op != "cast" and any(value.type.is_float for value in node.outputs)
    return node.is_constant or (node.op in OPS and OPS[node.op].fold is not None and not is_rounded)
