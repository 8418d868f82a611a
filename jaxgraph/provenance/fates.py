"""Decides each ONNX node's fate, from its kernels, its live IR nodes and the ledgers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ir.ledger import Departure, Origin
from jaxgraph.provenance.alignment.plan import Plan
from jaxgraph.provenance.records import FATES

Verdict = tuple[str, str]  # a fate, and the reason for it

_BY_XLA = {
    "view": "it only changes how its operand is read",
    "folded": "XLA evaluated it while compiling",
    "removed": "XLA dropped it as a no-op",
    "unknown": "XLA kept no trace of it",
}
_BY_LEDGER = {
    "folded": "{} evaluated it before the run",
    "removed": "{} found it to be a no-op",
    "dead": "no output needs it",
    "host": "it runs outside XLA",
}


def verdicts(
    stages: Sequence[tuple[Graph, Mapping[Node, str], Plan]],
    graphs: Sequence[Graph],
    kernels: Mapping[str, Mapping[str, bool]],
) -> dict[str, Verdict]:
    """What became of an id's live IR nodes, or, where it has none, what the ledger says."""
    found: dict[str, list[Verdict]] = defaultdict(list)
    for graph, scopes, plan in stages:
        for node, verdict in _node_verdicts(graph, scopes, plan, is_needed=True):
            for id in node.symbols.working:
                is_run = kernels.get(id) and verdict[0] != "dead" and not node.is_constant
                found[id].append(("computed", "") if is_run else verdict)
    for graph in graphs:
        for id, departure in graph.ledger.departures.items():
            is_absent = all(fate in ("dead", "folded") for fate, _ in found[id])
            if departure.reason == "host" or (is_absent and departure.reason != "inlined"):
                found[id].append(_ledger_verdict(departure))
    return {id: min(each, key=_precedence) for id, each in found.items() if each}


def _precedence(verdict: Verdict) -> int:
    return -1 if verdict[0] == "host" else FATES.index(verdict[0])


def _ledger_verdict(departure: Departure) -> Verdict:
    cause = "the importer" if departure.cause == "import" else f"the rule {departure.cause}"
    return departure.reason, _BY_LEDGER[departure.reason].format(cause)


def _node_verdicts(
    graph: Graph, scopes: Mapping[Node, str], plan: Plan, is_needed: bool
) -> Iterator[tuple[Node, Verdict]]:
    """For each node, its fate if no kernel does its work."""
    nodes = list(graph)
    needed = {value.producer for value in graph.outputs} if is_needed else set()
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.producers)
    constant: set[Node | None] = set()
    for node in nodes:
        if not node.bodies and all(value.producer in constant for value in node.inputs):
            constant.add(node)
        if node not in needed:
            yield node, ("dead", _BY_LEDGER["dead"])
        elif node.is_constant:
            yield node, ("folded", "it is a constant of the program")
        elif not scopes:
            yield node, ("unknown", "the program was compiled with symbols=False")
        else:
            # JAX traces nothing for a no-op, and drops what a body computes for no one.
            untraced = (
                "folded" if node in constant else "view" if node.op == "reshape" else "removed"
            )
            fate = plan.idle_fates.get(scopes.get(node, ""), untraced)
            yield node, (fate, _BY_XLA[fate])
        for body in node.bodies:
            yield from _node_verdicts(body, scopes, plan, node in needed)


def roll_up_calls(
    origins: Mapping[str, Origin],
    graphs: Sequence[Graph],
    verdicts: dict[str, Verdict],
    kernels: dict[str, dict[str, bool]],
    rules: dict[str, list[str]],
) -> None:
    """Gives an inlined call or If the fate, kernels and rules of the nodes that it held."""
    ledgers = [graph.ledger for graph in graphs]
    inlined = {
        id for each in ledgers for id, left in each.departures.items() if left.reason == "inlined"
    }
    inlined |= {id for id in origins if all(id not in each.origins for each in ledgers)}
    for id in origins:
        if id not in verdicts:
            continue
        parent = origins[id].parent
        while parent is not None and parent in origins and parent in inlined:
            verdict = verdicts[id][0], "it was inlined"
            verdicts[parent] = min(verdict, verdicts.get(parent, verdict), key=_precedence)
            kernels[parent] |= kernels[id]
            rules[parent] += rules[id]
            parent = origins[parent].parent
    for id in inlined - verdicts.keys():
        if any(id in each.departures for each in ledgers):  # a constant of strings, say
            verdicts[id] = "folded", _BY_LEDGER["folded"].format("the importer")


def module_of(id: str, origin: Origin) -> str:
    return origin.module or id.rpartition("/")[0]
