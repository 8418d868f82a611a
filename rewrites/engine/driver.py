"""Applies rules until none fires, in an order that is the same in every process."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.ledger import Decline
from jaxgraph.ir.verify import InvalidGraphError
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.engine.pattern import (
    After,
    AnyNode,
    AnyOf,
    Const,
    Match,
    Op,
    Pattern,
    Scalar,
)
from jaxgraph.rewrites.engine.rules import Declined, Rule, RuleContext
from jaxgraph.util.collector import collector_paused

_APPLICATIONS_PER_NODE = 50
_NOTHING = Match({}, ())


@collector_paused()
def apply(
    graph: Graph,
    passes: Iterable[Sequence[Rule]],
    context: RuleContext,
    stop_after: int | None = None,
) -> None:
    """Earlier rules go first. `stop_after` is the number in the ledger of the last application."""
    nodes = _worth_a_visit(list(graph.walk()))
    for rules in passes:
        nodes = _Pass(graph, rules, context, stop_after).run(nodes)


class _Pass:
    def __init__(
        self, graph: Graph, rules: Sequence[Rule], context: RuleContext, stop_after: int | None
    ) -> None:
        self._graph, self._context = graph, context
        pairs = [(rule, pattern) for rule in rules for pattern in rule.patterns]
        self._index = Index(pairs)
        self._deep_patterns = Index(pair for pair in pairs if not isinstance(pair[1], AnyNode))
        self._stop_after = math.inf if stop_after is None else stop_after
        self._applications = graph.ledger.applications
        self._memos: dict[Rule, dict[Any, Any]] = collections.defaultdict(dict)
        self._declines: dict[tuple[Node, Rule], str] = {}
        self._builder = Builder(graph)

    def run(self, nodes: list[Node]) -> list[Node]:
        """Takes and returns the nodes to visit, so that an unchanged graph is ordered only once."""
        start = len(self._applications)
        cap = start + _APPLICATIONS_PER_NODE * (len(nodes) + 10)
        self._sweep(nodes, self._index, cap)
        # An edit requeues its neighbours. A pattern can be deeper than that, hence more sweeps.
        while len(self._applications) > start:
            start = len(self._applications)
            nodes = _worth_a_visit(list(self._graph.walk()))
            self._sweep(nodes, self._deep_patterns, cap)
        for (node, rule), reason in self._declines.items():
            if node.is_live:
                self._graph.ledger.declines[Decline(rule.name, tuple(node.symbols), reason)] = None
        return nodes

    def _sweep(self, nodes: list[Node], index: Index, cap: int) -> None:
        # A stack that holds each node once, with the index of the rules to try there.
        worklist = dict.fromkeys(nodes, index)
        while worklist and len(self._applications) < self._stop_after:
            node, index = worklist.popitem()
            if not (node.is_live and (candidates := index.candidates(node))):
                continue
            if (touched := self._visit(node, candidates)) is None:
                continue
            worklist.update(dict.fromkeys(_worth_a_visit(touched), self._index))
            if len(self._applications) > cap:
                names = dict.fromkeys(each.rule for each in self._applications[-20:])
                raise Error(f"the rules do not converge: {', '.join(names)} keep firing")

    def _visit(self, node: Node, candidates: list[tuple[Rule, Op]]) -> list[Node] | None:
        if self._builder.graph is not node.graph:
            self._builder = Builder(node.graph)
        for rule, pattern in candidates:
            # The index has checked the op, which is all that a bare pattern asks for.
            is_bare = not pattern.operands and pattern.name is None
            for match in (_NOTHING,) if is_bare else pattern.match_node(node, _NOTHING):
                builder = self._builder
                try:
                    touched = self._apply(builder, rule, node, match)
                except InvalidGraphError as error:
                    raise InvalidGraphError(f"the rule {rule.name} at {node!r}: {error}") from error
                if builder.fresh or builder.discarded or builder.symbols:
                    if touched is None:
                        builder.abandon()
                    self._builder = Builder(node.graph)
                if touched is not None:
                    return touched
        return None

    def _apply(self, builder: Builder, rule: Rule, root: Node, match: Match) -> list[Node] | None:
        arguments: dict[str, Any] = {}
        for name in rule.parameters:
            if name == "root":
                arguments[name] = root
            elif name == "memo":
                arguments[name] = self._memos[rule]
            elif name in match.bindings:
                arguments[name] = match.bindings[name]
            elif name == "context" and rule.takes_context:
                arguments[name] = self._context
        outcome = rule.function(builder, **arguments)
        if outcome is None:
            return None
        if isinstance(outcome, Declined):
            self._declines[root, rule] = outcome.reason
            return None
        return replace(
            builder, _replacements(root, outcome), rule=rule.name, matched=match.nodes or (root,)
        )


def _worth_a_visit(nodes: list[Node]) -> list[Node]:
    """Last first. No rule has work at a constant that is in use."""
    return [node for node in reversed(nodes) if not (node.is_constant and node.outputs[0].uses)]


def _replacements(
    root: Node, outcome: Value | Sequence[Value] | Mapping[Value, Value]
) -> Mapping[Value, Value]:
    if type(outcome) is Value and len(root.outputs) == 1:
        return {root.outputs[0]: outcome}
    if isinstance(outcome, Mapping):
        return outcome
    values = outcome if isinstance(outcome, Sequence) else [outcome]
    if len(values) != len(root.outputs):
        raise InvalidGraphError(f"it returned {len(values)} values for {len(root.outputs)} results")
    return dict(zip(root.outputs, values, strict=True))


_Sources = Sequence[str | None]  # for each operand, its producer's op, or None for an input
_CONSTANTS = {"literal", "weight"}


class Index:
    """Which patterns are worth trying at a node, judged by its op and those of its operands."""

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
