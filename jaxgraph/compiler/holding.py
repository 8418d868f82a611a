"""How a stage reads and writes a state: in which form each buffer lies, and which are donated."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.compiler.forms import Form
from jaxgraph.compiler.ladders import FOR_CACHES, Ladder
from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.converters.importing.frontier import ImportedStage
from jaxgraph.ir import dims
from jaxgraph.ir.edit import replace
from jaxgraph.ir.graph import Graph, Value
from jaxgraph.ir.types import Permutation, TensorType, compose, invert
from jaxgraph.ops.axes import Shape
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.folding import HostFunction
from jaxgraph.rewrites.engine.helpers import made_by
from jaxgraph.rewrites.padding import Bucket


class Read(NamedTuple):
    slot: int  # in the state
    operand: int
    form: Form


class Write(NamedTuple):
    slot: int
    result: int
    form: Form
    type: TensorType  # the true one, which may have open sizes


class Offsets(NamedTuple):
    """Where each example's new `rows` go in some caches, which must be zeros from there."""

    function: HostFunction  # of the stage's operands
    rows: int
    capacity: int
    slots: frozenset[int]


class Holding(NamedTuple):
    reads: tuple[Read, ...] = ()
    writes: tuple[Write, ...] = ()
    donated: tuple[int, ...] = ()  # operands, in the order of the results that take their memory
    appended: frozenset[int] = frozenset()  # the slots whose old rows a step leaves as they are
    offsets: Offsets | None = None
    ends_step: bool = False

    @property
    def heirs(self) -> dict[int, int]:
        """For each donated operand, the result that takes its memory."""
        results, donated = {write.slot: write.result for write in self.writes}, set(self.donated)
        return {x.operand: results[x.slot] for x in self.reads if x.operand in donated}


def positions(stage: ImportedStage, pairs: Sequence[Pair]) -> list[tuple[int | None, int | None]]:
    """For each pair, the input and the output of the graph that it is. Only a last stage writes."""
    operands = {} if stage.is_empty else {name: i for i, (name, _) in enumerate(stage.inputs)}
    results: Mapping[Any, Any] = stage.results if stage.is_last else {}
    return [(operands.get(pair.input), results.get(pair.output)) for pair in pairs]


def hold(
    stage: ImportedStage,
    pairs: Sequence[Pair],
    true_inputs: Sequence[TensorType],
    true_outputs: Sequence[TensorType],
    bucket: Bucket | None,
    leaves_room: bool,
) -> Holding:
    """Changes the optimized graph's inputs and outputs to the buffers that the state holds."""
    graph, reads, writes = stage.graph, [], []
    zeroed_inputs: Container[int] = bucket.zeroed_inputs if bucket else ()
    zeroed_outputs: Container[int] = bucket.zeroed_outputs if bucket else ()
    donated, appended, at_offsets = {}, set(), {}
    for slot, (pair, (i, j)) in enumerate(zip(pairs, positions(stage, pairs), strict=True)):
        before = None
        if i is not None:
            before = _form(graph.inputs[i], _unwrap_input(graph, i), i in zeroed_inputs)
            reads.append(Read(slot, i, before))
        if pair.output is None or not stage.is_last:
            continue
        type = None if j is None else true_outputs[j]
        if not pair.is_fed_by(type) or j is None or type is None:
            continue
        is_zeroed = j in zeroed_outputs or not any(map(dims.is_open, type.shape))
        after = _form(graph.outputs[j], _unwrap_output(graph, j), is_zeroed)
        if leaves_room:
            room = _room(pair, after.shape, type, before, None if i is None else true_inputs[i])
            after = _padded_output(graph, j, after, room)
        writes.append(Write(slot, j, after, type))
        if i is None or not graph.inputs[i].uses or graph.inputs[i].type != graph.outputs[j].type:
            continue
        append = made_by(graph.outputs[j], "write_at", "append_in_place")
        if append and append.inputs[0] is graph.inputs[i]:
            appended.add(slot)
            if append.op == "append_in_place":
                at_offsets[slot] = append
        if slot in appended or not stage.checks:  # else a refused step would lose the old value
            donated[j] = i
    offsets = None
    for append in list(at_offsets.values())[:1]:  # the rule has seen that all are alike
        function = HostFunction.of(append.inputs[2])
        assert function is not None
        capacity, count = (x.shape[append.attrs["axis"]] for x in append.inputs[:2])
        offsets = Offsets(function, count, capacity, frozenset(at_offsets))
    order = tuple(i for _, i in sorted(donated.items()))
    return Holding(
        tuple(reads),
        tuple(writes),
        order,
        frozenset(appended),
        offsets,
        bool(pairs) and stage.is_last,
    )


def _form(value: Value, unwrapped: tuple[np.dtype, Permutation] | None, is_zeroed: bool) -> Form:
    dtype, perm = unwrapped or (value.dtype, tuple(range(value.rank)))
    return Form(dtype, value.shape, perm, is_zeroed)


def _unwrap_input(graph: Graph, index: int) -> tuple[np.dtype, Permutation] | None:
    """If the graph only reads the input `as_held`, it takes that in the input's place."""
    value = graph.inputs[index]
    if [user.op for user in value.users] != ["as_held"]:
        return None
    (wrapper,) = value.users
    held = graph.inputs[index] = Value(wrapper.output.type, graph, None)
    replace(Builder(graph), {wrapper.output: held}, rule="hold_state")
    held.tensors = dict.fromkeys(value.tensors, invert(wrapper.attrs["perm"]))
    return held.dtype, wrapper.attrs["perm"]


def _unwrap_output(graph: Graph, index: int) -> tuple[np.dtype, Permutation] | None:
    wrapper = made_by(graph.outputs[index], "as_held")
    if wrapper is None:
        return None
    (held,), perm = wrapper.inputs, wrapper.attrs["perm"]
    held.tensors.update(dict.fromkeys(wrapper.output.tensors, perm))
    _set_output(graph, index, held)
    replace(Builder(graph), {}, rule="hold_state", discard=[wrapper])
    return held.dtype, invert(perm)


def _room(
    pair: Pair, capacity: Shape, type: TensorType, before: Form | None, given: TensorType | None
) -> Shape:
    """The capacity in which the next step will most likely read the result, so that none is moved.

    That is the one in which this step read it, or after a prompt the first bucket of a cache.
    """
    room = list(capacity)
    for axis, size in enumerate(type.shape):
        old = given.shape[axis] if given and given.rank == type.rank else None
        if before and dims.is_open(old):
            room[axis] = max(room[axis], before.shape[axis])
        elif room[axis] and pair.grows(axis, old):
            room[axis] = Ladder(default=FOR_CACHES).bucket(room[axis] + (not dims.is_open(size)))[
                -1
            ]
    return tuple(room)


def _padded_output(graph: Graph, index: int, form: Form, shape: Shape) -> Form:
    if shape != form.shape:
        value = graph.outputs[index]
        pads = [
            (0, new - old) for old, new in zip(value.shape, compose(shape, form.perm), strict=True)
        ]
        larger = Builder(graph).pad(value, pads=pads, mode="constant", like=value.producer)
        _set_output(graph, index, larger)
    return form._replace(shape=shape)


def _set_output(graph: Graph, index: int, value: Value) -> None:
    graph.outputs = [*graph.outputs[:index], value, *graph.outputs[index + 1 :]]
