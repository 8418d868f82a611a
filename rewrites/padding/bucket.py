"""The capacities that a graph is padded to, and what a call must tell it of the true sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxgraph.ir import dims
from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ir.polynomials import Polynomial
from jaxgraph.ops.open_shapes import axes_of, label_sizes

_SAMPLES = 1 << 14  # points of a bucket at which a size is evaluated to find its largest value
_LEAST_LIMIT = 16
_SLACK = 2  # by which a difference's capacity must exceed its limit for that to be worth a program


def limits(
    dimensions: dims.Dimensions, ranges: Sequence[range], sizes: Sequence[int]
) -> tuple[range, ...]:
    """For each of the `differences`, the sizes that a call's bucket serves, or none for "all".

    With `start` and `stop` in one bucket near a million, `stop - start` could be 131,071.
    If it is 10 in this call, it gets a capacity of 16.
    """
    bucket, size_of, found = Bucket(dimensions, ranges), dimensions.at(sizes), []
    for each in dimensions.differences or ():
        limit = max(1 << (max(size_of(each), 1) - 1).bit_length(), _LEAST_LIMIT)
        found.append(range(limit + 1 if bucket.largest(each) > _SLACK * limit else 0))
    return tuple(found)


class Bucket:
    """`ranges` has the sizes that it serves of each free variable, and then any `limits`."""

    def __init__(self, dimensions: dims.Dimensions, ranges: Sequence[range]) -> None:
        self.dimensions, self.ranges = dimensions, ranges
        self.scalars: dict[Polynomial, int] = {}  # the sizes that the graph reads, by position
        self.guards = dimensions.guards
        self.tables: list[Node] = []
        self.input_shapes: list[tuple[int, ...]] = []
        self.zeroed_inputs: set[int] = set()  # by position: their padding must be zeros
        self.zeroed_outputs: set[int] = set()
        self._reserved: set[Polynomial] = set()
        limited = zip(dimensions.differences or (), ranges[len(dimensions.sizes) :], strict=False)
        self._capacities = {each: sizes[-1] for each, sizes in limited if sizes}

    @property
    def differences(self) -> list[Polynomial]:
        """A cache's past length is none, though it may be `total - new`: its room is meant."""
        return [
            x for x in self._capacities if self.dimensions.subtracts(x) and x not in self._reserved
        ]

    def least(self, size: Polynomial) -> float:
        """Below this, a difference would have got a lower limit."""
        capacity = self._capacities[size]
        is_limited = (
            size in (self.dimensions.differences or ()) and capacity > _SLACK * _LEAST_LIMIT
        )
        return capacity // (2 * _SLACK) if is_limited else -math.inf

    def reserve(self, size: int, capacity: int) -> None:
        """Gives an open size more room than it needs, before any shape depends on it."""
        if polynomial := dims.open_polynomial(size):
            self._reserved.update([polynomial] if capacity > self.capacity(size) else [])
            self._capacities[polynomial] = max(self.capacity(size), capacity)

    def capacity(self, size: int) -> int:
        """The largest value of a size in this bucket, or what is reserved for it, or its limit."""
        if (polynomial := dims.open_polynomial(size)) is None:
            return dims.value_of(size)
        if polynomial not in self._capacities:
            self._capacities[polynomial] = self.largest(polynomial)
        return self._capacities[polynomial]

    def largest(self, polynomial: Polynomial) -> int:
        variables = sorted(self.dimensions.variables_of(polynomial))
        count = round(_SAMPLES ** (1 / len(variables))) // 2
        # Sizes grow with their variables, but for a remainder, so the ends show the extremes.
        ends = [[*self.ranges[each][:count], *self.ranges[each][-count:]] for each in variables]
        with np.errstate(all="ignore"):
            grid = dict(zip(variables, np.ix_(*map(np.unique, ends)), strict=True))
            return int(self.dimensions.evaluate(polynomial, grid).max())

    def shape(self, sizes: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self.capacity, sizes))

    @property
    def capacities(self) -> Mapping[Polynomial, int]:
        """They were only sampled, so each call must be checked against them."""
        return self._capacities

    def padding_share(self, graph: Graph, size_of: dims.SizeOf) -> float:
        """The share of the padded graph's arithmetic that a call of these sizes does not need."""
        work = [_work(node) for node in graph.walk() if node.outputs and not node.is_constant]
        padded = sum(math.prod(self.shape(factors)) for factors in work)
        needed = sum(math.prod(map(size_of, factors)) for factors in work)
        return 1 - needed / padded if padded else 0.0


def _work(node: Node) -> list[int]:
    """Factors of the node's count of operations: the result's elements, and the terms of each."""
    factors, shapes = list(node.outputs[0].shape), [value.shape for value in node.inputs]
    if node.op == "conv":
        return [*factors, *shapes[1][1:]]
    if node.op.startswith(("matmul", "integer_matmul", "einsum", "attention", "reduce_")):
        axes = axes_of(node.op, node.attrs, shapes)
        return [*factors, *map(label_sizes(axes, shapes).__getitem__, axes.coupled)]
    return factors
