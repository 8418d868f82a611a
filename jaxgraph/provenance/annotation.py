"""Puts ONNX names on the lines of HLO or StableHLO text, as comments that XLA's parsers accept."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping

from jaxgraph.ir import scopes
from jaxgraph.ir.printer import printable
from jaxgraph.provenance.alignment.attribution import Attribution, Link
from jaxgraph.provenance.alignment.plan import Plan
from jaxgraph.provenance.hlo import parser, stablehlo
from jaxgraph.provenance.hlo.dataflow import innermost, unique
from jaxgraph.provenance.records import StageMap
from jaxgraph.provenance.source_map import SourceMap

MARK = "// onnx: "


class Annotator:
    """Collects in `doubts` each sign that the text and the map do not belong together."""

    def __init__(self, source_map: SourceMap | None) -> None:
        self._map = source_map
        self._stages = {stage.module: stage for stage in source_map._stages} if source_map else {}
        self._scopes = {
            t: ids for stage in self._stages.values() for t, ids in stage.scopes.items()
        }
        self.ids = functools.cache(self._ids)
        self.doubts: dict[str, None] = {}
        self.found_names = False

    def annotate(self, text: str, plan: Plan | None = None) -> str:
        """`plan` is used for a module that the map does not have."""
        lines = text.split("\n")
        for number, link in self.links(text, plan).items():
            self.found_names = True
            line = lines[number].rstrip("\r")
            ending = lines[number][len(line) :]
            lines[number] = f"{line.partition('  ' + MARK)[0]}  {MARK}{_describe(link)}{ending}"
        return "\n".join(lines)

    def links(self, text: str, plan: Plan | None = None) -> dict[int, Link]:
        """The nodes of each line that has some, by its number from 0."""
        if (module_names := stablehlo.module_names(text)) is None:
            return dict(pair for module in parser.read(text) for pair in self._links(module, plan))
        for name in module_names:
            self._stage(name)
        links = {
            number: Link(unique(id for token in innermost(name)[0] for id in self.ids(token)), ())
            for number, name in stablehlo.op_names(text).items()
        }
        return {number: link for number, link in links.items() if link.nodes}

    def _links(self, module: parser.Module, plan: Plan | None) -> Iterator[tuple[int, Link]]:
        stage = self._stage(module.name)
        if stage is None:
            attribution = Attribution(module, plan, self.ids)
        else:
            attribution = Attribution(module, stage.plan, self.ids, stage.output_nodes)
            self._compare(module, attribution, stage)
        return ((each.line, link) for each, link in attribution.instructions().items())

    def _stage(self, module: str) -> StageMap | None:
        if self._map and module not in self._stages and module.startswith("jit_onnx_"):
            self.doubts[f"the map has no module {module}"] = None
        return self._stages.get(module)

    def _compare(self, module: parser.Module, attribution: Attribution, stage: StageMap) -> None:
        planned = stage.plan.ports
        parameters = [op for op in attribution.flow.ops if op.opcode == "parameter"]
        if any(
            not module.is_share(op.size, getattr(planned.get((op.opcode, op.primitive)), "size", 0))
            for op in parameters
        ):
            self.doubts["they were compiled for different input shapes"] = None
        mapped = {kernel.name.rpartition("/")[2] for kernel in stage.kernels}
        shared = sum(kernel.name in mapped for kernel in attribution.flow.kernels)
        if module.is_scheduled and 2 * shared < len(mapped):
            self.doubts["their kernels differ, as for another target or version of JAX"] = None

    def _ids(self, token: str) -> tuple[str, ...]:
        if token in self._scopes:
            return self._scopes[token]
        (scope,) = scopes.decode(token)
        if self._map and not self._map._nodes.keys() >= set(scope.ids):
            self.doubts["the dump names nodes that the map does not have"] = None
        return (*scope.ids, f"(more in the source map: {scope.key})") if scope.key else scope.ids


def _describe(link: Link) -> str:
    inferred = set(link.inferred)
    return ", ".join(printable(id) + " (inferred)" * (id in inferred) for id in link.nodes)


def dropped_names_comment(by_pass: Mapping[str, Iterable[str]]) -> str:
    return "".join(
        f"{MARK}the pass {name} dropped the names of {', '.join(map(printable, ids))}\n"
        for name, ids in by_pass.items()
    )
