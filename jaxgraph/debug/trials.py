"""Runs of one model on one set of inputs, with other options or with fewer rule applications."""

from __future__ import annotations

import bisect
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgraph.converters.source import SourceGraph
from jaxgraph.converters.staging import Frontier, types_of
from jaxgraph.converters.support import Dialect
from jaxgraph.debug.stepping import Kernels, Replayer, Sighting, Stepper, on_host
from jaxgraph.debug.wiring import Iteration, Key, Wiring
from jaxgraph.errors import PerformanceWarning
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.ledger import Application
from jaxgraph.options import Options
from jaxgraph.rewrites import driver, pipeline, precision
from jaxgraph.runtime.entropy import Entropy
from jaxgraph.runtime.weights import WeightStore
from jaxgraph.stages import Caller, Stages


class _TrialStages(Stages):
    """Counts rule applications through all stages, in the order in which a run reaches them."""

    _compiles_ahead = False

    def __init__(
        self, dialect: Dialect, options: Options, store: WeightStore, stop_after: int | None
    ) -> None:
        super().__init__(dialect, options, store, Entropy(options.seed or 0))
        self._stop_after = stop_after
        self.applications: list[tuple[Graph, Application]] = []
        self.graphs: list[Graph] = []

    def _rewrite(self, graph: Graph) -> None:
        left = None if self._stop_after is None else self._stop_after - len(self.applications)
        driver.optimize(graph, self._options.passes, left)
        self.applications += [(graph, each) for each in graph.ledger.applications]
        self.graphs.append(graph)


@dataclass(frozen=True)
class Trial:
    """A stepped run, with all of its tensors."""

    wiring: Wiring
    outputs: dict[str, Any]
    sightings: Mapping[Key, Sighting]
    random_ids: set[str]
    graphs: list[Graph]
    applications: list[tuple[Graph, Application]]

    def sighting(self, name: str, iteration: Iteration) -> Sighting | None:
        return self.sightings.get(self.wiring.key(name, iteration))

    def value(self, name: str, iteration: Iteration) -> Any:
        sighting = self.sightings[self.wiring.key(name, iteration)]
        return on_host(sighting.content, sighting.perm)


@dataclass(frozen=True)
class Bench:
    """Its runs share their kernels, their weights and their random draws."""

    wiring: Wiring
    dialect: Dialect
    inputs: Mapping[str, Any]
    kernels: Kernels
    progress: Callable[[str], None] = lambda _: None
    draws: list[np.ndarray] = dataclasses.field(default_factory=list)

    def for_graph(self, graph: SourceGraph, inputs: Mapping[str, Any]) -> Bench:
        return dataclasses.replace(self, wiring=Wiring(graph), inputs=inputs)

    def stepper(self, options: Options, **hooks: Any) -> Stepper:
        stepper = Stepper(self.wiring, options, self.kernels, self.draws, **hooks)
        stepper.see_all(self.inputs, self.inputs.values())
        return stepper

    def step(self, options: Options, stop_after: int | None = None, **hooks: Any) -> Trial:
        stages = _TrialStages(self.dialect, options, self.kernels.store, stop_after)
        stepper = self.stepper(options, **hooks)
        outputs = self._run(stages, stepper)
        stepper.see_all(outputs, outputs.values())
        found = stepper.sightings, stepper.random_ids, stages.graphs, stages.applications
        return Trial(self.wiring, outputs, *found)

    def compiled(self, options: Options) -> dict[str, Any]:
        """The outputs of the program as `compile` makes it."""
        stages = _TrialStages(self.dialect, options, self.kernels.store, None)
        return self._run(stages, Replayer(self.draws))

    def _run(self, stages: Stages, caller: Caller) -> dict[str, Any]:
        types = types_of(self.inputs)
        start = Frontier.of(self.wiring.graph, overridden=types)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PerformanceWarning)  # the real program has said it
            results = stages.run(stages.get(start, types, {}), start, dict(self.inputs), caller)
        return dict(zip(start.outputs, map(on_host, results), strict=True))


def without_rules(options: Options) -> Options:
    """But for those that bring about a half precision."""
    names = {rule.name for rule in precision.RULES}
    kept = tuple(rule for rules in options.passes for rule in rules if rule.name in names)
    return dataclasses.replace(options, passes=pipeline.Pipeline((), (kept,) if kept else ()))


def first_true(count: int, holds: Callable[[int], bool]) -> int:
    """Bisects for where `holds` turns true, given that it is false at 0 and true at `count`."""
    return bisect.bisect_left(range(count), True, lo=1, key=holds)
