"""Finds the tensors that grow from call to call, such as a decoder's keys and values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxgraph.ir import dims
from jaxgraph.ir.graph import Graph, Node, Value
from jaxgraph.ops.registry import OPS


class Cache(NamedTuple):
    """An input that is returned with more rows. Its padding is zeros, going in and coming out."""

    past: Value
    present: Value


def caches_of(graph: Graph) -> list[Cache]:
    outputs = set(graph.outputs)
    found = (Cache(node.inputs[0], node.output) for node, _ in _appends(graph))
    return [each for each in found if each.past.producer is None and each.present in outputs]


def cache_lengths(graph: Graph) -> set[int]:
    """The variables that lengthen what is appended to, and no product with a weight.

    Their padding costs little, so their buckets can be wide.
    """
    lengths = _variables(node.inputs[0].shape[axis] for node, axis in _appends(graph))
    return lengths - _costly(graph) if any(_dense_products(graph)) else set()


def grown_lengths(graph: Graph) -> list[int]:
    """The length of each tensor that is appended to, afterwards."""
    return [node.output.shape[axis] for node, axis in _appends(graph)]


def tie_masks(graph: Graph, dimensions: dims.Dimensions) -> None:
    """Guards that what is as long as a grown cache stays so, if only a slice says that it must."""
    lengths = grown_lengths(graph)
    if own := cache_lengths(graph):
        for variable in set(dimensions.free) - own - _costly(graph):
            size = dimensions.variables[variable]
            for length in lengths:
                if dims.value_of(length) == dims.value_of(size):
                    dims.equal(size, length)


def _dense_products(graph: Graph) -> Iterator[Node]:
    """Those whose second factor has a fixed shape, as a weight has."""
    for node in graph.walk():
        is_product = node.op == "integer_matmul" or (node.op in OPS and OPS[node.op].product)
        if is_product and node.op != "attention" and not _variables(node.inputs[:2][-1].shape):
            yield node


def _costly(graph: Graph) -> set[int]:
    return _variables(size for node in _dense_products(graph) for size in node.inputs[0].shape)


def _appends(graph: Graph) -> Iterator[tuple[Node, int]]:
    for node in graph:
        if node.op == "append_to_cache" or (node.op == "concat" and len(node.inputs) == 2):
            axis = node.attrs.get("axis", 2)
            if dims.is_open(node.inputs[0].shape[axis]):
                yield node, axis


def _variables(sizes: Iterable[int]) -> set[int]:
    return {variable for size in sizes for variable in dims.variables_in(size)}
