"""Compiles the stages of a model, each when a run first reaches it. Most models have one."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxgraph.compiler import forms
from jaxgraph.compiler.build import (
    Phase,
    build,
    executable_of,
    optimize_padded,
    padded_stage,
    regional_of,
)
from jaxgraph.compiler.holding import Holding, hold
from jaxgraph.compiler.open_stage import OpenStage
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.report import StageReport, log
from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.frontier import Answers, DataType, Frontier, ImportedStage
from jaxgraph.converters.reading.source import SourceGraph
from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.ir.dims import Dimensions
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import exhaustion_as_error
from jaxgraph.rewrites.padding import Bucket
from jaxgraph.runtime.executable import Dump, Executable, KeySequence
from jaxgraph.runtime.regional import Region, Regional
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.util import ahead, progress
from jaxgraph.util.ahead import Task
from jaxgraph.util.cache import Cache
from jaxgraph.util.cache_folder import CacheFolder

VARIANTS_BEFORE_WARNING = 8
_MOVERS_KEPT = 256

# A stage that is ready to be lowered, its graph before any padding, and its bucket.
_Built = tuple[ImportedStage, Graph, Bucket | None]


class Manner(NamedTuple):
    """How a stage is compiled. None of it changes which plan serves a call."""

    dump: Dump | None = None
    in_regions: bool = False  # if it has any
    is_only_lowered: bool = False  # the caller sees to it that XLA compiles it


@dataclass(frozen=True, eq=False)
class Stage:
    imported: ImportedStage
    executable: Executable
    seconds: dict[str, float]  # by phase of its compilation
    bucket: Bucket | None
    holding: Holding
    true_inputs: tuple[TensorType, ...]  # with a `Dim` for each open size
    true_outputs: tuple[TensorType, ...]
    is_first: bool
    is_last: bool
    is_empty: bool
    regional: Regional | None = None  # which serves until `executable` is compiled

    def report(self) -> StageReport:
        return StageReport.of(self.imported, self.executable, self.seconds)


class Stages:
    """If `is_lazy`, XLA compiles a stage only once something calls it or reads its HLO."""

    def __init__(
        self,
        graph: SourceGraph,
        dialect: Dialect,
        options: Options,
        store: WeightStore,
        keys: KeySequence,
        *,
        state: tuple[Pair, ...] = (),
        cache: CacheFolder | None = None,
        is_lazy: bool = False,
    ) -> None:
        self.graph, self.dialect, self.options, self.store = graph, dialect, options, store
        self.keys, self.state, self._cache, self._is_lazy = keys, state, cache, is_lazy
        self._movers: Cache[Executable] = Cache(_MOVERS_KEPT)
        self._regions = weakref.WeakValueDictionary[Hashable, Region]()  # which stages share
        self._variants: collections.Counter[bytes] = collections.Counter()
        self._warned: set[str] = set()

    def build(
        self,
        frontier: Frontier,
        types: Mapping[str, DataType],
        answers: Answers,
        phase: Phase = contextlib.nullcontext,
        dimensions: Dimensions | None = None,
    ) -> ImportedStage:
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
            dimensions=dimensions,
            state=self._state_of(frontier),
        )

    def exact(
        self,
        frontier: Frontier,
        types: Mapping[str, DataType],
        answers: Answers,
        cause: str,
        manner: Manner,
    ) -> Stage:
        """`cause` is the node that the stage waited for, if any."""

        def make(phase: Phase) -> _Built:
            imported = self.build(frontier, types, answers, phase)
            return imported, imported.graph, None

        stage = self._compile(make, frontier, cause, manner)
        if not (stage.is_empty or self._is_lazy):
            self._count_variant(frontier, cause)
        return stage

    def padded(
        self,
        frontier: Frontier,
        source: OpenStage,
        ranges: Sequence[range],
        cause: str,
        manner: Manner,
        meanwhile: Task = tuple,
    ) -> Stage:
        """`meanwhile` is called if the stage has regions, once XLA needs no more of Python."""

        def make(phase: Phase) -> _Built:
            with source.lock:
                with phase("pad"):
                    tried = source.trial.pop(tuple(ranges), None)
                    source.trial.clear()
                    imported, bucket = tried or self.pad(frontier, source, ranges)
                with phase("rewrite"):
                    optimize_padded(imported, self.options, self._state_of(frontier))
            return imported, source.imported.graph, bucket

        return self._compile(make, frontier, cause, manner, meanwhile)

    def pad(
        self, frontier: Frontier, source: OpenStage, ranges: Sequence[range]
    ) -> tuple[ImportedStage, Bucket]:
        return padded_stage(source.imported, source.dimensions, ranges, self._state_of(frontier))

    def mover(self, old: forms.Form, new: forms.Form, has_offsets: bool) -> Executable:
        """What takes a buffer of the state to another form, on the device."""

        def make() -> Executable:
            graph, target = forms.move(old, new, has_offsets), self.options.target
            mover = Executable(graph, target, self.store, symbols=False, cache=self._cache)
            mover.name = "move_state"
            mover.compile()
            return mover

        return self._movers.get((old[:3], new[:3], has_offsets), make)

    def rewrites_left(self) -> int | None:
        """How many more rule applications may be made. A bisection limits them."""
        return None

    def _state_of(self, frontier: Frontier) -> tuple[Pair, ...]:
        """The body of a loop that the host drives has none."""
        return self.state if frontier.outputs == self.graph.outputs else ()

    @exhaustion_as_error
    def _compile(
        self,
        make: Callable[[Phase], _Built],
        frontier: Frontier,
        cause: str,
        manner: Manner,
        meanwhile: Task = tuple,
    ) -> Stage:
        with progress.compiling() as begin:
            seconds = dict[str, float]()

            @contextlib.contextmanager
            def timed(phase: str) -> Iterator[None]:
                ahead.stop_if_exiting()
                begin(phase)
                start = time.perf_counter()
                yield
                seconds[phase] = time.perf_counter() - start

            stage = self._stage(make(timed), self._state_of(frontier), not cause, seconds)
            if not (stage.is_empty or self._is_lazy):
                # A whole program in the cache's folder is quicker to load than regions to compile.
                if manner.in_regions and not stage.executable.restore():
                    with timed("compile"):
                        stage = dataclasses.replace(
                            stage, regional=self._regional(stage, meanwhile)
                        )
                if stage.regional is None:
                    _compile_whole(stage, manner, timed)
        for node in stage.imported.host_nodes:
            log.info("%s runs on the host: %s", node.source, node.reason)
        return stage

    def _regional(self, stage: Stage, meanwhile: Task) -> Regional | None:
        whole, heirs = stage.executable, stage.holding.heirs
        regional = regional_of(whole, heirs, self._regions, self.options, self.store, self._cache)
        try:
            return regional and regional.compile(meanwhile)
        except Error:  # a tensor between two regions may pass a limit. The whole program decides.
            return None

    def _stage(
        self, built: _Built, state: Sequence[Pair], is_first: bool, seconds: dict[str, float]
    ) -> Stage:
        imported, unpadded, bucket = built
        inputs, outputs = (
            tuple(x.type for x in each) for each in (unpadded.inputs, unpadded.outputs)
        )
        holding = hold(imported, state, inputs, outputs, bucket, self.options.buckets is not None)
        executable = executable_of(
            imported, self.options, self.store, is_first, holding.donated, self._cache
        )
        flags = is_first, imported.is_last, imported.is_empty
        return Stage(imported, executable, seconds, bucket, holding, inputs, outputs, *flags)

    def admit(self, stage: ImportedStage) -> None:
        nodes = (node for node in stage.host_nodes if node.is_fallback)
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


def _compile_whole(stage: Stage, manner: Manner, timed: Phase) -> None:
    executable, dump = stage.executable, manner.dump
    with timed("lower"):
        if dump or not executable.restore():
            executable.lower()
    if manner.is_only_lowered:
        return
    with timed("compile"):
        executable.dump(dump) if dump else executable.compile()
    for line in stage.report().lines() if log.isEnabledFor(logging.INFO) else ():
        log.info("%s: %s", executable.name, line)


def _warn(message: str) -> None:
    log.info("%s", message)
    warnings.warn(message, PerformanceWarning, stacklevel=2)
