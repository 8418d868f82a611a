"""Rules for the KV caches that `with_state` holds, which a step is to update in place."""

from __future__ import annotations

from typing import Any

from jaxgraph.ir.graph import Node, Value
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import HostFunction
from jaxgraph.rewrites.engine.helpers import made_by
from jaxgraph.rewrites.engine.pattern import Op
from jaxgraph.rewrites.engine.rules import Declined, Outcome, RuleContext, rule

_WRITES = ("write_at", "append_in_place")
_ROWS_FIRST = (0, 2, 1, 3)  # cuDNN's layout. It is its own inverse.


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


@rule(Op(_WRITES, "past", "new", "start"))
def hold_as_attention_reads(
    b: Builder, root: Node, past: Value, new: Value, start: Value, context: RuleContext
) -> Outcome:
    """Hold a KV cache in the type and the layout in which a GPU's attention reads it.

    In ONNX's own, each step would cast and transpose the whole cache, and transpose it back.
    """
    if past.rank != 4 or root.attrs["axis"] != 2 or not _is_held(past, root.output, context):
        return None
    readers = [user for user in root.output.users if user.op != "return"]
    cast = readers[0] if [user.op for user in readers] == ["to_half"] else None
    ops = {user.op for user in (cast.output.users if cast else readers)}
    if not (ops == {"cudnn_attention"} or (cast and ops <= {"attention", "cudnn_attention"})):
        return None
    if len(past.uses) > 1 or root.graph.outputs.count(root.output) > 1:
        return Declined("the cache is also read in ONNX's form")
    dtype = (cast or root).output.dtype
    perm = _ROWS_FIRST if "cudnn_attention" in ops else (0, 1, 2, 3)
    rows = b.transpose(b.to_half(new, to=dtype, like=root) if cast else new, perm=perm, like=root)
    held = b.as_held(past, perm=perm, to=dtype)
    held = b.emit(root.op, held, rows, start, axis=perm.index(2), like=root)
    replacements = {root.output: b.as_held(held, perm=perm, to=past.dtype)}
    return replacements | ({cast.output: b.transpose(held, perm=perm, like=cast)} if cast else {})


def is_cache(value: Value) -> bool:
    """Whether a step writes only a few of its rows, so that any op on the rest is a copy."""
    cast = made_by(value, "to_half")
    return made_by(cast.inputs[0] if cast else value, "append_to_cache", *_WRITES) is not None


def _is_held(past: Value, present: Value, context: RuleContext) -> bool:
    """Whether `present` is the next value of the state `past`, and fits in its memory."""
    graph = past.graph
    if past.producer is not None or past.type != present.type:
        return False
    result = context.held.get(graph.inputs.index(past))
    return result is not None and graph.outputs[result : result + 1] == (present,)
