"""The run loop: a stage in XLA, then its nodes on the host, then the next stage."""

from __future__ import annotations

import collections
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxgraph.compiler.buckets import Request
from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.open_stage import Opens
from jaxgraph.compiler.plan import Call
from jaxgraph.compiler.plan_table import key_of
from jaxgraph.compiler.report import log
from jaxgraph.compiler.stages import Manner, Stage
from jaxgraph.converters.fallback import host, host_loops
from jaxgraph.converters.fallback.host_sequences import kept_on_host
from jaxgraph.converters.importing.context import HostSequence, Question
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
from jaxgraph.ops.folding import evaluate
from jaxgraph.ops.registry import Array
from jaxgraph.runtime.buffers import wait_for
from jaxgraph.runtime.executable import Dump
from jaxgraph.runtime.host_arrays import padded
from jaxgraph.runtime.sharded import readable
from jaxgraph.util.interrupts import interrupts_deferred


class Caller:
    """Makes the calls of a run. A subclass can measure them, or make them differently."""

    takes_buckets = True  # for a loop's body, even in a run of exact sizes
    takes_regions = False

    def calls_regions(self, stage: Stage) -> bool:
        return self.takes_regions and not stage.executable.is_compiled

    def in_xla(
        self, stage: Stage, arrays: list[Array], keys: np.ndarray | None
    ) -> tuple[Array, ...]:
        if stage.regional and self.calls_regions(stage):
            return stage.regional(arrays, keys)
        return stage.executable(arrays, keys)

    def on_host(self, node: SourceNode, inputs: Sequence[Data]) -> list[Data]:
        return host.evaluate(node, inputs)

    def drive(self, node: SourceNode, inputs: list[Data], body: host_loops.Body) -> list[Data]:
        return host_loops.drive(node, inputs, body)


class RegionalCaller(Caller):
    """Calls a stage's regions, until something has had its whole program compiled."""

    takes_regions = True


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


@dataclass
class Run:
    """One call. `latest` gains each stage's `Call`, by its point in the model."""

    compilation: Compilation
    caller: Caller
    is_exact: bool = True  # whether the later stages are compiled for their sizes, or for buckets
    reads_checks: bool = True  # which waits for each stage that has some
    latest: dict[Hashable, Call] = field(default_factory=dict)
    dump: Dump | None = None

    def through(
        self, frontier: Frontier, values: dict[str, Any], call: Call | None = None
    ) -> list[Data]:
        """The frontier's outputs. `call` is that of its first stage."""
        cause, answers = "", dict[Question, np.ndarray]()
        call = call or self._find(frontier, values, {}, cause)
        while True:
            imported = call.plan.stage.imported
            new = self._replay(call, values)
            for node in imported.host_nodes:
                self._run_on_host(node, values)
                cause = node.source.id
            if (rest := imported.rest) is None:
                return [*map(values.__getitem__, frontier.outputs)]
            values = {name: values[name] for name in rest.inputs}
            cause = next((id for id, _ in new), cause)
            answers = {**{question: answers[question] for question in rest.asked}, **new}
            answers |= {(name, SIZES): x for name, x in call.size_results.items() if name in values}
            call = self._find(rest, values, answers, cause, call.plan.opens)

    def _find(
        self,
        frontier: Frontier,
        values: dict[str, Any],
        answers: Answers,
        cause: str,
        opens: Opens | None = None,
    ) -> Call:
        key = key_of(frontier, values, answers)
        if call := self.compilation.plans.find(key, self.is_exact):
            return call
        manner = Manner(self.dump, self.caller.takes_regions)
        request = Request(frontier, types_of(values), answers, cause, opens, manner=manner)
        return self.compilation.plan(key, request, self.is_exact)

    def _replay(self, call: Call, values: dict[str, Any]) -> Answers:
        """Adds the stage's results to `values`, and returns the deciding values."""
        self.latest[call.plan.point] = call
        stage = call.plan.stage
        imported, arrays = stage.imported, self._operands(call, values)
        if stage.is_empty:
            outputs = [arrays[imported.graph.inputs.index(v)] for v in imported.graph.outputs]
        elif stage.regional and stage.holding.donated and self.caller.calls_regions(stage):
            with interrupts_deferred():  # half a step could not be undone
                outputs = self._launch(call, arrays)
        else:
            outputs = self._launch(call, arrays)
        if self.reads_checks or call.crops or not stage.is_last:
            wait_for(outputs)
        for index, reported in imported.checks.items() if self.reads_checks else ():
            is_sharded = self.compilation.stages.options.partitioning
            raise_if_failed(
                reported, np.asarray(readable(outputs[index]) if is_sharded else outputs[index])
            )
        for index, true_part in call.crops:
            outputs[index] = np.asarray(outputs[index])[true_part]
        values |= call.size_results
        values |= imported.strings
        for name, result in imported.results.items():
            values[name] = outputs[result] if type(result) is int else gather(result, outputs)
        answers = {}
        for question, index in imported.questions.items():
            answers[question] = np.array(outputs[index])
        return answers

    def _operands(self, call: Call, values: dict[str, Any]) -> list[Array]:
        arrays = []
        for slot in call.plan.stage.imported.inputs:
            arrays.append(select(values.__getitem__, slot) if slot[1] else values[slot[0]])
        for index, capacity, with_zeros in call.plan.pads:
            arrays[index] = padded(arrays[index], capacity, with_zeros)
        return arrays + call.feed

    def _launch(self, call: Call, arrays: list[Array]) -> list[Array]:
        stage = call.plan.stage
        keys = self.compilation.stages.keys.next_keys() if stage.executable.is_random else None
        return list(self.caller.in_xla(stage, arrays, keys))

    def _run_on_host(self, node: HostNode, values: dict[str, Any]) -> None:
        source = node.source

        def read(name: str) -> Data:
            constant = node.constants.get(name)
            if constant is None:
                return values[name] if name else None
            return constant if isinstance(constant, np.ndarray) else evaluate(constant)

        if source.subgraphs:
            results = self._drive(node, list(map(read, source.inputs)), values)
            values.update(zip(source.outputs, map(kept_on_host, results), strict=False))
        else:
            operands = [read(name) for name in source.inputs if name]
            host.require_room(source, operands, self.compilation.stages.dialect.limits)
            results = self.caller.on_host(source, operands)
            values.update(zip(filter(None, source.outputs), results, strict=True))

    def _drive(self, node: HostNode, inputs: list[Data], values: dict[str, Any]) -> list[Data]:
        """Neither a sequence's length nor each new shape in the body may be a compilation."""
        source, stages, is_exact = node.source, self.compilation.stages, self.is_exact
        outer = {name: kept_on_host(values[name]) for name in node.body.inputs if name in values}

        def run_body(*arguments: Data) -> list[Data]:
            own = zip(source.subgraphs[0].inputs, map(kept_on_host, arguments), strict=False)
            known = outer | dict(own)
            given = {name: known[name] for name in node.body.inputs}
            call = self._find(node.body, given, {}, source.id)
            results = self.through(node.body, given, call)
            wait_for(each for each in results if not isinstance(each, HostSequence))
            return results

        body = host_loops.bounded(source, run_body, stages.dialect.limits)
        self.is_exact &= stages.options.buckets is None or not self.caller.takes_buckets
        try:
            return self.caller.drive(source, inputs, body)
        finally:
            self.is_exact = is_exact
