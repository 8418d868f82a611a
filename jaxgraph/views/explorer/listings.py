"""The lines of the four panes, each with its ONNX nodes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxgraph.converters.reading.source import SourceModel
from jaxgraph.ir import printer
from jaxgraph.ir.graph import Graph
from jaxgraph.ir.scopes import heaviest_first
from jaxgraph.provenance.alignment.attribution import Link
from jaxgraph.provenance.hlo import parser
from jaxgraph.provenance.hlo.dataflow import unique
from jaxgraph.provenance.source_map import SourceMap
from jaxgraph.views import onnx_listing
from jaxgraph.views.explorer import redaction

NO_LINK = Link((), ())
_BEFORE_ARGUMENT = re.compile(r"(?<=@main\()(?=%arg0: )|(?<=,) (?=%arg\d++: tensor<)")


class Line(NamedTuple):
    text: str
    link: Link = NO_LINK
    kernel: str | None = None  # the kernel that this line is
    body_of: str | None = None  # the kernel whose fused computation begins here
    is_constant: bool = False  # it has the nodes' names, but takes none of their time


def onnx_lines(source: SourceModel, source_map: SourceMap) -> Iterator[Line]:
    outline = list(onnx_listing.outline(source.graph, source.calls))
    listed = {id for _, node in outline if node for id in node.symbols}
    # An op that was expanded into its schema's function has nodes that the model does not list.
    expansions = defaultdict(list)
    for part in source_map.nodes():
        owner = part
        while owner.id not in listed and owner.parent and owner.parent in source_map._nodes:
            owner = source_map.explain(owner.parent)
        if owner is not part:
            expansions[owner.id].append(part.id)
    for text, node in outline:
        if node is None:
            yield Line(text)
            continue
        call = onnx_listing.call(node, redaction.onnx_attribute)
        text += f"{printer.printable(node.id)}: {call} -> {onnx_listing.joined(node.outputs)}"
        ids = [each for id in node.symbols for each in (id, *expansions[id])]
        yield Line(text, Link(tuple(ids), ()))


def ir_lines(graph: Graph) -> Iterator[Line]:
    for text, node in printer.lines(graph, redaction.ir_constant):
        if node is None:
            yield Line(text)
            continue
        ids = unique((*heaviest_first(node.symbols.working, graph.ledger.origins), *node.symbols))
        yield Line(text, Link(ids, ()), is_constant=node.is_constant)


def stablehlo_lines(text: str, links: Mapping[int, Link]) -> Iterator[Line]:
    for number, line in enumerate(text.split("\n")):
        if not (shown := redaction.stablehlo_line(line)):
            continue
        # One argument a line: there is one for each weight.
        first, *arguments = _BEFORE_ARGUMENT.split(shown) if "@main(" in shown else [shown]
        yield Line(first, links.get(number, NO_LINK))
        yield from (Line(" " * 6 + argument) for argument in arguments)


def hlo_lines(
    text: str,
    links: Mapping[int, Link],
    module: parser.Module,
    kernels: Mapping[parser.Instruction, str],
) -> Iterator[Line]:
    instructions = {
        instruction.line: instruction
        for computation in module.computations.values()
        for instruction in computation.instructions.values()
    }
    headers = {
        next(iter(body.instructions.values())).line - 1: kernel
        for kernel in kernels
        for body in module.called(kernel, "calls")
    }
    names = {kernel.line: name for kernel, name in kernels.items()}
    previous = None
    for number, line in enumerate(text.rstrip().split("\n")):
        shown = redaction.hlo_line(line, instructions.get(number))
        if shown is None or shown == previous == "":
            continue
        previous = shown
        if kernel := headers.get(number):
            yield Line(shown, links.get(kernel.line, NO_LINK), body_of=kernels[kernel])
        else:
            yield Line(shown, links.get(number, NO_LINK), names.get(number))
