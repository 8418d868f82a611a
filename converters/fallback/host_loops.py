"""Loop, Scan and SequenceMap driven from the host, with the body as a program of its own."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgraph.converters.ops.control import counter_shape
from jaxgraph.converters.reading.source import Declared, SourceNode
from jaxgraph.errors import Error
from jaxgraph.limits import Limits, exceeded

Body = Callable[..., list[Any]]


def drive(node: SourceNode, inputs: list[Any], body: Body) -> list[Any]:
    """The node's outputs. `inputs` has None for an absent one, and `body` runs the subgraph."""
    try:
        return _DRIVERS[node.op_type](node, inputs, body)
    except ValueError as error:  # from NumPy, for shapes that do not go together
        raise Error(f"{node}: {error}") from error


def bounded(node: SourceNode, body: Body, limits: Limits) -> Body:
    """`body`, for one run of the node. It refuses to go on once a scan output is too large."""
    if node.op_type == "SequenceMap":  # its results stay separate tensors
        return body
    # A Loop's body returns the condition and the state first, and a Scan's the state.
    carried = max(len(node.inputs), 2) - 1
    if node.op_type == "Scan":
        carried = len(node.inputs) - node.attrs["num_scan_inputs"]
    sizes = Counter[int]()

    def step(*arguments: Any) -> list[Any]:
        results = body(*arguments)
        for column, row in enumerate(results[carried:]):
            sizes[column] += getattr(row, "nbytes", 0)
            if sizes[column] > limits.bytes:
                fact = f"{node}: a scan output has grown to {sizes[column]:,} bytes"
                raise exceeded(limits, "bytes", fact)
        return results

    return step


def _loop(node: SourceNode, inputs: list[Any], body: Body) -> list[Any]:
    limit, condition, *state = [*inputs, None, None][: max(len(inputs), 2)]
    graph = node.attrs["body"]
    counter, running = map(counter_shape, list(graph.inputs.values())[:2])
    rows = []
    for i in itertools.count() if limit is None else range(np.asarray(limit).item()):
        if condition is not None and not np.asarray(condition).item():
            break
        condition, *results = body(np.full(counter, i, np.int64), np.full(running, True), *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *_stack(rows, graph.output_types[1 + len(state) :])]


def _scan(node: SourceNode, inputs: list[Any], body: Body) -> list[Any]:
    if node.opset < 9:
        raise Error(f"{node}: before opset 9, its body must have fixed shapes and run in XLA")

    def per_tensor(attribute: str, tensors: Sequence[Any]) -> Any:
        axes = node.attrs.get(f"{attribute}_axes", [0] * len(tensors))
        directions = node.attrs.get(f"{attribute}_directions", [0] * len(tensors))
        return zip(tensors, axes, [-1 if back else 1 for back in directions], strict=True)

    count = node.attrs["num_scan_inputs"]
    state, rows = inputs[:-count], []
    scanned = [
        np.moveaxis(np.asarray(tensor), axis, 0)[::step]
        for tensor, axis, step in per_tensor("scan_input", inputs[-count:])
    ]
    for i in range(len(scanned[0])):
        results = body(*state, *(tensor[i, ...] for tensor in scanned))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    stacked = _stack(rows, node.attrs["body"].output_types[len(state) :])
    pairs = per_tensor("scan_output", stacked)
    return [*state, *(np.moveaxis(tensor[::step], 0, axis) for tensor, axis, step in pairs)]


def _sequence_map(node: SourceNode, inputs: list[Any], body: Body) -> list[Any]:
    columns = [each if isinstance(each, list) else [each] * len(inputs[0]) for each in inputs]
    rows = [body(*items) for items in zip(*columns, strict=True)]
    return [[row[i] for row in rows] for i in range(len(node.outputs))]


def _stack(rows: list[list[Any]], types: Sequence[Declared]) -> list[np.ndarray]:
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    shapes = [[dim if isinstance(dim, int) else 0 for dim in type.shape or ()] for type in types]
    pairs = zip(shapes, types, strict=True)
    return [np.empty((0, *shape), type.dtype or np.float32) for shape, type in pairs]


_DRIVERS = {"Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
