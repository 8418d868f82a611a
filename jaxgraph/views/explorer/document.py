"""All that the page knows, as JSON. Nodes, kernels and links refer to each other by position."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxgraph.converters.reading.source import SourceGraph, with_subgraphs
from jaxgraph.errors import Error
from jaxgraph.ir.printer import printable
from jaxgraph.provenance.alignment.attribution import Link
from jaxgraph.provenance.annotation import Annotator
from jaxgraph.provenance.hlo import parser
from jaxgraph.provenance.hlo.dataflow import Dataflow, Op, flatten, unique
from jaxgraph.provenance.profile import Profile
from jaxgraph.provenance.source_map import FATES, Kernel, SourceMap
from jaxgraph.rewrites.pipeline import catalogue
from jaxgraph.runtime.executable import Executable
from jaxgraph.serving.runner import Runner
from jaxgraph.util.display import counted
from jaxgraph.views.explorer import listings
from jaxgraph.views.explorer.graph_data import graph_data
from jaxgraph.views.explorer.listings import NO_LINK, Line
from jaxgraph.views.explorer.overlay import Overlay

_TITLES = {"onnx": "ONNX", "ir": "Optimized IR", "stablehlo": "StableHLO", "hlo": "XLA HLO"}


def document(
    runner: Runner, profile: Profile | None, overlay: Overlay | None = None
) -> dict[str, Any]:
    executables, source_map = _subject(runner, profile)
    panes, reads = _compiled_lines(executables, source_map)
    panes["onnx"] = list(listings.onnx_lines(runner.source, source_map))

    # The profiler may also report work that is no instruction of the HLO.
    timed = {kernel.name: kernel for kernel in profile.kernels} if profile else {}
    kernels: dict[str, Kernel] = {**source_map._kernels, **timed}
    numbers = _Numbers(source_map._nodes, kernels)
    rules = {rule for node in source_map.nodes() for rule in node.rules}
    path = runner.source.path
    name = path.name if path else "ONNX model"
    return {
        "title": printable(overlay.title if overlay else name),
        "stem": printable(name.removesuffix(".onnx")),
        "summary": f"{counted(len(source_map._nodes), 'node')} in "
        f"{counted(len(source_map._kernels), f'{source_map.target} kernel')}",
        "signature": ", ".join(f"{printable(k)}: {type}" for k, type in runner.signature().items()),
        "jax": source_map.jax_version,
        "notes": list(_notes(runner)),
        "profile": profile and {"runs": profile.runs, "wallSeconds": profile.wall_seconds},
        "fates": FATES,
        "rules": [[rule.name, rule.summary] for rule in catalogue() if rule.name in rules],
        "nodes": list(_nodes(source_map, executables, numbers)),
        "kernels": [_kernel(each, reads.get(each.name, ()), numbers) for each in kernels.values()],
        "panes": [_pane(name, panes[name], numbers) for name in _TITLES],
        "graph": graph_data(runner, lambda node: numbers.link(Link(tuple(node.symbols), ()))),
        "overlay": overlay and _overlay(overlay, runner.source.graph, numbers),
        "links": [numbers.of_link(link) for link in numbers.links],
    }


def _subject(runner: Runner, profile: Profile | None) -> tuple[tuple[Executable, ...], SourceMap]:
    stages = runner.stages
    executables = tuple(stage.executable for stage in runner.compiled_stages(stages))
    if profile is None:
        return executables, runner.source_map(stages)
    if not isinstance(profile, Profile):
        raise Error(f"profile takes the result of program.profile(inputs), not {profile!r:.80}")
    is_same_target = profile._map.target == runner.options.target.name
    if is_same_target and profile._map == runner.source_map(stages):
        return executables, profile._map
    raise Error(
        "the profile is of another program, or of other stages than this one ran last: "
        "make it anew with this program's profile(inputs)"
    )


def _compiled_lines(
    executables: Sequence[Executable], source_map: SourceMap
) -> tuple[dict[str, list[Line]], dict[str, tuple[str, ...]]]:
    """The lines of three panes, and for each kernel those whose results it reads."""
    panes: dict[str, list[Line]] = {"ir": [], "stablehlo": [], "hlo": []}
    reads: dict[str, tuple[str, ...]] = {}
    for index, (executable, stage) in enumerate(zip(executables, source_map._stages, strict=True)):
        for lines in panes.values() if len(executables) > 1 else ():
            lines += [Line("")] * bool(index) + [Line(f"// stage {index}")]
        # A stage at a time, since the modules of two can have the same name.
        links = Annotator(dataclasses.replace(source_map, _stages=(stage,))).links
        stablehlo = executable.lower().as_text(debug_info=True)
        (module,) = parser.read(executable.hlo)
        flow = flatten(module)
        names = {i: kernel.name for i, kernel in zip(flow.kernels, stage.kernels, strict=True)}
        panes["ir"] += listings.ir_lines(executable.graph)
        panes["stablehlo"] += listings.stablehlo_lines(stablehlo, links(stablehlo))
        panes["hlo"] += listings.hlo_lines(executable.hlo, links(executable.hlo), module, names)
        reads |= _reads(flow, names)
    return panes, reads


def _reads(flow: Dataflow, names: Mapping[parser.Instruction, str]) -> dict[str, tuple[str, ...]]:
    makers: dict[Op, tuple[str, ...]] = {}  # seen through the views between kernels
    reads: dict[str, list[str]] = defaultdict(list)
    for op in flow.ops:
        makers[op] = unique(name for input in op.inputs for name in makers[input])
        if op.kernels:
            kernel = names[op.kernels[-1]]
            reads[kernel] += [name for name in makers[op] if name != kernel]
            makers[op] = (kernel,)
    return {kernel: unique(others) for kernel, others in reads.items()}


class _Numbers:
    def __init__(self, nodes: Iterable[str], kernels: Iterable[str]) -> None:
        self.nodes: dict[str | None, int] = {id: i for i, id in enumerate(nodes)}
        self.kernels: dict[str | None, int] = {name: i for i, name in enumerate(kernels)}
        self.links = {NO_LINK: 0}  # many lines have the same

    def link(self, link: Link) -> int:
        return self.links.setdefault(link, len(self.links))

    def of_link(self, link: Link) -> list[list[int]]:
        """A link as node numbers. A symbol that was added by hand to a constant has none."""
        return [[self.nodes[id] for id in ids if id in self.nodes] for ids in link]


def _nodes(
    source_map: SourceMap, executables: Sequence[Executable], numbers: _Numbers
) -> Iterator[dict[str, Any]]:
    declines: dict[str, dict[str, str]] = defaultdict(dict)
    for decline in (each for e in executables for each in e.graph.ledger.declines):
        for id in decline.ids:
            declines[id][decline.rule] = decline.reason
    for node in source_map.nodes():
        yield {
            "id": printable(node.id),
            "op": printable(node.op_type),
            "fate": node.fate,
            "reason": node.reason,
            "module": [printable(part) for part in node.module.split("/") if part],
            "parent": numbers.nodes.get(node.parent),
            "rules": node.rules,
            "declines": [each for each in declines[node.id].items() if each[0] not in node.rules],
            "kernels": [numbers.kernels[name] for name in node.kernels],
        }


def _kernel(kernel: Kernel, reads: Iterable[str], numbers: _Numbers) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "kind": kernel.kind,
        "link": numbers.link(Link(kernel.nodes, kernel.inferred)),
        "flops": kernel.flops,
        "bytes": kernel.bytes,
        "within": numbers.kernels.get(kernel.within),
        "reads": [numbers.kernels[name] for name in reads],
        "seconds": getattr(kernel, "seconds", 0),
        "calls": getattr(kernel, "calls", 0),
    }


def _overlay(overlay: Overlay, graph: SourceGraph, numbers: _Numbers) -> dict[str, Any]:
    """The page knows a node of an exported model by the first original one whose work it does."""
    nodes = (node for each in with_subgraphs(graph) for node in each.nodes)
    ids: dict[str | None, str] = {node.id: node.ids[0] for node in nodes if node.ids}
    return overlay.data(lambda id: numbers.nodes.get(ids.get(id, id)))


def _pane(name: str, lines: Sequence[Line], numbers: _Numbers) -> dict[str, Any]:
    def positions(kernels: Iterable[str | None]) -> list[tuple[int, int]]:
        return [(row, numbers.kernels[each]) for row, each in enumerate(kernels) if each]

    return {
        "name": name,
        "title": _TITLES[name],
        "texts": [line.text for line in lines],
        "links": [numbers.link(line.link) for line in lines],
        "kernels": positions(line.kernel for line in lines),
        "bodies": positions(line.body_of for line in lines),
        "constants": [row for row, line in enumerate(lines) if line.is_constant],
    }


def _notes(runner: Runner) -> Iterator[str]:
    if not runner.options.symbols:
        yield "Compiled with symbols=False, so StableHLO and HLO have no links to the nodes."
    if not runner.options.target.can_run:
        yield "Compiled without autotuning, so a real card may pick other kernels."
    if mesh := runner.options.partitioning:
        yield f"Compiled for a mesh ({mesh}). XLA's shapes and times are those of one device."
    if not runner.first.is_last:
        yield "This program is compiled in stages. These are the ones that its runs have reached."
