"""Patterns over values. A string matches anything, and names it; a repeated name must agree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.registry import OPS


class Match(NamedTuple):
    bindings: dict[str, Any]
    nodes: tuple[Node, ...]


class Pattern:
    def match(self, value: Value, match: Match) -> Iterator[Match]:
        """Every way in which `value` extends `match`."""
        raise NotImplementedError


def _bind(name: str | None, item: Value | Node, match: Match) -> Iterator[Match]:
    if name is None or match.bindings.get(name) is item:
        yield match
    elif name not in match.bindings:
        yield Match({**match.bindings, name: item}, match.nodes)


def _match(pattern: Pattern | str, value: Value, match: Match) -> Iterator[Match]:
    return _bind(pattern, value, match) if isinstance(pattern, str) else pattern.match(value, match)


class Op(Pattern):
    """A node with this op, one of these ops, or with None any op. `name` binds the node.

    Without operands it matches whatever the node's are. A commutative op matches either way round.
    """

    def __init__(
        self, op: str | Sequence[str] | None, *operands: Pattern | str, name: str | None = None
    ) -> None:
        self.ops = None if op is None else (op,) if isinstance(op, str) else tuple(op)
        self.operands, self.name = operands, name
        for each in self.ops or ():
            if each not in OPS:
                raise Error(f"there is no op {each!r}.{did_you_mean(each, OPS)}")

    def match(self, value: Value, match: Match) -> Iterator[Match]:
        return iter(()) if value.producer is None else self.match_node(value.producer, match)

    def match_node(self, node: Node, match: Match) -> Iterator[Match]:
        if self.ops is not None and node.op not in self.ops:
            return
        if self.operands and len(self.operands) != len(node.inputs):
            return
        for bound in _bind(self.name, node, Match(match.bindings, (*match.nodes, node))):
            yield from self._match_operands(node.inputs, 0, bound)
            if self.operands and OPS[node.op].commutative:
                yield from self._match_operands(node.inputs[::-1], 0, bound)

    def _match_operands(self, values: list[Value], index: int, match: Match) -> Iterator[Match]:
        if index == len(self.operands):
            yield match
        else:
            for extended in _match(self.operands[index], values[index], match):
                yield from self._match_operands(values, index + 1, extended)


class AnyNode(Op):
    """For a rule that looks no further than the node's own edges, and so needs only one sweep.

    It can be held to the nodes that are `unused`, or to those whose operands are `constants`.
    """

    def __init__(self, *, unused: bool = False, constants: bool = False) -> None:
        super().__init__(None)
        self.unused, self.constants = unused, constants


@dataclass(frozen=True)
class Const(Pattern):
    """A literal or a weight."""

    name: str | None = None

    def match(self, value: Value, match: Match) -> Iterator[Match]:
        if value.constant is not None:
            yield from _bind(self.name, value, match)


@dataclass(frozen=True)
class Scalar(Pattern):
    """A literal whose elements are all `number`, as nearly as their type can hold it."""

    number: float

    def match(self, value: Value, match: Match) -> Iterator[Match]:
        if (literal := value.literal) is None:
            return
        # Exporters round an irrational number either way, but they write 0.5 and 1 exactly.
        is_rounded = value.type.is_float and not (self.number * 2.0).is_integer()
        slack = float(jnp.finfo(value.dtype).eps) * abs(self.number) if is_rounded else 0
        if literal.dtype.kind != "c" and np.all(abs(literal.astype(float) - self.number) <= slack):
            yield match


class AnyOf(Pattern):
    def __init__(self, *options: Pattern | str) -> None:
        self.options = options

    def match(self, value: Value, match: Match) -> Iterator[Match]:
        for option in self.options:
            yield from _match(option, value, match)
