"""Chooses, for each call, between a stage for its exact sizes and one for their bucket.

A stage's first signature is exact. A size that differs from that is *open* from then on, and so is
one that the user has named, or that follows from an open size of the stage before.
"""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.compiler.build import build, build_bucket
from jaxgraph.compiler.inputs import Interface, dimension_name
from jaxgraph.compiler.ladders import FOR_BATCHES, FOR_CACHES, FOR_SIZES, Ladder
from jaxgraph.compiler.padding import Opens, OpenStage, Padding, Place
from jaxgraph.compiler.stages import VARIANTS_BEFORE_WARNING, Stage, Stages, signature
from jaxgraph.converters.importing.frontier import SIZES, Answers, DataType, Frontier, answers_key
from jaxgraph.converters.importing.shape_arithmetic import LARGEST
from jaxgraph.converters.reading.source import Declared
from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.ir import dims
from jaxgraph.ir.printer import printable
from jaxgraph.ir.types import TensorType
from jaxgraph.rewrites.padding import Bucket, limits, pad
from jaxgraph.rewrites.padding.caches import tie_masks
from jaxgraph.util.cache import Cache

_SITES_KEPT = 256
_IMPORTS_KEPT = 32  # for each site
_BUCKETS_KEPT = 128
_SIGNATURES_KEPT = 2048

Tie = Callable[[Mapping[str, int]], int]  # one dimension's size, from those of the others


class Served(NamedTuple):
    stage: Stage
    padding: Padding | None = None


@dataclass(frozen=True)
class OpenDimension:
    """A size that changes. Either it has `buckets`, or `reason` says why each size is compiled."""

    name: str
    size: int  # in the last call
    buckets: tuple[int, ...]  # the capacities
    padding_fraction: float  # of the arithmetic of its stage, in the last call
    pinned_by: str | None = None  # a node's id
    reason: str | None = None

    def __str__(self) -> str:
        if self.reason:
            cause = f" by node {self.pinned_by!r}" if self.pinned_by else ""
            return printable(f"{self.name} is pinned{cause}: {self.reason}")
        buckets = ", ".join(map(str, self.buckets))
        share = f"at the size {self.size}, {self.padding_fraction:.0%} of the work is padding"
        return printable(f"{self.name} has the buckets {buckets}; {share}")


@dataclass
class _Site:
    """The stages at one point of a model, for one set of element types and ranks."""

    first: dict[Place, int] = field(default_factory=dict)  # the first sizes that were not 0
    opened: set[Place] = field(default_factory=set)
    imports: list[tuple[Hashable, OpenStage]] = field(default_factory=list)
    exact_count: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _Choice:
    """What serves one signature. There are many, so it keeps no graph or executable alive."""

    source: weakref.ref[OpenStage] | None = None
    ranges: tuple[range, ...] = ()
    sizes: tuple[int, ...] = ()
    padding: Padding | None = None


