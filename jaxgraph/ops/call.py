"""A subgraph that runs once, in the middle of the op that owns it."""

from __future__ import annotations

from jaxgraph.ops.control import Bodies
from jaxgraph.ops.registry import Array, op


@op()
def call(*operands: Array, captures: int, bodies: Bodies) -> tuple[Array, ...]:
    return bodies[0](*operands)
