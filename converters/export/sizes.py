"""Writes the sizes that a translated graph still needs as ONNX shape arithmetic, each part once.

A size is read from a tensor that has it, a graph input if possible. Only one that no tensor has is
computed.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from jaxgraph.converters.export.registry import Emitter, Target, kept
from jaxgraph.ir import polynomials
from jaxgraph.ir.dims import is_open, open_polynomial, same, variables_in
from jaxgraph.ir.edit import replace, sweep
from jaxgraph.ir.facts import Facts
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.polynomials import Polynomial
from jaxgraph.ir.types import TensorType

_SCALAR, _VECTOR = TensorType(np.int64, ()), TensorType(np.int64, [1])


def write_sizes(graph: Graph, target: Target, own_outputs: int) -> None:
    """The graph's further outputs, which kept the tensors with unknown sizes alive, are dropped."""
    facts, anchors = graph._dimensions, graph.outputs[own_outputs:]
    assert isinstance(facts, Facts)
    born = {
        index: value
        for value in reversed([*graph.inputs, *anchors])
        for size in value.shape
        if (index := polynomials.lone_atom(open_polynomial(size) or ())) is not None
    }
    graph.outputs = graph.outputs[:own_outputs]
    writer = _SizeWriter(facts)
    writer.note(graph.inputs)
    with facts.structurally():
        for node in list(_in_order(graph, born)):
            if node.op == "sizes":
                writer.e = e = Emitter(node, target)
                replace(e, {node.output: writer.write(node)}, rule="export")
            else:
                writer.note(node.outputs)
    sweep(list(graph), "dead", "export")


def _in_order(graph: Graph, born: dict[int, Value]) -> Iterator[Node]:
    """Sizes come as late as they can, and after the tensors that their variables come from."""

    def needs(node: Node) -> list[Node]:
        variables = (i for size in node.attrs.get("values", ()) for i in sorted(variables_in(size)))
        values = [*node.inputs, *(born[index] for index in variables if index in born)]
        nodes = [value.producer for value in values if value.producer]
        return sorted(nodes, key=lambda each: each.op == "sizes")[::-1]

    entered, placed = set[Node](), set[Node]()
    stack = needs(graph._return)
    while stack:
        if (node := stack[-1]) not in entered:
            entered.add(node)
            stack += [each for each in needs(node) if each not in entered]
        elif stack.pop() not in placed:
            placed.add(node)
            yield node


def _cuts_table(node: Node) -> bool:
    """Runtimes know a position embedding by Slice(table, Unsqueeze(Gather(Shape(ids))))."""
    return bool(node.outputs and kept(node.outputs[0], "Slice") and node.inputs[0].constant)


def _once(method: Callable[..., Value]) -> Callable[..., Value]:
    def cached(self: _SizeWriter, *key: Hashable) -> Value:
        if (value := self.made.get((method, *key))) is None or not (
            value.producer and value.producer.is_live
        ):
            self.made[method, *key] = value = method(self, *key)
        return value

    return cached


