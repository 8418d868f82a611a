"""The one way from ONNX nodes to an optimized graph, and from that to an executable."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxgraph.compiler.options import Options
from jaxgraph.converters.importing.frontier import (
    Answers,
    DataType,
    Frontier,
    ImportedStage,
    import_stage,
)
from jaxgraph.converters.importing.registry import ConverterTable
from jaxgraph.errors import Error
from jaxgraph.ir.dims import Dimensions
from jaxgraph.rewrites.engine.rules import Purpose
from jaxgraph.rewrites.padding import Bucket, pad
from jaxgraph.rewrites.pipeline import optimize, recognize
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.sharded import ShardedExecutable
from jaxgraph.runtime.weights import WeightStore

Phase = Callable[[str], contextlib.AbstractContextManager[Any]]  # times a phase, by its name


def build(
    frontier: Frontier,
    types: Mapping[str, DataType],
    dialect: ConverterTable,
    options: Options,
    purpose: Purpose,
    *,
    answers: Answers | None = None,
    after_import: Callable[[ImportedStage], None] = lambda _: None,
    stop_after: int | None = None,
    phase: Phase = contextlib.nullcontext,
    dimensions: Dimensions | None = None,
) -> ImportedStage:
    """The frontier's first stage. `after_import` may refuse it, or edit it before any rule runs.

    With `dimensions`, whose `Dim`s stand in the types, `build_bucket` finishes it for each bucket.
    """
    with phase("import"):
        stage = import_stage(
            frontier,
            types,
            answers or {},
            dialect,
            checks_indices=purpose == "run",
            dimensions=dimensions,
            is_sharded=options.partitioning is not None,
        )
    after_import(stage)
    for past, present in _fed_back(stage, options):
        node = stage.graph.outputs[present].producer
        if node and node.op == "append_to_cache" and node.inputs[0] is stage.graph.inputs[past]:
            node.attrs = {**node.attrs, "clears": False}  # nobody sees a held cache's later rows
    with phase("rewrite"):
        if dimensions:
            recognize(stage.graph, options.rule_context(purpose), options.rules, dimensions)
        else:
            optimize(stage.graph, options.rule_context(purpose), options.rules, stop_after)
    return stage


def build_bucket(
    stage: ImportedStage,
    dimensions: Dimensions,
    ranges: Sequence[range],
    options: Options,
    phase: Phase,
) -> tuple[ImportedStage, Bucket]:
    with phase("pad"):
        graph, bucket = pad(stage.graph, dimensions, ranges)
    with phase("rewrite"):
        optimize(graph, options.rule_context("run"), options.rules)
    return dataclasses.replace(stage, graph=graph), bucket


def executable_of(
    stage: ImportedStage, options: Options, store: WeightStore, is_first: bool = True
) -> Executable:
    """It is lowered and compiled when that is first needed."""
    arguments = stage.graph, options.target, store
    settings: dict[str, Any] = {"precision": options.precision, "symbols": options.symbols}
    if options.partitioning is None:
        inputs, outputs = stage.graph.inputs, stage.graph.outputs
        pairs = {present: past for past, present in _fed_back(stage, options)}
        fits = (i for j, i in sorted(pairs.items()) if inputs[i].type == outputs[j].type)
        return Executable(
            *arguments,
            **settings,
            donated=[i for i in fits if inputs[i].uses],
            xla_options=dict(options.xla),
            cache=None if options.dump else options.cache,
        )
    executable = ShardedExecutable(
        *arguments,
        partitioning=options.partitioning,
        input_names=["" if path else name for name, path in stage.inputs],
        is_read_by_host=not (is_first and stage.is_last),
        **settings,
    )
    if executable.is_random and options.spans_processes and options.seed is None:
        raise Error("the model has random ops, so all processes must give the same seed=")
    return executable


def _fed_back(stage: ImportedStage, options: Options) -> Iterator[tuple[int, int]]:
    """The position of each held input that nothing reads later, and of its next value."""
    positions = {name: i for i, (name, _) in enumerate(stage.inputs)} if stage.is_last else {}
    for input, output in options.state:
        if input in positions and isinstance(result := stage.results.get(output or ""), int):
            yield positions[input], result
