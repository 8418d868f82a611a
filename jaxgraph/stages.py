"""Compiles and runs the stages of one program. Most programs have exactly one."""

from __future__ import annotations

import collections
import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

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
    select,
    type_of,
)
from jaxgraph.converters.support import Dialect
from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.ops.folding import evaluate
from jaxgraph.options import Options
from jaxgraph.rewrites.pipeline import optimize
from jaxgraph.runtime.entropy import Entropy
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.weights import WeightStore

_STAGES_KEPT = 256
_VARIANTS_BEFORE_WARNING = 8

_log = logging.getLogger("jaxgraph.diagnose")

# Calls a stage's executable in the runner's place, with its arrays and its random keys.
Call = Callable[["Stage", list[Any], np.ndarray | None], tuple[Any, ...]]


class Stage:
    def __init__(self, imported: ImportedStage, executable: Executable) -> None:
        self.imported, self.executable = imported, executable
        self.seconds: dict[str, float] = {}  # by compile phase
        graph = imported.graph
        # A stage that only hands its inputs to the host needs no XLA program.
        is_between = imported.rest is not None or bool(imported.host_nodes)
        self.is_empty = is_between and all(value.producer is None for value in graph.outputs)

    def compute(self, values: dict[str, Any], entropy: Entropy, call: Call | None) -> Answers:
        """Run the XLA part. Adds its results to `values`, and returns the deciding values."""
        imported, executable = self.imported, self.executable
        arrays = [select(values.__getitem__, slot) for slot in imported.inputs]
        if self.is_empty:
            outputs = tuple(arrays[imported.graph.inputs.index(v)] for v in imported.graph.outputs)
        else:
            keys = entropy.next_keys() if executable.is_random else None
            outputs = call(self, arrays, keys) if call else executable(arrays, keys)
        values.update(imported.strings)
        for name, result in imported.results.items():
            values[name] = _gathered(result, outputs)
        return {question: np.array(outputs[i]) for question, i in imported.questions.items()}


def _gathered(result: Any, outputs: tuple[Any, ...]) -> Any:
    if isinstance(result, list):
        return [_gathered(each, outputs) for each in result]
    return None if result is None else outputs[result]


class Stages:
    """Each stage is cached for the types and the deciding values that it was imported with."""

    def __init__(
        self, dialect: Dialect, options: Options, store: WeightStore, entropy: Entropy
    ) -> None:
        self._dialect, self._options, self._store, self._entropy = dialect, options, store, entropy
        self._cache: Cache[Stage] = Cache(_STAGES_KEPT)
        self._variants: collections.Counter[bytes] = collections.Counter()
        self._warned: set[str] = set()
        # For each point of the model at which a stage begins, the variant that was used last.
        self.latest: dict[bytes, Stage] = {}

    def get(
        self, frontier: Frontier, types: Mapping[str, DataType], answers: Answers, cause: str = ""
    ) -> Stage:
        key = frontier.key, tuple(types[name] for name in frontier.inputs), answers_key(answers)
        stage = self._cache.get(key, lambda: self._compile(frontier, types, answers, cause))
        earlier = self.latest.get(frontier.position)
        if earlier is None or earlier.is_empty or not stage.is_empty:
            self.latest[frontier.position] = stage
        return stage

    def run(
        self, stage: Stage, frontier: Frontier, values: dict[str, Any], call: Call | None
    ) -> list[Any]:
        """The frontier's outputs. `stage` is its first."""
        cause = ""
        while True:
            answers = stage.compute(values, self._entropy, call)
            for node in stage.imported.host_nodes:
                self._run_on_host(node, values, call)
                cause = node.source.id
            if (rest := stage.imported.rest) is None:
                return [values[name] for name in frontier.outputs]
            values = {name: values[name] for name in rest.inputs}
            cause = next((id for id, _ in answers), cause)
            stage = self.get(rest, _types(values), answers, cause)

    def _run_on_host(
        self, node: HostNode, values: dict[str, Any], call: Call | None
    ) -> None:
        source = node.source

        def read(name: str) -> Any:
            constant = node.constants.get(name)
            if constant is None:
                return values[name] if name else None
            return constant if isinstance(constant, np.ndarray) else evaluate(constant)

        def run_body(*arguments: Any) -> list[Any]:
            given = {**values, **dict(zip(source.subgraphs[0].inputs, arguments, strict=False))}
            inputs = {name: given[name] for name in node.body.inputs}
            stage = self.get(node.body, _types(inputs), {}, source.id)
            return self.run(stage, node.body, inputs, call)

        if source.subgraphs:
            results = host_loops.drive(source, list(map(read, source.inputs)), run_body)
            values.update(zip(source.outputs, results, strict=False))
        else:
            results = host.evaluate(source, [read(name) for name in source.inputs if name])
            values.update(zip(filter(None, source.outputs), results, strict=True))

    def _compile(
        self, frontier: Frontier, types: Mapping[str, DataType], answers: Answers, cause: str
    ) -> Stage:
        options, seconds = self._options, dict[str, float]()
        with _timed(seconds, "import"):
            imported = import_stage(frontier, types, answers, self._dialect)
        self._admit([node for node in imported.host_nodes if not node.source.subgraphs])
        with _timed(seconds, "rewrite"):
            optimize(imported.graph, options.passes)
        executable = Executable(
            imported.graph,
            options.target,
            self._store,
            precision=options.precision,
            symbols=options.symbols,
        )
        stage = Stage(imported, executable)
        stage.seconds = seconds
        if not stage.is_empty:
            with _timed(seconds, "lower"):
                executable.lower()
            with _timed(seconds, "compile"):
                executable.compile(options.dump)
            self._count_variant(frontier, cause)
        return stage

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


def _types(values: Mapping[str, Any]) -> dict[str, DataType]:
    return {name: type_of(value) for name, value in values.items()}


def _warn(message: str) -> None:
    _log.info("%s", message)
    warnings.warn(message, PerformanceWarning, stacklevel=2)


@contextlib.contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = time.perf_counter() - start
    _log.info("%s took %.3f s", phase, seconds[phase])
