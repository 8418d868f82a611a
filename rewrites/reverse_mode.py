"""What a graph needs before JAX can differentiate it in reverse. Only `to_jax` runs this.

It is no optimization, so it is not in the catalogue and cannot be disabled. No ledger that a user
can see records it, since `to_jax` makes no program.
"""

from __future__ import annotations

from jaxgraph.ir.graph import Node
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Outcome, rule

# Reverse mode stores something for every iteration that may run. Exporters write a huge limit for
# a loop that has none.
_MOST_ITERATIONS = 4096


@rule(Op("while"))
def bound_loop(b: Builder, root: Node) -> Outcome:
    """Give a loop with a known limit a fixed length, which reverse mode needs."""
    limit, *operands = root.inputs
    if limit.literal is None or limit.literal > _MOST_ITERATIONS:
        return None
    attrs = {**root.attrs, "length": max(int(limit.literal), 0)}
    types = [value.type for value in root.outputs]
    return b.node("while_as_scan", operands, attrs, types, bodies=root.bodies, like=root).outputs
