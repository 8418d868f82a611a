"""Which patterns are worth trying at a node, judged by its op and those of its operands."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgraph.ir.graph import Node
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.pattern import AnyOf, Const, Op, Pattern, Scalar
from jaxgraph.rewrites.rules import Rule

_Sources = Sequence[str | None]  # for each operand, its producer's op, or None for an input


class Index:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._pairs = [(rule, pattern) for rule in rules for pattern in rule.patterns]
        self._found: dict[tuple[str | None, ...], list[tuple[Rule, Op]]] = {}

    def candidates(self, node: Node) -> list[tuple[Rule, Op]]:
        """In the order of the rules."""
        sources = [value.producer.op if value.producer else None for value in node.inputs]
        key = (node.op, *sources)
        if key not in self._found:
            self._found[key] = [pair for pair in self._pairs if _fits(pair[1], node.op, sources)]
        return self._found[key]


def _fits(pattern: Op, op: str, sources: _Sources) -> bool:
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
    return source in ("literal", "weight") or not isinstance(pattern, Const | Scalar)
