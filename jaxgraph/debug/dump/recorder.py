"""Turns a dump's observations into records, and says why the other tensors have none."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug.dump.records import NodeRecord, TensorRecord
from jaxgraph.debug.interpreter.def_use import DefUse, Iteration, Key
from jaxgraph.debug.interpreter.stepping import HOST, Observation
from jaxgraph.ir.ledger import Application, Departure, Ledger
from jaxgraph.ir.types import compose


class Recorder:
    def __init__(
        self,
        def_use: DefUse,
        observations: Mapping[Key, Observation],
        saved: Mapping[Key, str],
        ledgers: list[Ledger],
    ) -> None:
        self._def_use, self._observations, self._saved = def_use, observations, saved
        self._departures: dict[str, Departure] = {}
        self._applications: dict[str, list[Application]] = collections.defaultdict(list)
        self._host_ids: set[str] = set()
        for ledger in ledgers:
            for id in ledger.origins:  # a later stage has the last word on a node that waited
                self._departures.pop(id, None)
            self._departures |= ledger.departures
            self._host_ids |= {id for id, d in ledger.departures.items() if d.reason == "host"}
            for application in ledger.applications:
                for id in application.ids:
                    self._applications[id].append(application)

    def node(self, node: SourceNode, iteration: Iteration) -> NodeRecord:
        is_on_host = node.id in self._host_ids
        names = list(filter(None, node.inputs))
        inputs = [self._tensor(name, iteration) for name in names]
        outputs = []
        for name in filter(None, node.outputs):
            sources = (x for x in inputs if self._passes_on(node, x.name, name, iteration))
            record, source = self._tensor(name, iteration), next(sources, None)
            if source is not None and source.dtype is not None:
                changes: dict[str, Any] = {"name": name, "saved_as": record.saved_as}
                record = dataclasses.replace(source, **changes, status="same as input")
            outputs.append(record)
        device = HOST if is_on_host else next((x.device for x in outputs if x.device), None)
        inputs = [self._as_read_on(device, each) for each in inputs]
        return NodeRecord(node.id, node.op_type, iteration, device, tuple(inputs), tuple(outputs))

    def _as_read_on(self, device: str | None, record: TensorRecord) -> TensorRecord:
        if None in (device, record.device) or device == record.device:
            return record
        return dataclasses.replace(
            record, status="same as input", device=device, copied_from=record.device
        )

    def _passes_on(self, node: SourceNode, input: str, output: str, iteration: Iteration) -> bool:
        if node.op_type == "Identity" and not node.domain:
            return True
        a, b = (self._observations.get(self._def_use.key(x, iteration)) for x in (input, output))
        return a is not None and b is not None and a.content is b.content and a.perm == b.perm

    def _tensor(self, name: str, iteration: Iteration) -> TensorRecord:
        key = self._def_use.key(name, iteration)
        observation = self._observations.get(key)
        if observation is None:
            return self._missing(name)
        if observation.content is None:
            return TensorRecord(name, "not a tensor", observation.device)
        figures = dataclasses.asdict(observation.content)
        if observation.perm:
            figures["shape"] = compose(figures["shape"], observation.perm)
        return TensorRecord(
            name, "measured", observation.device, saved_as=self._saved.get(key), **figures
        )

    def _missing(self, name: str) -> TensorRecord:
        producer = self._def_use.producers.get(name)
        readers = {node.id for node in self._def_use.readers[name]}
        if producer is None:  # an initializer that went into another constant, or an attribute
            folds = (each for id in sorted(readers) for each in self._applications[id])
            first = min(folds, key=lambda each: each.number, default=None)
            return TensorRecord(name, "removed", rule=first.rule if first else "import")
        applications = self._applications[producer.id]
        # The first rule that took the node together with a reader took the tensor between them.
        joint = (each.rule for each in applications if not readers.isdisjoint(each.ids))
        departure = self._departures.get(producer.id)
        rule = next(joint, None) or (departure and departure.cause)
        if not rule and not applications:  # a sequence, which only the importer knows
            return TensorRecord(name, "not a tensor")
        return TensorRecord(name, "removed", rule=rule or applications[-1].rule)
