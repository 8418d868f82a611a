"""Errors and remarks for each node, which the page lays over the graph: a comparison's, for one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from jaxgraph.debug.compare.records import ModelComparison
from jaxgraph.ir.printer import printable
from jaxgraph.quantize.records import Quantization, QuantizedNode


class Measure(NamedTuple):
    """Relative errors by node id. `remark` follows one in the story, as in "arises here".

    A box has the root of the sum of its nodes' squares, or the error of its last node.
    """

    name: str
    remark: str
    errors: Mapping[str, float]
    total: Literal["squares", "last"] = "squares"


class Fact(NamedTuple):
    """A line of the story: its term, then any of a text, a link to a node and an error."""

    term: str
    text: str = ""
    node: str | None = None
    error: float | None = None


@dataclass(frozen=True)
class Overlay:
    """Each measure is a choice of colour. The first ranks the nodes and the modules.

    `facts` are shown while nothing is selected, and `node_facts` with their node.
    """

    title: str
    measures: Sequence[Measure]
    facts: Sequence[Fact] = ()
    node_facts: Mapping[str, Sequence[Fact]] = field(default_factory=dict)

    def data(self, number_of: Callable[[str | None], int | None]) -> dict[str, Any]:
        """For the page, which knows nodes by number. JSON has no infinity, so that is a string."""

        def spelled(error: float | None) -> float | str | None:
            return error if error is None or math.isfinite(error) else "Infinity"

        def numbered(by_id: Mapping[str, Any], convert: Callable[[Any], Any]) -> list[Any]:
            return [(n, convert(x)) for id, x in by_id.items() if (n := number_of(id)) is not None]

        def lines(facts: Sequence[Fact]) -> list[Any]:
            return [
                (printable(x.term), printable(x.text), number_of(x.node), spelled(x.error))
                for x in facts
            ]

        return {
            "measures": [
                x._asdict() | {"errors": numbered(x.errors, spelled)} for x in self.measures
            ],
            "facts": lines(self.facts),
            "nodeFacts": numbered(self.node_facts, lines),
        }


def of_comparison(comparison: ModelComparison) -> Overlay:
    accumulated: dict[str, float] = {}
    for each in comparison.tensors:  # a node with several results has the largest
        accumulated[each.node] = max(each.error, accumulated.get(each.node, 0))
    reference, other = comparison._names
    local, first = comparison.by_node, comparison.first_divergence
    outputs = sorted(comparison.outputs, key=lambda each: -each.error)
    return Overlay(
        f"{other} against {reference}",
        [
            Measure("error", "arises here", local),
            Measure("accumulated", "has accumulated", accumulated, "last"),
        ],
        [
            Fact("Reference, drawn here", reference),
            Fact("Compared with it", other),
            Fact("First divergence", f"No error above {comparison.tolerance:g}")
            if first is None
            else Fact("First divergence", node=first, error=local[first]),
            *(Fact("Outputs' errors", each.name, error=each.error) for each in outputs),
        ],
    )


def of_quantization(quantization: Quantization) -> Overlay:
    def facts(node: QuantizedNode) -> list[Fact]:
        texts = {"weights": node.weights, "input": node.activations, "method": node.method}
        texts["bytes"] = f"{node.bytes_before:,} became {node.bytes_after:,}"
        return [Fact(term, text) for term, text in texts.items() if text]

    errors = {node.id: node.error for node in quantization if node.error is not None}
    return Overlay(
        "Quantized model",
        [Measure("error", "arises here", errors)],
        [Fact("Quantization", quantization.summary)],
        {node.id: facts(node) for node in quantization},
    )
