"""Products with a weight, in the form that XLA's CPU backend runs fastest.

No choice here depends on the number of rows, so all signatures share one copy of each weight.
"""

from __future__ import annotations

import numpy as np

from jaxgraph.ir.constants import Recipe
from jaxgraph.ir.graph import Value
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Const, Op
from jaxgraph.rewrites.recipes import rearranged
from jaxgraph.rewrites.rules import Outcome, rule

_LARGE_WEIGHT = 1 << 17  # elements


@rule(Op("matmul", "x", Const("weight")), exact=False)
def stream_weight(b: Builder, x: Value, weight: Value) -> Outcome:
    """Store a large float32 weight by outputs, so that a product with few rows streams it."""
    if weight.rank != 2 or weight.type.size < _LARGE_WEIGHT or x.dtype != np.float32:
        return None
    made = weight.constant
    if isinstance(made, Recipe) and made.op == "transpose" and made.attrs["perm"] == (1, 0):
        return b.streamed_matmul(x, b.constant(made.operands[0]))
    return b.streamed_matmul(x, rearranged(b, "transpose", weight, perm=(1, 0)))
