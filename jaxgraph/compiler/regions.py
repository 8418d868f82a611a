"""Turns an optimized graph into calls of *regions*, so that a repeated layer is compiled once.

    embed ─ layer ─ layer ─ … ─ layer ─ head          three regions, whatever the depth

Pieces are calls of one region if they apply the same ops to the same types, wired alike. Their
weights become its operands, and so do the literals in which they differ, such as a layer's scales.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxgraph.compiler.repeats import operation_of, pieces_of
from jaxgraph.ir.builder import NodeBuilder
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.runtime.regional import Region, RegionCall, Schedule
from jaxgraph.runtime.weights import is_never_committed
from jaxgraph.util.collector import collector_paused

# Gives the region with a key. Only a new one needs its graph, and the number of donated inputs.
RegionOf = Callable[[Hashable, Callable[[], Graph], int], Region]

_Donations = tuple[tuple[int, int], ...]  # an operand, and the result that takes its memory

_LARGEST_SHARE = 0.8  # of a graph's nodes that its regions may have between them


class _Piece:
    """Some nodes of a graph. `values` are its operands and then its nodes' results."""

    def __init__(self, nodes: Sequence[Node], returned: Sequence[Value] = ()) -> None:
        self.nodes, self.returned = nodes, returned
        results = [value for node in nodes for value in node.outputs]
        made, read = set(results), [*(x for node in nodes for x in node.inputs), *returned]
        self.operands = [value for value in dict.fromkeys(read) if value not in made]
        self.values = [*self.operands, *results]
        self.number = {value: i for i, value in enumerate(self.values)}
        self.wiring = tuple(map(self.number.__getitem__, read))

    def structure(self) -> Hashable:
        """Equal for pieces that compute the same function of their operands."""
        types = [(value.type.dtype, value.type.shape) for value in self.operands]
        operations = [(operation_of(node), *map(_body, node.bodies)) for node in self.nodes]
        return tuple(operations), tuple(types), self.wiring

    def leaving(self) -> list[int]:
        """The numbers of the results that a later piece reads, or that the graph returns."""
        inside, results = set(self.nodes), self.values[len(self.operands) :]
        return [self.number[x] for x in results if any(user not in inside for user, _ in x.uses)]

    def graph(self, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
        """The operands that are no `inputs` are constants, and stay so."""
        builder = NodeBuilder(graph := Graph())
        twins = {self.values[i]: graph.add_input(self.values[i].type) for i in inputs}
        for value in self.operands:
            if value not in twins and value.constant is not None:
                twins[value] = builder.constant(value.constant)
        for node in self.nodes:
            operands, types = [twins[x] for x in node.inputs], [x.type for x in node.outputs]
            twin = builder.node(node.op, operands, node.attrs, types, bodies=node.bodies, like=node)
            twins.update(zip(node.outputs, twin.outputs, strict=True))
        graph.outputs = [twins[self.values[i]] for i in outputs]
        return graph


def _body(graph: Graph) -> Hashable:
    """Its constants are attributes, so bodies with weights of their own differ."""
    piece = _Piece(list(graph), graph.outputs)
    return piece.structure(), *map(piece.number.get, graph.inputs)


class _Use(NamedTuple):
    """A region, and the numbers that its inputs and outputs have in each of its pieces."""

    region: Region
    kept: list[int]
    donated: list[int]
    results: list[int]


@collector_paused()
def schedule_of(graph: Graph, donated: Mapping[int, int], region_of: RegionOf) -> Schedule | None:
    """None if too little repeats. `donated` has, for an input, the output that takes its memory."""
    pieces = list(map(_Piece, pieces_of(graph)))
    if len(pieces) < 2:
        return None
    if copied := _copied(graph):
        pieces.append(_Piece((), [graph.outputs[j] for j in copied]))
    last_reader = {value: piece for piece in pieces for value in piece.operands}
    if any(is_never_committed(x.dtype) for x in last_reader if x.producer and not x.constant):
        return None
    heirs = {graph.inputs[i]: graph.outputs[j] for i, j in donated.items()}
    alike = collections.defaultdict[tuple[Hashable, _Donations], list[_Piece]](list)
    for piece in pieces:
        last_read = (x for x in piece.operands if x in heirs and last_reader[x] is piece)
        donations = [(piece.number[x], piece.number.get(heirs[x], 0)) for x in last_read]
        own = tuple(pair for pair in donations if pair[1] >= len(piece.operands))
        alike[piece.structure(), own].append(piece)
    compiled = sum(len(copies[0].nodes) for copies in alike.values())
    if compiled > _LARGEST_SHARE * sum(len(piece.nodes) for piece in pieces):
        return None
    uses: dict[_Piece, _Use] = {}
    for (structure, own), copies in alike.items():
        uses |= dict.fromkeys(copies, _use(copies, structure, dict(own), region_of))
    return _wired(graph, [(piece, uses[piece]) for piece in pieces], copied)


def _copied(graph: Graph) -> list[int]:
    """The outputs that need a buffer of their own: inputs, constants, and those given twice."""
    firsts: dict[Value, int] = {}
    return [
        j
        for j, value in enumerate(graph.outputs)
        if value.producer is None or value.constant or firsts.setdefault(value, j) != j
    ]


def _use(
    copies: Sequence[_Piece], structure: Hashable, heirs: Mapping[int, int], region_of: RegionOf
) -> _Use:
    first = copies[0]
    literals = {
        i: value.constant
        for i, value in enumerate(first.operands)
        if value.literal is not None
        and all(piece.operands[i].constant == value.constant for piece in copies)
    }
    kept = [i for i in range(len(first.operands)) if i not in literals and i not in heirs]
    # JAX gives a donated buffer to the first result of its type. The last layer may need fewer.
    leaving = {i for piece in copies for i in piece.leaving()}.difference(heirs.values())
    results = [*heirs.values(), *sorted(leaving), *map(first.number.__getitem__, first.returned)]
    key = structure, tuple(literals.items()), tuple(heirs), tuple(results)
    region = region_of(key, lambda: first.graph([*kept, *heirs], results), len(heirs))
    return _Use(region, kept, list(heirs), results)


def _wired(graph: Graph, uses: Sequence[tuple[_Piece, _Use]], copied: Sequence[int]) -> Schedule:
    """Gives each input, constant and result a slot, in that order."""
    read = (piece.values[i].constant for piece, use in uses for i in use.kept)
    constants = list(dict.fromkeys(filter(None, read)))
    slots: dict[object, int] = {x: i for i, x in enumerate([*graph.inputs, *constants])}
    calls, count, last_call = [], len(slots), dict[int, int]()
    for index, (piece, use) in enumerate(uses):
        kept, donated = (
            tuple(slots[piece.values[i].constant or piece.values[i]] for i in numbers)
            for numbers in (use.kept, use.donated)
        )
        results = range(count, count := count + len(use.results))
        if piece.nodes:
            slots.update(zip(map(piece.values.__getitem__, use.results), results, strict=True))
        last_call |= dict.fromkeys([*kept, *results], index)
        calls.append(RegionCall(use.region, kept, donated, []))
    copies = dict(zip(copied, range(count - len(copied), count), strict=True))
    outputs = [copies[j] if j in copies else slots[x] for j, x in enumerate(graph.outputs)]
    for slot in last_call.keys() - {*outputs, *range(len(graph.inputs) + len(constants))}:
        calls[last_call[slot]].freed.append(slot)
    return Schedule(constants, calls, outputs)
