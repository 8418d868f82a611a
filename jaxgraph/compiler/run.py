"""The run loop: a stage in XLA, then its nodes on the host, then the next stage."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxgraph.compiler.buckets import Buckets, Served
from jaxgraph.compiler.padding import Opens, Padding, cropped
from jaxgraph.compiler.report import log
from jaxgraph.compiler.stages import Stage, Stages
from jaxgraph.converters.fallback import host, host_loops
from jaxgraph.converters.importing.context import Question
from jaxgraph.converters.importing.frontier import (
    SIZES,
    Answers,
    Data,
    Frontier,
    HostNode,
    gather,
    select,
    types_of,
)
from jaxgraph.converters.importing.index_checks import raise_if_failed
from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.ops.folding import evaluate
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.buffers import wait_for
from jaxgraph.runtime.sharded import readable


class Caller:
    """Makes the calls of a run. A subclass can measure them, or make them differently."""

    def in_xla(
        self, stage: Stage, arrays: list[Array], keys: np.ndarray | None
    ) -> tuple[Array, ...]:
        return stage.executable(arrays, keys)

    def on_host(self, node: SourceNode, inputs: Sequence[Data]) -> list[Data]:
        return host.evaluate(node, inputs)

    def drive(self, node: SourceNode, inputs: list[Data], body: host_loops.Body) -> list[Data]:
        return host_loops.drive(node, inputs, body)


class Stopwatch(Caller):
    """Waits for each stage, in order to time it."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = {}
        self.calls: collections.Counter[Stage] = collections.Counter()

    def in_xla(
        self, stage: Stage, arrays: list[Array], keys: np.ndarray | None
    ) -> tuple[Array, ...]:
        start = time.perf_counter()
        outputs = jax.block_until_ready(super().in_xla(stage, arrays, keys))
        seconds = time.perf_counter() - start
        log.info("%s: run time: %.3f ms", stage.executable.name, seconds * 1e3)
        self.seconds[stage] = self.seconds.get(stage, 0) + seconds
        self.calls[stage] += 1
        return outputs


@dataclass(frozen=True)
class Run:
    stages: Stages
    caller: Caller
    reads_checks: bool = True  # which waits for each stage that has some
    buckets: Buckets | None = None  # without them, each later stage is compiled for its sizes

    @exhaustion_as_error
    def through(self, served: Served, frontier: Frontier, values: dict[str, Data]) -> list[Data]:
        """The frontier's outputs. `served` is its first stage."""
        cause, answers = "", dict[Question, np.ndarray]()
        while True:
            imported, padding = served.stage.imported, served.padding
            new = self._run_in_xla(served, values)
            for node in imported.host_nodes:
                self._run_on_host(node, values)
                cause = node.source.id
            if (rest := imported.rest) is None:
                return [values[name] for name in frontier.outputs]
            values = {name: values[name] for name in rest.inputs}
            cause = next((id for id, _ in new), cause)
            answers = {**{question: answers[question] for question in rest.asked}, **new}
            if padding:
                answers |= {(name, SIZES): x for name, x in padding.sizes.items() if name in values}
            served = self._serve(rest, values, answers, cause, padding.opens if padding else None)

    def _serve(
        self,
        frontier: Frontier,
        values: dict[str, Data],
        answers: Answers,
        cause: str,
        opens: Opens | None = None,
    ) -> Served:
        types = types_of(values)
        served = self.buckets and self.buckets.serve(frontier, types, answers, cause, opens)
        return served or Served(self.stages.get(frontier, types, answers, cause))

    def _run_in_xla(self, served: Served, values: dict[str, Data]) -> Answers:
        """Adds the stage's results to `values`, and returns the deciding values."""
        stage, padding = served
        imported = stage.imported
        arrays = [select(values.__getitem__, slot) for slot in imported.inputs]
        if stage.is_empty:
            outputs = tuple(arrays[imported.graph.inputs.index(v)] for v in imported.graph.outputs)
        else:
            keys = self.stages.keys.next_keys() if stage.executable.is_random else None
            outputs = self.caller.in_xla(stage, self._arguments(served, arrays), keys)
        checks = imported.checks if self.reads_checks else {}
        if checks or padding or not stage.is_last:
            wait_for(outputs)
        for index, reported in checks.items():
            raise_if_failed(reported, np.asarray(readable(outputs[index])))
        if padding:
            outputs = outputs if stage.is_empty else self._results(stage, padding, outputs)
            values.update(padding.sizes)
        values.update(imported.strings)
        for name, result in imported.results.items():
            values[name] = gather(result, outputs)
        return {question: np.array(outputs[i]) for question, i in imported.questions.items()}

    def _arguments(self, served: Served, arrays: list[Array]) -> list[Array]:
        return served.padding.pad(arrays) if served.padding else arrays

    def _results(
        self, stage: Stage, padding: Padding, outputs: tuple[Array, ...]
    ) -> tuple[Array, ...]:
        return tuple(map(cropped, outputs, padding.true_shapes))

    def _run_on_host(self, node: HostNode, values: dict[str, Data]) -> None:
        source, limits = node.source, self.stages.dialect.limits

        def read(name: str) -> Data:
            constant = node.constants.get(name)
            if constant is None:
                return values[name] if name else None
            return constant if isinstance(constant, np.ndarray) else evaluate(constant)

        def run_body(*arguments: Data) -> list[Data]:
            given = {**values, **dict(zip(source.subgraphs[0].inputs, arguments, strict=False))}
            inputs = {name: given[name] for name in node.body.inputs}
            served = self._serve(node.body, inputs, {}, source.id)
            wait_for(results := self.through(served, node.body, inputs))
            return results

        if source.subgraphs:
            body = host_loops.bounded(source, run_body, limits)
            results = self.caller.drive(source, list(map(read, source.inputs)), body)
            values.update(zip(source.outputs, results, strict=False))
        else:
            operands = [read(name) for name in source.inputs if name]
            host.require_room(source, operands, limits)
            results = self.caller.on_host(source, operands)
            values.update(zip(filter(None, source.outputs), results, strict=True))
