"""A model under one set of options: it makes a plan for each signature that has none yet."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping

from jaxgraph.compiler.buckets import Buckets, Request
from jaxgraph.compiler.inputs import Interface
from jaxgraph.compiler.ladders import Ladder
from jaxgraph.compiler.plan import Call, Key, plan_of
from jaxgraph.compiler.plan_table import PlanTable
from jaxgraph.compiler.stages import Stages
from jaxgraph.converters.importing.frontier import Frontier
from jaxgraph.ir.formulas import FormulaWriter
from jaxgraph.util.cache import Cache

_STARTS_KEPT = 32
_LOCKS_KEPT = 256


class Compilation:
    """All who run a model with these options share it, so it knows nothing of what ran last.

    `ladders` are for the dimensions that are open from the start, by name.
    """

    def __init__(
        self, stages: Stages, interface: Interface, ladders: Mapping[str, Ladder] | None = None
    ) -> None:
        self.stages, self.plans = stages, PlanTable()
        self.buckets = Buckets(stages, interface, ladders or {}, self.plans)
        self._starts: Cache[Frontier] = Cache(_STARTS_KEPT)
        self._locks: Cache[threading.Lock] = Cache(_LOCKS_KEPT)

    def start(self, inputs: Collection[str]) -> Frontier:
        """The whole model, in which these inputs take the place of their initializers."""
        return self._starts.get(tuple(inputs), lambda: Frontier.of(self.stages.graph, inputs))

    def plan(self, key: Key, request: Request, is_exact: bool) -> Call:
        """From a bucket if one suits. Else for exactly these sizes, which raises for bad ones."""
        with self._locks.get(key, threading.Lock):
            call = self.plans.find(key, is_exact)  # another thread may have been first
            if call is None and not is_exact:
                call = self.buckets.plan(key, request)
            return call or self.plans.add_exact(key, self._exact(key, request))

    def _exact(self, key: Key, request: Request) -> Call:
        (frontier, types, answers), sizes = request[:3], key[1]
        stage = self.stages.exact(frontier, types, answers, request.cause, request.manner)
        ranges = tuple(range(size, size + 1) for size in sizes)
        call = plan_of(stage, frontier, answers, ranges, FormulaWriter(len(sizes)), {}).bind(key)
        assert call is not None  # it has no guards
        return call
