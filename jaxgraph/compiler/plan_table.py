"""The plans that a compilation has made, and the lookup with which every call begins."""

from __future__ import annotations

import itertools
import operator
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxgraph.compiler.open_stage import Place
from jaxgraph.compiler.plan import Call, CallPlan, Key
from jaxgraph.converters.importing.context import HOST_SEQUENCE, HostSequence
from jaxgraph.converters.importing.frontier import Answers, DataType, Frontier
from jaxgraph.converters.importing.shape_arithmetic import LARGEST
from jaxgraph.ir.types import TensorType

_FIRST_STAGES_KEPT = 32  # for exact sizes
_LATER_STAGES_KEPT = 512
_BUCKETS_KEPT = 128
_CALL_BYTES_KEPT = 64 * 2**20
_LEAST_CALL_BYTES = 32 * 2**10  # what a call without tables counts for

_OBJECT = np.dtype(object)


def key_of(frontier: Frontier, values: Mapping[str, Any], answers: Answers) -> Key:
    """`values` are data, or their types."""
    site: list[Hashable] = [frontier.key]
    sizes: list[int] = []
    if frontier.looped:
        values = frontier.with_host_sequences(values)
    pending = [*map(values.__getitem__, reversed(frontier.inputs))]
    while pending:
        dtype = getattr(value := pending.pop(), "dtype", _OBJECT)
        if dtype != _OBJECT:
            shape = value.shape
            site.append((dtype, len(shape)))
            sizes += shape
        elif isinstance(value, HostSequence) or value is HOST_SEQUENCE:
            site.append("a sequence on the host")
        elif isinstance(value, list | tuple):
            site.append(len(value))
            pending += reversed(value)
        else:
            site.append("absent" if value is None else "on the host")
    for question, answer in answers.items():
        site += question, answer.shape
        if _holds_sizes(answer):
            sizes += answer.ravel().tolist()
        else:
            site.append(answer.tobytes())
    return tuple(site), tuple(sizes)


def places_of(
    frontier: Frontier, types: Mapping[str, DataType], answers: Answers
) -> Iterator[Place]:
    """Where each size of the key comes from."""

    def of_type(type: DataType, name: str, path: tuple[int, ...]) -> Iterator[Place]:
        for i, each in enumerate(type if isinstance(type, tuple) else ()):
            yield from of_type(each, name, (*path, i))
        if isinstance(type, TensorType):
            yield from (((name, path), axis) for axis in range(type.rank))

    types = frontier.with_host_sequences(types)
    for name in frontier.inputs:
        yield from of_type(types[name], name, ())
    for question, answer in answers.items():
        if _holds_sizes(answer):
            yield from ((question, i) for i in range(answer.size))


def tensors_of(frontier: Frontier, key: Key) -> dict[str, TensorType]:
    """The types of the inputs in a key, up to the first that is no tensor."""
    kinds = itertools.takewhile(lambda kind: isinstance(kind, tuple), key[0][1:])
    sizes, named = iter(key[1]), zip(frontier.inputs, kinds, strict=False)
    return {name: TensorType(dtype, itertools.islice(sizes, rank)) for name, (dtype, rank) in named}


def _holds_sizes(answer: np.ndarray) -> bool:
    return answer.dtype.kind == "i" and answer.size <= LARGEST


class PlanTable:
    """It drops the plans that were used longest ago. Only what adds to it takes a lock."""

    def __init__(self) -> None:
        self._exact: OrderedDict[Key, Call] = OrderedDict()
        self._buckets: OrderedDict[CallPlan, Hashable] = OrderedDict()  # with their sites
        self._oldest_first: tuple[tuple[CallPlan, Hashable], ...] = ()
        self._calls: OrderedDict[Key, tuple[Call, int]] = OrderedDict()  # in buckets, with bytes
        self._call_bytes = 0
        self._lock = threading.Lock()

    def find(self, key: Key, is_exact: bool) -> Call | None:
        """A signature keeps the plan that it has. A new one takes the oldest that serves it."""
        try:
            if not is_exact and (known := self._calls.get(key)):
                self._buckets.move_to_end(known[0].plan)
                return known[0]
            if call := self._exact.get(key):
                self._exact.move_to_end(key)
                return call
        except KeyError:  # another thread has just dropped it
            return None
        site, sizes = key
        for plan, its_site in () if is_exact else self._oldest_first:
            is_within = its_site == site and all(map(operator.contains, plan.ranges, sizes))
            if is_within and (call := plan.bind(key)):
                return self.remember(key, call)
        return None

    def buckets_at(self, site: Hashable) -> list[CallPlan]:
        return [plan for plan, its_site in self._oldest_first if its_site == site]

    def add_exact(self, key: Key, call: Call) -> Call:
        is_first = call.plan.stage.is_first
        with self._lock:
            self._exact[key] = call
            alike = [k for k, x in list(self._exact.items()) if x.plan.stage.is_first == is_first]
            for old in alike[: -(_FIRST_STAGES_KEPT if is_first else _LATER_STAGES_KEPT)]:
                del self._exact[old]
        return call

    def add_bucket(self, site: Hashable, plan: CallPlan) -> CallPlan:
        with self._lock:
            self._buckets[plan] = site
            while len(self._buckets) > _BUCKETS_KEPT:
                self._buckets.popitem(last=False)
                self._calls.clear()
                self._call_bytes = 0
            kept = (each for each in self._oldest_first if each[0] in self._buckets)
            self._oldest_first = (*kept, (plan, site))
        return plan

    def discard(self, plan: CallPlan) -> None:
        with self._lock:
            self._buckets.pop(plan, None)
            self._oldest_first = tuple(each for each in self._oldest_first if each[0] is not plan)
            self._calls.clear()
            self._call_bytes = 0
            for key in [key for key, call in list(self._exact.items()) if call.plan is plan]:
                del self._exact[key]

    def remember(self, key: Key, call: Call) -> Call:
        """A call's tables grow with its sizes, so calls are kept by their bytes."""
        size = _LEAST_CALL_BYTES
        for operand in call.feed:
            size += operand.nbytes
        with self._lock:
            if call.plan in self._buckets and key not in self._calls:
                self._buckets.move_to_end(call.plan)
                self._calls[key] = call, size
                self._call_bytes += size
            while self._call_bytes > _CALL_BYTES_KEPT:
                self._call_bytes -= self._calls.popitem(last=False)[1][1]
        return call
