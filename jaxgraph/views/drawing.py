"""A Graphviz picture of the IR around one ONNX node, with kernels as clusters."""

from __future__ import annotations

import html
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxgraph.errors import Error, did_you_mean
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ir.printer import printable
from jaxgraph.provenance.hlo.dataflow import unique
from jaxgraph.provenance.hlo.opcodes import CONTROL
from jaxgraph.provenance.source_map import Kernel, SourceMap
from jaxgraph.util.display import counted, shortened
from jaxgraph.util.extras import import_extra

Vertex = Node | Value  # a value stands for an input of the graph, or of a body

_MOST_VERTICES = 80  # more cannot be read, and dot's time grows much faster than they do
_MOST_NAMES = 6
_FAINT, _BLUE = "#6a737d", "#1f62a8"
_FONT = {"fontname": "Helvetica", "fontsize": "10"}


class Edge(NamedTuple):
    source: Vertex
    target: Node
    value: Value
    leaves_body: bool = False


class Neighbourhood:
    """The nearest `limit` vertices within `radius` steps of the centres, or the first of all.

    A constant is no vertex unless it is a centre, since a shared one would join distant nodes.
    """

    def __init__(self, graph: Graph, centres: Collection[Node], radius: int, limit: int) -> None:
        centres = dict.fromkeys(centres)
        nodes = [node for node in graph.walk() if not node.is_constant or node in centres]
        nodes += [graph._return] if graph.outputs else []
        edges = [
            edge
            for node in nodes
            for edge in _edges_into(node)
            if edge.value.constant is None or edge.source in centres
        ]
        in_order = [*graph.inputs, *nodes, *(edge.source for edge in edges)]
        reached = _within(radius, centres, edges) if centres else list(dict.fromkeys(in_order))
        self.vertices = dict.fromkeys(reached[:limit])
        self.left_out = len(reached) - len(self.vertices)
        self.edges = [e for e in edges if e.source in self.vertices or e.target in self.vertices]


def carriers(graph: Graph, id: str, parents: Mapping[str, str | None]) -> list[Node]:
    """The nodes with this symbol. For a call that was inlined, those with what it held."""
    nodes = list(graph.walk())

    def lies_in_it(symbol: str) -> bool:
        parent = parents.get(symbol)
        return parent is not None and (parent == id or lies_in_it(parent))

    return [node for node in nodes if id in node.symbols] or [
        node for node in nodes if any(map(lies_in_it, node.symbols))
    ]


def _edges_into(node: Node) -> Iterator[Edge]:
    for value in dict.fromkeys(node.inputs):
        yield Edge(value.producer or value, node, value)
    for value in dict.fromkeys(value for body in node.bodies for value in body.outputs):
        yield Edge(value.producer or value, node, value, leaves_body=True)


def _within(radius: int, centres: Collection[Node], edges: list[Edge]) -> list[Vertex]:
    neighbours: dict[Vertex, list[Vertex]] = defaultdict(list)
    for edge in edges:
        neighbours[edge.source].append(edge.target)
        neighbours[edge.target].append(edge.source)
    distances: dict[Vertex, int] = dict.fromkeys(centres, 0)
    queue = list(distances)
    for vertex in queue:
        for other in neighbours[vertex] if distances[vertex] < radius else ():
            if other not in distances:
                distances[other] = distances[vertex] + 1
                queue.append(other)
    return queue


def draw(graph: Graph, around: str | None, radius: int, source_map: SourceMap | None) -> Any:
    if not isinstance(around, str | None):
        raise Error(f"around takes an ONNX node's id, not {around!r}")
    if not isinstance(radius, int) or radius < 0:
        raise Error(f"the radius must be 0 or more, not {radius!r}")
    picture = _blank()
    centres, caption = ([], "") if around is None else _find(graph, around, source_map)
    if around is not None and not centres:
        picture.node("fate", _label(_wrapped(caption)), shape="note", style="")
        return picture

    part = Neighbourhood(graph, centres, radius, _MOST_VERTICES)
    names = {vertex: f"v{index}" for index, vertex in enumerate(part.vertices)}
    _add_vertices(picture, names, centres, source_map)
    _add_edges(picture, names, part)
    lines = _wrapped(caption)
    if part.left_out:
        advice = "choose a node with around=" if around is None else "lower the radius"
        lines += _wrapped(f"This leaves out {counted(part.left_out, 'node')}: {advice}")
    if lines:
        picture.attr(label=_label(lines))
    return picture


def _blank() -> Any:
    graphviz = import_extra("graphviz", "notebook")
    if shutil.which("dot") is None:
        raise Error(
            "Graphviz's program `dot` is not on the PATH, and pip does not bring it. "
            "Install it with apt install graphviz, brew install graphviz or conda install graphviz."
        )
    return graphviz.Digraph(
        "graph",
        graph_attr={**_FONT, "ranksep": "0.3", "nodesep": "0.3", "pad": "0.15", "newrank": "true"},
        node_attr={**_FONT, "shape": "box", "style": "rounded,filled", "fillcolor": "white"},
        edge_attr={**_FONT, "fontsize": "9", "fontcolor": _FAINT, "arrowsize": "0.6"},
    )


