"""If, Loop and Scan as `lax` control flow. What `lax` cannot express is handed back."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from jaxgraph.converters.importing.bodies import BodyImporter, require_fit
from jaxgraph.converters.importing.context import Context, Inline, Item, NeedsHost
from jaxgraph.converters.importing.importer import ConverterError
from jaxgraph.converters.importing.index_checks import Report, has_failed, passed
from jaxgraph.converters.importing.registry import converts
from jaxgraph.converters.importing.trip_count import runs_to_limit
from jaxgraph.converters.ops.shape import crop
from jaxgraph.converters.reading.parse import alias
from jaxgraph.converters.reading.source import Declared, SourceGraph, walk
from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.ir.dims import as_extent, maximum
from jaxgraph.ir.graph import Value
from jaxgraph.ir.types import TensorType

Values = tuple[Value, ...]
Ints = Sequence[int] | None

_COUNTER = TensorType(np.int64, ())


@converts("If")
def if_(
    c: Context, condition: Value, *, then_branch: SourceGraph, else_branch: SourceGraph
) -> Values | Inline:
    branches = then_branch, else_branch
    counts = {len(c.source.outputs), *(len(branch.outputs) for branch in branches)}
    c.require(len(counts) == 1, "it and its branches differ in their number of outputs")
    for branch in branches:
        require_fit(c, branch, 0)
    _require_one(c, "condition", condition, bool)
    if c.known(condition) is None and (results := _as_cond(c, condition, branches)) is not None:
        return results
    taken, other = branches if c.scalar(condition) else branches[::-1]
    for node in walk(other.nodes):
        c.importer.account_for(node)
        c.importer.depart(node, "dead")
    pairs = zip(taken.outputs, c.source.outputs, strict=True)
    return Inline([*taken.nodes, *(alias(c.source, *pair) for pair in pairs)], taken.constants)


def _require_one(c: Context, role: str, value: Value | None, dtype: type) -> None:
    if value is not None:
        fits = value.type.size == 1 and value.dtype == dtype
        c.require(fits, f"its {role} is {value.type}, not one {np.dtype(dtype)}")


def _as_cond(c: Context, condition: Value, branches: Sequence[SourceGraph]) -> Values | None:
    importers = [BodyImporter(c, branch) for branch in branches]
    try:
        results = [_attempt(importer, []) for importer in importers]
    except NeedsHost:  # a branch may be invalid for these shapes, and never be taken
        return None
    types, other_types = ([value.type for value in values] for values in results)
    if types != other_types:
        return None
    reports = [each.report(values) for each, values in zip(importers, results, strict=True)]
    for importer, values, own in zip(importers, results, reports, strict=True):
        values += [r.value if r is own else passed(importer.glue, r) for r in reports if r]
    captures = list({**importers[0].captured, **importers[1].captured})
    bodies = [each.close(values, captures) for each, values in zip(importers, results, strict=True)]
    inputs = [c.reshaped(condition, ()), *captures]
    types = [value.type for value in results[0]]
    node = c.node("if", inputs, {"captures": len(captures)}, types, bodies=bodies)
    return without_reports(c, node.outputs, reports, len(other_types))


def without_reports(
    c: Context, outputs: Values, reports: Sequence[Report | None], start: int
) -> Values:
    """The outputs from `start` on begin with the bodies' reports, which become the node's own."""
    checks = [report.checks for report in reports if report]
    c.checks += map(Report, checks, outputs[start:])
    return (*outputs[:start], *outputs[start + len(checks) :])


def _carry(importer: BodyImporter, report: Report, position: int) -> Value:
    """Makes the report a loop's state at `position`, where its first failure stays."""
    graph = importer.graph
    earlier = graph.add_input(report.value.type)
    graph.inputs.insert(1 + position, graph.inputs.pop())
    return importer.glue.where(has_failed(importer.glue, earlier), earlier, report.value)