class Buckets:
    """`ladders` are for the dimensions that are open from the start, by name."""

    def __init__(self, stages: Stages, interface: Interface, ladders: Mapping[str, Ladder]) -> None:
        self.stages, self.interface = stages, interface
        self.ladders = {k: x._replace(default=self._default(k)) for k, x in ladders.items()}
        self._sites: Cache[_Site] = Cache(_SITES_KEPT)
        self._choices: Cache[_Choice] = Cache(_SIGNATURES_KEPT)
        self._compiled: Cache[tuple[Stage, Bucket]] = Cache(_BUCKETS_KEPT)
        self._capacities: dict[str, set[int]] = {}
        self._reports: dict[str, Any] = {}  # by name, what makes an `OpenDimension`

    def serve(
        self,
        frontier: Frontier,
        types: Mapping[str, DataType],
        answers: Answers,
        cause: str = "",
        opens: Opens | None = None,
    ) -> Served | None:
        """None if the call needs a stage for its exact sizes, which also raises for bad ones."""
        if self.stages.options.buckets is None:
            return None
        key = signature(frontier, types, answers)
        source = None
        while source is None:
            choice = self._choices.get(
                key, lambda: self._choose(frontier, types, answers, opens or {})
            )
            if (reference := choice.source) is None:
                return None
            if (source := reference()) is None:
                self._choices.discard(key)
        try:
            make = functools.partial(self._compile, source, choice.ranges, cause)
            stage, bucket = self._compiled.get((source, choice.ranges), make)
        except Error:  # the capacity may pass a limit that the size does not
            choice.source = None
            return None
        if choice.padding is None:
            if not bucket.holds(size_of := source.dimensions.at(choice.sizes)):
                choice.source = None
                return None
            with source.lock:
                choice.padding = Padding.of(source, bucket, size_of)
            self._note(source, bucket, choice.sizes)
        self.stages.note(frontier, answers, stage)
        return Served(stage, choice.padding)

    def has_served(self, frontier: Frontier, types: Mapping[str, DataType]) -> bool:
        return signature(frontier, types, {}) in self._choices

    def ties(self, frontier: Frontier, types: Mapping[str, DataType]) -> dict[str, Tie]:
        """The dimensions that follow from others in this signature, as a mask's length does."""
        reference = self._choices.get(signature(frontier, types, {}), _Choice).source
        if reference is None or (source := reference()) is None:
            return {}
        names, dimensions = list(map(self._name, source.places)), source.dimensions

        def tie(variable: int) -> Tie:
            polynomial = dims.open_polynomial(dimensions.variables[variable])
            return lambda sizes: dimensions.at([sizes.get(name, 0) for name in names])(polynomial)

        free = {names[i] for i in dimensions.free}
        tied = (i for i in dimensions.replaced if names[i] not in free and not dimensions.pin_of(i))
        return {names[i]: tie(i) for i in tied}

    def dimensions(self) -> list[OpenDimension]:
        """The open dimensions that the calls so far have met."""
        return [report() for report in list(self._reports.values())]

    def _choose(
        self,
        frontier: Frontier,
        types: Mapping[str, DataType],
        answers: Answers,
        opens: Opens,
    ) -> _Choice:
        sizes = dict[Place, int]()
        structure = _with_sizes(frontier, types, answers, sizes)
        site = self._sites.get((frontier.key, structure), _Site)
        import_ = functools.partial(self._import, frontier, types, answers, opens, sizes)
        with site.lock:
            may_grow = bool(site.first or self.stages.options.state)
            filled = {x: size for x, size in sizes.items() if size and x not in site.first}
            site.first |= filled
            for place, size in sizes.items():
                if (size and size != site.first[place]) or place in opens or self._is_named(place):
                    site.opened.add(place)
            # A cache is opened at once. What is filled once, as an encoder's keys are, stays exact.
            trial = None
            if may_grow and filled and self._may_hold_caches(types):
                trial = import_(self._places(filter(self._may_change, sizes), sizes))
                site.opened.update(trial.cache_places if trial else ())
            places = self._places(site.opened, sizes)
            rest = dict(sizes)
            values = tuple(map(rest.pop, places))
            fixed = places, tuple(rest.values())
            for key, known in site.imports:
                if key == fixed and known.guards.hold(known.dimensions.at(values)):
                    return _Choice(weakref.ref(known), self._ranges(known, values), values)
            source = trial if trial and trial.places == places else import_(places)
            if source is None:
                return _Choice()
            if not source.dimensions.free:
                site.exact_count += 1
                self._note_pins(source, warns=site.exact_count == VARIANTS_BEFORE_WARNING)
                return _Choice()
            site.imports = [*site.imports[1 - _IMPORTS_KEPT :], (fixed, source)]
            self._note_pins(source, warns=len(site.imports) == VARIANTS_BEFORE_WARNING)
            return _Choice(weakref.ref(source), self._ranges(source, values), values)

    def _may_hold_caches(self, types: Mapping[str, DataType]) -> bool:
        held = [types.get(name) for name, _ in self.stages.options.state]
        return not held or any(isinstance(each, TensorType) and each.size for each in held)

    def _may_change(self, place: Place) -> bool:
        (name, path), axis = place
        shape = self.interface.declared.get(name, Declared()).shape
        return bool(path or not shape or not isinstance(shape[axis], int))

    def _places(self, opened: Iterable[Place], sizes: Mapping[Place, int]) -> tuple[Place, ...]:
        opened = set(opened)
        places = (x for x, size in sizes.items() if x in opened and size >= dims.SMALLEST_OPEN)
        # Of variables that must be equal the first stays, and it should have the user's ladder.
        return tuple(sorted(places, key=lambda place: not self._is_named(place)))

    def _import(
        self,
        frontier: Frontier,
        types: Mapping[str, DataType],
        answers: Answers,
        opens: Opens,
        all_sizes: Mapping[Place, int],
        places: tuple[Place, ...],
    ) -> OpenStage | None:
        if not (sizes := tuple(all_sizes[place] for place in places)):
            return None
        dimensions, stages = dims.Dimensions(sizes), self.stages
        variables = dict(zip(places, dimensions.variables, strict=True))
        firsts: dict[Hashable, int] = {}
        for place, variable in variables.items():
            dims.equal(variable, firsts.setdefault(opens.get(place, place), variable))
            # A name is only a hint, but under a guard it makes one variable of all layers' lengths.
            dims.equal(variable, firsts.setdefault((self._name(place), all_sizes[place]), variable))
        types = {name: _opened(types[name], (name, ()), variables) for name in frontier.inputs}
        answers = {q: _opened_answer(x, q, variables) for q, x in answers.items()}
        try:
            imported = build(
                frontier,
                types,
                stages.dialect,
                stages.options,
                "run",
                answers=answers,
                after_import=stages.admit,
                dimensions=dimensions,
            )
            tie_masks(imported.graph, dimensions)
            if dimensions.free:  # what cannot be padded pins, which all buckets must agree on
                unpinned = OpenStage(imported, dimensions, dimensions.guards, places)
                pad(imported.graph, dimensions, self._ranges(unpinned, sizes))
        except Error:
            return None
        return OpenStage(imported, dimensions, dimensions.guards, places)

    def _ranges(self, source: OpenStage, sizes: tuple[int, ...]) -> tuple[range, ...]:
        """Each variable's bucket, less the sizes that the guards exclude, as past a table's end."""
        ranges, dimensions = [range(0)] * len(sizes), source.dimensions
        for i in dimensions.free:
            bucket, (low, high) = self._ladder(source, i).bucket(sizes[i]), dimensions.range_of(i)
            ranges[i] = range(int(max(bucket[0], low)), int(min(bucket[-1], high)) + 1)
        return *ranges, *limits(dimensions, ranges, sizes)

    def _compile(
        self, source: OpenStage, ranges: tuple[range, ...], cause: str
    ) -> tuple[Stage, Bucket]:
        buckets = []

        def imported(phase: Any) -> Any:
            with source.lock:
                stage, bucket = build_bucket(
                    source.imported, source.dimensions, ranges, self.stages.options, phase
                )
            buckets.append(bucket)
            return stage

        return self.stages.compile(imported, cause), buckets[0]

    def _name(self, place: Place) -> str:
        (name, path), i = place
        if isinstance(path, int):
            return f"the size in {name}" if path == SIZES else f"the size that {name} waits for"
        shape = self.interface.declared.get(name, Declared()).shape
        return dimension_name(name, i, shape[i] if shape else None)

    def _is_named(self, place: Place) -> bool:
        """Whether the user has opened it."""
        return bool(self.ladders) and self._name(place) in self.ladders

    def _default(self, name: str) -> tuple[int, ...]:
        return FOR_BATCHES if self.interface.is_batch(name) else FOR_SIZES

    def _ladder(self, source: OpenStage, variable: int) -> Ladder:
        name = self._name(source.places[variable])
        default = FOR_CACHES if variable in source.cache_lengths else self._default(name)
        return self.ladders.get(name) or Ladder(default=default)

    def _note(self, source: OpenStage, bucket: Bucket, sizes: tuple[int, ...]) -> None:
        def report(name: str, size: int, capacities: set[int]) -> OpenDimension:
            with source.lock:
                share = bucket.padding_share(source.imported.graph, source.dimensions.at(sizes))
            return OpenDimension(name, size, tuple(sorted(capacities)), share)

        for i in source.dimensions.free:
            name, ladder = self._name(source.places[i]), self._ladder(source, i)
            capacities = self._capacities.setdefault(name, set(ladder.rungs()))
            capacities.add(bucket.ranges[i][-1])
            self._reports[name] = functools.partial(report, name, sizes[i], capacities)

    def _note_pins(self, source: OpenStage, warns: bool) -> None:
        pinned = {}
        for i, place in enumerate(source.places):
            if pin := source.dimensions.pin_of(i):
                name, size = self._name(place), source.dimensions.sizes[i]
                pinned[name] = OpenDimension(name, size, (), 0.0, pin.node or None, pin.reason)
                self._reports[name] = lambda name=name: pinned[name]
        if pinned and warns:
            causes = "; ".join(map(str, pinned.values()))
            message = f"each new size is a compilation, {VARIANTS_BEFORE_WARNING} so far: {causes}"
            warnings.warn(message, PerformanceWarning, stacklevel=2)