def _find(graph: Graph, id: str, source_map: SourceMap | None) -> tuple[list[Node], str]:
    """The IR nodes that stand for an ONNX node, and a sentence on its fate."""
    known = {node.id: node for node in source_map.nodes()} if source_map else graph.ledger.origins
    nodes = carriers(graph, id, {each: known[each].parent for each in known})
    if source_map and (id in known or not nodes):
        return nodes, str(source_map.explain(id))
    if not nodes and id not in known:
        ids = dict.fromkeys([*known, *(each for node in graph.walk() for each in node.symbols)])
        raise Error(f"there is no node {id!r}.{did_you_mean(id, ids)}")
    departure = graph.ledger.departures.get(id)
    if departure and not any(id in n.symbols.working and not n.is_constant for n in nodes):
        return nodes, f"{id} left the graph: {departure.reason} ({departure.cause})."
    return nodes, "" if nodes else f"{id} is not in this graph."


def _add_vertices(
    picture: Any, names: dict[Vertex, str], centres: list[Node], source_map: SourceMap | None
) -> None:
    """Draws each node in one kernel's cluster and lists its others, as clusters cannot overlap."""
    clusters: dict[Kernel | None, list[tuple[Vertex, list[Kernel]]]] = defaultdict(list)
    for vertex in names:
        kernels = _kernels(vertex, source_map) if source_map and isinstance(vertex, Node) else []
        clusters[kernels[0] if kernels else None].append((vertex, kernels))
    for index, (kernel, members) in enumerate(clusters.items()):
        with picture.subgraph(name=f"cluster_{index}" if kernel else None) as group:
            if kernel:
                title = _label([_font(_text(kernel.name), _BLUE)])
                group.attr(label=title, labelloc="t", labeljust="l", style="rounded,filled")
                group.attr(color="#a9c7e8", fillcolor="#eaf2fb")
            for vertex, kernels in members:
                style = {"fillcolor": "#fff3c4", "penwidth": "2"} if vertex in centres else {}
                if isinstance(vertex, Value) or vertex.op == "return":
                    style = {"fillcolor": "#eeeeee", "color": "#eeeeee", "height": "0.3"}
                group.node(names[vertex], _label(_lines(vertex, kernels)), **style)


def _kernels(node: Node, source_map: SourceMap) -> list[Kernel]:
    """The kernels of a node's symbols. First is one of its own kind, or else the heaviest."""
    if node.is_constant or node.op == "reshape":
        return []
    nodes = (source_map._nodes[id] for id in node.symbols.working if id in source_map._nodes)
    kernels = [source_map._kernels[name] for name in unique(k for n in nodes for k in n.kernels)]
    own_kinds = CONTROL if node.bodies else {node.op}
    return sorted(kernels, key=lambda kernel: (kernel.kind not in own_kinds, -kernel.flops))


def _lines(vertex: Vertex, kernels: list[Kernel]) -> list[str]:
    if isinstance(vertex, Value):
        return [_text(next(iter(vertex.tensors), "input"))]
    inferred = set(kernels[0].inferred if kernels else ())
    ids = [f"~{id}" if id in inferred else id for id in vertex.symbols]
    constants = [repr(value.constant) for value in vertex.inputs if value.constant is not None]
    lines = [f"<b>{_text(vertex.op)}</b>", *_listed(ids)]
    lines += [_font(line, _FAINT) for line in _listed(constants)]
    if others := kernels[1:]:
        where = others[0].name if len(others) == 1 else counted(len(others), "other kernel")
        lines.append(_font(_text(f"also in {where}"), _BLUE))
    return lines


def _add_edges(picture: Any, names: dict[Vertex, str], part: Neighbourhood) -> None:
    """An edge that leaves the neighbourhood ends in an ellipsis, one above and one below a node."""
    stubs: dict[tuple[str, str], str] = {}
    typed: set[Value] = set()  # a value's type stands on only one of its edges
    for edge in part.edges:
        source, target = names.get(edge.source), names.get(edge.target)
        if source and target:
            label = None if edge.value in typed else _label([f" {_text(str(edge.value.type))}"])
            picture.edge(source, target, label, style="dashed" if edge.leaves_body else "solid")
            typed.add(edge.value)
        else:
            stub = f"below_{source}" if source else f"above_{target}"
            stubs[source or stub, target or stub] = stub
    for ends, stub in stubs.items():
        picture.node(stub, "…", shape="plain", style="", fontcolor=_FAINT)
        picture.edge(*ends, style="dotted", color=_FAINT)


def _listed(names: Sequence[str]) -> list[str]:
    more = [f"and {len(names) - _MOST_NAMES:,} more"] if len(names) > _MOST_NAMES else []
    return [*map(_text, names[:_MOST_NAMES]), *more]


def _wrapped(sentence: str) -> list[str]:
    lines = textwrap.wrap(shortened(printable(sentence), 400), 64, break_on_hyphens=False)
    return list(map(_text, lines))


def _text(name: str) -> str:
    r"""A name escaped for an HTML-like label, in which Graphviz still expands `\N` and `\G`."""
    escaped = html.escape(shortened(printable(name), 64)).replace("\\", "\\\\")
    return escaped.replace("]", "&#93;")  # its parser loses a text that is only this


def _font(text: str, colour: str) -> str:
    return f'<font color="{colour}" point-size="9">{text or " "}</font>'


def _label(lines: Sequence[str]) -> str:
    return f"<{'<br/>'.join(line or ' ' for line in lines)}>"
