"""Builds a source map from a program's graphs, their ledgers, and XLA's text before and after."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax

from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ir.ledger import Departure, Origin
from jaxgraph.ir.scopes import heaviest_first
from jaxgraph.provenance import cost, hlo
from jaxgraph.provenance.attribution import Attribution
from jaxgraph.provenance.dataflow import Op, unique
from jaxgraph.provenance.opcodes import COLLECTIVES, CONTROL, HEAVY, MOVES
from jaxgraph.provenance.plan import Plan
from jaxgraph.provenance.source_map import FATES, Explanation, Kernel, SourceMap, StageMap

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


@dataclass(frozen=True)
class CompiledStage:
    graph: Graph
    scopes: Mapping[Node, str]
    unoptimized_hlo: str
    hlo: str


def build(
    stages: Sequence[CompiledStage],
    graphs: Sequence[Graph],
    origins: Mapping[str, Origin],
    producers: Mapping[str, str],
    target: str,
) -> SourceMap:
    """`graphs` also has the stages that needed no XLA. `producers` has each tensor's node."""
    origins = {**origins, **{k: v for g in graphs for k, v in g.ledger.origins.items()}, **origins}
    prefixes = [f"stage{index}/" if index else "" for index in range(len(stages))]
    maps = tuple(_stage_map(*pair, producers) for pair in zip(stages, prefixes, strict=True))
    for stage_map in maps:  # symbols that were added by hand
        origins |= {
            id: Origin("") for ids in stage_map.scopes.values() for id in ids if id not in origins
        }

    kernels: dict[str, dict[str, bool]] = defaultdict(dict)  # id -> kernel -> whether inferred
    for kernel in (kernel for stage_map in maps for kernel in stage_map.kernels):
        for id in kernel.nodes:
            kernels[id][kernel.name] = id in kernel.inferred
    rules: dict[str, list[str]] = defaultdict(list)
    for application in (each for graph in graphs for each in graph.ledger.applications):
        for id in application.ids:
            rules[id].append(application.rule)

    verdicts = _verdicts(stages, maps, graphs, kernels)
    _roll_up_calls(origins, graphs, verdicts, kernels, rules)
    nodes = {}
    for id, origin in origins.items():
        fate, reason = verdicts.get(id, ("unknown", "it lies in a stage that no run has reached"))
        inferred = tuple(name for name, is_inferred in kernels[id].items() if is_inferred)
        module = origin.module or id.rpartition("/")[0]
        story = (fate, reason, tuple(kernels[id]), inferred, unique(rules[id]))
        nodes[id] = Explanation(id, origin.op_type, *story, module, origin.parent)
    return SourceMap(target, jax.__version__, nodes, maps)


def _stage_map(stage: CompiledStage, prefix: str, producers: Mapping[str, str]) -> StageMap:
    origins = stage.graph.ledger.origins
    scopes: dict[str, tuple[str, ...]] = {}
    for node, token in stage.scopes.items():
        ids = heaviest_first(node.symbols.working, origins)
        scopes[token] = unique((*scopes.get(token, ()), *ids))
    output_nodes = {
        str(position): unique(producers[name] for name in value.tensors if name in producers)[-1:]
        or tuple(value.producer.symbols if value.producer else ())
        for position, value in enumerate(stage.graph.outputs)
        if stage.scopes or not any(not node.is_constant for node in stage.graph)
    }
    plan = Plan.of(*hlo.read(stage.unoptimized_hlo))
    positions = {id: position for position, id in enumerate(origins)}
    for token, members in scopes.items():
        in_order = sorted((id for id in members if id in origins), key=positions.__getitem__)
        plan.share_out(token, {id: origins[id].op_type for id in in_order})
    (module,) = hlo.read(stage.hlo)
    attribution = Attribution(module, plan, lambda token: scopes.get(token, ()), output_nodes)
    kernels = []
    for instruction, within in attribution.flow.kernels.items():
        ops = attribution.ops_in[instruction]
        kernels.append(
            Kernel(
                prefix + instruction.name,
                _kind(instruction, ops),
                *attribution.kernel(instruction),
                cost.flops(ops),
                cost.bytes_moved(instruction, module),
                prefix + within.name if within else None,
            )
        )
    return StageMap(module.name, tuple(kernels), scopes, output_nodes, plan)


def _kind(kernel: hlo.Instruction, ops: list[Op]) -> str:
    """What a kernel mainly does, whether as a fusion, as a library call or on its own."""
    if kernel.opcode in CONTROL or kernel.opcode == "call":
        return kernel.opcode
    opcodes = {op.opcode for op in ops}
    notable = (
        *sorted(HEAVY),
        *sorted(COLLECTIVES),
        "custom-call",
        "sort",
        "scatter",
        "reduce-window",
        "reduce",
        "gather",
    )
    if main := next((opcode for opcode in notable if opcode in opcodes), None):
        return main
    if kernel.opcode != "fusion":
        return kernel.opcode
    if any(op.computes for op in ops):
        return "elementwise"
    return next(
        (opcode for opcode in sorted(MOVES, reverse=True) if opcode in opcodes), "broadcast"
    )


def _verdicts(
    stages: Sequence[CompiledStage],
    maps: Sequence[StageMap],
    graphs: Sequence[Graph],
    kernels: Mapping[str, Mapping[str, bool]],
) -> dict[str, Verdict]:
    """What became of an id's live IR nodes, or, where it has none, what the ledger says."""
    found: dict[str, list[Verdict]] = defaultdict(list)
    for stage, stage_map in zip(stages, maps, strict=True):
        for node, verdict in _node_verdicts(stage.graph, stage, stage_map.plan, is_needed=True):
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
    graph: Graph, stage: CompiledStage, plan: Plan, is_needed: bool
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
        elif not stage.scopes:
            yield node, ("unknown", "the program was compiled with symbols=False")
        else:
            # JAX traces nothing for a no-op, and drops what a body computes for no one.
            untraced = (
                "folded" if node in constant else "view" if node.op == "reshape" else "removed"
            )
            fate = plan.idle_fates.get(stage.scopes.get(node, ""), untraced)
            yield node, (fate, _BY_XLA[fate])
        for body in node.bodies:
            yield from _node_verdicts(body, stage, plan, node in needed)


def _roll_up_calls(
    origins: Mapping[str, Origin],
    graphs: Sequence[Graph],
    verdicts: dict[str, Verdict],
    kernels: dict[str, dict[str, bool]],
    rules: dict[str, list[str]],
) -> None:
    """An inlined call, or an If whose branch was inlined, shares the lot of what it held."""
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