class _SizeWriter:
    e: Emitter

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._sources = collections.defaultdict[Polynomial, list[tuple[Value, int]]](list)
        self._totals: dict[
            Polynomial, Value
        ] = {}  # the graph's inputs, by their number of elements
        self._chosen: dict[Polynomial, tuple[Value, int]] = {}
        self.made: dict[Hashable, Value] = {}

    def note(self, values: Sequence[Value]) -> None:
        for value in values:
            if value.producer is None and (total := open_polynomial(value.type.size)):
                self._totals.setdefault(total, value)
            for axis, size in enumerate(value.shape):
                if polynomial := open_polynomial(size):
                    self._sources[polynomial].append((value, axis))

    def write(self, sizes: Node) -> Value:
        values, result = sizes.attrs["values"], sizes.output
        if result.type == _VECTOR and any(map(_cuts_table, result.users)):
            return self.e.onnx("Unsqueeze", self._element(values[0], _SCALAR), [0])
        return self.tensor(values, result.shape, result.dtype)

    @_once
    def tensor(self, values: tuple[int, ...], shape: tuple[int, ...], dtype: np.dtype) -> Value:
        e = self.e
        if not any(map(is_open, values)):
            return e.literal(np.array(list(map(int, values)), dtype).reshape(shape))
        if dtype != np.int64:
            wide, to = (
                self.tensor(values, shape, np.dtype(np.int64)),
                np_dtype_to_tensor_dtype(dtype),
            )
            return e.onnx("Cast", wide, to=to, result=TensorType(dtype, shape))
        if len(shape) > 1:
            flat = self.tensor(values, (len(values),), dtype)
            return e.onnx("Reshape", flat, shape, result=TensorType(dtype, shape))
        return self._vector(values) if shape else self._element(values[0], _SCALAR)

    def _vector(self, sizes: tuple[int, ...]) -> Value:
        if whole := self._read(sizes):
            return whole
        parts = []
        for is_run_open, group in itertools.groupby(sizes, is_open):
            run = tuple(group)
            if not is_run_open:
                parts.append(self.e.literal(run, np.int64))
            elif part := self._read(run):
                parts.append(part)
            else:
                parts += [self._element(size, _VECTOR) for size in run]
        if len(parts) == 1:
            return parts[0]
        return self.e.onnx("Concat", *parts, axis=0, result=TensorType(np.int64, [len(sizes)]))

    def _read(self, sizes: tuple[int, ...]) -> Value | None:
        """As a piece of one tensor's shape."""
        for position, size in enumerate(sizes):
            if is_open(size) and (source := self._source(size)):
                x, start = source[0], source[1] - position
                if start >= 0 and same(x.shape[start : start + len(sizes)], sizes):
                    return self._piece(x, start, start + len(sizes))
        return None

    def _source(self, size: Any) -> tuple[Value, int] | None:
        """One more user of a tensor that has only one could keep a runtime from fusing the two."""
        if size.polynomial not in self._chosen and (found := self._sources.get(size.polynomial)):
            shared = (x for x in found if x[0].producer is None or len(x[0].uses) > 1)
            self._chosen[size.polynomial] = next(shared, found[-1])
        return self._chosen.get(size.polynomial)

    @_once
    def _piece(self, x: Value, start: int, stop: int) -> Value:
        result = TensorType(np.int64, [stop - start])
        if stop - start == x.rank:
            return self.e.onnx("Shape", x, result=result)
        if self.e.opset >= 15:
            return self.e.onnx("Shape", x, start=start, end=stop, result=result)
        return self.e.onnx("Gather", self._piece(x, 0, x.rank), range(start, stop), result=result)

    @_once
    def _element(self, size: Any, type: TensorType) -> Value:
        e, facts = self.e, self._facts
        if not is_open(size):
            return e.literal(np.full(type.shape, int(size), np.int64))
        if source := self._source(size):
            x, axis = source
            if type is _VECTOR:
                return self._piece(x, axis, axis + 1)
            return e.onnx(
                "Gather", self._piece(x, 0, x.rank), e.literal(axis, np.int64), result=type
            )

        if type is _SCALAR and (whole := self._totals.get(size.polynomial)):
            return e.onnx("Size", whole, result=type)

        def apply(op_type: str, *operands: Any) -> Value:
            values = (x if isinstance(x, Value) else self._element(x, type) for x in operands)
            is_test = op_type in ("Equal", "Less")
            return e.onnx(
                op_type, *values, result=TensorType(bool, type.shape) if is_test else type
            )

        for known in self._sources if len(size.polynomial) > 1 else ():
            if quotient := polynomials.divide(size.polynomial, known):
                return apply("Mul", facts.size(known), facts.size(quotient))
        # The last term that is taken away, else the last one.
        atoms, factor = term = min(size.polynomial[::-1], key=lambda each: each[1] > 0)
        others = [each for each in size.polynomial if each != term]
        last = facts.size(((atoms, abs(factor)),))
        if others:
            return apply("Add" if factor > 0 else "Sub", facts.size(tuple(others)), last)
        if factor != 1:
            return apply("Mul", facts.size(((atoms, 1),)), factor)
        if len(atoms) > 1:
            return apply("Mul", facts.size(((atoms[:-1], 1),)), facts.size(((atoms[-1:], 1),)))
        atom = facts.atom(atoms[0])
        assert atom is not None, "a variable has a source"
        operands = [self._element(facts.size(each), type) for each in atom.operands]
        if atom.function is operator.floordiv:
            return apply("Div", *operands)
        if atom.function is min:
            return functools.reduce(
                lambda a, b: apply("Where", apply("Less", a, b), a, b), operands
            )
        return functools.reduce(lambda a, b: apply("Where", apply("Equal", a, 1), b, a), operands)
