"""Applies rules until none fires, in an order that is the same in every process."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxgraph.errors import Error
from jaxgraph.ir.collector import collector_paused
from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.ledger import Decline
from jaxgraph.ir.verify import InvalidGraphError
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.index import Index
from jaxgraph.rewrites.pattern import Match, Op
from jaxgraph.rewrites.rules import Declined, Rule

_APPLICATIONS_PER_NODE = 50


def run_pass(graph: Graph, rules: Sequence[Rule], stop_after: int | None = None) -> None:
    """Earlier rules go first. `stop_after` is the number in the ledger of the last application."""
    with collector_paused():
        _Pass(graph, rules, stop_after).run()


class _Pass:
    def __init__(self, graph: Graph, rules: Sequence[Rule], stop_after: int | None) -> None:
        self._graph, self._index = graph, Index(rules)
        self._stop_after = math.inf if stop_after is None else stop_after
        self._applications = graph.ledger.applications
        self._memos: dict[Rule, dict[Any, Any]] = collections.defaultdict(dict)
        self._declines: dict[tuple[Node, Rule], str] = {}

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
            if node.is_live and (touched := self._visit(node)):
                worklist.update(dict.fromkeys(reversed(touched)))
            if len(self._applications) > cap:
                names = dict.fromkeys(each.rule for each in self._applications[-20:])
                raise Error(f"the rules do not converge: {', '.join(names)} keep firing")
        return len(self._applications) > start

    def _visit(self, node: Node) -> list[Node]:
        if node.is_constant and node.outputs[0].uses:  # no rule has work at a constant in use
            return []
        if not (candidates := self._index.candidates(node)):
            return []
        builder, start = Builder(node.graph), Match({"root": node}, ())
        bare = (Match(start.bindings, (node,)),)
        for rule, pattern in candidates:
            # Most visits try only rules for any op, and those need no matching.
            is_bare = type(pattern) is Op and not pattern.operands and pattern.name is None
            for match in bare if is_bare else pattern.match_node(node, start):
                try:
                    if (touched := self._apply(builder, rule, node, match)) is not None:
                        return touched
                except InvalidGraphError as error:
                    raise InvalidGraphError(f"the rule {rule.name} at {node!r}: {error}") from error
                if builder.fresh or builder.discarded or builder.symbols:
                    builder.abandon()
                    builder = Builder(node.graph)
        return []

    def _apply(self, builder: Builder, rule: Rule, root: Node, match: Match) -> list[Node] | None:
        arguments = {}
        for name in rule.parameters:
            if name == "memo":
                arguments[name] = self._memos[rule]
            elif name in match.bindings:
                arguments[name] = match.bindings[name]
        outcome = rule.function(builder, **arguments)
        if outcome is None:
            return None
        if isinstance(outcome, Declined):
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
