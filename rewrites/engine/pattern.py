"""Patterns over values. A string matches anything, and names it; a repeated name must agree."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.registry import OPS


class Match(NamedTuple):
    bindings: dict[str, Any]
    nodes: tuple[Node, ...]


class Pattern:
    def match(self, value: Value, match: Match) -> list[Match]:
        """Every way in which `value` extends `match`."""
        raise NotImplementedError


def _bind(name: str | None, item: Value, match: Match) -> list[Match]:
    if name is None or match.bindings.get(name) is item:
        return [match]
    return [] if name in match.bindings else [Match({**match.bindings, name: item}, match.nodes)]


def _match(pattern: Pattern | str, value: Value, match: Match) -> list[Match]:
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
        self._names = [(i, each) for i, each in enumerate(operands) if isinstance(each, str)]
        self._inner = [(i, each) for i, each in enumerate(operands) if not isinstance(each, str)]
        for each in self.ops or ():
            if each not in OPS:
                raise Error(f"there is no op {each!r}.{did_you_mean(each, OPS)}")

    def match(self, value: Value, match: Match) -> list[Match]:
        return [] if value.producer is None else self.match_node(value.producer, match)

    def match_node(self, node: Node, match: Match) -> list[Match]:
        if self.ops is not None and node.op not in self.ops:
            return []
        if self.operands and len(self.operands) != len(node.inputs):
            return []
        found = self._match_operands(node, node.inputs, match)
        if self.operands and OPS[node.op].commutative:
            return found + self._match_operands(node, node.inputs[::-1], match)
        return found

    def _match_operands(self, node: Node, values: list[Value], match: Match) -> list[Match]:
        bindings = match.bindings.copy()
        if self.name is not None and bindings.setdefault(self.name, node) is not node:
            return []
        for position, name in self._names:
            if bindings.setdefault(name, values[position]) is not values[position]:
                return []
        matches = [Match(bindings, (*match.nodes, node))]
        for position, pattern in self._inner:
            matches = [more for each in matches for more in pattern.match(values[position], each)]
        return matches


class After(Op):
    """A pattern's root: one of `ops`, with any operand that comes from the op `source`."""

    def __init__(self, source: str, ops: Sequence[str]) -> None:
        super().__init__(ops)
        self.source = source


class AnyNode(Op):
    """For a rule that looks no further than the node's own edges, and so needs only one sweep.

    It can be held to the nodes that are `unused`, to those whose operands are `constants`, or to
    those whose other operands are all `shared` with further users.
    """

    def __init__(
        self, *, unused: bool = False, constants: bool = False, shared: bool = False
    ) -> None:
        super().__init__(None)
        self.unused, self.constants, self.shared = unused, constants, shared


@dataclass(frozen=True)
class Const(Pattern):
    """A literal or a weight."""

    name: str | None = None

    def match(self, value: Value, match: Match) -> list[Match]:
        return [] if value.constant is None else _bind(self.name, value, match)


@dataclass(frozen=True)
class Scalar(Pattern):
    """A literal whose elements are all `number`, as nearly as their type can hold it."""

    number: float

    def match(self, value: Value, match: Match) -> list[Match]:
        if (literal := value.literal) is None or literal.dtype.kind == "c":
            return []
        # Exporters round an irrational number either way, but they write 0.5 and 1 exactly.
        is_rounded = value.type.is_float and not (self.number * 2.0).is_integer()
        slack = float(jnp.finfo(value.dtype).eps) * abs(self.number) if is_rounded else 0
        return [match] if (abs(literal.astype(float) - self.number) <= slack).all() else []


class AnyOf(Pattern):
    def __init__(self, *options: Pattern | str) -> None:
        self.options = options

    def match(self, value: Value, match: Match) -> list[Match]:
        return [found for option in self.options for found in _match(option, value, match)]


_MOST_SYMBOLS = 64
_USES_SEARCHED = 32


def is_crowded(node: Node) -> bool:
    """A replacement carries the symbols of all that it replaces, and the ledger lists them.

    A rule that fired along a whole chain on its own result, or at every user of one shared node,
    would copy n symbols n times. To keep rewriting linear, it leaves a crowded node alone.
    """
    return len(node.symbols) > _MOST_SYMBOLS


class Uncrowded(Op):
    """A pattern's root, which matches only if none of the matched ops is crowded."""

    def match_node(self, node: Node, match: Match) -> list[Match]:
        matches = super().match_node(node, match)
        return [found for found in matches if not any(map(is_crowded, found.nodes))]


def newest_users(value: Value) -> Iterator[Node]:
    """Where to look for a user that a rule has just made, without reading them all each time."""
    return (user for user, _ in itertools.islice(reversed(value.uses), _USES_SEARCHED))
