"""Runs of one model on one set of inputs, with other options or with fewer rule applications."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.inputs import Interface
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.stages import Stages
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.frontier import ImportedStage
from jaxgraph.converters.reading.source import SourceGraph
from jaxgraph.debug.interpreter.def_use import DefUse, Iteration, Key
from jaxgraph.debug.interpreter.stepping import Kernels, Observation, Replayer, Stepper, on_host
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.ledger import Application
from jaxgraph.rewrites.pipeline import Selection
from jaxgraph.runtime.executable import KeySequence
from jaxgraph.serving.run import Caller, Run


class _TrialStages(Stages):
    """Counts rule applications through all stages, in the order in which a run reaches them."""

    def __init__(self, bench: Bench, options: Options, stop_after: int | None) -> None:
        keys, store = KeySequence(options.seed or 0), bench.kernels.store
        super().__init__(bench.def_use.graph, bench.dialect, options, store, keys, is_lazy=True)
        self._stop_after = stop_after
        self.graphs: list[Graph] = []

    @property
    def applications(self) -> list[tuple[Graph, Application]]:
        return [(graph, each) for graph in self.graphs for each in graph.ledger.applications]

    def rewrites_left(self) -> int | None:
        return None if self._stop_after is None else self._stop_after - len(self.applications)

    def admit(self, stage: ImportedStage) -> None:
        self.graphs.append(stage.graph)  # the real program has warned of its host nodes


@dataclass(frozen=True)
class Trial:
    """A stepped run, with all of its tensors."""

    def_use: DefUse
    outputs: dict[str, Any]
    observations: Mapping[Key, Observation]
    random_ids: set[str]
    graphs: list[Graph]
    applications: list[tuple[Graph, Application]]

    def observation(self, name: str, iteration: Iteration) -> Observation | None:
        return self.observations.get(self.def_use.key(name, iteration))

    def value(self, name: str, iteration: Iteration) -> Any:
        observation = self.observations[self.def_use.key(name, iteration)]
        return on_host(observation.content, observation.perm)


@dataclass(frozen=True)
class Bench:
    """Runs trials of one model and its inputs, which share kernels, weights and random draws."""

    def_use: DefUse
    dialect: Dialect
    inputs: Mapping[str, Any]
    kernels: Kernels
    progress: Callable[[str], None] = lambda _: None
    draws: list[np.ndarray] = dataclasses.field(default_factory=list)

    def for_graph(self, graph: SourceGraph, inputs: Mapping[str, Any]) -> Bench:
        return dataclasses.replace(self, def_use=DefUse(graph), inputs=inputs)

    def stepper(self, options: Options, **hooks: Any) -> Stepper:
        stepper = Stepper(self.def_use, options, self.kernels, self.draws, **hooks)
        stepper.see_all(self.inputs, self.inputs.values())
        return stepper

    def step(self, options: Options, stop_after: int | None = None, **hooks: Any) -> Trial:
        stages = _TrialStages(self, options, stop_after)
        stepper = self.stepper(options, **hooks)
        outputs = self._run(stages, stepper)
        stepper.see_all(outputs, outputs.values())
        found = stepper.observations, stepper.random_ids, stages.graphs, stages.applications
        return Trial(self.def_use, outputs, *found)

    def compiled(self, options: Options) -> dict[str, Any]:
        """The outputs of the program as `compile` makes it."""
        stages = _TrialStages(self, options, None)
        return self._run(stages, Replayer(self.draws))

    def _run(self, stages: Stages, caller: Caller) -> dict[str, Any]:
        compilation = Compilation(stages, Interface(self.def_use.graph))
        start = compilation.start(self.inputs)
        results = Run(compilation, caller).through(start, dict(self.inputs))
        return dict(zip(start.outputs, map(on_host, results), strict=True))


def without_rules(options: Options) -> Options:
    """The options with optimization off. The rules that cast to half precision still run."""
    return dataclasses.replace(options, rules=Selection(False, options.rules.disable))


def first_true(count: int, holds: Callable[[int], bool]) -> int:
    """Bisects for where `holds` turns true, given that it is false at 0 and true at `count`."""
    return bisect.bisect_left(range(count), True, lo=1, key=holds)
