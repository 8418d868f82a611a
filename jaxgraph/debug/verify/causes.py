"""Tells apart the causes of a mismatch that no rule and no converter is guilty of.

Each is shown by an experiment: the difference goes away with the cause.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxgraph.converters.reading.source import SourceNode
from jaxgraph.debug import tolerance
from jaxgraph.debug.interpreter.trials import Trial
from jaxgraph.debug.verify import excerpts
from jaxgraph.debug.verify.amplification import Step, amplifier, distance, tensors_of
from jaxgraph.debug.verify.audit import Check, check, feed_for, is_half, nudged
from jaxgraph.debug.verify.references import Reference, ReferenceFailed, subnormals
from jaxgraph.ir import Graph, Node, Value, replace
from jaxgraph.ops.builder import Builder
from jaxgraph.ops.registry import OPS

_CURED = 0.1  # the share of an error that may be left once its cause is gone
# The ops that end in a multiplication, and those that begin with an addition.
_PRODUCTS = {"mul", "pow", "dequantize", "silu", "gelu", "quick_gelu", "hard_swish", "rms_norm"}
_SUMS = {"add", "sub", "reduce_sum", "reduce_mean", "bias_activation", "skip_layer_norm"}


class Cause(NamedTuple):
    culprit: str
    node: SourceNode
    note: str


def is_excused(
    fault: Check, trial: Trial, reference: Reference, flushing: Reference | None
) -> bool:
    """Whether a node's failed check comes from subnormals, or from what its body amplifies."""
    if flushing:
        again = check(trial, flushing, tolerance.Tolerance(0), fault.node, fault.iteration)
        if again and again.comparison and again.comparison.ok:
            return True
    if not fault.node.subgraphs or fault.comparison is None:
        return False
    # The body's nodes were checked before it, and are right in each iteration.
    name, feed = fault.comparison.name, feed_for(trial, fault.nodes, fault.iteration) or {}
    graph = excerpts.excerpt(fault.nodes, [name], feed, trial.def_use.constants)
    try:
        expected, moved = (reference.run(graph, each)[name] for each in (feed, nudged(feed)))
    except ReferenceFailed:
        return False
    error = distance(trial.value(name, fault.iteration), expected)
    return distance(moved, expected) >= _CURED * error


def of_amplified(
    trial: Trial,
    inputs: Mapping[str, Any],
    outputs: list[str],
    reference: Reference,
    flushing: Reference | None,
) -> Cause | None:
    """Why these outputs of the stepped run differ. None if nothing has magnified an error."""
    try:
        expected = tensors_of(reference, trial, inputs)
    except ReferenceFailed:
        return None
    step = amplifier(trial, expected, outputs)
    if step is None:
        return None
    behind = trial.def_use.behind(step.node, lambda _: False)
    reads = dict.fromkeys(name for node in reversed(behind) for name in node.reads)
    constants = trial.def_use.graph.constants
    known = {name: excerpts.content(constants[name]) for name in reads if name in constants}
    known |= {**inputs, **expected}
    if flushing and _is_flushed(step, trial, inputs, flushing):
        small = next((name for name in reads if subnormals(known.get(name)).any()), None)
        place = f"{small!r} holds such numbers" if small else "They arise inside the node"
        note = f"{place}. With them flushed, {reference.name} gives our {step.tensor!r}."
        return Cause("subnormals", step.node, note)
    if step.after <= tolerance.BY_TYPE["float32"].bound or not (step.before or step.node.subgraphs):
        return None
    errors = f"Its inputs differ by {step.before:.1g}, and its result by {step.after:.1g}."
    if any(is_half(known.get(name)) for name in reads):  # which rounds far more than it must
        return Cause("precision", step.node, f"It magnifies the rounding of a half type. {errors}")
    if node := step.threshold:
        return Cause("threshold", node, f"The {node.op_type} is right by itself. {errors}")
    if not step.before:
        errors = "Its inputs are equal, but their last bit moves the reference's result as far."
    return Cause("conditioning", step.node, f"The node is right by itself. {errors}")


def _is_flushed(step: Step, trial: Trial, inputs: Mapping[str, Any], flushing: Reference) -> bool:
    try:
        (flushed,) = tensors_of(flushing, trial, inputs, [step.tensor]).values()
    except ReferenceFailed:
        return False
    return distance(trial.value(step.tensor, ()), flushed) <= _CURED * step.after


def of_fused(graph: Graph, is_right: Callable[[Graph], bool]) -> list[str]:
    """Which of XLA's known liberties make the compiled graph differ, a sentence for each."""
    for chosen in (*([each] for each in _LIBERTIES), list(_LIBERTIES)):
        fenced = graph.copy()
        values = [node.output for node in fenced.walk() if any(each(node) for each in chosen)]
        for value in values:
            _fence(value)
        if values and is_right(fenced):
            return [_LIBERTIES[each] for each in chosen]
    return []


def _is_mask(node: Node) -> bool:
    """Whether it may make a float of a truth value."""
    is_choice = node.op == "where" and all(value.constant for value in node.inputs[1:])
    is_cast = node.op == "cast" and not node.inputs[0].type.is_float
    return (is_choice or is_cast) and node.output.type.is_float


def _is_summand(node: Node) -> bool:
    """Whether it may end in a multiplication whose result reaches a sum or a difference."""
    if node.op not in _PRODUCTS or not node.output.type.is_float:
        return False
    readers = node.output.users
    for each in readers:
        if each.op == "neg" or (each.op in OPS and OPS[each.op].selects):
            readers += [user for v in each.outputs for user in v.users if user not in readers]
    return any(each.op in _SUMS for each in readers)


def _fence(x: Value) -> None:
    """Put an identity behind `x` that neither XLA nor LLVM sees through, as LLVM does a barrier."""
    b = Builder(x.graph)
    replace(b, {x: b.where(b.is_nan(x), np.nan, x)})


_LIBERTIES = {
    _is_summand: (
        "The cause is a fused multiply-add, which does not round the product before the sum. "
        "With each product rounded, the difference is gone."
    ),
    _is_mask: (
        "The cause is a product with a mask that XLA turns into a select, so that 0 times NaN or "
        "Inf is 0 instead of NaN. With the product kept, the difference is gone."
    ),
}
