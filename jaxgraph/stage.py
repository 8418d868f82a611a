"""One compiled stage, and the calls that a run makes."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgraph.converters import host, host_loops
from jaxgraph.converters.source import SourceNode
from jaxgraph.converters.staging import Answers, ImportedStage, select
from jaxgraph.runtime.buffers import wait_for
from jaxgraph.runtime.entropy import Entropy
from jaxgraph.runtime.executable import Executable
from jaxgraph.stage_report import StageReport, log


class Stage:
    def __init__(
        self, imported: ImportedStage, executable: Executable, seconds: dict[str, float]
    ) -> None:
        self.imported, self.executable, self._seconds = imported, executable, seconds
        self.is_whole_model = imported.rest is None and not imported.host_nodes
        # A stage that only hands its inputs to the host needs no XLA program.
        only_forwards = all(value.producer is None for value in imported.graph.outputs)
        self.is_empty = only_forwards and not self.is_whole_model

    def compute(self, values: dict[str, Any], entropy: Entropy, caller: Caller) -> Answers:
        """Run the XLA part. Adds its results to `values`, and returns the deciding values."""
        imported = self.imported
        arrays = [select(values.__getitem__, slot) for slot in imported.inputs]
        if self.is_empty:
            outputs = tuple(arrays[imported.graph.inputs.index(v)] for v in imported.graph.outputs)
        else:
            keys = entropy.next_keys() if self.executable.is_random else None
            outputs = caller.in_xla(self, arrays, keys)
        if not self.is_whole_model:
            wait_for(outputs)
        values.update(imported.strings)
        for name, result in imported.results.items():
            values[name] = gather(result, outputs)
        return {question: np.array(outputs[i]) for question, i in imported.questions.items()}

    def report(self) -> StageReport:
        return StageReport.of(self.imported, self.executable, self._seconds)


def gather(result: Any, outputs: tuple[Any, ...]) -> Any:
    if isinstance(result, list):
        return [gather(each, outputs) for each in result]
    return None if result is None else outputs[result]


class Caller:
    """Makes the calls of a run. A subclass can measure them, or make them differently."""

    def in_xla(self, stage: Stage, arrays: list[Any], keys: np.ndarray | None) -> tuple[Any, ...]:
        return stage.executable(arrays, keys)

    def on_host(self, node: SourceNode, inputs: Sequence[Any]) -> list[Any]:
        return host.evaluate(node, inputs)

    def drive(self, node: SourceNode, inputs: list[Any], body: host_loops.Body) -> list[Any]:
        return host_loops.drive(node, inputs, body)


class Stopwatch(Caller):
    """Waits for each stage, in order to time it."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = {}
        self.calls: collections.Counter[Stage] = collections.Counter()

    def in_xla(self, stage: Stage, arrays: list[Any], keys: np.ndarray | None) -> tuple[Any, ...]:
        start = time.perf_counter()
        outputs = jax.block_until_ready(super().in_xla(stage, arrays, keys))
        seconds = time.perf_counter() - start
        log.info("%s: run time: %.3f ms", stage.executable.name, seconds * 1e3)
        self.seconds[stage] = self.seconds.get(stage, 0) + seconds
        self.calls[stage] += 1
        return outputs
