"""Chooses, for each call, between a stage for its exact sizes and one for their bucket.

A stage's first signature is exact. A size that differs from that is *open* from then on, and so is
one that the user has named, or that follows from an open size of the stage before.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.compiler.inputs import Interface, dimension_name
from jaxgraph.compiler.ladders import FOR_BATCHES, FOR_CACHES, FOR_SIZES, OCTAVES, Ladder
from jaxgraph.compiler.open_stage import Opens, OpenStage, Place
from jaxgraph.compiler.plan import Call, CallPlan, Key, plan_of
from jaxgraph.compiler.plan_table import PlanTable, places_of
from jaxgraph.compiler.stages import VARIANTS_BEFORE_WARNING, Manner, Stage, Stages
from jaxgraph.converters.importing.frontier import SIZES, Answers, DataType, Frontier
from jaxgraph.converters.reading.source import Declared
from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.ir import dims
from jaxgraph.ir.formulas import FormulaWriter, Positions
from jaxgraph.ir.printer import printable
from jaxgraph.ir.types import TensorType
from jaxgraph.rewrites.padding import limits
from jaxgraph.rewrites.padding.caches import tie_masks
from jaxgraph.util import ahead
from jaxgraph.util.ahead import Task
from jaxgraph.util.cache import Cache

_SITES_KEPT = 256
_IMPORTS_KEPT = 32  # for each site
_LOCKS_KEPT = 256
_AHEAD_KEPT = 8  # stages that no call has needed yet
_STEPS_TO_COMPILE = 24  # in fewer, a thread would get through little of a compilation
_MANY_BUCKETS = 24  # at one site
_WIDENED = (Ladder(default=FOR_SIZES), Ladder(default=FOR_BATCHES))  # not a cache's, nor the user's
_ANY_SIZE = range(dims.SMALLEST_OPEN, 2**63)

Tie = Callable[[Mapping[str, int]], int]  # one dimension's size, from those of the others


class Request(NamedTuple):
    """A signature that has no plan yet."""

    frontier: Frontier
    types: Mapping[str, DataType]
    answers: Answers
    cause: str = ""  # the node that the stage waited for, if any
    opens: Opens | None = None  # from the stage before
    opened: Collection[str] = ()  # the dimensions that the caller expects to change
    manner: Manner = Manner()


class _Origin(NamedTuple):
    """What a plan was padded from, and where that import's variables stand among a call's sizes."""

    source: OpenStage
    ranges: tuple[range, ...]
    variables: Positions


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


class Buckets:
    """`ladders` are for the dimensions that are open from the start, by name."""

    def __init__(
        self, stages: Stages, interface: Interface, ladders: Mapping[str, Ladder], plans: PlanTable
    ) -> None:
        self.stages, self.interface, self._plans = stages, interface, plans
        self.ladders = {k: x._replace(default=self._default(k)) for k, x in ladders.items()}
        self._sites: Cache[_Site] = Cache(_SITES_KEPT)
        self._locks: Cache[threading.Lock] = Cache(_LOCKS_KEPT)
        self._ahead: dict[_Origin, Callable[[], Stage]] = {}  # which waits for its thread
        self._origins = weakref.WeakKeyDictionary[CallPlan, _Origin]()
        self._capacities: dict[str, set[int]] = {}
        self._reports: dict[str, Any] = {}  # by name, what makes an `OpenDimension`

    def plan(self, key: Key, request: Request) -> Call | None:
        """None if the call needs a stage for its exact sizes, which also raises for bad ones."""
        site, row = key
        sizes = dict(zip(places_of(*request[:3]), row, strict=True))
        if (source := self._choose(self._sites.get(site, _Site), request, sizes)) is None:
            return None
        positions = {place: i for i, place in enumerate(sizes)}
        variables = tuple(map(positions.__getitem__, source.places))
        values = [row[i] for i in variables]
        origin = _Origin(source, self._ranges(source, values), variables)
        if len(self._plans.buckets_at(site)) >= _MANY_BUCKETS:
            origin = self._wider(origin, key, values)
        with self._locks.get((id(source), origin.ranges), threading.Lock):
            plans = self._plans.buckets_at(site)
            plan = next((each for each in plans if self._origins[each] == origin), None)
            if plan is None:
                grown = self._grown(origin, values) if request.manner.in_regions else None
                if grown and grown in map(self._origins.__getitem__, plans):
                    grown = None
                begin_next = functools.partial(self._compile_ahead, grown, request)
                try:
                    plan = self._compile(origin, row, request, begin_next)
                except Error:  # the capacity may pass a limit that the size does not
                    return None
                self._plans.add_bucket(site, plan)
                next_stage = begin_next() if plan.stage.regional else None
                if next_stage and _steps_left(origin, values) < _STEPS_TO_COMPILE:
                    # One wait before a reply is better than a second within it.
                    with contextlib.suppress(Error):
                        next_stage()
        if call := plan.bind(key):
            self._note(call)
        return call and self._plans.remember(key, call)

    def _grown(self, origin: _Origin, values: Sequence[int]) -> _Origin | None:
        """The bucket that a decode step's cache grows into. A prefill's is of no use in advance."""
        source, dimensions = origin.source, origin.source.dimensions
        lengths = source.cache_lengths.intersection(dimensions.free)
        others = (self._ladder(source, i) for i in dimensions.free if i not in lengths)
        if not lengths or any(ladder.default is not FOR_BATCHES for ladder in others):
            return None
        with source.lock:
            free = [origin.ranges[i][-1] + 1 if i in lengths else n for i, n in enumerate(values)]
            size_of = dimensions.at(free)
            grown = [
                size_of(dims.open_polynomial(x) or dims.value_of(x)) for x in dimensions.variables
            ]
            is_taken = all(self._ladder(source, i).takes(grown[i]) for i in lengths)
            if not (is_taken and source.guards.hold(dimensions.at(grown))):
                return None
            return origin._replace(ranges=self._ranges(source, grown))

    def _compile_ahead(self, grown: _Origin | None, request: Request) -> Callable[[], Stage] | None:
        """The next stage of a growing cache. It gets its plan only when a call needs one."""
        if grown is None:
            return None
        make = functools.partial(self._stage, grown, request)
        new = functools.partial(Cache[Stage](1).get, grown, make)
        if (once := self._ahead.setdefault(grown, new)) is new:
            ahead.start(once)
        for old in list(self._ahead)[:-_AHEAD_KEPT]:
            self._ahead.pop(old, None)
        return once

    def _stage(self, origin: _Origin, request: Request, meanwhile: Task = tuple) -> Stage:
        (source, ranges, _), cause, manner = origin, request.cause, request.manner
        return self.stages.padded(request.frontier, source, ranges, cause, manner, meanwhile)

    def _wider(self, own: _Origin, key: Key, values: Sequence[int]) -> _Origin:
        """The buckets of several dimensions multiply, and traffic would never stop compiling.

        So a compiled one serves if it does at most twice the work, and a new one spans an octave.
        """
        source = own.source
        loose = [i for i in source.dimensions.free if self._ladder(source, i) in _WIDENED]
        if len(loose) < 2:
            return own

        def work(origin: _Origin) -> int:
            return math.prod(origin.ranges[i][-1] for i in loose)

        def covers(other: _Origin) -> bool:
            pairs = enumerate(zip(own.ranges, other.ranges, strict=True))
            return all(a[-1] <= b[-1] if i in loose else a == b for i, (a, b) in pairs)

        wide = own._replace(ranges=self._ranges(source, values, widened=loose))
        known = ((plan, self._origins[plan]) for plan in self._plans.buckets_at(key[0]))
        fitting = [x for plan, x in known if x.source is source and covers(x) and plan.bind(key)]
        least = min(fitting, key=work, default=wide)
        return least if work(least) <= max(2 * work(own), work(wide)) else wide

    def ties(self, call: Call) -> dict[str, Tie]:
        """The dimensions that follow from others in this call, as a mask's length does."""
        if (origin := self._origins.get(call.plan)) is None:
            return {}
        names, dimensions = list(map(self._name, origin.source.places)), origin.source.dimensions

        def tie(variable: int) -> Tie:
            polynomial = dims.open_polynomial(dimensions.variables[variable])
            return lambda sizes: dimensions.at([sizes.get(name, 0) for name in names])(polynomial)

        free = {names[i] for i in dimensions.free}
        tied = (i for i in dimensions.replaced if names[i] not in free and not dimensions.pin_of(i))
        return {names[i]: tie(i) for i in tied}

    def dimensions(self, calls: Iterable[Call] = ()) -> list[OpenDimension]:
        """Those met so far, with their sizes in `calls`, or else in the last that needed a plan."""
        for call in (call for call in calls if call.plan in self._origins):
            self._note(call)
        return [report() for report in list(self._reports.values())]

    def _choose(
        self, site: _Site, request: Request, sizes: Mapping[Place, int]
    ) -> OpenStage | None:
        """The import that serves these sizes, with a variable for each that is open by now."""
        import_ = functools.partial(self._import, request, sizes)
        with site.lock:
            may_grow = bool(site.first or self.stages.state)
            filled = {x: size for x, size in sizes.items() if size and x not in site.first}
            site.first |= filled
            named = {*self.ladders, *request.opened}
            for place, size in sizes.items():
                has_changed = size and size != site.first[place]
                if has_changed or place in (request.opens or ()) or self._name(place) in named:
                    site.opened.add(place)
            # A cache is opened at once. What is filled once, as an encoder's keys are, stays exact.
            trial = None
            if may_grow and filled and self._may_hold_caches(request.types):
                trial = import_(self._places(filter(self._may_change, sizes), sizes))
                site.opened.update(trial.cache_places if trial else ())
            places = self._places(site.opened, sizes)
            opened = set(places)
            fixed = places, tuple(size for place, size in sizes.items() if place not in opened)
            for known in (known for key, known in site.imports if key == fixed):
                if known.guards.hold(known.dimensions.at([sizes[x] for x in known.places])):
                    return known
            source = trial if trial and places and trial.serves_as(opened) else import_(places)
            if source is None:
                return None
            if not source.dimensions.free:
                site.exact_count += 1
                self._note_pins(source, opened, warns=site.exact_count == VARIANTS_BEFORE_WARNING)
                return None
            site.imports = [*site.imports[1 - _IMPORTS_KEPT :], (fixed, source)]
            self._note_pins(source, opened, warns=len(site.imports) == VARIANTS_BEFORE_WARNING)
            return source

    def _may_hold_caches(self, types: Mapping[str, DataType]) -> bool:
        held = [types.get(pair.input) for pair in self.stages.state]
        return not held or any(isinstance(each, TensorType) and each.size for each in held)

    def _may_change(self, place: Place) -> bool:
        (name, path), axis = place
        shape = self.interface.declared.get(name, Declared()).shape
        return bool(path or not shape or not isinstance(shape[axis], int))

    def _places(self, opened: Iterable[Place], sizes: Mapping[Place, int]) -> tuple[Place, ...]:
        opened = set(opened)
        places = (x for x, size in sizes.items() if x in opened and size >= dims.SMALLEST_OPEN)
        # Of variables that must be equal the first stays, and it should have the user's ladder.
        return tuple(sorted(places, key=lambda place: self._name(place) not in self.ladders))

    def _import(
        self,
        request: Request,
        all_sizes: Mapping[Place, int],
        places: tuple[Place, ...],
    ) -> OpenStage | None:
        if not (sizes := tuple(all_sizes[place] for place in places)):
            return None
        (frontier, types, answers), opens = request[:3], request.opens or {}
        dimensions = dims.Dimensions(sizes)
        variables = dict(zip(places, dimensions.variables, strict=True))
        firsts: dict[Hashable, int] = {}
        for place, variable in variables.items():
            dims.equal(variable, firsts.setdefault(opens.get(place, place), variable))
            # A name is only a hint, but under a guard it makes one variable of all layers' lengths.
            dims.equal(variable, firsts.setdefault((self._name(place), all_sizes[place]), variable))
        types = {name: _opened(types[name], (name, ()), variables) for name in frontier.inputs}
        answers = {q: _opened_answer(x, q, variables) for q, x in answers.items()}
        try:
            imported = self.stages.build(frontier, types, answers, dimensions=dimensions)
            tie_masks(imported.graph, dimensions)
            trial = {}
            if dimensions.free:  # what cannot be padded pins, which all buckets must agree on
                unpinned = OpenStage(imported, dimensions, dimensions.guards, places)
                ranges = self._ranges(unpinned, sizes)
                trial[ranges] = self.stages.pad(frontier, unpinned, ranges)
        except Error:
            return None
        return OpenStage(imported, dimensions, dimensions.guards, places, trial)

    def _ranges(
        self, source: OpenStage, sizes: Sequence[int], widened: Collection[int] = ()
    ) -> tuple[range, ...]:
        """Each variable's bucket, less the sizes that the guards exclude, as past a table's end."""
        ranges, dimensions = [range(0)] * len(sizes), source.dimensions
        largest = list(sizes)
        for i in sorted(dimensions.free, key=source.cache_lengths.__contains__):
            ladder, (low, high) = self._ladder(source, i), dimensions.range_of(i)
            added = source.rows_added(i, largest) if ladder.default is FOR_CACHES else 0
            bucket = (Ladder(default=OCTAVES) if i in widened else ladder).bucket(sizes[i] + added)
            ranges[i] = range(
                int(max(bucket[0] - added, low)), int(min(bucket[-1] - added, high)) + 1
            )
            largest[i] = ranges[i][-1]
        return *ranges, *limits(dimensions, ranges, sizes)

    def _compile(
        self, origin: _Origin, row: tuple[int, ...], request: Request, meanwhile: Task
    ) -> CallPlan:
        source, bucket_ranges, variables = origin
        begun = self._ahead.pop(origin, None)
        if begun and request.manner.in_regions:
            stage = begun()
        else:
            stage = self._stage(origin, request, meanwhile)
        assert stage.bucket is not None
        ranges = [range(size, size + 1) for size in row]
        for position, sizes in zip(variables, bucket_ranges, strict=False):
            ranges[position] = sizes or _ANY_SIZE  # a guard ties it to the free variables
        with source.lock:
            writer = FormulaWriter(len(row), source.dimensions, variables)
            writer.guard(source.guards)
            writer.guard(stage.bucket.guards)
            for size, capacity in stage.bucket.capacities.items():
                writer.require(size, stage.bucket.least(size), capacity)
            plan = plan_of(
                stage, request.frontier, request.answers, tuple(ranges), writer, source.opens
            )
        self._origins[plan] = origin
        return plan

    def _name(self, place: Place) -> str:
        (name, path), i = place
        if isinstance(path, int):
            return f"the size in {name}" if path == SIZES else f"the size that {name} waits for"
        shape = self.interface.declared.get(name, Declared()).shape
        return dimension_name(name, i, shape[i] if shape else None)

    def _default(self, name: str) -> tuple[int, ...]:
        return FOR_BATCHES if self.interface.is_batch(name) else FOR_SIZES

    def _ladder(self, source: OpenStage, variable: int) -> Ladder:
        name = self._name(source.places[variable])
        default = FOR_CACHES if variable in source.cache_lengths else self._default(name)
        return self.ladders.get(name) or Ladder(default=default)

    def _note(self, call: Call) -> None:
        source, _, variables = self._origins[call.plan]
        bucket, sizes = call.plan.stage.bucket, [call.key[1][i] for i in variables]
        assert bucket is not None

        def report(name: str, size: int, capacities: set[int]) -> OpenDimension:
            with source.lock:
                share = bucket.padding_share(source.imported.graph, source.dimensions.at(sizes))
            return OpenDimension(name, size, tuple(sorted(capacities)), share)

        for i in source.dimensions.free:
            name, ladder = self._name(source.places[i]), self._ladder(source, i)
            capacities = self._capacities.setdefault(name, set(ladder.rungs()))
            capacities.add(bucket.ranges[i][-1])
            self._reports[name] = functools.partial(report, name, sizes[i], capacities)

    def _note_pins(self, source: OpenStage, opened: Collection[Place], warns: bool) -> None:
        pinned = {}
        for i, place in enumerate(source.places):
            if place in opened and (pin := source.dimensions.pin_of(i)):
                name, size = self._name(place), source.dimensions.sizes[i]
                pinned[name] = OpenDimension(name, size, (), 0.0, pin.node or None, pin.reason)
                self._reports[name] = lambda name=name: pinned[name]
        if pinned and warns:
            causes = "; ".join(map(str, pinned.values()))
            message = f"each new size is a compilation, {VARIANTS_BEFORE_WARNING} so far: {causes}"
            warnings.warn(message, PerformanceWarning, stacklevel=2)


def _steps_left(origin: _Origin, values: Sequence[int]) -> int:
    """Until a cache outgrows the bucket."""
    lengths = origin.source.cache_lengths.intersection(origin.source.dimensions.free)
    return min(origin.ranges[i][-1] - values[i] for i in lengths)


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
