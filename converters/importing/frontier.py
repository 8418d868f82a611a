"""Import as partial evaluation: as much of a model as is decided goes into one stage.

A node whose shapes depend on data waits, with all that follows it. So does a node that runs on
the host. The stage computes what they need, and what is left, the *frontier*, is imported once
those values are known. Taking every node as early as it can be taken gives the fewest stages.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxgraph.converters.importing.context import (
    HOST_SEQUENCE,
    ON_HOST,
    HostSequence,
    Item,
    NeedsHost,
    NeedsHostSequence,
    NeedsValue,
    OnHost,
    Question,
)
from jaxgraph.converters.importing.importer import Importer, is_on_host
from jaxgraph.converters.importing.index_checks import IndexCheck, build_reports
from jaxgraph.converters.importing.registry import ConverterTable
from jaxgraph.converters.reading.source import SourceGraph, SourceNode
from jaxgraph.ir.constants import Constant
from jaxgraph.ir.dims import Dimensions
from jaxgraph.ir.graph import Graph, Value
from jaxgraph.ir.ledger import Reason
from jaxgraph.ir.types import TensorType
from jaxgraph.limits import exhaustion_as_error, require_bytes
from jaxgraph.util.collector import collector_paused

# What an ONNX name holds in a run: a tensor, a sequence, a map, or an empty optional.
Data: TypeAlias = "np.ndarray | jax.Array | list[Data] | dict[Any, Any] | None"
DataType: TypeAlias = "TensorType | tuple[DataType, ...] | OnHost | None"
Result: TypeAlias = "int | list[Result] | None"  # which of a graph's outputs make up a `Data`
Slot = tuple[str, tuple[int, ...]]  # a name, and the way to one tensor in its sequence
Answers = Mapping[Question, np.ndarray]
# `(name, SIZES)` asks for a tensor that is only arithmetic on the open sizes of an earlier stage.
SIZES = -1

# A masked assignment is NonZero and a scatter. What follows often needs only the result's shape.
_KEEPS_SHAPE = ("ScatterND", "ScatterElements", "Scatter")
_READS_ONLY_SHAPE = ("Shape", "Size")
_LOOPS = ("Loop", "SequenceMap")


def type_of(data: Data | DataType) -> DataType:
    if isinstance(data, HostSequence) or data is HOST_SEQUENCE:
        return HOST_SEQUENCE
    if isinstance(data, list | tuple):
        return tuple(map(type_of, data))
    if data is None:
        return None
    is_numeric = getattr(data, "dtype", np.object_) != np.object_
    return TensorType.of(data) if is_numeric else ON_HOST


def types_of(values: Mapping[str, Data | DataType]) -> dict[str, DataType]:
    return {name: type_of(value) for name, value in values.items()}


@dataclass(frozen=True, eq=False)
class Frontier:
    """What is left to run of a graph."""

    nodes: tuple[SourceNode, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Constant | np.ndarray]
    asked: tuple[Question, ...] = ()  # in earlier stages, and still needed

    @classmethod
    def of(cls, graph: SourceGraph, overridden: Container[str] = ()) -> Frontier:
        constants = {k: v for k, v in graph.constants.items() if k not in overridden}
        return cls(graph.nodes, graph.outputs, constants)

    @functools.cached_property
    def live(self) -> tuple[str, ...]:
        """The tensors that it reads or returns, but does not compute."""
        made = {name for node in self.nodes for name in node.outputs}
        reads = dict.fromkeys(
            [*(name for node in self.nodes for name in node.reads), *self.outputs]
        )
        return tuple(name for name in reads if name and name not in made)

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.live if name not in self.constants)

    @functools.cached_property
    def looped(self) -> frozenset[str]:
        """The inputs that only loops take as operands. If one is a sequence, XLA never sees it."""
        others = set(self.outputs)
        for node in self.nodes:
            others.update(node.captures if node.op_type in _LOOPS else node.reads)
        return frozenset(self.inputs) - others

    def with_host_sequences(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """These data or types, with `HOST_SEQUENCE` for each sequence that is `looped`."""
        names = (name for name in self.looped if isinstance(values[name], list | tuple))
        return {**values, **dict.fromkeys(names, HOST_SEQUENCE)}

    @functools.cached_property
    def unneeded(self) -> frozenset[str]:
        """The tensors that its nodes compute, and that no output depends on."""
        needed = set(self.outputs)
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
        return frozenset(name for node in self.nodes for name in node.outputs) - needed

    @functools.cached_property
    def position(self) -> bytes:
        """The same for all frontiers at one point of a model, whatever the shapes are."""
        return _digest([(node.id, node.outputs) for node in self.nodes], self.outputs)

    @functools.cached_property
    def key(self) -> bytes:
        """The same for frontiers that import alike."""
        constants = [getattr(self.constants.get(name), "digest", None) for name in self.live]
        return _digest(self.position, constants)


def _digest(*parts: Any) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


@dataclass(frozen=True)
class HostNode:
    source: SourceNode
    reason: str
    constants: Mapping[str, Constant | np.ndarray]  # those among what it reads
    is_fallback: bool  # whether `onnx.reference` runs it

    @functools.cached_property
    def body(self) -> Frontier:
        """The subgraph of a node that the host drives."""
        (graph,) = self.source.subgraphs
        own = Frontier.of(graph)
        return Frontier(own.nodes, own.outputs, {**self.constants, **own.constants})


@dataclass(frozen=True)
class ImportedStage:
    """Run `graph`, then `host_nodes`, then import `rest` with the answers to `questions`."""

    graph: Graph
    inputs: list[Slot]  # for each input of the graph
    results: dict[str, Result]
    strings: dict[str, np.ndarray]
    questions: dict[Question, int]  # -> an output's index
    host_nodes: list[HostNode]
    rest: Frontier | None
    sizes: dict[str, tuple[np.ndarray, np.dtype]]  # the results that the host can work out
    checks: dict[int, tuple[IndexCheck, ...]]  # by the index of the output that reports on them
    types: dict[str, TensorType]  # of the ONNX tensors, for people

    @property
    def is_last(self) -> bool:
        return self.rest is None and not self.host_nodes

    @property
    def is_empty(self) -> bool:
        """Whether it only hands its inputs to the host, and so needs no XLA program."""
        return not self.is_last and all(value.producer is None for value in self.graph.outputs)


@exhaustion_as_error
@collector_paused()
def import_stage(
    frontier: Frontier,
    types: Mapping[str, DataType],
    answers: Answers,
    dialect: ConverterTable,
    *,
    checks_indices: bool = False,
    is_sharded: bool = False,
    dimensions: Dimensions | None = None,
    fed_back: Sequence[str] = (),
) -> ImportedStage:
    """The outputs in `fed_back` come first among a last stage's results, and share none."""
    importer = _StageImporter(frontier, types, answers, dialect, dimensions)
    importer.checks_indices = checks_indices
    importer.convert_all(frontier.nodes)
    at_hand = {q: value for q, value in importer.questions.items() if value.producer is None}
    if not at_hand:
        return importer.close(is_sharded, fed_back)
    # A deciding value is an input, so reading it first saves a cut.
    reader = _StageImporter(frontier, types, answers, dialect, dimensions)
    slots = dict(zip(importer.graph.inputs, importer.slots, strict=True))
    reader.waiting = list(frontier.nodes)
    reader.questions = {q: select(reader.read, slots[value]) for q, value in at_hand.items()}
    return reader.close()


