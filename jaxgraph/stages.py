"""Compiles and runs the stages of one program. Most programs have exactly one."""

from __future__ import annotations

import collections
import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxgraph import progress
from jaxgraph.cache import Cache
from jaxgraph.converters import host, host_loops
from jaxgraph.converters.staging import (
    Answers,
    DataType,
    Frontier,
    HostNode,
    ImportedStage,
    answers_key,
    import_stage,
    types_of,
)
from jaxgraph.converters.support import Dialect
from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.ir.graph import Graph
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.ops.folding import evaluate
from jaxgraph.options import Options
from jaxgraph.rewrites.driver import optimize
from jaxgraph.runtime.buffers import wait_for
from jaxgraph.runtime.entropy import Entropy
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.sharded import ShardedExecutable
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.stage import Caller, Stage, Stopwatch, gather
from jaxgraph.stage_report import log

__all__ = ["Caller", "Stage", "Stages", "Stopwatch", "gather"]

_STAGES_KEPT = 256
_VARIANTS_BEFORE_WARNING = 8


class Stages:
    """Each stage is cached for the types and the deciding values that it was imported with."""

    _compiles_ahead = True  # else an executable is compiled when it is first called

    def __init__(
        self, dialect: Dialect, options: Options, store: WeightStore, entropy: Entropy
    ) -> None:
        self._dialect, self._options, self._store, self._entropy = dialect, options, store, entropy
        self._cache: Cache[Stage] = Cache(_STAGES_KEPT)
        self._variants: collections.Counter[bytes] = collections.Counter()
        self._warned: set[str] = set()
        # For each point of the model at which a stage begins, the variant that was used last.
        self.latest: dict[Hashable, Stage] = {}

    def get(
        self, frontier: Frontier, types: Mapping[str, DataType], answers: Answers, cause: str = ""
    ) -> Stage:
        def make() -> Stage:
            with exhaustion_as_error, progress.compiling() as begin:
                return self._compile(frontier, types, answers, cause, begin)

        key = frontier.key, tuple(types[name] for name in frontier.inputs), answers_key(answers)
        stage = self._cache.get(key, make)
        self.latest[frontier.position, *frontier.answers, *answers] = stage
        return stage

    @exhaustion_as_error
    def run(
        self, stage: Stage, frontier: Frontier, values: dict[str, Any], caller: Caller
    ) -> list[Any]:
        """The frontier's outputs. `stage` is its first."""
        cause = ""
        while True:
            answers = stage.compute(values, self._entropy, caller)
            for node in stage.imported.host_nodes:
                self._run_on_host(node, values, caller)
                cause = node.source.id
            if (rest := stage.imported.rest) is None:
                return [values[name] for name in frontier.outputs]
            values = {name: values[name] for name in rest.inputs}
            cause = next((id for id, _ in answers), cause)
            stage = self.get(rest, types_of(values), answers, cause)

    def _run_on_host(self, node: HostNode, values: dict[str, Any], caller: Caller) -> None:
        source, limits = node.source, self._dialect.limits

        def read(name: str) -> Any:
            constant = node.constants.get(name)
            if constant is None:
                return values[name] if name else None
            return constant if isinstance(constant, np.ndarray) else evaluate(constant)

        def run_body(*arguments: Any) -> list[Any]:
            given = {**values, **dict(zip(source.subgraphs[0].inputs, arguments, strict=False))}
            inputs = {name: given[name] for name in node.body.inputs}
            stage = self.get(node.body, types_of(inputs), {}, source.id)
            wait_for(results := self.run(stage, node.body, inputs, caller))
            return results

        if source.subgraphs:
            body = host_loops.bounded(source, run_body, limits)
            results = caller.drive(source, list(map(read, source.inputs)), body)
            values.update(zip(source.outputs, results, strict=False))
        else:
            operands = [read(name) for name in source.inputs if name]
            host.require_room(source, operands, limits)
            results = caller.on_host(source, operands)
            values.update(zip(filter(None, source.outputs), results, strict=True))

    def _compile(
        self,
        frontier: Frontier,
        types: Mapping[str, DataType],
        answers: Answers,
        cause: str,
        begin: Callable[[str], None],
    ) -> Stage:
        options, seconds = self._options, dict[str, float]()

        @contextlib.contextmanager
        def timed(phase: str) -> Iterator[None]:
            begin(phase)
            start = time.perf_counter()
            yield
            seconds[phase] = time.perf_counter() - start

        with timed("import"):
            imported = import_stage(frontier, types, answers, self._dialect)
        self._admit([node for node in imported.host_nodes if not node.source.subgraphs])
        with timed("rewrite"):
            self._rewrite(imported.graph)
        executable = self.executable(imported, is_first=not cause)
        stage = Stage(imported, executable, seconds)
        if not stage.is_empty and self._compiles_ahead:
            with timed("lower"):
                executable.lower()
            with timed("compile"):
                executable.compile(options.dump)
            self._count_variant(frontier, cause)
            for line in stage.report().lines() if log.isEnabledFor(logging.INFO) else ():
                log.info("%s: %s", executable.name, line)
        for node in imported.host_nodes:
            log.info("%s runs on the host: %s", node.source, node.reason)
        return stage

    def executable(self, imported: ImportedStage, is_first: bool) -> Executable:
        options = self._options
        arguments = imported.graph, options.target, self._store
        settings: dict[str, Any] = {"precision": options.precision, "symbols": options.symbols}
        if options.partitioning is None:
            return Executable(*arguments, **settings)
        executable = ShardedExecutable(
            *arguments,
            partitioning=options.partitioning,
            input_names=["" if path else name for name, path in imported.inputs],
            is_read_by_host=not is_first or bool(imported.rest or imported.host_nodes),
            **settings,
        )
        if executable.is_random and options.spans_processes and options.seed is None:
            raise Error("the model has random ops, so all processes must give the same seed=")
        return executable

    def _rewrite(self, graph: Graph) -> None:
        optimize(graph, self._options.passes)

    def _admit(self, nodes: list[HostNode]) -> None:
        new = [node for node in nodes if node.source.id not in self._warned]
        listed = "; ".join(f"{node.source}: {node.reason}" for node in new)
        if new and self._options.strict:
            raise Error(f"strict=True refuses to run nodes outside XLA: {listed}")
        if new:
            self._warned.update(node.source.id for node in new)
            _warn(f"running on the host through onnx.reference: {listed}")

    def _count_variant(self, frontier: Frontier, cause: str) -> None:
        self._variants[frontier.position] += 1
        is_often = self._variants[frontier.position] >= _VARIANTS_BEFORE_WARNING
        if is_often and cause and cause not in self._warned:
            self._warned.add(cause)
            _warn(
                f"the shapes after node {cause!r} depend on data and keep changing: "
                f"that part of the model has been compiled {_VARIANTS_BEFORE_WARNING} times"
            )


def _warn(message: str) -> None:
    log.info("%s", message)
    warnings.warn(message, PerformanceWarning, stacklevel=2)
