"""Chains of reshapes and transposes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jaxgraph.ir.graph import Node
from jaxgraph.ir.types import compose
from jaxgraph.ops.builder import Builder
from jaxgraph.rewrites.engine.pattern import Op, is_crowded
from jaxgraph.rewrites.engine.rules import Outcome, rule


def keeps_order(shape: Sequence[int], perm: Sequence[int]) -> bool:
    """Whether the transpose moves only axes of extent one, and so no element."""
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)


def run_ending_at(last: Node) -> list[Node]:
    """The nodes of one op that feed each other, first to last.

    Empty if it goes on, or is one node. Merged a pair at a time, a run of n nodes would hand its
    symbols on n times.
    """
    uses = last.output.uses
    if len(uses) == 1 and (user := next(iter(uses))[0]).op == last.op and user.is_used:
        return []
    run = [last]
    while (node := run[-1].inputs[0].producer) is not None and node.op == last.op:
        is_shared = len(node.output.uses) > 1
        # One with other users gives its symbols only if the pattern matched it.
        if is_crowded(node) or (is_shared and len(run) > 1):
            break
        run.append(node)
        if is_shared:
            break
    return run[::-1] if len(run) > 1 else []


@rule(Op("reshape", Op("reshape")))
def merge_reshapes(b: Builder, root: Node) -> Outcome:
    """reshape(reshape(x)) -> reshape(x), or x."""
    if not (run := run_ending_at(root)):
        return None
    x = run[0].inputs[0]
    return x if x.type == root.output.type else b.reshape(x, shape=root.output.shape)


@rule(Op("transpose", Op("transpose")))
def merge_transposes(b: Builder, root: Node) -> Outcome:
    """transpose(transpose(x)) -> transpose(x), or x."""
    if not (run := run_ending_at(root)):
        return None
    x, perm = run[0].inputs[0], functools.reduce(compose, [node.attrs["perm"] for node in run])
    return x if list(perm) == sorted(perm) else b.transpose(x, perm=perm)


@rule(Op("transpose"))
def transpose_as_reshape(b: Builder, root: Node) -> Outcome:
    """A transpose that moves no element is a reshape."""
    (x,) = root.inputs
    is_reshape = keeps_order(x.shape, root.attrs["perm"])
    return b.reshape(x, shape=root.output.shape) if is_reshape else None
