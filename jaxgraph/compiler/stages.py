"""The stages of one program, each compiled when a run first reaches it. Most have one."""

from __future__ import annotations

import collections
import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

from jaxgraph.compiler.build import Phase, build, executable_of
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.report import StageReport, log
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.frontier import (
    SIZES,
    Answers,
    DataType,
    Frontier,
    ImportedStage,
    answers_key,
)
from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.runtime.executable import Executable, KeySequence
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.util import progress
from jaxgraph.util.cache import Cache

_STAGES_KEPT = 256
VARIANTS_BEFORE_WARNING = 8


@dataclass(eq=False)
class Stage:
    imported: ImportedStage
    executable: Executable
    seconds: dict[str, float]  # by phase of its compilation

    def __post_init__(self) -> None:
        self.is_last, self.is_padded = self.imported.is_last, "pad" in self.seconds
        # A stage that only hands its inputs to the host needs no XLA program.
        only_forwards = all(value.producer is None for value in self.imported.graph.outputs)
        self.is_empty = only_forwards and not self.is_last

    def report(self) -> StageReport:
        return StageReport.of(self.imported, self.executable, self.seconds)


def signature(frontier: Frontier, types: Mapping[str, DataType], answers: Answers) -> Hashable:
    return frontier.key, tuple(types[name] for name in frontier.inputs), answers_key(answers)


class Stages:
    """Each stage is cached for the types and the deciding values that it was imported with.

    If `is_lazy`, XLA compiles a stage only once something calls it or reads its HLO.
    """

    def __init__(
        self,
        dialect: Dialect,
        options: Options,
        store: WeightStore,
        keys: KeySequence,
        is_lazy: bool = False,
    ) -> None:
        self.dialect, self.options, self.store, self.keys = dialect, options, store, keys
        self._is_lazy = is_lazy
        self._cache: Cache[Stage] = Cache(_STAGES_KEPT)
        self._variants: collections.Counter[bytes] = collections.Counter()
        self._warned: set[str] = set()
        # For each point of the model at which a stage begins, the variant that was used last.
        self.latest: dict[Hashable, Stage] = {}

    def get(
        self, frontier: Frontier, types: Mapping[str, DataType], answers: Answers, cause: str = ""
    ) -> Stage:
        def imported(phase: Phase) -> ImportedStage:
            return build(
                frontier,
                types,
                self.dialect,
                self.options,
                "run",
                answers=answers,
                after_import=self.admit,
                stop_after=self.rewrites_left(),
                phase=phase,
            )

        def make() -> Stage:
            stage = self.compile(imported, cause)
            if not (stage.is_empty or self._is_lazy):
                self._count_variant(frontier, cause)
            return stage

        stage = self._cache.get(signature(frontier, types, answers), make)
        self.note(frontier, answers, stage)
        return stage

    def note(self, frontier: Frontier, answers: Answers, stage: Stage) -> None:
        self.latest[frontier.position, *(q for q in answers if q[1] != SIZES)] = stage

    def rewrites_left(self) -> int | None:
        """How many more rule applications may be made. A bisection limits them."""
        return None

    def compile(self, make: Callable[[Phase], ImportedStage], cause: str) -> Stage:
        """`cause` is the node that the stage waited for, if any."""
        with exhaustion_as_error, progress.compiling() as begin:
            return self._compile(make, cause, begin)

    def _compile(
        self, make: Callable[[Phase], ImportedStage], cause: str, begin: Callable[[str], None]
    ) -> Stage:
        options, seconds = self.options, dict[str, float]()

        @contextlib.contextmanager
        def timed(phase: str) -> Iterator[None]:
            begin(phase)
            start = time.perf_counter()
            yield
            seconds[phase] = time.perf_counter() - start

        imported = make(timed)
        executable = executable_of(imported, options, self.store, is_first=not cause)
        stage = Stage(imported, executable, seconds)
        if not (stage.is_empty or self._is_lazy):
            with timed("lower"):
                if not executable.restore():
                    executable.lower()
            with timed("compile"):
                executable.compile(options.dump)
            for line in stage.report().lines() if log.isEnabledFor(logging.INFO) else ():
                log.info("%s: %s", executable.name, line)
        for node in imported.host_nodes:
            log.info("%s runs on the host: %s", node.source, node.reason)
        return stage

    def admit(self, stage: ImportedStage) -> None:
        nodes = (node for node in stage.host_nodes if not node.source.subgraphs)
        new = [node for node in nodes if node.source.id not in self._warned]
        listed = "; ".join(f"{node.source}: {node.reason}" for node in new)
        if new and self.options.strict:
            raise Error(f"strict=True refuses to run nodes outside XLA: {listed}")
        if new:
            self._warned.update(node.source.id for node in new)
            _warn(f"running on the host through onnx.reference: {listed}")

    def _count_variant(self, frontier: Frontier, cause: str) -> None:
        self._variants[frontier.position] += 1
        is_often = self._variants[frontier.position] >= VARIANTS_BEFORE_WARNING
        if is_often and cause and cause not in self._warned:
            self._warned.add(cause)
            _warn(
                f"the shapes after node {cause!r} depend on data and keep changing: "
                f"that part of the model has been compiled {VARIANTS_BEFORE_WARNING} times"
            )


def _warn(message: str) -> None:
    log.info("%s", message)
    warnings.warn(message, PerformanceWarning, stacklevel=2)
