"""Applies rules until none fires, in an order that is the same in every process."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.ledger import Decline
from jaxgraph.ir.verify import InvalidGraphError
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Match, Op
from jaxgraph.rewrites.rules import Declined, Rule

_APPLICATIONS_PER_NODE = 50


def run_pass(graph: Graph, rules: Sequence[Rule], stop_after: int | None = None) -> None:
    """Earlier rules go first. `stop_after` is the number in the ledger of the last application."""
    _Pass(graph, rules, stop_after).run()


class _Pass:
    def __init__(self, graph: Graph, rules: Sequence[Rule], stop_after: int | None) -> None:
        self._graph, self._rules = graph, rules
        self._stop_after = math.inf if stop_after is None else stop_after
        self._applications = graph.ledger.applications
        self._memos: dict[Rule, dict[Any, Any]] = collections.defaultdict(dict)
        self._declines: dict[tuple[Node, Rule], str] = {}
        self._candidates = functools.cache(self._rooted_at)

    def run(self) -> None:
        nodes = list(self._graph.walk())
        cap = len(self._applications) + _APPLICATIONS_PER_NODE * (len(nodes) + 10)
        # An edit requeues its neighbours. A pattern can be deeper than that, hence the sweeps.
        while self._sweep(nodes, cap):
            nodes = list(self._graph.walk())
        for (node, rule), reason in self._declines.items():
            if node.is_live:
                self._graph.ledger.declines[Decline(rule.name, tuple(node.symbols), reason)] = None

    def _sweep(self, nodes: list[Node], cap: int) -> bool:
        start = len(self._applications)
        worklist = dict.fromkeys(reversed(nodes))  # a stack that holds each node once
        while worklist and len(self._applications) < self._stop_after:
            node, _ = worklist.popitem()
            if node.is_live:
                worklist.update(dict.fromkeys(reversed(self._visit(node))))
            if len(self._applications) > cap:
                names = dict.fromkeys(each.rule for each in self._applications[-20:])
                raise Error(f"the rules do not converge: {', '.join(names)} keep firing")
        return len(self._applications) > start

    def _rooted_at(self, op: str) -> list[tuple[Rule, Op]]:
        pairs = [(rule, pattern) for rule in self._rules for pattern in rule.patterns]
        return [(rule, pattern) for rule, pattern in pairs if not pattern.ops or op in pattern.ops]

    def _visit(self, node: Node) -> list[Node]:
        for rule, pattern in self._candidates(node.op):
            for match in pattern.match_node(node, Match({"root": node}, ())):
                try:
                    if (touched := self._apply(rule, node, match)) is not None:
                        return touched
                except InvalidGraphError as error:
                    raise InvalidGraphError(f"the rule {rule.name} at {node!r}: {error}") from error
        return []

    def _apply(self, rule: Rule, root: Node, match: Match) -> list[Node] | None:
        builder = Builder(root.graph)
        available = {**match.bindings, "memo": self._memos[rule]}
        arguments = {name: available[name] for name in rule.parameters if name in available}
        outcome = rule.function(builder, **arguments)
        if outcome is None or isinstance(outcome, Declined):
            builder.abandon()
            if outcome is not None:
                self._declines[root, rule] = outcome.reason
            return None
        return replace(builder, _replacements(root, outcome), rule=rule.name, matched=match.nodes)


def _replacements(
    root: Node, outcome: Value | Sequence[Value] | Mapping[Value, Value]
) -> Mapping[Value, Value]:
    if isinstance(outcome, Mapping):
        return outcome
    values = outcome if isinstance(outcome, Sequence) else [outcome]
    if len(values) != len(root.outputs):
        raise InvalidGraphError(f"it returned {len(values)} values for {len(root.outputs)} results")
    return dict(zip(root.outputs, values, strict=True))
