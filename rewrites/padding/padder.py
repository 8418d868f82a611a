"""Rebuilds a graph with each open axis at its capacity, and the true sizes as one more input.

A tensor's true elements come first on each axis. The rest may hold anything, NaN too, so it is
masked with a select wherever it could reach a true element. For most ops their `axes` say where
that is. The others have a rule, and an op that has neither pins the dimension.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxgraph.ir import dims
from jaxgraph.ir.dims import is_open, same
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.axes import Shape, labelled
from jaxgraph.ops.builder import Builder, Operand
from jaxgraph.ops.open_shapes import axes_of, has_dims, label_sizes
from jaxgraph.ops.registry import as_tuple
from jaxgraph.rewrites.padding.bucket import Bucket
from jaxgraph.rewrites.padding.caches import caches_of
from jaxgraph.rewrites.padding.reshaping import Factors, regroup
from jaxgraph.util.collector import collector_paused

# It returns the padded results, or None if the op's axes say all there is to know of this node.
PaddingRule = Callable[["Padder", Node], Value | Sequence[Value] | None]
_Rule = TypeVar("_Rule", bound=PaddingRule)
RULES: dict[str, PaddingRule] = {}


def pads(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


class _Pinned(Exception):
    """A dimension has become fixed, so what was padded before is out of date."""


@collector_paused()
def pad(
    graph: Graph,
    dimensions: dims.Dimensions,
    ranges: Sequence[range],
    held: Sequence[tuple[int | None, int]] = (),
) -> tuple[Graph, Bucket]:
    """The graph's inputs are followed by the true sizes, and then by the bucket's `tables`.

    `held` has the position of each state among the inputs, if it is read, and of its next value.
    """
    fed_back = [(graph.inputs[i], graph.outputs[j]) for i, j in held if i is not None]
    # What a prompt writes becomes a cache, which the next step needs with zeros for padding.
    cleared = {j for i, j in held if i is None or 0 in map(dims.value_of, graph.inputs[i].shape)}
    while True:
        bucket, sizes_inputs = Bucket(dimensions, ranges), list[Value]()
        padder, caches = Padder(Graph(graph.ledger.copy()), bucket, sizes_inputs), caches_of(graph)
        bucket.zeroed_inputs.update(graph.inputs.index(each.past) for each in caches)
        # With one capacity for both, a tensor grows in the memory that it has.
        for past, present in (*caches, *fed_back):
            for old, new in zip(past.shape, present.shape, strict=False):
                bucket.reserve(old, bucket.capacity(new))
        try:
            padded = padder.copy(graph, cleared=cleared)
        except _Pinned:
            continue
        bucket.input_shapes = [value.shape for value in padded.inputs[: len(graph.inputs)]]
        bucket.zeroed_outputs = {i for i, x in enumerate(padded.outputs) if x in padder.zeroed}
        for value in sizes_inputs:
            value.type = TensorType(np.int64, [max(len(bucket.scalars), 1)])
        bucket.guards = dimensions.guards._replace(decisions=())  # only an import decides
        if dimensions.differences is None:  # the import's own trial finds them
            dimensions.differences = bucket.differences
        return padded, bucket


class Padder(Builder):
    """Builds in the name of the node that is being padded, and `shared` in nobody's.

    A rule's `Value`s are of two graphs: a node's operands have open shapes, and `p[operand]` is
    the padded one.
    """

    def __init__(self, graph: Graph, bucket: Bucket, sizes_inputs: list[Value]) -> None:
        super().__init__(graph)
        self.bucket, self.capacity, self.shared = bucket, bucket.capacity, Builder(graph)
        self.is_body = bool(sizes_inputs)
        self._sizes_inputs = sizes_inputs  # of all graphs. Their length is known only at the end.
        self._replaced = len(bucket.dimensions.replaced)
        self._current: Node | None = None
        self._padded: dict[Value, Value] = {}
        # Where a reshape has merged axes without moving elements: those values, and the axes.
        self._merged: dict[Value, tuple[Value, Factors]] = {}
        self._made: dict[Hashable, Value] = {}
        self.sized: set[Value] = set()  # the source's values that no input of its graph decides
        self.zeroed: set[Value] = set()  # the padded values whose padding is all zeros

    def copy(
        self, source: Graph, results: Sequence[Shape] = (), cleared: Iterable[int] = ()
    ) -> Graph:
        """`results` are the shapes that the owner of a body expects of its first outputs.

        The outputs at the positions `cleared` get zeros for padding.
        """
        for value in source.inputs:
            self._define(value, self.graph.add_input(self.type_of(value)))
        if not self.is_body:
            self.zeroed.update(self.graph.inputs[i] for i in self.bucket.zeroed_inputs)
        self.sizes_input = self.graph.add_input(TensorType(np.int64, [2**31 - 1]), "sizes")
        self._sizes_inputs.append(self.sizes_input)
        for node in source:
            self._current, count = node, len(self.fresh)
            if self.sized.issuperset(node.inputs):
                self.sized.update(node.outputs)
            id = next(iter(node.symbols), "")
            self.bucket.dimensions.cause = dims.Pin(id, f"the op {node.op} cannot be padded there")
            padded = as_tuple(self._pad(node))
            self._require_unpinned()
            if len(self.fresh) == count and padded:  # its names need a node
                padded = (self.reshape(padded[0], shape=padded[0].shape), *padded[1:])
            for value, result in zip(node.outputs, padded, strict=True):
                if value in self._merged:
                    self._merged[value] = result, self._merged[value][1]
                else:
                    self._define(value, self.fit(result, value.shape))
        self._current = None
        shapes = [*results, *(value.shape for value in source.outputs[len(results) :])]
        outputs = [self.fit(self[v], x) for v, x in zip(source.outputs, shapes, strict=True)]
        for i in sorted(cleared):
            self._current = source.outputs[i].producer
            outputs[i] = self.masked(
                outputs[i], dict(enumerate(shapes[i])), np.zeros((), outputs[i].dtype)
            )
            self.zeroed.add(outputs[i])
        self.graph.outputs = outputs
        return self.graph

    def body(self, source: Graph, results: Sequence[Shape]) -> Graph:
        """The padded body, which captures the sizes last."""
        return Padder(Graph(self.graph.ledger), self.bucket, self._sizes_inputs).copy(
            source, results
        )

    def node(self, *arguments: Any, like: Node | None = None, **keywords: Any) -> Node:
        return super().node(*arguments, like=like or self._current, **keywords)

    def type_of(self, value: Value) -> TensorType:
        return TensorType(value.dtype, self.bucket.shape(value.shape))

    def __getitem__(self, value: Value) -> Value:
        if value not in self._padded:
            current, self._current = self._current, value.producer
            self._define(value, regroup(self, *self.unmerged(value), value.shape)[0])
            self._current = current
        return self._padded[value]

    def unmerged(self, value: Value) -> tuple[Value, Shape]:
        """A padded value with these elements, and its true shape, for a reshape to start from."""
        if value not in self._merged:
            return self[value], value.shape
        x, factors = self._merged[value]
        return x, tuple(n for i, size in enumerate(value.shape) for n in factors.get(i, [size]))

    def leave_merged(self, value: Value, x: Value, factors: Factors) -> None:
        if factors:
            self._merged[value] = x, factors

    def mask_for_all(self, value: Value, masked: Value) -> None:
        """Later nodes read the masked value too, so that XLA need not store both."""
        if masked.type == self[value].type:
            self._padded[value] = masked

    def _define(self, value: Value, padded: Value) -> None:
        self._padded[value] = padded
        padded.tensors.update(value.tensors)

    def _require_unpinned(self) -> None:
        if len(self.bucket.dimensions.replaced) != self._replaced:
            raise _Pinned

    def _pad(self, node: Node) -> Value | Sequence[Value]:
        if not (node.bodies or has_dims(node)):
            types = [value.type for value in node.outputs]
            return self.node(node.op, [self[x] for x in node.inputs], node.attrs, types).outputs
        if node.op in RULES and (results := RULES[node.op](self, node)) is not None:
            return results
        shapes = [value.shape for value in node.inputs]
        axes = axes_of(node.op, node.attrs, shapes)
        sizes = label_sizes(axes, shapes)
        unmaskable = [sizes[label] for label, identity in axes.coupled.items() if identity is None]
        for size in dims.dims_in([*unmaskable, *node.attrs.values()]):
            int(size)
        self._require_unpinned()
        if factors := self._common_factors(node):
            operands = [self._merged[x][0] if x in self._merged else self[x] for x in node.inputs]
            results = as_tuple(self.again(node, *operands))
            for value, x, labels in zip(node.outputs, results, axes.results, strict=True):
                self.leave_merged(
                    value, x, {i: factors[k] for i, k in enumerate(labels) if k in factors}
                )
            return results
        return self.again(node, *self.operands(node))

    def _common_factors(self, node: Node) -> dict[Hashable, Shape]:
        """By label, the merged axes that the op can pass through as they are, if all can."""
        if self._merged.keys().isdisjoint(node.inputs):
            return {}
        shapes = [value.shape for value in node.inputs]
        axes, found = axes_of(node.op, node.attrs, shapes), dict[Hashable, Shape]()
        for value, labels in zip(node.inputs, labelled(shapes, axes.operands), strict=True):
            own = self._merged[value][1] if value in self._merged else {}
            for axis, (size, label) in enumerate(zip(value.shape, labels, strict=True)):
                factors = own.get(axis, (size,))
                if is_open(size) and (
                    label in axes.coupled or not same(found.setdefault(label, factors), factors)
                ):
                    return {}
        return {label: factors for label, factors in found.items() if len(factors) > 1}

    def operands(self, node: Node, masked: bool = True) -> list[Value]:
        """The padded operands, with one capacity for each label and the op's identity as mask."""
        shapes = [value.shape for value in node.inputs]
        axes = axes_of(node.op, node.attrs, shapes)
        sizes, operands = label_sizes(axes, shapes), []
        for value, labels in zip(node.inputs, labelled(shapes, axes.operands), strict=True):
            shape = [
                sizes[k] if is_open(n) else n for n, k in zip(value.shape, labels, strict=True)
            ]
            x = self.fit(self[value], shape)
            for axis, label in enumerate(labels):
                if masked and (identity := axes.coupled.get(label)):
                    x = self.masked(x, {axis: sizes[label]}, identity(x.dtype))
            operands.append(x)
        return operands

    def again(self, node: Node, *operands: Operand | None, **changes: Any) -> Any:
        """The node's op on other operands, with capacities for the sizes in its attributes."""
        attrs = {name: dims.map_sizes(self.capacity, value) for name, value in node.attrs.items()}
        return self.emit(node.op, *operands, **attrs | changes)

    def masked(self, x: Value, sizes: Mapping[int, int], fill: Operand) -> Value:
        """`x` with `fill` beyond the true size of each of these axes."""
        if x in self.zeroed and not isinstance(fill, Value) and fill == 0:
            return x
        for axis, size in sizes.items():
            if is_open(size):
                x = x if x.shape[axis] == 1 else self.fit_axis(x, axis, size)
                x = self.where(self.is_true(size, x.rank - axis - 1), x, fill)
        return x

    def is_true(self, size: int, trailing: int = 0) -> Value:
        """Which positions of an axis are within its size. It has `trailing` axes of one."""

        def make() -> Value:
            within = self.shared.less(self.positions(size), self.size(size))
            return self.shared.reshape(within, shape=(self.capacity(size), *(1,) * trailing))

        return self._once(("is_true", dims.open_polynomial(size), trailing), make)

    def positions(self, size: int) -> Value:
        capacity = self.capacity(size)
        return self._once(
            ("positions", capacity), lambda: self.shared.iota(size=capacity, dtype=np.int32)
        )

    def size(self, size: int, dtype: Any = np.int32) -> Value:
        """The true size, as a scalar."""
        if (polynomial := dims.open_polynomial(size)) is None:
            return self.shared.literal(dims.value_of(size), dtype)

        def make() -> Value:
            i = self.bucket.scalars.setdefault(polynomial, len(self.bucket.scalars))
            item = self.shared.slice(self.sizes_input, ranges=[(i, i + 1, 1)])
            return self.shared.cast(self.shared.reshape(item, shape=()), to=dtype)

        return self._once(("size", polynomial, np.dtype(dtype)), make)

    def _once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def fit(self, x: Value, shape: Iterable[int]) -> Value:
        """`x` cut or lengthened to the capacities of a shape. Equal sizes can differ in those."""
        capacities = self.bucket.shape(shape)
        if any(have > want for have, want in zip(x.shape, capacities, strict=True)):
            x = self.slice(x, ranges=[(0, size, 1) for size in map(min, x.shape, capacities)])
        if x.shape != capacities:
            pads = [(0, want - have) for have, want in zip(x.shape, capacities, strict=True)]
            x = self.pad(x, pads=pads, mode="constant")
        return x

    def fit_axis(self, x: Value, axis: int, size: int) -> Value:
        return self.fit(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
