"""Subnormal numbers on their way to a Log or a divisor, where 0 in their place is no small error.

Each op on that way gives k times its result for k times its operands. So the way is taken a second
time with a large k, and `ops/subnormals.py` uses that result where the first is tiny.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.subnormals import lift
from jaxgraph.rewrites.engine.helpers import number
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import Outcome, rule

_LONGEST_WAY = 6  # ops
# Float16's subnormals are ordinary numbers in the float32 that computes them.
_FLUSHED = (np.float32, np.float64, jnp.bfloat16)
_FLOORS = ("add", "max")
_OF_ONE = (
    *("abs", "neg", "relu", "reduce_max", "reduce_mean", "reduce_min", "reduce_sum"),
    *("broadcast", "gather", "gather_elements", "reshape", "slice", "stored", "transpose"),
)
# op -> the operands that must all be lifted to lift its result
_SCALED_BY = {
    **dict.fromkeys((*_OF_ONE, "div"), slice(1)),
    **dict.fromkeys((*_FLOORS, "min", "sub", "concat"), slice(None)),
    "where": slice(1, None),
}


@rule(Op(("log", "sqrt", "reciprocal", "pow", "div")), exact=False)
def lift_subnormals(b: Builder, root: Node) -> Outcome:
    """Keep a subnormal constant before a Log, a root or a division, and a Softmax's before a Log.

    XLA's CPU code takes subnormals for 0, so `Log(x + 1e-38)` would be -inf at 0.
    """
    x, *others = root.inputs[::-1] if root.op == "div" else root.inputs
    way = _Way(b, from_softmax=root.op == "log")
    if x.dtype not in _FLUSHED or not way.has_subnormal(x, _LONGEST_WAY):
        return None
    if root.op == "div":
        others.append(way.lifted(others[0], _LONGEST_WAY))
    return b.lifted(x, way.lifted(x, _LONGEST_WAY), *others, function=root.op)


class _Way:
    def __init__(self, b: Builder, from_softmax: bool) -> None:
        self._b, self._from_softmax = b, from_softmax

    def has_subnormal(self, x: Value, steps: int) -> bool:
        tiny = float(jnp.finfo(x.dtype).tiny)
        if x.literal is not None:
            sizes = np.abs(x.literal.astype(np.float64))
            return bool(((sizes > 0) & (sizes < tiny)).any())
        if (node := x.producer) is None or not steps:
            return False
        if node.op == "softmax":
            return self._from_softmax
        if node.op in _FLOORS and any((number(each) or 0) >= tiny for each in node.inputs):
            return False
        operands = node.inputs[_SCALED_BY.get(node.op, slice(2 if node.op == "mul" else 0))]
        return any(self.has_subnormal(each, steps - 1) for each in operands)

    def lifted(self, x: Value, steps: int) -> Value:
        b, node, factor = self._b, x.producer, lift(x.dtype)
        if x.literal is not None:
            with np.errstate(over="ignore"):
                return b.literal(x.literal.astype(np.float64) * factor, x.dtype)
        if node is None or not self.has_subnormal(x, steps):
            return b.mul(x, factor)
        if node.op == "softmax":
            logs = b.log_softmax(*node.inputs, like=node, **node.attrs)
            y = b.exp(b.add(logs, math.log(factor), like=node), like=node)
            rounds_to_zero = float(jnp.finfo(x.dtype).smallest_subnormal) * factor / 2
            return b.where(b.less(y, rounds_to_zero, like=node), 0, y, like=node)
        operands = list(node.inputs)
        if node.op == "mul":
            part = slice(1) if self.has_subnormal(operands[0], steps - 1) else slice(1, 2)
        else:
            part = _SCALED_BY[node.op]
        operands[part] = [self.lifted(each, steps - 1) for each in operands[part]]
        return b.emit(node.op, *operands, like=node, **node.attrs)
