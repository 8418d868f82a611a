"""The importer's knowledge of values that shapes and constants alone decide.

Nothing is evaluated until a converter asks, so the importer folds only shape arithmetic and
leaves the rest to the rewrites.
"""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.reading.tensors import LARGEST_LITERAL
from jaxgraph.ir.constants import Constant, Literal, weight_name
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.folding import evaluate, recipes_for
from jaxgraph.ops.registry import OPS


class KnownValues:
    def __init__(self) -> None:
        self._constants: dict[Value, Constant] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self._constants

    def unused(self) -> list[Node]:
        return [value.producer for value in self._constants if value.producer and not value.uses]

    def learn_constant(self, value: Value, constant: Constant) -> None:
        self._constants[value] = constant

    def learn(self, node: Node) -> None:
        if node.is_constant:
            self.learn_constant(node.output, node.attrs["value"])
        elif (
            not node.bodies
            and not OPS[node.op].random
            and all(map(self._constants.__contains__, node.inputs))
        ):
            operands = [self._constants[value] for value in node.inputs]
            self._constants.update(zip(node.outputs, recipes_for(node, operands), strict=True))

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
