"""The importer's knowledge of values that shapes and constants alone decide.

Nothing is evaluated until a converter asks, so the importer folds only shape arithmetic and
leaves the rest to the rewrites. A value that also depends on an open size is *sized*: it is no
constant, but no stage has to wait for it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from jaxgraph.converters.importing import shape_arithmetic
from jaxgraph.converters.reading.tensors import LARGEST_LITERAL
from jaxgraph.ir import dims
from jaxgraph.ir.constants import Constant, Literal, Recipe, weight_name
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.types import TensorType
from jaxgraph.ops.folding import evaluate, recipes_for
from jaxgraph.ops.open_shapes import has_dims
from jaxgraph.ops.registry import OPS

_DEEPEST_SPAN = 12  # ops


class KnownValues:
    def __init__(self) -> None:
        self._constants: dict[Value, Constant] = {}
        self._sized: dict[Value, np.ndarray | None] = {}  # with its elements, where those are known

    def __contains__(self, value: Value) -> bool:
        return value in self._constants

    def unused(self) -> list[Node]:
        values = (*self._constants, *self._sized)
        return [value.producer for value in values if value.producer and not value.uses]

    def learn_constant(self, value: Value, constant: Constant) -> None:
        self._constants[value] = constant

    def learn(self, node: Node) -> None:
        if node.is_constant:
            self.learn_constant(node.output, node.attrs["value"])
        elif node.bodies or OPS[node.op].random:
            return
        elif node.graph._dimensions and (
            has_dims(node) or not self._sized.keys().isdisjoint(node.inputs)
        ):
            if all(value in self._constants or value in self._sized for value in node.inputs):
                self._sized.update(itertools.zip_longest(node.outputs, self._evaluate(node) or ()))
        elif all(map(self._constants.__contains__, node.inputs)):
            operands = [self._constants[value] for value in node.inputs]
            self._constants.update(zip(node.outputs, recipes_for(node, operands), strict=True))

    def _evaluate(self, node: Node) -> list[np.ndarray] | None:
        if node.op == "sizes":
            return [np.array(node.attrs["values"], object).reshape(node.attrs["shape"])]
        if has_dims(node) or any(v.type.size > shape_arithmetic.LARGEST for v in node.inputs):
            return None
        operands = [self._sized[v] if v in self._sized else self.content(v) for v in node.inputs]
        known = [each for each in operands if each is not None]
        return shape_arithmetic.evaluate(node, known) if len(known) == len(operands) else None

    def sizes(self, value: Value) -> np.ndarray | None:
        """The elements of a sized value, if each is a number or a `Dim`."""
        elements = self._sized.get(value)
        if elements is None or any(isinstance(x, shape_arithmetic.Formula) for x in elements.flat):
            return None
        return elements

    def span(self, value: Value, depth: int = _DEEPEST_SPAN) -> tuple[int, int] | None:
        """Bounds on a sized value that counts: for positions, `past` and `past + new - 1`."""
        node, elements = value.producer, self.sizes(value)
        if node is None or not depth or value.dtype != np.int64:
            return None
        if value in self._constants and (content := self.content(value)) is not None:
            return (int(content.min()), int(content.max())) if content.size else None
        if elements is not None and elements.size == 1:
            return elements.item(), elements.item()
        if node.op == "iota":
            return 0, node.attrs["size"] - 1
        if node.op not in ("reshape", "broadcast", "transpose", "cast", "add", "mul"):
            return None
        spans = [found for each in node.inputs if (found := self.span(each, depth - 1))]
        if len(spans) < len(node.inputs) or any(low < 0 for low, _ in spans):
            return None
        combine = math.prod if node.op == "mul" else sum
        return combine(low for low, _ in spans), combine(high for _, high in spans)

    def is_sized(self, value: Value) -> bool:
        return value in self._sized

    def for_sizes(self, value: Value) -> Callable[[dims.SizeOf], Constant] | None:
        """What makes a constant of a sized value, given the open sizes. NumPy can evaluate that."""
        nodes, stack, constants = dict[Node, None](), [value], dict[Value, Constant]()
        while stack:
            each = stack[-1]
            if each in self._constants:
                constants[stack.pop()] = self._constants[each]
            elif each not in self._sized or each.producer is None or not OPS[each.producer.op].fold:
                return None
            elif missing := [
                x for x in each.producer.inputs if x not in constants and x.producer not in nodes
            ]:
                stack += missing
            else:
                nodes[stack.pop().producer] = None  # type: ignore[index]
        # The rules will edit the nodes.
        steps = [(node.op, node.attrs, tuple(node.inputs), node.outputs) for node in nodes]

        def constant(size_of: dims.SizeOf) -> Constant:
            made = dict(constants)
            for op, attrs, inputs, outputs in steps:
                attrs = {name: dims.map_sizes(size_of, each) for name, each in attrs.items()}
                for index, output in enumerate(outputs):
                    type = TensorType(output.dtype, map(size_of, output.shape))
                    made[output] = Recipe(op, attrs, [made[x] for x in inputs], type, index)
            return made[value]

        return constant

    def content(self, value: Value) -> np.ndarray | None:
        if value not in self._constants:
            return None
        array = evaluate(self._constants[value])
        if not weight_name(self._constants[value]) and array.size <= LARGEST_LITERAL:
            self._constants[value] = Literal(array)
        return array

    def portable(self, value: Value) -> Constant | None:
        """The value as a constant that a body or a later stage can have for itself."""
        if value.constant is not None:
            return value.constant
        if value not in self._constants or value.type.size > LARGEST_LITERAL:
            return None
        self.content(value)
        return self._constants[value]
