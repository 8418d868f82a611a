"""SiLU, also known as Swish."""

from __future__ import annotations

from jaxgraph.ir.graph import Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Outcome, rule


@rule(Op("mul", "x", Op("sigmoid", "x")), exact=False)
def recognize_silu(b: Builder, x: Value) -> Outcome:
    """x * sigmoid(x) -> silu(x)."""
    return b.silu(x)
