"""Checks each node by itself: the reference gets *our* values of its inputs.

So an error is seen where it arises and never where it is inherited, and neither a rounding that
flipped upstream nor a random draw can raise an alarm. Nodes whose results a rewrite has hidden are
checked together with the node that they lead to.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxgraph.converters.reading.source import SourceNode, walk
from jaxgraph.debug import tolerance
from jaxgraph.debug.interpreter.def_use import Iteration
from jaxgraph.debug.interpreter.trials import Trial
from jaxgraph.debug.tolerance import Comparison, Tolerance, compare
from jaxgraph.debug.verify import excerpts
from jaxgraph.debug.verify.references import Reference, ReferenceFailed

_ONE_NODE = 0.2  # the share of float32's tolerance for a whole model that one node may use
_FLIPS = 0.01  # the share of a quantized tensor that may round the other way


@dataclass(frozen=True)
class Check:
    """`nodes` ends with the node that was checked. Without a `comparison`, the reference failed."""

    nodes: list[SourceNode]
    iteration: Iteration
    comparison: Comparison | None

    @property
    def node(self) -> SourceNode:
        return self.nodes[-1]

    @property
    def error(self) -> float:
        return self.comparison.error if self.comparison else 0

    @property
    def failed(self) -> bool:
        return self.comparison is not None and not self.comparison.ok


def quantizes(node: SourceNode) -> bool:
    """Whether it rounds to a coarse grid, where an input's last bit can move a whole step."""
    op = node.op_type.removesuffix("Quantized")  # GatherBlockQuantized only reads such a grid
    return "Quantize" in op or op.startswith(("QLinear", "QGemm", "QAttention", "QEmbed"))


def draws(node: SourceNode, random_ids: set[str]) -> bool:
    ids = [each.id for each in walk([node])]
    return any(each == id or each.startswith(f"{id}/") for each in random_ids for id in ids)


def random_outputs(trial: Trial) -> set[str]:
    names: set[str] = set()
    for node in trial.def_use.graph.nodes if trial.random_ids else ():
        if draws(node, trial.random_ids) or not names.isdisjoint(node.reads):
            names.update(filter(None, node.outputs))
    return names


def audit(
    trial: Trial, reference: Reference, floor: Tolerance, only: Container[SourceNode] | None = None
) -> Iterator[Check]:
    for node, iteration in trial.def_use.executed(trial.observations):
        if (only is None or node in only) and (
            each := check(trial, reference, floor, node, iteration)
        ):
            yield each


def check(
    trial: Trial,
    reference: Reference,
    floor: Tolerance,
    node: SourceNode,
    iteration: Iteration,
    including: Container[SourceNode] = (),
) -> Check | None:
    """Checks one node, and recomputes `including` with it. None if there is nothing to check."""
    def_use = trial.def_use

    def is_known(name: str) -> bool:
        # A Constant node stays one, since a kernel may depend on which operands are constant.
        producer = def_use.producers[name]
        is_recomputed = producer in including or producer.op_type == "Constant"
        return bool(trial.observation(name, iteration)) and not is_recomputed

    outputs = [name for name in node.outputs if trial.observation(name, iteration)]
    if not outputs or node.op_type == "Constant":
        return None
    nodes = def_use.behind(node, is_known)
    if any(draws(each, trial.random_ids) for each in nodes):
        return None
    feed = feed_for(trial, nodes, iteration)
    if feed is None:
        return Check(nodes, iteration, None)
    graph = excerpts.excerpt(nodes, outputs, feed, def_use.constants)
    actual = {name: trial.value(name, iteration) for name in outputs}
    floor = max([floor, *(tolerance.of_type(x.dtype) for x in feed.values() if is_half(x))])
    if any(map(quantizes, walk(nodes[:-1]))):
        floor = max(floor, tolerance.BY_TYPE["bfloat16"])
    try:
        expected = reference.run(graph, feed)
        results = [_compare(name, actual[name], expected[name], floor) for name in outputs]
        worst = max(results, key=lambda each: (not each.ok, each.error))
        a, b = actual[worst.name], expected[worst.name]
        if not worst.ok and np.isfinite(worst.error):
            is_rounding = (
                _only_flips(a, b)
                if quantizes(node) and worst.remark
                else _is_noise(worst, b, reference.run(graph, nudged(feed))[worst.name], feed)
            )
            worst = dataclasses.replace(worst, tolerance=worst.error) if is_rounding else worst
    except ReferenceFailed:
        return Check(nodes, iteration, None)
    return Check(nodes, iteration, worst)


def _compare(name: str, actual: Any, expected: Any, floor: Tolerance) -> Comparison:
    result = compare(name, actual, expected, floor)
    if result.tolerance != tolerance.BY_TYPE["float32"].bound:
        return result
    return dataclasses.replace(result, tolerance=result.tolerance * _ONE_NODE)


def feed_for(trial: Trial, nodes: list[SourceNode], iteration: Iteration) -> dict[str, Any] | None:
    """Our values of the nodes' inputs, without initializers. None if a rewrite has hidden one."""
    def_use, feed = trial.def_use, {}
    for name in excerpts.free_names(nodes):
        observation = trial.observation(name, iteration)
        is_overridden = (
            observation is not None and name in def_use.homes and not observation.is_constant
        )
        if name not in def_use.constants or is_overridden:
            if observation is None:
                return None
            feed[name] = trial.value(name, iteration)
    return feed


def is_half(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.name in ("float16", "bfloat16")


def _is_real(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind == "f"


def _only_flips(actual: np.ndarray, expected: np.ndarray) -> bool:
    steps = abs(actual.astype(np.int64) - expected.astype(np.int64))
    return bool(steps.max() <= 1 and steps.sum() <= max(_FLIPS * steps.size, 1))


def nudged(feed: dict[str, Any]) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def nudge(x: np.ndarray) -> np.ndarray:
        return np.asarray(np.nextafter(x, rng.choice([-np.inf, np.inf], x.shape).astype(x.dtype)))

    return {name: nudge(x) if _is_real(x) else x for name, x in feed.items()}


def _is_noise(comparison: Comparison, expected: Any, other: Any, feed: dict[str, Any]) -> bool:
    """Whether the last bit of the inputs moves the reference as far, as when a sum cancels."""
    if not _is_real(expected):
        return False
    moved = compare("", other, expected, Tolerance(0)).largest_difference
    # A jump, such as Floor's, is not noise.
    scale = max(
        (abs(x[np.isfinite(x)]).max(initial=0) for x in feed.values() if _is_real(x)), default=0
    )
    return comparison.largest_difference <= 16 * moved <= comparison.tolerance * 16 * float(scale)
