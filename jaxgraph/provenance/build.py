"""Builds a source map from a program's graphs, their ledgers, and XLA's text before and after."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax

from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ir.ledger import Origin
from jaxgraph.ir.scopes import heaviest_first
from jaxgraph.provenance import fates
from jaxgraph.provenance.alignment.attribution import Attribution
from jaxgraph.provenance.alignment.plan import Plan
from jaxgraph.provenance.fates import module_of
from jaxgraph.provenance.hlo import cost, parser
from jaxgraph.provenance.hlo.dataflow import Op, unique
from jaxgraph.provenance.hlo.opcodes import COLLECTIVES, CONTROL, HEAVY, MOVES
from jaxgraph.provenance.records import Explanation, Kernel, StageMap, stage_prefix
from jaxgraph.provenance.source_map import SourceMap
from jaxgraph.util.atomic import ModelFiles

_NOTABLE = (  # a kernel that holds several of these is named after the first
    *sorted(HEAVY),
    *sorted(COLLECTIVES),
    *("custom-call", "sort", "scatter", "reduce-window", "reduce", "gather"),
)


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
    model_files: ModelFiles,
) -> SourceMap:
    """`graphs` also has the stages that needed no XLA. `producers` has each tensor's node."""
    origins = {**origins, **{k: v for g in graphs for k, v in g.ledger.origins.items()}, **origins}
    prefixes = map(stage_prefix, range(len(stages)))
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

    lowered = [(x.graph, x.scopes, each.plan) for x, each in zip(stages, maps, strict=True)]
    verdicts = fates.verdicts(lowered, graphs, kernels)
    fates.roll_up_calls(origins, graphs, verdicts, kernels, rules)
    nodes = {}
    for id, origin in origins.items():
        fate, reason = verdicts.get(id, ("unknown", "it lies in a stage that no run has reached"))
        inferred = tuple(name for name, is_inferred in kernels[id].items() if is_inferred)
        module = module_of(id, origin)
        story = (fate, reason, tuple(kernels[id]), inferred, unique(rules[id]))
        nodes[id] = Explanation(id, origin.op_type, *story, module, origin.parent)
    return SourceMap(target, jax.__version__, nodes, maps, model_files)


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
    plan = Plan.of(*parser.read(stage.unoptimized_hlo))
    positions = {id: position for position, id in enumerate(origins)}
    for token, members in scopes.items():
        in_order = sorted((id for id in members if id in origins), key=positions.__getitem__)
        plan.share_out(token, {id: origins[id].op_type for id in in_order})
    (module,) = parser.read(stage.hlo)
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


def _kind(kernel: parser.Instruction, ops: list[Op]) -> str:
    """What a kernel mainly does, whether as a fusion, as a library call or on its own."""
    if kernel.opcode in CONTROL or kernel.opcode == "call":
        return kernel.opcode
    opcodes = {op.opcode for op in ops}
    if main := next((opcode for opcode in _NOTABLE if opcode in opcodes), None):
        return main
    if kernel.opcode != "fusion":
        return kernel.opcode
    if any(op.computes for op in ops):
        return "elementwise"
    return next(
        (opcode for opcode in sorted(MOVES, reverse=True) if opcode in opcodes), "broadcast"
    )
