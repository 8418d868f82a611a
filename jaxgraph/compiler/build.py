"""The one way from ONNX nodes to an optimized graph, and from that to an executable."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

from jaxgraph.compiler.holding import positions
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.regions import schedule_of
from jaxgraph.compiler.state_pairs import Pair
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
from jaxgraph.ir.graph import Graph
from jaxgraph.rewrites.engine.rules import Purpose, RuleContext
from jaxgraph.rewrites.padding import Bucket, pad
from jaxgraph.rewrites.pipeline import optimize, recognize
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.regional import Region, Regional
from jaxgraph.runtime.sharded import ShardedExecutable
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.util.cache_folder import CacheFolder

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
    state: Sequence[Pair] = (),
) -> ImportedStage:
    """The frontier's first stage. `after_import` may refuse it, or edit it before any rule runs.

    With `dimensions`, whose `Dim`s stand in the types, each bucket pads it and ends the rewriting.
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
            fed_back=[pair.output for pair in state if pair.output],
        )
    after_import(stage)
    with phase("rewrite"):
        if dimensions:
            recognize(stage.graph, options.rule_context(purpose), options.rules, dimensions)
        else:
            optimize(
                stage.graph, _context(options, purpose, stage, state), options.rules, stop_after
            )
    return stage


def padded_stage(
    stage: ImportedStage, dimensions: Dimensions, ranges: Sequence[range], state: Sequence[Pair]
) -> tuple[ImportedStage, Bucket]:
    held = [(i, j) for i, j in positions(stage, state) if j is not None]
    graph, bucket = pad(stage.graph, dimensions, ranges, held)
    return dataclasses.replace(stage, graph=graph), bucket


def optimize_padded(stage: ImportedStage, options: Options, state: Sequence[Pair]) -> None:
    optimize(stage.graph, _context(options, "run", stage, state), options.rules)


def _context(
    options: Options, purpose: Purpose, stage: ImportedStage, state: Sequence[Pair]
) -> RuleContext:
    held = {i: j for i, j in positions(stage, state) if i is not None}
    return dataclasses.replace(options.rule_context(purpose), held=held)


def regional_of(
    whole: Executable,
    donated: Mapping[int, int],
    known: MutableMapping[Hashable, Region],
    options: Options,
    store: WeightStore,
    cache: CacheFolder | None,
) -> Regional | None:
    """None if too little repeats. `known` has the regions of other stages, and gains these."""

    def region_of(key: Hashable, graph: Callable[[], Graph], count: int) -> Region:
        settings = {"precision": options.precision, "xla_options": dict(options.xla)}
        return known.get(key) or known.setdefault(
            key, Region(graph(), options.target, store, count, **settings, cache=cache)
        )

    # On a GPU a step should be one launch of one CUDA graph.
    if options.target.platform != "cpu" or options.partitioning:
        return None
    schedule = schedule_of(whole.graph, donated, region_of)
    return schedule and Regional(whole, schedule)


def executable_of(
    stage: ImportedStage,
    options: Options,
    store: WeightStore,
    is_first: bool = True,
    donated: Sequence[int] = (),
    cache: CacheFolder | None = None,
) -> Executable:
    """It is lowered and compiled when that is first needed."""
    arguments = stage.graph, options.target, store
    settings: dict[str, Any] = {"precision": options.precision, "symbols": options.symbols}
    if options.partitioning is None:
        return Executable(
            *arguments, **settings, donated=donated, xla_options=dict(options.xla), cache=cache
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
