"""Rules for the KV caches that `with_state` holds, which a step is to update in place."""

from __future__ import annotations

from typing import Any

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import HostFunction
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import Declined, Outcome, RuleContext, rule


@rule(Op("append_to_cache", "past", "new", "offsets"))
def append_in_place(
    b: Builder,
    root: Node,
    past: Value,
    new: Value,
    offsets: Value,
    memo: dict[Any, Any],
    context: RuleContext,
) -> Outcome:
    """Append to a held KV cache without clearing its later rows, if the host knows the offsets.

    The host then sees a rewind coming, and has the rows cleared in that step alone.
    """
    if not _is_held(past, root.output, context):
        return None
    if not memo:
        function = HostFunction.of(offsets)
        is_known = function is not None and context.held.keys().isdisjoint(function.inputs)
        memo["offsets"] = (offsets, new.shape[2]) if is_known else None
    if memo["offsets"] != (offsets, new.shape[2]):
        return Declined("the host cannot tell from the step's inputs where it writes")
    return b.append_in_place(past, new, offsets, axis=2)


def _is_held(past: Value, present: Value, context: RuleContext) -> bool:
    """Whether `present` is the next value of the state `past`, and fits in its memory."""
    graph = past.graph
    if past.producer is not None or past.type != present.type:
        return False
    result = context.held.get(graph.inputs.index(past))
    return result is not None and graph.outputs[result : result + 1] == (present,)