@converts("Loop", structural=True)
def loop(
    c: Context,
    limit: Value | None = None,
    condition: Value | None = None,
    *carried: Item,
    body: SourceGraph,
) -> Values:
    require_fit(c, body, 2 + len(carried), own_results=1)
    c.require(len(body.outputs) > len(carried), "its body has too few outputs")
    _require_one(c, "trip count", limit, np.int64)
    _require_one(c, "condition", condition, bool)
    state = [item for item in carried if isinstance(item, Value)]
    if len(state) < len(carried):
        raise NeedsHost("it carries something other than tensors")

    importer = BodyImporter(c, body)
    counter, running = (counter_shape(declared) for declared in list(body.inputs.values())[:2])
    iteration = importer.glue.reshaped(importer.graph.add_input(_COUNTER), counter)
    inputs = [importer.graph.add_input(value.type) for value in state]
    # The body only runs while the condition holds.
    leading = [iteration, importer.glue.full(running, True, bool)]
    again, *results = _attempt(importer, [*leading, *inputs])
    _require_one(c, "body's condition", again, bool)
    never_stops_early = _is_true(importer.glue, again)
    has_rows = len(results) > len(state)
    _require_steady(state, results)
    if has_rows and limit is not None and not never_stops_early:
        never_stops_early = runs_to_limit(c, importer, limit, state, again, results)

    is_counted = limit is not None and c.known(limit) is not None and _is_true(c, condition)
    if limit is not None and never_stops_early and (has_rows or is_counted):
        starts = condition is None or c.scalar(condition)
        length = as_extent(maximum(c.dim(limit), 0)) if starts else 0
        return _scan_node(c, importer, state, [], results, length)
    if has_rows:
        raise NeedsHost("the length of its scan outputs depends on data")
    bound = c.literal(np.iinfo(np.int64).max) if limit is None else c.reshaped(limit, ())
    start = c.literal(True) if condition is None else c.reshaped(condition, ())
    again = importer.glue.reshaped(again, ())
    if report := importer.report([again, *results]):
        results.append(_carry(importer, report, len(state)))
        state.append(passed(c, report))
        # On what a bad index has read, the condition might hold for ever.
        again = importer.glue.where(has_failed(importer.glue, report.value), False, again)
    captures = list(importer.captured)
    graph = importer.close([again, *results], captures)
    operands, types = [bound, start, *state, *captures], [value.type for value in state]
    node = c.node("while", operands, {"captures": len(captures)}, types, bodies=[graph])
    return without_reports(c, node.outputs, [report], len(carried))


def counter_shape(declared: Declared) -> tuple[int, ...]:
    """A body may take its iteration number and its condition as scalars or as vectors of one."""
    return (1,) * len(declared.shape or ())


def _is_true(c: Context, condition: Value | None) -> bool:
    return condition is None or bool(np.all(c.known(condition)))


def _attempt(importer: BodyImporter, arguments: list[Value]) -> list[Value]:
    try:
        return importer.call(arguments)
    except Error as error:  # it is raised again, but only if the subgraph ever runs
        if isinstance(error, ConverterError):
            warnings.warn(f"a subgraph waits for the run: {error}", PerformanceWarning, 2)
        raise NeedsHost(f"its body does not fit the first iteration's shapes: {error}") from None


def _require_steady(state: Sequence[Value], results: Sequence[Value]) -> None:
    for before, after in zip(state, results, strict=False):
        if before.type != after.type:
            raise NeedsHost(f"its state changes from {before.type} to {after.type}")


def _scan_node(
    c: Context,
    importer: BodyImporter,
    state: Sequence[Value],
    scanned: Sequence[Value],
    results: list[Value],
    length: int,
) -> Values:
    c.require_room("the list of its iteration numbers", [length], np.int64)
    count = len(state)
    if report := importer.report(results):
        results = [*results[:count], _carry(importer, report, count), *results[count:]]
        state = [*state, passed(c, report)]
    captures = list(importer.captured)
    types = [value.type for value in state]
    types += [TensorType(row.dtype, (length, *row.shape)) for row in results[len(state) :]]
    attrs = {"length": length, "carried": len(state), "captures": len(captures)}
    body = importer.close(results, captures)
    node = c.node("scan", [*state, *scanned, *captures], attrs, types, bodies=[body])
    return without_reports(c, node.outputs, [report], count)


