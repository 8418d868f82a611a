"""The tensors of a model that the globs of `shardings` choose from."""

from __future__ import annotations

import numpy as np

from jaxgraph.converters.source import SourceGraph, walk, with_subgraphs
from jaxgraph.converters.tensors import as_constant
from jaxgraph.ir.constants import Initializer
from jaxgraph.ir.scopes import is_product
from jaxgraph.runtime.partitioning import Tensors


def shardable(graph: SourceGraph) -> Tensors:
    nodes = list(walk(graph.nodes))
    graphs = with_subgraphs(graph)
    constants = [constant for each in graphs for constant in each.constants.values()]
    constants += [
        as_constant(name, node.attrs["value"], is_initializer=False)
        for node in nodes
        if node.op_type == "Constant" and isinstance(node.attrs.get("value"), np.ndarray)
        for name in node.outputs
    ]
    weights = {each.name: each.type.shape for each in constants if isinstance(each, Initializer)}
    products = (node for node in nodes if is_product(node.op_type))
    of_node = {node.id: name for node in products for name in node.inputs[:2] if name in weights}
    inputs = [
        name
        for name, declared in graph.inputs.items()
        if declared.kind == "tensor" and declared.dtype != np.object_
    ]
    return Tensors(inputs, weights, of_node)
