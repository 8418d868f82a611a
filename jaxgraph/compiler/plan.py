"""The `CallPlan`: all that was decided about one stage's calls, as data that serving replays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.compiler.open_stage import Opens
from jaxgraph.compiler.stages import Stage
from jaxgraph.converters.importing.frontier import SIZES, Answers, Frontier
from jaxgraph.ir import dims
from jaxgraph.ir.formulas import Formulas, FormulaWriter, Positions
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.axes import Shape
from jaxgraph.runtime.host_arrays import padded

# A signature: its site, which is all of it but the sizes, and those sizes in one row.
Key = tuple[tuple[Any, ...], tuple[int, ...]]


class Pad(NamedTuple):
    operand: int
    capacity: Shape
    with_zeros: bool


class Table(NamedTuple):
    """An operand that the host computes from sizes, such as the taps of a Resize."""

    function: Callable[..., np.ndarray]
    arguments: Positions
    capacity: Shape


class Call(NamedTuple):
    """A plan with the true sizes of one signature filled in."""

    plan: CallPlan
    key: Key
    feed: list[np.ndarray]  # a bucket's last operands: the true sizes, and the tables
    crops: list[tuple[int, tuple[slice, ...]]]
    size_results: dict[str, np.ndarray]
    written_types: list[TensorType]  # for each of the stage's `holding.writes`


@dataclass(frozen=True, eq=False)
class CallPlan:
    """It serves the signatures within `ranges` at which the guards among its `formulas` hold.

    An exact plan is one whose ranges have one size each.
    """

    stage: Stage
    point: Hashable  # the same for all plans at one point of the model
    ranges: tuple[range, ...]
    formulas: Formulas
    pads: tuple[Pad, ...]
    scalars: Positions | None  # the true sizes that a bucket reads
    tables: tuple[Table, ...]
    crops: tuple[tuple[int, Shape, Positions], ...]  # a result, its capacity and its true shape
    size_results: Mapping[str, tuple[Positions, Shape, np.dtype]]  # only shape arithmetic
    written_types: tuple[tuple[np.dtype, Positions], ...]  # each once: most caches are alike
    type_of_write: tuple[int, ...]
    opens: Opens  # for the next stage

    def bind(self, key: Key) -> Call | None:
        """None if a guard fails."""
        if (values := self.formulas.at(key[1])) is None:
            return None
        read, feed, crops, results = values.__getitem__, [], [], {}
        if self.scalars is not None:
            feed.append(np.array([*map(read, self.scalars)] or [0], np.int64))
        for function, arguments, capacity in self.tables:
            feed.append(padded(function(*map(read, arguments)), capacity))
        for index, capacity, positions in self.crops:
            if (shape := tuple(map(read, positions))) != capacity:
                crops.append((index, tuple(map(slice, shape))))
        for name, (elements, shape, dtype) in self.size_results.items():
            results[name] = np.array([*map(read, elements)], dtype).reshape(shape)
        types = [TensorType(dtype, map(read, shape)) for dtype, shape in self.written_types]
        return Call(self, key, feed, crops, results, [*map(types.__getitem__, self.type_of_write)])


def plan_of(
    stage: Stage,
    frontier: Frontier,
    answers: Answers,
    ranges: tuple[range, ...],
    writer: FormulaWriter,
    opens: Opens,
) -> CallPlan:
    """`writer` has the guards already."""
    bucket, holding, outputs = stage.bucket, stage.holding, stage.true_outputs
    held_operands = {read.operand for read in holding.reads}
    held_results = {write.result for write in holding.writes}
    pads, tables = [], []
    if bucket and not stage.is_empty:
        pads = [
            Pad(i, capacity, i in bucket.zeroed_inputs)
            for i, capacity in enumerate(bucket.input_shapes)
            if i not in held_operands and _is_open(stage.true_inputs[i])
        ]
        tables = [
            Table(
                node.attrs["function"],
                writer.positions(node.attrs["arguments"]),
                bucket.shape(node.output.shape),
            )
            for node in bucket.tables
        ]
    crops = [
        (i, stage.imported.graph.outputs[i].shape, writer.positions(type.shape))
        for i, type in enumerate(outputs)
        if i not in held_results and _is_open(type) and not stage.is_empty
    ]
    written = [(x.type.dtype, writer.positions(x.type.shape)) for x in holding.writes]
    distinct = {type: i for i, type in enumerate(dict.fromkeys(written))}
    size_results = {
        name: (writer.positions(elements.flat), elements.shape, dtype)
        for name, (elements, dtype) in stage.imported.sizes.items()
    }
    scalars = writer.positions(bucket.scalars) if bucket else None
    return CallPlan(
        stage,
        (frontier.position, *(question for question in answers if question[1] != SIZES)),
        ranges,
        writer.finish(),
        tuple(pads),
        scalars,
        tuple(tables),
        tuple(crops),
        size_results,
        tuple(distinct),
        tuple(distinct[type] for type in written),
        opens,
    )


def _is_open(type: TensorType) -> bool:
    return any(map(dims.is_open, type.shape))