@converts("Scan")
def scan(
    c: Context,
    first: Value | None,  # in opset 8 the lengths, which are optional
    *others: Value,
    body: SourceGraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
    directions: Ints = None,
) -> Values:
    inputs = others if first is None or c.opset < 9 else (first, *others)
    c.require(0 < num_scan_inputs <= len(inputs), "num_scan_inputs is out of range")
    require_fit(c, body, len(inputs))
    if c.opset < 9:
        return _batched_scan(c, first, inputs, body, num_scan_inputs, directions)
    state, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for i, axis in enumerate(scan_input_axes or ()):
        scanned[i] = _move_axis(c, scanned[i], c.axis(axis, scanned[i].rank), 0)
    results = _scan_rows(c, state, _reverse(c, scanned, scan_input_directions), body)
    stacked = _reverse(c, results[len(state) :], scan_output_directions)
    for i, axis in enumerate(scan_output_axes or ()):
        stacked[i] = _move_axis(c, stacked[i], 0, c.axis(axis, stacked[i].rank))
    return (*results[: len(state)], *stacked)


def _scan_rows(
    c: Context, state: Sequence[Value], scanned: Sequence[Value], body: SourceGraph
) -> Values:
    length, *others = lengths = [value.shape[0] for value in scanned]
    c.require(
        all(each == length for each in others), f"its scan inputs differ in length: {lengths}"
    )
    c.require(len(body.outputs) >= len(state), "its body has too few outputs")
    importer = BodyImporter(c, body)
    importer.graph.add_input(_COUNTER)
    types = [*(v.type for v in state), *(TensorType(v.dtype, v.shape[1:]) for v in scanned)]
    results = importer.call([importer.graph.add_input(type) for type in types])
    _require_steady(state, results)
    return _scan_node(c, importer, state, scanned, results, length)


def _batched_scan(
    c: Context,
    lengths: Value | None,
    tensors: Sequence[Value],
    body: SourceGraph,
    count: int,
    directions: Ints,
) -> Values:
    """Opset 8: everything has a batch axis in front, and each row may have its own length."""
    c.require(tensors[-1].rank > 1, "needs [batch, length, ...] to scan")
    batch, longest = tensors[-1].shape[:2]
    c.require_nodes(batch * (1 + len(list(walk(body.nodes)))))
    c.copies *= batch
    by_row = []
    for row, length in enumerate([longest] * batch if lengths is None else c.ints(lengths)):
        c.require(0 <= length <= longest, f"the length {length} is not within {longest}")
        items = [c.gather(tensor, np.int64(row), axis=0) for tensor in tensors]
        scanned = [crop(c, item, {0: (0, length)}) for item in items[-count:]]
        results = list(_scan_rows(c, items[:-count], _reverse(c, scanned, directions), body))
        for i in range(len(items) - count, len(results)):
            padding = c.full((longest - length, *results[i].shape[1:]), 0, results[i].dtype)
            results[i] = c.concat(results[i], padding, axis=0)
        by_row.append([c.reshape(result, shape=(1, *result.shape)) for result in results])
    return tuple(c.concat(*rows, axis=0) for rows in zip(*by_row, strict=True))


def _reverse(c: Context, values: Sequence[Value], directions: Ints) -> list[Value]:
    pairs = zip(values, directions or [0] * len(values), strict=True)
    return [c.flip(value, axes=[0]) if backwards else value for value, backwards in pairs]


def _move_axis(c: Context, x: Value, source: int, destination: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != source]
    perm.insert(destination, source)
    return x if source == destination else c.transpose(x, perm=perm)


@converts("SequenceMap", structural=True)
def sequence_map(c: Context, *inputs: Item, body: SourceGraph) -> Values:
    require_fit(c, body, len(inputs))
    raise NeedsHost("the elements of a sequence may each have their own shape")
