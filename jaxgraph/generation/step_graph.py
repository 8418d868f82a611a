"""Wraps a decoder in the graph that generation runs, so that a step needs little from the host.

    ids, lengths ─▶ mask, positions ─▶ the model ─▶ the last position's logits

`lengths` says how many ids each row has once the step is done. The rule `slice_before_product`
then spares the head all other positions.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx.parser

from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.converters.reading.files import read_model
from jaxgraph.converters.reading.source import Declared, SourceGraph, SourceNode, in_order, pruned
from jaxgraph.generation.roles import Padding, Roles

IDS, LENGTHS, LOGITS = "generate/ids", "generate/lengths", "generate/last_logits"
CHUNK = "chunk_length"

_WRAPPER = """
<ir_version: 10, opset_import: ["" : 17]>
step (int32[b, n] ids, int64[b] lengths, cache, logits) => (last_logits) {{
    zero = Constant<value = int64 {{0}}>()
    one = Constant<value = int64 {{1}}>()
    second_axis = Constant<value = int64[1] {{1}}>()
    last = Constant<value = int64[1] {{-1}}>()
    end = Constant<value = int64[1] {{9223372036854775807}}>()
    cache_axis = Constant<value = int64 {{{cache_axis}}}>()

    ids_shape = Shape(ids)
    count = Gather(ids_shape, one)
    cache_shape = Shape(cache)
    past = Gather(cache_shape, cache_axis)
    total = Add(past, count)
    columns = Range(zero, total, one)
    steps = Range(zero, count, one)
    ends = Unsqueeze(lengths, second_axis)
    firsts = Sub(ends, count)
    {mask_and_positions}
    new_columns = Range(past, total, one)
    has_past = Greater(past, zero)
    has_pasts = Reshape(has_past, second_axis)

    input_ids = Cast<to = {input_ids}>(ids)
    attention_mask = Cast<to = {attention_mask}>(is_seen)
    position_ids = Cast<to = {position_ids}>(positions)
    cache_position = Cast<to = {cache_position}>(new_columns)
    use_cache_branch = Identity(has_pasts)

    last_position = Slice(logits, last, end, second_axis)
    last_row = Squeeze(last_position, second_axis)
    last_logits = Cast<to = 1>(last_row)
}}"""
_PADDED_LEFT = """
    starts = Sub(total, ends)
    is_seen = GreaterOrEqual(columns, starts)
    counted = Add(firsts, steps)
    positions = Max(counted, zero)"""
# A row that has not begun gets one id, which the next chunk overwrites.
_PADDED_RIGHT = """
    stops = Max(ends, one)
    is_seen = Less(columns, stops)
    offsets = Max(firsts, zero)
    positions = Add(offsets, steps)"""


def step_graph(graph: SourceGraph, roles: Roles, pairs: tuple[Pair, ...]) -> SourceGraph:
    cache = next(pair for pair in pairs if pair.cache_axis is not None)
    made = {role: name for role, name in roles.names.items() if role != "logits"}
    types = dict.fromkeys(roles._fields, onnx.TensorProto.INT64)
    for role, name in made.items():
        types[role] = onnx.helper.np_dtype_to_tensor_dtype(
            graph.inputs[name].dtype or np.dtype(np.int64)
        )
    padding = _PADDED_RIGHT if roles.padding is Padding.RIGHT else _PADDED_LEFT
    text = _WRAPPER.format(cache_axis=cache.cache_axis, mask_and_positions=padding, **types)
    wrapper = read_model(onnx.parser.parse_model(text)).graph
    nodes = [_renamed(node, roles.names | {"cache": cache.input}) for node in wrapper.nodes]

    batch = (graph.inputs[roles.input_ids].shape or [None])[0] or "batch_size"
    inputs = {
        IDS: Declared(dtype=np.dtype(np.int32), shape=(batch, CHUNK)),
        LENGTHS: Declared(dtype=np.dtype(np.int64), shape=(batch,)),
    }
    whole = SourceGraph(
        inputs | {name: x for name, x in graph.inputs.items() if name not in made.values()},
        (LOGITS, *graph.outputs),
        (Declared(), *graph.output_types),
        tuple(in_order([*nodes, *graph.nodes])),
        {name: x for name, x in graph.constants.items() if name not in made.values()},
        graph.captures,
    )
    return pruned(whole, [LOGITS, *(pair.output for pair in pairs if pair.output)])


def step_pairs(graph: SourceGraph, pairs: tuple[Pair, ...]) -> tuple[Pair, ...]:
    """The ids and the logits ride along as state, which the host never pads or crops."""
    nothing = Declared(), frozenset(), frozenset()  # type: ignore[var-annotated]
    return (
        *pairs,
        Pair(IDS, None, graph.inputs[IDS], *nothing),
        Pair(LOGITS, LOGITS, Declared(), *nothing),
    )


def _renamed(node: SourceNode, names: Mapping[str, str]) -> SourceNode:
    inputs, outputs = (
        tuple(names.get(name, f"generate/{name}") for name in each)
        for each in (node.inputs, node.outputs)
    )
    return dataclasses.replace(
        node, id=f"generate/{node.outputs[0]}", inputs=inputs, outputs=outputs
    )
