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
from jaxgraph.ops.registry import as_tuple
from jaxgraph.ops.subnormals import lift
from jaxgraph.rewrites.engine.helpers import made_by, number
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import Outcome, rule

_LONGEST_WAY = 6  # ops
# Float16's subnormals are ordinary numbers in the float32 that computes them.
_FLUSHED = (np.float32, np.float64, jnp.bfloat16)
_FLOORS = ("add", "max")
_OF_ONE = (
    *("abs", "neg", "relu", "reduce_max", "reduce_mean", "reduce_min", "reduce_sum"),
    *("broadcast", "gather", "gather_elements", "reshape", "slice", "stored", "transpose"),
    *("cumulative_sum", "flip", "gather_nd", "repeat", "split", "tile", "top_k"),
)
# op -> the operands that must all be lifted to lift its result
_SCALED_BY = {
    **dict.fromkeys((*_OF_ONE, "div"), slice(1)),
    **dict.fromkeys((*_FLOORS, "min", "sub", "concat", "pad"), slice(None)),
    "where": slice(1, None),
}


@rule(Op(("log", "sqrt", "reciprocal", "pow", "div", "reduce_log_sum")), exact=False)
def lift_subnormals(b: Builder, root: Node) -> Outcome:
    """Keep a subnormal constant before a Log, a root or a division, and a Softmax's before a Log.

    XLA's CPU code takes subnormals for 0, so `Log(x + 1e-38)` would be -inf at 0.
    """
    x, *others = root.inputs[::-1] if root.op == "div" else root.inputs
    way = _Way(b, from_softmax=root.op in ("log", "reduce_log_sum"))
    if x.dtype not in _FLUSHED or not way.has_subnormal(x, _LONGEST_WAY):
        return None
    if root.op == "reduce_log_sum":
        sums = (b.reduce_sum(each, **root.attrs) for each in (x, way.lifted(x, _LONGEST_WAY)))
        return b.lifted(*sums, function="log")
    if root.op == "div":
        others.append(way.lifted(others[0], _LONGEST_WAY))
    return b.lifted(x, way.lifted(x, _LONGEST_WAY), *others, function=root.op)


@rule(Op(("less", "less_equal", "greater", "greater_equal", "equal")))
def compare_with_subnormal(b: Builder, root: Node) -> Outcome:
    """Tell 0 from a subnormal threshold, as in `Where(x < 1e-40, 1, x)`."""
    dtype, way = root.inputs[0].dtype, _Way(b, from_softmax=False)
    thresholds = [x for x in root.inputs if x.literal is not None and x.type.size == 1]
    if dtype not in _FLUSHED or not any(way.has_subnormal(x, 0) for x in thresholds):
        return None
    return b.emit(root.op, *(way.lifted(x, _LONGEST_WAY) for x in root.inputs))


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
        if node.op == "softmax" or _is_share_of_exp(node):
            return self._from_softmax
        if node.op == "cast":
            source = node.inputs[0]
            is_widened = source.dtype in _FLUSHED and source.dtype.itemsize < x.dtype.itemsize
            return is_widened and self.has_subnormal(source, steps - 1)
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
            return self._lifted_exp(logs, node)
        if _is_share_of_exp(node) and (exp := node.inputs[0].producer):
            return b.div(self._lifted_exp(exp.inputs[0], exp), node.inputs[1], like=node)
        if node.op == "cast":
            y = b.cast(self.lifted(node.inputs[0], steps - 1), like=node, **node.attrs)
            return b.mul(y, factor / lift(node.inputs[0].dtype), like=node)
        operands = list(node.inputs)
        if node.op == "mul":
            part = slice(1) if self.has_subnormal(operands[0], steps - 1) else slice(1, 2)
        else:
            part = _SCALED_BY[node.op]
        operands[part] = [self.lifted(each, steps - 1) for each in operands[part]]
        results = as_tuple(b.emit(node.op, *operands, like=node, **node.attrs))
        result: Value = results[node.outputs.index(x)]
        return result

    def _lifted_exp(self, x: Value, like: Node) -> Value:
        b, factor = self._b, lift(x.dtype)
        y = b.exp(b.add(x, math.log(factor), like=like), like=like)
        rounds_to_zero = float(jnp.finfo(x.dtype).smallest_subnormal) * factor / 2
        return b.where(b.less(y, rounds_to_zero, like=like), 0, y, like=like)


def _is_share_of_exp(node: Node) -> bool:
    """A softmax that is spelled out, and too freely to be recognized."""
    return node.op == "div" and made_by(node.inputs[0], "exp") is not None