def _with_sizes(
    frontier: Frontier, types: Mapping[str, DataType], answers: Answers, sizes: dict[Place, int]
) -> Hashable:
    """A signature without its sizes, which go to `sizes`."""

    def of_type(type: DataType, name: str, path: tuple[int, ...]) -> Hashable:
        if isinstance(type, tuple):
            return tuple(of_type(each, name, (*path, i)) for i, each in enumerate(type))
        if not isinstance(type, TensorType):
            return type
        sizes.update({((name, path), axis): size for axis, size in enumerate(type.shape)})
        return type.dtype, type.rank

    def of_answer(question: Any, answer: np.ndarray) -> Hashable:
        if answer.dtype.kind != "i" or answer.size > LARGEST:
            return answers_key({question: answer})
        sizes.update({(question, i): size for i, size in enumerate(answer.ravel().tolist())})
        return question, answer.shape

    inputs = [of_type(types[name], name, ()) for name in frontier.inputs]
    return *inputs, *(of_answer(*each) for each in answers.items())


def _opened(type: DataType, slot: Any, variables: Mapping[Place, int]) -> DataType:
    if isinstance(type, tuple):
        return tuple(_opened(x, (slot[0], (*slot[1], i)), variables) for i, x in enumerate(type))
    if not isinstance(type, TensorType):
        return type
    return TensorType(type.dtype, [variables.get((slot, i), n) for i, n in enumerate(type.shape)])


def _opened_answer(answer: np.ndarray, question: Any, variables: Mapping[Place, int]) -> np.ndarray:
    if not any(key == question for key, _ in variables):
        return answer
    items = [variables.get((question, i), n) for i, n in enumerate(answer.ravel().tolist())]
    return np.array(items, object).reshape(answer.shape)
