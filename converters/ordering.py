"""Puts source nodes in an order in which they can run."""

from __future__ import annotations

import heapq
from collections import defaultdict

from jaxgraph.converters.source import SourceNode
from jaxgraph.errors import Error


def in_order(nodes: list[SourceNode]) -> list[SourceNode]:
    """Topologically, and otherwise as the model has them."""
    made = {name for node in nodes for name in node.outputs if name}
    if _is_in_order(nodes, set(made)):
        return nodes
    readers, missing = defaultdict(list), [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in made.intersection(node.reads):
            readers[name].append(index)
            missing[index] += 1
    ready, order = [index for index, count in enumerate(missing) if not count], []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for index in (index for name in order[-1].outputs for index in readers[name]):
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, index)
    if len(order) < len(nodes):
        stuck = [node.id for node, count in zip(nodes, missing, strict=True) if count]
        raise Error(f"the graph has a cycle at or before the nodes {stuck[:5]}")
    return order


def _is_in_order(nodes: list[SourceNode], pending: set[str]) -> bool:
    for node in nodes:
        if not (pending.isdisjoint(node.inputs) and pending.isdisjoint(node.captures)):
            return False
        pending.difference_update(node.outputs)
    return True
