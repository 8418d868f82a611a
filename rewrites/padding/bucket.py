"""The capacities that a graph is padded to, and what a call must tell it of the true sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxgraph.ir import dims
from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ir.polynomials import Polynomial
from jaxgraph.ops.open_shapes import axes_of, label_sizes

_SAMPLES = 1 << 14  # points of a bucket at which a size is evaluated to find its largest value
_LEAST_LIMIT = 16
_SLACK = (
    2  # how far a difference's capacity may exceed its limit, before the limit is worth a program
)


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
        limited = zip(dimensions.differences or (), ranges[len(dimensions.sizes) :], strict=False)
        self._capacities = {each: sizes[-1] for each, sizes in limited if sizes}

    @property
    def differences(self) -> list[Polynomial]:
        return list(filter(self.dimensions.subtracts, self._capacities))

    def reserve(self, size: int, capacity: int) -> None:
        """Gives an open size more room than it needs, before any shape depends on it."""
        if polynomial := dims.open_polynomial(size):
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

    def holds(self, size_of: dims.SizeOf) -> bool:
        """Whether a call's sizes are within the capacities, which were only sampled."""
        fits = (size_of(each) <= capacity for each, capacity in list(self._capacities.items()))
        return self.guards.hold(size_of) and all(fits)

    def feed(self, size_of: dims.SizeOf) -> list[np.ndarray]:
        """For the inputs that `pad` adds: the true sizes, and the tables, still to be padded."""
        tables = [t.attrs["function"](*map(size_of, t.attrs["arguments"])) for t in self.tables]
        return [np.array([size_of(each) for each in self.scalars] or [0], np.int64), *tables]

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
