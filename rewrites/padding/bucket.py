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


class Bucket:
    """`ranges` has the sizes that it serves of each free variable."""

    def __init__(self, dimensions: dims.Dimensions, ranges: Sequence[range]) -> None:
        self.dimensions, self.ranges = dimensions, ranges
        self.scalars: dict[Polynomial, int] = {}  # the sizes that the graph reads, by position
        self.guards = dimensions.guards
        self.tables: list[Node] = []
        self.input_shapes: list[tuple[int, ...]] = []
        self.zeroed_inputs: set[int] = set()  # by position: their padding must be zeros
        self.zeroed_outputs: set[int] = set()
        self._capacities: dict[Polynomial, int] = {}

    def reserve(self, size: int, capacity: int) -> None:
        """Gives an open size more room than it needs, before any shape depends on it."""
        if polynomial := dims.open_polynomial(size):
            self._capacities[polynomial] = max(self.capacity(size), capacity)

    def capacity(self, size: int) -> int:
        """The largest value of a size in this bucket, or what is reserved for it."""
        if (polynomial := dims.open_polynomial(size)) is None:
            return dims.value_of(size)
        if polynomial not in self._capacities:
            variables = sorted(self.dimensions.variables_of(polynomial))
            count = round(_SAMPLES ** (1 / len(variables))) // 2
            # Sizes grow with their variables, but for a remainder, so the ends show the extremes.
            ends = [[*self.ranges[each][:count], *self.ranges[each][-count:]] for each in variables]
            with np.errstate(all="ignore"):
                grid = dict(zip(variables, np.ix_(*map(np.unique, ends)), strict=True))
                self._capacities[polynomial] = int(self.dimensions.evaluate(polynomial, grid).max())
        return self._capacities[polynomial]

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