def select(lookup: Callable[[str], Any], slot: Slot) -> Any:
    name, path = slot
    return functools.reduce(list.__getitem__, path, lookup(name))


def gather(result: Result, outputs: Sequence[np.ndarray | jax.Array]) -> Data:
    if isinstance(result, list):
        return [gather(each, outputs) for each in result]
    return None if result is None else outputs[result]


class _StageImporter(Importer):
    def __init__(
        self,
        frontier: Frontier,
        types: Mapping[str, DataType],
        answers: Answers,
        dialect: ConverterTable,
        dimensions: Dimensions | None,
    ) -> None:
        super().__init__(Graph(), dialect, frontier.constants, answers)
        self.graph._dimensions = dimensions
        self._frontier, self._types = frontier, frontier.with_host_sequences(types)
        self._unavailable: set[str] = set()
        self._shaped_like: dict[str, str] = {}  # a tensor that waits -> one at hand
        self.slots: list[Slot] = []
        self.waiting: list[SourceNode] = []
        self.questions: dict[Question, Value] = {}
        self.host_nodes: list[HostNode] = []

    def _first_read(self, name: str) -> Item:
        if name in self.constants:
            return super()._first_read(name)
        if isinstance(type := self._types[name], TensorType) and (name, SIZES) in self.answers:
            return self._sizes(self.answers[name, SIZES], type.dtype)
        return self._input(type, name, ())

    def _input(self, type: DataType, name: str, path: tuple[int, ...]) -> Item:
        if isinstance(type, tuple):
            return [self._input(each, name, (*path, i)) for i, each in enumerate(type)]
        if not isinstance(type, TensorType):
            return type
        require_bytes(self.dialect.limits, f"the input {name!r}", type)
        self.slots.append((name, path))
        return self.graph.add_input(type)

    def convert(self, node: SourceNode) -> list[SourceNode]:
        reads_only_shape = node.op_type in _READS_ONLY_SHAPE and not node.domain
        if reads_only_shape and node.inputs[0] in self._shaped_like:
            node = dataclasses.replace(node, inputs=(self._shaped_like[node.inputs[0]],))
        need: NeedsValue | NeedsHost | None = None
        if self._unavailable.isdisjoint(node.reads):
            try:
                return super().convert(node)
            except (NeedsValue, NeedsHost) as raised:
                need = raised
        self._unavailable.update(filter(None, node.outputs))
        self._set_aside(node, need)
        return []

    def _set_aside(self, node: SourceNode, need: NeedsValue | NeedsHost | None) -> None:
        is_dead = self._frontier.unneeded.issuperset(filter(None, node.outputs))
        if need is not None or is_dead:
            self.account_for(node)
            # For a node that waits, this stands only until a later stage does its work.
            reason: Reason = "host" if isinstance(need, NeedsHost) and not is_dead else "dead"
            self.depart(node, reason)
        if is_dead:
            return
        if isinstance(need, NeedsHost):
            is_fallback = not (node.subgraphs or isinstance(need, NeedsHostSequence))
            constants = self._constants_among(node.reads)
            self.host_nodes.append(HostNode(node, str(need), constants, is_fallback))
            return
        if need is not None:
            self.questions[need.question] = need.value
            self.items.update(need.carried)
            node = dataclasses.replace(node, captures=(*node.captures, *need.carried))
        self.waiting.append(node)
        if node.op_type in _KEEPS_SHAPE and not node.domain:
            model = self._shaped_like.get(node.inputs[0], node.inputs[0])
            if model not in self._unavailable:
                self._shaped_like[node.outputs[0]] = model

    def close(self, is_sharded: bool = False, fed_back: Sequence[str] = ()) -> ImportedStage:
        rest, sizes = self._rest(), {}
        needed = [
            n for node in self.host_nodes for n in node.source.reads if n not in node.constants
        ]
        needed += rest.inputs if rest else self._frontier.outputs
        own = {} if rest or self.host_nodes else {name: self.read(name) for name in fed_back}
        state = {name: item for name, item in own.items() if isinstance(item, Value)}
        outputs: dict[Value, int] = {}

        def position(value: Value) -> int:
            return outputs.setdefault(value, len(state) + len(outputs))

        def export(item: Item) -> Result:
            if isinstance(item, list):
                return [export(each) for each in item]
            return position(item) if isinstance(item, Value) else None

        results: dict[str, Result] = {name: i for i, name in enumerate(state)}
        strings = {}
        for name in (name for name in dict.fromkeys(needed) if name not in state):
            is_passed_on = name in self._types and (
                rest or self._types[name] is HOST_SEQUENCE or is_on_host(self.read(name))
            )
            if isinstance(constant := self.constants.get(name), np.ndarray):
                strings[name] = constant
            elif name and name not in self._unavailable and not is_passed_on:
                item = self.read(name)
                if (
                    rest
                    and isinstance(item, Value)
                    and (found := self.known.sizes(item)) is not None
                ):
                    sizes[name] = found, item.dtype
                else:
                    results[name] = export(item)
        questions = {q: position(value) for q, value in self.questions.items()}
        # On a mesh the host reduces the reports, which would cost the devices a collective.
        reports = build_reports(self, [*state.values(), *outputs], reduce=not is_sharded)
        checks = {position(each.value): each.checks for each in reports}
        types = {name: item.type for name, item in self.items.items() if isinstance(item, Value)}
        graph = self.finish([*state.values(), *outputs])
        return ImportedStage(
            graph,
            self.slots,
            results,
            strings,
            questions,
            self.host_nodes,
            rest,
            sizes,
            checks,
            types,
        )

    def _rest(self) -> Frontier | None:
        if not self.waiting:
            return None
        waiting_ids = {node.id for node in self.waiting}
        bare = Frontier(tuple(self.waiting), self._frontier.outputs, {})
        constants = self._constants_among(bare.live)
        inputs = set(bare.live) - constants.keys()
        asked = tuple(q for q in self.answers if q[0] in (inputs if q[1] == SIZES else waiting_ids))
        return Frontier(bare.nodes, bare.outputs, constants, asked)

    def _constants_among(self, names: Iterable[str]) -> dict[str, Constant | np.ndarray]:
        return {name: found for name in names if (found := self.as_constant(name)) is not None}
