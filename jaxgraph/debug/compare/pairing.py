"""Which tensor of one model stands for which of another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug.interpreter.def_use import DefUse

_QUANTIZATION = ("QuantizeLinear", "DequantizeLinear")


class Pair(NamedTuple):
    """On each side, the tensors that carry it on to its readers. They are all equal."""

    node: SourceNode  # of the first model
    name: str
    a: tuple[str, ...]
    b: tuple[str, ...]


def pairs_of(a: DefUse, b: DefUse) -> list[Pair]:
    """In the first model's order."""
    ours, theirs = _pairable(a), _pairable(b)
    partners = {name: name for name in ours if name in theirs}
    taken = set(partners)
    for name, other in [*_by_symbols(a, b), *(pair[::-1] for pair in _by_symbols(b, a))]:
        if name in ours and other in theirs and name not in partners and other not in taken:
            partners[name] = other
            taken.add(other)
    # A quantizer drops a Relu, and lets the Conv before it make the Relu's tensor.
    unpaired = {node.id: node for node in a.positions if partners.keys().isdisjoint(node.outputs)}

    def node_of(name: str) -> SourceNode:
        own, absorbing = _maker(a, name), unpaired.get(_maker(b, partners[name]).id)
        return absorbing if absorbing and set(absorbing.outputs) & set(own.inputs) else own

    return [
        Pair(node_of(name), name, _carriers(a, name), _carriers(b, partners[name]))
        for name in ours
        if name in partners
    ]


def computed(model: DefUse) -> dict[str, None]:
    """The tensors that its nodes compute from its inputs."""
    varying, names = set(model.homes) - model.producers.keys() - model.constants.keys(), {}
    for node in model.positions:
        is_random = node.op_type.startswith("Random")
        varies = is_random or node.subgraphs or not varying.isdisjoint(node.reads)
        if varies and node.op_type not in ("Shape", "Size"):
            varying.update(node.outputs)
            names.update(dict.fromkeys(filter(None, node.outputs)))
    return names


def _pairable(model: DefUse) -> dict[str, None]:
    """Those too that come straight from a float weight, as the embeddings of positions do."""
    types = {name: getattr(each, "type", None) for name, each in model.constants.items()}
    weights = {name for name, type in types.items() if type and type.is_float}
    varying = computed(model)
    return {
        name: None
        for node in model.positions
        for name in node.outputs
        if name in varying or (name and not weights.isdisjoint(node.inputs))
    }


def behind_carriers(model: DefUse, carriers: tuple[str, ...]) -> Iterator[str]:
    """These, and the tensors on their way through quantization."""
    for name in carriers:
        yield name
        while (node := model.producers.get(name)) and node.op_type in _QUANTIZATION:
            yield (name := node.inputs[0])


def _carriers(model: DefUse, name: str) -> tuple[str, ...]:
    """A tensor that is only quantized is what is dequantized from it.

    It may differ by much more before, since a quantizer leaves a Relu to the clipping.
    """

    def read_by(name: str, op_type: str) -> list[str]:
        readers = model.readers.get(name, [])
        fits = all(node.op_type == op_type and node.inputs[0] == name for node in readers)
        return [node.outputs[0] for node in readers] if fits else []

    codes = [] if name in model.graph.outputs else read_by(name, "QuantizeLinear")
    return tuple(read_by(codes[0], "DequantizeLinear") if len(codes) == 1 else ()) or (name,)


def _maker(model: DefUse, name: str) -> SourceNode:
    """The node that computes it, before any quantization."""
    nodes = [model.producers[x] for x in behind_carriers(model, (name,)) if x in model.producers]
    return nodes[0] if nodes[-1].op_type in _QUANTIZATION else nodes[-1]


def _by_symbols(original: DefUse, exported: DefUse) -> Iterator[tuple[str, str]]:
    """Where one node is the last on both sides to do some work, its results are the same."""
    nodes = {node.id: node for node in original.positions}
    last = {id: node for node in exported.positions if node.lineage for id in node.ids}
    for node in dict.fromkeys(last.values()):
        if all(id in nodes and last[id] is node for id in node.ids) and node.ids:
            source = original.in_order(nodes[id] for id in node.ids)[-1]
            if len(source.outputs) == len(node.outputs):
                yield from zip(source.outputs, node.outputs, strict=True)
