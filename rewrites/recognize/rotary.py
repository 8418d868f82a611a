"""Rotary position embedding: x * cos + turned(x) * sin, with each pair of x turned by 90°."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxgraph.ir.constants import Constant, Literal, Recipe
from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS
from jaxgraph.rewrites.engine.helpers import made_by
from jaxgraph.rewrites.engine.pattern import AnyOf, Op
from jaxgraph.rewrites.engine.rules import Declined, Outcome, rule

_HALVES = Op("concat", Op("neg", "second"), "first", name="join")
_NEIGHBOURS = Op(
    "reshape", Op("concat", Op("reshape", Op("neg", "second")), Op("reshape", "first"), name="join")
)
# How far back from a table its angles may have been doubled.
_DEEPEST = 8


@rule(
    Op("add", Op("mul", "x", "cos"), Op("mul", AnyOf(_HALVES, _NEIGHBOURS), "sin", name="turned")),
    exact=False,
)
def recognize_rotary(
    b: Builder,
    root: Node,
    x: Value,
    cos: Value,
    sin: Value,
    first: Value,
    second: Value,
    join: Node,
    turned: Node,
) -> Outcome:
    """x * cos + rotate_half(x) * sin, or the same with neighbours as pairs -> rotary(x)."""
    if not x.type.is_float or not x.rank or not x.type.size or x.shape[-1] % 2:
        return None
    size, pairs = x.shape[-1], x.shape[-1] // 2
    interleaved = join.output not in turned.inputs
    members = (range(size)[0::2], range(size)[1::2])
    members = members if interleaved else (range(pairs), range(pairs, size))
    if (_columns(first, x), _columns(second, x)) != members:
        return None
    joined = (*x.shape[:-1], pairs, 2) if interleaved else x.shape
    if join.output.shape != joined or join.attrs["axis"] != len(joined) - 1:
        return Declined("the pairs are not put back along the last axis")
    if any(each.shape != x.shape for each in (root.output, *turned.inputs) if each is not sin):
        return Declined("a table broadcasts the input")
    if any(table.shape[-1:] != (size,) for table in (cos, sin)):
        return Declined("a table has no angle for each element")
    if not all(_is_doubled(table, interleaved, _DEEPEST) for table in (cos, sin)):
        return Declined("the tables are not known to have the same angle for both of a pair")
    last = (0, size, 2) if interleaved else (0, pairs, 1)
    cos, sin = (
        b.slice(table, ranges=[*((0, n, 1) for n in table.shape[:-1]), last], like=table.producer)
        for table in (cos, sin)
    )
    return b.rotary(x, cos, sin, interleaved=interleaved)


def _columns(part: Value, x: Value) -> range | None:
    """The positions on x's last axis that `part` was cut from, if it was cut on no other."""
    node = made_by(part, "slice", "split")
    if node is None or node.inputs[0] is not x or part.shape[:-1] != x.shape[:-1]:
        return None
    if node.op == "slice":
        return range(*node.attrs["ranges"][-1])
    start = sum(node.attrs["sizes"][: node.outputs.index(part)])
    return range(start, start + part.shape[-1])


def _definition(table: Value | Constant) -> tuple[str, Mapping[str, Any], Sequence[Any]]:
    """The op, attributes and operands that make the table, at run time or as a recipe."""
    if isinstance(table, Recipe):
        return table.op, table.attrs, table.operands
    if isinstance(table, Value) and (node := table.producer) is not None:
        return node.op, node.attrs, [value.constant or value for value in node.inputs]
    return "", {}, ()


def _is_doubled(table: Value | Constant, interleaved: bool, depth: int) -> bool:
    """Whether the two entries of each pair on the last axis are equal, whatever the weights are."""
    if isinstance(table, Value) and table.constant is not None:
        table = table.constant
    shape = table.type.shape
    if shape[-1:] in ((), (1,)):
        return True
    if isinstance(table, Literal):
        array = table.array
        halves = (array[..., ::2], array[..., 1::2]) if interleaved else np.split(array, 2, -1)
        return np.array_equal(*halves)
    op, attrs, operands = _definition(table)
    if not depth or not operands:
        return False
    last, source = len(shape) - 1, operands[0].type.shape
    if op == "reshape" and source[-1:] != shape[-1:]:
        return interleaved and source[-1:] == (2,) and _is_doubled(operands[0], True, depth - 1)
    if op == "concat" and attrs["axis"] == last:
        return list(operands) == [operands[0]] * 2 and (not interleaved or shape[-1] == 2)
    if op == "tile" and attrs["repeats"][-1] == 2:
        return not interleaved or shape[-1] == 2
    if op == "gather" and attrs["axis"] == len(source) - 1:
        return operands[1].type.rank > 0 and _is_doubled(operands[1], interleaved, depth - 1)
    if op in ("reshape", "broadcast", "gather", "slice", "tile"):
        operands, keeps_columns = operands[:1], source[-1:] in (shape[-1:], (1,))
    elif op == "transpose":
        keeps_columns = attrs["perm"][-1] == last
    else:
        keeps_columns = op in OPS and OPS[op].elementwise and not OPS[op].random
    return keeps_columns and all(_is_doubled(each, interleaved, depth - 1) for each in operands)
