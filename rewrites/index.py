"""Which patterns are worth trying at a node, judged by its op and those of its operands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from jaxgraph.ir.graph import Node
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.pattern import After, AnyNode, AnyOf, Const, Op, Pattern, Scalar
from jaxgraph.rewrites.rules import Rule

_Sources = Sequence[str | None]  # for each operand, its producer's op, or None for an input
_CONSTANTS = {"literal", "weight"}


class Index:
    def __init__(self, pairs: Iterable[tuple[Rule, Op]]) -> None:
        self._pairs = list(pairs)
        self._found: dict[tuple[Any, ...], list[tuple[Rule, Op]]] = {}

    def candidates(self, node: Node) -> list[tuple[Rule, Op]]:
        """In the order of the rules."""
        sources, shares_all = [], True
        for value in node.inputs:
            source = value.producer.op if value.producer else None
            sources.append(source)
            if len(value.uses) == 1 and source not in _CONSTANTS:
                shares_all = False
        key = (node.op, node.is_used, shares_all, *sources)
        found = self._found.get(key)
        if found is None:
            found = [pair for pair in self._pairs if _fits(pair[1], node, sources, shares_all)]
            self._found[key] = found
        return found


def _fits(pattern: Op, node: Node, sources: _Sources, shares_all: bool) -> bool:
    op = node.op
    if isinstance(pattern, AnyNode):
        return not (
            (pattern.unused and node.is_used)
            or (pattern.constants and not _CONSTANTS.issuperset(sources))
            or (pattern.shared and not shares_all)
        )
    if isinstance(pattern, After) and pattern.source not in sources:
        return False
    if pattern.ops is not None and op not in pattern.ops:
        return False
    if len(pattern.operands) != len(sources) or not sources:
        return not pattern.operands
    orders = (sources, sources[::-1]) if OPS[op].commutative else (sources,)
    return any(all(map(_may_match, pattern.operands, order)) for order in orders)


def _may_match(pattern: Pattern | str, source: str | None) -> bool:
    if isinstance(pattern, Op):
        return source is not None and (pattern.ops is None or source in pattern.ops)
    if isinstance(pattern, AnyOf):
        return any(_may_match(option, source) for option in pattern.options)
    return source in _CONSTANTS or not isinstance(pattern, Const | Scalar)
