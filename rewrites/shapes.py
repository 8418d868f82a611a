"""Chains of reshapes and transposes."""

from __future__ import annotations

from collections.abc import Sequence

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ir.types import compose
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.pattern import Op
from jaxgraph.rewrites.rules import Outcome, rule


def keeps_order(shape: Sequence[int], perm: Sequence[int]) -> bool:
    """Whether the transpose moves only axes of extent one, and so no element."""
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)


@rule(Op("reshape", Op("reshape", "x")))
def merge_reshapes(b: Builder, root: Node, x: Value) -> Outcome:
    """reshape(reshape(x)) -> reshape(x), or x."""
    return x if x.type == root.output.type else b.reshape(x, shape=root.output.shape)


@rule(Op("transpose", Op("transpose", "x", name="inner")))
def merge_transposes(b: Builder, root: Node, inner: Node, x: Value) -> Outcome:
    """transpose(transpose(x)) -> transpose(x), or x."""
    perm = compose(inner.attrs["perm"], root.attrs["perm"])
    return x if list(perm) == sorted(perm) else b.transpose(x, perm=perm)


@rule(Op("transpose", "x"))
def transpose_as_reshape(b: Builder, root: Node, x: Value) -> Outcome:
    """A transpose that moves no element is a reshape."""
    is_reshape = keeps_order(x.shape, root.attrs["perm"])
    return b.reshape(x, shape=root.output.shape) if is_reshape else None
