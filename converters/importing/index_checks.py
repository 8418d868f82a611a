"""Bounds checks on indices that depend on data.

A compiled program cannot raise, so a stage has one more result, a *report*, which the run loop
reads. For each check it holds two uint64s: an index that was out of range, and the extent. The
index 0 is always in range, so it stands for "none", and one `reduce_max` finds an offender.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgraph.converters.importing.context import Context
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.errors import Error
from jaxgraph.ir.dims import SizeOf, is_open, same
from jaxgraph.ir.graph import Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import evaluate

if TYPE_CHECKING:
    from jaxgraph.converters.importing.importer import Importer

# For the extent n, an index is in -n..n-1, a position or category in 0..n-1, and a length in 0..n.
Kind = Literal["index", "position", "category", "length"]

_MOVES = ("reshape", "transpose", "broadcast", "slice", "flip", "tile")
_DEEPEST_LOOK = 8  # ops between a clamp and the indices' use


class IndexCheck(NamedTuple):
    node: SourceNode
    kind: Kind


class Request(NamedTuple):
    """A check that is built when the graph is closed, if its node turns out to be needed."""

    check: IndexCheck
    indices: Value
    extent: int
    column: int | None  # of the last axis


class Report(NamedTuple):
    checks: tuple[IndexCheck, ...]
    value: Value  # its last axis has an index and an extent for each check


def require_in_range(
    c: Context, indices: Value, extent: int, kind: Kind = "index", column: int | None = None
) -> None:
    """Refuse known indices that are out of range now, and have `run` refuse the others."""
    if not indices.type.size:
        return
    c.require(kind == "length" or extent > 0, "it indexes an axis of the size 0")
    first, last = _allowed(kind, extent)

    def offender(known: np.ndarray, size_of: SizeOf) -> int | None:
        known = known if column is None else known[..., column]
        ends = int(known.min()), int(known.max())
        return next((index for index in ends if not size_of(first) <= index <= size_of(last)), None)

    if (known := c.known(indices)) is not None:
        if (index := offender(known, lambda size: size)) is not None:
            raise Error(_complaint(kind, index, extent))
    elif constant := c.importer.known.for_sizes(indices):
        # Such as positions, counted up to an open length. Guards check them for each new size.
        if (span := c.importer.known.span(indices)) and first <= span[0] and span[1] <= last:
            return
        is_inside = c.decide(lambda size_of: offender(evaluate(constant(size_of)), size_of) is None)
        c.require(is_inside, "an index is out of range")
    elif c.importer.checks_indices:
        low, high = _interval(indices, _DEEPEST_LOOK)
        if is_open(extent) or low < first or high > last:
            c.checks.append(Request(IndexCheck(c.source, kind), indices, extent, column))


def raise_if_failed(checks: Sequence[IndexCheck], report: np.ndarray) -> None:
    """For the first check that failed, since the others may only be its consequences."""
    pairs = report.view(np.int64).reshape(-1, len(checks), 2)
    if pairs[..., 0].any():
        which, row = np.argwhere(pairs[..., 0].T)[0].tolist()
        node, kind = checks[which]
        raise Error(f"{node}: {_complaint(kind, *pairs[row, which].tolist())}")


def build_reports(importer: Importer, outputs: Iterable[Value], reduce: bool) -> list[Report]:
    """The checks of the nodes that `outputs` depend on, in the nodes' order.

    Without `reduce`, a report has a row for each of its indices, and so is sharded like them.
    """
    needed = _ancestors(outputs) if importer.checks else set()
    reports, extents_of = [], dict[tuple[Value, Kind, int | None], list[int]]()
    for each, results in importer.checks:
        if needed.isdisjoint(results):
            continue
        if isinstance(each, Report):
            reports.append(each)
            continue
        checked = extents_of.setdefault((each.indices, each.check.kind, each.column), [])
        # A decoder's layers all read the same positions.
        if not any(same(each.extent, extent) for extent in checked):
            checked.append(each.extent)
            reports.append(_report(Context(importer, each.check.node), each, reduce))
    if not reduce or len(reports) < 2:
        return reports
    values = [report.value for report in reports]
    ids = (id for value in values if value.producer for id in value.producer.symbols.working)
    checks = tuple(check for report in reports for check in report.checks)
    return [Report(checks, Builder(importer.graph, ids).concat(*values, axis=0))]


def has_failed(c: Context, report: Value) -> Value:
    indices = c.slice(report, ranges=[(0, report.shape[0], 2)])
    return c.greater(c.reduce_max(indices, axes=[0], keepdims=False), 0)


def passed(c: Context, report: Report) -> Value:
    """What a body that has not run reports."""
    return c.literal(np.zeros(report.value.shape, np.uint64))


def _report(c: Context, request: Request, reduce: bool) -> Report:
    check, indices, column = request.check, request.indices, request.column
    if column is not None and indices.shape[-1] > 1:
        ranges = [*((0, size, 1) for size in indices.shape[:-1]), (column, column + 1, 1)]
        indices = c.slice(indices, ranges=ranges)
    indices, extent = c.as_type(indices, np.int64), c.literal(request.extent, np.int64)
    is_below = c.less(indices, c.neg(extent) if check.kind == "index" else 0)
    is_above = c.emit("greater" if check.kind == "length" else "greater_equal", indices, extent)
    offenders = c.cast(c.where(c.or_(is_below, is_above), indices, 0), to=np.uint64)
    if reduce and offenders.rank:
        offenders = c.reduce_max(offenders, axes=range(offenders.rank), keepdims=False)
    shape = (*offenders.shape, 1)
    pair = c.reshape(offenders, shape=shape), c.broadcast(c.cast(extent, to=np.uint64), shape=shape)
    return Report((check,), c.concat(*pair, axis=offenders.rank))


def _allowed(kind: Kind, extent: int) -> tuple[int, int]:
    return -extent if kind == "index" else 0, extent if kind == "length" else extent - 1


def _complaint(kind: Kind, index: int, extent: int) -> str:
    first, last = _allowed(kind, extent)
    if kind == "category":
        return f"a value is in none of the {extent} categories"
    if kind == "length":
        return f"the length {index} is outside {first}..{last}"
    return f"the index {index} is out of range, outside {extent} entries ({first}..{last})"


def _interval(value: Value, depth: int) -> tuple[float, float]:
    """Bounds on the elements that hold whatever the model's inputs are."""
    node = value.producer
    if value.dtype == np.bool_:
        return 0, 1
    if not value.type.is_integer:
        return -math.inf, math.inf
    widest = jnp.iinfo(value.dtype).min, jnp.iinfo(value.dtype).max
    if value.literal is not None and value.literal.size:
        return int(value.literal.min()), int(value.literal.max())
    if node is None or not depth:
        return widest
    if node.op in ("arg_max", "arg_min") or (node.op == "top_k" and value is node.outputs[1]):
        extent = node.inputs[0].shape[node.attrs["axis"]]
        return widest if is_open(extent) else (0, extent - 1)
    if node.op in (*_MOVES, "cast"):
        low, high = _interval(node.inputs[0], depth - 1)
        return (low, high) if widest[0] <= low and high <= widest[1] else widest
    if node.op in ("max", "min", "mod"):
        lows, highs = zip(*(_interval(each, depth - 1) for each in node.inputs), strict=True)
        if node.op == "mod":
            return (0, highs[1] - 1) if lows[1] > 0 else widest
        return (max(lows), max(highs)) if node.op == "max" else (min(lows), min(highs))
    return widest


def _ancestors(values: Iterable[Value]) -> set[Value]:
    """With the values themselves."""
    found, stack = set[Value](), list(values)
    while stack:
        if (value := stack.pop()) not in found:
            found.add(value)
            stack += value.producer.inputs if value.producer else ()
    return found
